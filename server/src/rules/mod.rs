//! The server's decisions, as pure functions.

pub mod allotment;
pub mod ledger;
pub mod waiting;
