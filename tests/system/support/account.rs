//! An account on a cluster, with no server.

use std::process::Command;

use serde_json::Value;

use super::{Process, Run, Site, wait_for};

pub struct Account<'a, S>(pub &'a S);

impl<'a, S: Site> Account<'a, S> {
    /// It has the site's scavenger, less the three lines about the server.
    pub fn on(site: &'a S) -> Self {
        let file = site.read("scavenger.toml");
        site.write("own/gleaner/scavenger.toml", Vec::from_iter(file.lines().skip(3)).join("\n"));
        Self(site)
    }

    pub fn gleaner(&self, line: &str) -> Command {
        let mut command = self.0.as_user(line);
        command.env("XDG_CONFIG_HOME", self.0.path("own")).current_dir(self.0.root());
        command
    }

    pub fn ask(&self, line: &str) -> Value {
        self.gleaner(line).arg("--json").json()
    }

    pub fn start_scavenger(&self) -> Process {
        self.gleaner("scavenger run").stderr(self.0.log("scavenger")).start()
    }

    /// Gives the job's rows.
    #[track_caller]
    pub fn finish(&self, job: u64) -> Vec<Value> {
        wait_for("the job to end", || {
            let units = &self.ask(&format!("status {job}"))["units"];
            let is_over = units["waiting"] == 0 && units["running"] == 0;
            is_over.then(|| self.ask(&format!("results {job}")).as_array().unwrap().clone())
        })
    }
}
