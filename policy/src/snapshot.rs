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
    /// Every partition that is up, and whether it is the cluster's default.
    pub open_partitions: Vec<(Partition, bool)>,
    /// This scavenger's own, and no others.
    pub placeholders: Vec<Placeholder>,
    pub queue: Queue,
    /// How long before a reserved time a job must end for the scheduler to let it in.
    pub hole_margin: Duration,
    pub room: Room,
}

/// The most placeholders that the batch system has room for without keeping other jobs out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Room {
    pub jobs: Option<u32>,
    pub waiting: Option<u32>,
}

impl Snapshot {
    /// With no nodes.
    pub fn of(queue: Queue) -> Self {
        let (nodes, pools, partitions, open_partitions, placeholders, hole_margin, room) =
            Default::default();
        Self { nodes, pools, partitions, open_partitions, placeholders, queue, hole_margin, room }
    }

    /// What a failed poll shows.
    pub fn unknown(cause: String) -> Self {
        Self::of(Queue::Unknown(cause))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Capacity {
    pub cores: u32,
    pub memory_mib: u64,
    pub gpus: u32,
}

impl Capacity {
    pub fn cores(cores: u32) -> Self {
        Self { cores, ..Self::default() }
    }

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
    /// How long until maintenance or an administrator's reservation takes it.
    pub closes_in: Option<Duration>,
}

impl Node {
    /// One that is up and unused.
    pub fn idle(name: String, capacity: Capacity) -> Self {
        Self {
            name,
            capacity,
            used: Capacity::default(),
            condition: Condition::Up,
            closes_in: None,
        }
    }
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
    /// Other users' jobs are hidden, all but how many wait.
    Counted { waiting: u32 },
    /// The cause, in words.
    Unknown(String),
}

impl Queue {
    /// Whether some owner job is known to wait for nodes.
    pub fn has_waiting(&self) -> bool {
        match self {
            Self::Listed { waiting, .. } => {
                waiting.iter().any(|job| job.obstacle != Obstacle::Other)
            }
            Self::Counted { waiting } => *waiting > 0,
            Self::Unknown(_) => false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunningJob {
    /// Its cores on each of its nodes. Over all jobs they add up to what the node shows as used.
    pub shares: Vec<(NodeId, u32)>,
    pub elapsed: Duration,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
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
        Self { min_nodes: count, max_nodes: Some(count), exclusive: true, ..Self::cores(count) }
    }

    /// On any nodes, which it may share.
    pub fn cores(cores: u32) -> Self {
        Self { min_nodes: 1, max_nodes: None, cores, each: Capacity::cores(1), exclusive: false }
    }

    /// The cores that it keeps from others, on nodes of this size.
    pub fn cores_taken(&self, node_cores: u64) -> u64 {
        let (nodes, cores) = (u64::from(self.min_nodes), u64::from(self.cores));
        let taken = match self.exclusive {
            true => nodes.max(cores.div_ceil(node_cores.max(1))) * node_cores,
            false => cores.max(nodes * u64::from(self.each.cores)),
        };
        taken.max(1)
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
