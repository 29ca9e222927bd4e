//! On a Slurm that is configured as a university's would be. `tests/slurm-site` lists its nodes,
//! partitions and accounts.

mod comparison;
mod limits;
mod parts;
mod preemption;
mod requests;
mod scripts;

use std::collections::BTreeSet;

use crate::support::{Process, Ran, Run, Site, Testbed, wait_until};

/// So that jobs which only backfill can start need not wait half a minute.
const QUICK_BACKFILL: (&str, &str) = ("SITE_SCHED", "bf_continue,bf_interval=2");

impl Testbed {
    /// Tries to submit a job that sleeps until it is cancelled.
    fn try_queue(&self, user: &str, options: &str) -> Ran {
        let script = self.path("sleep.sh");
        if !script.exists() {
            self.write("sleep.sh", "#!/bin/sh\nexec sleep 9999\n");
        }
        let mut sbatch = self.command(user, "sbatch");
        sbatch
            .args(["--parsable", "--output=/dev/null"])
            .args(options.split_whitespace())
            .arg(script)
            .ran()
    }

    #[track_caller]
    fn queue(&self, user: &str, options: &str) -> String {
        let ran = self.try_queue(user, options);
        assert_eq!(ran.code, Some(0), "{ran:?}");
        ran.stdout.trim().to_owned()
    }

    /// Gives its id once it runs, with all its parts if it has several.
    #[track_caller]
    fn run(&self, user: &str, options: &str) -> String {
        let job = self.queue(user, options);
        wait_until(options, || self.state_of(&job).lines().all(|state| state == "RUNNING"));
        job
    }

    fn manage(&self, change: &str) {
        self.slurm(&format!("sacctmgr --immediate modify {change}"));
    }

    /// Starts the scavenger, with more work than the site has room for.
    fn scavenge(&self) -> Process {
        self.submit("1-500", "exec sleep 9999", "needs.cores = 4");
        self.start_scavenger()
    }

    /// The nodes on which placeholders run.
    fn held(&self) -> BTreeSet<String> {
        let lists = self.slurm("squeue --noheader --user=grid --states=R --format=%N");
        let names =
            lists.lines().map(|list| self.slurm(&format!("scontrol show hostnames {list}")));
        Vec::from_iter(names).iter().flat_map(|names| names.lines()).map(String::from).collect()
    }

    #[track_caller]
    fn wait_to_hold(&self, nodes: usize) {
        wait_until("the scavenger to take nodes", || self.held().len() == nodes);
    }

    /// Whether it runs, and has never been chosen for preemption.
    fn is_undisturbed(&self, job: &str) -> bool {
        let fields = "--Format=State:|,RestartCnt:|,PreemptTime:|";
        self.slurm(&format!("squeue --noheader --states=all --jobs={job} {fields}"))
            == "RUNNING|0|N/A|"
    }

    fn use_the_default_poll(&self) {
        self.write("scavenger.toml", self.read("scavenger.toml").replace("poll = '1s'", ""));
    }
}
