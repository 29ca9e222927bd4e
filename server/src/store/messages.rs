//! The webhook calls and alerts that are still to be sent.

use gleaner_workunits::JobId;
use serde::Serialize;

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::Result;

pub struct Message {
    pub id: i64,
    /// Absent for an alert.
    pub job: Option<JobId>,
    pub address: String,
    pub body: serde_json::Value,
    pub tries: u32,
}

impl Db {
    pub async fn add_message(
        &mut self,
        job: Option<JobId>,
        address: &str,
        body: &impl Serialize,
    ) -> Result<()> {
        let insert =
            "INSERT INTO messages (job_id, address, body, tries, due_at) VALUES ($1, $2, $3, 0, 0)";
        self.execute(insert, params![job.map(|job| job.0), address, json(body)?]).await
    }

    pub async fn has_due_messages(&mut self, now: i64) -> Result<bool> {
        let select = "SELECT 1 FROM messages WHERE due_at <= $1 LIMIT 1";
        Ok(self.fetch_optional(select, params![now]).await?.is_some())
    }

    /// No other replica gets them before `until`.
    pub async fn claim_messages(
        &mut self,
        now: i64,
        until: i64,
        limit: i64,
    ) -> Result<Vec<Message>> {
        let update = "UPDATE messages SET due_at = $2
             WHERE id IN (SELECT id FROM messages WHERE due_at <= $1 ORDER BY id LIMIT $3) RETURNING *";
        let message = |row: &Row| {
            Ok(Message {
                id: row.integer("id")?,
                job: row.optional_integer("job_id")?.map(JobId),
                address: row.word("address")?,
                body: row.json("body")?,
                tries: row.count("tries")?,
            })
        };
        self.fetch_all(update, params![now, until, limit]).await?.iter().map(message).collect()
    }

    pub async fn postpone_message(&mut self, id: i64, due_at: i64) -> Result<()> {
        let update = "UPDATE messages SET tries = tries + 1, due_at = $2 WHERE id = $1";
        self.execute(update, params![id, due_at]).await
    }

    /// Says whether it was still there.
    pub async fn remove_message(&mut self, id: i64) -> Result<bool> {
        Ok(self.count_changes("DELETE FROM messages WHERE id = $1", params![id]).await? > 0)
    }
}
