//! Pausing, resuming, cancelling, closing, retrying and deleting jobs.

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Action, JobStatus};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{JobId, Name, Span, UnitIndex};

use super::transaction::LeaseTransaction;
use super::{Service, events, in_place, job_for, mpi};
use crate::error::{Error, Result};
use crate::model::{Account, Job};
use crate::rules::rights::Right;
use crate::rules::{control, counters};
use crate::store::Db;

const RETRIED_PER_WRITE: i64 = 500;

impl Service {
    pub async fn act(&self, caller: &Account, id: JobId, action: Action) -> Result<JobStatus> {
        let right = if action == Action::Close { Right::Work } else { Right::Steer };
        job_for(&mut self.store.read().await?, caller, right, id).await?;
        let mut retried = None;
        loop {
            let write = || {
                let actor = caller.name.to_string();
                self.store.write(move |db| Box::pin(step(db, actor, id, action, retried)))
            };
            retried = match action {
                Action::Cancel => self.with_the_reserve(write).await?,
                _ => write().await?,
            };
            self.wakeups.wake_all();
            if retried.is_none() {
                return self.status(caller, id, Span::ZERO).await;
            }
        }
    }

    /// Returns once the blobs that only this job used are gone.
    pub async fn delete(&self, caller: &Account, id: JobId) -> Result<()> {
        job_for(&mut self.store.read().await?, caller, Right::Work, id).await?;
        let hide = || {
            let actor = caller.name.clone();
            self.transaction(move |transaction| Box::pin(transaction.hide(id, actor)))
        };
        self.with_the_reserve(hide).await?;
        self.wakeups.wake_all();
        self.with_the_reserve(|| self.sweep()).await
    }
}

/// A retry takes several steps. Each gives the last unit that it dealt with.
async fn step(
    db: &mut Db,
    actor: String,
    id: JobId,
    action: Action,
    after: Option<UnitIndex>,
) -> Result<Option<UnitIndex>> {
    let (mut job, mut last) = (db.job(id).await?, None);
    if after.is_none() {
        let refusal = |why| Error::Conflict(format!("cannot {} job {id}: {why}", action.as_str()));
        if let Some(event) = control::apply(&mut job.progress, action).map_err(refusal)? {
            db.log(id, &actor, event, "").await?;
        }
        if matches!(action, Action::Retry | Action::Resume) {
            // Its user believes that the cause has gone.
            db.lift_set_asides(id).await?;
            job.metadata.refusals.clear();
        }
    }
    if action == Action::Retry && !job.progress.is_cut_short() {
        for mut unit in db.failed_units(id, after, RETRIED_PER_WRITE).await? {
            if unit.lifecycle.has_votes() {
                db.remove_votes(id, unit.index).await?;
            }
            counters::retry(&mut job, &mut unit);
            last = Some(unit.index);
            db.put_unit(unit);
        }
    }
    mpi::settle_if_cancelled(db, &mut job).await?;
    if job.progress.state().is_over() {
        db.remove_dependencies(id).await?;
    }
    events::save(db, &mut job, &actor).await?;
    Ok(last)
}

impl LeaseTransaction<'_> {
    async fn hide(&mut self, id: JobId, actor: Name) -> Result<()> {
        let Job { spec, progress, .. } = self.db.job(id).await?;
        if !control::may_be_deleted(&progress) {
            return Err(Error::Conflict(format!("job {id} is under way; cancel it first")));
        } else if spec.in_place && self.db.has_open_attempts(id).await? {
            return Err(in_place::still_at_work(id));
        }
        if let Some(later) = self.db.later_jobs(id).await?.first() {
            return Err(Error::Conflict(format!(
                "job {later} waits for job {id}; cancel job {later} first"
            )));
        }
        for attempt in self.db.open_attempts_of(id).await? {
            self.amend(attempt, |entry| entry.presume(Ending::Revoked)).await?;
        }
        self.write_counters().await?;
        self.join_versions_around(id).await?;
        self.db.remove_dependencies(id).await?;
        self.db.log(None, actor.as_str(), EventKind::Deleted, &format!("job {id}")).await?;
        self.db.hide_job(id).await
    }
}
