//! The schedule that the cluster would follow if no placeholder existed.
//!
//! It assumes EASY backfill: jobs start in order, the first that does not fit in each pool gets a
//! reservation, and later ones start if they do not delay it. Safety does not rest on that: it only
//! chooses a job's first offer, the lengths of holes and the guards.

mod placement;
mod reservation;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{BTreeSet, HashSet, VecDeque};
use std::time::Duration;

use self::placement::{Placement, place};
pub use self::reservation::{Reservation, book};
use crate::cluster::{Cluster, Usage};
use crate::snapshot::{Capacity, NodeId, Obstacle, PoolId, Request, RunningJob, WaitingJob};

pub const NEVER: Duration = Duration::MAX;
const MAX_RESERVATIONS: usize = 8;
/// How many looks at a node one forecast may take. Jobs beyond that count as passed over.
const MAX_EFFORT: usize = 2_000_000;

pub fn limit_of(job: &WaitingJob) -> Duration {
    job.time_limit.unwrap_or(NEVER)
}

/// Even a job at its limit has not ended yet.
pub fn ends_in(job: &RunningJob) -> Duration {
    job.time_left.unwrap_or(NEVER).max(Duration::from_secs(1))
}

/// A job that starts now.
pub struct Start<'a> {
    pub job: &'a WaitingJob,
    pub nodes: Vec<NodeId>,
    /// It passes a job that waits for these nodes, which only backfill lets it do.
    pub is_backfill: bool,
}

pub struct Forecast<'a> {
    pub starts: Vec<Start<'a>>,
    /// By node: what is left after those.
    pub free: Vec<Capacity>,
    /// The jobs that run or start now.
    pub timeline: Vec<Cow<'a, RunningJob>>,
    /// How many of them run already.
    pub running_jobs: usize,
    pub reservations: Vec<Reservation<'a>>,
    /// The jobs that go on waiting, in order, each with its number of copies.
    pub left: Vec<(&'a WaitingJob, u32)>,
    /// Those of them that there seems to be room for.
    pub passed_over: Vec<&'a WaitingJob>,
    /// The jobs that were left out, since they did not start when they should have.
    pub stalled: Vec<&'a WaitingJob>,
}

/// What is free in a pool.
struct Vacancies {
    /// Cheapest first.
    nodes: VecDeque<NodeId>,
    /// At most: jobs in other pools may have taken some.
    cores: u64,
    /// Its own reservation, and the free cores that this does not count on.
    reserved: Option<(usize, u64)>,
}

/// Why a job does not start now.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Refusal {
    NoRoom,
    PassedOver,
}

struct Planner<'a, 'c> {
    cluster: &'c Cluster<'a>,
    forecast: Forecast<'a>,
    /// By pool, once it has been looked at.
    vacancies: Vec<Option<Vacancies>>,
    /// Room only shrinks, so what has not fitted once need not be tried again.
    no_room: HashSet<(PoolId, Request)>,
    never: HashSet<(PoolId, Request, Duration)>,
    effort: Cell<usize>,
}

impl<'a> Forecast<'a> {
    pub fn new(
        cluster: &Cluster<'a>,
        (running, waiting): (&'a [RunningJob], &[&'a WaitingJob]),
        stalled_kinds: &BTreeSet<u64>,
    ) -> Self {
        let forecast = Self {
            starts: Vec::new(),
            free: cluster.snapshot.nodes.iter().map(|node| node.capacity.less(node.used)).collect(),
            timeline: running.iter().map(Cow::Borrowed).collect(),
            running_jobs: running.len(),
            reservations: Vec::new(),
            left: Vec::with_capacity(waiting.len()),
            passed_over: Vec::new(),
            stalled: Vec::new(),
        };
        let vacancies = cluster.snapshot.pools.iter().map(|_| None).collect();
        let (no_room, never, effort) = Default::default();
        let mut planner = Planner { cluster, forecast, vacancies, no_room, never, effort };
        for &job in waiting.iter().filter(|job| job.obstacle != Obstacle::Other) {
            if !stalled_kinds.is_empty() && stalled_kinds.contains(&job.kind()) {
                planner.forecast.stalled.push(job);
            } else {
                planner.schedule(job);
            }
        }
        planner.forecast.timeline.sort_by_key(|job| ends_in(job));
        planner.forecast
    }

    /// The waiting jobs that it does not start.
    pub fn unstarted(&self) -> impl Iterator<Item = &'a WaitingJob> {
        self.stalled.iter().copied().chain(self.left.iter().map(|&(job, _)| job))
    }

    /// The cheapest nodes on which a job could have `request`, whatever is reserved. If it
    /// `goes_first`, that includes those of the jobs that start.
    pub fn room_for(
        &self,
        cluster: &Cluster,
        job: &WaitingJob,
        request: &Request,
        goes_first: bool,
    ) -> Option<Vec<NodeId>> {
        let free = |node: NodeId| match goes_first {
            true => cluster.capacity(node).less(cluster.snapshot.nodes[node].used),
            false => self.free[node],
        };
        let in_pool =
            |&pool: &PoolId| place_job(cluster, job, request, cluster.spare_in(pool), free);
        let placement = job.pools.iter().filter_map(in_pool).min_by_key(|it| cost(cluster, it))?;
        Some(placement.into_iter().map(|(node, _)| node).collect())
    }

    /// How long until a job or a placeholder that should be starting is too late for its hole.
    pub fn steady_for(&self, cluster: &Cluster) -> Option<Duration> {
        let jobs = self.starts.iter().map(|start| limit_of(start.job));
        let limits = jobs.chain(cluster.waiting().map(|placeholder| placeholder.time_left));
        let slack =
            |limit| self.reservations.iter().filter_map(move |due| due.after.checked_sub(limit));
        limits.flat_map(slack).min()?.checked_add(Duration::from_secs(1))
    }
}

