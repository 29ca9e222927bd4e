//! An ordinary parallel job, as the adapters take it.

use std::path::PathBuf;
use std::time::Duration;

/// It goes into the queue at normal priority. Slurm and PBS read all that it asks for from `args`
/// and its script.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MpiJob {
    pub ranks: u32,
    /// Absent if the ranks may lie anywhere.
    pub nodes: Option<u32>,
    /// Cores for each rank.
    pub threads: u32,
    pub minutes: u64,
    pub partition: Option<String>,
    /// Passed on to the submit command.
    pub args: Vec<String>,
    /// Slurm and PBS are asked from here. The others run a script in its own folder.
    pub folder: PathBuf,
    /// A person submits it, and expects it to have their variables.
    pub is_personal: bool,
}

/// A job of the account that is in the queue or running.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnJob {
    pub id: String,
    pub name: String,
}

/// What one run, or one component, of a job has been given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allocation {
    pub cores: u64,
    pub time: Duration,
}
