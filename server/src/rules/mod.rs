//! The server's decisions, as pure functions.

pub mod alarms;
pub mod allocator;
pub mod blame;
pub mod causes;
pub mod columns;
pub mod control;
pub mod counters;
pub mod estimate;
pub mod loads;
pub mod losses;
pub mod milestones;
pub mod needs;
pub mod pace;
pub mod placement;
pub mod quorum;
pub mod rights;
pub mod sample;
pub mod search;
pub mod selection;
pub mod share;
pub mod throttle;
pub mod tiles;
pub mod troubles;
pub mod updates;
pub mod waiting;
pub mod whereabouts;
