use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Site, Testbed, is_empty, processes_in, wait_until};

/// Whether some unit has continued from a checkpoint that another node made.
fn has_moved(bed: &Testbed, job: u64) -> bool {
    let attempts = bed.attempts(job);
    attempts.iter().enumerate().any(|(place, after)| {
        let mut earlier = attempts[..place].iter().filter(|it| it["index"] == after["index"]);
        let saver = earlier.rfind(|it| it["kept_seconds"] != 0.0);
        after["resumed"] == true && saver.is_some_and(|saver| saver["node"] != after["node"])
    })
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn results_are_exact_although_owners_come_and_go() {
    let bed = Testbed::new(6, "");
    let gate = bed.write("gate", "");
    // No more units than fit beside an owner, or the last job would hardly ever run.
    let jobs = WALKS.map(|walk| submit_walk(&bed, walk, 2, 0.2));
    let _scavenger = bed.start_scavenger();
    wait_until("every unit to run", || jobs.iter().all(|&job| bed.units(job, "running") == 2));

    let (mut random, mut owner) = (StdRng::seed_from_u64(1), None);
    let mut change_owners = || {
        if let Some(earlier) = owner.take() {
            bed.slurm(&format!("scancel {earlier}"));
        }
        let nodes = ["n1", "n2", "n3", "n4", "n5", "n6"].sample(&mut random, 3);
        let nodes = nodes.copied().collect::<Vec<_>>().join(",");
        bed.wait_to_run(owner.insert(bed.sbatch("owner", &format!("--nodelist={nodes}"))));
        bed.wait_for_polls(4);
    };
    for job in jobs {
        wait_until("a unit to move", || {
            has_moved(&bed, job) || {
                change_owners();
                has_moved(&bed, job)
            }
        });
    }
    std::fs::remove_file(gate).unwrap();
    wait_until("the jobs to end", || {
        change_owners();
        jobs.iter().all(|&job| bed.is_over(job))
    });
    for (job, (kind, _)) in jobs.into_iter().zip(WALKS) {
        assert_exact(&bed, job, kind, 2);
        assert!(bed.rows(job).iter().any(|row| row["resumes"].as_u64() > Some(0)));
    }

    bed.wait_for_no_placeholders();
    let scratch = bed.path("slurm/home/grid/scratch");
    assert!(is_empty(&scratch) && processes_in(&scratch).is_empty());
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn placeholders_exist_only_while_there_is_work_that_fits() {
    let bed = Testbed::new(3, "");
    let too_large = bed.submit("1", "true", "needs.cores = 3");
    let _scavenger = bed.start_scavenger();
    let reasons = || bed.ask(&format!("status {too_large}"))["waiting_reasons"].to_string();
    wait_until("the reason", || reasons().contains("no node has 3 cores"));
    bed.wait_for_polls(2);
    assert_eq!(bed.slurm("squeue --noheader --states=all"), "");

    let job = bed.submit("1-2", "echo $GLEANER_CORES ${SLURM_JOB_ID:-hidden}", "");
    assert!(bed.finish(job).iter().all(|row| row["stdout"] == "1 hidden\n"));
    bed.wait_for_no_placeholders();
    bed.wait_for_polls(2);
    assert_eq!(bed.placeholders("all").len(), 1, "two units need one node");

    let (job, _) = bed.occupy(3, "sleep 9999");
    bed.ask(&format!("cancel {job}"));
    bed.wait_for_no_placeholders();
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_yield_needs_no_server_and_loses_no_checkpoint() {
    let mut bed = Testbed::new(1, "");
    let gate = bed.write("gate", "");
    let job = submit_walk(&bed, WALKS[0], 2, 0.05);
    let _scavenger = bed.start_scavenger();
    bed.wait_for_sleepers(2);
    bed.wait_for_polls(2);

    bed.kill_server();
    let owner = bed.sbatch("owner", "");
    bed.wait_to_run(&owner);
    let spool = bed.path("slurm/home/grid/state/spool");
    assert!(!is_empty(&spool));

    bed.start_server();
    wait_until("the spool to be sent", || is_empty(&spool));
    std::fs::remove_file(gate).unwrap();
    bed.slurm(&format!("scancel {owner}"));
    assert!(bed.finish(job).iter().all(|row| row["resumes"] == 1));
    assert_exact(&bed, job, "term", 2);
}
