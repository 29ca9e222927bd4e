//! What the policy may do, and for how long.

use std::time::Duration;

use chrono::NaiveDateTime;
use gleaner_protocol::cluster::Restraint;
use gleaner_workunits::times::Times;
use serde::Deserialize;

use crate::MINUTE;
use crate::budget::Budget;

pub const DEFAULT_CAUTION: u8 = 5;
pub const MAX_CAUTION: u8 = 10;

#[derive(Debug, Clone)]
pub struct Settings {
    pub tag_prefix: String,
    /// Why the scavenger must hold no nodes, if so.
    pub off: Option<String>,
    /// The time between polls while it holds nodes.
    pub poll: Duration,
    pub placeholder_time: Duration,
    pub max_placeholder_time: Duration,
    /// How long a placeholder takes to get its first unit going.
    pub start_up: Duration,
    /// How long before its time limit a worker begins to leave.
    pub margin: Duration,
    /// Where a cancel gives no time to save: how long before it a placeholder is asked to leave.
    pub notice: Option<Duration>,
    pub patience: Duration,
    /// From 0, for the most harvest, to [`MAX_CAUTION`], for the least held time.
    pub caution: u8,
    pub max_nodes: Option<u32>,
    pub max_jobs: u32,
    pub keep_free: u32,
    pub windows: Vec<Window>,
    pub budget: Option<Budget>,
    pub boinc_weight: f64,
}

/// Times with a limit of their own.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub when: Times,
    pub max_nodes: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            tag_prefix: String::new(),
            off: None,
            poll: Duration::from_secs(5),
            placeholder_time: 30 * MINUTE,
            max_placeholder_time: 240 * MINUTE,
            start_up: Duration::from_secs(15),
            margin: Duration::from_secs(10),
            notice: None,
            patience: 2 * MINUTE,
            caution: DEFAULT_CAUTION,
            max_nodes: None,
            max_jobs: 200,
            keep_free: 0,
            windows: Vec::new(),
            budget: None,
            boinc_weight: 1.0,
        }
    }
}

impl Settings {
    /// The part of a placeholder's time in which no work is done.
    pub fn overhead(&self) -> Duration {
        self.start_up + self.margin
    }

    pub(crate) fn node_limit(&self, time: NaiveDateTime) -> usize {
        let windows = self.windows.iter().filter(|window| window.when.include(time));
        let limits = windows.map(|window| window.max_nodes).chain(self.max_nodes);
        limits.min().map_or(usize::MAX, |limit| limit as usize)
    }

    pub fn restrain(&mut self, Restraint { paused, max_nodes }: Restraint) {
        self.max_nodes = self.max_nodes.into_iter().chain(max_nodes).min();
        if paused {
            self.off.get_or_insert_with(|| "an operator has paused it on the server".into());
        }
    }
}
