//! A cluster as its scavenger sees it: its nodes, its load and the schedule that it expects.

use gleaner_workunits::ids::Name;
use gleaner_workunits::quantity::Span;
use gleaner_workunits::resources::Resources;
use serde::{Deserialize, Serialize};

use crate::cluster::{ByState, NodeState, Profile};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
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
}

/// A partition as a new job would find it. Placeholders' nodes count as free.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prospect {
    pub name: String,
    /// A job that names no partition may go here.
    pub is_default: bool,
    pub max_time: Option<Span>,
    /// Each kind of node, and how many there are.
    pub nodes: Vec<(Resources, u32)>,
    /// The same for what is free on them now.
    pub free_now: Vec<(Resources, u32)>,
    /// The cores that the schedule leaves from each of these times on. Empty where jobs are hidden.
    pub free_cores: Vec<(Span, u64)>,
}

/// Nodes that are alike.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeGroup {
    pub state: NodeState,
    pub each: Resources,
    pub names: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub cores: ByState,
    pub waiting_jobs: u32,
    /// Absent where jobs are hidden.
    pub waiting_cores: Option<u64>,
}

/// Cores that owners have or will get, if every job runs to its time limit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
            outlook.partitions.iter().map(|it| (&it.name, it.is_default, it.max_time))
        }
        self.load != earlier.load
            || partitions(self).ne(partitions(earlier))
            || self.nodes != earlier.nodes
            || waiting(self).ne(waiting(earlier))
    }
}

/// What the server knows of a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterStatus {
    pub name: Name,
    pub profile: Profile,
    /// Absent until its scavenger has sent one.
    pub outlook: Option<Outlook>,
}

/// The last load of a minute. A scavenger sends one at least every five minutes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastLoad {
    /// The minute's start, in Unix time.
    pub at: i64,
    #[serde(flatten)]
    pub load: Load,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LoadsQuery {
    /// Unix time.
    pub after: i64,
}
