//! The model cluster of a replay: one pool of like nodes, and its queue.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use gleaner_policy::Unused;
use itertools::{Either, merge};

use crate::Seconds;
use crate::figures::{Level, Tally};
use crate::nodes::{Nodes, Shares};
use crate::scheduler::{self, Ask, Priority, Release, Scheduler, Usage};
use crate::workload::{Job, Workload};

/// A place in [`Workload::jobs`].
pub type JobId = usize;
pub type PlaceholderId = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Who {
    Owner(JobId),
    Placeholder(PlaceholderId),
}

/// What a scavenger submits.
#[derive(Debug, Clone, Copy)]
pub struct PlaceholderSpec {
    pub ask: Ask,
    /// When it ends by itself, from its start.
    pub runs: Seconds,
    /// The time at its start and at its end in which it does no work.
    pub overhead: (Seconds, Seconds),
    /// The length of its units, if they cannot checkpoint.
    pub unit: Option<Seconds>,
    pub is_low_priority: bool,
}

/// A placeholder, as the cluster sees it.
#[derive(Debug, Clone)]
pub struct ModelPlaceholder {
    pub spec: PlaceholderSpec,
    /// What it asks of which nodes. With none, any one idle node will do.
    pub named: Shares,
    /// From when to when it runs. Absent while it waits.
    pub run: Option<(Seconds, Seconds)>,
    pub is_leaving: bool,
}

pub struct Machine<'a> {
    pub jobs: &'a [Job],
    scheduler: Scheduler,
    pub now: Seconds,
    pub free: u32,
    /// Absent where jobs have no place, and only their widths count.
    nodes: Option<Nodes>,
    shares: HashMap<Who, Shares>,
    pub arrived: usize,
    /// In order of arrival.
    queue: VecDeque<(Who, Ask)>,
    low_queue: VecDeque<(Who, Ask)>,
    /// The widths of what runs, by time limit.
    owner_limits: BTreeMap<(Seconds, JobId), u32>,
    placeholder_limits: BTreeMap<(Seconds, PlaceholderId), u32>,
    pub placeholders: BTreeMap<PlaceholderId, ModelPlaceholder>,
    serial: PlaceholderId,
    endings: BTreeSet<(Seconds, Who)>,
    usage: Usage,
    /// Absent while a pass could start nothing.
    next_pass: Option<Seconds>,
    /// Some job would have started at the last pass but for placeholders.
    holds_up: bool,
    level: Level,
    /// Why processors are free, as the scavenger's last poll saw it.
    pub unused: Unused,
    pub tally: Tally,
}

fn releases<Id>(running: &BTreeMap<(Seconds, Id), u32>) -> impl Iterator<Item = Release> {
    running.iter().map(|(&(limit, _), &width)| (limit, width))
}

impl<'a> Machine<'a> {
    pub fn new(workload: &'a Workload, scheduler: Scheduler, nodes: Option<Nodes>) -> Self {
        Self {
            jobs: &workload.jobs,
            scheduler,
            now: workload.jobs.first().map_or(0, |job| job.submit),
            free: workload.processors,
            nodes,
            shares: HashMap::new(),
            arrived: 0,
            queue: VecDeque::new(),
            low_queue: VecDeque::new(),
            owner_limits: BTreeMap::new(),
            placeholder_limits: BTreeMap::new(),
            placeholders: BTreeMap::new(),
            serial: 0,
            endings: BTreeSet::new(),
            usage: Usage::default(),
            next_pass: None,
            holds_up: false,
            level: Level::default(),
            unused: Unused::default(),
            tally: Tally::new(workload),
        }
    }

    /// Absent once every owner job has started.
    pub fn next_event(&self) -> Option<Seconds> {
        let arrival = self.jobs.get(self.arrived).map(|job| job.submit);
        let ending = self.endings.first().map(|&(end, _)| end);
        let is_over = arrival.is_none() && self.level.waiting == 0;
        [arrival, ending, self.next_pass].into_iter().flatten().min().filter(|_| !is_over)
    }

    /// Goes to an instant no later than the next event. Says whether a poll would show any change.
    pub fn advance(&mut self, now: Seconds) -> bool {
        self.tally.pass_time(self.now..now, self.level);
        self.tally.leave_free(self.now..now, self.free, self.unused);
        self.now = now;
        let mut changed = false;
        while let Some(&(_, who)) = self.endings.first().filter(|(end, _)| *end == now) {
            self.endings.pop_first();
            self.end(who);
            changed = true;
        }
        while let Some(job) = self.jobs.get(self.arrived).filter(|job| job.submit == now) {
            let ask = Ask { width: job.width, limit: job.limit };
            self.queue.push_back((Who::Owner(self.arrived), ask));
            self.level.waiting += u64::from(job.width);
            self.arrived += 1;
            changed = true;
        }
        if changed || self.holds_up {
            self.ask_for_pass(now);
        }
        self.schedule() || changed
    }

