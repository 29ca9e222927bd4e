//! Asks for units, and starts them as slots come free.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::future::{Future, pending};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::work::{Batch, Event, LeaseReply, LeaseRequest, Load, Offer, Receipt};
use gleaner_transport::client;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::platform::Platform;
use gleaner_workunits::{AttemptId, JobId, Resources, Span};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use crate::Worker;
use crate::allocation::Allocation;
use crate::attempt::{self, Assignment, Cancellation};
use crate::fence::Fence;
use crate::keeper::Seat;
use crate::placeholder::Placeholder;
use crate::prefetch::Prefetch;
use crate::shutdown::Cause;
use crate::slots::Slots;
use crate::when_idle::{self, RunMode};

const LONG_POLL: Span = Span::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The spool has no long polls.
const SPOOL_PAUSE: Duration = Duration::from_secs(3);
/// The worker queues as many short units as it has run in this time.
const AHEAD: Duration = Duration::from_millis(500);
/// A series has as many units as one slot has run in this share of that time.
const SERIES_PER_AHEAD: usize = 12;
/// A queued unit that has not started by now goes back, so that another worker can have it.
const QUEUE_TIME: Duration = Duration::from_secs(2);
/// How long a placeholder is kept with nothing to do.
const IDLE_TIME: Duration = Duration::from_secs(15);
/// The same while a request is still in the spool, where files can take a minute each way.
const SPOOL_IDLE_TIME: Duration = Duration::from_secs(150);

struct PendingRequest {
    answer: Pin<Box<dyn Future<Output = Result<LeaseReply, client::Error>> + Send>>,
    /// A long poll is dropped when the offer changes; an answer on its way never is.
    long_poll: bool,
    asked: Instant,
}

struct Running {
    job: JobId,
    /// Those of a series have the same.
    slot: Arc<Allocation>,
    since: Instant,
    cancellation: Cancellation,
}

struct Dispatcher {
    worker: Arc<Worker>,
    slots: Slots,
    queue: VecDeque<(Assignment, Instant)>,
    running: HashMap<AttemptId, Running>,
    /// Dropping these ends the attempts and their programs.
    attempts: JoinSet<()>,
    vacated: JoinSet<AttemptId>,
    short_units: VecDeque<(Instant, JobId)>,
    /// Only for the spool.
    prefetch: Option<Prefetch>,
    sequence: u32,
    /// The last answer was empty, and the offer has not changed since.
    dry: bool,
    failing: bool,
    busy_at: Instant,
    mode: RunMode,
}

