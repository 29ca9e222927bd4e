//! Allocates a worker's room to jobs, a unit at a time.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use gleaner_protocol::work::{Load, MAX_LEASES, Offer};
use gleaner_workunits::job::Needs;
use gleaner_workunits::{JobId, JobSpec, Name, Resources, Span};

use crate::model::{Job, Machine};

/// Whether the worker may run the job's units at all.
pub fn suits(job: &Job, offer: &Offer, machine: &Machine, cluster: &Name) -> bool {
    can_run(&job.spec, machine, cluster)
        && !(job.spec.runs_once() && offer.time.is_some())
        && offer.time.is_none_or(|time| time.left >= job.spec.unbroken_time())
        && time_on_offer(offer) >= job.measured_time()
}

pub fn can_run(spec: &JobSpec, machine: &Machine, cluster: &Name) -> bool {
    meets(&spec.project, &spec.needs, machine, cluster)
        && !(spec.in_place && *cluster == Name::volunteers())
}

pub fn meets(project: &Name, needs: &Needs, machine: &Machine, cluster: &Name) -> bool {
    machine.accepts(project)
        && needs.allows(cluster)
        && machine.platform.lack(needs).is_none()
        && machine.capacity.fits(needs.resources()) > 0
}

/// The time that a unit may have turned out to need and still be given to this worker. A worker
/// that is as good as its cluster gets takes any, so that the unit finishes or fails in the end.
pub fn time_on_offer(offer: &Offer) -> Span {
    offer.time.filter(|time| !time.is_about_longest(time.left)).map_or(Span::MAX, |time| time.left)
}

/// Whether the job needs what few workers have, and this one does: GPUs, or a placeholder that is
/// longer than usual. Other jobs can run anywhere, and would leave that unused.
pub fn is_choosy(job: &Job, offer: &Offer) -> bool {
    let unbroken = job.spec.unbroken_time().max(job.measured_time());
    job.spec.needs.gpus > 0 || offer.time.is_some_and(|time| unbroken.min(time.left) > time.usual)
}

pub struct ProjectQueue {
    /// What it has had, with the deposits of this request.
    pub core_seconds: f64,
    pub weight: f64,
    /// The choosy ones, and then the others, each in order of rank.
    pub claims: VecDeque<Claim>,
    /// Claims that have not been read may follow.
    pub has_more: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub job: JobId,
    pub need: Resources,
    pub deposit: Span,
    /// Its units may wait at a worker for a slot.
    pub may_queue: bool,
    pub is_choosy: bool,
}

pub struct Allocator {
    queues: Vec<ProjectQueue>,
    /// With what has been allocated.
    loads: Vec<Load>,
    /// What the jobs that have had their turn leave to the others.
    unreserved: Resources,
    free: Resources,
    /// Busy slots that will soon be free, for any job.
    turnover: u32,
    /// Units that were queued for the slots of other jobs.
    borrowed: u32,
    /// A job waits for room, so the later ones must not fill the queue.
    is_draining: bool,
    leases_left: u32,
}

impl Allocator {
    pub fn new(offer: &Offer, queues: Vec<ProjectQueue>) -> Self {
        let turnover = offer.loads.iter().map(|load| load.ahead.min(load.units));
        Self {
            queues,
            loads: offer.loads.clone(),
            unreserved: offer.capacity,
            free: offer.free,
            turnover: turnover.fold(0, u32::saturating_add),
            borrowed: 0,
            is_draining: false,
            leases_left: MAX_LEASES,
        }
    }

    fn ahead(&self) -> u32 {
        self.loads.iter().map(|load| load.ahead).fold(0, u32::saturating_add)
    }

    /// The most units with this need that it could give.
    pub fn most_units(&self, need: Resources) -> u32 {
        let queued = match self.ahead() {
            0 => 0,
            ahead => ahead.saturating_add(self.unreserved.fits(need)),
        };
        self.free.fits(need).saturating_add(queued).min(self.leases_left)
    }

    fn queue(&mut self) -> Option<&mut ProjectQueue> {
        let standing = |queue: &ProjectQueue| queue.core_seconds / queue.weight;
        let queues = self.queues.iter_mut().filter(|queue| !queue.claims.is_empty());
        queues.min_by(|a, b| standing(a).total_cmp(&standing(b)))
    }

    fn goes_on(&self) -> bool {
        let has_room = self.free.cores > 0 || (!self.is_draining && self.ahead() > 0);
        has_room && self.unreserved.cores > 0 && self.leases_left > 0
    }

    /// Whether a job with this need could still get a unit, or keep room from others.
    pub fn heeds(&self, need: Resources) -> bool {
        self.unreserved.fits(need) > 0 || self.free.fits(need) > 0
    }

    /// The place of a queue that must be filled up before the next turn.
    pub fn drained_queue(&self) -> Option<usize> {
        let is_drained = |queue: &ProjectQueue| queue.claims.is_empty() && queue.has_more;
        self.queues.iter().position(is_drained).filter(|_| self.goes_on())
    }

    pub fn fill_up(&mut self, place: usize, mut claims: VecDeque<Claim>, has_more: bool) {
        claims.make_contiguous().sort_by_key(|claim| !claim.is_choosy);
        (self.queues[place].claims, self.queues[place].has_more) = (claims, has_more);
    }

    /// Whose turn it is: the first job of the project that has had least for its weight.
    pub fn next_claim(&mut self) -> Option<Claim> {
        let goes_on = self.goes_on();
        self.queue().filter(|_| goes_on)?.claims.front().copied()
    }

    /// Says whether the job gets a unit. One that does not gets no further turn.
    pub fn allocate(
        &mut self,
        Claim { job, need, deposit, may_queue, .. }: Claim,
        has_unit: bool,
    ) -> bool {
        let place = self.loads.iter().position(|load| load.job == job).unwrap_or_else(|| {
            self.loads.push(Load { job, units: 0, ahead: 0 });
            self.loads.len() - 1
        });
        let (Load { units, ahead, .. }, slots) = (self.loads[place], self.unreserved.fits(need));
        let (starts, may_queue) =
            (self.free.fits(need) > 0, may_queue && slots > 0 && !self.is_draining);
        let queues = may_queue
            && ahead > 0
            && units.saturating_add(self.borrowed) < slots.saturating_add(ahead);
        let borrows = may_queue && self.turnover > 0 && units < slots;
        if has_unit && (starts || queues || borrows) {
            self.free = self.free.less(need, 1);
            self.turnover = self.turnover.saturating_sub(u32::from(!starts));
            self.borrowed += u32::from(!starts && !queues);
            self.loads[place].units = units.saturating_add(1);
            self.leases_left -= 1;
            if let Some(queue) = self.queue() {
                queue.core_seconds += deposit.seconds() * f64::from(need.cores);
            }
            return true;
        }

        // What is free is kept for it, or a stream of narrow units would keep a wide one out for ever.
        let waits = u32::from(has_unit && units < slots);
        self.is_draining |= waits > 0;
        self.free = self.free.less(need, waits);
        self.unreserved = self.unreserved.less(need, slots.min(units.saturating_add(waits)));
        self.queue().map(|queue| queue.claims.pop_front());
        false
    }
}
