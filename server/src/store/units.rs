//! Units and their results.

use std::ops::RangeInclusive;

use gleaner_protocol::jobs::ResultOrder;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Output;
use gleaner_workunits::{AttemptId, JobId, Name, Span, StoredFile, UnitIndex, VolunteerId};

use super::columns::{Columns, STDOUT};
use super::unit_lists::listed_unit;
use super::{Db, PAGE_BYTES, Row, params};
use crate::error::Result;
use crate::model::{Job, ListedUnit, Outcome, UnitListId, UnitRecord, millis, span};

/// A done or failed unit, with the attempt that decided it.
pub struct ResultRow {
    pub unit: UnitRecord,
    pub outcome: Option<Outcome>,
    pub node: Option<String>,
    pub stdout: Output,
    pub is_a_volunteers: bool,
    pub listed: Option<ListedUnit>,
    /// The outputs of its results from before a retry.
    pub discarded: Vec<StoredFile>,
}

impl ResultRow {
    /// Roughly its size in a page.
    pub fn bytes(&self) -> usize {
        let files = match self.outcome.as_ref().map(|outcome| &outcome.end.ending) {
            Some(Ending::Finished { outputs }) => outputs,
            _ => self.unit.lifecycle.failure_files(),
        };
        let files: usize = files.iter().map(|file| file.path.as_str().len() + 128).sum();
        files + self.stdout.kept() + self.listed.as_ref().map_or(0, ListedUnit::bytes)
    }
}

pub(super) fn unit(row: &Row) -> Result<UnitRecord> {
    Ok(UnitRecord {
        job: JobId(row.integer("job_id")?),
        index: UnitIndex(row.integer("unit_index")?),
        lifecycle: row.json("life")?,
        tally: row.json("tally")?,
        settled: row.optional_integer("settled")?,
    })
}

macro_rules! results_by {
    ($column:literal) => {
        concat!(
            "SELECT u.*, a.outcome, a.cluster, a.node, l.stdout_head, l.stdout_skipped, l.stdout_tail,
                    s.cells, s.file
             FROM units u LEFT JOIN attempts a
               ON a.job_id = u.job_id AND a.unit_index = u.unit_index AND a.number = u.decided_by
             LEFT JOIN logs l ON l.attempt_id = a.id
             LEFT JOIN sheet_rows s ON s.sheet_id = $4 AND s.position = u.unit_index
             WHERE u.job_id = $1 AND u.settled IS NOT NULL AND ",
            $column,
            " > $2 ORDER BY ",
            $column,
            " LIMIT $3"
        )
    };
}

impl Db {
    /// One that was never leased has no row, and is new.
    pub async fn unit(&mut self, job: JobId, index: UnitIndex) -> Result<UnitRecord> {
        if let Some(known) = self.backlog.units.get(&(job, index)) {
            return Ok(known.clone());
        }
        let select = "SELECT * FROM units WHERE job_id = $1 AND unit_index = $2";
        let row = self.fetch_optional(select, params![job, index]).await?;
        row.map_or(Ok(UnitRecord::new(job, index)), |row| unit(&row))
    }

    /// Its row in the job's list, if it has one.
    pub async fn params_row(&mut self, job: &Job, unit: &UnitRecord) -> Result<Option<ListedUnit>> {
        match job.listed_units().filter(|_| unit.tally.part.is_none()) {
            Some(unit_list) => self.listed_unit(unit_list, unit.index).await,
            None => Ok(None),
        }
    }

    pub async fn each_unit(&mut self, job: JobId, mut visit: impl FnMut(UnitRecord)) -> Result<()> {
        let take = |row| unit(&row).map(&mut visit).map(|()| true);
        self.fetch_while("SELECT * FROM units WHERE job_id = $1", params![job], take).await
    }

    /// Those that have a row.
    pub async fn units_within(
        &mut self,
        job: JobId,
        indices: RangeInclusive<UnitIndex>,
    ) -> Result<Vec<UnitRecord>> {
        let select = "SELECT * FROM units WHERE job_id = $1 AND unit_index BETWEEN $2 AND $3";
        let rows = self.fetch_all(select, params![job, *indices.start(), *indices.end()]).await?;
        rows.iter().map(unit).collect()
    }

    /// Waiting units that need at most `time`: those with a checkpoint first, and the deferred last.
    pub async fn requeued_units(
        &mut self,
        job: JobId,
        time: Span,
        suspects: bool,
        limit: u32,
    ) -> Result<Vec<UnitRecord>> {
        let select = "SELECT * FROM units
             WHERE job_id = $1 AND state = 'waiting' AND min_time <= $2 AND suspect <= $3
             ORDER BY deferral, resumable DESC, unit_index LIMIT $4";
        let rows = self.fetch_all(select, params![job, millis(time), suspects, limit]).await?;
        rows.iter().map(unit).collect()
    }

