//! Waiting jobs by their project and needs, so that a request reads none that it could not run.

use std::cmp::Reverse;

use gleaner_workunits::job::Needs;
use gleaner_workunits::{JobId, JobSpec, Name, Span};

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::Job;

/// PostgreSQL cannot index a key of much over 2 KiB.
const KEY_BYTES: usize = 2000;

pub struct JobClass {
    key: String,
    pub project: Name,
    /// Each of its jobs needs at least this.
    pub needs: Needs,
}

/// A job's place among those that wait: by priority, and then as submitted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobRank(Reverse<i32>, JobId);

impl JobRank {
    pub const BEFORE_ALL: Self = Self(Reverse(i32::MAX), JobId(-1));

    pub fn of(job: &Job) -> Self {
        Self(Reverse(job.spec.priority), job.id)
    }
}

pub fn key(spec: &JobSpec) -> Result<String> {
    // Rounded down, so that jobs with times of their own share a few classes.
    let power = spec.unbroken_time().duration().as_secs().checked_ilog2();
    let expected_time = power.map(|power| Span::from_secs(1 << power));
    let needs = Needs { expected_time, time_limit: None, ..spec.needs.clone() };
    let key = json(&(&spec.project, &needs))?;
    if key.len() <= KEY_BYTES {
        return Ok(key);
    }
    json(&(&spec.project, Needs { provides: Vec::new(), clusters: Vec::new(), ..needs }))
}

impl Db {
    pub async fn classes_that_want_workers(&mut self) -> Result<Vec<JobClass>> {
        // It skips from class to class in the index, where `DISTINCT` would read every job.
        let select = "WITH RECURSIVE classes (class) AS (
                 SELECT MIN(class) FROM jobs WHERE wants_workers = 1
                 UNION ALL
                 SELECT (SELECT MIN(j.class) FROM jobs j WHERE wants_workers = 1 AND j.class > c.class)
                 FROM classes c WHERE c.class IS NOT NULL)
             SELECT class FROM classes c
             WHERE c.class IS NOT NULL
               AND (SELECT project_id FROM jobs j WHERE wants_workers = 1 AND j.class = c.class LIMIT 1)
                   NOT IN (SELECT id FROM full_projects)";
        let class = |row: &Row| {
            let (project, needs) = row.json("class")?;
            Ok(JobClass { key: row.word("class")?, project, needs })
        };
        self.fetch_all(select, params![]).await?.iter().map(class).collect()
    }

    /// The first of them that rank after `after`, in order.
    pub async fn jobs_that_want_workers(
        &mut self,
        class: &JobClass,
        JobRank(Reverse(priority), id): JobRank,
        limit: u32,
    ) -> Result<Vec<Job>> {
        let select = "SELECT * FROM jobs
             WHERE wants_workers = 1 AND class = $1 AND priority <= $2 AND (priority < $2 OR id > $3)
             ORDER BY priority DESC, id LIMIT $4";
        let rows = self.fetch_all(select, params![&class.key, priority, id, limit]).await?;
        self.with_specs(rows).await
    }
}
