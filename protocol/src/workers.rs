//! What the API says about the machines that run units.

use gleaner_workunits::Name;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct WorkerStatus {
    pub node: String,
    pub cluster: Name,
    /// The user, cluster or volunteer whose token it has.
    pub owner: Name,
    pub cores: u32,
    /// Units whose program runs.
    pub running: u32,
    /// Unix time.
    pub last_seen: i64,
    /// It has not been heard from in time, so its units have gone to others.
    pub silent: bool,
}
