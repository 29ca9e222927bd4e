//! Cancels single units, and runs them again.

use std::collections::{BTreeMap, BTreeSet};

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Action, JobStatus, UnitsToCancel, UnitsToRetry};
use gleaner_protocol::search::MAX_SAMPLE;
use gleaner_workunits::lifecycle::{Ending, UnitState};
use gleaner_workunits::{JobId, Span, UnitIndex, counted, invalid};

use super::results::check_unit;
use super::transaction::LeaseTransaction;
use super::{Service, job_for};
use crate::error::{Error, Result};
use crate::model::Account;
use crate::rules::rights::Right;

use crate::rules::{control, counters};

const MAX_NAMED: usize = 10_000;
const UNITS_PER_WRITE: usize = 500;
/// Units that have not had their turn are listed among the job's counters.
const MOST_AHEAD: usize = MAX_SAMPLE as usize + MAX_NAMED;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Change {
    Cancel,
    Retry,
    /// Unless this attempt's work has been thrown away already.
    Distrust(u32),
}

fn in_words(units: &BTreeSet<UnitIndex>) -> Option<String> {
    let indices = || Vec::from_iter(units.iter().map(UnitIndex::to_string)).join(", ");
    match units.len() {
        0 => None,
        1 => Some(format!("unit {}", indices())),
        2..=10 => Some(format!("units {}", indices())),
        count => Some(counted(count, "unit")),
    }
}

impl Service {
    /// Refuses them all if one cannot be changed so.
    async fn named_units(
        &self,
        caller: &Account,
        id: JobId,
        units: Vec<UnitIndex>,
        change: Change,
    ) -> Result<BTreeSet<UnitIndex>> {
        let mut db = self.store.read().await?;
        let job = job_for(&mut db, caller, Right::Steer, id).await?;
        if job.spec.mpi.is_some() {
            return Err(
                invalid!("job {id} is an MPI job, which has no units to choose from").into()
            );
        } else if units.len() > MAX_NAMED {
            return Err(invalid!("one request may name at most {MAX_NAMED} units").into());
        }
        for &index in &units {
            check_unit(&job, index)?;
            let unit = db.unit(id, index).await?.lifecycle;
            let why = match unit.state() {
                UnitState::Split => unit.reason().unwrap_or_default(),
                UnitState::Done if change == Change::Cancel => "it is done, and its result stays",
                _ => continue,
            };
            let verb = if change == Change::Cancel { "cancel" } else { "retry" };
            return Err(Error::Conflict(format!("cannot {verb} unit {index}: {why}")));
        }
        Ok(units.into_iter().collect())
    }

    pub async fn cancel_units(
        &self,
        caller: &Account,
        id: JobId,
        UnitsToCancel { units }: UnitsToCancel,
    ) -> Result<JobStatus> {
        let units = self.named_units(caller, id, units, Change::Cancel).await?;
        let detail = in_words(&units).ok_or_else(|| invalid!("no unit is named"))?;
        let changes = Vec::from_iter(units.into_iter().map(|unit| (unit, Change::Cancel)));
        let actor = caller.name.to_string();
        let cancelled = self.transaction(move |transaction| {
            Box::pin(async move {
                if transaction.job(id).await?.progress.ahead.len() + changes.len() > MOST_AHEAD {
                    let why = "too many of its units are cancelled before their turn";
                    return Err(Error::Conflict(format!("{why}; submit a job without them")));
                }
                transaction.db.log(id, &actor, EventKind::Dropped, &detail).await?;
                transaction.change_units(actor, id, changes).await
            })
        });
        cancelled.await?;
        self.status(caller, id, Span::ZERO).await
    }

