//! The pages of users, projects, clusters and the event log.

pub mod clusters;
pub mod events;
pub mod projects;
pub mod users;
