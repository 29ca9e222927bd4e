//! Jobs and their counters.

use std::sync::Arc;

use gleaner_protocol::jobs::JobFilter;
use gleaner_workunits::{Digest, JobId, JobSpec, Name};

use super::columns::{Columns, json};
use super::{Db, Row, classes, params};
use crate::error::{Error, Result};
use crate::model::{Account, Job, Progress};

pub const CACHED_SPECS: usize = 1024;
/// The most MPI jobs that compete for clusters at one time. Others follow as these are placed.
const PLACED_JOBS: i64 = 500;
/// The most jobs that are checked for a stall at one time.
const WATCHED_JOBS: i64 = 500;

/// Parsed specs by their digest, which unlike a job's id can never come to mean another spec.
pub type SpecCache = quick_cache::sync::Cache<Digest, Arc<JobSpec>>;

impl Db {
    pub async fn add_job(
        &mut self,
        spec: &JobSpec,
        project: i64,
        author: &Account,
        key: Option<&str>,
        now: i64,
    ) -> Result<JobId> {
        let text = json(spec)?;
        let insert =
            "INSERT INTO jobs (project_id, account_id, idempotency_key, created_at, priority,
                               spec_sha256, class, layout, progress, state, wants_workers)
             VALUES ($1, $2, $3, $4, $5, $6, $7, '{}', '{}', 'waiting', 0) RETURNING id";
        let (digest, class) = (Digest::of(&text), classes::key(spec)?);
        let values = params![project, author.id, key, now, spec.priority, digest, class];
        let id = self.fetch_one(insert, values).await?.integer("id")?;
        let insert = "INSERT INTO job_specs (job_id, spec) VALUES ($1, $2)";
        self.execute(insert, params![id, text]).await?;
        Ok(JobId(id))
    }

    pub async fn put_job(&mut self, job: &Job) -> Result<()> {
        let Job { id, metadata, progress, .. } = job;
        self.count_as_stored(*id, job.stored()).await?;
        let update = "UPDATE jobs SET layout = $2, progress = $3, sheet_id = $4, state = $5, wants_workers = $6,
                             wants_cluster = $7, stored = $8, quiet_since = $9
             WHERE id = $1";
        self.execute(
            update,
            params![
                *id,
                json(metadata)?,
                json(progress)?,
                metadata.unit_list.map(|unit_list| unit_list.0),
                progress.state().as_str(),
                progress.wants_workers(),
                progress.wants_a_cluster(),
                job.stored(),
                progress.quiet_since
            ],
        )
        .await
    }

    pub async fn job(&mut self, id: JobId) -> Result<Job> {
        self.job_if_there(id).await?.ok_or_else(|| Error::NotFound(format!("job {id}")))
    }

    pub async fn job_if_there(&mut self, id: JobId) -> Result<Option<Job>> {
        let select = "SELECT * FROM jobs WHERE id = $1 AND state <> 'deleted'";
        let rows = self.fetch_all(select, params![id]).await?;
        Ok(self.with_specs(rows).await?.pop())
    }

    /// The latest update of a job that is still there, or else the job itself.
    pub async fn newest_version(&mut self, id: JobId) -> Result<JobId> {
        let (mut newest, mut next) = (id, Some(id));
        while let Some(id) = next
            && let Some(job) = self.job_if_there(id).await?
        {
            (newest, next) = (id, job.progress.successor);
        }
        Ok(newest)
    }

    pub async fn job_with_key(&mut self, author: &Account, key: &str) -> Result<Option<Job>> {
        let select = "SELECT * FROM jobs WHERE account_id = $1 AND idempotency_key = $2";
        let rows = self.fetch_all(select, params![author.id, key]).await?;
        Ok(self.with_specs(rows).await?.pop())
    }

    /// Newest first. With a `member`, only the jobs of that account's projects.
    pub async fn jobs_before(
        &mut self,
        id: i64,
        filter: &JobFilter,
        member: Option<i64>,
        limit: i64,
    ) -> Result<Vec<Job>> {
        macro_rules! jobs {
            ($states:literal) => {
                concat!(
                    "SELECT * FROM jobs WHERE id < $1 AND state ", $states, "
                       AND ($2 IS NULL OR project_id IN (SELECT id FROM projects WHERE name = $2))
                       AND ($3 IS NULL OR project_id IN
                            (SELECT project_id FROM memberships WHERE account_id = $3))
                     ORDER BY id DESC LIMIT $4"
                )
            };
        }
        let select = match filter.ended {
            None => jobs!("<> 'deleted'"),
            Some(false) => jobs!("IN ('waiting', 'running', 'paused')"),
            Some(true) => jobs!("IN ('done', 'failed', 'cancelled')"),
        };
        let project = filter.project.as_ref().map(Name::as_str);
        let rows = self.fetch_all(select, params![id, project, member, limit]).await?;
        self.with_specs(rows).await
    }

    /// The counters of all that have not ended. With a `member`, as above.
    pub async fn each_job_under_way(
        &mut self,
        member: Option<i64>,
        mut visit: impl FnMut(JobId, Progress),
    ) -> Result<()> {
        let select = "SELECT id, progress FROM jobs WHERE state IN ('waiting', 'running', 'paused')
               AND ($1 IS NULL OR project_id IN
                    (SELECT project_id FROM memberships WHERE account_id = $1))";
        let take = |row: Row| {
            visit(JobId(row.integer("id")?), row.json("progress")?);
            Ok(true)
        };
        self.fetch_while(select, params![member], take).await
    }

    /// The oldest of those that have had no result or checkpoint since `time`.
    pub async fn quiet_jobs(&mut self, time: i64) -> Result<Vec<Job>> {
        let select = "SELECT * FROM jobs
             WHERE state IN ('waiting', 'running', 'paused') AND quiet_since <= $1
             ORDER BY id LIMIT $2";
        let rows = self.fetch_all(select, params![time, WATCHED_JOBS]).await?;
        self.with_specs(rows).await
    }

    pub async fn is_any_unit_leased(&mut self) -> Result<bool> {
        let select = "SELECT 1 FROM attempts JOIN workers w ON w.id = worker_id
             WHERE w.state = 'active' AND ended IS NULL LIMIT 1";
        Ok(self.fetch_optional(select, params![]).await?.is_some())
    }

    pub async fn is_any_worker_wanted(&mut self) -> Result<bool> {
        let select = "SELECT 1 FROM jobs WHERE wants_workers = 1 LIMIT 1";
        Ok(self.fetch_optional(select, params![]).await?.is_some())
    }

    pub async fn jobs_that_want_a_cluster(&mut self) -> Result<Vec<Job>> {
        let select = "SELECT * FROM jobs
             WHERE wants_cluster = 1 AND project_id NOT IN (SELECT id FROM full_projects)
             ORDER BY id LIMIT $1";
        let rows = self.fetch_all(select, params![PLACED_JOBS]).await?;
        self.with_specs(rows).await
    }

    pub(super) async fn with_specs(&mut self, rows: Vec<Row>) -> Result<Vec<Job>> {
        let mut jobs = Vec::with_capacity(rows.len());
        for row in rows {
            let id = JobId(row.integer("id")?);
            let spec = self.spec(id, row.word("spec_sha256")?).await?;
            jobs.push(Job {
                id,
                spec,
                metadata: row.json("layout")?,
                progress: row.json("progress")?,
            });
        }
        Ok(jobs)
    }

    async fn spec(&mut self, job: JobId, digest: Digest) -> Result<Arc<JobSpec>> {
        if let Some(spec) = self.specs.get(&digest) {
            return Ok(spec);
        }
        let select = "SELECT spec FROM job_specs WHERE job_id = $1";
        let spec: Arc<JobSpec> = self.fetch_one(select, params![job]).await?.json("spec")?;
        self.specs.insert(digest, spec.clone());
        Ok(spec)
    }
}
