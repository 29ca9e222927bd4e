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
fn main() {
    let beds = ["direct", "spool"].map(|link| {
        let bed = Testbed::new(NODES, &format!("link = '{link}'"));
        bed.write("scavenger.toml", bed.read("scavenger.toml").replace("poll = '1s'", ""));
        bed.submit("1-9999", "sleep $((20 + RANDOM % 20))", "");
        let scavenger = bed.start_scavenger();
        bed.wait_for_sleepers(2 * usize::from(NODES));
        (link, scavenger, bed)
    });
    let before = [0, 1].map(|place| beds[place].1.processor_seconds());
    std::thread::sleep(TIME);

    println!(
        "{NODES} nodes with units of about 30 s, for {} s, with the default poll.",
        TIME.as_secs()
    );
    println!("link     peak memory   of a core   with its commands");
    for ((link, scavenger, _), before) in beds.iter().zip(before) {
        let after = scavenger.processor_seconds();
        let [own, commands] =
            [0, 1].map(|part| 100.0 * (after[part] - before[part]) / TIME.as_secs_f64());
        let mib = scavenger.peak_mebibytes();
        println!("{link:8} {mib:7.1} MiB {own:10.2}% {:18.2}%", own + commands);
    }
}
