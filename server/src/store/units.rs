//! Units and their results.

use gleaner_protocol::jobs::ResultOrder;
use gleaner_workunits::output::Output;
use gleaner_workunits::{AttemptId, JobId, Name, Span, UnitIndex, VolunteerId};

use super::columns::{Columns, STDOUT};
use super::unit_lists::listed_unit;
use super::{Db, PAGE_BYTES, Row, params};
use crate::error::Result;
use crate::model::{ListedUnit, Outcome, UnitListId, UnitRecord, millis, span};

/// A done or failed unit, with the attempt that decided it.
pub struct ResultRow {
    pub unit: UnitRecord,
    pub outcome: Option<Outcome>,
    pub stdout: Output,
    pub is_a_volunteers: bool,
    pub listed: Option<ListedUnit>,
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
            "SELECT u.*, a.outcome, a.cluster, l.stdout_head, l.stdout_skipped, l.stdout_tail,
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

    /// Waiting units that need at most `time`, those with a checkpoint first.
    pub async fn requeued_units(
        &mut self,
        job: JobId,
        time: Span,
        suspects: bool,
        limit: u32,
    ) -> Result<Vec<UnitRecord>> {
        let select = "SELECT * FROM units
             WHERE job_id = $1 AND state = 'waiting' AND min_time <= $2 AND suspect <= $3
             ORDER BY resumable DESC, unit_index LIMIT $4";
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
            ($which:literal) => {
                concat!(
                    "SELECT * FROM units u WHERE job_id = $1 AND state = 'waiting' AND ", $which, "
                       AND NOT EXISTS (SELECT 1 FROM ballots b WHERE b.job_id = $1
                                       AND b.unit_index = u.unit_index AND b.account_id = $2)
                     ORDER BY resumable DESC, unit_index LIMIT $4"
                )
            };
        }
        let kinds = [
            waiting!("resumable > 0 AND savers LIKE $3"),
            waiting!("savers IS NULL"),
            waiting!(
                "resumable > 0 AND savers NOT LIKE $3 AND NOT EXISTS (SELECT 1 FROM attempts a
                 WHERE a.job_id = $1 AND a.unit_index = u.unit_index AND a.id > $5)"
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

    /// How many waiting units have outlasted a placeholder, and the most time that one of them needs.
    pub async fn overlong_units(&mut self, job: JobId) -> Result<(i64, Span)> {
        let select = "SELECT COUNT(*) AS units, COALESCE(MAX(min_time), 0) AS longest FROM units
             WHERE job_id = $1 AND state = 'waiting' AND min_time > 0";
        let row = self.fetch_one(select, params![job]).await?;
        Ok((row.integer("units")?, span(row.integer("longest")?)))
    }

    pub async fn results(
        &mut self,
        job: JobId,
        unit_list: Option<UnitListId>,
        order: ResultOrder,
        after: i64,
        limit: i64,
    ) -> Result<Vec<ResultRow>> {
        let sql = match order {
            ResultOrder::Commit => results_by!("u.settled"),
            ResultOrder::Index => results_by!("u.unit_index"),
        };
        let select = sql;
        let (mut results, mut bytes) = (Vec::new(), 0);
        let take = |row: Row| {
            let (stdout, listed) = (row.output(STDOUT)?, listed_unit(&row)?);
            bytes += listed.as_ref().map_or(0, ListedUnit::bytes);
            bytes += stdout.kept() + row.optional_text("outcome")?.map_or(0, str::len);
            results.push(ResultRow {
                unit: unit(&row)?,
                outcome: row.json("outcome")?,
                stdout,
                is_a_volunteers: row.optional_word("cluster")? == Some(Name::volunteers()),
                listed,
            });
            Ok(bytes < PAGE_BYTES)
        };
        self.fetch_while(
            select,
            params![job, after, limit, unit_list.map(|unit_list| unit_list.0)],
            take,
        )
        .await
        .map(|()| results)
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
             INSERT INTO units SELECT 1, i, '', '', i, 'done', 1, 0, 0, 0, NULL FROM n";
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
