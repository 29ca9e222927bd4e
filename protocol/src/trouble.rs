//! What costs a job work without failing its units, and so would otherwise go unseen.

use std::fmt;

use gleaner_workunits::Span;
use gleaner_workunits::files::InnerPath;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Trouble {
    SaveTooSlow { grace: Span },
    UnmatchedCheckpoint { pattern: InnerPath },
    CopyFailed { reason: String },
    UnmatchedOutput { pattern: InnerPath },
    BadNode { node: String, reason: String },
}

impl Trouble {
    pub fn copy_failed(reason: impl fmt::Display) -> Self {
        Self::CopyFailed { reason: reason.to_string() }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }
}

/// Follows the name of a unit, and ends with the fix.
impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SaveTooSlow { grace } => write!(
                f,
                "was killed before it had saved, since it took longer than the `grace` of {grace}; \
                 have it save at intervals too, check `checkpoint.signal`, or raise `grace`"
            ),
            Self::UnmatchedCheckpoint { pattern } => write!(
                f,
                "had no file {:?} when its checkpoint was due; correct that name in \
                 `checkpoint.files`, or have the program save sooner",
                pattern.as_str()
            ),
            Self::CopyFailed { reason } => write!(
                f,
                "loses its work at each stop until this is mended, since its checkpoint cannot be \
                 copied: {reason}"
            ),
            Self::UnmatchedOutput { pattern } => write!(
                f,
                "wrote no file that matches {:?}, so its other files came back; if it should \
                 have, correct `outputs`",
                pattern.as_str()
            ),
            Self::BadNode { node, reason } => write!(
                f,
                "uses no retry for its failure on {node}, since {reason}; tell whoever looks after \
                 that node"
            ),
        }
    }
}
