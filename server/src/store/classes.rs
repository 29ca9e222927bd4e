//! Waiting jobs by their project and needs, so that a request reads none that it could not run.

use std::cmp::Reverse;

use gleaner_workunits::job::Needs;
use gleaner_workunits::{JobSpec, Name};

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::Job;

/// The most jobs that compete for one worker. Others follow as these run out.
const COMPETING_JOBS: u32 = 10_000;
/// PostgreSQL cannot index a key of much over 2 KiB.
const KEY_BYTES: usize = 2000;

pub struct JobClass {
    key: String,
    pub project: Name,
    /// Each of its jobs needs at least this.
    pub needs: Needs,
}

pub fn key(spec: &JobSpec) -> Result<String> {
    let needs = Needs { expected_time: None, time_limit: None, ..spec.needs.clone() };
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

    /// By priority, and then as submitted.
    pub async fn jobs_that_want_workers(&mut self, classes: &[JobClass]) -> Result<Vec<Job>> {
        let select = "SELECT * FROM jobs WHERE wants_workers = 1 AND class = $1
             ORDER BY priority DESC, id LIMIT $2";
        let mut jobs = Vec::new();
        for class in classes {
            let rows = self.fetch_all(select, params![&class.key, COMPETING_JOBS]).await?;
            jobs.extend(self.with_specs(rows).await?);
        }
        jobs.sort_by_key(|job| (Reverse(job.spec.priority), job.id));
        jobs.truncate(COMPETING_JOBS as usize);
        Ok(jobs)
    }
}