    fn ask_for_pass(&mut self, from: Seconds) {
        self.next_pass.get_or_insert(from.next_multiple_of(self.scheduler.cycle.max(1)));
    }

    /// Runs the pass that is due now, if any. Says whether anything started.
    pub fn schedule(&mut self) -> bool {
        if self.next_pass.take_if(|due| *due == self.now).is_none() {
            return false;
        }
        self.note_chances();
        let started = self.pass(std::iter::empty());
        started.iter().for_each(|&who| self.start(who));
        if self.holds_up && !started.is_empty() {
            self.note_chances();
        }
        !started.is_empty()
    }

    /// What would start now, if `more` stood at the very end of the queue.
    pub fn pass(&self, more: impl Iterator<Item = (Who, Ask)>) -> Vec<Who> {
        let queue = self.in_order().chain(self.low_queue.iter().copied());
        let queue = queue.filter(|&(who, _)| self.has_its_nodes(who)).chain(more);
        let running = merge(releases(&self.owner_limits), releases(&self.placeholder_limits));
        scheduler::pass(self.scheduler.backfill, self.now, self.free, running, queue)
    }

    /// An owner job can start on any processors, but a placeholder only on those that it asks for.
    fn has_its_nodes(&self, who: Who) -> bool {
        let (Who::Placeholder(id), Some(nodes)) = (who, &self.nodes) else { return true };
        let ModelPlaceholder { named, spec, .. } = &self.placeholders[&id];
        match named.is_empty() {
            true => nodes.idle(spec.ask.width).next().is_some(),
            false => nodes.has_room(named),
        }
    }

    /// How many nodes of this size a scavenger sees idle.
    pub fn idle_nodes(&self, size: u32) -> usize {
        self.nodes.as_ref().map_or((self.free / size) as usize, |nodes| nodes.idle(size).count())
    }

    /// Notes the jobs that would start now if there were no placeholders.
    fn note_chances(&mut self) {
        if self.placeholders.is_empty() {
            self.holds_up = false;
            return;
        }
        let owners = self.in_order().filter_map(|(who, ask)| match who {
            Who::Owner(job) => Some((job, ask)),
            Who::Placeholder(_) => None,
        });
        let (backfill, room) = (self.scheduler.backfill, self.free + self.level.gleaned as u32);
        let due = scheduler::pass(backfill, self.now, room, releases(&self.owner_limits), owners);
        self.holds_up = !due.is_empty();
        due.into_iter().for_each(|job| self.tally.had_a_chance(job, self.now));
    }

    fn in_order(&self) -> impl Iterator<Item = (Who, Ask)> {
        let ranked = |rank: &dyn Fn(Who, Ask) -> f64| {
            let mut queue = Vec::from_iter(self.queue.iter().map(|&(w, a)| (rank(w, a), (w, a))));
            queue.sort_by(|a, b| a.0.total_cmp(&b.0));
            Either::Right(queue.into_iter().map(|(_, entry)| entry))
        };
        match self.scheduler.priority {
            Priority::Arrival => Either::Left(self.queue.iter().copied()),
            Priority::Size => ranked(&|_, ask| -f64::from(ask.width)),
            Priority::FairShare => ranked(&|who, _| match who {
                Who::Owner(job) => self.usage.rank(self.jobs[job].user),
                Who::Placeholder(_) => f64::INFINITY,
            }),
        }
    }

    fn dequeue(&mut self, who: Who, is_low_priority: bool) {
        let queue = if is_low_priority { &mut self.low_queue } else { &mut self.queue };
        queue.iter().position(|entry| entry.0 == who).and_then(|place| queue.remove(place));
    }

    fn start(&mut self, who: Who) {
        // A job before it in this pass may have got them.
        if !self.has_its_nodes(who) {
            return;
        }
        self.give_nodes(who);
        let now = self.now;
        match who {
            Who::Owner(id) => {
                let Job { run, limit, width, .. } = self.jobs[id];
                self.dequeue(who, false);
                self.free -= width;
                self.level.waiting -= u64::from(width);
                self.level.owned += u64::from(width);
                self.owner_limits.insert((now + limit, id), width);
                self.endings.insert((now + run, who));
                self.tally.starts[id] = now;
            }
            Who::Placeholder(id) => {
                let Some(model) = self.placeholders.get_mut(&id) else { return };
                let PlaceholderSpec { ask, runs, is_low_priority, .. } = model.spec;
                model.run = Some((now, now + runs));
                self.dequeue(who, is_low_priority);
                self.free -= ask.width;
                self.level.gleaned += u64::from(ask.width);
                self.placeholder_limits.insert((now + ask.limit, id), ask.width);
                self.endings.insert((now + runs, who));
            }
        }
    }

