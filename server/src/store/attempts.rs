//! Attempts, with their outcomes and output.

use gleaner_protocol::jobs::Selection;
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::output::{Output, Streams};
use gleaner_workunits::{AttemptId, JobId, UnitIndex, WorkerId};

use super::columns::{Columns, STDERR, STDOUT};
use super::{Db, PAGE_BYTES, Row, params};
use crate::error::{Error, Result};
use crate::model::{Attempt, span};

/// An attempt that a worker holds, with the state of what it works on.
pub struct OpenAttempt {
    pub attempt: Attempt,
    /// Its unit is done, or its job is over.
    pub pointless: bool,
    pub paused: bool,
    pub suspect: bool,
}

/// A place in a list of attempts: a unit and an attempt's number, or a place among the ended.
pub type AttemptCursor = (i64, i64);

macro_rules! attempt_columns {
    () => {
        "a.id, a.job_id, a.unit_index, a.number, a.worker_id, a.account_id, a.cluster, a.node,
         a.lease_sequence, a.resumed_from, a.started, a.kept, a.safe_tick, a.charged_from,
         a.ended, a.outcome"
    };
}
pub(super) use attempt_columns;

pub(super) fn attempt(row: &Row) -> Result<Attempt> {
    Ok(Attempt {
        id: row.word("id")?,
        job: JobId(row.integer("job_id")?),
        index: UnitIndex(row.integer("unit_index")?),
        number: row.count("number")?,
        worker: row.word("worker_id")?,
        account: row.integer("account_id")?,
        cluster: row.word("cluster")?,
        node: row.word("node")?,
        lease_sequence: row.count("lease_sequence")?,
        resumed_from: row.json("resumed_from")?,
        started: row.flag("started")?,
        kept: span(row.integer("kept")?),
        safe_tick: row.integer("safe_tick")?,
        charged_from: row.integer("charged_from")?,
        ended: row.optional_integer("ended")?,
        outcome: row.json("outcome")?,
    })
}

impl Db {
    /// Absent also if its job is deleted.
    pub async fn attempt(&mut self, id: AttemptId) -> Result<Option<Attempt>> {
        self.preload([id].into_iter()).await?;
        Ok(self.backlog.attempts.get(&id).cloned())
    }

    pub async fn open_attempts(&mut self, worker: WorkerId) -> Result<Vec<OpenAttempt>> {
        let select = concat!(
            "SELECT ",
            attempt_columns!(),
            ", u.state, u.suspect, j.state AS job_state FROM attempts a
             JOIN units u ON u.job_id = a.job_id AND u.unit_index = a.unit_index
             JOIN jobs j ON j.id = a.job_id
             WHERE a.worker_id = $1 AND a.ended IS NULL"
        );
        let rows = self.fetch_all(select, params![worker]).await?;
        let open = |row: &Row| {
            let done = row.optional_text("state")? == Some("done");
            let job: JobState = row.word("job_state")?;
            let (pointless, paused) = (done || job.is_over(), job == JobState::Paused);
            Ok(OpenAttempt {
                attempt: attempt(row)?,
                pointless,
                paused,
                suspect: row.flag("suspect")?,
            })
        };
        rows.iter().map(open).collect()
    }

    pub async fn open_attempts_of(&mut self, job: JobId) -> Result<Vec<Attempt>> {
        let select = concat!(
            "SELECT ",
            attempt_columns!(),
            " FROM attempts a WHERE job_id = $1 AND ended IS NULL"
        );
        self.fetch_all(select, params![job]).await?.iter().map(attempt).collect()
    }

    pub async fn attempt_with_stdout(
        &mut self,
        job: JobId,
        unit: UnitIndex,
        number: u32,
    ) -> Result<(Attempt, Output)> {
        let select = "SELECT * FROM attempts LEFT JOIN logs ON attempt_id = id
             WHERE job_id = $1 AND unit_index = $2 AND number = $3";
        let row = self.fetch_optional(select, params![job, unit, number]).await?;
        let row = row.ok_or_else(|| Error::NotFound(format!("attempt {number} of unit {unit}")))?;
        Ok((attempt(&row)?, row.output(STDOUT)?))
    }

    pub async fn stderr(&mut self, job: JobId, unit: UnitIndex, number: u32) -> Result<Output> {
        let select = "SELECT stderr_head, stderr_skipped, stderr_tail FROM attempts
             JOIN logs ON attempt_id = id WHERE job_id = $1 AND unit_index = $2 AND number = $3";
        let row = self.fetch_optional(select, params![job, unit, number]).await?;
        row.map_or(Ok(Output::default()), |row| row.output(STDERR))
    }

    pub async fn logs(
        &mut self,
        job: JobId,
        unit: Option<UnitIndex>,
        select: Selection,
        after: AttemptCursor,
        limit: i64,
    ) -> Result<Vec<(Attempt, Streams)>> {
        macro_rules! logs {
            ($rest:literal) => {
                concat!(
                    "SELECT * FROM attempts LEFT JOIN logs ON attempt_id = id
                     WHERE job_id = $1 AND unit_index BETWEEN $2 AND $3 AND ",
                    $rest,
                    " LIMIT $6"
                )
            };
        }
        let select = match select {
            Selection::All => logs!("(unit_index, number) > ($4, $5) ORDER BY unit_index, number"),
            Selection::Ended => logs!("(ended, number) > ($4, $5) ORDER BY ended"),
            Selection::Running => {
                logs!(
                    "ended IS NULL AND (unit_index, number) > ($4, $5) ORDER BY unit_index, number"
                )
            }
        };
        let (first, last) = unit.map_or((0, i64::MAX), |unit| (unit.0, unit.0));
        let (mut logs, mut bytes) = (Vec::new(), 0);
        let take = |row: Row| {
            let streams = Streams { stdout: row.output(STDOUT)?, stderr: row.output(STDERR)? };
            bytes += streams.kept() + row.optional_text("outcome")?.map_or(0, str::len);
            logs.push((attempt(&row)?, streams));
            Ok(bytes < PAGE_BYTES)
        };
        let params = params![job, first, last, after.0, after.1, limit];
        self.fetch_while(select, params, take).await.map(|()| logs)
    }
}
