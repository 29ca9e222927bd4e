//! The schedule that the cluster would follow if no placeholder existed.
//!
//! It assumes EASY backfill: jobs start in order, the first that does not fit in each pool gets a
//! reservation, and later ones start if they do not delay it. A scheduler that is stricter starts
//! fewer jobs, so the error costs harvest and not an owner's time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_adapters::{Capacity, NodeId, Obstacle, PoolId, WaitingJob};
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, Cost};
use super::growing;
use super::placement::{Placement, Room, place};

const NEVER: Duration = Duration::MAX;
const LONGEST_SHELVING: Duration = Duration::from_secs(3600);

/// What has been done for a job that should be starting.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Promise {
    stage: Stage,
    since: Duration,
    /// How often it has been shelved.
    round: u32,
    nodes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    /// It has the nodes that it seems to need.
    Enough,
    /// That did not help, so it has every node that it could use.
    Everything,
    /// Nor did that: something else holds it, and the nodes are taken again for a while.
    Shelved,
}

impl Promise {
    pub fn runs_out(&self, patience: Duration) -> Duration {
        match self.stage {
            Stage::Enough | Stage::Everything => self.since + patience,
            Stage::Shelved => {
                self.since + growing(patience, self.round + 1, LONGEST_SHELVING.max(patience))
            }
        }
    }

    fn advance(mut self, patience: Duration, now: Duration) -> Self {
        if now >= self.runs_out(patience) {
            (self.stage, self.round) = match self.stage {
                Stage::Enough => (Stage::Everything, self.round),
                Stage::Everything => (Stage::Shelved, self.round),
                Stage::Shelved => (Stage::Enough, self.round.saturating_add(1).min(32)),
            };
            (self.since, self.nodes) = (now, Vec::new());
        }
        self
    }
}

/// Why a node must be free of placeholders now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim<'a> {
    Starts(&'a str),
    StillWaits(&'a str),
    Guards(&'a str),
}

impl std::fmt::Display for Claim<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Starts(job) => write!(f, "job {job} can start there now"),
            Self::StillWaits(job) => {
                write!(f, "job {job} has not started on the nodes it was given")
            }
            Self::Guards(job) => {
                write!(f, "job {job} could otherwise lose its turn to a later job")
            }
        }
    }
}

/// When a waiting job is expected to take a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reserved<'a> {
    pub job: &'a str,
    pub after: Duration,
}

pub struct Forecast<'a> {
    /// By node.
    pub claims: Vec<Option<Claim<'a>>>,
    pub reserved: Vec<Option<Reserved<'a>>>,
    /// A job that should start is waiting for a placeholder to leave.
    pub awaits_our_nodes: bool,
}

/// The first job of a pool that cannot start now.
struct Head<'a> {
    job: &'a WaitingJob,
    pool: PoolId,
    nodes: usize,
    /// The fewest nodes that any job waiting behind it needs.
    narrowest_behind: Option<u32>,
}

struct Planner<'a, 'c> {
    cluster: &'c Cluster<'a>,
    forecast: Forecast<'a>,
    free: Vec<Capacity>,
    free_cores: u64,
    /// By node: how long until its last owner job reaches its limit.
    vacant_in: Vec<Duration>,
    /// The nodes of each job that runs or starts now.
    occupants: Vec<Vec<NodeId>>,
    heads: Vec<Head<'a>>,
}

impl<'a> Forecast<'a> {
    pub fn new(
        cluster: &Cluster<'a>,
        waiting: &'a [WaitingJob],
        promises: &mut BTreeMap<String, Promise>,
        patience: Duration,
        now: Duration,
    ) -> Self {
        let mut planner = Planner::new(cluster);
        let mut earlier = std::mem::take(promises);
        for job in waiting.iter().filter(|job| job.obstacle != Obstacle::Other) {
            let promise = match earlier.remove(&job.id) {
                Some(promise) => promise.advance(patience, now),
                None => Promise { stage: Stage::Enough, since: now, round: 0, nodes: Vec::new() },
            };
            promises
                .extend(planner.schedule(job, promise).map(|promise| (job.id.clone(), promise)));
        }
        planner.guard();
        planner.forecast
    }
}

