//! The grid's log, and what is sent out of it.

use gleaner_workunits::JobId;
use gleaner_workunits::lifecycle::JobState;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::search::SatVerdict;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobEvent {
    /// Unix time.
    pub at: i64,
    /// A user, a cluster or `server`.
    pub actor: String,
    /// Absent for a change to the grid itself.
    pub job: Option<JobId>,
    /// Only in the log of the whole grid.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job_name: Option<String>,
    pub kind: EventKind,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Submitted,
    /// Its earlier jobs are done.
    Released,
    PickedUp,
    Queued,
    Started,
    Restarted,
    Moved,
    /// By one cluster. Another may take the MPI job.
    Refused,
    Paused,
    Resumed,
    Closed,
    Retried,
    /// A changed job has taken the place of another.
    Updated,
    /// Single units were cancelled.
    Dropped,
    Hung,
    /// Volunteers' results have differed.
    Disputed,
    Done,
    Failed,
    Cancelled,
    Webhook,
    Mail,
    /// These five concern the grid itself.
    Added,
    Changed,
    Revoked,
    Deleted,
    LoggedIn,
    /// The rest are the grid's troubles, which go to `--alert`.
    ClusterSilent,
    ClusterReturned,
    TokenRefused,
    BudgetSpent,
    DiskNearlyFull,
    Stalled,
    Restored,
}

impl EventKind {
    /// Its detail is a sentence of its own, which names what it is about.
    pub fn is_a_trouble(self) -> bool {
        use EventKind::*;
        matches!(
            self,
            ClusterSilent
                | ClusterReturned
                | TokenRefused
                | BudgetSpent
                | DiskNearlyFull
                | Stalled
                | Restored
        )
    }
}

impl std::fmt::Display for EventKind {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
pub struct EventsQuery {
    /// Only the events from this Unix time on, and the oldest first.
    pub since: Option<i64>,
}

/// What a job's webhook is sent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Notification {
    pub id: JobId,
    pub name: String,
    pub state: JobState,
    pub event: EventKind,
    /// Only of a job of cubes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<SatVerdict>,
    pub at: i64,
    /// One line for people, which chat services show.
    pub text: String,
}

/// What `--alert` and a job's `notify` are sent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Alert {
    pub event: EventKind,
    pub at: i64,
    pub text: String,
}
