//! What the scavenger takes of a login node while it holds a real Slurm's nodes.
//! It needs root: `tests/run --bench footprint`.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::time::Duration;

use support::{Site, Testbed};

const NODES: u16 = 8;
const TIME: Duration = Duration::from_secs(120);
const TICKS_A_SECOND: f64 = 100.0;

/// Its own processor time, and that of the commands that it ran, in seconds.
fn times(process: u32) -> [f64; 2] {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(4);
    let ticks: Vec<f64> = fields.map(|field| field.parse().unwrap()).collect();
    [ticks[0] + ticks[1], ticks[2] + ticks[3]].map(|ticks| ticks / TICKS_A_SECOND)
}

fn main() {
    let beds = ["direct", "spool"].map(|link| {
        let bed = Testbed::new(NODES, &format!("link = '{link}'"));
        bed.write("scavenger.toml", bed.read("scavenger.toml").replace("poll = '1s'", ""));
        bed.submit("1-9999", "sleep $((20 + RANDOM % 20))", "");
        let scavenger = bed.start_scavenger();
        bed.wait_for_sleepers(2 * usize::from(NODES));
        (link, scavenger, bed)
    });
    let before = [0, 1].map(|place| times(beds[place].1.id()));
    std::thread::sleep(TIME);

    println!(
        "{NODES} nodes with units of about 30 s, for {} s, with the default poll.",
        TIME.as_secs()
    );
    println!("link     peak memory   of a core   with its commands");
    for ((link, scavenger, _), before) in beds.iter().zip(before) {
        let after = times(scavenger.id());
        let [own, commands] =
            [0, 1].map(|part| 100.0 * (after[part] - before[part]) / TIME.as_secs_f64());
        let mib = scavenger.peak_mebibytes();
        println!("{link:8} {mib:7.1} MiB {own:10.2}% {:18.2}%", own + commands);
    }
}
