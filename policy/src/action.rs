//! What the policy wants done, and why it takes no more.

use std::fmt;

use gleaner_protocol::cluster::Payload;
use gleaner_workunits::{Span, counted};
use serde::Serialize;

use crate::snapshot::Capacity;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Action {
    #[serde(flatten)]
    pub kind: ActionKind,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ActionKind {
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
    /// Lets a placeholder start that was submitted held.
    Release { job: String, nodes: Vec<String> },
    Submit {
        tag: String,
        nodes: Vec<String>,
        /// What it asks of each.
        #[serde(skip)]
        each: Capacity,
        /// It leaves the rest of each to other jobs.
        is_part: bool,
        partition: String,
        time: Span,
        payload: Payload,
    },
}

impl Action {
    /// The job that it releases, if it is a release.
    pub fn released(&self) -> Option<String> {
        let ActionKind::Release { job, .. } = &self.kind else { return None };
        Some(job.clone())
    }
}

impl fmt::Display for ActionKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Withdraw { job, nodes } => {
                write!(f, "withdraw from {} (job {job})", nodes.join(","))
            }
            Self::Yield { job, nodes, .. } => write!(f, "yield {} (job {job})", nodes.join(",")),
            Self::Release { job, nodes } => write!(f, "release job {job} on {}", nodes.join(",")),
            Self::Submit { nodes, each, is_part, time, payload, .. } => {
                let purpose = if *payload == Payload::Boinc { " of BOINC" } else { "" };
                let part = match (is_part, counted(each.cores, "core"), each.gpus) {
                    (false, ..) => String::new(),
                    (true, cores, 0) => format!("{cores} of "),
                    (true, cores, gpus) => format!("{cores} and {} of ", counted(gpus, "GPU")),
                };
                write!(f, "take {part}{} for {time}{purpose}", nodes.join(","))
            }
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.reason)
    }
}

/// The cores that stay idle after a poll although work waits, by the cause.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Unused {
    pub partly_used: u64,
    pub guard: u64,
    pub offers: u64,
    /// They are free for too short a time for any unit.
    pub short_gaps: u64,
    pub limits: u64,
}

/// Why no more nodes are taken.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hindrance {
    Off(String),
    /// Why the queue cannot be seen.
    Blind(String),
    NoAnswer,
    /// What the server finds wrong with the scavenger's settings.
    Notice(String),
    BackingOff(String),
    /// The scavenger has all that there is.
    NoIdleNode {
        boinc_holds_some: bool,
    },
    /// The idle nodes are for placeholders that wait, or are not for it to take.
    NoneLeft,
    /// The claim on the idle nodes.
    LeftFree(String),
    /// The batch system's limit, by its name.
    SiteLimit(String),
    NodeLimit(usize),
    JobLimit(u32),
    KeepFree(u32),
    QueueIsFull,
    Probing,
    NodesFailed(usize),
    BudgetIsSpent,
    NoUnitFits,
}

impl fmt::Display for Hindrance {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words: &str = match self {
            Self::Off(words) | Self::Notice(words) => words,
            Self::Blind(cause) => &format!("the queue cannot be seen: {cause}"),
            Self::NoAnswer => "the server has not answered",
            Self::BackingOff(cause) => &format!("backing off: {cause}"),
            Self::NoIdleNode { boinc_holds_some: false } => "no node is idle",
            Self::NoIdleNode { boinc_holds_some: true } => "no node is idle, and BOINC holds some",
            Self::NoneLeft => "it has asked for all the idle nodes that it may have",
            Self::LeftFree(claim) => &format!("the idle nodes are left free: {claim}"),
            Self::SiteLimit(name) => &format!("placeholders have their share of {name}"),
            Self::NodeLimit(n) => &format!("the limit of {} is reached", counted(*n, "node")),
            Self::JobLimit(n) => &format!("the limit of {} is reached", counted(*n, "job")),
            Self::KeepFree(n) => &format!("`keep_free` is {n}"),
            Self::QueueIsFull => "the queue has no room for more placeholders",
            Self::Probing => "placeholders have ended with no work done, so one is tried at a time",
            Self::NodesFailed(n) => {
                &format!("placeholders came to nothing on {}", counted(*n, "idle node"))
            }
            Self::BudgetIsSpent => "the budget is spent",
            Self::NoUnitFits => "no waiting unit fits an idle node for as long as it is idle",
        };
        f.write_str(words)
    }
}