    fn give_nodes(&mut self, who: Who) {
        let Some(nodes) = &mut self.nodes else { return };
        let shares = match who {
            Who::Owner(id) => nodes.place(self.jobs[id].width),
            Who::Placeholder(id) => match &self.placeholders[&id] {
                ModelPlaceholder { named, spec, .. } if named.is_empty() => {
                    nodes.place(spec.ask.width)
                }
                ModelPlaceholder { named, .. } => {
                    nodes.take(named);
                    named.clone()
                }
            },
        };
        self.shares.insert(who, shares);
    }

    fn end(&mut self, who: Who) {
        if let Some((nodes, shares)) = self.nodes.as_mut().zip(self.shares.remove(&who)) {
            nodes.release(&shares);
        }
        match who {
            Who::Owner(id) => {
                let Job { run, limit, width, user, .. } = self.jobs[id];
                self.free += width;
                self.level.owned -= u64::from(width);
                self.owner_limits.remove(&(self.tally.starts[id] + limit, id));
                self.usage.charge(user, run * u64::from(width), self.now);
            }
            Who::Placeholder(id) => {
                let Some(model) = self.placeholders.remove(&id) else { return };
                let (Some((began, ends)), PlaceholderSpec { ask, overhead, unit, .. }) =
                    (model.run, model.spec)
                else {
                    return self.dequeue(who, model.spec.is_low_priority);
                };
                self.free += ask.width;
                self.level.gleaned -= u64::from(ask.width);
                self.placeholder_limits.remove(&(began + ask.limit, id));
                let first = began + overhead.0;
                let last = ends.saturating_sub(overhead.1).max(first);
                let saved = last - unit.map_or(0, |unit| (last - first) % unit);
                // By itself it starts no unit that there is no time for.
                let lost = saved..if model.is_leaving { last } else { saved };
                self.tally.hold(began..ends, (first..saved, lost), ask.width);
            }
        }
    }

    pub fn submit(&mut self, spec: PlaceholderSpec, named: Shares) -> PlaceholderId {
        self.serial += 1;
        self.placeholders
            .insert(self.serial, ModelPlaceholder { spec, named, run: None, is_leaving: false });
        let queue = if spec.is_low_priority { &mut self.low_queue } else { &mut self.queue };
        queue.push_back((Who::Placeholder(self.serial), spec.ask));
        self.tally.submitted(self.now);
        // A cycle that fell on this instant came before the poll.
        self.ask_for_pass(self.now + self.scheduler.cycle.min(1));
        self.serial
    }

    /// Withdraws a waiting placeholder, or has a running one gone by the given instant.
    pub fn stop(&mut self, id: PlaceholderId, by: Seconds) {
        match self.placeholders.get_mut(&id) {
            Some(ModelPlaceholder { run: Some((_, ends)), is_leaving, .. }) => {
                self.endings.remove(&(*ends, Who::Placeholder(id)));
                (*ends, *is_leaving) = (by.max(self.now + 1).min(*ends), true);
                self.endings.insert((*ends, Who::Placeholder(id)));
            }
            _ => {
                self.end(Who::Placeholder(id));
                self.ask_for_pass(self.now + self.scheduler.cycle.min(1));
            }
        }
    }

    /// The waiting jobs, oldest first, but for low-priority placeholders.
    pub fn waiting(&self) -> impl Iterator<Item = (Who, Ask)> {
        self.queue.iter().copied()
    }

    /// The owner jobs that run, each with the instant of its time limit, and its place if it has one.
    pub fn running(&self) -> impl Iterator<Item = (Seconds, &Job, Option<&Shares>)> {
        let jobs = self.owner_limits.keys();
        jobs.map(|&(limit, id)| (limit, &self.jobs[id], self.shares.get(&Who::Owner(id))))
    }

    pub fn into_tally(mut self) -> Tally {
        let unended: Vec<PlaceholderId> = self.placeholders.keys().copied().collect();
        unended.into_iter().for_each(|id| self.end(Who::Placeholder(id)));
        self.tally
    }
}
