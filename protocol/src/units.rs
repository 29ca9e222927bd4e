//! What the API says about a job's units, one by one and at a glance.

use gleaner_workunits::files::InnerPath;
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::params::Params;
use gleaner_workunits::{Digest, StoredFile, UnitIndex};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::jobs::UnitCounts;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UnitStatus {
    pub index: UnitIndex,
    #[schema(value_type = BTreeMap<String, String>)]
    pub params: Params,
    pub state: UnitState,
    pub reason: Option<String>,
    /// The cube that it was split from.
    pub parent: Option<UnitIndex>,
    /// From 0 to 1, as its program says.
    pub progress: f64,
    /// The number of its newest attempt, or 0.
    pub latest_attempt: u32,
    /// Oldest first.
    pub checkpoints: Vec<SavedCheckpoint>,
    pub outputs: Vec<StoredFile>,
    /// What its latest failed attempt left in its folder, until it is done.
    pub failure_files: Vec<StoredFile>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SavedCheckpoint {
    /// The number of the attempt that saved it.
    pub attempt: u32,
    /// Which of that attempt's checkpoints it is, from 1.
    pub sequence: u32,
    /// Those that the unit has written or changed, and that are one blob each.
    pub files: Vec<StoredFile>,
    pub large_files: Vec<ChunkedFile>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ChunkedFile {
    pub path: InnerPath,
    /// The blobs that make the file when they are joined.
    pub chunks: Vec<Digest>,
    pub size: u64,
    pub executable: bool,
}

/// A run of units in the job's own order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Tile {
    pub first: UnitIndex,
    pub units: UnitCounts,
    /// Cubes that have been replaced by smaller ones, beside `units`.
    pub split: i64,
}

/// Failed units whose reasons and error messages differ at most in their numbers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Cause {
    pub count: i64,
    /// The first few.
    pub units: Vec<UnitIndex>,
    /// Of the first unit.
    pub reason: String,
    pub stderr: String,
}
