//! Finds out whether the scheduler would start jobs that the forecast passes over.
//!
//! A scheduler that keeps no reservation, or ranks jobs in another order than it lists them, does.
//! No poll shows that while placeholders hold the nodes, so now and then they make way for a trial.
//! Trials grow rare while nothing starts in them, and follow each change in the queue once
//! something has.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backoff::growing;
use crate::forecast::{Forecast, NEVER};

/// Covers a scheduler that acts every 30 s, as Slurm's backfill does.
pub const TRIAL_TIME: Duration = Duration::from_secs(40);
const FIRST_INTERVAL: Duration = Duration::from_secs(600);
pub const LONGEST_INTERVAL: Duration = Duration::from_secs(4 * 3600);
/// How many trials must come to nothing before the forecast is trusted again.
const CREDIT: u32 = 200;
/// Jobs overrun their limits a little, so a reservation that slips by less means nothing.
const SLIP: Duration = Duration::from_secs(120);
const WATCHED: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Doubt {
    credit: u32,
    /// Trials since one last proved the forecast wrong.
    fruitless: u32,
    /// Absent while no job is passed over.
    next_trial: Option<Duration>,
    trial_ends: Duration,
    /// The state of the queue that the latest trial tested.
    tested: u64,
    /// From the last poll: some of the jobs passed over, and each reserved job with its time.
    watched: Vec<String>,
    reserved: Vec<(String, Duration)>,
}

impl Doubt {
    pub fn distrusts(&self) -> bool {
        self.credit > 0
    }

    pub fn is_on_trial(&self, now: Duration) -> bool {
        self.next_trial.is_some() && now < self.trial_ends
    }

    pub fn alarms(&self) -> impl Iterator<Item = Duration> {
        self.next_trial.into_iter().flat_map(|next| [next, self.trial_ends])
    }

    /// `leaving`: how long placeholders take to make way.
    pub fn observe(&mut self, forecast: &Forecast, leaving: Duration, now: Duration) {
        let reserved = forecast.reservations.iter().filter(|due| due.after != NEVER);
        let reserved: Vec<_> = reserved.map(|due| (due.job.id.clone(), now + due.after)).collect();
        if self.was_wrong(forecast, &reserved) {
            (self.credit, self.fruitless) = (CREDIT, 0);
        }
        let passed_over = forecast.passed_over.iter().take(WATCHED);
        (self.watched, self.reserved) = (passed_over.map(|job| job.id.clone()).collect(), reserved);
        if self.watched.is_empty() {
            self.next_trial = None;
            return;
        }

        let mut queue = DefaultHasher::new();
        let first = self.reserved.first().map(|(job, _)| job);
        (&self.watched, forecast.passed_over.len(), forecast.timeline.len(), first)
            .hash(&mut queue);
        let interval = |fruitless| growing(FIRST_INTERVAL, fruitless, LONGEST_INTERVAL);
        let is_due = now >= *self.next_trial.get_or_insert(now + interval(self.fruitless));
        if is_due || (self.distrusts() && queue.finish() != self.tested) {
            self.fruitless = self.fruitless.saturating_add(u32::from(is_due));
            self.credit = self.credit.saturating_sub(1);
            (self.tested, self.trial_ends) = (queue.finish(), now + leaving + TRIAL_TIME);
            self.next_trial = Some(self.trial_ends + interval(self.fruitless));
        }
    }

    /// A job that was passed over has left the queue, and a reserved one is now due later.
    fn was_wrong(&self, forecast: &Forecast, reserved: &[(String, Duration)]) -> bool {
        let has_slipped = |(job, due): &(String, Duration)| {
            self.reserved.iter().any(|(earlier, was_due)| earlier == job && *due > *was_due + SLIP)
        };
        let has_left = |id: &String| {
            !forecast.promises.contains_key(id)
                && forecast.left.iter().all(|(job, _)| job.id != *id)
        };
        reserved.iter().any(has_slipped) && self.watched.iter().any(has_left)
    }
}
