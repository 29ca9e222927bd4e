//! One of the scavenger's own placeholders, followed from its submission until it is gone.

use std::time::Duration;

use gleaner_protocol::cluster::{Payload, PlaceholderWork};
use gleaner_workunits::Resources;
use serde::{Deserialize, Serialize};

use crate::profile::resources;
use crate::snapshot::{Placeholder, PlaceholderState, Snapshot};

/// How long a doubtful submission is looked for, and the least that a placeholder may wait.
pub const WAITING_TIME: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrackedPlaceholder {
    /// Absent until a poll has shown it.
    pub job: Option<String>,
    #[serde(default)]
    pub payload: Payload,
    pub nodes: Vec<String>,
    /// Of each node.
    pub each: Resources,
    pub time_left: Duration,
    pub phase: Phase,
    /// When it entered its phase.
    pub since: Duration,
    pub submitted: Duration,
    /// Its submission has not been confirmed, and may yet turn out to have worked.
    pub in_doubt: bool,
    pub given_back: bool,
    /// It has been asked to leave, and is cancelled then.
    pub cancel_at: Option<Duration>,
    /// The server has given it a unit.
    pub worked: bool,
    /// What the server says of it at this poll.
    #[serde(skip)]
    pub work: Option<PlaceholderWork>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Submitted,
    Waiting,
    Running,
    Leaving,
    Gone,
}

/// What is known of a placeholder that a poll shows, beside what the poll says.
#[derive(Debug, Clone, Copy, Default)]
pub struct Known {
    pub payload: Payload,
    /// When it entered its phase.
    pub since: Duration,
    pub given_back: bool,
    pub worked: bool,
    pub work: Option<PlaceholderWork>,
}

impl TrackedPlaceholder {
    pub fn new(nodes: Vec<String>, each: Resources, time_left: Duration, now: Duration) -> Self {
        let (phase, since, submitted) = (Phase::Submitted, now, now);
        Self {
            job: None,
            payload: Payload::Units,
            nodes,
            each,
            time_left,
            phase,
            since,
            submitted,
            in_doubt: true,
            given_back: false,
            cancel_at: None,
            worked: false,
            work: None,
        }
    }

    pub fn cores(&self) -> f64 {
        f64::from(self.each.cores) * self.nodes.len() as f64
    }

    /// Gives the core time that it has used with no poll there to see it.
    pub fn see(&mut self, placeholder: &Placeholder, snapshot: &Snapshot, now: Duration) -> f64 {
        let mut nodes = placeholder.nodes.iter().map(|&node| &snapshot.nodes[node]).peekable();
        let had_started = matches!(self.phase, Phase::Running | Phase::Leaving);
        // Not every system gives a job the nodes that it asked for.
        if let Some(first) = nodes.peek().filter(|_| !had_started || self.nodes.is_empty()) {
            self.each = resources(placeholder.part.unwrap_or(first.capacity));
            let names = nodes.map(|node| &node.name);
            if !names.clone().eq(&self.nodes) {
                self.nodes = names.cloned().collect();
            }
        }
        let unseen = self.time_left.saturating_sub(placeholder.time_left).as_secs_f64();
        self.job.get_or_insert_default().clone_from(&placeholder.id);
        (self.time_left, self.in_doubt) = (placeholder.time_left, false);
        let phase = match placeholder.state {
            PlaceholderState::Waiting => Phase::Waiting,
            PlaceholderState::Running => Phase::Running,
            PlaceholderState::Leaving => Phase::Leaving,
        };
        self.enter(phase, now);
        if had_started { 0.0 } else { unseen * self.cores() }
    }

    /// The same for a poll that does not show it.
    pub fn miss(&mut self, is_off: bool, now: Duration) -> f64 {
        if self.in_doubt && now < self.since + WAITING_TIME {
            return 0.0;
        }
        // It may have run from start to end between two polls.
        let may_have_run = self.is_unstarted() && !self.given_back && !self.in_doubt;
        let unseen = self.time_left.min(now.saturating_sub(self.since)).as_secs_f64();
        self.given_back |= is_off;
        self.enter(Phase::Gone, now);
        if may_have_run { unseen * self.cores() } else { 0.0 }
    }

    pub fn known(&self) -> Known {
        let Self { payload, since, given_back, worked, work, .. } = *self;
        Known { payload, since, given_back, worked, work }
    }

    fn enter(&mut self, phase: Phase, now: Duration) {
        if self.phase != phase {
            (self.phase, self.since) = (phase, now);
        }
    }

    pub fn is_unstarted(&self) -> bool {
        matches!(self.phase, Phase::Submitted | Phase::Waiting)
    }

    /// It may yet turn out to have died at its start. BOINC has its own way with those.
    pub fn is_unproven(&self) -> bool {
        self.payload == Payload::Units && !self.worked && !self.given_back && !self.in_doubt
    }

    /// One that is past its time limit is not, and its id may be another job's by now.
    pub fn should_be_there(&self) -> bool {
        matches!(self.phase, Phase::Waiting | Phase::Running) && !self.time_left.is_zero()
    }

    /// It has its nodes or is meant to get them.
    pub fn is_live(&self) -> bool {
        !self.given_back && matches!(self.phase, Phase::Submitted | Phase::Waiting | Phase::Running)
    }
}
