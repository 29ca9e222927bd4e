//! Takes a cluster's idle nodes and gives them back. The policy decides; this observes and acts.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod boinc;
pub mod config;
pub mod control;
pub mod environment;
pub mod mpi;
mod placeholder;
pub mod run;
pub mod setup;
pub mod state;
pub mod stop;

use std::io;
use std::path::PathBuf;

use gleaner_adapters::{BatchSystem, Settings};
use gleaner_transport::client;
use gleaner_workunits::Invalid;

use crate::config::Config;
use crate::state::StateFolder;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Batch(#[from] gleaner_adapters::Error),
    #[error(transparent)]
    Server(#[from] client::Error),
    #[error("cannot use {0}: {1}")]
    File(PathBuf, io::Error),
}

/// Names the file in an I/O error.
fn about(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Error {
    |error| Error::File(path.into(), error)
}

/// The batch system that the scavenger's file names.
pub fn batch_system(config: &Config, folder: &StateFolder) -> Box<dyn BatchSystem> {
    config.scheduler.open(adapter_settings(config, folder))
}

fn adapter_settings(config: &Config, folder: &StateFolder) -> Settings {
    let submit = config.submit.clone();
    Settings {
        tag_prefix: folder.tag_prefix(),
        folder: folder.placeholders(),
        user: user(),
        partitions: submit.partitions,
        allowed_partitions: config.site.partitions.clone(),
        account: submit.account,
        qos: submit.qos,
        args: submit.args,
        commands: config.commands(),
        risk_preemption: config.risk_preemption,
        keep_awake: config.keep_awake,
        share_nodes: config.share_nodes,
        cache: None,
    }
}

fn user() -> String {
    let known = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten().map(|it| it.name);
    known.or_else(|| std::env::var("LOGNAME").ok()).unwrap_or_default()
}
