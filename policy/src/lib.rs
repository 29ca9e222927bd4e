//! The policy: a pure function from what a poll shows to what to do about it.
//!
//! [`decide`] brings its state up to date, forecasts the schedule that the cluster would follow
//! with no placeholders, gives back what is in the way of it, and takes what it leaves idle.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

mod action;
mod backoff;
mod boinc;
mod budget;
mod claims;
mod cluster;
mod doubt;
mod forecast;
mod give_back;
mod guard;
pub mod meter;
pub mod outlook;
mod placeholder;
mod profile;
#[cfg(test)]
mod scene;
mod settings;
mod shares;
pub mod snapshot;
mod state;
mod take;
mod widths;

use std::time::Duration;

use chrono::NaiveDateTime;
use gleaner_protocol::cluster::Demand;

pub use self::action::{Action, ActionKind, Hindrance};
pub use self::budget::{Budget, Period};
use self::claims::{Claims, Listed};
use self::cluster::Cluster;
pub use self::profile::{node_states, profile, resources};
pub use self::settings::{DEFAULT_CAUTION, MAX_CAUTION, Settings, Window};
pub use self::state::{LastFailure, PolicyState};
use crate::snapshot::{Queue, Snapshot};

const IDLE_SLOWDOWN: u32 = 4;
const MINUTE: Duration = Duration::from_secs(60);
const BLIND_POLLS: u32 = 3;

#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// The scavenger's own clock, which never goes back.
    pub clock: Duration,
    /// Only for windows and budget periods.
    pub local: NaiveDateTime,
}

#[derive(Debug, Clone)]
pub struct Decision {
    /// In the order in which to carry them out: withdrawals, yields, submissions.
    pub actions: Vec<Action>,
    pub hindrance: Option<Hindrance>,
    /// The owner jobs that would start now but for placeholders.
    pub held_jobs: Vec<String>,
    /// The owner jobs that do not start although their nodes are free.
    pub stuck_jobs: Vec<String>,
    pub state: PolicyState,
    /// The next reading of the clock at which the same input could give another answer.
    pub next: Option<Duration>,
}

impl Decision {
    /// The time between polls. They are rarer while no owner can be waiting for placeholders.
    pub fn pace(&self, poll: Duration) -> Duration {
        if self.state.holds_nodes() || self.state.has_suspects() {
            poll
        } else {
            poll * IDLE_SLOWDOWN
        }
    }
}

impl std::fmt::Display for Decision {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { actions, hindrance, held_jobs, stuck_jobs, .. } = self;
        write!(f, "decided: held jobs {held_jobs:?}; stuck jobs {stuck_jobs:?}")?;
        actions.iter().try_for_each(|action| write!(f, "; {action}"))?;
        hindrance.iter().try_for_each(|reason| write!(f, "; take no more: {reason}"))
    }
}

/// `demand` is absent while the server cannot be reached.
pub fn decide(
    snapshot: &Snapshot,
    demand: Option<&Demand>,
    settings: &Settings,
    mut state: PolicyState,
    now: Now,
) -> Decision {
    state.pass_time(settings, now);
    if let Queue::Unknown(cause) = &snapshot.queue {
        return blind(cause, settings, state, now);
    }
    state.observe(snapshot, demand, settings, now.clock);

    let cluster = Cluster::new(snapshot, &state.placeholders);
    let claims = match &snapshot.queue {
        Queue::Listed { running, waiting } => {
            let length = usual_length(&cluster, demand, settings);
            let listed = Listed { jobs: (running, waiting), settings, length, now: now.clock };
            Claims::listed(&cluster, listed, &mut state.forecast)
        }
        queue => Claims::counted(&cluster, queue.has_waiting(), &mut state.forecast),
    };
    let owned = |jobs: &[&str]| jobs.iter().map(|&job| job.to_owned()).collect();
    let (held_jobs, stuck_jobs) = (owned(&claims.held_jobs), owned(&claims.stuck_jobs));
    let limit = settings.node_limit(now.local);
    let mut actions = give_back::actions((&cluster, &claims), limit, demand, settings, &mut state);
    let mut hindrance = settings.off.clone().map(Hindrance::Off);
    // A waiting placeholder could be started on the very node that is being given back.
    if !claims.awaits_our_nodes {
        let taken = take::actions((&cluster, claims), limit, demand, settings, &mut state);
        actions.extend(taken.actions);
        hindrance = taken.hindrance;
    } else if let Queue::Counted { .. } = snapshot.queue {
        hindrance.get_or_insert(Hindrance::HiddenJobWaits);
    }

    let by_the_calendar = !settings.windows.is_empty() || settings.budget.is_some();
    let next_minute = by_the_calendar.then(|| {
        now.clock + MINUTE - Duration::from_secs(chrono::Timelike::second(&now.local).into())
    });
    let next = state.alarms().chain(next_minute).filter(|&alarm| alarm > now.clock).min();
    Decision { actions, hindrance, held_jobs, stuck_jobs, state, next }
}

/// When it cannot see, it takes nothing, and soon gives back what it holds.
fn blind(cause: &str, settings: &Settings, mut state: PolicyState, now: Now) -> Decision {
    state.failed_polls = state.failed_polls.saturating_add(1);
    let reason = Hindrance::Blind(cause.to_owned());
    let actions = match state.failed_polls >= BLIND_POLLS {
        true => give_back::everything(&mut state, &reason.to_string(), settings),
        false => Vec::new(),
    };
    Decision {
        actions,
        hindrance: Some(reason),
        held_jobs: Vec::new(),
        stuck_jobs: Vec::new(),
        state,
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

/// Batch systems round a time limit up to minutes, which could overrun a hole.
pub fn whole_minutes(time: Duration) -> Duration {
    Duration::from_secs(time.as_secs() / 60 * 60)
}

#[cfg(test)]
mod tests;
