//! Deleting a job. It vanishes in one write; its rows then go a few at a time.

use gleaner_workunits::{Digest, JobId};

use super::columns::Columns;
use super::{Db, params};
use crate::error::Result;

/// In the order that their references allow.
const SHRINKING: [&str; 4] = [
    "DELETE FROM ballots WHERE job_id = $1
       AND unit_index IN (SELECT unit_index FROM ballots WHERE job_id = $1 LIMIT $2)",
    "DELETE FROM attempts WHERE id IN (SELECT id FROM attempts WHERE job_id = $1 LIMIT $2)",
    "DELETE FROM units WHERE job_id = $1
       AND unit_index IN (SELECT unit_index FROM units WHERE job_id = $1 LIMIT $2)",
    "DELETE FROM additions WHERE job_id = $1
       AND idempotency_key IN (SELECT idempotency_key FROM additions WHERE job_id = $1 LIMIT $2)",
];
const LAST: [&str; 8] = [
    "UPDATE loose_blobs SET free_at = 0 WHERE job_id = $1",
    "UPDATE sheets SET expires_at = 0 WHERE id = (SELECT sheet_id FROM jobs WHERE id = $1)",
    "DELETE FROM set_asides WHERE job_id = $1",
    "DELETE FROM events WHERE job_id = $1",
    "DELETE FROM messages WHERE job_id = $1",
    "DELETE FROM gates WHERE job_id = $1",
    "DELETE FROM job_specs WHERE job_id = $1",
    "DELETE FROM jobs WHERE id = $1",
];

impl Db {
    pub async fn hide_job(&mut self, job: JobId) -> Result<()> {
        self.count_as_stored(job, 0).await?;
        let update =
            "UPDATE jobs SET state = 'deleted', wants_workers = 0, wants_cluster = 0, stored = 0,
                             idempotency_key = NULL WHERE id = $1";
        self.execute(update, params![job]).await
    }

    pub async fn hidden_job(&mut self) -> Result<Option<JobId>> {
        let select = "SELECT id FROM jobs WHERE state = 'deleted' LIMIT 1";
        let row = self.fetch_optional(select, params![]).await?;
        row.map(|row| row.integer("id").map(JobId)).transpose()
    }

    /// Removes some of a hidden job's rows, or the job once it has none. Gives the blobs that they used.
    pub async fn shrink_job(&mut self, job: JobId, limit: i64) -> Result<Vec<Digest>> {
        let uses = "DELETE FROM blob_uses WHERE job_id = $1
               AND unit_index IN (SELECT unit_index FROM blob_uses WHERE job_id = $1 LIMIT $2)
             RETURNING sha256";
        let uses = self.fetch_all(uses, params![job, limit]).await?;
        if !uses.is_empty() {
            return uses.iter().map(|row| row.word("sha256")).collect();
        }
        for sql in SHRINKING {
            if self.count_changes(sql, params![job, limit]).await? > 0 {
                return Ok(Vec::new());
            }
        }
        for sql in LAST {
            self.execute(sql, params![job]).await?;
        }
        Ok(Vec::new())
    }
}
