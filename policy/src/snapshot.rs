//! A cluster as one poll shows it. Times are relative to the poll, so no two clocks are compared.

use std::hash::{DefaultHasher, Hash, Hasher};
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
    /// Every partition, and whether it is the cluster's default.
    pub all_partitions: Vec<(Partition, bool)>,
    /// This scavenger's own, and no others.
    pub placeholders: Vec<Placeholder>,
    pub queue: Queue,
    /// How long before a reserved time a job must end for the scheduler to let it in.
    pub hole_margin: Duration,
    pub passes: Passes,
    pub limits: Vec<Limit>,
}

/// How long the scheduler takes to start a job on nodes that are free.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Passes {
    /// For a job that is first in line.
    pub quick: Duration,
    /// For any job, also one that only backfill can start.
    pub full: Duration,
}

impl Default for Passes {
    fn default() -> Self {
        Self { quick: Duration::from_secs(10), full: Duration::from_secs(40) }
    }
}

/// A limit of the batch system that all placeholders count toward.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Limit {
    /// As the site would call it.
    pub name: String,
    pub measure: Measure,
    /// The part of it that placeholders may use, which leaves room for the others who share it.
    pub most: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Measure {
    Jobs,
    WaitingJobs,
    /// By node: what a placeholder there counts.
    Resources(Vec<u64>),
    /// The same, for each minute that the placeholder has left.
    Minutes(Vec<u64>),
}

impl Measure {
    /// What a placeholder counts. Waiting jobs only limit how many more are submitted.
    pub fn of(&self, nodes: &[NodeId], time_left: Duration) -> u64 {
        let sum =
            |by_node: &[u64]| nodes.iter().fold(0, |sum, &it| by_node[it].saturating_add(sum));
        match self {
            Self::Jobs => 1,
            Self::WaitingJobs => 0,
            Self::Resources(by_node) => sum(by_node),
            Self::Minutes(by_node) => sum(by_node).saturating_mul(time_left.as_secs()) / 60,
        }
    }
}

impl Snapshot {
    /// The fewest nodes that a placeholder can have.
    pub fn narrowest(&self) -> usize {
        self.partitions.iter().map(Partition::narrowest).min().unwrap_or(1)
    }

    /// With no nodes.
    pub fn of(queue: Queue) -> Self {
        Self {
            nodes: Vec::new(),
            pools: Vec::new(),
            partitions: Vec::new(),
            all_partitions: Vec::new(),
            placeholders: Vec::new(),
            queue,
            hole_margin: Duration::ZERO,
            passes: Passes::default(),
            limits: Vec::new(),
        }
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

    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            cores: self.cores.saturating_add(other.cores),
            memory_mib: self.memory_mib.saturating_add(other.memory_mib),
            gpus: self.gpus.saturating_add(other.gpus),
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

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    pub pool: PoolId,
    /// The limits on each job.
    pub max_time: Option<Duration>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
    pub max_node_memory_mib: Option<u64>,
    pub max_core_memory_mib: Option<u64>,
    pub bars: Vec<Bar>,
    /// Absent if placeholders take only whole nodes.
    pub parts: Option<Parts>,
    /// It starts no jobs for now.
    pub is_down: bool,
}

/// The terms on which placeholders take the rest of partly used nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Parts {
    /// What the site demands that each job ask for.
    pub least: Capacity,
    /// Every job has asked for its memory, so the rest of it is really free.
    pub counts_memory: bool,
}

/// A core is of no use with less memory than this, unless its node has no more for any.
const LEAST_CORE_MIB: u64 = 256;

impl Parts {
    /// What a placeholder may have of what is `free` on a node, unless that is too little.
    pub fn grant(self, free: Capacity, node: Capacity) -> Option<Capacity> {
        let by_cores =
            node.memory_mib.saturating_mul(free.cores.into()) / u64::from(node.cores.max(1));
        let memory_mib =
            if self.counts_memory { free.memory_mib } else { free.memory_mib.min(by_cores) };
        let each_core = LEAST_CORE_MIB.min(node.memory_mib / u64::from(node.cores.max(1)));
        let most = memory_mib.checked_div(each_core).and_then(|it| it.try_into().ok());
        let part = Capacity { cores: free.cores.min(most.unwrap_or(u32::MAX)), memory_mib, ..free };
        (part.cores > 0 && part.covers(self.least)).then_some(part)
    }
}

