//! The policy: a pure function from what a poll shows to what to do about it.
//!
//! [`decide`] observes, finds the nodes that are owed to waiting jobs, guards against overtaking,
//! gives back what is in the way, and takes what is left idle.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

mod action;
mod backoff;
mod boinc;
mod budget;
mod claimant;
mod claims;
mod cluster;
mod distrust;
mod forecast;
mod give_back;
mod guard;
mod headroom;
mod ladder;
pub mod meter;
pub mod outlook;
mod owed;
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

pub use self::action::{Action, ActionKind, Hindrance, Unused};
pub use self::budget::{Budget, Period};
use self::claims::{Claims, Moment};
use self::cluster::Cluster;
use self::meter::Hold;
pub use self::profile::{never_takes, node_states, profile, resources};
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
    /// In the order in which to carry them out: withdrawals, yields, releases, submissions.
    pub actions: Vec<Action>,
    pub hindrance: Option<Hindrance>,
    pub unused: Unused,
    /// The owner jobs that placeholders hold up.
    pub holds: Vec<Hold>,
    /// The owner jobs that have just failed to start on free nodes.
    pub declined: Vec<String>,
    /// An owner job may be owed more nodes within seconds.
    pub is_urgent: bool,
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
        let Self { actions, hindrance, holds, declined, .. } = self;
        let held = Vec::from_iter(holds.iter().map(|hold| &hold.job));
        write!(f, "decided: held jobs {held:?}; excused jobs {declined:?}")?;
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
    let known = state.observe(snapshot, demand, settings, now.clock);

    let cluster = Cluster::new(snapshot, &known);
    let (shortest, length) = lengths(&cluster, demand, settings);
    let moment = Moment { settings, shortest, length, now: now.clock };
    let mut claims = Claims::new(&cluster, moment, &mut state.forecast);
    let (holds, declined) =
        (std::mem::take(&mut claims.holds), std::mem::take(&mut claims.declined));
    let (limit, is_urgent) = (settings.node_limit(now.local), claims.is_urgent);
    let mut actions =
        give_back::actions((&cluster, &claims), (&known, limit), demand, settings, &mut state);
    actions.extend(take::releases(&cluster, &state));
    let taken = take::actions((&cluster, claims), limit, demand, settings, &mut state);
    actions.extend(taken.actions);

    let by_the_calendar = !settings.windows.is_empty() || settings.budget.is_some();
    let next_minute = by_the_calendar.then(|| {
        now.clock + MINUTE - Duration::from_secs(chrono::Timelike::second(&now.local).into())
    });
    let next = state.alarms().chain(next_minute).filter(|&alarm| alarm > now.clock).min();
    let take::Taken { hindrance, unused, .. } = taken;
    Decision { actions, hindrance, unused, holds, declined, is_urgent, state, next }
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
        unused: Unused::default(),
        holds: Vec::new(),
        declined: Vec::new(),
        is_urgent: false,
        state,
        next: Some(now.clock),
    }
}

/// The shortest placeholder that is of use to any waiting units, and the longest that is running or
/// wanted.
fn lengths(
    cluster: &Cluster,
    demand: Option<&Demand>,
    settings: &Settings,
) -> (Duration, Duration) {
    let units = demand.into_iter().flat_map(|demand| &demand.waiting);
    let longest = whole_minutes(settings.max_placeholder_time);
    let wanted = units.map(|units| take::time_for(units, longest, settings));
    let wanted = wanted.filter(|&time| time <= longest);
    let running = cluster.held.iter().map(|held| held.time_left).max();
    let all = wanted.clone().chain(running.map(|left| whole_minutes(left + MINUTE / 2)));
    (
        wanted.min().unwrap_or_default(),
        all.fold(whole_minutes(settings.placeholder_time), Duration::max),
    )
}

/// Batch systems round a time limit up to minutes, which could overrun a hole.
pub fn whole_minutes(time: Duration) -> Duration {
    Duration::from_secs(time.as_secs() / 60 * 60)
}

#[cfg(test)]
mod tests;
