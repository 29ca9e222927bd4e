//! One pool reduced to counts of cores, so that its scheduler can be played many times over.

use crate::cluster::Cluster;
use crate::forecast::{Forecast, ends_in, limit_of};
use crate::snapshot::{PoolId, WaitingJob, digest};

/// How many kinds of waiting job are played. Schedulers too look only so deep.
const DEPTH: usize = 200;

/// Cores that are in use for some seconds more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hold {
    pub cores: u64,
    pub left: u64,
}

/// Waiting jobs that are alike and follow each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub cores: u64,
    pub limit: u64,
    pub copies: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Running {
    pub hold: Hold,
    pub elapsed: u64,
    /// The cores of this job and of all that end before it.
    freed: u64,
}

#[derive(Debug)]
pub struct PoolModel {
    /// The cores that no owner job has.
    pub room: u64,
    /// The soonest to end first.
    pub running: Vec<Running>,
    pub waiting: Vec<Kind>,
}

/// A state of the pool just after one of its jobs has ended.
pub struct Moment<'a> {
    pub model: &'a PoolModel,
    pub ended: Hold,
    /// Beside the jobs that run now: placeholders, and jobs that have started since.
    pub others: Vec<Hold>,
}

impl PoolModel {
    /// `node_cores`: what a job that wants whole nodes takes of each.
    pub fn new(cluster: &Cluster, forecast: &Forecast, pool: PoolId, node_cores: u64) -> Self {
        let members = cluster.members(pool);
        let room = cluster.spare_in(pool).map(|node| u64::from(forecast.free[node].cores)).sum();
        let (mut running, mut freed) = (Vec::with_capacity(forecast.timeline.len()), 0);
        for job in &forecast.timeline {
            let shares = job.shares.iter().filter(|(node, _)| members[*node]);
            let cores = shares.map(|&(_, cores)| u64::from(cores)).sum();
            if cores > 0 {
                freed += cores;
                let hold = Hold { cores, left: ends_in(job).as_secs() };
                running.push(Running { hold, elapsed: job.elapsed.as_secs(), freed });
            }
        }

        let mut overlaps = vec![None; cluster.snapshot.pools.len()];
        let mut competes = |job: &WaitingJob| {
            job.pools
                .iter()
                .any(|&other| *overlaps[other].get_or_insert_with(|| cluster.overlap(other, pool)))
        };
        let together = running.chunk_by(|a, b| a.hold.left == b.hold.left);
        let reach = room
            + together.map(|jobs| jobs.iter().map(|job| job.hold.cores).sum()).max().unwrap_or(0);
        let (mut waiting, mut blocked) = (Vec::<Kind>::new(), false);
        for &(job, copies) in forecast.left.iter().filter(|(job, _)| competes(job)) {
            let (cores, limit) = (job.request.cores_taken(node_cores), limit_of(job).as_secs());
            // A job that no single ending makes room for matters only as the first to be reserved for.
            if cores > room + freed || (cores > reach && std::mem::replace(&mut blocked, true)) {
                continue;
            }
            match waiting.last_mut() {
                Some(last) if (last.cores, last.limit) == (cores, limit) => {
                    last.copies += u64::from(copies)
                }
                _ => waiting.push(Kind { cores, limit, copies: copies.into() }),
            }
            if waiting.len() == DEPTH {
                break;
            }
        }
        Self { room, running, waiting }
    }

    pub fn as_it_is(&self) -> Moment<'_> {
        Moment { model: self, ended: Hold { cores: 0, left: 0 }, others: Vec::new() }
    }

    /// Stays the same while only time passes.
    pub fn fingerprint(&self) -> u64 {
        let running = self.running.iter().map(|job| job.hold.cores.wrapping_pow(2));
        digest((self.room, running.fold(0, u64::wrapping_add), &self.waiting))
    }
}

impl Moment<'_> {
    /// The cores that are free after some seconds, if every job runs to its limit.
    pub fn free_after(&self, seconds: u64) -> u64 {
        let running = &self.model.running;
        let over = running[..running.partition_point(|job| job.hold.left <= seconds)].last();
        let early = if self.ended.left > seconds { self.ended.cores } else { 0 };
        let others = self.others.iter().filter(|hold| hold.left > seconds).map(|hold| hold.cores);
        (self.model.room + over.map_or(0, |job| job.freed) + early).saturating_sub(others.sum())
    }

    /// The seconds until so many cores are free.
    pub fn wait_for(&self, cores: u64) -> u64 {
        let running = &self.model.running;
        let enough = running.partition_point(|job| self.free_after(job.hold.left) < cores);
        let others = self.others.iter().map(|hold| hold.left).chain([0]);
        let ends = others.filter(|&left| self.free_after(left) >= cores);
        ends.chain(running.get(enough).map(|job| job.hold.left)).min().unwrap_or(u64::MAX)
    }

    /// One scheduling pass. Gives how many of each kind start, and adds them to `others`.
    /// `reserves`: the first job that does not fit keeps later ones from delaying it.
    pub fn pass(&mut self, waiting: &[Kind], reserves: bool) -> Vec<u64> {
        let (mut free, mut started) = (self.free_after(0), vec![0; waiting.len()]);
        // When the reserved job is due, and the cores that it leaves then.
        let mut reservation: Option<(u64, u64)> = None;
        for (kind, started) in waiting.iter().zip(&mut started) {
            *started = if kind.cores > free { 0 } else { kind.copies.min(free / kind.cores) };
            if let Some((_, spare)) = reservation.as_mut().filter(|(due, _)| kind.limit > *due) {
                *started =
                    if kind.cores > *spare { 0 } else { (*started).min(*spare / kind.cores) };
                *spare -= *started * kind.cores;
            }
            if *started > 0 {
                free -= *started * kind.cores;
                self.others.push(Hold { cores: *started * kind.cores, left: kind.limit.max(1) });
            }
            if free == 0 {
                break;
            }
            if reserves && reservation.is_none() && *started < kind.copies {
                let due = self.wait_for(kind.cores);
                reservation = Some((due, self.free_after(due).saturating_sub(kind.cores)));
            }
        }
        started
    }
}
