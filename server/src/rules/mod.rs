//! The server's decisions, as pure functions.

pub mod columns;
pub mod control;
pub mod deal;
pub mod ledger;
pub mod milestones;
pub mod placement;
pub mod share;
pub mod waiting;
