//! Volunteers, and their votes in the table `ballots`.

use gleaner_workunits::{AttemptId, JobId, Name, Span, UnitIndex, VolunteerId};

use super::columns::Columns;
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::{Attempt, Outcome, span};
use crate::rules::quorum::{Volunteer, Vote};

macro_rules! volunteers {
    ($rest:literal) => {
        concat!(
            "SELECT v.*, c.name, c.disabled FROM volunteers v
             JOIN accounts c ON c.id = v.account_id ",
            $rest
        )
    };
}

fn volunteer(row: &Row) -> Result<Volunteer> {
    Ok(Volunteer {
        id: VolunteerId(row.integer("account_id")?),
        name: row.word("name")?,
        disabled: row.flag("disabled")?,
        agreed: row.integer("agreed")?,
        disagreed: row.integer("disagreed")?,
        credit: row.integer("credit")?,
        doubt: row.integer("doubt")?,
    })
}

impl Db {
    pub async fn add_volunteer(&mut self, account: i64) -> Result<()> {
        let insert = "INSERT INTO volunteers (account_id) VALUES ($1)";
        self.execute(insert, params![account]).await
    }

    pub async fn volunteer(&mut self, id: VolunteerId) -> Result<Volunteer> {
        volunteer(&self.fetch_one(volunteers!("WHERE c.id = $1"), params![id]).await?)
    }

    pub async fn volunteers(&mut self) -> Result<Vec<Volunteer>> {
        self.fetch_all(volunteers!(""), params![]).await?.iter().map(volunteer).collect()
    }

    pub async fn put_volunteer(&mut self, volunteer: &Volunteer) -> Result<()> {
        let Volunteer { id, disabled, agreed, disagreed, credit, doubt, .. } = *volunteer;
        let update = "UPDATE volunteers SET agreed = $2, disagreed = $3, credit = $4, doubt = $5
             WHERE account_id = $1";
        self.execute(update, params![id, agreed, disagreed, credit, doubt]).await?;
        let update = "UPDATE accounts SET disabled = $2 WHERE id = $1";
        self.execute(update, params![id, disabled]).await
    }

    pub async fn projects_for_volunteers(&mut self) -> Result<Vec<Name>> {
        let select = "SELECT name FROM projects WHERE volunteers = 1";
        let rows = self.fetch_all(select, params![]).await?;
        rows.iter().map(|row| row.word("name")).collect()
    }

    /// The time that the same account's earlier attempts put into checkpoints of the unit, and its
    /// first attempt.
    pub async fn kept_before(&mut self, attempt: &Attempt) -> Result<(Span, AttemptId)> {
        let select = "SELECT CAST(SUM(kept) AS BIGINT) AS kept, MIN(id) AS first FROM attempts
             WHERE job_id = $1 AND unit_index = $2 AND number < $3 AND account_id = $4";
        let Attempt { job, index, number, account, .. } = *attempt;
        let row = self.fetch_one(select, params![job, index, number, account]).await?;
        let kept = span(row.optional_integer("kept")?.unwrap_or(0));
        Ok((kept, row.optional_word("first")?.unwrap_or(attempt.id)))
    }

    /// A volunteer's first vote on a unit stands. Any has the unit reviewed.
    pub async fn cast_vote(&mut self, attempt: &Attempt, core_time: i64) -> Result<()> {
        let insert = "INSERT INTO ballots (job_id, unit_index, account_id, number, core_time, judged, review_at)
             VALUES ($1, $2, $3, $4, $5, 0, 0)
             ON CONFLICT (job_id, unit_index, account_id) DO UPDATE SET review_at = 0";
        let Attempt { job, index, number, account, .. } = *attempt;
        self.execute(insert, params![job, index, account, number, core_time]).await
    }

    /// Oldest first.
    pub async fn votes(&mut self, job: JobId, unit: UnitIndex) -> Result<Vec<Vote>> {
        let select = "SELECT v.*, c.name, c.disabled, b.number, b.core_time, b.judged, a.outcome
             FROM ballots b JOIN volunteers v ON v.account_id = b.account_id
             JOIN accounts c ON c.id = b.account_id
             JOIN attempts a
               ON a.job_id = b.job_id AND a.unit_index = b.unit_index AND a.number = b.number
             WHERE b.job_id = $1 AND b.unit_index = $2 ORDER BY b.number";
        let vote = |row: &Row| {
            Ok(Vote {
                volunteer: volunteer(row)?,
                number: row.count("number")?,
                end: row.json::<Outcome>("outcome")?.end,
                core_time: row.integer("core_time")?,
                is_judged: row.flag("judged")?,
            })
        };
        self.fetch_all(select, params![job, unit]).await?.iter().map(vote).collect()
    }

    /// With no time, the unit needs no review.
    pub async fn set_review(&mut self, job: JobId, unit: UnitIndex, at: Option<i64>) -> Result<()> {
        let update = "UPDATE ballots SET review_at = $3 WHERE job_id = $1 AND unit_index = $2";
        self.execute(update, params![job, unit, at]).await
    }

    pub async fn review_votes_of(&mut self, volunteer: VolunteerId) -> Result<()> {
        let update = "UPDATE ballots SET review_at = 0 WHERE account_id = $1 AND judged = 0";
        self.execute(update, params![volunteer]).await
    }

    pub async fn mark_judged(&mut self, job: JobId, unit: UnitIndex) -> Result<()> {
        let update = "UPDATE ballots SET judged = 1 WHERE job_id = $1 AND unit_index = $2";
        self.execute(update, params![job, unit]).await
    }

    pub async fn remove_votes(&mut self, job: JobId, unit: UnitIndex) -> Result<()> {
        let delete = "DELETE FROM ballots WHERE job_id = $1 AND unit_index = $2";
        self.execute(delete, params![job, unit]).await
    }

    /// A unit may be named more than once.
    pub async fn due_reviews(&mut self, now: i64, limit: i64) -> Result<Vec<(JobId, UnitIndex)>> {
        let select = "SELECT job_id, unit_index FROM ballots
             WHERE review_at <= $1 AND job_id NOT IN (SELECT id FROM jobs WHERE state = 'deleted')
             ORDER BY review_at LIMIT $2";
        let unit =
            |row: &Row| Ok((JobId(row.integer("job_id")?), UnitIndex(row.integer("unit_index")?)));
        self.fetch_all(select, params![now, limit]).await?.iter().map(unit).collect()
    }
}
