//! The server's decisions, as pure functions.

pub mod allocator;
pub mod blame;
pub mod causes;
pub mod columns;
pub mod control;
pub mod counters;
pub mod loads;
pub mod milestones;
pub mod pace;
pub mod placement;
pub mod quorum;
pub mod rights;
pub mod share;
pub mod throttle;
pub mod tiles;
pub mod troubles;
pub mod waiting;
pub mod whereabouts;
