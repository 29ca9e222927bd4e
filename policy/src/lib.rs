//! The policy: a pure function from what a poll shows to what to do about it.
//!
//! [`decide`] brings its memory up to date, forecasts the schedule that the cluster would follow
//! with no placeholders, gives back what is in the way of it, and takes what it leaves idle.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

mod boinc;
mod budget;
mod claims;
mod cluster;
mod doubt;
mod forecast;
mod give_back;
mod guard;
mod memory;
pub mod meter;
pub mod outlook;
mod profile;
#[cfg(test)]
mod scene;
pub mod snapshot;
mod take;
mod widths;

use std::time::Duration;

use chrono::NaiveDateTime;
use gleaner_protocol::cluster::{Demand, Payload, Restraint};
use gleaner_workunits::quantity::Span;
use gleaner_workunits::times::Times;
use serde::{Deserialize, Serialize};

pub use self::budget::{Budget, Period};
use self::claims::{Claims, Listed};
use self::cluster::Cluster;
pub use self::memory::{Memory, Trouble};
pub use self::profile::{node_states, profile, resources};
use crate::snapshot::{Queue, Snapshot};

pub const DEFAULT_CAUTION: u8 = 5;
pub const MAX_CAUTION: u8 = 10;
/// The hindrance of a scavenger that has all there is.
pub const NO_IDLE_NODE: &str = "no node is idle";
pub const NO_ANSWER: &str = "the server has not answered";
const IDLE_SLOWDOWN: u32 = 4;
const MINUTE: Duration = Duration::from_secs(60);
const BLIND_POLLS: u32 = 3;

#[derive(Debug, Clone)]
pub struct Settings {
    pub tag_prefix: String,
    /// Why the scavenger must hold no nodes, if so.
    pub off: Option<String>,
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

    pub fn restrain(&mut self, Restraint { paused, max_nodes }: Restraint) {
        self.max_nodes = self.max_nodes.into_iter().chain(max_nodes).min();
        if paused {
            self.off.get_or_insert_with(|| "an operator has paused it on the server".into());
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// The scavenger's own clock, which never goes back.
    pub clock: Duration,
    /// Only for windows and budget periods.
    pub local: NaiveDateTime,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Action {
    #[serde(flatten)]
    pub deed: Deed,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Deed {
    /// Cancels a placeholder that has not started.
    Withdraw { job: String, nodes: Vec<String> },
    /// Ends a running placeholder.
    Yield {
        job: String,
        /// The tag of a placeholder that is only asked to leave, and not yet cancelled.
        #[serde(skip)]
        asked: Option<String>,
        nodes: Vec<String>,
    },
    Submit {
        tag: String,
        nodes: Vec<String>,
        partition: String,
        time: Span,
        #[serde(default)]
        payload: Payload,
    },
}

impl std::fmt::Display for Deed {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Withdraw { job, nodes } => {
                write!(f, "withdraw from {} (job {job})", nodes.join(","))
            }
            Self::Yield { job, nodes, .. } => write!(f, "yield {} (job {job})", nodes.join(",")),
            Self::Submit { nodes, time, payload, .. } => {
                let purpose = if *payload == Payload::Boinc { " of BOINC" } else { "" };
                write!(f, "take {} for {time}{purpose}", nodes.join(","))
            }
        }
    }
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}: {}", self.deed, self.reason)
    }
}

#[derive(Debug, Clone)]
pub struct Decision {
    /// In the order in which to carry them out: withdrawals, yields, submissions.
    pub actions: Vec<Action>,
    /// Why no more nodes are taken.
    pub hindrance: Option<String>,
    /// The owner jobs that would start now but for placeholders.
    pub held_jobs: Vec<String>,
    /// The owner jobs that do not start although their nodes are free.
    pub stuck_jobs: Vec<String>,
    pub memory: Memory,
    /// The next reading of the clock at which the same input could give another answer.
    pub next: Option<Duration>,
}

impl Decision {
    /// The time between polls. They are rarer while no owner can be waiting for placeholders.
    pub fn pace(&self, poll: Duration) -> Duration {
        if self.memory.holds_nodes() || self.memory.has_suspects() {
            poll
        } else {
            poll * IDLE_SLOWDOWN
        }
    }
}

