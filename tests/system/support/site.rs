//! A cluster as its users see it, whichever batch system it has.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use gleaner_adapters::System;

use super::{Grid, Process, Run, note, wait_for, wait_until};

pub trait Site: Deref<Target = Grid> {
    fn system(&self) -> System;
    /// Whether the scavenger can see what waiting jobs need.
    fn lists_jobs(&self) -> bool;
    /// The user's own, with the scavenger's `state` and `scratch` in it.
    fn folder(&self) -> PathBuf;
    /// Runs `gleaner` on the login node.
    fn as_user(&self, line: &str) -> Command;
    /// Works from any environment.
    fn command_path(&self, name: &str) -> PathBuf;
    /// Gives the id of a job that takes whole nodes until it is cancelled.
    fn owner_submits(&self, nodes: usize, is_held: bool) -> String;
    fn runs(&self, job: &str) -> bool;
    fn owner_cancels(&self, job: &str);
    /// The ids of the user's jobs, waiting or running.
    fn own_jobs(&self) -> Vec<String>;

    fn scavenger(&self, line: &str) -> Command {
        self.as_user(&format!(
            "scavenger {line} --config {}",
            self.path("scavenger.toml").display()
        ))
    }

    fn start_scavenger(&self) -> Process {
        self.scavenger("run").stderr(self.log("scavenger")).start()
    }

    #[track_caller]
    fn wait_to_run(&self, job: &str) {
        wait_until("an owner's job to start", || self.runs(job));
    }

    /// The scavenger's clock, in milliseconds, at its latest successful poll.
    fn heartbeat(&self) -> Option<u64> {
        std::fs::read_to_string(self.folder().join("state/heartbeat")).ok()?.trim().parse().ok()
    }

    fn wait_for_polls(&self, count: usize) {
        let mut seen = std::collections::BTreeSet::new();
        wait_for("polls", || {
            seen.extend(self.heartbeat());
            note(|| format!("the heartbeats {seen:?}"));
            seen.iter().nth(count).copied()
        });
    }

    /// Waits until so many units' programs are in one of their pauses.
    #[track_caller]
    fn wait_for_sleepers(&self, count: usize) {
        let processes = || super::processes_in(&self.folder().join("scratch"));
        wait_until("programs at work", || {
            processes().iter().filter(|it| it.1.starts_with("sleep")).count() == count
        });
    }
}
