//! Notices a scheduler that starts jobs which the forecast passes over.
//!
//! One that keeps no reservation, or ranks jobs in another order than it lists them, does. For a
//! while after that, no excuse outlives a change in the queue, and the guard allows for any order.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::forecast::{Forecast, NEVER};
use crate::snapshot::digest;

const MEMORY: Duration = Duration::from_secs(3 * 24 * 3600);
/// Jobs overrun their limits a little, so a reservation that slips by less means nothing.
const SLIP: Duration = Duration::from_secs(120);
const WATCHED: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Distrust {
    pub until: Duration,
    /// From the last poll: some of the jobs passed over, and each reserved job with its time.
    watched: Vec<String>,
    reserved: Vec<(String, Duration)>,
}

impl Distrust {
    /// While it lasts, gives a value that changes with the queue.
    pub fn observe(&mut self, forecast: &Forecast, now: Duration) -> Option<u64> {
        let reserved = forecast.reservations.iter().filter(|due| due.after != NEVER);
        let reserved: Vec<_> = reserved.map(|due| (due.job.id.clone(), now + due.after)).collect();
        if self.was_wrong(forecast, &reserved) {
            self.until = now + MEMORY;
        }
        let passed_over = forecast.passed_over.iter().take(WATCHED);
        (self.watched, self.reserved) = (passed_over.map(|job| job.id.clone()).collect(), reserved);
        let first = self.reserved.first().map(|(job, _)| job);
        (now < self.until).then(|| digest((forecast.running_jobs, first)))
    }

    /// A job that was passed over has left the queue, and a reserved one is now due later.
    fn was_wrong(&self, forecast: &Forecast, reserved: &[(String, Duration)]) -> bool {
        let has_slipped = |(job, due): &(String, Duration)| {
            self.reserved.iter().any(|(earlier, was_due)| earlier == job && *due > *was_due + SLIP)
        };
        let has_left = |id: &String| {
            let mut waiting = forecast.starts.iter().map(|it| it.job).chain(forecast.unstarted());
            waiting.all(|job| job.id != *id)
        };
        reserved.iter().any(has_slipped) && self.watched.iter().any(has_left)
    }
}
