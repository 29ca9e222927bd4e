//! Puts what the commands printed together into a snapshot.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use gleaner_policy::snapshot::{
    Capacity, Condition, Node, NodeId, Obstacle, Partition, Placeholder, PlaceholderState, PoolId,
    Queue, Request, RunningJob, Snapshot, WaitingJob,
};

use super::jobs::{JobRow, JobState};
use super::nodes::{NodeRow, PartitionRow};
use super::reasons::{self, Shared};
use super::text;
use crate::settings::{Offered, open_partitions};
use crate::{Error, NAME_PREFIX, Settings};

/// Backfill works in whole minutes.
const HOLE_MARGIN: Duration = Duration::from_secs(60);

/// What `scontrol show config` says.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Site {
    pub hides_jobs: bool,
    whole_nodes: bool,
    counts_memory: bool,
}

impl Site {
    pub fn parse(output: &[u8]) -> Result<Self, Error> {
        let output = String::from_utf8_lossy(output).to_ascii_lowercase();
        let value = |key: &str| {
            let mut settings = output.lines().filter_map(|line| line.split_once('='));
            settings.find(|(name, _)| name.trim() == key).map(|(_, value)| value)
        };
        let cause = "it does not say whether jobs are hidden".into();
        let private =
            value("privatedata").ok_or(Error::Unreadable { command: "scontrol", cause })?;
        Ok(Self {
            hides_jobs: private.contains("jobs"),
            whole_nodes: value("selecttype").is_some_and(|plugin| plugin.contains("linear")),
            counts_memory: value("selecttypeparameters")
                .is_some_and(|list| list.contains("memory")),
        })
    }
}

pub struct Observed<'a> {
    pub site: Site,
    pub nodes: Vec<NodeRow>,
    pub jobs: Vec<JobRow>,
    /// How many jobs wait, where they are hidden.
    pub hidden: Option<u32>,
    pub exclusions: &'a HashMap<String, String>,
    pub closings: HashMap<&'a str, Duration>,
}

/// The nodes and partitions, to which the jobs refer.
#[derive(Default)]
struct Machine<'a> {
    rows: Vec<&'a NodeRow>,
    ids: HashMap<&'a str, NodeId>,
    partitions: Vec<&'a PartitionRow>,
    /// The partitions' nodes in the same order, and then the narrowed pools.
    pools: Vec<Vec<NodeId>>,
    narrowed: HashMap<(PoolId, Option<&'a str>, &'a str), PoolId>,
}

impl Observed<'_> {
    pub fn snapshot(mut self, settings: &Settings, user: u32) -> Result<Snapshot, Error> {
        self.jobs.sort_by_key(|job| (Reverse(job.priority), job.id.len(), job.id.clone()));
        let mut machine = Machine::new(&self.nodes);
        let is_own = |job: &&JobRow| job.is_own(settings, user);
        let (own, others): (Vec<_>, Vec<_>) = self.jobs.iter().partition(is_own);
        let accounts: HashSet<&str> = own.iter().map(|job| job.account.as_str()).collect();

        let last_pass = self.jobs.iter().filter_map(|job| job.evaluated).max();

        let (mut running, mut waiting) = (Vec::new(), Vec::new());
        let mut listed_use = vec![None; machine.rows.len()];
        for job in others {
            if matches!(job.state, JobState::Running | JobState::Suspended) {
                let each = job.size.cores.div_ceil(job.size.nodes).min(1 << 16);
                let shares: Vec<_> =
                    machine.find(&job.nodes)?.into_iter().map(|node| (node, each)).collect();
                for &(node, cores) in &shares {
                    let listed = listed_use[node].get_or_insert(0u32);
                    *listed = listed.saturating_add(cores);
                }
                running.push(RunningJob { shares, elapsed: job.elapsed, time_left: job.time_left });
            } else if job.state == JobState::Waiting && !job.is_a_placeholder() {
                let shared = Shared {
                    user: job.user == user,
                    account: accounts.contains(job.account.as_str()),
                };
                let excluded = self.exclusions.get(&job.id).map_or("", String::as_str);
                // Reserved nodes are closed to placeholders anyway.
                let obstacle = match reasons::obstacle(&job.reason, shared) {
                    _ if job.has_reservation => Obstacle::Other,
                    Obstacle::Nodes if !job.is_eligible(last_pass) => Obstacle::Other,
                    obstacle => obstacle,
                };
                waiting.push(machine.waiting_job(job, self.site, obstacle, excluded));
            }
        }
        let placeholders = own.into_iter().map(|job| machine.placeholder(job));
        let placeholders = placeholders.collect::<Result<Vec<_>, _>>()?;
        let started = placeholders.iter().filter(|own| own.state != PlaceholderState::Waiting);
        let ours: HashSet<NodeId> = started.flat_map(|own| own.nodes.clone()).collect();
        let nodes =
            machine.rows.iter().zip(listed_use).enumerate().map(|(id, (row, cores))| Node {
                closes_in: self.closings.get(row.name.as_str()).copied(),
                ..node(row, cores, self.hidden.is_some() && !ours.contains(&id))
            });
        let nodes: Vec<Node> = nodes.collect();
        fit_shares(&mut running, &nodes);
        let queue = match self.hidden {
            Some(waiting) => Queue::Counted { waiting },
            None => Queue::Listed { running, waiting },
        };
        let partitions = settings.usable(&machine.offered())?;
        let open_partitions = open_partitions(machine.offered());
        let (pools, hole_margin) = (machine.pools, HOLE_MARGIN);
        Ok(Snapshot {
            nodes,
            pools,
            partitions,
            open_partitions,
            placeholders,
            hole_margin,
            ..Snapshot::of(queue)
        })
    }
}

