//! The log of each job's events, and of the grid's own.

use gleaner_protocol::events::{EventKind, JobEvent};
use gleaner_workunits::JobId;

use super::columns::{Columns, word};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::now;

fn event(row: &Row) -> Result<(i64, JobEvent)> {
    let event = JobEvent {
        at: row.integer("happened_at")? / 1000,
        actor: row.word("actor")?,
        job: row.optional_integer("job_id")?.map(JobId),
        job_name: None,
        kind: row.word("kind")?,
        detail: row.word("detail")?,
    };
    Ok((row.integer("id")?, event))
}

impl Db {
    /// With no job, it is a change to the grid itself.
    pub async fn log(
        &mut self,
        job: impl Into<Option<JobId>>,
        actor: &str,
        kind: EventKind,
        detail: &str,
    ) -> Result<()> {
        let insert = "INSERT INTO events (job_id, happened_at, actor, kind, detail) VALUES ($1, $2, $3, $4, $5)";
        self.execute(
            insert,
            params![job.into().map(|job| job.0), now(), actor, word(&kind)?, detail],
        )
        .await
    }

    /// A restored server gives numbers out again, so only a deletion after `since` counts.
    pub async fn was_deleted(&mut self, job: JobId, since: i64) -> Result<bool> {
        let select = "SELECT 1 FROM events
             WHERE job_id IS NULL AND kind = 'deleted' AND detail = $1 AND happened_at >= $2 LIMIT 1";
        Ok(self.fetch_optional(select, params![format!("job {job}"), since]).await?.is_some())
    }

    /// Each with its place in the log.
    pub async fn events_after(
        &mut self,
        job: JobId,
        after: i64,
        limit: i64,
    ) -> Result<Vec<(i64, JobEvent)>> {
        let select = "SELECT * FROM events WHERE job_id = $1 AND id > $2 ORDER BY id LIMIT $3";
        let rows = self.fetch_all(select, params![job, after, limit]).await?;
        rows.iter().map(event).collect()
    }

    /// Of every job and of the grid, newest first.
    pub async fn events_before(&mut self, before: i64, limit: i64) -> Result<Vec<(i64, JobEvent)>> {
        let select = "SELECT * FROM events WHERE id < $1 ORDER BY id DESC LIMIT $2";
        self.fetch_all(select, params![before, limit]).await?.iter().map(event).collect()
    }

    /// The same from a time on, oldest first.
    pub async fn events_since(
        &mut self,
        time: i64,
        after: i64,
        limit: i64,
    ) -> Result<Vec<(i64, JobEvent)>> {
        let select =
            "SELECT * FROM events WHERE id > $1 AND happened_at >= $2 ORDER BY id LIMIT $3";
        self.fetch_all(select, params![after, time, limit]).await?.iter().map(event).collect()
    }

    /// Oldest first.
    pub async fn latest_events(&mut self, job: JobId, limit: i64) -> Result<Vec<JobEvent>> {
        let select = "SELECT * FROM events WHERE job_id = $1 ORDER BY id DESC LIMIT $2";
        let rows = self.fetch_all(select, params![job, limit]).await?;
        rows.iter().rev().map(|row| Ok(event(row)?.1)).collect()
    }
}
