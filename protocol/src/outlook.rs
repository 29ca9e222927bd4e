//! A cluster as its scavenger sees it: its nodes, its load and the schedule that it expects.

use gleaner_workunits::{Name, Resources, Span, is_default, states};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::cluster::{ByState, NodeState, Profile, Restraint};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Outlook {
    /// How long ago the poll was. Every other time counts from that poll.
    pub age: Span,
    pub nodes: Vec<NodeGroup>,
    pub load: Load,
    /// Owners' jobs, running and waiting. Absent where they are hidden.
    pub schedule: Option<Vec<Booking>>,
    /// Those that MPI jobs may go to.
    pub partitions: Vec<Prospect>,
    /// The scavenger's latest, oldest first.
    pub decisions: Vec<PastDecision>,
    pub measured: Option<Reading>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PastDecision {
    /// How long before the poll.
    pub age: Span,
    pub action: String,
    pub reason: String,
}

/// Harvest and held time, as the scavenger has measured them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reading {
    /// The first month that it covers.
    pub since: String,
    /// While there was work.
    pub idle_core_hours: f64,
    pub kept_core_hours: f64,
    pub harvest_pct: Option<f64>,
    /// Those seen to start. None are where the queue is hidden.
    pub owner_jobs: u64,
    pub held_jobs: u64,
    pub held_mean_s: f64,
    pub held_p99_s: u64,
    pub held_max_s: u64,
    pub held_over_60s_pct: f64,
    /// Jobs that seemed held, and then did not start on free nodes. They are not among the others.
    #[serde(default)]
    pub doubtful_jobs: u64,
    /// The longest that one of them waited from then on.
    #[serde(default)]
    pub doubtful_max_s: u64,
}

/// A partition as a new job would find it. Placeholders' nodes count as free.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Prospect {
    pub name: String,
    /// A job that names no partition may go here.
    pub is_default: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_down: bool,
    /// The limits on each job.
    pub max_time: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub min_nodes: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_nodes: Option<u32>,
    /// Each kind of node, and how many there are.
    pub nodes: Vec<(Resources, u32)>,
    /// The same for what is free on them now.
    pub free_now: Vec<(Resources, u32)>,
    /// The cores that the schedule leaves from each of these times on. Empty where jobs are hidden.
    pub free_cores: Vec<(Span, u64)>,
}

/// Nodes that are alike.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NodeGroup {
    pub state: NodeState,
    pub each: Resources,
    pub names: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Load {
    pub cores: ByState,
    pub waiting_jobs: u32,
    /// Absent where jobs are hidden.
    pub waiting_cores: Option<u64>,
}

/// Cores that owners have or will get, if every job runs to its time limit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Booking {
    /// The batch system's id of a waiting job. Running jobs that end together share one booking.
    pub job: Option<String>,
    pub cores: u64,
    pub starts_in: Span,
    /// Absent with no time limit.
    pub ends_in: Option<Span>,
}

impl Outlook {
    /// Whether more has happened since `earlier` than that time has passed.
    pub fn differs_from(&self, earlier: &Self) -> bool {
        fn waiting(outlook: &Outlook) -> impl Iterator<Item = &String> {
            outlook.schedule.iter().flatten().filter_map(|booking| booking.job.as_ref())
        }
        fn partitions(outlook: &Outlook) -> impl Iterator<Item = impl PartialEq> {
            outlook.partitions.iter().map(|it| (&it.name, it.is_default, it.is_down, it.max_time))
        }
        fn actions(outlook: &Outlook) -> impl Iterator<Item = &String> {
            outlook.decisions.iter().map(|decision| &decision.action)
        }
        self.load != earlier.load
            || actions(self).ne(actions(earlier))
            || partitions(self).ne(partitions(earlier))
            || self.nodes != earlier.nodes
            || waiting(self).ne(waiting(earlier))
    }
}

/// What the server knows of a cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ClusterStatus {
    pub name: Name,
    pub state: ClusterState,
    /// Since its scavenger last called. Absent if it never has.
    pub silence: Option<Span>,
    /// Those that it accepts.
    pub projects: Vec<Name>,
    pub restraint: Restraint,
    /// All its core time so far that went into results and checkpoints.
    pub harvested_core_hours: f64,
    pub profile: Profile,
    /// Absent until its scavenger has sent one, and in a list of clusters.
    pub outlook: Option<Outlook>,
}

states!(ClusterState {
    #[default]
    New = "new",
    Silent = "silent",
    Paused = "paused",
    BackingOff = "backing_off",
    Harvesting = "harvesting",
    Watching = "watching",
    Retired = "retired",
});

impl ClusterState {
    /// Whether what its scavenger last said still holds.
    pub fn is_heard(self) -> bool {
        !matches!(self, Self::New | Self::Silent | Self::Retired)
    }
}

/// A stretch of time, and the mean load in it. All but `waiting_jobs` count cores.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PastLoad {
    /// Unix time.
    pub at: i64,
    pub until: i64,
    pub owner: f64,
    /// The cores that Gleaner's running MPI jobs asked for. They are among `owner`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mpi: f64,
    pub placeholder: f64,
    pub idle: f64,
    pub unavailable: f64,
    pub waiting_jobs: f64,
    /// Absent where jobs are hidden.
    pub waiting_cores: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default)]
pub struct LoadsQuery {
    /// Unix time.
    pub after: i64,
}