    /// Waiting units on which a volunteer has cast no vote, first those with their own checkpoint.
    /// Those that only others have begun are left for them, if they were leased after `left_since`.
    pub async fn units_for_a_volunteer(
        &mut self,
        job: JobId,
        volunteer: VolunteerId,
        left_since: Option<i64>,
        limit: u32,
    ) -> Result<Vec<UnitRecord>> {
        macro_rules! waiting {
            ($which:literal, $first:literal) => {
                concat!(
                    "SELECT * FROM units u WHERE job_id = $1 AND state = 'waiting' AND ", $which, "
                       AND NOT EXISTS (SELECT 1 FROM ballots b WHERE b.job_id = $1
                                       AND b.unit_index = u.unit_index AND b.account_id = $2)
                     ORDER BY ", $first, "resumable DESC, unit_index LIMIT $4"
                )
            };
        }
        let kinds = [
            waiting!("resumable > 0 AND savers LIKE $3", ""),
            waiting!("savers IS NULL", "deferral, "),
            waiting!(
                "resumable > 0 AND savers NOT LIKE $3 AND NOT EXISTS (SELECT 1 FROM attempts a
                 WHERE a.job_id = $1 AND a.unit_index = u.unit_index AND a.id > $5)",
                ""
            ),
        ];
        let newer = left_since.map(|time| AttemptId::random_at(time).to_string());
        let mut units = Vec::new();
        for sql in kinds {
            let (saver, room) = (format!("%<{volunteer}>%"), i64::from(limit) - units.len() as i64);
            let rows =
                self.fetch_all(sql, params![job, volunteer, saver, room, newer.clone()]).await?;
            units.extend(rows.iter().map(unit).collect::<Result<Vec<_>>>()?);
        }
        Ok(units)
    }

    /// In index order.
    pub async fn failed_units(
        &mut self,
        job: JobId,
        after: Option<UnitIndex>,
        limit: i64,
    ) -> Result<Vec<UnitRecord>> {
        let select = "SELECT * FROM units WHERE job_id = $1 AND unit_index IN (
                 SELECT unit_index FROM units
                 WHERE job_id = $1 AND state = 'failed' AND unit_index > $2
                 ORDER BY unit_index LIMIT $3
             ) ORDER BY unit_index";
        let rows =
            self.fetch_all(select, params![job, after.map_or(-1, |index| index.0), limit]).await?;
        rows.iter().map(unit).collect()
    }

    /// The waiting units that are known to need some time in one piece: how many, and the most that
    /// one of them needs. Those in one group need at least half of that.
    pub async fn overlong_units(&mut self, job: JobId) -> Result<Vec<(i64, Span)>> {
        let select = "SELECT COUNT(*) AS units, MAX(min_time) AS longest FROM units
             WHERE job_id = $1 AND state = 'waiting' AND min_time > 0
             GROUP BY min_time / 60000 ORDER BY longest DESC";
        let mut groups: Vec<(i64, Span)> = Vec::new();
        for row in self.fetch_all(select, params![job]).await? {
            let (units, longest) = (row.integer("units")?, span(row.integer("longest")?));
            match groups.last_mut().filter(|group| longest + longest >= group.1) {
                Some(group) => group.0 += units,
                None => groups.push((units, longest)),
            }
        }
        Ok(groups)
    }

    pub async fn results(
        &mut self,
        job: JobId,
        unit_list: Option<UnitListId>,
        order: ResultOrder,
        after: i64,
        limit: i64,
    ) -> Result<Vec<ResultRow>> {
        let select = match order {
            ResultOrder::Commit => results_by!("u.settled"),
            ResultOrder::Index => results_by!("u.unit_index"),
        };

        let (mut results, mut bytes) = (Vec::new(), 0);
        let take = |row: Row| {
            let result = ResultRow {
                unit: unit(&row)?,
                outcome: row.json("outcome")?,
                node: row.optional_word("node")?,
                stdout: row.output(STDOUT)?,
                is_a_volunteers: row.optional_word("cluster")? == Some(Name::volunteers()),
                listed: listed_unit(&row)?,
                discarded: Vec::new(),
            };
            bytes += result.bytes();
            results.push(result);
            Ok(bytes < PAGE_BYTES)
        };
        let params = params![job, after, limit, unit_list.map(|unit_list| unit_list.0)];
        self.fetch_while(select, params, take).await?;
        for row in results.iter_mut().filter(|row| row.unit.lifecycle.has_started_over()) {
            row.discarded = self.discarded_outputs(&row.unit).await?;
        }
        Ok(results)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::super::{Connection, Store};
    use super::*;

    #[tokio::test]
    async fn questions_about_unfinished_units_pass_over_the_finished() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::sqlite(&folder.path().join("db")).await.unwrap();
        let fill = "WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT 5000)
             INSERT INTO units SELECT 1, i, '', '', i, 'done', 1, 0, 0, 0, NULL, 0 FROM n";
        assert_eq!(
            store.write(|db| Box::pin(db.count_changes(fill, params![]))).await.unwrap(),
            5000
        );

        let (mut db, steps) = (store.read().await.unwrap(), Arc::new(AtomicU32::new(0)));
        let Connection::Sqlite(sqlite) = &mut db.connection else { unreachable!() };
        let counted = steps.clone();
        let count = move || counted.fetch_add(1, Ordering::Relaxed) < u32::MAX;
        sqlite.lock_handle().await.unwrap().set_progress_handler(1, count);

        db.overlong_units(JobId(1)).await.unwrap();
        db.failed_units(JobId(1), None, 10).await.unwrap();
        db.requeued_units(JobId(1), span(1), true, 10).await.unwrap();
        db.units_for_a_volunteer(JobId(1), VolunteerId(1), Some(0), 10).await.unwrap();
        let steps = steps.load(Ordering::Relaxed);
        assert!((1..5000).contains(&steps), "SQLite took {steps} steps");
    }
}
