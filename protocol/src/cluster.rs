//! Messages between a scavenger and the server.

use std::collections::BTreeMap;

use gleaner_workunits::platform::Platform;
use gleaner_workunits::{InstallationId, Name, Resources, Span, is_default};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::mpi::MpiAdmission;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterReport {
    pub projects: Vec<Name>,
    pub profile: Profile,
    pub placeholders: BTreeMap<Name, PlaceholderPhase>,
}

/// What the cluster looks like, for the page and for telling why units wait.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Profile {
    pub nodes: ByState,
    /// Each kind of node that the scavenger may take.
    pub node_kinds: Vec<Resources>,
    pub platform: Platform,
    /// The working time of its longest placeholder.
    pub longest: Span,
    /// Why it takes no nodes, if that is so.
    pub hindrance: Option<String>,
    /// Its placeholders die, or it cannot see the queue.
    pub is_backing_off: bool,
    /// Units wait and nodes are idle, but its budget pays for none.
    #[serde(skip_serializing_if = "is_default")]
    pub is_out_of_budget: bool,
    /// Absent if it takes no MPI jobs.
    pub mpi: Option<MpiAdmission>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Idle,
    Owner,
    Placeholder,
    Unavailable,
}

/// A count of nodes or of cores in each state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ByState {
    pub idle: u32,
    pub owner: u32,
    pub placeholder: u32,
    pub unavailable: u32,
}

impl FromIterator<(NodeState, u32)> for ByState {
    fn from_iter<I: IntoIterator<Item = (NodeState, u32)>>(counts: I) -> Self {
        let mut sums = Self::default();
        for (state, count) in counts {
            let sum = match state {
                NodeState::Idle => &mut sums.idle,
                NodeState::Owner => &mut sums.owner,
                NodeState::Placeholder => &mut sums.placeholder,
                NodeState::Unavailable => &mut sums.unavailable,
            };
            *sum = sum.saturating_add(count);
        }
        sums
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlaceholderPhase {
    /// Its workers speak for themselves.
    Live,
    /// It runs, and the scavenger keeps its workers' leases, since their news is slow to come.
    Spooled,
    /// Its workers have gone, and the scavenger keeps their leases while it uploads what they left.
    HandingOver,
    /// It was given back: what its workers still hold is released.
    Yielded,
    /// It ended by itself: what its workers still hold is lost.
    Ended,
}

/// The work that waits for this cluster, and what became of its placeholders.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub waiting: Vec<WaitingUnits>,
    /// The sum over the projects whose units wait.
    pub weight: f64,
    pub placeholders: BTreeMap<Name, PlaceholderWork>,
    /// All the core time on this cluster so far that went into a result or a checkpoint.
    pub kept_core_ms: u64,
    /// What the server finds wrong with the scavenger's settings.
    pub notice: Option<String>,
    pub installation: Option<InstallationId>,
    pub restraint: Restraint,
    /// Some of its units cannot save if the batch system signals all their processes.
    pub has_helpers_to_spare: bool,
}

/// What an operator has asked of a cluster. It can only lower the limits of the scavenger's file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Restraint {
    /// It gives all nodes back, and picks up no MPI jobs.
    pub paused: bool,
    pub max_nodes: Option<u32>,
}

/// What a placeholder runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Payload {
    #[default]
    Units,
    Boinc,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingUnits {
    /// Only the scavenger itself knows of any other than units.
    #[serde(skip)]
    pub payload: Payload,
    pub count: u64,
    pub need: Resources,
    /// The time that a unit is declared to need in one piece. It cannot run with less.
    pub expected_time: Span,
    /// The time that units have turned out to need. They get as near to it as the cluster allows.
    pub wanted_time: Span,
    /// Nodes on which their program cannot start.
    pub avoid: Vec<String>,
}

impl WaitingUnits {
    /// Endless small units, which can use any node for any time.
    pub fn any(payload: Payload) -> Self {
        Self {
            payload,
            count: u64::MAX,
            need: Resources { cores: 1, ..Resources::default() },
            expected_time: Span::ZERO,
            wanted_time: Span::ZERO,
            avoid: Vec::new(),
        }
    }

    /// The time that one needs in one piece, as far as that is known.
    pub fn unbroken_time(&self) -> Span {
        self.expected_time.max(self.wanted_time)
    }
}

impl Demand {
    pub fn plenty(payload: Payload) -> Self {
        Self { waiting: vec![WaitingUnits::any(payload)], ..Self::default() }
    }

    pub fn has_work(&self, payload: Payload) -> bool {
        self.waiting.iter().any(|units| units.payload == payload)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlaceholderWork {
    /// A worker in it has reached the server.
    pub arrived: bool,
    /// It has been given at least one unit.
    pub worked: bool,
    /// A worker in it last asked when no unit waited for the cluster.
    #[serde(default)]
    pub was_not_needed: bool,
    /// The units that it holds now.
    pub units: u32,
    /// Core time that would be lost if it were killed now.
    pub unsaved: Span,
    /// The server has acted on its end.
    pub settled: bool,
}
