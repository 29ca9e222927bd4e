//! A job of cubes as a tree whose leaves cover the space, and the verdict that they give.

#[cfg(test)]
mod tests;

use gleaner_protocol::search::SatVerdict;
use gleaner_workunits::answer::{SATISFIABLE, UNSATISFIABLE, Witness};
use gleaner_workunits::cnf::{self, Literal};
use gleaner_workunits::lifecycle::UnitState;
use gleaner_workunits::split::cubes::Space;
use gleaner_workunits::split::{Branching, MAX_LISTED};
use gleaner_workunits::{Span, UnitIndex, counted};
use serde::{Deserialize, Serialize};

use super::counters;
use crate::model::{Job, UnitRecord};

/// A cube that has come of splitting another. It has no row in the job's list of units.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub cube: String,
    pub parent: UnitIndex,
    /// The cube of the job as it was submitted.
    pub root: UnitIndex,
    /// How many splits lie between that and this, the literals that they added, and their time.
    pub depth: u32,
    pub added: u32,
    pub time_above: Span,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Search {
    /// Their indices follow those of the job as it was submitted.
    pub parts: i64,
    pub split: i64,
    /// Of the space, in cubes that are done.
    pub share: f64,
    /// By how much the settled parts are less than whole cubes.
    pub excess: f64,
    /// Satisfiable cubes, by their witness.
    models: i64,
    words: i64,
}

impl Search {
    /// Counts a unit in, or with a `sign` of -1 out.
    pub fn count(&mut self, space: Option<Space>, unit: &UnitRecord, sign: i64) {
        let (state, tally) = (unit.lifecycle.state(), &unit.tally);
        self.split += sign * i64::from(state == UnitState::Split);
        if let Some(part) = tally.part.as_ref().filter(|_| state.is_settled()) {
            self.excess += sign as f64 * (1.0 - (-f64::from(part.added)).exp2());
        }
        if state == UnitState::Done {
            self.share += sign as f64 * space.map_or(0.0, |space| space.share(tally.fixed));
            self.models += sign * i64::from(tally.witness == Some(Witness::Model));
            self.words += sign * i64::from(tally.witness == Some(Witness::Word));
        }
    }
}

/// How much longer the unit may run before it is split. Absent if it will not be.
pub fn time_until_split(job: &Job, unit: &UnitRecord) -> Option<Span> {
    let depth = unit.tally.part.as_ref().map_or(0, |part| part.depth);
    let allowed = job.spec.split.cubes()?.time_at(depth)?;
    let is_possible =
        unit.tally.fixed < job.metadata.space?.variables && job.progress.search.parts < MAX_LISTED;
    is_possible.then(|| allowed - unit.tally.spent - unit.tally.losses.time)
}

/// Replaces a waiting unit whose attempt has had its time, and gives the new ones. They must be
/// written in the same commit.
pub fn split(
    job: &mut Job,
    unit: &mut UnitRecord,
    cube: &[Literal],
    branching: Branching,
    (attempt, time): (u32, Span),
) -> Vec<UnitRecord> {
    let is_due = time_until_split(job, unit).is_some_and(|left| time >= left);
    let leaves = branching.leaves(cube, job.metadata.space.map_or(0, |it| it.variables));
    if !is_due || !unit.lifecycle.waits_after(attempt) || leaves.len() < 2 {
        return Vec::new();
    }
    let allowed = job.spec.split.cubes().and_then(|it| it.resplit_after).unwrap_or_default();
    let (root, depth, added, time_above) = match &unit.tally.part {
        Some(part) => (part.root, part.depth, part.added, part.time_above),
        None => (unit.index, 0, 0, Span::ZERO),
    };
    let (first, count) = (job.progress.places(), leaves.len() as i64);
    job.progress.search.parts += count;
    let part = |(index, leaf): (i64, Vec<Literal>)| {
        let mut child = UnitRecord::new(job.id, UnitIndex(index));
        child.tally.cost = unit.tally.cost.map(|_| Span::ZERO);
        child.tally.part = Some(Part {
            cube: cnf::as_text(&leaf),
            parent: unit.index,
            root,
            depth: depth + 1,
            added: added + (leaf.len() - cube.len()) as u32,
            time_above: time_above + allowed,
        });
        child
    };
    let parts = Vec::from_iter((first..).zip(leaves).map(part));
    parts.iter().for_each(|part| counters::count(job, part, 1));
    counters::change(job, unit, |unit| {
        unit.lifecycle.split(format!("it was split into units {first} to {}", first + count - 1));
        unit.tally.cost = unit.tally.cost.map(|_| allowed);
    });
    parts
}

/// With what it rests on, or what it lacks. Absent for a job that has no cubes.
pub fn verdict(job: &Job) -> Option<(SatVerdict, String)> {
    let (cubes, Job { metadata, progress, .. }) = (job.spec.split.cubes()?, job);
    let ended_with = |code| progress.exit_codes.get(&code).copied().unwrap_or_default();
    let (all, done) = (progress.counts().total, progress.done);
    let unanswered = all - ended_with(UNSATISFIABLE);
    // Release 0.1.0 stored no witness, but its counters may show that one cube must be satisfiable.
    let stop_code = job.spec.stop_when.as_ref().and_then(|it| it.exit_code).map(i32::from);
    let has_an_unmarked_word = ended_with(SATISFIABLE) > progress.failed
        || (progress.stopped_by.is_some() && stop_code == Some(SATISFIABLE));
    let (verdict, reason) = if progress.search.models > 0 {
        (SatVerdict::Satisfiable, "the solver's model satisfies every clause".into())
    } else if progress.search.words > 0 || has_an_unmarked_word {
        (SatVerdict::Satisfiable, "by the solver's word, with no model checked".into())
    } else if done < all {
        let mut lack = format!("no answer for {} of {}", all - done, counted(all, "cube"));
        if progress.dropped > 0 {
            lack += &format!(", {} of them cancelled until a retry with --unit", progress.dropped);
        }
        (SatVerdict::Incomplete, lack)
    } else if unanswered > 0 {
        let cubes = counted(unanswered, "cube");
        (SatVerdict::Incomplete, format!("{cubes} ended with neither exit code 10 nor 20"))
    } else if cubes.partial || (cubes.file.is_some() && metadata.space.is_none()) {
        (SatVerdict::Incomplete, "no cube has a model, but they may not cover everything".into())
    } else {
        let cubes = counted(all, "cube");
        (SatVerdict::Unsatisfiable, format!("no model in {cubes}, and no assignment is left out"))
    };
    Some((verdict, reason))
}
