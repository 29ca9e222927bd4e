use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Site, Testbed, processes_in, wait_until};

/// In the order in which the server committed them.
fn committed(bed: &Testbed, job: u64) -> Vec<(Value, Value, Value)> {
    let (_, page) = bed.api("GET", &format!("jobs/{job}/results"), "");
    let rows = page["items"].as_array().unwrap().iter();
    rows.map(|row| (row["index"].clone(), row["stdout"].clone(), row["outputs"].clone())).collect()
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn kill_9_of_any_part_loses_no_result_and_records_none_twice() {
    const UNITS: u32 = 60;
    let mut bed = Testbed::new(3, "");
    bed.shorten_leases();
    let job = submit_walk(&bed, WALKS[2], UNITS, 0.05);
    let mut scavenger = bed.start_scavenger();
    let (mut random, mut acknowledged) = (StdRng::seed_from_u64(9), Vec::new());
    let mut workers_killed = 0;
    for round in 0..18 {
        // However slow the machine, the later kills have results to lose.
        if round == 9 {
            wait_until("a result", || !committed(&bed, job).is_empty());
        }
        // The pause chooses the moment of the kill.
        std::thread::sleep(Duration::from_millis(random.random_range(200..2200)));
        let now = committed(&bed, job);
        assert!(now.starts_with(&acknowledged), "round {round}");
        acknowledged = now;
        if round % 3 == 0 {
            bed.kill_server();
            bed.start_server();
        } else if round % 3 == 1 {
            drop(scavenger);
            scavenger = bed.start_scavenger();
        } else {
            let mut workers = processes_in(&bed.path("slurm/home/grid/state"));
            workers.retain(|(_, line)| line.contains(" worker --placeholder "));
            let killed = workers.choose(&mut random).map(|(pid, _)| kill(*pid, Signal::SIGKILL));
            workers_killed += u32::from(killed == Some(Ok(())));
        }
    }
    assert!(workers_killed > 0 && !acknowledged.is_empty());

    bed.finish(job);
    let all = committed(&bed, job);
    assert!(all.starts_with(&acknowledged) && all.len() == UNITS as usize);
    assert_exact(&bed, job, "append", UNITS);
    bed.wait_for_no_placeholders();
    assert_eq!(processes_in(&bed.path("slurm/home/grid/scratch")), []);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn without_their_scavenger_workers_save_and_leave() {
    let bed = Testbed::new(2, "heartbeat_timeout = '6s'");
    bed.write("gate", "");
    let job = submit_walk(&bed, WALKS[0], 4, 0.1);
    let scavenger = bed.start_scavenger();
    bed.wait_for_sleepers(4);

    drop(scavenger);
    bed.wait_for_no_placeholders();
    assert_eq!(bed.units(job, "waiting"), 4);
    assert!(bed.attempts(job).iter().all(|attempt| attempt["kept_seconds"] != 0.0));
}
