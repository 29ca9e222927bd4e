//! The same jobs on a real Slurm with shared nodes, and through the simulator. It needs root:
//! `tests/run --bench model`.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use gleaner_simulator::workload::Job;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use support::{Run, Site, Testbed, wait_for};

const NODES: u16 = 6;
const CORES: u32 = 8;
const JOBS: usize = 300;
/// A second here stands for a minute of a real cluster. But Slurm counts time limits in minutes, so
/// they stay as they would be there.
const CONDITIONS: &str = "--share-nodes --poll 1s --cycle 1s --startup 1s --leave 1s";
const UNIT: &str = "trap 'echo >>state; exit' TERM; sleep 9999 & wait";

fn jobs() -> Vec<Job> {
    let (mut random, mut submit) = (Xoshiro256PlusPlus::seed_from_u64(1), 0);
    let job = |_| {
        submit += random.random_range(0..=6);
        let width = *[1, 1, 1, 2, 2, 3, 4, 4, 8, 16].choose(&mut random).unwrap();
        let run = 2f64.powf(random.random_range(1.0..6.0)) as u64;
        Job { submit, run, limit: 60 * run * random.random_range(1..=3), width, user: 0 }
    };
    (0..JOBS).map(job).collect()
}

fn as_a_log(jobs: &[Job]) -> String {
    let rows = jobs.iter().zip(1..).map(|(Job { submit, run, limit, width, .. }, number)| {
        format!("{number} {submit} -1 {run} {width} -1 -1 {width} {limit}\n")
    });
    format!(
        "; MaxProcs: {}\n; MaxNodes: {NODES}\n{}",
        u32::from(NODES) * CORES,
        String::from_iter(rows)
    )
}

fn main() {
    let bed = Testbed::of_size(
        (NODES, CORES),
        "share_nodes = true",
        "SchedulerParameters=bf_interval=1,batch_sched_delay=0",
    );
    let jobs = jobs();
    bed.write("log", as_a_log(&jobs));
    let model = bed.ask(&format!("simulate log {CONDITIONS}"));

    let units = bed.submit("1-9999", UNIT, "checkpoint.files = ['state']");
    let (_scavenger, began) = (bed.start_scavenger(), Instant::now());
    for Job { submit, run, limit, width, .. } in &jobs {
        let due = began + Duration::from_secs(submit - jobs[0].submit);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let size = [format!("--ntasks={width}"), format!("--time={}", limit / 60)];
        bed.command("owner", "sbatch")
            .args(size)
            .args(["--output=/dev/null", &format!("--wrap=sleep {run}")])
            .text();
    }
    bed.scavenger("stop").text();
    bed.wait_for_no_placeholders();
    let real = wait_for("the last checkpoints", || {
        bed.wait_for_polls(2);
        (bed.units(units, "running") == 0)
            .then(|| bed.scavenger("status --json").json()["measured"].take())
    });

    let figure = |of: &serde_json::Value, name: &str| of[name].as_f64().unwrap();
    println!(
        "{JOBS} jobs in {:.0} min on {NODES} nodes of {CORES} cores",
        figure(&model, "days") * 1440.0
    );
    println!("{:10} harvest  held mean", "");
    let harvests = [("Slurm", &real), ("the model", &model)].map(|(name, it)| {
        let harvest = 100.0 * figure(it, "kept_core_hours") / figure(&model, "idle_core_hours");
        println!("{name:10} {harvest:6.1}% {:8.1} s", figure(it, "held_mean_s"));
        harvest
    });
    assert!((harvests[0] - harvests[1]).abs() <= 5.0, "the model is off: {model}");
}
