//! A real Slurm of one test's own, with a server and a scavenger's file for the user `grid`.

use std::collections::BTreeSet;
use std::fs;
use std::ops::{Deref, DerefMut};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use gleaner_adapters::System;
use nix::unistd::{User, geteuid};

use super::{Grid, Run, Site, free_ports, wait_until};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slurm-testbed");
const SITE_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slurm-site");
const CORES: u32 = 2;

/// With the script that started it.
pub struct Testbed(Grid, &'static str);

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
        Self::of_size((nodes, CORES), settings, conf)
    }

    pub fn of_size((nodes, cores): (u16, u32), settings: &str, conf: &str) -> Self {
        let arguments = [nodes.to_string(), cores.to_string()];
        let port = free_ports(nodes + 1).to_string();
        Self::start(
            SCRIPT,
            &arguments,
            &[("TESTBED_PORT", &port), ("TESTBED_CONF", conf)],
            settings,
        )
    }

    /// A Slurm with accounting, limits and preemption. The script says what `variables` may hold.
    pub fn site(variables: &[(&str, &str)], settings: &str) -> Self {
        let port = free_ports(10).to_string();
        Self::start(SITE_SCRIPT, &[], &[variables, &[("SITE_PORT", &port)]].concat(), settings)
    }

    fn start(
        script: &'static str,
        arguments: &[String],
        variables: &[(&str, &str)],
        settings: &str,
    ) -> Self {
        assert!(geteuid().is_root(), "the Slurm test bed needs root: use tests/run");
        let grid = Grid::new();
        let mut up = Command::new(script);
        up.arg("up").arg(grid.path("slurm")).args(arguments).envs(variables.iter().copied()).text();
        let bed = Self(grid, script);

        // The checkout may lie where other users cannot look. Writing the copy in this process
        // would let another test's fork hold it open, and so make it impossible to run.
        Command::new("cp").arg(env!("CARGO_BIN_EXE_gleaner")).arg(bed.root()).text();
        bed.write_scavenger_file("alpha", System::Slurm, "slurm/home/grid", settings);
        let grid = User::from_name("grid").unwrap().unwrap().uid.as_raw();
        std::os::unix::fs::chown(bed.path("cluster.token"), Some(grid), None).unwrap();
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
}

impl Site for Testbed {
    fn system(&self) -> System {
        System::Slurm
    }

    fn lists_jobs(&self) -> bool {
        !self.read("slurm/slurm.conf").contains("PrivateData=jobs")
    }

    fn folder(&self) -> PathBuf {
        self.path("slurm/home/grid")
    }

    fn as_user(&self, line: &str) -> Command {
        let mut command = self.command("grid", self.path("gleaner"));
        command.args(line.split_whitespace());
        command
    }

    fn command_path(&self, name: &str) -> PathBuf {
        let conf = self.path("slurm/slurm.conf");
        let script =
            self.write("wrapper", format!("#!/bin/sh\nSLURM_CONF={conf:?} exec {name} \"$@\"\n"));
        Command::new("install").arg(script).arg(self.path(name)).text();
        self.path(name)
    }

    fn owner_submits(&self, nodes: usize, is_held: bool) -> String {
        self.sbatch("owner", &format!("--nodes={nodes} {}", if is_held { "--hold" } else { "" }))
    }

    fn runs(&self, job: &str) -> bool {
        self.state_of(job) == "RUNNING"
    }

    fn owner_cancels(&self, job: &str) {
        self.slurm(&format!("scancel {job}"));
    }

    fn own_jobs(&self) -> Vec<String> {
        self.slurm("squeue --noheader --user=grid --format=%i --sort=i")
            .lines()
            .map(String::from)
            .collect()
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        let _ = Command::new(self.1).arg("down").arg(self.path("slurm")).output();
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
