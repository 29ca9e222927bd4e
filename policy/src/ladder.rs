//! What a waiting job is offered, for as long as it does not start.
//!
//! It gets the fewest nodes that it seems to need, then twice as many, and then all that it could
//! use. If the scheduler has had a full pass and it still waits, something else holds it, and it is
//! excused for a growing time. So a wrong forecast costs seconds and some harvest, and nothing else.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backoff::growing;
use crate::snapshot::Passes;

/// The time on each lower rung, for a job whose needs are not known exactly.
const STEP: Duration = Duration::from_secs(4);
/// Beyond a full pass, the most time on the lower rungs together. With rare polls it skips them.
const CLIMB: Duration = Duration::from_secs(15);
/// The longest excuse, once some job has ended and left room.
const SHAKEN_EXCUSE: Duration = Duration::from_secs(600);
/// The first and the longest excuse: for a job that should have started, and for one that should not.
const EXCUSES: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(3600)];
const UNLIKELY_EXCUSES: [Duration; 2] = [Duration::from_secs(600), Duration::from_secs(4 * 3600)];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rung {
    Fewest,
    Twice,
    All,
    Excused,
}

/// How likely a job is to start on placeholders' nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prospect {
    /// It is fully understood, and would delay a reserved job. More nodes could not change that.
    Unlikely,
    /// Nothing proves that it would not.
    Possible,
    /// The forecast starts it.
    Expected,
}

/// What a poll shows of a waiting job. An excuse holds until this gets better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Circumstances {
    pub prospect: Prospect,
    /// The scheduler plans to start it when a placeholder ends.
    pub is_planned: bool,
    /// The cores in its pools that no owner job has.
    pub room: u64,
    /// Where any change in the queue could let it start: a value that changes with the queue.
    pub queue: Option<u64>,
}

/// How long a job gets on each rung.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    pub passes: Passes,
    pub patience: Duration,
    pub is_exact: bool,
    pub is_backfill: bool,
    /// Otherwise it stays at the top for as long as it waits.
    pub is_excusable: bool,
}

/// The offer to all jobs of one kind.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// The first of them.
    pub job: String,
    pub rung: Rung,
    pub opened: Duration,
    /// When the rung began, and when it ends.
    since: Duration,
    pub until: Duration,
    /// Since when no placeholder has been on an offered node.
    free_since: Option<Duration>,
    /// The nodes of the first offer, and how many of the job's nodes placeholders may still hold.
    pub width: usize,
    pub may_hold: usize,
    /// Placeholders were in its way where the forecast did not say so.
    pub was_hindered: bool,
    /// How often it has been excused before.
    round: u32,
    /// The most room that it has had. More ends an excuse.
    most_room: u64,
    pub circumstances: Circumstances,
}

impl Offer {
    /// The offer that stands for a job now, given that of the last poll.
    pub fn renew(earlier: Option<Self>, job: &str, seen: Circumstances, now: Duration) -> Self {
        let Some(earlier) = earlier.filter(|earlier| earlier.job == job) else {
            return Self::open(job.to_owned(), seen, 0, now);
        };
        let (then, most_room) = (earlier.circumstances, earlier.most_room.max(seen.room));
        // A planned start ends only one excuse, unless there has been more room since.
        let is_planned = seen.is_planned || (then.is_planned && !earlier.gains_room(seen));
        let circumstances = Circumstances { is_planned, ..seen };
        if earlier.excuses(job, seen, now) {
            let until = earlier.excuse_ends(seen);
            let circumstances =
                Circumstances { prospect: then.prospect, queue: then.queue, ..circumstances };
            Self { until, circumstances, ..earlier }
        } else if earlier.rung == Rung::Excused {
            let round = earlier.round.saturating_add((now >= earlier.until).into());
            Self { most_room, ..Self::open(earlier.job, circumstances, round, now) }
        } else {
            Self { most_room, circumstances, ..earlier }
        }
    }

    fn open(job: String, circumstances: Circumstances, round: u32, now: Duration) -> Self {
        Self {
            job,
            rung: Rung::Fewest,
            opened: now,
            since: now,
            until: now,
            free_since: None,
            width: 0,
            may_hold: usize::MAX,
            was_hindered: false,
            round,
            most_room: circumstances.room,
            circumstances,
        }
    }

    pub fn excuses(&self, job: &str, seen: Circumstances, now: Duration) -> bool {
        let then = self.circumstances;
        let is_better = seen.prospect > then.prospect
            || (seen.is_planned && (!then.is_planned || self.gains_room(seen)))
            || (self.gains_room(seen) && (seen.room > self.most_room || seen.queue.is_some()))
            || (seen.queue.is_some() && seen.queue != then.queue);
        self.rung == Rung::Excused && self.job == job && now < self.excuse_ends(seen) && !is_better
    }

    fn excuse_ends(&self, seen: Circumstances) -> Duration {
        if self.gains_room(seen) { self.until.min(self.since + SHAKEN_EXCUSE) } else { self.until }
    }

    /// Since the last poll. That is no help to a job which only a reservation holds.
    fn gains_room(&self, seen: Circumstances) -> bool {
        seen.room > self.circumstances.room && self.circumstances.prospect != Prospect::Unlikely
    }

    /// It should have started on its first offer, and has not.
    pub fn has_stalled(&self) -> bool {
        self.circumstances.prospect == Prospect::Expected && self.rung > Rung::Fewest
    }

    /// Notes whether the offered nodes are free, and says whether the rung's time is up.
    pub fn is_spent(&mut self, is_free: bool, pace: Pace, now: Duration) -> bool {
        self.free_since = is_free.then(|| self.free_since.unwrap_or(now));
        let after_free = |wait| self.free_since.map_or(Duration::MAX, |since| since + wait);
        let latest = self.opened + pace.passes.full + CLIMB;
        let until = match self.rung {
            _ if self.is_at_the_top() => after_free(pace.passes.full),
            Rung::Fewest if !pace.is_exact => self.opened + STEP,
            _ if !pace.is_exact => self.opened + 2 * STEP,
            _ if pace.is_backfill => after_free(pace.passes.full).min(latest),
            _ => after_free(pace.passes.quick).min(latest),
        };
        self.until = match self.is_at_the_top() && !pace.is_excusable {
            true => Duration::MAX,
            false => until.min(self.since.saturating_add(pace.patience)),
        };
        now >= self.until
    }

    /// `held`: how many of the nodes that the job could use placeholders hold.
    pub fn climb(&mut self, held: usize, now: Duration) {
        (self.rung, self.may_hold) = match self.rung {
            _ if self.is_at_the_top() => (Rung::Excused, usize::MAX),
            Rung::Fewest => (Rung::Twice, held.saturating_sub(self.width.max(1))),
            _ => (Rung::All, 0),
        };
        let is_unlikely = self.circumstances.prospect == Prospect::Unlikely;
        let [first, longest] = if is_unlikely { UNLIKELY_EXCUSES } else { EXCUSES };
        (self.since, self.until) = (now, now + growing(first, self.round, longest));
    }

    /// The scheduler has had its chance to start the job on free nodes.
    pub fn was_declined(&self, passes: Passes, now: Duration) -> bool {
        self.free_since.is_some_and(|since| now >= since + passes.quick)
    }

    fn is_at_the_top(&self) -> bool {
        self.rung == Rung::All || self.circumstances.prospect == Prospect::Unlikely
    }
}
