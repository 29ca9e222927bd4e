//! One account and no server to set up: a server of its own, with a worker or a scavenger beside it.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod account;
pub mod demo;
mod folder;
mod layout;
pub mod machine;
mod queue;
pub mod run;
mod scavenge;

use gleaner_protocol::jobs::JobStatus;
use gleaner_workunits::{JobSpec, Name};

pub use crate::folder::RunFolder;

/// Takes out of a job what says where on a grid it belongs. Gives a warning if that is missed.
fn make_personal(spec: &mut JobSpec) -> Option<String> {
    (spec.project, spec.needs.clusters) = (Name::default_project(), Vec::new());
    spec.place.iter_mut().for_each(|place| place.inode = None);
    spec.webhook.take().map(|_| "only a server calls `webhook`; `notify` sends a mail".to_owned())
}

/// Where a run speaks to the person who started it.
pub trait Console {
    fn say(&self, message: &str);
    /// Gets each new status of the job, and is dropped when the job is no longer followed.
    fn progress_bar(&self) -> Box<dyn FnMut(&JobStatus)>;
    /// From now on, the ordinary doings of servers and workers are noise.
    fn log_warnings_only(&self);
}
