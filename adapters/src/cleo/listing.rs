//! Reads `cleo-client -V`.

use std::collections::HashMap;

use crate::Error;

/// Leaves out the jobs' arguments and paths, which users control.
pub const EVERY_JOB: &str = "MmPpsOBcfo";
pub const OWN_JOBS: &str = "MmPpsOBco";

/// A queue's or a job's values. The first of each key stands.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Values(HashMap<String, String>);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CleoQueue {
    pub values: Values,
    pub jobs: Vec<Values>,
}

impl Values {
    pub fn text(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    pub fn number(&self, key: &str) -> u64 {
        self.text(key).parse().unwrap_or(0)
    }

    /// Each as `node:number`.
    pub fn cpus(&self, key: &str) -> impl Iterator<Item = &str> {
        self.text(key).split(',').filter(|cpu| !cpu.is_empty())
    }

    fn has(&self, keys: &[&str]) -> bool {
        keys.iter().all(|key| self.0.contains_key(*key))
    }
}

impl CleoQueue {
    pub fn name(&self) -> &str {
        self.values.text("Queue")
    }

    /// Each queue numbers its own jobs.
    pub fn id_of(&self, job: &Values) -> String {
        format!("{}:{}", self.name(), job.text("Id"))
    }

    /// Whether the rows agree with the queue's own counts, which no user's text can change.
    pub fn is_genuine(&self) -> bool {
        let running = self.jobs.iter().filter(|job| job.text("State") == "run").count() as u64;
        let keys = ["State", "User", "Np", "Timelimit", "Blocks", "Cpus"];
        running == self.values.number("Running")
            && self.jobs.len() as u64 - running == self.values.number("Queued")
            && self.jobs.iter().all(|job| job.has(&keys))
    }
}

/// The top queue comes first.
pub fn parse(output: &[u8]) -> Result<Vec<CleoQueue>, Error> {
    let (text, mut queues) = (String::from_utf8_lossy(output), Vec::<CleoQueue>::new());
    for line in text.lines() {
        let Some((key, value)) = line.split_once([':', '=']) else { continue };
        if key == "Queue" {
            queues.push(CleoQueue::default());
        }
        let Some(queue) = queues.last_mut() else { continue };
        if key == "Id" {
            queue.jobs.push(Values::default());
        }
        let Values(values) = queue.jobs.last_mut().unwrap_or(&mut queue.values);
        values.entry(key.to_owned()).or_insert_with(|| value.trim().to_owned());
    }
    let keys = ["Free_own", "Free_shared", "Blocked_pe", "Running", "Queued"];
    let is_whole = queues.first().is_some_and(|top| top.values.has(&keys));
    match is_whole && text.ends_with("\n\n") {
        true => Ok(queues),
        false => Err(Error::cut_off("cleo-client")),
    }
}