impl<'a> Planner<'a, '_> {
    fn schedule(&mut self, job: &'a WaitingJob) {
        let (mut nodes, earlier) = (Vec::new(), self.forecast.reservations.len());
        for started in 0..job.copies {
            match self.start(job) {
                Ok(placement) => nodes.extend(placement.into_iter().map(|(node, _)| node)),
                Err(refusal) => {
                    self.wait(job, job.copies - started, refusal);
                    break;
                }
            }
        }
        if let Some(&first) = nodes.first() {
            let mut passed = self.forecast.reservations[..earlier].iter();
            let is_backfill = passed.any(|due| self.cluster.members(due.pool)[first]);
            self.forecast.starts.push(Start { job, nodes, is_backfill });
        }
    }

    /// In whichever of its pools it needs the fewest placeholders' nodes.
    fn start(&mut self, job: &WaitingJob) -> Result<Placement, Refusal> {
        let (mut fits, mut refusal) = (Vec::new(), Refusal::NoRoom);
        for &pool in &job.pools {
            match self.fit(job, pool) {
                Ok(placement) => fits.push((pool, placement)),
                Err(why) => refusal = refusal.max(why),
            }
        }
        fits.sort_by_cached_key(|(_, placement)| cost(self.cluster, placement));
        for (pool, placement) in fits {
            refusal = Refusal::PassedOver;
            if let Some(placement) = self.within_reservations(job, pool, placement) {
                self.occupy(job, pool, &placement);
                return Ok(placement);
            }
        }
        Err(refusal)
    }

    fn vacancies(&mut self, pool: PoolId) -> &mut Vacancies {
        let (cluster, free) = (self.cluster, &self.forecast.free);
        self.vacancies[pool].get_or_insert_with(|| {
            self.effort.update(|effort| effort + free.len());
            let nodes: VecDeque<NodeId> = cluster.spare_in(pool).collect();
            let cores = nodes.iter().map(|&node| u64::from(free[node].cores)).sum();
            Vacancies { nodes, cores, reserved: None }
        })
    }

    /// Where the job could go in a pool. Counts settle most jobs with no look at any node.
    fn fit(&mut self, job: &WaitingJob, pool: PoolId) -> Result<Placement, Refusal> {
        let exhausted = self.effort.get() > MAX_EFFORT;
        if exhausted && self.vacancies[pool].is_none() {
            return Err(Refusal::PassedOver);
        }
        let Vacancies { ref nodes, cores, reserved } = *self.vacancies(pool);
        let (request, shape) = (&job.request, (pool, job.request));
        if u64::from(request.cores) > cores || request.min_nodes as usize > nodes.len() {
            return Err(Refusal::NoRoom);
        }
        let delays = |(place, beside): (usize, u64)| {
            let due = &self.forecast.reservations[place];
            limit_of(job) > due.after && u64::from(request.cores) > due.spare_cores() + beside
        };
        if self.no_room.contains(&shape) {
            return Err(Refusal::NoRoom);
        }
        if exhausted || reserved.is_some_and(delays) {
            return Err(Refusal::PassedOver);
        }

        let placement = self.place(job, self.candidates(pool));
        let any_job_alike = || {
            job.required.is_empty()
                && self.candidates(pool).all(|node| self.cluster.stays_open(node, limit_of(job)))
        };
        if placement.is_none() && any_job_alike() {
            self.no_room.insert(shape);
        }
        placement.ok_or(Refusal::NoRoom)
    }

    fn candidates(&self, pool: PoolId) -> impl Iterator<Item = NodeId> + Clone {
        self.vacancies[pool].iter().flat_map(|vacancies| &vacancies.nodes).copied()
    }

    fn place(
        &self,
        job: &WaitingJob,
        candidates: impl Iterator<Item = NodeId> + Clone,
    ) -> Option<Placement> {
        let candidates = candidates.inspect(|_| self.effort.update(|effort| effort + 1));
        place_job(self.cluster, job, &job.request, candidates, |node| self.forecast.free[node])
    }

    /// Books the placement, or else one on nodes that no reservation counts on.
    fn within_reservations(
        &mut self,
        job: &WaitingJob,
        pool: PoolId,
        placement: Placement,
    ) -> Option<Placement> {
        let limit = limit_of(job);
        if book(&mut self.forecast.reservations, &cores_of(&placement), limit).is_ok() {
            return Some(placement);
        }
        let outlasted = || self.forecast.reservations.iter().filter(|due| limit > due.after);
        self.effort.update(|effort| effort + self.cluster.spare.len());
        let clear =
            self.candidates(pool).filter(|&node| !outlasted().any(|due| due.counts_on(node)));
        let placement = self.place(job, clear)?;
        book(&mut self.forecast.reservations, &cores_of(&placement), limit).ok().map(|()| placement)
    }

    fn occupy(&mut self, job: &WaitingJob, pool: PoolId, placement: &Placement) {
        let free = &mut self.forecast.free;
        placement.iter().for_each(|&(node, share)| free[node] = free[node].less(share));
        if let Some(Vacancies { nodes, cores, .. }) = &mut self.vacancies[pool] {
            *cores = cores.saturating_sub(placement.iter().map(|(_, s)| u64::from(s.cores)).sum());
            while nodes.pop_front_if(|node| free[*node].cores == 0).is_some() {}
        }
        let shares = cores_of(placement);
        let started = RunningJob { shares, elapsed: Duration::ZERO, time_left: job.time_limit };
        self.forecast.timeline.push(Cow::Owned(started));
    }

    fn wait(&mut self, job: &'a WaitingJob, copies: u32, refusal: Refusal) {
        self.forecast.left.push((job, copies));
        if refusal == Refusal::PassedOver {
            self.forecast.passed_over.push(job);
        }
        for &pool in &job.pools {
            let is_first = self.vacancies[pool].as_ref().is_some_and(|v| v.reserved.is_none());
            let may_reserve = self.forecast.reservations.len() < MAX_RESERVATIONS
                && self.effort.get() <= MAX_EFFORT;
            if is_first && may_reserve && refusal == Refusal::NoRoom {
                self.reserve(job, pool);
            }
        }
    }

    fn reserve(&mut self, job: &'a WaitingJob, pool: PoolId) {
        let shape = (pool, job.request, limit_of(job));
        if self.never.contains(&shape) {
            return;
        }
        let Forecast { free, timeline, reservations, .. } = &mut self.forecast;
        self.effort.update(|effort| effort + 4 * (free.len() + timeline.len()));
        timeline.sort_by_key(|job| ends_in(job));
        let due =
            Reservation::new(job, pool, self.cluster, free, timeline.iter().map(AsRef::as_ref));
        match (due, &mut self.vacancies[pool]) {
            (Some(due), Some(Vacancies { nodes, reserved, .. })) => {
                let beside = nodes.iter().filter(|&&node| !due.counts_on(node));
                let beside = beside.map(|&node| u64::from(free[node].cores)).sum();
                *reserved = Some((reservations.len(), beside));
                reservations.push(due);
            }
            _ => self.never.extend(job.required.is_empty().then_some(shape)),
        }
    }
}

fn place_job(
    cluster: &Cluster,
    job: &WaitingJob,
    request: &Request,
    candidates: impl Iterator<Item = NodeId> + Clone,
    free: impl Fn(NodeId) -> Capacity,
) -> Option<Placement> {
    place(request, &job.required, candidates, |node| {
        let free = free(node);
        let suits = free.covers(request.each)
            && (!request.exclusive || free.cores == cluster.capacity(node).cores)
            && cluster.is_open(node)
            && cluster.stays_open(node, limit_of(job));
        suits.then_some(free)
    })
}

/// How many of its nodes placeholders would have to yield.
fn cost(cluster: &Cluster, placement: &Placement) -> usize {
    placement.iter().filter(|(node, _)| cluster.usage[*node] == Usage::Held).count()
}

fn cores_of(placement: &Placement) -> Vec<(NodeId, u32)> {
    placement.iter().map(|&(node, share)| (node, share.cores)).collect()
}
