//! The time that the scheduler keeps for a job that cannot start yet.

use std::time::Duration;

use super::{ends_in, limit_of};
use crate::cluster::Cluster;
use crate::snapshot::{Capacity, NodeId, PoolId, RunningJob, WaitingJob};

/// It is a promise of enough nodes, not of certain ones: a later job may outlast it on any of
/// them, as long as enough remain.
#[derive(Debug, Clone)]
pub struct Reservation<'a> {
    pub job: &'a WaitingJob,
    pub pool: PoolId,
    /// How long until the job is due.
    pub after: Duration,
    /// By node.
    reserved_nodes: Vec<ReservedNode>,
    sum: Sum,
}

/// A node as the reserved job will find it.
#[derive(Debug, Clone, Copy)]
struct ReservedNode {
    /// Below zero if more was lent than there is.
    free: i64,
    /// With fewer free cores than this, the node is no use to the job.
    least: u32,
    required: bool,
}

/// What the nodes that are of use add up to.
#[derive(Debug, Clone, Copy, Default)]
struct Sum {
    nodes: i64,
    cores: i64,
    required: i64,
}

impl ReservedNode {
    fn is_of_use(self) -> bool {
        self.free >= self.least.into()
    }
}

impl Sum {
    fn count(&mut self, reserved: ReservedNode, sign: i64) {
        if reserved.is_of_use() {
            self.nodes += sign;
            self.cores += sign * reserved.free;
            self.required += sign * i64::from(reserved.required);
        }
    }
}

impl<'a> Reservation<'a> {
    /// `timeline` has the soonest to end first. `None` if the job could not run even after them all.
    pub fn new<'t>(
        job: &'a WaitingJob,
        pool: PoolId,
        cluster: &Cluster,
        free: &[Capacity],
        timeline: impl Iterator<Item = &'t RunningJob>,
    ) -> Option<Self> {
        let (request, members) = (&job.request, cluster.members(pool));
        let even_share = request.max_nodes.map_or(0, |nodes| request.cores / nodes.max(1));
        let least = request.each.cores.max(even_share).max(1);
        let reserved = |(node, free): (NodeId, &Capacity)| {
            let capacity = cluster.capacity(node);
            let suits = members[node]
                && capacity.covers(request.each)
                && cluster.stays_open(node, limit_of(job));
            let least = if request.exclusive { least.max(capacity.cores) } else { least };
            ReservedNode {
                free: free.cores.into(),
                least: if suits { least } else { u32::MAX },
                required: false,
            }
        };
        let mut reserved_nodes: Vec<ReservedNode> = free.iter().enumerate().map(reserved).collect();
        job.required.iter().for_each(|&node| reserved_nodes[node].required = true);
        let mut sum = Sum::default();
        reserved_nodes.iter().for_each(|&reserved| sum.count(reserved, 1));

        let mut reservation = Self { job, pool, after: Duration::ZERO, reserved_nodes, sum };
        for ending in timeline {
            if reservation.is_met() && ends_in(ending) > reservation.after {
                break;
            }
            reservation.after = ends_in(ending);
            reservation.add(&ending.shares, 1);
        }
        reservation.is_met().then_some(reservation)
    }

    fn add(&mut self, shares: &[(NodeId, u32)], sign: i64) {
        for &(node, cores) in shares {
            let reserved = &mut self.reserved_nodes[node];
            self.sum.count(*reserved, -1);
            reserved.free += sign * i64::from(cores);
            self.sum.count(*reserved, 1);
        }
    }

    fn is_met(&self) -> bool {
        let WaitingJob { request, required, .. } = self.job;
        self.sum.nodes >= request.min_nodes.into()
            && self.sum.cores >= request.cores.into()
            && self.sum.required >= required.len() as i64
    }

    /// Whether the job counts on the node at all.
    pub fn counts_on(&self, node: NodeId) -> bool {
        self.reserved_nodes[node].is_of_use()
    }

    /// No more than this many of the cores that the job counts on can be taken from it.
    pub fn spare_cores(&self) -> u64 {
        let spare_nodes = self.sum.nodes - i64::from(self.job.request.min_nodes);
        let spare_cores = self.sum.cores - i64::from(self.job.request.cores);
        if self.job.request.exclusive && spare_nodes == 0 { 0 } else { spare_cores.unsigned_abs() }
    }

    /// Takes cores for longer than `after`, unless that would delay the job.
    fn lend(&mut self, shares: &[(NodeId, u32)]) -> bool {
        self.add(shares, -1);
        let is_lent = self.is_met();
        if !is_lent {
            self.add(shares, 1);
        }
        is_lent
    }
}

/// Books cores for `time` with every reservation, or gives the place of one that they would delay.
pub fn book(
    reservations: &mut [Reservation],
    shares: &[(NodeId, u32)],
    time: Duration,
) -> Result<(), usize> {
    let refusal = reservations.iter_mut().position(|due| time > due.after && !due.lend(shares));
    let Some(refusal) = refusal else { return Ok(()) };
    for due in reservations[..refusal].iter_mut().filter(|due| time > due.after) {
        due.add(shares, 1);
    }
    Err(refusal)
}
