//! A volunteer's word settles nothing, and counts against no unit. A result or failure of theirs is
//! a *vote*, after which the unit counts as running until a review has compared the votes.

use serde::{Deserialize, Serialize};

use super::{AT_ONCE, Checkpoint, Ending, Run, SaveOrder, Unit, UnitState};
use crate::VolunteerId;

/// How many volunteers can each have their own checkpoint of a unit.
const MOST_SAVERS: usize = 8;
const MOST_EXCUSES: u32 = 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Volunteering {
    /// The attempt that cast the latest.
    #[serde(rename = "last_ballot")]
    last_vote: Option<u32>,
    /// The unit's newest attempt has cast one.
    awaits_review: bool,
    /// Setbacks that were not taken for failures.
    excuses: u32,
    /// Volunteers could not continue from the trusted checkpoints up to this.
    doubted: SaveOrder,
}

/// What a review makes of a unit's votes, each known by its attempt's number.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finding {
    Accepted(u32),
    Failed(u32, String),
    /// Another volunteer or a cluster must run it.
    Open,
}

impl Unit {
    pub fn last_vote(&self) -> Option<u32> {
        self.volunteering.last_vote
    }

    pub fn has_votes(&self) -> bool {
        self.last_vote().is_some()
    }

    /// Those that a volunteer, or else a trusted worker, may be given.
    pub fn checkpoints_for(
        &self,
        volunteer: Option<VolunteerId>,
    ) -> impl Iterator<Item = &Checkpoint> {
        self.checkpoints.iter().filter(move |it| match it.volunteer {
            _ if it.is_doubted => false,
            None => volunteer.is_none() || it.order > self.volunteering.doubted,
            saver => saver == volunteer,
        })
    }

    pub fn savers(&self) -> impl Iterator<Item = VolunteerId> {
        self.checkpoints.iter().filter_map(|checkpoint| checkpoint.volunteer)
    }

    pub(super) fn save_for_a_volunteer(&mut self, checkpoint: Checkpoint) {
        self.checkpoints.retain(|it| it.volunteer != checkpoint.volunteer);
        self.checkpoints.push(checkpoint);
        if self.savers().count() > MOST_SAVERS {
            self.checkpoints.remove(self.checkpoints.len() - 1 - MOST_SAVERS);
        }
    }

    pub(super) fn end_for_a_volunteer(&mut self, run: Run, ending: &Ending) {
        let is_current = self.state == UnitState::Running && self.latest == run.number;
        let is_idle = self.last_save.attempt < run.number && !self.state.is_closed();
        let doubted = run.resumed_from.filter(|_| is_idle && run.time < AT_ONCE);
        let is_vote = match (ending, doubted) {
            (Ending::Failed { .. }, Some(order)) => {
                let is_own = |it: &Checkpoint| it.order == order && it.volunteer.is_some();
                if self.checkpoints.extract_if(.., |it| is_own(it)).count() == 0 {
                    self.volunteering.doubted = order.max(self.volunteering.doubted);
                }
                !self.overlook()
            }
            (Ending::RunAgain, _) => is_idle && !self.overlook(),
            (Ending::Finished { .. } | Ending::Failed { .. } | Ending::Overtime, _) => true,
            // Only a dishonest worker says these, and so gets the unit no more.
            (Ending::Abandoned { .. } | Ending::Hung { .. }, _) => true,
            _ => false,
        };
        if is_vote {
            self.checkpoints.retain(|checkpoint| checkpoint.volunteer != run.volunteer);
            self.volunteering.last_vote = Some(run.number);
            self.volunteering.awaits_review |= is_current;
        } else if is_current {
            self.state = UnitState::Waiting;
        }
    }

    fn overlook(&mut self) -> bool {
        self.volunteering.excuses = self.volunteering.excuses.saturating_add(1);
        self.volunteering.excuses <= MOST_EXCUSES
    }

    pub fn review(&mut self, finding: Finding) {
        let has_waited = std::mem::take(&mut self.volunteering.awaits_review);
        match finding {
            _ if self.state.is_closed() => {}
            Finding::Accepted(number) => self.finish(Run { number, ..Run::default() }),
            // Whoever runs it now may yet do better.
            _ if !has_waited && self.state != UnitState::Waiting => {}
            Finding::Failed(number, reason) => {
                self.wait_or_fail(Run { number, ..Run::default() }, true, || reason);
            }
            Finding::Open => self.state = UnitState::Waiting,
        }
    }
}
