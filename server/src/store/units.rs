//! Units and their results.

use futures_util::TryStreamExt;
use gleaner_link::jobs::Order;
use gleaner_workunits::ids::{JobId, UnitIndex};
use gleaner_workunits::output::Output;
use gleaner_workunits::quantity::Span;
use sqlx::query;

use super::columns::{Columns, json};
use super::sheets::sheet_row;
use super::{Db, PAGE_BYTES, Row};
use crate::error::Result;
use crate::model::{Outcome, SheetId, SheetRow, UnitRecord, millis, span};

/// A done or failed unit, with the attempt that decided it.
pub struct ResultRow {
    pub unit: UnitRecord,
    pub outcome: Option<Outcome>,
    pub stdout: Output,
    pub listed: Option<SheetRow>,
}

fn unit(row: &Row) -> Result<UnitRecord> {
    Ok(UnitRecord {
        job: JobId(row.integer("job_id")?),
        index: UnitIndex(row.integer("unit_index")?),
        life: row.json("life")?,
        tally: row.json("tally")?,
        settled: row.optional_integer("settled")?,
    })
}

macro_rules! results_by {
    ($column:literal) => {
        concat!(
            "SELECT u.*, a.outcome, a.stdout_head, a.stdout_skipped, a.stdout_tail, s.cells, s.file
             FROM units u JOIN attempts a
               ON a.job_id = u.job_id AND a.unit_index = u.unit_index AND a.number = u.decided_by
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
        let row = query("SELECT * FROM units WHERE job_id = $1 AND unit_index = $2")
            .bind(job.0)
            .bind(index.0)
            .fetch_optional(&mut *self.connection)
            .await?;
        row.map_or(Ok(UnitRecord::new(job, index)), |row| unit(&row))
    }

    pub async fn put_unit(&mut self, unit: &UnitRecord) -> Result<()> {
        query(
            "INSERT INTO units (job_id, unit_index, life, tally, settled, state, decided_by,
                                resumable, suspect, min_time)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
             ON CONFLICT (job_id, unit_index) DO UPDATE
             SET life = $3, tally = $4, settled = $5, state = $6, decided_by = $7,
                 resumable = $8, suspect = $9, min_time = $10",
        )
        .bind(unit.job.0)
        .bind(unit.index.0)
        .bind(json(&unit.life)?)
        .bind(json(&unit.tally)?)
        .bind(unit.settled)
        .bind(unit.life.state().as_str())
        .bind(unit.life.decided_by().map(i64::from))
        .bind(i64::from(!unit.life.checkpoints().is_empty()))
        .bind(i64::from(unit.life.is_suspect()))
        .bind(millis(unit.life.min_time()))
        .execute(&mut *self.connection)
        .await?;
        Ok(())
    }

    /// Waiting units that need at most `time`, those with a checkpoint first.
    pub async fn requeued_units(
        &mut self,
        job: JobId,
        time: Span,
        suspects: bool,
        limit: u32,
    ) -> Result<Vec<UnitRecord>> {
        let rows = query(
            "SELECT * FROM units
             WHERE job_id = $1 AND state = 'waiting' AND min_time <= $2 AND suspect <= $3
             ORDER BY resumable DESC, unit_index LIMIT $4",
        )
        .bind(job.0)
        .bind(millis(time))
        .bind(i64::from(suspects))
        .bind(i64::from(limit))
        .fetch_all(&mut *self.connection)
        .await?;
        rows.iter().map(unit).collect()
    }

    /// In index order.
    pub async fn failed_units(
        &mut self,
        job: JobId,
        after: Option<UnitIndex>,
        limit: i64,
    ) -> Result<Vec<UnitRecord>> {
        let rows = query(
            "SELECT * FROM units WHERE job_id = $1 AND state = 'failed' AND unit_index > $2
             ORDER BY unit_index LIMIT $3",
        )
        .bind(job.0)
        .bind(after.map_or(-1, |index| index.0))
        .bind(limit)
        .fetch_all(&mut *self.connection)
        .await?;
        rows.iter().map(unit).collect()
    }

    /// How many waiting units have outlasted a placeholder, and the most time that one of them needs.
    pub async fn overlong_units(&mut self, job: JobId) -> Result<(i64, Span)> {
        let row = query(
            "SELECT COUNT(*) AS units, COALESCE(MAX(min_time), 0) AS longest FROM units
             WHERE job_id = $1 AND state = 'waiting' AND min_time > 0",
        )
        .bind(job.0)
        .fetch_one(&mut *self.connection)
        .await?;
        Ok((row.integer("units")?, span(row.integer("longest")?)))
    }

    pub async fn results(
        &mut self,
        job: JobId,
        sheet: Option<SheetId>,
        order: Order,
        after: i64,
        limit: i64,
    ) -> Result<Vec<ResultRow>> {
        let sql = match order {
            Order::Commit => results_by!("u.settled"),
            Order::Index => results_by!("u.unit_index"),
        };
        let select = query(sql).bind(job.0).bind(after).bind(limit);
        let mut rows = select.bind(sheet.map(|sheet| sheet.0)).fetch(&mut *self.connection);
        let (mut results, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some(row) = rows.try_next().await?
        {
            let (stdout, listed) = (row.output("stdout")?, sheet_row(&row)?);
            bytes += listed.as_ref().map_or(0, SheetRow::bytes);
            bytes += stdout.kept() + row.optional_text("outcome")?.map_or(0, str::len);
            results.push(ResultRow {
                unit: unit(&row)?,
                outcome: row.json("outcome")?,
                stdout,
                listed,
            });
        }
        Ok(results)
    }
}
