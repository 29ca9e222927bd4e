//! A changed job that takes the place of an earlier one, and keeps what that has computed.

use std::fmt;

use gleaner_workunits::files::InnerPath;
use gleaner_workunits::job::Job;
use gleaner_workunits::{Digest, JobId, counted};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateRequest {
    pub job: Job<Digest>,
    /// Keep every done unit with the same parameters, whatever else has changed.
    #[serde(default)]
    pub keep_done: bool,
    /// Only count, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Files in its bundles that no unit reads, such as its table. They may change freely.
    #[serde(default)]
    pub not_inputs: Vec<InnerPath>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Updated {
    /// The job under which the work goes on. Absent for a dry run.
    pub id: Option<JobId>,
    #[serde(flatten)]
    pub changeover: Changeover,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// What an update does with the units.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Changeover {
    /// Those that keep their results.
    pub kept: i64,
    pub to_run: i64,
    /// Of `to_run`, those that run on, or start from a checkpoint.
    pub continued: i64,
    /// Results that only the earlier job has now.
    pub set_aside: i64,
}

impl fmt::Display for Changeover {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { kept, to_run, continued, set_aside } = *self;
        write!(f, "keeps {} and runs {to_run}", counted(kept, "unit"))?;
        if continued > 0 {
            write!(f, ", {continued} of them from where they are")?;
        }
        if set_aside > 0 {
            write!(f, "; it sets {} aside", counted(set_aside, "result"))?;
        }
        Ok(())
    }
}
