//! Attempts, with their outcomes and output.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use gleaner_protocol::jobs::Selection;
use gleaner_workunits::lifecycle::{Ending, JobState, UnitState};
use gleaner_workunits::output::{Output, Streams};
use gleaner_workunits::{AttemptId, JobId, Name, StoredFile, UnitIndex, WorkerId};

use super::columns::{Columns, STDERR, STDOUT};
use super::{Db, PAGE_BYTES, Row, params};
use crate::error::{Error, Result};
use crate::model::{Attempt, Outcome, UnitRecord, WorkerState, span};

/// An attempt that a worker holds, with the state of what it works on.
pub struct OpenAttempt {
    pub id: AttemptId,
    /// Its unit is closed, or its job is over.
    pub pointless: bool,
    pub paused: bool,
    pub suspect: bool,
}

/// The units of one job that one placeholder holds.
pub struct Holding {
    pub job: JobId,
    pub placeholder: Name,
    pub units: u32,
    /// Their milliseconds since each was last safe.
    pub unsaved: i64,
}

/// What one node has done for a unit.
pub struct NodeWork {
    pub index: UnitIndex,
    /// Its newest attempt there that made a checkpoint, the result or a vote.
    pub made_by: Option<u32>,
    /// The unit has failed, and did so there.
    pub has_failed: bool,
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

    /// Each request of a worker asks this, and a row for each attempt would be most of its cost.
    pub async fn open_attempts(&mut self, worker: WorkerId) -> Result<Vec<OpenAttempt>> {
        let select = "SELECT string_agg(a.id, ' ') AS ids, u.state, u.suspect, j.state AS job_state
             FROM attempts a LEFT JOIN units u ON u.job_id = a.job_id AND u.unit_index = a.unit_index
             LEFT JOIN jobs j ON j.id = a.job_id
             WHERE a.worker_id = $1 AND a.ended IS NULL
             GROUP BY u.state, u.suspect, j.state";
        let mut open = Vec::new();
        for row in self.fetch_all(select, params![worker]).await? {
            if row.optional_text("job_state")? == Some("deleted") {
                continue;
            }
            let (unit, job): (UnitState, JobState) = (row.word("state")?, row.word("job_state")?);
            let (pointless, paused) = (unit.is_closed() || job.is_over(), job == JobState::Paused);
            let suspect = row.flag("suspect")?;
            let ids = row.words::<AttemptId>("ids")?.into_iter();
            open.extend(ids.map(|id| OpenAttempt { id, pointless, paused, suspect }));
        }
        Ok(open)
    }

    /// Less those of deleted jobs.
    pub async fn attempts(&mut self, ids: Vec<AttemptId>) -> Result<Vec<Attempt>> {
        self.preload(ids.iter().copied()).await?;
        let mut found =
            Vec::from_iter(ids.iter().filter_map(|id| self.backlog.attempts.get(id).cloned()));
        found.sort_by_key(|attempt| (attempt.job, attempt.index));
        Ok(found)
    }

    /// Each says whether it is pointless.
    pub async fn attempts_held_by(&mut self, worker: WorkerId) -> Result<Vec<(Attempt, bool)>> {
        let open = self.open_attempts(worker).await?.into_iter();
        let pointless: HashMap<AttemptId, bool> = open.map(|it| (it.id, it.pointless)).collect();
        let attempts = self.attempts(pointless.keys().copied().collect()).await?.into_iter();
        Ok(attempts.map(|attempt @ Attempt { id, .. }| (attempt, pointless[&id])).collect())
    }

    /// Those of a cluster, by job.
    pub async fn holdings(&mut self, account: i64) -> Result<Vec<Holding>> {
        let select = "SELECT a.job_id, w.placeholder, COUNT(*) AS units,
                    CAST(SUM((SELECT tick FROM installation) - a.safe_tick) AS BIGINT) AS unsaved
             FROM workers w CROSS JOIN attempts a
             WHERE w.account_id = $1 AND w.placeholder IS NOT NULL
               AND a.worker_id = w.id AND a.ended IS NULL
             GROUP BY a.job_id, w.placeholder ORDER BY a.job_id";
        let holding = |row: &Row| {
            Ok(Holding {
                job: JobId(row.integer("job_id")?),
                placeholder: row.word("placeholder")?,
                units: row.count("units")?,
                unsaved: row.integer("unsaved")?,
            })
        };
        self.fetch_all(select, params![account]).await?.iter().map(holding).collect()
    }

