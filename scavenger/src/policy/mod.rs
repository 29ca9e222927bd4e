//! The policy: a pure function from what a poll shows to what to do about it.
//!
//! [`decide`] brings its memory up to date, forecasts the schedule that the cluster would follow
//! with no placeholders, gives back what is in the way of it, and takes what it leaves idle.

mod budget;
mod cluster;
mod forecast;
mod give_back;
mod memory;
mod placement;
mod take;
#[cfg(test)]
mod tests;

use std::time::Duration;

use chrono::NaiveDateTime;
use gleaner_adapters::{Queue, Snapshot};
use gleaner_link::cluster::Demand;
use gleaner_workunits::quantity::Span;
use serde::{Deserialize, Serialize};

pub use self::budget::{Budget, Period};
use self::cluster::Cluster;
pub use self::cluster::{NodeState, node_states, profile};
use self::forecast::Forecast;
pub use self::memory::{Memory, Trouble};
use crate::window::Window;

/// Allowed for a placeholder to get its first unit going.
pub const START_UP: Duration = Duration::from_secs(15);
const MINUTE: Duration = Duration::from_secs(60);
const BLIND_POLLS: u32 = 3;

#[derive(Debug, Clone)]
pub struct Settings {
    pub tag_prefix: String,
    /// Why the scavenger must hold no nodes, if so.
    pub off: Option<String>,
    pub placeholder_time: Duration,
    pub max_placeholder_time: Duration,
    /// How long before its time limit a worker begins to leave.
    pub margin: Duration,
    pub patience: Duration,
    pub max_nodes: Option<u32>,
    pub max_jobs: u32,
    pub keep_free: u32,
    pub windows: Vec<Window>,
    pub budget: Option<Budget>,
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
    Withdraw {
        job: String,
        nodes: Vec<String>,
    },
    /// Ends a running placeholder.
    Yield {
        job: String,
        nodes: Vec<String>,
    },
    Submit {
        tag: String,
        nodes: Vec<String>,
        partition: String,
        time: Span,
    },
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.deed {
            Deed::Withdraw { job, nodes } => {
                write!(f, "withdraw from {} (job {job})", nodes.join(","))?
            }
            Deed::Yield { job, nodes } => write!(f, "yield {} (job {job})", nodes.join(","))?,
            Deed::Submit { nodes, time, .. } => write!(f, "take {} for {time}", nodes.join(","))?,
        }
        write!(f, ": {}", self.reason)
    }
}

#[derive(Debug, Clone)]
pub struct Decision {
    /// In the order in which to carry them out: withdrawals, yields, submissions.
    pub actions: Vec<Action>,
    /// Why no more nodes are taken.
    pub hindrance: Option<String>,
    pub memory: Memory,
    /// The next reading of the clock at which the same input could give another answer.
    pub next: Option<Duration>,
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
    let (running, waiting) = match &snapshot.queue {
        Queue::Listed { running, waiting } => (running, waiting),
        Queue::Unknown(cause) => return blind(cause, memory, now),
    };
    memory.observe(snapshot, demand, settings, now.clock);

    let cluster = Cluster::new(snapshot, running, &memory, demand);
    let forecast =
        Forecast::new(&cluster, waiting, &mut memory.promises, settings.patience, now.clock);
    let limit = node_limit(settings, now.local);
    let mut actions =
        give_back::actions(&cluster, &forecast, limit, demand, settings, &mut memory, now);
    // A waiting placeholder could be started on the very node that is being given back.
    let hindrance = if actions.is_empty() && !forecast.awaits_our_nodes {
        let taken = take::actions(&cluster, &forecast, limit, demand, settings, &mut memory, now);
        actions = taken.actions;
        taken.hindrance
    } else {
        settings.off.clone()
    };

    let by_the_calendar = !settings.windows.is_empty() || settings.budget.is_some();
    let next_minute = by_the_calendar.then(|| {
        now.clock + MINUTE - Duration::from_secs(chrono::Timelike::second(&now.local).into())
    });
    let next = memory.alarms(settings).chain(next_minute).filter(|&alarm| alarm > now.clock).min();
    Decision { actions, hindrance, memory, next }
}

/// When it cannot see, it takes nothing, and soon gives back what it holds.
fn blind(cause: &str, mut memory: Memory, now: Now) -> Decision {
    memory.failed_polls = memory.failed_polls.saturating_add(1);
    let reason = format!("the queue cannot be seen: {cause}");
    let actions = match memory.failed_polls >= BLIND_POLLS {
        true => give_back::everything(&mut memory, &reason),
        false => Vec::new(),
    };
    Decision { actions, hindrance: Some(reason), memory, next: Some(now.clock) }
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
