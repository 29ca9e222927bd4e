//! Each job's log of events, and the webhook calls that are still to be made.

use gleaner_protocol::jobs::{EventKind, JobEvent, Notification};
use gleaner_workunits::ids::JobId;

use super::columns::{Columns, json, word};
use super::{Db, Row, query};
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
        query("INSERT INTO events (job_id, happened_at, actor, kind, detail) VALUES ($1, $2, $3, $4, $5)")
            .bind(job.into().map(|job| job.0))
            .bind(now())
            .bind(actor)
            .bind(word(&kind)?)
            .bind(detail)
            .execute(self)
            .await?;
        Ok(())
    }

    /// Each with its place in the log.
    pub async fn events_after(
        &mut self,
        job: JobId,
        after: i64,
        limit: i64,
    ) -> Result<Vec<(i64, JobEvent)>> {
        let select =
            query("SELECT * FROM events WHERE job_id = $1 AND id > $2 ORDER BY id LIMIT $3");
        let rows = select.bind(job.0).bind(after).bind(limit).fetch_all(self).await?;
        rows.iter().map(event).collect()
    }

    /// Of every job and of the grid, newest first.
    pub async fn events_before(&mut self, before: i64, limit: i64) -> Result<Vec<(i64, JobEvent)>> {
        let select = query("SELECT * FROM events WHERE id < $1 ORDER BY id DESC LIMIT $2");
        select.bind(before).bind(limit).fetch_all(self).await?.iter().map(event).collect()
    }

    /// Oldest first.
    pub async fn latest_events(&mut self, job: JobId, limit: i64) -> Result<Vec<JobEvent>> {
        let select = query("SELECT * FROM events WHERE job_id = $1 ORDER BY id DESC LIMIT $2");
        let rows = select.bind(job.0).bind(limit).fetch_all(self).await?;
        rows.iter().rev().map(|row| Ok(event(row)?.1)).collect()
    }

    pub async fn add_delivery(&mut self, url: &str, body: &Notification) -> Result<()> {
        query(
            "INSERT INTO deliveries (job_id, url, body, tries, due_at) VALUES ($1, $2, $3, 0, 0)",
        )
        .bind(body.id.0)
        .bind(url)
        .bind(json(body)?)
        .execute(self)
        .await?;
        Ok(())
    }

    pub async fn has_due_deliveries(&mut self, now: i64) -> Result<bool> {
        let select = query("SELECT 1 FROM deliveries WHERE due_at <= $1 LIMIT 1").bind(now);
        Ok(select.fetch_optional(self).await?.is_some())
    }

    /// No other replica gets them before `until`.
    pub async fn claim_deliveries(
        &mut self,
        now: i64,
        until: i64,
        limit: i64,
    ) -> Result<Vec<Delivery>> {
        let update = query(
            "UPDATE deliveries SET due_at = $2
             WHERE id IN (SELECT id FROM deliveries WHERE due_at <= $1 ORDER BY id LIMIT $3) RETURNING *",
        );
        let rows = update.bind(now).bind(until).bind(limit).fetch_all(self).await?;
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
        let update = query("UPDATE deliveries SET tries = tries + 1, due_at = $2 WHERE id = $1");
        update.bind(id).bind(due_at).execute(self).await?;
        Ok(())
    }

    /// Says whether it was still there.
    pub async fn remove_delivery(&mut self, id: i64) -> Result<bool> {
        let done = query("DELETE FROM deliveries WHERE id = $1").bind(id).execute(self).await?;
        Ok(done > 0)
    }
}
