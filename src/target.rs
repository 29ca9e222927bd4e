//! The job that a command is about: a number, or a run's folder.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use gleaner_local::RunFolder;
use gleaner_protocol::jobs::JobStatus;
use gleaner_transport::client::Client;
use gleaner_workunits::JobId;

use crate::account;

#[derive(Debug, Clone)]
pub enum Target {
    Job(JobId),
    Run(RunFolder),
}

impl From<std::ffi::OsString> for Target {
    fn from(word: std::ffi::OsString) -> Self {
        let number = word.to_str().and_then(|word| word.parse().ok());
        number.map_or_else(|| Self::Run(RunFolder(PathBuf::from(word))), Self::Job)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Job(id) => id.fmt(f),
            Self::Run(folder) => folder.0.display().fmt(f),
        }
    }
}

impl Target {
    pub async fn open(&self) -> Result<(Client, JobId)> {
        match self {
            Self::Job(id) => Ok((account::client()?, *id)),
            Self::Run(folder) => folder.visit().await,
        }
    }

    /// Why a run's job waits, if nothing will happen to it until its user starts it again.
    pub fn standstill(&self, status: &JobStatus) -> Option<String> {
        let is_left = matches!(self, Self::Run(folder) if !folder.is_worked_on());
        (is_left && !status.has_halted()).then(|| {
            format!("no run is at work in {self}; the same `gleaner run` as before continues it")
        })
    }
}
