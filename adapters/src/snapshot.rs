//! A cluster as one poll shows it. Times are relative to the poll, so no two clocks are compared.

use std::time::Duration;

/// A position in [`Snapshot::nodes`].
pub type NodeId = usize;
/// A position in [`Snapshot::pools`].
pub type PoolId = usize;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    pub nodes: Vec<Node>,
    /// Sets of nodes that a job may be confined to: partitions, narrowed by the job's own wishes.
    pub pools: Vec<Vec<NodeId>>,
    /// Where placeholders may go, the preferred first.
    pub partitions: Vec<Partition>,
    /// This scavenger's own, and no others.
    pub placeholders: Vec<Placeholder>,
    pub queue: Queue,
}

impl Snapshot {
    /// What a failed poll shows.
    pub fn unknown(cause: String) -> Self {
        let (nodes, pools, partitions, placeholders) = Default::default();
        Self { nodes, pools, partitions, placeholders, queue: Queue::Unknown(cause) }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capacity {
    pub cores: u32,
    pub memory_mib: u64,
    pub gpus: u32,
}

impl Capacity {
    #[must_use]
    pub fn less(self, other: Self) -> Self {
        Self {
            cores: self.cores.saturating_sub(other.cores),
            memory_mib: self.memory_mib.saturating_sub(other.memory_mib),
            gpus: self.gpus.saturating_sub(other.gpus),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        other.less(self) == Self::default()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub capacity: Capacity,
    /// What owner jobs use of it.
    pub used: Capacity,
    pub condition: Condition,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Up,
    /// A job is just leaving it. It is about to be free.
    Clearing,
    /// Owners' jobs may get it but placeholders should not: it is powered down, or in a state
    /// that Gleaner does not know.
    OwnersOnly,
    /// Down, draining or reserved.
    Closed,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    pub pool: PoolId,
    pub max_time: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placeholder {
    pub id: String,
    pub tag: String,
    pub state: PlaceholderState,
    /// Those it has, or else those it asks for.
    pub nodes: Vec<NodeId>,
    pub time_left: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PlaceholderState {
    Waiting,
    Running,
    Leaving,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Queue {
    /// Every owner job. Waiting ones are in the scheduler's order.
    Listed { running: Vec<RunningJob>, waiting: Vec<WaitingJob> },
    /// The cause, in words.
    Unknown(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunningJob {
    pub nodes: Vec<NodeId>,
    /// Absent if it has no limit.
    pub time_left: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WaitingJob {
    /// For an array, it changes whenever a task starts.
    pub id: String,
    /// How many such jobs could start together: more than one for an array.
    pub copies: u32,
    /// It runs within one of these.
    pub pools: Vec<PoolId>,
    /// Nodes that it asks for by name.
    pub required: Vec<NodeId>,
    pub request: Request,
    pub time_limit: Option<Duration>,
    pub obstacle: Obstacle,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    pub min_nodes: u32,
    /// Absent if it may spread over any number.
    pub max_nodes: Option<u32>,
    /// Over all its nodes.
    pub cores: u32,
    /// The least that it needs on each node.
    pub each: Capacity,
    pub exclusive: bool,
}

impl Request {
    pub fn whole_nodes(count: u32) -> Self {
        let each = Capacity { cores: 1, ..Capacity::default() };
        Self { min_nodes: count, max_nodes: Some(count), cores: count, each, exclusive: true }
    }
}

/// What keeps a job waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// A lack of nodes, or a reason that Gleaner does not know.
    Nodes,
    /// A limit that placeholders count toward, so idle nodes are no help to it.
    SharedLimit,
    /// Something that no yield can change: it is held, dependent, or not allowed to run.
    Other,
}
