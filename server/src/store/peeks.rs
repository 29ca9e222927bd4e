//! The questions for running attempts' files, and their answers.

use gleaner_protocol::peek::{PeekAnswer, PeekQuestion};
use gleaner_workunits::files::InnerPath;
use gleaner_workunits::{JobId, WorkerId};

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::Attempt;

/// So many answers fit in any request.
const ASKED_AT_ONCE: i64 = 16;

impl Db {
    /// Gives its ticket.
    pub async fn add_peek(&mut self, of: &Attempt, file: &InnerPath, now: i64) -> Result<i64> {
        let insert =
            "INSERT INTO peeks (attempt_id, worker_id, file, asked_at) VALUES ($1, $2, $3, $4)
             RETURNING id";
        let params = params![of.id.to_string(), of.worker, file.as_str(), now];
        self.fetch_one(insert, params).await?.integer("id")
    }

    pub async fn forget_peeks(&mut self, before: i64) -> Result<()> {
        self.execute("DELETE FROM peeks WHERE asked_at < $1", params![before]).await
    }

    /// Takes a worker's answers, and gives what it is still to answer.
    pub async fn exchange_peeks(
        &mut self,
        worker: WorkerId,
        answers: Vec<PeekAnswer>,
    ) -> Result<Vec<PeekQuestion>> {
        for answer in answers {
            let update = "UPDATE peeks SET answer = $3 WHERE id = $1 AND worker_id = $2";
            self.execute(update, params![answer.ticket, worker, json(&answer)?]).await?;
        }
        let select = "SELECT p.* FROM peeks p JOIN attempts a ON a.id = p.attempt_id
             WHERE p.worker_id = $1 AND p.answer IS NULL AND a.ended IS NULL LIMIT $2";
        let question = |row: &Row| {
            let (attempt, file) = (row.word("attempt_id")?, row.word("file")?);
            Ok(PeekQuestion { ticket: row.integer("id")?, attempt, file })
        };
        self.fetch_all(select, params![worker, ASKED_AT_ONCE]).await?.iter().map(question).collect()
    }

    /// Absent if no answer can come any more.
    pub async fn peek(&mut self, job: JobId, ticket: i64) -> Result<Option<Option<PeekAnswer>>> {
        let select = "SELECT p.answer FROM peeks p JOIN attempts a ON a.id = p.attempt_id
             WHERE p.id = $1 AND a.job_id = $2 AND (p.answer IS NOT NULL OR a.ended IS NULL)";
        let row = self.fetch_optional(select, params![ticket, job]).await?;
        row.map(|row| row.json("answer")).transpose()
    }
}