/// `squeue` does not say how a job is spread over its nodes, so even shares are only a guess. The
/// job that ends last on a node is taken to hold whatever the others do not.
fn fit_shares(running: &mut [RunningJob], nodes: &[Node]) {
    running.sort_by_key(|job| job.time_left.unwrap_or(Duration::MAX));
    let mut jobs_on = vec![0u32; nodes.len()];
    running.iter().flat_map(|job| &job.shares).for_each(|&(node, _)| jobs_on[node] += 1);
    let mut unexplained: Vec<u32> = nodes.iter().map(|node| node.used.cores).collect();
    for (node, cores) in running.iter_mut().flat_map(|job| &mut job.shares) {
        jobs_on[*node] -= 1;
        *cores = match jobs_on[*node] {
            0 => unexplained[*node],
            later => (*cores).min(unexplained[*node].saturating_sub(later)),
        };
        unexplained[*node] -= *cores;
    }
}

/// `listed_cores` is what the listed owner jobs take of the node, if any is on it.
fn node(row: &NodeRow, listed_cores: Option<u32>, may_hide_jobs: bool) -> Node {
    let allocated = row.allocated.cores > 0;
    let (used, condition) = match listed_cores {
        Some(_) if allocated => (row.allocated, row.condition),
        // The job started between the two commands.
        Some(cores) => (Capacity::cores(cores.max(1)), row.condition),
        None if allocated && may_hide_jobs => (row.allocated, row.condition),
        // A placeholder has it, or its job ended between the two commands.
        None if allocated && row.condition == Condition::Up => {
            (Capacity::default(), Condition::Clearing)
        }
        None => (Capacity::default(), row.condition),
    };
    Node { used, condition, ..Node::idle(row.name.clone(), row.capacity) }
}

impl<'a> Machine<'a> {
    fn new(rows: &'a [NodeRow]) -> Self {
        let mut machine = Self::default();
        for row in rows {
            let node = *machine.ids.entry(&row.name).or_insert_with(|| {
                machine.rows.push(row);
                machine.rows.len() - 1
            });
            let pool = machine.partition(&row.partition.name).unwrap_or_else(|| {
                machine.partitions.push(&row.partition);
                machine.pools.push(Vec::new());
                machine.pools.len() - 1
            });
            machine.pools[pool].push(node);
        }
        machine
    }

    fn partition(&self, name: &str) -> Option<PoolId> {
        self.partitions.iter().position(|partition| partition.name == name)
    }

