//! Tests of the `gleaner` binary, used as a person would use it.
#![allow(clippy::unwrap_used, clippy::panic, reason = "clippy takes helpers for product code")]

mod bad_input;
mod boinc;
mod commands;
mod conformance;
mod data;
mod debugging;
mod defaults;
mod jobs;
mod local;
mod mpi;
mod operations;
mod own_queue;
mod protocol;
mod searches;
mod series;
mod setup;
mod simulate;
mod slurm;
mod spool;
mod standin;
mod stopping;
mod support;
mod volunteers;
mod web;
mod whole;
mod worker;
