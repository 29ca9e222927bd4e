//! A real Slurm of one test's own, with a server and a scavenger's file for the user `grid`.

use std::collections::BTreeSet;
use std::fs;
use std::ops::{Deref, DerefMut};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::{User, geteuid};

use super::{Grid, Process, Run, free_ports, wait_for, wait_until};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slurm-testbed");
const CORES: u32 = 2;

pub struct Testbed(Grid);

impl Deref for Testbed {
    type Target = Grid;
    fn deref(&self) -> &Grid {
        &self.0
    }
}

impl DerefMut for Testbed {
    fn deref_mut(&mut self) -> &mut Grid {
        &mut self.0
    }
}

impl Testbed {
    /// `settings` go into the scavenger's file.
    pub fn new(nodes: u16, settings: &str) -> Self {
        // With so long a KillWait, only the worker can have ended a program that ignores signals.
        Self::with_slurm_conf(nodes, settings, "KillWait=900")
    }

    pub fn with_slurm_conf(nodes: u16, settings: &str, conf: &str) -> Self {
        assert!(geteuid().is_root(), "the Slurm test bed needs root: use tests/run");
        let grid = Grid::new();
        let mut up = Command::new(SCRIPT);
        up.arg("up").arg(grid.path("slurm")).args([nodes.to_string(), CORES.to_string()]);
        up.env("TESTBED_PORT", free_ports(nodes + 1).to_string()).env("TESTBED_CONF", conf).text();
        let bed = Self(grid);

        // The checkout may lie where other users cannot look. Writing the copy in this process
        // would let another test's fork hold it open, and so make it impossible to run.
        Command::new("cp").arg(env!("CARGO_BIN_EXE_gleaner")).arg(bed.root()).text();
        bed.write("cluster.token", bed.gleaner("cluster add alpha").text());
        let file = format!(
            "server = '{}'\ntoken_file = 'cluster.token'\nprojects = ['default']\n\
             scheduler = 'slurm'\nbudget = 'unlimited'\npoll = '1s'\ngrace = '2s'\n\
             state_dir = 'slurm/home/grid/state'\nscratch = 'slurm/home/grid/scratch'\n{settings}",
            bed.url()
        );
        bed.write("scavenger.toml", file);
        bed
    }

    pub fn command(&self, user: &str, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let (account, mut command) =
            (User::from_name(user).unwrap().unwrap(), Command::new(program));
        command.uid(account.uid.as_raw()).gid(account.gid.as_raw()).env_clear();
        command.current_dir(self.path("slurm/home").join(user)).env("HOME", account.dir);
        command.env("PATH", "/usr/bin:/bin").env("SLURM_CONF", self.path("slurm/slurm.conf"));
        command
    }

    pub fn scavenger(&self, line: &str) -> Command {
        let mut command = self.command("grid", self.path("gleaner"));
        command.arg("scavenger").args(line.split_whitespace());
        command.arg("--config").arg(self.path("scavenger.toml"));
        command
    }

    pub fn start_scavenger(&self) -> Process {
        self.scavenger("run").stderr(self.log("scavenger")).start()
    }

    /// Submits a job that sleeps until it is cancelled, and gives its id.
    pub fn sbatch(&self, user: &str, options: &str) -> String {
        let mut sbatch = self.command(user, "sbatch");
        sbatch.args(["--parsable", "--exclusive", "--time=10", "--wrap=exec sleep 9999"]);
        sbatch.args(options.split_whitespace()).text().trim().to_owned()
    }

    pub fn slurm(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        self.command("root", words.next().unwrap()).args(words).text().trim().to_owned()
    }

    pub fn state_of(&self, job: &str) -> String {
        self.slurm(&format!("squeue --noheader --states=all --format=%T --jobs={job}"))
    }

    #[track_caller]
    pub fn wait_to_run(&self, job: &str) {
        wait_until("an owner's job to start", || self.state_of(job) == "RUNNING");
    }

    /// The ids of the jobs that were submitted from the scavenger's folder.
    pub fn placeholders(&self, states: &str) -> BTreeSet<String> {
        let jobs = self.slurm(&format!("squeue --noheader --format=%i,%Z --states={states}"));
        let own = jobs.lines().filter(|job| job.ends_with("/state/placeholders"));
        own.map(|job| job.split_once(',').unwrap().0.to_owned()).collect()
    }

    #[track_caller]
    pub fn wait_for_no_placeholders(&self) {
        wait_until("every placeholder to go", || self.placeholders("PD,R,CG").is_empty());
    }

    /// Submits units that never end, and waits until they fill `nodes` nodes.
    pub fn occupy(&self, nodes: u32, script: &str) -> (u64, BTreeSet<String>) {
        let job = self.submit("1-100", script, "");
        wait_until("full nodes", || self.units(job, "running") == u64::from(nodes * CORES));
        (job, self.placeholders("R"))
    }

    /// The scavenger's clock, in milliseconds, at its latest successful poll.
    pub fn heartbeat(&self) -> Option<u64> {
        self.read("slurm/home/grid/state/heartbeat").trim().parse().ok()
    }

    pub fn wait_for_polls(&self, count: usize) {
        let mut seen = BTreeSet::new();
        wait_for("polls", || {
            seen.extend(self.heartbeat());
            seen.iter().nth(count).copied()
        });
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        let _ = Command::new(SCRIPT).arg("down").arg(self.path("slurm")).output();
        let logs = self.path("slurm/home/grid/state/placeholders").read_dir();
        for log in logs.into_iter().flatten().flatten().filter(|_| std::thread::panicking()) {
            eprintln!(
                "--- {:?}\n{}",
                log.file_name(),
                fs::read_to_string(log.path()).unwrap_or_default()
            );
        }
    }
}
