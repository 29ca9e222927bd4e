//! How soon the account's own queue answers, with its lock free and with a busy scavenger holding it.
//! It needs root: `tests/run --bench own_queue`.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use support::{Account, Run, Testbed, wait_until};

const NODES: u16 = 4;
const ROUNDS: usize = 51;

/// The median and the longest, in seconds.
fn status(account: &Account<Testbed>) -> [f64; 2] {
    let mut times = [0; ROUNDS].map(|_| {
        // The holder looks for calls more rarely once they pause.
        std::thread::sleep(Duration::from_millis(rand::random_range(300..600)));
        let began = Instant::now();
        account.gleaner("status 1").text();
        began.elapsed().as_secs_f64()
    });
    times.sort_by(f64::total_cmp);
    [times[ROUNDS / 2], times[ROUNDS - 1]]
}

fn main() {
    let bed = Testbed::new(NODES, "");
    let account = Account::on(&bed);
    account.gleaner("submit --range 1-1000000 -- sleep 0.05").text();
    let free = status(&account);
    let _scavenger = account.start_scavenger();
    wait_until("results", || account.ask("status 1")["units"]["done"].as_u64() > Some(100));
    let held = status(&account);

    println!("{:34}median  longest", format!("`status`, {ROUNDS} times"));
    for (name, [median, longest]) in
        [("with the lock free", free), ("while a scavenger holds it", held)]
    {
        println!("{name:32}{median:6.2} s {longest:6.2} s");
    }
    println!("{:32}{:6.1}", "ratio", held[0] / free[0]);
}
