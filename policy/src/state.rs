//! What the policy remembers between polls. Losing it is safe: placeholders are found again by
//! their tags. All times are readings of the scavenger's own clock.

use std::collections::BTreeMap;
use std::time::Duration;

use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase};
use gleaner_workunits::Resources;
use itertools::{EitherOrBoth, Itertools};
use serde::{Deserialize, Serialize};

use crate::backoff::{Backoff, LONGEST_BACKOFF};
use crate::budget::Spending;
use crate::claims::ForecastState;
use crate::placeholder::{Known, Phase, TrackedPlaceholder, WAITING_TIME};
use crate::shares::Shares;
use crate::snapshot::{Placeholder, PlaceholderState, Snapshot};
use crate::{Now, Settings};

/// How long a placeholder may run before its worker reaches the server.
pub const ARRIVAL_TIME: Duration = Duration::from_secs(300);
/// How long an ended placeholder is kept for a server that does not answer.
const SETTLING_TIME: Duration = Duration::from_secs(3600);
const FIRST_NODE_BACKOFF: Duration = Duration::from_secs(15);
pub const FIRST_BOINC_BACKOFF: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyState {
    serial: u32,
    pub(crate) failed_polls: u32,
    clock: Duration,
    /// By tag.
    pub(crate) placeholders: BTreeMap<String, TrackedPlaceholder>,
    #[serde(rename = "expectations")]
    pub(crate) forecast: ForecastState,
    /// How long a placeholder may wait. While an owner job waits, only backfill lets it in.
    #[serde(skip)]
    pub(crate) waiting_time: Duration,
    /// At the last poll.
    owners_waited: bool,
    /// Nodes on which placeholders came to nothing.
    #[serde(rename = "node_pauses")]
    pub(crate) node_backoffs: BTreeMap<String, Backoff>,
    #[serde(rename = "pause")]
    pub(crate) backoff: Backoff,
    /// BOINC projects often have no tasks, which must not hold up units.
    #[serde(rename = "boinc_pause")]
    pub(crate) boinc_backoff: Backoff,
    /// When a client last got no task on each node.
    pub(crate) boinc_misses: BTreeMap<String, Duration>,
    /// Paces the ending of BOINC placeholders, until units get to work in their place.
    #[serde(rename = "room_pause")]
    pub(crate) room_backoff: Backoff,
    pub(crate) shares: Shares,
    #[serde(rename = "trouble")]
    pub last_failure: Option<LastFailure>,
    pub spending: Spending,
}

/// Why the scavenger backs off.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastFailure {
    /// The placeholder whose log may tell more.
    pub tag: String,
    pub cause: String,
}

impl PolicyState {
    /// `serial` starts the placeholders' numbers. A random one keeps tags unique if the state is lost.
    pub fn new(serial: u32) -> Self {
        Self { serial, ..Self::default() }
    }

    pub fn clock(&self) -> Duration {
        self.clock
    }

    pub fn holds_nodes(&self) -> bool {
        self.placeholders.values().any(|own| own.phase != Phase::Gone)
    }

    /// Some placeholders have ended, and the server is yet to say whether they did any work.
    pub(crate) fn has_suspects(&self) -> bool {
        self.placeholders.values().any(|own| own.phase == Phase::Gone && own.is_unproven())
    }

    /// A placeholder that was preempted before it got any work says nothing of its nodes.
    pub fn excuse_preempted(&mut self, was_preempted: impl Fn(&str) -> bool) {
        for (tag, own) in &mut self.placeholders {
            own.given_back |= own.phase == Phase::Gone && own.is_unproven() && was_preempted(tag);
        }
    }

    /// When the next placeholder that was asked to leave is cancelled. That waits for no poll.
    pub fn next_cancel(&self) -> Option<Duration> {
        let running = self.placeholders.values().filter(|own| own.phase == Phase::Running);
        running.filter_map(|own| own.cancel_at).filter(|&deadline| deadline > self.clock).min()
    }

    /// What to tell the server about each placeholder.
    pub fn phases(&self) -> impl Iterator<Item = (&str, PlaceholderPhase)> {
        self.placeholders.iter().map(|(tag, own)| {
            let phase = match own.phase {
                Phase::Gone if own.given_back => PlaceholderPhase::Yielded,
                Phase::Gone => PlaceholderPhase::Ended,
                _ => PlaceholderPhase::Live,
            };
            (tag.as_str(), phase)
        })
    }

    pub fn phases_of(&self, payload: Payload) -> impl Iterator<Item = (&str, PlaceholderPhase)> {
        let phases = self.phases().zip(self.placeholders.values());
        phases.filter(move |(_, own)| own.payload == payload).map(|(phase, _)| phase)
    }

