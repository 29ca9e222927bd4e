//! Tests of the `gleaner` binary, used as a person would use it.
#![allow(clippy::unwrap_used, clippy::panic, reason = "clippy takes helpers for product code")]

mod bad_input;
mod commands;
mod local;
mod protocol;
mod simulate;
mod slurm;
mod support;
mod worker;