impl<'a, 'c> Planner<'a, 'c> {
    fn new(cluster: &'c Cluster<'a>) -> Self {
        let nodes = &cluster.snapshot.nodes;
        let free: Vec<Capacity> = nodes.iter().map(|node| node.capacity.less(node.used)).collect();
        let mut vacant_in = vec![Duration::ZERO; nodes.len()];
        for job in cluster.running {
            // Even a job at its limit has not ended yet.
            let left = job.time_left.unwrap_or(NEVER).max(Duration::from_secs(1));
            job.nodes.iter().for_each(|&node| vacant_in[node] = vacant_in[node].max(left));
        }
        let forecast = Forecast {
            claims: vec![None; nodes.len()],
            reserved: vec![None; nodes.len()],
            awaits_our_nodes: false,
        };
        let free_cores = free.iter().map(|free| u64::from(free.cores)).sum();
        let occupants = cluster.running.iter().map(|job| job.nodes.clone()).collect();
        Self { cluster, forecast, free, free_cores, vacant_in, occupants, heads: Vec::new() }
    }

    /// Gives the promise that still stands for the job.
    fn schedule(&mut self, job: &'a WaitingJob, mut promise: Promise) -> Option<Promise> {
        if promise.stage == Stage::Shelved {
            return Some(promise);
        }
        let mut given = Vec::new();
        for _ in 0..job.copies {
            let Some(placement) = self.place_now(job, &promise) else {
                self.wait(job);
                break;
            };
            given.extend(placement.iter().map(|&(node, _)| self.cluster.name(node).to_owned()));
            self.start(job, placement);
        }
        if given.is_empty() {
            return None;
        }
        if promise.stage == Stage::Everything {
            for &node in job.pools.iter().flat_map(|&pool| &self.cluster.pools[pool]) {
                self.forecast.claims[node].get_or_insert(Claim::StillWaits(&job.id));
            }
        }
        given.sort();
        given.dedup();
        promise.nodes = given;
        Some(promise)
    }

    fn place_now(&self, job: &WaitingJob, promise: &Promise) -> Option<Placement> {
        if u64::from(job.request.cores.max(job.request.min_nodes)) > self.free_cores {
            return None;
        }
        let cluster = self.cluster;
        let room = |node: NodeId| {
            let ends_in_time =
                |reserved: Reserved| job.time_limit.is_some_and(|limit| limit <= reserved.after);
            let open =
                cluster.snapshot.nodes[node].condition != gleaner_adapters::Condition::Closed;
            let room =
                Room { free: self.free[node], whole: self.free[node] == cluster.capacity(node) };
            (open && self.forecast.reserved[node].is_none_or(ends_in_time)).then_some(room)
        };
        let in_pool = |&pool: &PoolId| {
            let mut candidates = std::borrow::Cow::from(&cluster.pools[pool]);
            if job.obstacle == Obstacle::SharedLimit {
                // Only fewer placeholders can help it. What it was given already counts first.
                let promised = |node| {
                    promise
                        .nodes
                        .binary_search_by(|name| name.as_str().cmp(cluster.name(node)))
                        .is_ok()
                };
                candidates
                    .to_mut()
                    .sort_by_key(|&node| (!promised(node), cluster.holder[node].is_none()));
            }
            place(job, &candidates, room)
        };
        let held = |placement: &Placement| {
            placement.iter().filter(|(node, _)| cluster.holder[*node].is_some()).count()
        };
        job.pools.iter().filter_map(in_pool).min_by_key(held)
    }