    pub async fn retry_units(
        &self,
        caller: &Account,
        id: JobId,
        UnitsToRetry { units, node, stopped }: UnitsToRetry,
    ) -> Result<JobStatus> {
        match stopped {
            Some(stopped) if units.is_empty() && node.is_none() => {
                return self.release_node(caller, id, stopped).await;
            }
            Some(_) => {
                return Err(invalid!("`stopped` goes with neither `units` nor `node`").into());
            }
            None => {}
        }
        let units = self.named_units(caller, id, units, Change::Retry).await?;
        let mut changes = BTreeMap::from_iter(units.iter().map(|&unit| (unit, Change::Retry)));
        let mut details = Vec::from_iter(in_words(&units));
        if let Some(node) = node {
            // First, so that no more of its work comes in.
            self.disown_attempts(id, &node).await?;
            let work = self.store.read().await?.work_of_node(id, &node).await?;
            if work.is_empty() {
                let advice = format!("`gleaner logs {id}` names the nodes of its attempts");
                return Err(invalid!("job {id} has never run on a node {node:?}; {advice}").into());
            }
            for unit in work {
                let change = unit.made_by.map(Change::Distrust);
                let change = change.or(unit.has_failed.then_some(Change::Retry));
                changes.extend(change.map(|change| (unit.index, change)));
            }
            details.push(format!("the work of {node}"));
        } else if changes.is_empty() {
            return Err(invalid!("no unit or node is named").into());
        }
        let (changes, mut detail) = (Vec::from_iter(changes), Some(details.join(", and ")));
        let stopper = self.store.read().await?.job(id).await?.progress.stopped_by;
        let stopper = stopper.filter(|unit| changes.iter().any(|it| it.0 == *unit));
        for changes in changes.chunks(UNITS_PER_WRITE).map(<[_]>::to_vec) {
            let (actor, detail) = (caller.name.to_string(), detail.take());
            let retried = self.transaction(move |transaction| {
                Box::pin(async move {
                    if let Some(detail) = detail {
                        transaction.begin_retry(id, stopper).await?;
                        transaction.db.log(id, &actor, EventKind::Retried, &detail).await?;
                    }
                    transaction.change_units(actor, id, changes).await
                })
            });
            retried.await?;
        }
        self.status(caller, id, Span::ZERO).await
    }

    async fn disown_attempts(&self, job: JobId, node: &str) -> Result<()> {
        let attempts = self.store.read().await?.unsettled_on(job, node).await?;
        for attempts in attempts.chunks(UNITS_PER_WRITE).map(<[_]>::to_vec) {
            let disowned = self.transaction(move |transaction| {
                Box::pin(async move {
                    for id in attempts {
                        let Some(attempt) = transaction.db.attempt(id).await? else { continue };
                        if attempt.ended.is_none() && transaction.job(job).await?.spec.in_place {
                            return Err(Error::Conflict(format!(
                                "unit {} may still be at work in place on {}; stop its worker first",
                                attempt.index, attempt.node
                            )));
                        }
                        transaction.amend(attempt, |entry| entry.disown()).await?;
                    }
                    Ok(())
                })
            });
            disowned.await?;
        }
        Ok(())
    }
}

impl LeaseTransaction<'_> {
    /// `stopper` has ended the job, and is among those that run again.
    async fn begin_retry(&mut self, id: JobId, stopper: Option<UnitIndex>) -> Result<()> {
        let progress = &mut self.job(id).await?.progress;
        progress.stopped_by.take_if(|unit| Some(*unit) == stopper);
        control::apply(progress, Action::Retry)
            .map_err(|why| Error::Conflict(format!("cannot retry job {id}: {why}")))?;
        self.db.lift_set_asides(id).await
    }

    async fn change_units(
        &mut self,
        actor: String,
        id: JobId,
        changes: Vec<(UnitIndex, Change)>,
    ) -> Result<()> {
        self.actor = actor;
        let mut voided = BTreeSet::new();
        for (index, change) in changes {
            let changed = self.change_unit(id, index, |job, unit| {
                let before = unit.lifecycle.clone();
                match change {
                    Change::Cancel => counters::cancel(job, unit),
                    // One that has not had its turn needs no row for this.
                    Change::Retry if before.state() == UnitState::Waiting => {}
                    Change::Retry => counters::retry(job, unit),
                    Change::Distrust(number) if before.is_void(number) => {}
                    Change::Distrust(_) => counters::start_over(job, unit),
                }
                let is_void = unit.lifecycle.is_void(before.latest_attempt());
                (before.has_votes() && !unit.lifecycle.has_votes(), is_void)
            });
            let (has_lost_its_votes, is_void) = changed.await?;
            if has_lost_its_votes {
                self.db.remove_votes(id, index).await?;
            }
            // In place, its unit waits for it to end.
            voided.extend((is_void && !self.job(id).await?.spec.in_place).then_some(index));
        }
        for attempt in self.db.open_attempts_of(id).await? {
            if voided.contains(&attempt.index) {
                self.amend(attempt, |entry| entry.presume(Ending::Revoked)).await?;
            }
        }
        Ok(())
    }
}
