//! A model batch system.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

pub mod live;