    /// The placeholders that should still be in the queue, for when it cannot be seen.
    pub fn remembered(mut self, settings: &Settings, now: Now) -> Vec<Placeholder> {
        self.pass_time(settings, now);
        let held = self.placeholders.into_iter().filter(|(_, own)| own.should_be_there());
        let held = held.filter_map(|(tag, own)| {
            let has_started = own.phase == Phase::Running;
            let state =
                if has_started { PlaceholderState::Running } else { PlaceholderState::Waiting };
            let (nodes, time_left) = (Vec::new(), own.time_left);
            Some(Placeholder {
                id: own.job?,
                tag,
                state,
                nodes,
                part: None,
                time_left,
                remark: None,
            })
        });
        held.collect()
    }

    /// Gives the new placeholder's tag.
    pub(crate) fn add(&mut self, own: TrackedPlaceholder, prefix: &str) -> String {
        self.serial = self.serial.wrapping_add(1);
        let tag = format!("{prefix}{:x}", self.serial);
        self.placeholders.insert(tag.clone(), own);
        tag
    }

    /// The batch system has taken a submission, so the next poll must show it.
    pub fn submitted(&mut self, tag: &str) {
        if let Some(own) = self.placeholders.get_mut(tag) {
            own.in_doubt = false;
        }
    }

    /// A submission was never made.
    pub fn not_submitted(&mut self, tag: &str) {
        self.placeholders.remove(tag);
    }

    /// A submission failed. It may have worked all the same, so its tag is still looked for.
    pub fn submit_failed(&mut self, tag: &str, cause: String) {
        let nodes = self.placeholders.get(tag).map(|own| own.nodes.clone()).unwrap_or_default();
        // A node that has been refused before says nothing of the others.
        let is_known = |node| self.node_backoffs.get(node).is_some_and(|backoff| backoff.is_fault);
        if !nodes.iter().any(is_known) || self.backoff.failures > 0 {
            self.backoff.grow(FIRST_BACKOFF, self.clock);
            self.last_failure = Some(LastFailure { tag: tag.to_owned(), cause });
        }
        self.back_off_from(&nodes, true, self.clock);
    }

    /// Charges the time since the last poll to the budget.
    pub(crate) fn pass_time(&mut self, settings: &Settings, now: Now) {
        let passed = now.clock.saturating_sub(std::mem::replace(&mut self.clock, now.clock));
        let mut core_seconds = 0.0;
        self.shares.decay(passed);
        for own in self.placeholders.values_mut() {
            if matches!(own.phase, Phase::Running | Phase::Leaving) {
                let used = passed.min(own.time_left).as_secs_f64() * own.cores();
                core_seconds += used;
                self.shares.charge(own.payload, used);
                own.time_left = own.time_left.saturating_sub(passed);
            }
        }
        self.spending.turn_to(now.local.date(), settings.budget);
        self.spending.charge(core_seconds);
    }

    /// Gives what is known of each of the snapshot's placeholders.
    pub(crate) fn observe(
        &mut self,
        snapshot: &Snapshot,
        demand: Option<&Demand>,
        settings: &Settings,
        now: Duration,
    ) -> Vec<Known> {
        self.failed_polls = 0;
        self.waiting_time = WAITING_TIME.max(snapshot.passes.full * 3 / 2);
        self.hear_of_work(demand);
        let known = self.follow(snapshot, settings.off.is_some(), now);
        self.settle(demand, now);

        // Placeholders that waited in vain may only have waited behind owner jobs.
        let owners_wait = snapshot.queue.has_waiting();
        let queue_emptied = std::mem::replace(&mut self.owners_waited, owners_wait) && !owners_wait;
        self.node_backoffs.retain(|_, backoff| {
            now < backoff.until + 2 * LONGEST_BACKOFF && (backoff.is_fault || !queue_emptied)
        });
        known
    }

    /// Both lists are gone through once, in the order of their tags.
    fn follow(&mut self, snapshot: &Snapshot, is_off: bool, now: Duration) -> Vec<Known> {
        let (mut known, mut unseen_use) =
            (vec![Known::default(); snapshot.placeholders.len()], 0.0);
        let shown = snapshot.placeholders.iter().zip(&mut known).sorted_by_key(|(it, _)| &it.tag);
        let mut strays = Vec::new();
        let mut see = |own: &mut TrackedPlaceholder, shown: Option<(&Placeholder, &mut Known)>| {
            let Some((placeholder, known)) = shown else {
                return unseen_use += own.miss(is_off, now);
            };
            unseen_use += own.see(placeholder, snapshot, now);
            *known = own.known();
        };
        for pair in self.placeholders.iter_mut().merge_join_by(shown, |a, b| a.0.cmp(&b.0.tag)) {
            match pair.left_and_right() {
                (Some((_, own)), shown) => see(own, shown),
                (None, stray) => strays.extend(stray),
            }
        }
        for (stray, known) in strays {
            let found =
                TrackedPlaceholder::new(Vec::new(), Resources::default(), stray.time_left, now);
            see(self.placeholders.entry(stray.tag.clone()).or_insert(found), Some((stray, known)));
        }
        self.spending.charge(unseen_use);
        known
    }

