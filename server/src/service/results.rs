//! Results and logs, a page at a time.

use gleaner_protocol::jobs::{
    AttemptLog, AttemptsQuery, Page, ResultOrder, ResultsQuery, Selection, UnitResult, UnitUsage,
};
use gleaner_workunits::lifecycle::{Ending, UnitState};
use gleaner_workunits::output::{Output, Streams};
use gleaner_workunits::params::Object;
use gleaner_workunits::{JobId, UnitIndex};

use super::{Service, deadline, job_for, parse_cursor};
use crate::error::{Error, Result};
use crate::model::{Account, Attempt, Job};
use crate::rules::columns;
use crate::rules::rights::Right;
use crate::store::{AttemptCursor, ResultRow};

pub const ROWS_PER_PAGE: i64 = 1000;

fn parse_attempt_cursor(text: &str) -> Result<AttemptCursor> {
    let (major, minor) = text.split_once('.').unwrap_or((text, ""));
    Ok((parse_cursor(major)?, parse_cursor(minor)?))
}

/// An empty cursor means the beginning, so that a client's loop needs no first case.
fn given(cursor: Option<&String>) -> Option<&str> {
    cursor.map(String::as_str).filter(|cursor| !cursor.is_empty())
}

pub fn check_unit(job: &Job, unit: UnitIndex) -> Result<()> {
    job.position(unit)
        .map(drop)
        .ok_or_else(|| Error::NotFound(format!("unit {unit} in job {}", job.id)))
}

impl Service {
    pub async fn results(
        &self,
        caller: &Account,
        job: JobId,
        query: &ResultsQuery,
    ) -> Result<Page<UnitResult>> {
        let after = given(query.after.as_ref()).map_or(Ok(-1), parse_cursor)?;
        let limit =
            query.limit.map_or(ROWS_PER_PAGE, |limit| ROWS_PER_PAGE.min(limit.get().into()));
        let (mut news, deadline) =
            (self.wakeups.new_results.subscribe(), deadline(query.wait.unwrap_or_default()));
        loop {
            let is_over = job_for(&mut self.store.read().await?, caller, Right::See, job)
                .await?
                .progress
                .state()
                .is_over();
            let (items, cursor) = self.rows(job, query.order, after, limit).await?;
            if !items.is_empty() || is_over || !self.woken(&mut news, deadline).await {
                return Ok(Page { items, cursor: cursor.to_string() });
            }
        }
    }

    /// Also gives the place after them.
    pub(super) async fn rows(
        &self,
        job: JobId,
        order: ResultOrder,
        after: i64,
        limit: i64,
    ) -> Result<(Vec<UnitResult>, i64)> {
        let mut db = self.store.read().await?;
        let unit_list = db.job(job).await?.metadata.unit_list;
        let rows = db.results(job, unit_list, order, after, limit).await?;
        // Read after the rows, so that it has the columns of them all.
        let job = db.job(job).await?;
        let last = rows.last().and_then(|row| match order {
            ResultOrder::Commit => row.unit.settled,
            ResultOrder::Index => Some(row.unit.index.0),
        });
        Ok((rows.into_iter().map(|row| unit_result(&job, row)).collect(), last.unwrap_or(after)))
    }

    pub async fn attempts(
        &self,
        caller: &Account,
        job: JobId,
        query: &AttemptsQuery,
    ) -> Result<Page<AttemptLog>> {
        let after = given(query.after.as_ref()).map_or(Ok((-1, 0)), parse_attempt_cursor)?;
        let mut db = self.store.read().await?;
        let seen = job_for(&mut db, caller, Right::See, job).await?;
        query.unit.iter().try_for_each(|&unit| check_unit(&seen, unit))?;
        let units = query.unit.unwrap_or(UnitIndex(0))..=query.unit.unwrap_or(UnitIndex(i64::MAX));
        let rows = db.logs(job, units, query.select, after, ROWS_PER_PAGE).await?;
        let (major, minor) = rows.last().map_or(after, |(attempt, _)| {
            let place = attempt.ended.filter(|_| query.select == Selection::Ended);
            (place.unwrap_or(attempt.index.0), attempt.number.into())
        });
        let items = rows.into_iter().map(|(attempt, streams)| attempt_log(attempt, streams));
        Ok(Page { items: items.collect(), cursor: format!("{major}.{minor}") })
    }
}

pub fn unit_result(job: &Job, row: ResultRow) -> UnitResult {
    let ResultRow { unit, outcome, node, mut stdout, is_a_volunteers, listed, discarded } = row;
    let last_time = outcome.as_ref().map(|outcome| outcome.end.time).unwrap_or_default();
    let is_done = unit.lifecycle.state() == UnitState::Done;
    if is_a_volunteers && !(is_done && job.spec.compare_stdout) {
        // Nobody has confirmed it.
        stdout = Output::default();
    }
    let whole_stdout =
        outcome.as_ref().and_then(|it| it.end.whole_stdout.clone()).filter(|_| is_done);
    let outputs = match outcome.map(|outcome| outcome.end.ending) {
        Some(Ending::Finished { outputs }) if is_done => outputs,
        // What a failed MPI job had written may have cost days.
        _ => unit
            .lifecycle
            .checkpoints()
            .last()
            .filter(|_| job.spec.mpi.is_some())
            .map(|it| it.contents.whole_files())
            .unwrap_or_default(),
    };
    UnitResult {
        index: unit.index,
        params: job.params(&unit, listed),
        state: unit.lifecycle.state(),
        reason: unit.lifecycle.reason().map(str::to_owned),
        exit_code: unit.tally.exit_code,
        stdout: stdout.text(),
        stdout_truncated: stdout.skipped > 0,
        stdout_file: whole_stdout.map(|whole| whole.path),
        fields: if is_done { columns::fields(&stdout) } else { Object::new() },
        attempts: unit.tally.starts,
        resumes: unit.tally.resumes,
        clusters: unit.tally.clusters,
        cpu_seconds: unit.tally.cpu.seconds(),
        usage: UnitUsage {
            wall_seconds: unit.tally.kept.max(last_time).seconds(),
            peak_memory_bytes: unit.tally.peak_memory.map(|size| size.0),
            node,
        },
        job_version: unit.tally.version.unwrap_or(job.version()),
        outputs,
        failure_files: unit.lifecycle.failure_files().clone(),
        discarded_files: discarded,
    }
}

fn attempt_log(attempt: Attempt, streams: Streams) -> AttemptLog {
    AttemptLog {
        index: attempt.index,
        number: attempt.number,
        started: attempt.started,
        resumed: attempt.resumed_from.is_some(),
        outcome: attempt.ending().map(Ending::to_string),
        kept_seconds: attempt.kept.seconds(),
        seconds: attempt.time().seconds(),
        cluster: attempt.cluster,
        node: attempt.node,
        streams,
    }
}