    fn start(&mut self, job: &'a WaitingJob, placement: Placement) {
        for &(node, share) in &placement {
            self.free[node] = self.free[node].less(share);
            self.free_cores -= u64::from(share.cores);
            self.vacant_in[node] = self.vacant_in[node].max(job.time_limit.unwrap_or(NEVER));
            self.forecast.claims[node].get_or_insert(Claim::Starts(&job.id));
            self.forecast.awaits_our_nodes |=
                matches!(self.cluster.cost[node], Cost::Freed | Cost::Held(_));
        }
        self.occupants.push(placement.into_iter().map(|(node, _)| node).collect());
    }

    fn wait(&mut self, job: &'a WaitingJob) {
        for &pool in &job.pools {
            if let Some(head) = self.heads.iter_mut().find(|head| head.pool == pool) {
                let width = job.request.min_nodes;
                head.narrowest_behind =
                    Some(head.narrowest_behind.map_or(width, |least| least.min(width)));
            } else if let Some(nodes) = self.reserve(job, pool) {
                self.heads.push(Head { job, pool, nodes, narrowest_behind: None });
            }
        }
    }

    /// Gives how many nodes the job needs, unless it could not run even on an empty cluster.
    fn reserve(&mut self, job: &'a WaitingJob, pool: PoolId) -> Option<usize> {
        let cluster = self.cluster;
        let mut candidates = cluster.pools[pool].clone();
        if !job.required.iter().all(|node| candidates.contains(node)) {
            return None;
        }
        let empty = |node| Some(Room { free: cluster.capacity(node), whole: true });
        candidates.sort_by_key(|&node| self.vacant_in[node]);
        let soonest = place(job, &candidates, empty)?;
        let after = soonest.iter().map(|&(node, _)| self.vacant_in[node]).max()?;
        if after == NEVER {
            return Some(soonest.len());
        }

        // By then it has a choice. The nodes that it can best do without stay unreserved.
        let outlasts =
            |node: NodeId| cluster.holder[node].is_some_and(|holder| holder.time_left > after);
        candidates.retain(|&node| self.vacant_in[node] <= after);
        candidates.sort_by_key(|&node| (Reverse(self.vacant_in[node]), outlasts(node)));
        for (node, _) in place(job, &candidates, empty).unwrap_or_else(|| soonest.clone()) {
            let reserved = &mut self.forecast.reserved[node];
            if reserved.is_none_or(|earlier| after < earlier.after) {
                *reserved = Some(Reserved { job: &job.id, after });
            }
        }
        Some(soonest.len())
    }

    /// Guards against overtaking. When a running job ends, a narrow job can take its nodes before
    /// any poll, if the wide job before it needs placeholders' nodes too. So those stay free.
    fn guard(&mut self) {
        let cluster = self.cluster;
        for Head { job, pool, nodes, narrowest_behind } in &self.heads {
            let Some(narrowest) = *narrowest_behind else { continue };
            let mut in_pool = vec![false; self.free.len()];
            cluster.pools[*pool].iter().for_each(|&node| in_pool[node] = true);
            let vacant: Vec<NodeId> = cluster.pools[*pool]
                .iter()
                .copied()
                .filter(|&node| self.vacant_in[node].is_zero())
                .collect();
            let freed = self
                .occupants
                .iter()
                .map(|occupied| occupied.iter().filter(|&&node| in_pool[node]).count());
            let short = freed.filter(|&freed| freed > 0).map(|freed| nodes.saturating_sub(freed));
            let keep =
                short.filter(|&short| short <= vacant.len() && (narrowest as usize) < *nodes).max();
            // A placeholder that outlasts the reservation moves it back, which lets longer jobs in.
            let moves_reservation = |node: &&NodeId| {
                let pair = cluster.holder[**node].zip(self.forecast.reserved[**node]);
                pair.is_some_and(|(holder, reserved)| holder.time_left > reserved.after)
            };
            for &node in
                vacant[..keep.unwrap_or(0)].iter().chain(vacant.iter().filter(moves_reservation))
            {
                self.forecast.claims[node].get_or_insert(Claim::Guards(&job.id));
            }
        }
    }
}
