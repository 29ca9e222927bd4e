//! With `share_nodes`.

use std::collections::BTreeSet;

use super::QUICK_BACKFILL;
use crate::support::{Run, Site, Testbed, wait_for, wait_until};

const SHARES: &str = "share_nodes = true\npatience = '1h'";

impl Testbed {
    /// The node, cores and memory of each placeholder that runs.
    #[track_caller]
    fn wait_to_have(&self, parts: &[&str]) {
        wait_until(&format!("the parts {parts:?}"), || {
            let rows = self.slurm("squeue --noheader --user=grid --states=R --format=%N,%C,%m");
            BTreeSet::from_iter(rows.lines()) == BTreeSet::from_iter(parts.iter().copied())
        });
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn the_rest_of_a_node_is_used_and_given_to_whoever_needs_it() {
    for conf in ["", "PrivateData=jobs"] {
        let bed = Testbed::site(
            &[QUICK_BACKFILL, ("SITE_CONF", conf)],
            &format!("{SHARES}\nrisk_preemption = true\nsubmit.partitions = ['bigmem']"),
        );
        let first = bed.run("colleague", "-p bigmem -n4 --mem=8000 -t 20");
        let job = bed.submit("1-99", "exec sleep 9999", "needs = { cores = 2, memory = '500MiB' }");
        let _scavenger = bed.start_scavenger();
        bed.wait_to_have(&["m1,12,120000M"]);
        wait_until("a unit for each two cores", || bed.units(job, "running") == 6);

        let second = bed.run("owner", "-p bigmem -n2 --mem=100000 -t 20");
        bed.wait_to_have(&["m1,10,20000M"]);
        bed.owner_cancels(&second);
        bed.wait_to_have(&["m1,10,20000M", "m1,2,100000M"]);

        let whole = bed.queue("owner", "-p bigmem --exclusive");
        bed.wait_for_polls(3);
        bed.owner_cancels(&first);
        bed.wait_to_run(&whole);
    }
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn idle_gpus_go_to_the_units_that_need_them_also_in_a_wide_placeholder() {
    let bed = Testbed::site(
        &[QUICK_BACKFILL],
        &format!("{SHARES}\nmax_jobs = 1\nsubmit.partitions = ['gpu']"),
    );
    bed.run("colleague", "-p gpu -n2 --gres=gpu:a100:1");
    bed.run("colleague", "-p gpu -n2 --gres=gpu:v100:3");
    bed.submit("1-99", "exec sleep 9999", "");
    let seen = bed.path("slurm/home/grid/seen");
    let script = format!("echo $CUDA_VISIBLE_DEVICES >>{}; exec sleep 9999", seen.display());
    bed.submit("1-99", &script, "needs.gpus = 1");
    let _scavenger = bed.start_scavenger();
    bed.wait_to_have(&["g[1-2],28,62000M"]);
    let lines = || BTreeSet::from_iter(bed.read("slurm/home/grid/seen").lines().map(String::from));
    wait_until("the last GPU of each node", || lines() == ["1", "3"].map(String::from).into());
    bed.run("owner", "-p gpu --gres=gpu:v100:1");
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn a_unit_that_declares_no_memory_cannot_take_the_neighbours() {
    let bed = Testbed::site(&[], &format!("{SHARES}\nsubmit.partitions = ['bigmem']"));
    bed.run("colleague", "-p bigmem -n2 --mem=127400");
    let fills = |mebibytes| {
        format!("python3 -c 'import time; a = b\"x\" * ({mebibytes} << 20); time.sleep(2)'")
    };
    let _scavenger = bed.start_scavenger();
    let within = bed.submit("1", &fills(400), "");
    assert_eq!(bed.finish(within).len(), 1);
    let beyond = bed.submit("1", &fills(700), "");
    let status = wait_for("the unit to be stopped", || {
        Some(bed.gleaner(&format!("status {beyond}")).text())
            .filter(|it| it.contains("shared node"))
    });
    assert!(status.contains("set `needs.memory`") && bed.units(beyond, "failed") == 0, "{status}");
}