pub async fn run(worker: Arc<Worker>) {
    let mut dispatcher = Dispatcher {
        slots: Slots::new(worker.settings.allocation.clone()),
        worker: worker.clone(),
        queue: VecDeque::new(),
        running: HashMap::new(),
        attempts: JoinSet::new(),
        vacated: JoinSet::new(),
        short_units: VecDeque::new(),
        prefetch: worker.link.direct().is_none().then(Prefetch::default),
        sequence: 0,
        dry: false,
        failing: false,
        busy_at: Instant::now(),
        mode: *worker.mode.borrow(),
    };
    let mut request: Option<PendingRequest> = None;
    let mut ticks = interval(AHEAD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        if request.is_none() && dispatcher.wants_work() {
            request = Some(dispatcher.ask());
        }
        let answer = async {
            match &mut request {
                Some(request) => request.answer.as_mut().await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            _ = worker.shutdown.begun() => break,
            answer = answer => {
                let took = request.take().map(|request| request.asked.elapsed());
                dispatcher.accept(answer, took.unwrap_or_default());
            }
            receipt = worker.outbox.calls() => dispatcher.obey(&receipt),
            mode = when_idle::change(&worker.mode, dispatcher.mode) => {
                request.take_if(|request| request.long_poll);
                (dispatcher.mode, dispatcher.dry) = (mode, false);
            }
            _ = ticks.tick() => dispatcher.tidy(),
            Some(Ok(attempt)) = dispatcher.vacated.join_next() => {
                request.take_if(|request| request.long_poll);
                dispatcher.vacate(attempt);
            }
        }
        dispatcher.start_queued();
    }
    drop(request);
    dispatcher.give_back(|_| true, &Ending::Returned);
    while dispatcher.attempts.join_next().await.is_some() {}
}

impl Dispatcher {
    /// How many units to queue for the slots that will soon be free, by job.
    fn ahead(&self) -> Vec<(JobId, u32)> {
        let Some(prefetch) = &self.prefetch else {
            return self.short_units.iter().map(|&(_, job)| (job, 1)).collect();
        };
        let starts = |it: &Running| (it.job, prefetch.starts(it.job, it.since.elapsed()));
        self.running.values().map(starts).collect()
    }

    fn wants_work(&self) -> bool {
        let has_room = self.queue.is_empty() && self.slots.free().cores > 0;
        let runs_low = match self.prefetch {
            None => self.queue.len() < self.short_units.len() / 2,
            Some(_) => {
                self.queue.len() < self.ahead().iter().map(|&(_, count)| count as usize).sum()
            }
        };
        // An offer of nothing still has the server take back leases whose answer was lost.
        (has_room || runs_low || self.mode != RunMode::Work) && !self.worker.outbox.is_full()
    }

    fn offer(&self) -> Offer {
        let mut loads: BTreeMap<JobId, Load> = BTreeMap::new();
        let mut add = |job, units, ahead| {
            let load = loads.entry(job).or_insert(Load { job, units: 0, ahead: 0 });
            (load.units, load.ahead) = (load.units + units, load.ahead.saturating_add(ahead));
        };
        self.running.values().for_each(|running| add(running.job, 1, 0));
        self.queue.iter().for_each(|(queued, _)| add(queued.job, 1, 0));
        let (ahead, free) = match self.mode {
            RunMode::Work => (self.ahead(), self.slots.free()),
            _ => (Vec::new(), Resources::default()),
        };
        ahead.into_iter().for_each(|(job, count)| add(job, 0, count));
        let settings = &self.worker.settings;
        let queued = self.queue.iter().map(|(queued, _)| queued.spec.needs.resources());
        Offer {
            capacity: settings.allocation.resources(),
            free: queued.fold(free, |free, need| free.less(need, 1)),
            loads: loads.into_values().collect(),
            projects: settings.projects.clone(),
            platform: Platform::here(settings.provides.keys().cloned()),
            time: settings.placeholder.as_ref().map(Placeholder::time_offer),
            fence: self.worker.fence.as_ref().map(Fence::length),
        }
    }

    fn ask(&mut self) -> PendingRequest {
        self.sequence += 1;
        let request = LeaseRequest {
            sender: self.worker.sender.clone(),
            sequence: self.sequence,
            holding: self.worker.outbox.holding(),
            offer: self.offer(),
            wait: if self.dry { LONG_POLL } else { Span::ZERO },
        };
        let (link, asked, is_spooled) =
            (self.worker.link.clone(), Instant::now(), self.prefetch.is_some());
        let pause = if is_spooled { SPOOL_PAUSE } else { RETRY_PAUSE };
        let answer = Box::pin(async move {
            let answer = link.lease(&request).await;
            // A long poll that comes back early and empty must not become a busy loop.
            if answer
                .as_ref()
                .map_or(true, |reply| reply.batches.is_empty() && request.wait > Span::ZERO)
            {
                sleep(pause.saturating_sub(asked.elapsed())).await;
            }
            answer
        });
        PendingRequest { answer, long_poll: self.dry && !is_spooled, asked }
    }

    fn accept(&mut self, answer: Result<LeaseReply, client::Error>, took: Duration) {
        match answer {
            Ok(reply) => {
                if let Some(prefetch) = self.prefetch.as_mut().filter(|_| !reply.batches.is_empty())
                {
                    prefetch.answered_in(took);
                }
                (self.dry, self.failing) = (reply.batches.is_empty(), false);
                reply.batches.into_iter().for_each(|batch| self.enqueue(batch));
            }
            Err(error) if error.is_transient() => {
                if !std::mem::replace(&mut self.failing, true) {
                    tracing::warn!("cannot get units: {error}");
                }
            }
            Err(error) => self.worker.shutdown.begin(Cause::TurnedAway(error.to_string())),
        }
    }

    fn enqueue(&mut self, Batch { job, first_version, spec, inputs, is_own, leases }: Batch) {
        let Worker { settings, outbox, .. } = &*self.worker;
        let accepted = settings.projects.as_ref().is_none_or(|all| all.contains(&spec.project));
        for lease in leases.into_iter().filter(|lease| outbox.open(lease.attempt)) {
            if accepted {
                let (spec, inputs) = (spec.clone(), inputs.clone());
                self.queue.push_back((
                    Assignment { job, first_version, spec, inputs, is_own, lease },
                    Instant::now(),
                ));
            } else {
                let reason = format!("the cluster does not accept the project {}", spec.project);
                outbox.post(
                    Event::unstarted(lease.attempt, Ending::NodeFault { reason }),
                    Vec::new(),
                );
            }
        }
    }

    /// How many of the queue's first units go into one slot.
    fn series_length(&self) -> usize {
        let Some((first, _)) = self.queue.front() else { return 0 };
        let capacity = self.worker.settings.allocation.resources();
        let slots = capacity.fits(first.spec.needs.resources()).max(1) as usize;
        let lately = self.short_units.iter().filter(|(_, job)| *job == first.job).count();
        let most = (lately / SERIES_PER_AHEAD).min(self.queue.len()) / slots;
        let joins =
            |(it, _): &&(Assignment, Instant)| it.job == first.job && it.is_light(&self.worker);
        self.queue.iter().take(most).take_while(joins).count().max(1)
    }

    fn start_queued(&mut self) {
        while self.mode == RunMode::Work
            && let Some((next, _)) = self.queue.front()
            && let Some(slot) = self.slots.take(next.spec.needs.resources())
        {
            let slot = Arc::new(slot);
            for seat in Seat::of_a_series(self.series_length()) {
                if let Some((assignment, _)) = self.queue.pop_front() {
                    self.start(assignment, seat, slot.clone());
                }
            }
        }
    }

    fn start(&mut self, assignment: Assignment, seat: Seat, slot: Arc<Allocation>) {
        let (attempt, job) = (assignment.lease.attempt, assignment.job);
        let (cancellation, (occupied, vacated)) = (Cancellation::default(), oneshot::channel());
        let lent = attempt::Slot { gpus: slot.gpus.clone(), seat, _occupied: occupied };
        self.attempts.spawn(attempt::run(
            self.worker.clone(),
            assignment,
            lent,
            cancellation.clone(),
        ));
        self.vacated.spawn(async move {
            let _ = vacated.await;
            attempt
        });
        self.running.insert(attempt, Running { job, slot, since: Instant::now(), cancellation });
    }

    fn vacate(&mut self, attempt: AttemptId) {
        if let Some(Running { job, slot, since, .. }) = self.running.remove(&attempt) {
            Arc::into_inner(slot).into_iter().for_each(|slot| self.slots.give_back(slot));
            if let Some(prefetch) = &mut self.prefetch {
                prefetch.ended_after(job, since.elapsed());
            } else if since.elapsed() < AHEAD {
                self.short_units.push_back((Instant::now(), job));
            }
        }
        (self.dry, self.busy_at) = (false, Instant::now());
        self.forget_the_past();
    }

    fn forget_the_past(&mut self) {
        while self.short_units.pop_front_if(|(ended, _)| ended.elapsed() > AHEAD).is_some() {}
        while self.attempts.try_join_next().is_some() {}
    }

    fn obey(&mut self, Receipt { revoked, recalled, .. }: &Receipt) {
        let cancellation = |attempt| self.running.get(attempt).map(|running| &running.cancellation);
        revoked
            .iter()
            .filter_map(cancellation)
            .for_each(|cancellation| cancellation.revoked.cancel());
        recalled
            .iter()
            .filter_map(cancellation)
            .for_each(|cancellation| cancellation.recalled.cancel());
        self.give_back(|(queued, _)| revoked.contains(&queued.lease.attempt), &Ending::Revoked);
        self.give_back(|(queued, _)| recalled.contains(&queued.lease.attempt), &Ending::Returned);
    }

    fn give_back(&mut self, select: impl Fn(&(Assignment, Instant)) -> bool, ending: &Ending) {
        let outbox = &self.worker.outbox;
        self.queue.retain(|queued| {
            let selected = select(queued);
            if selected {
                outbox.post(Event::unstarted(queued.0.lease.attempt, ending.clone()), Vec::new());
            }
            !selected
        });
    }

    fn tidy(&mut self) {
        self.forget_the_past();
        let queue_time = self.prefetch.as_ref().map_or(QUEUE_TIME, |it| it.horizon() * 2);
        let idle_time =
            if self.prefetch.is_some() && !self.dry { SPOOL_IDLE_TIME } else { IDLE_TIME };
        self.give_back(|(_, since)| since.elapsed() > queue_time, &Ending::Returned);
        if !self.attempts.is_empty() {
            self.busy_at = Instant::now();
        } else if self.worker.settings.placeholder.is_some() && self.busy_at.elapsed() > idle_time {
            self.worker.shutdown.begin(Cause::NoWork);
        }
    }
}