    pub async fn open_attempts_of(&mut self, job: JobId) -> Result<Vec<Attempt>> {
        let select = concat!(
            "SELECT ",
            attempt_columns!(),
            " FROM attempts a WHERE job_id = $1 AND ended IS NULL"
        );
        self.fetch_all(select, params![job]).await?.iter().map(attempt).collect()
    }

    /// The open ones whose workers are silent. Each says whether a fence will end it.
    pub async fn cut_off_attempts(&mut self, job: JobId) -> Result<Vec<(Attempt, bool)>> {
        let select = concat!(
            "SELECT ",
            attempt_columns!(),
            ", w.state FROM attempts a JOIN workers w ON w.id = a.worker_id
             WHERE a.job_id = $1 AND a.ended IS NULL AND w.state <> 'active'"
        );
        let read = |row: &Row| {
            Ok((attempt(row)?, row.word::<WorkerState>("state")? == WorkerState::Fenced))
        };
        self.fetch_all(select, params![job]).await?.iter().map(read).collect()
    }

    pub async fn has_open_attempts(&mut self, job: JobId) -> Result<bool> {
        let select = "SELECT 1 FROM attempts WHERE job_id = $1 AND ended IS NULL LIMIT 1";
        Ok(self.fetch_optional(select, params![job]).await?.is_some())
    }

    /// The node's attempts that may yet report: those that are open, or whose end was only presumed.
    pub async fn unsettled_on(&mut self, job: JobId, node: &str) -> Result<Vec<AttemptId>> {
        let select = r#"SELECT id FROM attempts WHERE job_id = $1 AND node = $2
             AND (ended IS NULL OR outcome LIKE '%"presumed":true%')"#;
        self.fetch_all(select, params![job, node]).await?.iter().map(|row| row.word("id")).collect()
    }

    /// For each unit that the node has had.
    pub async fn work_of_node(&mut self, job: JobId, node: &str) -> Result<Vec<NodeWork>> {
        let select = "SELECT a.unit_index,
                 MAX(CASE WHEN a.kept > 0 OR b.number = a.number
                            OR (a.number = u.decided_by AND u.state = 'done') THEN a.number END) AS made,
                 COUNT(CASE WHEN a.number = u.decided_by AND u.state = 'failed' THEN 1 END) AS failed
             FROM attempts a JOIN units u ON u.job_id = a.job_id AND u.unit_index = a.unit_index
             LEFT JOIN ballots b
               ON b.job_id = a.job_id AND b.unit_index = a.unit_index AND b.account_id = a.account_id
             WHERE a.job_id = $1 AND a.node = $2 GROUP BY a.unit_index";
        let mut units = Vec::new();
        let take = |row: Row| {
            units.push(NodeWork {
                index: UnitIndex(row.integer("unit_index")?),
                made_by: row.optional_integer("made")?.map(|number| number as u32),
                has_failed: row.flag("failed")?,
            });
            Ok(true)
        };
        self.fetch_while(select, params![job, node], take).await.map(|()| units)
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

    pub(super) async fn discarded_outputs(&mut self, unit: &UnitRecord) -> Result<Vec<StoredFile>> {
        let select = "SELECT number, outcome FROM attempts WHERE job_id = $1 AND unit_index = $2";
        let mut files = Vec::new();
        for row in self.fetch_all(select, params![unit.job, unit.index]).await? {
            let ending = row.json::<Option<Outcome>>("outcome")?.map(|it| it.end.ending);
            if let Some(Ending::Finished { outputs }) = ending
                && unit.lifecycle.is_void(row.count("number")?)
            {
                files.extend(outputs);
            }
        }
        Ok(files)
    }

    /// Gives an attempt, with its output, to the job and the unit that it now names.
    pub async fn move_attempt(&mut self, attempt: &Attempt) -> Result<()> {
        let Attempt { id, job, index, ended, .. } = *attempt;
        let update = "UPDATE attempts SET job_id = $2, unit_index = $3, ended = $4 WHERE id = $1";
        self.execute(update, params![id.to_string(), job, index, ended]).await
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
        units: RangeInclusive<UnitIndex>,
        selection: Selection,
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
        let select = match selection {
            Selection::All => logs!("(unit_index, number) > ($4, $5) ORDER BY unit_index, number"),
            Selection::Ended => logs!("(ended, number) > ($4, $5) ORDER BY ended"),
            Selection::Running => {
                logs!(
                    "ended IS NULL AND (unit_index, number) > ($4, $5) ORDER BY unit_index, number"
                )
            }
        };
        let (mut first, last) = units.into_inner();
        if selection != Selection::Ended {
            // SQLite starts its search at this bound, and not at the cursor.
            first = first.max(UnitIndex(after.0));
        }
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
