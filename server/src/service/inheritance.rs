//! Copies units and their attempts from a job to its update.

use std::collections::{BTreeMap, HashMap};

use gleaner_protocol::jobs::Selection;
use gleaner_workunits::lifecycle::{Ending, UnitState};
use gleaner_workunits::output::Streams;
use gleaner_workunits::{AttemptId, UnitIndex, invalid};

use super::results::ROWS_PER_PAGE;
use super::transaction::LeaseTransaction;
use super::updates::Plan;
use crate::error::Result;
use crate::model::{Attempt, BlobPurpose, Job, UnitRecord};
use crate::rules::counters::{self, Entry};
use crate::rules::search::Part;
use crate::rules::updates::{self, Pair};
use crate::store::Db;

const UNITS_AT_ONCE: usize = 512;
/// Of units that get a row only because kept ones follow them.
const MOST_FILLED: i64 = 10_000_000;

pub struct Inheritance<'a> {
    old: &'a mut Job,
    new: &'a mut Job,
    plan: &'a Plan,
    /// The new index of each cube that was split.
    parents: HashMap<UnitIndex, UnitIndex>,
    /// The units at hand that keep something, by their old index.
    heirs: BTreeMap<UnitIndex, UnitRecord>,
}

impl<'a> Inheritance<'a> {
    pub fn new(old: &'a mut Job, new: &'a mut Job, plan: &'a Plan) -> Self {
        Self { old, new, plan, parents: HashMap::new(), heirs: BTreeMap::new() }
    }

    pub async fn carry_out(mut self, transaction: &mut LeaseTransaction<'_>) -> Result<()> {
        self.new.progress.search.parts = self.plan.parts;
        for pairs in self.plan.pairs.chunks(UNITS_AT_ONCE) {
            let span = pairs[0].0.old..=pairs[pairs.len() - 1].0.old;
            let mut units = transaction.db.units_within(self.old.id, span.clone()).await?;
            units.sort_by_key(|unit| unit.index);
            for unit in units {
                if let Ok(place) = pairs.binary_search_by_key(&unit.index, |(pair, _)| pair.old) {
                    self.take_unit(transaction.db, &unit, pairs[place]);
                }
            }
            let mut after = (-1, 0);
            loop {
                let page = transaction
                    .db
                    .logs(self.old.id, span.clone(), Selection::All, after, ROWS_PER_PAGE)
                    .await?;
                let Some((last, _)) = page.last() else { break };
                after = (last.index.0, last.number.into());
                for (attempt, streams) in page {
                    self.take_attempt(transaction, attempt, streams).await?;
                }
            }
            for heir in std::mem::take(&mut self.heirs).into_values() {
                let blobs = heir.lifecycle.blobs().map(|(blob, _)| blob);
                transaction.db.use_blobs(
                    heir.job,
                    Some(heir.index),
                    BlobPurpose::Checkpoint,
                    blobs,
                );
                transaction.db.put_unit(heir);
            }
            transaction.db.unload().await?;
        }
        self.fill_gaps(transaction.db).await
    }

    fn take_unit(&mut self, db: &mut Db, unit: &UnitRecord, (pair, is_taken): (Pair, bool)) {
        let renumbered = |index| self.parents.get(&index).copied().unwrap_or(index);
        let part = (unit.tally.part.clone()).map(|part| Part {
            parent: renumbered(part.parent),
            root: renumbered(part.root),
            ..part
        });
        let heir = updates::inherit((self.old, unit), (self.new, pair.new), part, is_taken);
        if heir.lifecycle.state() == UnitState::Split {
            self.parents.insert(pair.old, pair.new);
        }
        match is_taken {
            true => drop(self.heirs.insert(pair.old, heir)),
            false => db.put_unit(heir),
        }
    }

    /// One whose worker may yet report is moved, so that its news finds the new job. Others are copied.
    async fn take_attempt(
        &mut self,
        transaction: &mut LeaseTransaction<'_>,
        mut attempt: Attempt,
        streams: Streams,
    ) -> Result<()> {
        let index = attempt.index;
        let Some(unit) = self.heirs.get_mut(&index) else { return Ok(()) };
        let is_moved = self.plan.likeness.keeps_attempts
            && attempt.outcome.as_ref().is_none_or(|outcome| outcome.presumed)
            && attempt.volunteer().is_none()
            && unit.lifecycle.heeds(attempt.number);
        let is_its_result = unit.lifecycle.decided_by() == Some(attempt.number);
        if !is_moved {
            let Some(outcome) = &mut attempt.outcome else { return Ok(()) };
            (outcome.presumed, attempt.id) = (false, AttemptId::random_at(attempt.id.millis()));
        }
        let tick = transaction.tick;
        Entry { job: self.new, unit, attempt: &mut attempt, tick }.inherit(&streams);
        if is_moved {
            return self.take_over(transaction, index, &attempt).await;
        }
        if let Some(Ending::Finished { outputs }) = attempt.ending().filter(|_| is_its_result) {
            let blobs = outputs.iter().map(|file| file.sha256);
            transaction.db.use_blobs(attempt.job, Some(attempt.index), BlobPurpose::Result, blobs);
            self.follow_stop_when(index, &attempt, &streams);
        }
        if streams.kept() > 0 {
            transaction.db.put_streams(attempt.id, streams);
        }
        transaction.db.put_attempt(attempt);
        Ok(())
    }

    /// A job that was resumed past a result does not stop at it again, unless the rule is new.
    fn follow_stop_when(&mut self, old_index: UnitIndex, result: &Attempt, streams: &Streams) {
        let (rule, exit_code) =
            (&self.new.spec.stop_when, result.outcome.as_ref().and_then(|it| it.end.exit_code));
        let stops = match *rule == self.old.spec.stop_when {
            true => self.old.progress.stopped_by == Some(old_index),
            false => rule.iter().any(|it| it.is_met_by(exit_code, &streams.stdout, None)),
        };
        self.new.progress.stopped_by =
            self.new.progress.stopped_by.or(stops.then_some(result.index));
    }

    async fn take_over(
        &mut self,
        transaction: &mut LeaseTransaction<'_>,
        old_index: UnitIndex,
        attempt: &Attempt,
    ) -> Result<()> {
        transaction.db.move_attempt(attempt).await?;
        if attempt.ended.is_some() {
            return Ok(());
        }
        let mut left = transaction.db.unit(self.old.id, old_index).await?;
        counters::leave(self.old, &mut left, attempt);
        transaction.db.put_unit(left);
        for (job, sign) in [(&*self.old, -1), (&*self.new, 1)] {
            let cores = sign * i64::from(job.spec.needs.cores);
            transaction.share(&job.spec.project).await?.hold(cores, attempt.charged_from);
        }
        // Its worker may be yet to fetch them.
        let blobs = self.old.spec.common_files().copied();
        transaction.db.use_blobs(self.new.id, None, BlobPurpose::Files, blobs);
        Ok(())
    }

    async fn fill_gaps(&mut self, db: &mut Db) -> Result<()> {
        let gaps = updates::gaps(self.new);
        if gaps.end - gaps.start - self.new.progress.ahead.len() as i64 > MOST_FILLED {
            let advice =
                "add the new values at the end of the first parameter, or submit them as a job";
            return Err(invalid!(
                "over {MOST_FILLED} new units come before those that it keeps; {advice}"
            )
            .into());
        }
        for (count, position) in gaps.enumerate() {
            updates::fill(self.new, position).into_iter().for_each(|unit| db.put_unit(unit));
            if count.is_multiple_of(UNITS_AT_ONCE) {
                db.unload().await?;
            }
        }
        Ok(())
    }
}
