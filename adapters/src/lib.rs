//! Batch systems behind one trait. This crate knows nothing of units.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

mod cleo;
pub mod command;
mod limits;
mod mpi;
mod pbs;
mod settings;
mod slurm;
mod suppz;
mod system;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use async_trait::async_trait;
use gleaner_policy::snapshot::{Capacity, Snapshot};

pub use crate::mpi::{Allocation, MpiJob, OwnJob};
pub use crate::settings::Settings;
pub use crate::system::System;

/// Starts the name of every Gleaner's placeholders.
pub const NAME_PREFIX: &str = "gleaner-";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("`{0}` is not on the PATH; is this a login node of the cluster?")]
    Missing(String),
    #[error("`{command}` failed: {cause}")]
    Failed { command: String, cause: String },
    #[error("cannot read the output of `{command}`: {cause}")]
    Unreadable { command: &'static str, cause: String },
    #[error("{0}")]
    Misconfigured(String),
}

impl Error {
    fn unreadable(command: &'static str, cause: impl Into<String>) -> Self {
        Self::Unreadable { command, cause: cause.into() }
    }

    fn cut_off(command: &'static str) -> Self {
        Self::unreadable(command, "it is cut off or has an unknown form")
    }
}

/// What a batch system lets an ordinary user do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Abilities {
    pub chooses_nodes: bool,
    pub lowers_priority: bool,
    /// A cancel signals a job at once and gives it time to save. Elsewhere it is asked first.
    pub cancels_gently: bool,
    pub launch: Launch,
    /// Holds the node's name inside a job.
    pub node_variable: &'static str,
}

/// How often a placeholder's script is started on each of its nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Launch {
    Once,
    /// By an MPI launcher, which may pin it to a core, or start several. The node is all ours.
    AtLeastOnce,
    /// By an MPI launcher, for each core that is ours.
    PerCore,
}

/// A placeholder to submit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Submission {
    pub tag: String,
    /// Where nodes cannot be chosen, only their number counts.
    pub nodes: Vec<String>,
    pub each: Capacity,
    /// It leaves the rest of each node to other jobs.
    pub is_part: bool,
    pub partition: String,
    /// Whole minutes.
    pub time: Duration,
    /// An executable bash script for every node, with the placeholder's name as its own.
    pub script: PathBuf,
}

impl Submission {
    pub fn name(&self) -> String {
        format!("{NAME_PREFIX}{}", self.tag)
    }
}

/// What an ordinary account can find out about where placeholders do the least harm.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Survey {
    /// Those whose jobs are preempted or cost nothing. With none, the default one is the best.
    pub partitions: Vec<String>,
    /// Likewise.
    pub qos: Option<String>,
    /// What remains with the present settings.
    pub risks: Vec<Risk>,
    /// What the site's administrator could add, so that placeholders can delay nobody.
    pub guide: String,
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Risk {
    pub detail: String,
    pub fix: String,
}

#[async_trait]
pub trait BatchSystem: Send + Sync {
    fn abilities(&self) -> Abilities;

    /// Never takes a failed command for an empty queue.
    async fn poll(&mut self) -> Result<Snapshot, Error>;

    /// Gives no id: the next poll finds the job by its tag. It may do so even after an error.
    async fn submit(&mut self, submission: &Submission) -> Result<(), Error>;

    /// Lets placeholders start that were submitted held.
    async fn release(&mut self, _ids: &[String]) -> Result<(), Error> {
        Ok(())
    }

    /// Ends jobs by their ids. One that has gone already is no error.
    async fn cancel(&mut self, ids: &[String]) -> Result<(), Error>;

    /// Where a cancel is gentle: tells these jobs' workers to leave, in a way that their programs
    /// do not notice.
    async fn ask_to_leave(&mut self, ids: &[String]) -> Result<(), Error> {
        self.cancel(ids).await
    }

    /// Whether the end of a job's output says that it was preempted.
    fn tells_of_preemption(&self, _output: &str) -> bool {
        false
    }

    /// For a system that reads no directives: its submit command, as a comment for the job's script.
    fn mpi_remark(&self, _job: &MpiJob) -> String {
        String::new()
    }

    /// Submits an executable script, and gives the job's id. Under
    /// [`Launch::Once`] it starts the ranks itself; elsewhere it is started for each rank.
    async fn submit_mpi(&mut self, job: &MpiJob, script: &Path) -> Result<String, Error>;

    /// Never takes a failed command for none.
    async fn own_jobs(&mut self) -> Result<Vec<OwnJob>, Error>;

    /// What the system's accounting has of one of the account's jobs, if it tells.
    async fn allocations(&mut self, _job: &OwnJob) -> Result<Vec<Allocation>, Error> {
        Ok(Vec::new())
    }

    /// Reads the site's settings, as far as the system tells them.
    async fn survey(&mut self) -> Result<Survey, Error> {
        let guide = "Gleaner knows of no setting in this batch system that preempts its jobs.\n";
        Ok(Survey { guide: guide.into(), ..Survey::default() })
    }
}
