//! Messages between a scavenger and the server.

use std::collections::BTreeMap;

use gleaner_workunits::ids::Name;
use gleaner_workunits::quantity::Span;
use gleaner_workunits::resources::Resources;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterReport {
    pub projects: Vec<Name>,
    pub profile: Profile,
    pub placeholders: BTreeMap<Name, PlaceholderPhase>,
}

/// What the cluster looks like, for the page and for telling why units wait.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub nodes: NodeCounts,
    /// Each kind of node that the scavenger may take.
    pub node_kinds: Vec<Resources>,
    /// The working time of its longest placeholder.
    pub longest: Span,
    /// Why it takes no nodes, if that is so.
    pub hindrance: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeCounts {
    pub idle: u32,
    pub owner: u32,
    pub placeholder: u32,
    pub unavailable: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlaceholderPhase {
    /// Its workers speak for themselves.
    Live,
    /// Its workers have gone, and the scavenger keeps their leases while it uploads what they left.
    HandingOver,
    /// It was given back: what its workers still hold is released.
    Yielded,
    /// It ended by itself: what its workers still hold is lost.
    Ended,
}

/// The work that waits for this cluster, and what became of its placeholders.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub waiting: Vec<WaitingUnits>,
    pub placeholders: BTreeMap<Name, PlaceholderWork>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingUnits {
    pub count: u64,
    pub need: Resources,
    /// The time that a unit is declared to need in one piece. It cannot run with less.
    pub expected_time: Span,
    /// The time that units have turned out to need. They get as near to it as the cluster allows.
    pub wanted_time: Span,
    /// Nodes on which their program cannot start.
    pub avoid: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlaceholderWork {
    /// A worker in it has reached the server.
    pub arrived: bool,
    /// It has been given at least one unit.
    pub worked: bool,
    /// The units that it holds now.
    pub units: u32,
    /// Core time that would be lost if it were killed now.
    pub unsaved: Span,
    /// The server has acted on its end.
    pub settled: bool,
}
