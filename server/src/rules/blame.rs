//! Tells a node that fails every program from a job that fails on every node.
//!
//! A node is blamed only while another is doing better. So the last node that is left for a job
//! with a mistake in it is never blamed, and its failures count.

use std::collections::HashSet;

use gleaner_workunits::{AttemptId, JobId, UnitIndex};
use serde::{Deserialize, Serialize};

/// So many different units in a row cast doubt on a node.
pub const IN_A_ROW: usize = 3;
const REMEMBERED: usize = 12;

/// A worker's failures since it last got anywhere, oldest first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Streak(Vec<Failure>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Failure {
    job: JobId,
    unit: UnitIndex,
    /// Absent once it has been taken back.
    attempt: Option<AttemptId>,
}

/// The best of the other workers that could run a job, and that are not failing themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    None,
    /// It asks for work.
    Able,
    /// It has units of the job, so the job goes on whatever becomes of this worker.
    AtWork,
}

impl Streak {
    pub fn add(&mut self, job: JobId, unit: UnitIndex, attempt: AttemptId) {
        self.0.push(Failure { job, unit, attempt: Some(attempt) });
        self.0.drain(..self.0.len().saturating_sub(REMEMBERED));
    }

    pub fn is_failing(&self) -> bool {
        HashSet::<_>::from_iter(self.0.iter().map(|it| (it.job, it.unit))).len() >= IN_A_ROW
    }

    pub fn is_to_blame(&self, peer: Peer) -> bool {
        let latest_jobs = self.0.iter().rev().take(IN_A_ROW).map(|it| it.job);
        match peer {
            Peer::None => false,
            Peer::Able => HashSet::<_>::from_iter(latest_jobs).len() == IN_A_ROW,
            Peer::AtWork => self.is_failing(),
        }
    }

    /// Gives each attempt once.
    pub fn take_back(&mut self) -> Vec<AttemptId> {
        self.0.iter_mut().filter_map(|failure| failure.attempt.take()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blamed(failures: &[(i64, i64)]) -> [bool; 3] {
        let mut streak = Streak::default();
        for &(job, unit) in failures {
            streak.add(JobId(job), UnitIndex(unit), AttemptId::random());
        }
        [Peer::None, Peer::Able, Peer::AtWork].map(|peer| streak.is_to_blame(peer))
    }

    #[test]
    fn a_node_is_blamed_for_different_units_and_only_beside_a_better_one() {
        assert_eq!(blamed(&[(1, 1), (1, 1), (1, 2), (1, 1)]), [false, false, false]);
        assert_eq!(blamed(&[(1, 1), (1, 2), (1, 3)]), [false, false, true]);
        assert_eq!(blamed(&[(1, 1), (2, 1), (3, 1)]), [false, true, true]);
    }
}
