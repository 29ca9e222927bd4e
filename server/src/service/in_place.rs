//! Keeps two attempts of a unit from overlapping in their author's folder.
//!
//! A lease that expires stops no program. So an attempt in place stays open, and its unit running,
//! until one of these shows that it has ended: its worker's word; the end of its placeholder, and then
//! of the time that the worker's keepers give it; or the word of its user.

use std::collections::BTreeMap;

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{CutOff, JobStatus};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{JobId, Span, counted, invalid};

use super::transaction::LeaseTransaction;
use super::{Service, job_for};
use crate::error::{Error, Result};
use crate::model::{Account, Attempt, Job};
use crate::rules::rights::Right;
use crate::store::Db;

/// For a kill to take effect, and for clocks that run at different rates.
pub const FENCE_MARGIN: Span = Span::from_secs(10);

const MOST_NAMED: usize = 200;

async fn earlier_versions_in_place(db: &mut Db, job: &Job) -> Result<Vec<JobId>> {
    let (mut all, mut origin) = (Vec::new(), job.metadata.origin);
    while let Some(id) = origin.map(|it| it.job)
        && let Some(earlier) = db.job_if_there(id).await?
    {
        all.extend(earlier.spec.in_place.then_some(id));
        origin = earlier.metadata.origin;
    }
    Ok(all)
}

pub async fn has_earlier_attempts(db: &mut Db, job: &Job) -> Result<bool> {
    for version in earlier_versions_in_place(db, job).await? {
        if db.has_open_attempts(version).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn still_at_work(job: JobId) -> Error {
    Error::Conflict(format!(
        "units of job {job} may still be at work in place; `gleaner status {job}` says more"
    ))
}

/// Refuses a second job with the units of one in place, while any version of that may run them.
pub async fn check_at_rest(db: &mut Db, id: JobId) -> Result<()> {
    let (is_in_place, newest) = (db.job(id).await?.spec.in_place, db.newest_version(id).await?);
    let job = db.job(newest).await?;
    let is_at_rest = job.progress.state().is_over()
        && !db.has_open_attempts(newest).await?
        && !has_earlier_attempts(db, &job).await?;
    if is_at_rest || !is_in_place { Ok(()) } else { Err(still_at_work(newest)) }
}

async fn cut_off_attempts(db: &mut Db, job: &Job) -> Result<Vec<(Attempt, bool)>> {
    let (mut versions, mut attempts) =
        (Vec::from_iter(job.spec.in_place.then_some(job.id)), Vec::new());
    if job.progress.awaits_earlier_attempts {
        versions.extend(earlier_versions_in_place(db, job).await?);
    }
    for version in versions {
        attempts.extend(db.cut_off_attempts(version).await?);
    }
    Ok(attempts)
}

pub async fn cut_off(db: &mut Db, job: &Job) -> Result<Vec<CutOff>> {
    let mut counts = BTreeMap::new();
    cut_off_attempts(db, job)
        .await?
        .into_iter()
        .for_each(|(it, fenced)| *counts.entry((it.node, fenced)).or_default() += 1);
    Ok(counts.into_iter().map(|((node, fenced), units)| CutOff { node, units, fenced }).collect())
}

pub async fn warnings(db: &mut Db, job: &Job, cut_off: &[CutOff]) -> Result<Vec<String>> {
    let of_a_node = |CutOff { node, units, fenced }: &CutOff| {
        let step = match fenced {
            true => "they start again in a few minutes".to_owned(),
            false => format!(
                "if you know that nothing runs there, `gleaner retry` with `--stopped {node}` says so"
            ),
        };
        format!(
            "{node} is silent, and {} may still be at work there, in place; {step}",
            counted(*units, "unit")
        )
    };
    let mut warnings = Vec::from_iter(cut_off.iter().take(MOST_NAMED).map(of_a_node));
    if job.spec.runs_once() && job.progress.failed > 0 {
        let failed = db.failed_units(job.id, None, MOST_NAMED as i64).await?;
        let halted = failed.iter().filter(|unit| unit.lifecycle.was_cut_short());
        let halted = Vec::from_iter(halted.map(|unit| unit.index.to_string())).join(", ");
        let more = if job.progress.failed > MOST_NAMED as i64 { " and perhaps more" } else { "" };
        warnings.extend(
            (!halted.is_empty())
                .then(|| format!("stopped halfway, and waiting for `retry`: {halted}{more}")),
        );
    }
    Ok(warnings)
}

impl Service {
    pub(super) async fn release_node(
        &self,
        caller: &Account,
        id: JobId,
        node: String,
    ) -> Result<JobStatus> {
        job_for(&mut self.store.read().await?, caller, Right::Steer, id).await?;
        let actor = caller.name.to_string();
        self.transaction(move |transaction| Box::pin(transaction.release_node(actor, id, node)))
            .await?;
        self.status(caller, id, Span::ZERO).await
    }
}

impl LeaseTransaction<'_> {
    async fn release_node(&mut self, actor: String, id: JobId, node: String) -> Result<()> {
        let job = self.db.job(id).await?;
        let mut attempts = cut_off_attempts(self.db, &job).await?;
        attempts.retain(|(attempt, _)| attempt.node == node);
        if attempts.is_empty() {
            return Err(invalid!("job {id} has no unit in place on a silent node {node:?}").into());
        }
        self.db
            .log(id, &actor, EventKind::Retried, &format!("the units that were cut off on {node}"))
            .await?;
        self.actor = actor;
        for (attempt, _) in attempts {
            self.amend(attempt, |entry| entry.presume(Ending::Lost)).await?;
        }
        Ok(())
    }

    /// For a job in place that an update has replaced. Says whether that can now start.
    pub(super) async fn let_successor_start(&mut self, id: JobId) -> Result<bool> {
        let newest = self.db.newest_version(id).await?;
        let mut job = self.db.job(newest).await?;
        if !job.progress.awaits_earlier_attempts || has_earlier_attempts(self.db, &job).await? {
            return Ok(false);
        }
        job.progress.awaits_earlier_attempts = false;
        super::events::save(self.db, &mut job, &self.actor).await.map(|()| true)
    }
}