    /// Nodes that `sinfo` did not show are left out: nothing is taken there.
    fn find(&self, list: &str) -> Result<Vec<NodeId>, Error> {
        let unreadable =
            || Error::Unreadable { command: "squeue", cause: format!("the node list {list:?}") };
        let names = text::hosts(list).ok_or_else(unreadable)?;
        Ok(names.iter().filter_map(|name| self.ids.get(name.as_str()).copied()).collect())
    }

    fn offered(&self) -> Vec<Offered> {
        let offer = |(pool, row): (PoolId, &&PartitionRow)| {
            let partition = Partition { name: row.name.clone(), pool, max_time: row.max_time };
            Offered { partition, is_default: row.is_default, is_up: row.is_up }
        };
        self.partitions.iter().enumerate().map(offer).collect()
    }

    fn placeholder(&self, job: &JobRow) -> Result<Placeholder, Error> {
        let (state, nodes) = match job.state {
            JobState::Waiting => (PlaceholderState::Waiting, &job.required),
            // Its worker is frozen, and it waits for nodes that an owner has.
            JobState::Suspended => (PlaceholderState::Waiting, &job.nodes),
            JobState::Running => (PlaceholderState::Running, &job.nodes),
            JobState::Ending => (PlaceholderState::Leaving, &job.nodes),
        };
        Ok(Placeholder {
            id: job.id.clone(),
            tag: job.name.strip_prefix(NAME_PREFIX).unwrap_or(&job.name).to_owned(),
            state,
            nodes: self.find(nodes)?,
            time_left: job.time_left.unwrap_or(Duration::ZERO),
        })
    }

    fn waiting_job(
        &mut self,
        job: &'a JobRow,
        site: Site,
        obstacle: Obstacle,
        excluded: &'a str,
    ) -> WaitingJob {
        let partitions: Vec<PoolId> =
            job.partitions.iter().filter_map(|name| self.partition(name)).collect();
        let size = job.size;
        let request = Request {
            min_nodes: size.min_nodes,
            max_nodes: (size.min_nodes == size.nodes).then_some(size.nodes),
            cores: size.cores,
            each: Capacity {
                cores: size.min_cores_per_node,
                memory_mib: if site.counts_memory {
                    size.memory_mib / u64::from(size.nodes)
                } else {
                    0
                },
                gpus: size.gpus / size.nodes,
            },
            exclusive: size.exclusive
                || site.whole_nodes
                || partitions.iter().any(|&p| self.partitions[p].exclusive),
        };
        let features = job.features.as_deref();
        WaitingJob {
            id: job.tasks.map_or_else(
                || job.id.clone(),
                |(left, _)| format!("{} (array, {left} left)", job.id),
            ),
            copies: job.tasks.map_or(1, |(_, at_once)| at_once),
            pools: partitions
                .into_iter()
                .map(|pool| self.narrow(pool, features, excluded))
                .collect(),
            required: self.find(&job.required).unwrap_or_default(),
            request,
            time_limit: job.time_left,
            obstacle,
        }
    }

    fn narrow(&mut self, pool: PoolId, features: Option<&'a str>, excluded: &'a str) -> PoolId {
        if features.is_none() && excluded.is_empty() {
            return pool;
        }
        if let Some(&known) = self.narrowed.get(&(pool, features, excluded)) {
            return known;
        }
        let shunned: HashSet<NodeId> =
            self.find(excluded).unwrap_or_default().into_iter().collect();
        let suits = |node: &NodeId| {
            !shunned.contains(node)
                && features.is_none_or(|wanted| satisfies(&self.rows[*node].features, wanted))
        };
        self.pools.push(self.pools[pool].iter().copied().filter(suits).collect());
        self.narrowed.insert((pool, features, excluded), self.pools.len() - 1);
        self.pools.len() - 1
    }
}

/// Understands `a&b` and `a|b`. Any node is taken to satisfy a more involved constraint.
fn satisfies(features: &[String], constraint: &str) -> bool {
    let has = |name: &str| features.iter().any(|feature| feature == name);
    if constraint.contains(['[', '(', '*'])
        || (constraint.contains('|') && constraint.contains(['&', ',']))
    {
        return true;
    }
    constraint.split('|').any(|all| all.split(['&', ',']).all(has))
}
