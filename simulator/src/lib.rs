//! Model batch systems: one replays workload logs, and [`live`] is the cluster of the demo.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod chart;
pub mod figures;
pub mod live;
mod machine;
mod nodes;
pub mod replay;
mod scavengers;
pub mod scheduler;
pub mod workload;

/// An instant of a replay, or a length of time in it.
pub type Seconds = u64;
