//! Keeps an attempt, its unit and its job's counters in step.

use gleaner_link::work::{End, Save};
use gleaner_workunits::lifecycle::{Checkpoint, Ending, Run, SaveOrder, UnitState};
use gleaner_workunits::quantity::Span;

use crate::model::{Attempt, Job, Outcome, UnitRecord};

/// Starts a unit's next attempt.
pub fn lease(job: &mut Job, unit: &mut UnitRecord) -> Run {
    job.progress.count(UnitState::Running, None, 1);
    unit.life.lease()
}

pub struct Entry<'a> {
    pub job: &'a mut Job,
    pub unit: &'a mut UnitRecord,
    pub attempt: &'a mut Attempt,
}

impl Entry<'_> {
    pub fn start(&mut self) {
        if std::mem::replace(&mut self.attempt.started, true) {
            return;
        }
        let tally = &mut self.unit.tally;
        tally.starts += 1;
        tally.resumes += i64::from(self.attempt.resumed_from.is_some());
        if !tally.clusters.contains(&self.attempt.cluster) {
            tally.clusters.push(self.attempt.cluster.clone());
        }
    }

    pub fn save(&mut self, save: Save, tick: i64) {
        let order = SaveOrder { attempt: self.attempt.number, sequence: save.sequence };
        if self.unit.life.save(Checkpoint { order, files: save.files }) {
            self.attempt.kept = save.time;
            self.attempt.safe_tick = tick;
        }
    }

    /// Takes back an end that was only presumed, since the worker has spoken after all.
    pub fn reopen(&mut self) {
        if self.attempt.outcome.take_if(|outcome| outcome.presumed).is_some() {
            self.attempt.ended = None;
            let number = self.attempt.number;
            self.change_unit(None, |unit| {
                unit.life.found(number);
            });
        }
    }

    /// Ends the attempt for a worker that is not there to do so.
    pub fn presume(&mut self, ending: Ending) {
        let end = End { ending, exit_code: None, time: Span::ZERO, cpu: Span::ZERO };
        self.close(Outcome { end, presumed: true });
    }

    pub fn end(&mut self, end: End) {
        self.reopen();
        self.close(Outcome { end, presumed: false });
    }

    fn close(&mut self, outcome: Outcome) {
        let End { ending, exit_code, time, cpu } = &outcome.end;
        let Attempt { number, resumed_from, .. } = *self.attempt;
        let (run, retries) = (Run { number, resumed_from, time: *time }, self.job.spec.retries);
        self.unit.tally.cpu = (self.unit.tally.cpu.duration() + cpu.duration()).into();
        self.change_unit(*exit_code, |unit| unit.life.end(run, ending, retries));
        if matches!(ending, Ending::Finished { .. }) && self.unit.life.decided_by() == Some(number)
        {
            self.attempt.kept = *time;
        }
        self.job.progress.ended += 1;
        self.attempt.ended = Some(self.job.progress.ended);
        self.attempt.outcome = Some(outcome);
    }

    fn change_unit(&mut self, exit_code: Option<i32>, change: impl FnOnce(&mut UnitRecord)) {
        let (progress, unit) = (&mut self.job.progress, &mut *self.unit);
        if progress.cancelled {
            return;
        }
        let before = unit.life.state();
        change(unit);
        let after = unit.life.state();
        if after == before {
            return;
        }
        progress.count(before, unit.tally.exit_code, -1);
        if matches!(after, UnitState::Done | UnitState::Failed) {
            progress.settled += 1;
            unit.settled = Some(progress.settled);
            unit.tally.exit_code = exit_code;
        }
        progress.count(after, unit.tally.exit_code, 1);
    }
}
