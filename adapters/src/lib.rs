//! Batch systems behind one trait. This crate knows nothing of units.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod command;
pub mod slurm;
mod snapshot;

use std::future::Future;
use std::time::Duration;

pub use crate::snapshot::*;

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

/// A placeholder to submit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Submission {
    pub tag: String,
    pub nodes: Vec<String>,
    pub partition: String,
    /// Whole minutes.
    pub time: Duration,
    pub script: String,
}

/// How a placeholder's script starts a command once on each of its nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Launcher {
    /// Shell words that go before the command.
    pub prefix: String,
    /// The variable in which each copy finds its node's name.
    pub node_variable: &'static str,
}

pub trait BatchSystem: Send {
    fn launcher(&self, nodes: usize) -> Launcher;

    /// Never takes a failed command for an empty queue.
    fn poll(&mut self) -> impl Future<Output = Result<Snapshot, Error>> + Send;

    /// Gives no id: the next poll finds the job by its tag. It may do so even after an error.
    fn submit(&mut self, submission: &Submission)
    -> impl Future<Output = Result<(), Error>> + Send;

    /// Ends placeholders by their ids, with time for the workers to save.
    fn cancel(&mut self, ids: &[String]) -> impl Future<Output = Result<(), Error>> + Send;
}