    /// A placeholder that gets work ends every doubt about its nodes and about the cluster.
    fn hear_of_work(&mut self, demand: Option<&Demand>) {
        let works = demand.into_iter().flat_map(|demand| &demand.placeholders);
        let by_tag = self
            .placeholders
            .iter_mut()
            .merge_join_by(works, |a, b| a.0.as_str().cmp(b.0.as_str()));
        for (own, work) in by_tag.map(EitherOrBoth::left_and_right) {
            let Some((_, own)) = own else { continue };
            own.work = work.map(|(_, work)| *work);
            if !own.worked && own.work.is_some_and(|work| work.worked) {
                own.worked = true;
                for node in &own.nodes {
                    self.node_backoffs.remove(node);
                }
                match own.payload {
                    Payload::Units => (self.backoff, self.room_backoff) = Default::default(),
                    Payload::Boinc => {
                        (self.boinc_backoff, self.boinc_misses) = Default::default();
                        // Its work shows that submissions succeed, but not that workers do.
                        let units_wait = demand.is_none_or(|it| it.has_work(Payload::Units));
                        if !(self.backoff.is_fault && units_wait) {
                            self.backoff = Backoff::default();
                        }
                    }
                }
                self.last_failure.take_if(|_| self.backoff.failures == 0);
            }
        }
    }

    /// Forgets ended placeholders once the server knows of their end, and counts those that were no use.
    fn settle(&mut self, demand: Option<&Demand>, now: Duration) {
        let settled = |_: &String, own: &mut TrackedPlaceholder| {
            let heard = own.work.is_some_and(|work| work.settled);
            own.phase == Phase::Gone && (heard || now >= own.since + SETTLING_TIME)
        };
        let ended: Vec<_> = self.placeholders.extract_if(.., settled).collect();
        for (tag, own) in ended {
            let work_waits = demand.is_some_and(|demand| demand.has_work(own.payload));
            let was_needed = !own.work.is_some_and(|work| work.was_not_needed);
            if work_waits && was_needed && !own.worked && !own.given_back && !own.in_doubt {
                self.came_to_nothing(&tag, &own, "ended before it got any work", now);
            }
        }
    }

    pub(crate) fn back_off_from(&mut self, nodes: &[String], is_fault: bool, now: Duration) {
        for node in nodes {
            let backoff = self.node_backoffs.entry(node.clone()).or_default();
            backoff.grow(FIRST_NODE_BACKOFF, now);
            backoff.is_fault |= is_fault;
        }
    }

    pub(crate) fn came_to_nothing(
        &mut self,
        tag: &str,
        own: &TrackedPlaceholder,
        how: &str,
        now: Duration,
    ) {
        let works =
            |it: &TrackedPlaceholder| it.payload == Payload::Units && it.is_live() && it.worked;
        let (backoff, first, kind) = match own.payload {
            Payload::Units => {
                self.back_off_from(&own.nodes, true, now);
                // One bad node does not stop the others.
                if self.placeholders.values().any(works) {
                    return;
                }
                (&mut self.backoff, FIRST_BACKOFF, "placeholder")
            }
            Payload::Boinc => {
                self.boinc_misses.extend(own.nodes.iter().map(|node| (node.clone(), now)));
                (&mut self.boinc_backoff, FIRST_BOINC_BACKOFF, "BOINC client")
            }
        };
        // Those that fail together count once.
        if backoff.failures == 0 || own.submitted > backoff.since {
            backoff.grow(first, now);
            backoff.is_fault = true;
            let cause = format!("a {kind} on {} {how}", own.nodes.join(","));
            self.last_failure = Some(LastFailure { tag: tag.to_owned(), cause });
        }
    }

    /// Every instant at which something remembered runs out.
    pub(crate) fn alarms(&self) -> impl Iterator<Item = Duration> {
        let placeholders = self.placeholders.values().filter_map(|own| match own.phase {
            Phase::Submitted => Some(own.since + WAITING_TIME),
            Phase::Waiting => Some(own.since + self.waiting_time),
            Phase::Running if !own.worked => Some(own.since + ARRIVAL_TIME),
            Phase::Gone => Some(own.since + SETTLING_TIME),
            Phase::Running | Phase::Leaving => None,
        });
        let backoffs = self
            .node_backoffs
            .values()
            .chain([&self.backoff, &self.boinc_backoff, &self.room_backoff])
            .map(|backoff| backoff.until);
        placeholders.chain(self.forecast.alarms()).chain(backoffs).chain(self.next_cancel())
    }
}
