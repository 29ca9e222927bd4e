//! The work that yields cost, and how a unit that has lost its work makes way for the others.

use std::cmp::Reverse;

use gleaner_protocol::search::LosingUnit;
use gleaner_workunits::{Span, UnitIndex, is_default};
use serde::{Deserialize, Serialize};

use crate::model::{Job, UnitRecord, millis};

const UNITS_NAMED: usize = 5;

/// What one interruption has cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub time: Span,
    /// The attempt saved nothing at all.
    pub is_whole: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UnitLosses {
    pub time: Span,
    /// Whole attempts, since it last saved.
    in_a_row: u32,
    /// It is known to need more than this in one piece.
    #[serde(skip_serializing_if = "is_default")]
    longest: Span,
}

/// Times are in milliseconds of one unit.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobLosses {
    /// Of the attempts that have ended, and the part of that which was lost.
    pub ran: i64,
    pub lost: i64,
    worst: Vec<(UnitIndex, UnitLosses)>,
    /// Up to this tick, a unit of it stands back for as long as it has lost.
    standing_back_until: i64,
}

impl UnitLosses {
    pub fn note(&mut self, loss: Loss) {
        self.time += loss.time;
        self.in_a_row += u32::from(loss.is_whole);
    }

    /// For a loss that was only presumed.
    pub fn take_back(&mut self, loss: Loss) {
        self.time = self.time - loss.time;
        self.in_a_row = self.in_a_row.saturating_sub(loss.is_whole.into());
    }

    pub fn needs_more_than(&mut self, time: Span) {
        self.longest = self.longest.max(time);
    }

    pub fn note_progress(&mut self) {
        (self.in_a_row, self.longest) = Default::default();
    }
}

impl UnitRecord {
    /// One with a checkpoint may lose an attempt before it counts as having lost its work.
    pub fn has_lost_its_work(&self) -> bool {
        self.tally.losses.in_a_row > u32::from(!self.lifecycle.checkpoints().is_empty())
    }

    /// Above zero it waits until no unit is fresh, and then the lowest goes first. It is the time
    /// that has been spent on it for nothing, so hard units take turns and easy ones pass them.
    pub fn deferral(&self) -> Span {
        let inherited = self.tally.part.as_ref().map(|part| part.time_above);
        let is_new_part = inherited.is_some() && self.lifecycle.checkpoints().is_empty();
        match self.has_lost_its_work() || self.lifecycle.is_suspect() || is_new_part {
            true => Span::from_millis(1) + self.tally.losses.time + inherited.unwrap_or_default(),
            false => Span::ZERO,
        }
    }

    /// The least time worth giving it.
    pub fn min_time(&self) -> Span {
        self.lifecycle.min_time().max(self.tally.losses.longest)
    }
}

impl JobLosses {
    /// After any change to a unit.
    pub fn follow(&mut self, unit: &UnitRecord) {
        let (losses, state) = (unit.tally.losses, unit.lifecycle.state());
        self.worst.retain(|(index, _)| *index != unit.index);
        if losses.in_a_row > 1 && !state.is_closed() && !state.is_settled() {
            self.worst.push((unit.index, losses));
            self.worst.sort_by_key(|(index, losses)| (Reverse(losses.time), *index));
            self.worst.truncate(UNITS_NAMED);
        }
    }

    pub fn stand_back(&mut self, unit: &UnitRecord, tick: i64) {
        let until = tick + millis(unit.tally.losses.time);
        self.standing_back_until = self.standing_back_until.max(until);
    }

    pub fn are_recent(&self, tick: i64) -> bool {
        tick < self.standing_back_until
    }

    pub fn kept_seconds(&self) -> f64 {
        (self.ran - self.lost) as f64 / 1000.0
    }

    /// The share of its running time that is not lost.
    pub fn kept_share(&self) -> f64 {
        1.0 - self.lost as f64 / self.ran.max(1) as f64
    }

    pub fn losing_units(&self) -> Vec<LosingUnit> {
        let describe = |&(index, losses): &(_, UnitLosses)| LosingUnit {
            index,
            times: losses.in_a_row,
            seconds: losses.time.seconds(),
        };
        self.worst.iter().map(describe).collect()
    }
}

impl Job {
    /// Whether other jobs go first for now. It has nothing left but units that have lost their work,
    /// which thus get about half of the time, and neither starve others nor starve.
    pub fn stands_back(&self, tick: i64) -> bool {
        self.progress.losses.are_recent(tick)
            && self.progress.resumable == 0
            && self.next_fresh().is_none()
    }
}
