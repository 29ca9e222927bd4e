//! A project's share of the grid. The one that has had least for its weight goes first.

use gleaner_workunits::Span;
use serde::{Deserialize, Serialize};

use crate::model::{Job, millis};

const HALF_LIFE: Span = Span::from_secs(12 * 3600);
const FIRST_DEPOSIT: Span = Span::from_secs(60);
const LARGEST_DEPOSIT: Span = Span::from_secs(1800);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub weight: f64,
    /// The core-seconds of attempts that have ended, decayed up to the Unix time `at`.
    used: f64,
    at: i64,
    /// Sums over the attempts that are open: of their cores, and of that times `charged_from`.
    cores: i128,
    core_ticks: i128,
}

/// The time that a lease is charged in advance, until the attempt's true time is known. Without it,
/// one project would get every core of a large worker.
pub fn deposit(job: &Job) -> Span {
    let usual = job.progress.time_within(0.5).or(job.spec.needs.expected_time);
    usual.unwrap_or(FIRST_DEPOSIT).clamp(Span::from_millis(1), LARGEST_DEPOSIT)
}

impl Share {
    pub fn new(weight: f64) -> Self {
        Self { weight, used: 0.0, at: 0, cores: 0, core_ticks: 0 }
    }

    fn decayed(&self, now: i64) -> f64 {
        self.used * 0.5f64.powf((now - self.at).max(0) as f64 / millis(HALF_LIFE) as f64)
    }

    /// `tick` is on the lease clock.
    pub fn core_seconds(&self, now: i64, tick: i64) -> f64 {
        self.decayed(now) + (self.cores * i128::from(tick) - self.core_ticks) as f64 / 1000.0
    }

    /// Counts an open attempt from the tick `charged_from` on; with negative `cores`, no longer.
    pub fn hold(&mut self, cores: i64, charged_from: i64) {
        self.cores += i128::from(cores);
        self.core_ticks += i128::from(cores) * i128::from(charged_from);
    }

    pub fn charge(&mut self, core_seconds: f64, now: i64) {
        (self.used, self.at) = ((self.decayed(now) + core_seconds).max(0.0), now.max(self.at));
    }
}
