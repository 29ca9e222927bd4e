//! Results and logs, a page at a time.

use std::collections::BTreeMap;

use gleaner_link::jobs::{
    AttemptLog, AttemptsQuery, Order, Page, ResultsQuery, Selection, UnitResult,
};
use gleaner_workunits::ids::JobId;
use gleaner_workunits::invalid;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Streams;

use super::{Service, require_user};
use crate::error::{Error, Result};
use crate::model::{Account, Attempt};
use crate::store::{AttemptCursor, ResultRow};

const ROWS_PER_PAGE: i64 = 1000;

pub fn parse_cursor(text: &str) -> Result<i64> {
    text.parse().map_err(|_| invalid!("{text:?} is not a cursor from an earlier page").into())
}

fn parse_attempt_cursor(text: &str) -> Result<AttemptCursor> {
    let (major, minor) = text.split_once('.').unwrap_or((text, ""));
    Ok((parse_cursor(major)?, parse_cursor(minor)?))
}

/// An empty cursor means the beginning, so that a client's loop needs no first case.
fn given(cursor: Option<&String>) -> Option<&str> {
    cursor.map(String::as_str).filter(|cursor| !cursor.is_empty())
}

impl Service {
    pub async fn results(
        &self,
        caller: &Account,
        job: JobId,
        query: &ResultsQuery,
    ) -> Result<Page<UnitResult>> {
        require_user(caller)?;
        let after = given(query.after.as_ref()).map_or(Ok(-1), parse_cursor)?;
        let mut db = self.store.read().await?;
        db.job(job).await?;
        let rows = db.results(job, query.order, after, ROWS_PER_PAGE).await?;
        let last = rows.last().and_then(|row| match query.order {
            Order::Commit => row.unit.settled,
            Order::Index => Some(row.unit.index.0),
        });
        let items = rows.into_iter().map(unit_result).collect();
        Ok(Page { items, cursor: last.unwrap_or(after).to_string() })
    }

    pub async fn attempts(
        &self,
        caller: &Account,
        job: JobId,
        query: &AttemptsQuery,
    ) -> Result<Page<AttemptLog>> {
        require_user(caller)?;
        let after = given(query.after.as_ref()).map_or(Ok((-1, 0)), parse_attempt_cursor)?;
        let mut db = self.store.read().await?;
        let spec = db.job(job).await?.spec;
        if let Some(unit) = query.unit.filter(|&unit| !spec.split.range.contains(unit)) {
            return Err(Error::NotFound(format!("unit {unit} in job {job}")));
        }
        let rows = db.logs(job, query.unit, query.select, after, ROWS_PER_PAGE).await?;
        let (major, minor) = rows.last().map_or(after, |(attempt, _)| {
            let place = attempt.ended.filter(|_| query.select == Selection::Ended);
            (place.unwrap_or(attempt.index.0), attempt.number.into())
        });
        let items = rows.into_iter().map(|(attempt, streams)| attempt_log(attempt, streams));
        Ok(Page { items: items.collect(), cursor: format!("{major}.{minor}") })
    }
}

fn unit_result(ResultRow { unit, outcome, stdout }: ResultRow) -> UnitResult {
    let outputs = match outcome.map(|outcome| outcome.end.ending) {
        Some(Ending::Finished { outputs }) => outputs,
        _ => Vec::new(),
    };
    UnitResult {
        index: unit.index,
        params: BTreeMap::new(),
        state: unit.life.state(),
        reason: unit.life.reason().map(str::to_owned),
        exit_code: unit.tally.exit_code,
        stdout: stdout.text(),
        stdout_truncated: stdout.skipped > 0,
        attempts: unit.tally.starts,
        resumes: unit.tally.resumes,
        clusters: unit.tally.clusters,
        cpu_seconds: unit.tally.cpu.seconds(),
        outputs,
    }
}

fn attempt_log(attempt: Attempt, streams: Streams) -> AttemptLog {
    AttemptLog {
        index: attempt.index,
        number: attempt.number,
        resumed: attempt.resumed_from.is_some(),
        outcome: attempt.ending().map(Ending::to_string),
        kept_seconds: attempt.kept.seconds(),
        seconds: attempt.outcome.map_or(0.0, |outcome| outcome.end.time.seconds()),
        cluster: attempt.cluster,
        node: attempt.node,
        streams,
    }
}
