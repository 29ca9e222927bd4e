//! A look at a file of a unit that runs. Its worker cannot be called, so the question waits at the
//! server for the worker's next report.

use gleaner_workunits::AttemptId;
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::output::Output;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// How much of a stream's or a file's end is shown.
pub const PEEK_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PeekRequest {
    pub file: InnerPath,
    /// That of the answer before, which had no `content` yet.
    pub ticket: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Peek {
    pub ticket: i64,
    /// The file's end. Absent until its worker has answered.
    pub content: Option<Output>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeekQuestion {
    pub ticket: i64,
    pub attempt: AttemptId,
    pub file: InnerPath,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeekAnswer {
    pub ticket: i64,
    /// Or why the file cannot be read.
    pub content: Result<Output, String>,
}
