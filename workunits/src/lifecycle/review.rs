//! A volunteer's word settles nothing. Its result or failure is a *ballot*, after which the unit
//! counts as running until a review has compared the ballots.

use super::{Ending, Run, Unit, UnitState};

/// What a review makes of a unit's ballots, each known by its attempt's number.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finding {
    Accepted(u32),
    Failed(u32, String),
    /// Another volunteer or a cluster must run it.
    Open,
}

impl Unit {
    pub fn has_ballots(&self) -> bool {
        self.has_ballots
    }

    /// Whether an attempt that ends so has cast a ballot.
    pub fn is_ballot(&self, run: Run, ending: &Ending) -> bool {
        run.volunteer.is_some()
            && match ending {
                Ending::Finished { .. }
                | Ending::Failed { .. }
                | Ending::Abandoned { .. }
                | Ending::Hung { .. }
                | Ending::Overtime => true,
                Ending::RunAgain => {
                    self.last_save.attempt < run.number && self.state != UnitState::Done
                }
                _ => false,
            }
    }

    /// Nothing that happens on a volunteer's machine counts against the unit.
    pub(super) fn end_for_a_volunteer(&mut self, run: Run, ending: &Ending) {
        let is_current = self.state == UnitState::Running && self.latest == run.number;
        if self.is_ballot(run, ending) {
            self.checkpoints.retain(|checkpoint| checkpoint.volunteer != run.volunteer);
            self.has_ballots = true;
            self.awaits_review |= is_current;
        } else if is_current {
            self.state = UnitState::Waiting;
        }
    }

    pub fn review(&mut self, finding: Finding) {
        let has_waited = std::mem::take(&mut self.awaits_review);
        match finding {
            _ if self.state == UnitState::Done => {}
            Finding::Accepted(number) => self.finish(Run { number, ..Run::default() }),
            // Whoever runs it now may yet do better.
            _ if !has_waited => {}
            Finding::Failed(number, reason) => {
                self.wait_or_fail(Run { number, ..Run::default() }, true, || reason);
            }
            Finding::Open => self.state = UnitState::Waiting,
        }
    }
}
