//! How an attempt ends.

use serde::{Deserialize, Serialize};

use crate::Span;
use crate::files::Manifest;
use crate::split::Branching;

/// How an attempt ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Ending {
    /// The program ran to its end undisturbed, with a success code.
    Finished {
        outputs: Manifest,
    },
    Failed {
        reason: String,
    },
    /// An MPI job wrote nothing for this long.
    Hung {
        silence: Span,
    },
    /// An MPI job cannot be run or brought back, and starting it again would not help.
    Abandoned {
        reason: String,
    },
    /// The program saved and asked to be run again.
    RunAgain,
    /// The worker was asked to leave.
    Yielded,
    /// The job was paused.
    Recalled,
    /// The unit reached its own `time_limit`.
    Overtime,
    /// The cube has had its time, and is to be split on these variables.
    Split {
        branching: Branching,
    },
    /// The placeholder ran out of time. `longest`: no placeholder there would give much more.
    OutOfTime {
        longest: bool,
    },
    /// The node is at fault: the program cannot start there, or its disk is full. Or a cluster has
    /// refused an MPI job.
    NodeFault {
        reason: String,
    },
    /// The worker gave the lease back unused.
    Returned,
    /// The server called the attempt off.
    Revoked,
    /// The worker vanished without a word.
    Lost,
}

impl Ending {
    /// Whether the unit lost its place, and with it what it had not saved.
    pub fn is_an_interruption(&self) -> bool {
        matches!(self, Self::Yielded | Self::OutOfTime { .. } | Self::Lost)
    }
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Finished { .. } => f.write_str("finished"),
            Self::Failed { reason } | Self::Abandoned { reason } => write!(f, "failed: {reason}"),
            Self::Hung { silence } => write!(f, "hung: it wrote nothing for {silence}"),
            Self::RunAgain => f.write_str("asked to be run again"),
            Self::Yielded => f.write_str("interrupted to give the node back"),
            Self::Recalled => f.write_str("interrupted to pause the job"),
            Self::Overtime => f.write_str("stopped at its time limit"),
            Self::Split { .. } => f.write_str("stopped to be split"),
            Self::OutOfTime { .. } => f.write_str("interrupted at the placeholder's time limit"),
            Self::NodeFault { reason } => write!(f, "could not run there: {reason}"),
            Self::Returned => f.write_str("not started"),
            Self::Revoked => f.write_str("called off"),
            Self::Lost => f.write_str("lost with its worker"),
        }
    }
}