/// Nodes that placeholders must keep off, although they are up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bar {
    /// Sorted.
    pub nodes: Vec<NodeId>,
    /// With what the user can do about it.
    pub reason: String,
    /// It follows from settings, and not from the jobs that are there now.
    pub is_lasting: bool,
}

impl Bar {
    pub fn covers(&self, node: NodeId) -> bool {
        self.nodes.binary_search(&node).is_ok()
    }
}

impl Partition {
    pub fn narrowest(&self) -> usize {
        self.min_nodes.max(1) as usize
    }

    pub fn new(name: &str, pool: PoolId) -> Self {
        Self { name: name.to_owned(), pool, ..Self::default() }
    }

    pub fn bars_on(&self, node: NodeId) -> impl Iterator<Item = &Bar> {
        self.bars.iter().filter(move |bar| bar.covers(node))
    }

    /// What a placeholder may have of a node.
    pub fn grant(&self, node: Capacity) -> Capacity {
        let by_core = self.max_core_memory_mib.map(|most| most.saturating_mul(node.cores.into()));
        let caps = self.max_node_memory_mib.into_iter().chain(by_core);
        Capacity { memory_mib: caps.fold(node.memory_mib, u64::min), ..node }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placeholder {
    pub id: String,
    pub tag: String,
    pub state: PlaceholderState,
    /// Those it has, or else those it asks for.
    pub nodes: Vec<NodeId>,
    /// What it has of each, if other jobs may share them.
    pub part: Option<Capacity>,
    pub time_left: Duration,
    pub remark: Option<Remark>,
}

/// What the batch system says of a placeholder, beside its state.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remark {
    /// It was submitted held, and does not start until it is released.
    Held,
    /// The scheduler's reason for not starting it.
    Waits(String),
    /// Why it must go at once.
    MustLeave(String),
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
    Counted {
        waiting: u32,
        /// The count includes held and dependent jobs, and nothing shows that any wants nodes.
        may_be_held: bool,
        /// It changes when a job joins the queue, even if another leaves. Absent if nothing tells.
        arrivals: Option<i64>,
    },
    /// The cause, in words.
    Unknown(String),
}

impl Queue {
    /// Hidden jobs that do want nodes.
    pub fn counted(waiting: u32) -> Self {
        Self::Counted { waiting, may_be_held: false, arrivals: None }
    }

    /// Whether some owner job is known to wait for nodes.
    pub fn has_waiting(&self) -> bool {
        match self {
            Self::Listed { waiting, .. } => {
                waiting.iter().any(|job| job.obstacle != Obstacle::Other)
            }
            Self::Counted { waiting, .. } => *waiting > 0,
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
    /// It runs within one of these. They hold every node that it could possibly use.
    pub pools: Vec<PoolId>,
    /// Nodes that it asks for by name.
    pub required: Vec<NodeId>,
    /// What it most likely needs.
    pub request: Request,
    /// What it certainly needs.
    pub least: Request,
    /// Its request and its reason for waiting hold nothing that the adapter does not understand.
    pub is_exact: bool,
    pub time_limit: Option<Duration>,
    pub obstacle: Obstacle,
    /// The scheduler plans to start it just when a placeholder ends.
    pub follows_a_placeholder: bool,
    /// The [`digest`] of its user, its partitions and all else that could set it apart.
    pub origin: u64,
}

impl WaitingJob {
    /// One that waits for nodes, and is fully understood.
    pub fn new(id: String, pool: PoolId, request: Request, time_limit: Option<Duration>) -> Self {
        Self {
            id,
            copies: 1,
            pools: vec![pool],
            required: Vec::new(),
            request,
            least: request,
            is_exact: true,
            time_limit,
            obstacle: Obstacle::Nodes,
            follows_a_placeholder: false,
            origin: 0,
        }
    }

    /// The same for jobs that the scheduler should treat alike.
    pub(crate) fn kind(&self) -> u64 {
        digest((self.origin, self.request, &self.required, self.time_limit, self.obstacle))
    }
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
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
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Obstacle {
    /// A lack of nodes, or a reason that Gleaner does not know.
    Nodes,
    /// A limit that placeholders count toward, so idle nodes are no help to it.
    SharedLimit,
    /// Something that no yield can change: it is held, dependent, or not allowed to run.
    Other,
}
