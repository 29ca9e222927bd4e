//! Waits that grow after each failure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backoff {
    #[serde(rename = "strikes")]
    pub failures: u32,
    pub since: Duration,
    pub until: Duration,
    /// A placeholder failed there, and did not merely wait in vain.
    pub is_fault: bool,
}

impl Backoff {
    pub fn grow(&mut self, first: Duration, now: Duration) {
        let until = now + growing(first, self.failures, LONGEST_BACKOFF);
        *self = Self { failures: self.failures.saturating_add(1), since: now, until, ..*self };
    }
}

/// Waits that double from `first`, up to `longest`.
pub fn growing(first: Duration, times: u32, longest: Duration) -> Duration {
    first.saturating_mul(1 << times.min(20)).min(longest)
}
