//! How messages travel: the HTTP client, and the spool for nodes with no route out.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod client;
pub mod heartbeat;
mod link;
mod pieces;
pub mod spool;

use std::io;

pub use crate::link::Link;

/// Runs file work off the runtime's threads, since a shared file system can hang.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
