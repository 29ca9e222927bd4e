//! One account and no server to set up: a server of its own, with a worker or a scavenger beside it.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

mod database;
pub mod demo;
mod folder;
pub mod run;
mod scavenge;

use gleaner_protocol::jobs::JobStatus;

pub use crate::folder::{ADVICE, RunFolder};

/// Where a run speaks to the person who started it.
pub trait Console {
    fn say(&self, message: &str);
    /// Gets each new status of the job, and is dropped when the job is no longer followed.
    fn progress_bar(&self) -> Box<dyn FnMut(&JobStatus)>;
    /// From now on, the ordinary doings of servers and workers are noise.
    fn log_warnings_only(&self);
}
