//! Other ways in which sites are set up, and several sites at once.

use std::path::PathBuf;

use crate::spool::a_run_that_is_killed_continues;
use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Run, Site, Testbed, wait_until};

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_unit_moves_between_clusters_and_outlives_one_of_them() {
    let (mut direct, spooled) =
        (Testbed::new(1, "heartbeat_timeout = '10s'"), Testbed::new(1, "link = 'spool'"));
    direct.shorten_leases();
    spooled.write("cluster.token", direct.gleaner("cluster add beta").text());
    spooled.write(
        "scavenger.toml",
        spooled.read("scavenger.toml").replace(&spooled.address, &direct.address),
    );
    let gate = direct.write("gate", "");
    let job = submit_walk(&direct, WALKS[2], 2, 0.1);
    let _beta = spooled.start_scavenger();
    wait_until("both to save", || {
        direct.attempts(job).iter().filter(|it| it["kept_seconds"] != 0.0).count() >= 2
    });
    let alpha = direct.start_scavenger();
    let owner = spooled.owner_submits(1, false);
    let is_on_alpha = |it: &&serde_json::Value| it["cluster"] == "alpha";
    wait_until("both to start there", || {
        direct.attempts(job).iter().filter(is_on_alpha).count() >= 2
    });

    drop(alpha);
    for (pid, _) in crate::support::processes_in(&direct.folder()) {
        let _ = nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGKILL);
    }
    spooled.owner_cancels(&owner);
    std::fs::remove_file(gate).unwrap();
    for row in direct.finish(job) {
        assert!(
            row["clusters"] == serde_json::json!(["beta", "alpha"]) && row["resumes"] == 2,
            "{row}"
        );
    }
    assert_exact(&direct, job, WALKS[2].0, 2);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn init_finds_a_preemptible_partition_and_units_survive_preemption() {
    let conf = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n\
                PartitionName=low Nodes=ALL PriorityTier=0 State=UP";
    let bed = Testbed::with_slurm_conf(2, "submit.partitions = ['low']", conf);
    let found = bed.as_user("scavenger init --json --config first.toml").json();
    assert_eq!(found["partitions"], serde_json::json!(["low"]));

    let gate = bed.write("gate", "");
    let job = submit_walk(&bed, WALKS[0], 4, 0.1);
    let scavenger = bed.start_scavenger();
    bed.wait_for_sleepers(4);
    // Slurm alone makes way, with no yield.
    drop(scavenger);
    let owner = bed.owner_submits(2, false);
    bed.wait_to_run(&owner);
    let _scavenger = bed.start_scavenger();
    bed.owner_cancels(&owner);
    std::fs::remove_file(gate).unwrap();
    assert!(bed.finish(job).iter().all(|row| row["resumes"] != 0));
    assert_exact(&bed, job, WALKS[0].0, 4);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_run_with_no_server_continues_after_it_is_killed() {
    a_run_that_is_killed_continues(&Testbed::new(2, ""));
}

#[test]
#[ignore = "needs Slurm, root and GLEANER_SCRONTAB, since Debian's Slurm lacks scrontab"]
fn scrontab_runs_a_job_to_its_end_and_then_removes_its_line() {
    let scrontab = PathBuf::from(std::env::var_os("GLEANER_SCRONTAB").unwrap());
    let bed = Testbed::with_slurm_conf(3, "", "ScronParameters=enable");
    bed.job("1-4", "echo $(($1 * $1))", "");
    let install = |more: &str| {
        let mut command = bed.scavenger(&format!(
            "install --via scrontab --run {} {more}",
            bed.path("job.toml").display()
        ));
        command.env("PATH", format!("/usr/bin:/bin:{}", scrontab.with_file_name("").display()));
        command
    };
    install("--scron --partition=none").is_refused("`scrontab` refused");
    for _ in 0..2 {
        install("").text();
    }
    let table = || bed.command("grid", &scrontab).arg("-l").ran().stdout;
    assert_eq!((table().matches("#SCRON").count(), table().matches("--scavenge").count()), (1, 1));
    wait_until("the line to go", || !table().contains("gleaner"));
    assert_eq!(bed.read("slurm/home/grid/results/results.csv").matches(",done,").count(), 4);
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_site_that_takes_no_single_nodes_and_no_memory_options_is_scavenged() {
    let bed = Testbed::new(5, "");
    bed.slurm("scontrol update PartitionName=batch MinNodes=2");
    let picky = "#!/bin/sh\ncase \"$*\" in *--mem*) echo 'memory comes with the cores' >&2; exit 1; esac\n\
                 echo '== Heron 2 =='; sbatch \"$@\" && echo 'have a good day'";
    let sbatch = bed.path("sbatch");
    bed.command("root", "install").arg(bed.write("picky", picky)).arg(&sbatch).text();
    bed.write(
        "scavenger.toml",
        format!("{}\ncommands.sbatch = {sbatch:?}", bed.read("scavenger.toml")),
    );
    assert_eq!(bed.scavenger("check").ran().code, Some(0));
    let _scavenger = bed.start_scavenger();
    bed.finish(bed.submit("1", "true", ""));
    bed.occupy(5, "exec sleep 9999");
    bed.wait_to_run(&bed.owner_submits(4, false));

    let here = format!(
        "mpi submit --here --config {} -n 2 --time 1min -- true",
        bed.path("scavenger.toml").display()
    );
    assert!(!bed.state_of(bed.as_user(&here).text().trim()).is_empty());
}
