//! An owner's submit-to-start delay on a real Slurm: idle, and with the scavenger on every node.
//! It needs root: `tests/run --bench`.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use support::{Run, Site, Testbed, wait_for, wait_until};

const NODES: u16 = 4;
const ROUNDS: usize = 21;

/// Seconds from just before `sbatch` to the job's first command.
fn delay(bed: &Testbed) -> f64 {
    // Slurm and the scavenger both work in cycles, so each submit comes at a random moment.
    std::thread::sleep(Duration::from_millis(rand::random_range(3000..6000)));
    let submitted = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let mut sbatch = bed.command("owner", "sbatch");
    let job = sbatch.args(["--parsable", "--exclusive", "--nodes=2", "--wrap=date +%s.%N"]).text();
    let output = format!("slurm/home/owner/slurm-{}.out", job.trim());
    wait_for("the owner's job", || bed.read(&output).trim().parse::<f64>().ok()) - submitted
}

fn main() {
    let (idle, full) = (Testbed::new(NODES, ""), Testbed::new(NODES, ""));
    let _scavenger = full.start_scavenger();
    let (job, _) = full.occupy(NODES.into(), "sleep 9999");
    let mut delays = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        delays[0].push(delay(&idle));
        wait_until("full nodes", || full.units(job, "running") == 2 * u64::from(NODES));
        delays[1].push(delay(&full));
    }

    println!(
        "An owner asks for 2 of {NODES} nodes, {ROUNDS} times; the scavenger polls every 1 s."
    );
    println!("{:24}median     most", "");
    for (name, delays) in ["idle cluster", "every node scavenged"].iter().zip(&mut delays) {
        delays.sort_by(f64::total_cmp);
        println!("{name:22}{:6.2} s {:6.2} s", delays[ROUNDS / 2], delays[ROUNDS - 1]);
    }
    println!("{:22}{:+6.2} s", "difference", delays[1][ROUNDS / 2] - delays[0][ROUNDS / 2]);
}
