//! The job file or array script that `run` and `submit` are given.

use std::path::PathBuf;

use anyhow::Result;
use gleaner_workunits::job::NOT_FOR_IDLE_NODES;
use gleaner_workunits::mpi::Tasks;
use gleaner_workunits::packing::JobSource;

use crate::terminal::{self, say};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A script's arguments
    #[arg(value_name = "ARGUMENTS", requires = "job")]
    arguments: Vec<String>,
    /// For a script: its tasks, such as 1-100 or 0-99:5%10, in place of its directive
    #[arg(long, short, value_name = "RANGE", requires = "job")]
    array: Option<Tasks>,
    /// Units in place may be stopped, and started again from the top
    #[arg(long, requires = "job")]
    requeue: bool,
}

impl Options {
    pub fn source(self, path: PathBuf) -> JobSource {
        let Self { arguments, array, requeue } = self;
        JobSource { arguments, array, requeue, ..JobSource::new(path) }
    }
}

/// For work that is bound for idle nodes. A person is asked for the word that its author has not given.
pub fn ask_about_requeue(source: &mut JobSource) -> Result<()> {
    let is_in_doubt =
        || source.read().is_ok_and(|it| it.job.runs_once() && !it.job.avoids_clusters());
    if terminal::is_interactive() && is_in_doubt() {
        say!("{}: {NOT_FOR_IDLE_NODES}.", source.path.display());
        source.requeue = terminal::agrees("Is it safe to start a unit again?")?;
    }
    Ok(())
}
