//! What has been done for a job that should be starting, and has not.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backoff::growing;

const LONGEST_SHELVING: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Promise {
    pub stage: Stage,
    /// When the stage ends.
    pub until: Duration,
    /// How often it has been shelved.
    round: u32,
    /// For a job that only fewer placeholders can help: the nodes given up for it, sorted.
    pub nodes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// It has the nodes that it seems to need.
    Enough,
    /// That did not help, so it has every node that it could use.
    Everything,
    /// Nor did that: something else holds it, and the nodes are taken again for a while.
    Shelved,
}

impl Promise {
    pub fn new(patience: Duration, now: Duration) -> Self {
        Self { stage: Stage::Enough, until: now + patience, round: 0, nodes: Vec::new() }
    }

    pub fn advance(self, patience: Duration, now: Duration) -> Self {
        let shelving = growing(patience, self.round + 1, LONGEST_SHELVING.max(patience));
        let (stage, lasts, round) = match self.stage {
            _ if now < self.until => return self,
            Stage::Enough => (Stage::Everything, patience, self.round),
            Stage::Everything => (Stage::Shelved, shelving, self.round),
            Stage::Shelved => (Stage::Enough, patience, (self.round + 1).min(32)),
        };
        Self { stage, until: now + lasts, round, nodes: Vec::new() }
    }
}
