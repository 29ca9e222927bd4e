//! Each job's log of events, and the webhook calls that are still to be made.

use gleaner_protocol::jobs::{EventKind, JobEvent, Notification};
use gleaner_workunits::JobId;

use super::columns::{Columns, json, word};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::now;

pub struct Delivery {
    pub id: i64,
    pub url: String,
    pub body: Notification,
    pub tries: u32,
}

fn event(row: &Row) -> Result<(i64, JobEvent)> {
    let event = JobEvent {
        at: row.integer("happened_at")? / 1000,
        actor: row.word("actor")?,
        job: row.optional_integer("job_id")?.map(JobId),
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

    /// Oldest first.
    pub async fn latest_events(&mut self, job: JobId, limit: i64) -> Result<Vec<JobEvent>> {
        let select = "SELECT * FROM events WHERE job_id = $1 ORDER BY id DESC LIMIT $2";
        let rows = self.fetch_all(select, params![job, limit]).await?;
        rows.iter().rev().map(|row| Ok(event(row)?.1)).collect()
    }

    pub async fn add_delivery(&mut self, url: &str, body: &Notification) -> Result<()> {
        let insert =
            "INSERT INTO deliveries (job_id, url, body, tries, due_at) VALUES ($1, $2, $3, 0, 0)";
        self.execute(insert, params![body.id, url, json(body)?]).await
    }

    pub async fn has_due_deliveries(&mut self, now: i64) -> Result<bool> {
        let select = "SELECT 1 FROM deliveries WHERE due_at <= $1 LIMIT 1";
        Ok(self.fetch_optional(select, params![now]).await?.is_some())
    }

    /// No other replica gets them before `until`.
    pub async fn claim_deliveries(
        &mut self,
        now: i64,
        until: i64,
        limit: i64,
    ) -> Result<Vec<Delivery>> {
        let update = "UPDATE deliveries SET due_at = $2
             WHERE id IN (SELECT id FROM deliveries WHERE due_at <= $1 ORDER BY id LIMIT $3) RETURNING *";
        let rows = self.fetch_all(update, params![now, until, limit]).await?;
        let delivery = |row: &Row| {
            Ok(Delivery {
                id: row.integer("id")?,
                url: row.word("url")?,
                body: row.json("body")?,
                tries: row.count("tries")?,
            })
        };
        rows.iter().map(delivery).collect()
    }

    pub async fn postpone_delivery(&mut self, id: i64, due_at: i64) -> Result<()> {
        let update = "UPDATE deliveries SET tries = tries + 1, due_at = $2 WHERE id = $1";
        self.execute(update, params![id, due_at]).await
    }

    /// Says whether it was still there.
    pub async fn remove_delivery(&mut self, id: i64) -> Result<bool> {
        Ok(self.count_changes("DELETE FROM deliveries WHERE id = $1", params![id]).await? > 0)
    }
}