/// `demand` is absent while the server cannot be reached.
pub fn decide(
    snapshot: &Snapshot,
    demand: Option<&Demand>,
    settings: &Settings,
    mut memory: Memory,
    now: Now,
) -> Decision {
    memory.pass_time(settings, now);
    if let Queue::Unknown(cause) = &snapshot.queue {
        return blind(cause, settings, memory, now);
    }
    memory.observe(snapshot, demand, settings, now.clock);

    let cluster = Cluster::new(snapshot, &memory);
    let claims = match &snapshot.queue {
        Queue::Listed { running, waiting } => {
            let length = usual_length(&cluster, demand, settings);
            let listed = Listed { jobs: (running, waiting), settings, length, now: now.clock };
            Claims::listed(&cluster, listed, &mut memory.expectations)
        }
        queue => Claims::counted(&cluster, queue.has_waiting(), &mut memory.expectations),
    };
    let owned = |jobs: &[&str]| jobs.iter().map(|&job| job.to_owned()).collect();
    let (held_jobs, stuck_jobs) = (owned(&claims.held_jobs), owned(&claims.stuck_jobs));
    let limit = node_limit(settings, now.local);
    let mut actions = give_back::actions((&cluster, &claims), limit, demand, settings, &mut memory);
    let mut hindrance = settings.off.clone();
    // A waiting placeholder could be started on the very node that is being given back.
    if !claims.awaits_our_nodes {
        let taken = take::actions((&cluster, claims), limit, demand, settings, &mut memory);
        actions.extend(taken.actions);
        hindrance = taken.hindrance;
    } else if let Queue::Counted { .. } = snapshot.queue {
        hindrance.get_or_insert_with(|| claims::Claim::Hidden.to_string());
    }

    let by_the_calendar = !settings.windows.is_empty() || settings.budget.is_some();
    let next_minute = by_the_calendar.then(|| {
        now.clock + MINUTE - Duration::from_secs(chrono::Timelike::second(&now.local).into())
    });
    let next = memory.alarms().chain(next_minute).filter(|&alarm| alarm > now.clock).min();
    Decision { actions, hindrance, held_jobs, stuck_jobs, memory, next }
}

/// When it cannot see, it takes nothing, and soon gives back what it holds.
fn blind(cause: &str, settings: &Settings, mut memory: Memory, now: Now) -> Decision {
    memory.failed_polls = memory.failed_polls.saturating_add(1);
    let reason = format!("the queue cannot be seen: {cause}");
    let actions = match memory.failed_polls >= BLIND_POLLS {
        true => give_back::everything(&mut memory, &reason, settings),
        false => Vec::new(),
    };
    Decision {
        actions,
        hindrance: Some(reason),
        held_jobs: Vec::new(),
        stuck_jobs: Vec::new(),
        memory,
        next: Some(now.clock),
    }
}

/// The longest placeholder that is running or wanted.
fn usual_length(cluster: &Cluster, demand: Option<&Demand>, settings: &Settings) -> Duration {
    let units = demand.into_iter().flat_map(|demand| &demand.waiting);
    let longest = whole_minutes(settings.max_placeholder_time);
    let wanted = units.map(|units| take::time_for(units, longest, settings));
    let running = cluster.held.iter().map(|held| whole_minutes(held.time_left + MINUTE / 2));
    let lengths = wanted.filter(|&time| time <= longest).chain(running);
    lengths.fold(whole_minutes(settings.placeholder_time), Duration::max)
}

fn node_limit(settings: &Settings, time: NaiveDateTime) -> usize {
    let windows = settings.windows.iter().filter(|window| window.when.include(time));
    let limits = windows.map(|window| window.max_nodes).chain(settings.max_nodes);
    limits.min().map_or(usize::MAX, |limit| limit as usize)
}

/// Batch systems round a time limit up to minutes, which could overrun a hole.
pub fn whole_minutes(time: Duration) -> Duration {
    Duration::from_secs(time.as_secs() / 60 * 60)
}

/// Pauses that double from `first`, up to `longest`.
fn growing(first: Duration, times: u32, longest: Duration) -> Duration {
    first.saturating_mul(1 << times.min(20)).min(longest)
}

#[cfg(test)]
mod tests;
