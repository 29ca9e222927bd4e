//! Jobs and their counters.

use std::sync::Arc;

use gleaner_protocol::jobs::JobFilter;
use gleaner_workunits::digest::Digest;
use gleaner_workunits::ids::{JobId, Name};
use gleaner_workunits::job::JobSpec;

use super::columns::{Columns, json};
use super::{Db, Row, query};
use crate::error::{Error, Result};
use crate::model::{Account, Job};

pub const CACHED_SPECS: usize = 1024;
/// The most jobs that compete for workers at one time. Others follow as these run out.
const COMPETING_JOBS: i64 = 10_000;
/// The same for MPI jobs and clusters.
const PLACED_JOBS: i64 = 500;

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
        let id = query(
            "INSERT INTO jobs (project_id, account_id, idempotency_key, created_at, priority,
                               spec_sha256, layout, progress, state, wants_workers)
             VALUES ($1, $2, $3, $4, $5, $6, '{}', '{}', 'waiting', 0) RETURNING id",
        )
        .bind(project)
        .bind(author.id)
        .bind(key)
        .bind(now)
        .bind(i64::from(spec.priority))
        .bind(Digest::of(&text).to_string())
        .fetch_one(self)
        .await?
        .integer("id")?;
        query("INSERT INTO job_specs (job_id, spec) VALUES ($1, $2)")
            .bind(id)
            .bind(text)
            .execute(self)
            .await?;
        Ok(JobId(id))
    }

    pub async fn put_job(&mut self, job: &Job) -> Result<()> {
        let Job { id, metadata, progress, .. } = job;
        query(
            "UPDATE jobs SET layout = $2, progress = $3, sheet_id = $4, state = $5, wants_workers = $6,
                             wants_cluster = $7, stored = $8
             WHERE id = $1",
        )
        .bind(id.0)
        .bind(json(metadata)?)
        .bind(json(progress)?)
        .bind(metadata.unit_list.map(|unit_list| unit_list.0))
        .bind(progress.state().as_str())
        .bind(i64::from(progress.wants_workers()))
        .bind(i64::from(progress.wants_a_cluster()))
        .bind(job.stored())
        .execute(self)
        .await?;
        Ok(())
    }

    pub async fn job(&mut self, id: JobId) -> Result<Job> {
        let select = query("SELECT * FROM jobs WHERE id = $1 AND state <> 'deleted'").bind(id.0);
        let rows = select.fetch_all(self).await?;
        self.with_specs(rows).await?.pop().ok_or_else(|| Error::NotFound(format!("job {id}")))
    }

    pub async fn job_with_key(&mut self, author: &Account, key: &str) -> Result<Option<Job>> {
        let rows = query("SELECT * FROM jobs WHERE account_id = $1 AND idempotency_key = $2")
            .bind(author.id)
            .bind(key)
            .fetch_all(self)
            .await?;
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
                query(concat!(
                    "SELECT * FROM jobs WHERE id < $1 AND state ", $states, "
                       AND ($2 IS NULL OR project_id IN (SELECT id FROM projects WHERE name = $2))
                       AND ($3 IS NULL OR project_id IN
                            (SELECT project_id FROM memberships WHERE account_id = $3))
                     ORDER BY id DESC LIMIT $4"
                ))
            };
        }
        let select = match filter.ended {
            None => jobs!("<> 'deleted'"),
            Some(false) => jobs!("IN ('waiting', 'running', 'paused')"),
            Some(true) => jobs!("IN ('done', 'failed', 'cancelled')"),
        };
        let select = select.bind(id).bind(filter.project.as_ref().map(Name::as_str));
        let rows = select.bind(member).bind(limit).fetch_all(self).await?;
        self.with_specs(rows).await
    }

    /// By priority, and then as submitted.
    pub async fn jobs_that_want_workers(&mut self) -> Result<Vec<Job>> {
        let select = query(
            "SELECT * FROM jobs
             WHERE wants_workers = 1 AND project_id NOT IN (SELECT id FROM full_projects)
             ORDER BY priority DESC, id LIMIT $1",
        );
        let rows = select.bind(COMPETING_JOBS).fetch_all(self).await?;
        self.with_specs(rows).await
    }

    pub async fn is_any_worker_wanted(&mut self) -> Result<bool> {
        Ok(query("SELECT 1 FROM jobs WHERE wants_workers = 1 LIMIT 1")
            .fetch_optional(self)
            .await?
            .is_some())
    }

    pub async fn jobs_that_want_a_cluster(&mut self) -> Result<Vec<Job>> {
        let select = query(
            "SELECT * FROM jobs
             WHERE wants_cluster = 1 AND project_id NOT IN (SELECT id FROM full_projects)
             ORDER BY id LIMIT $1",
        );
        let rows = select.bind(PLACED_JOBS).fetch_all(self).await?;
        self.with_specs(rows).await
    }

    async fn with_specs(&mut self, rows: Vec<Row>) -> Result<Vec<Job>> {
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
        let select = query("SELECT spec FROM job_specs WHERE job_id = $1").bind(job.0);
        let spec: Arc<JobSpec> = select.fetch_one(self).await?.json("spec")?;
        self.specs.insert(digest, spec.clone());
        Ok(spec)
    }
}
