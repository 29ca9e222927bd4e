//! Submitting, following and cancelling jobs.

use std::collections::HashSet;
use std::fs::File;

use gleaner_link::Role;
use gleaner_link::jobs::{JobStatus, Page, SetAsideNode};
use gleaner_workunits::ids::{JobId, Name};
use gleaner_workunits::job::JobSpec;
use gleaner_workunits::quantity::Span;
use gleaner_workunits::{bundle, invalid};
use tokio::task::spawn_blocking;

use super::results::parse_cursor;
use super::{Service, deadline, require_user};
use crate::error::{Error, Result};
use crate::model::{Account, BlobPurpose, Job, SetAside, now};
use crate::rules::waiting::{self, Grid};
use crate::store::Db;

const JOBS_PER_PAGE: i64 = 100;
const SET_ASIDE_SHOWN: usize = 100;

impl Service {
    pub async fn submit(
        &self,
        caller: Account,
        spec: JobSpec,
        key: Option<String>,
    ) -> Result<JobId> {
        require_user(&caller)?;
        spec.check()?;
        self.check_bundles(&caller, &spec).await?;
        let added = self.store.write(move |db| {
            Box::pin(async move { add_job(db, &caller, &spec, key.as_deref()).await })
        });
        let id = added.await?;
        self.new_work.send_replace(());
        Ok(id)
    }

    async fn check_bundles(&self, caller: &Account, spec: &JobSpec) -> Result<()> {
        let mut paths = HashSet::new();
        for &blob in &spec.files {
            if !self.has_uploaded(caller, blob).await? {
                return Err(invalid!("files: the blob {blob} has not been uploaded").into());
            }
            let file = File::open(self.blobs.path(blob))?;
            paths.extend(spawn_blocking(move || bundle::inspect(file)).await??);
        }
        match spec.own_program()? {
            Some(program) if !paths.contains(&program) => {
                Err(invalid!("the program {:?} is not among the job's files", spec.program())
                    .into())
            }
            _ => Ok(()),
        }
    }

    /// Answers when the job ends, or after `wait`.
    pub async fn status(&self, caller: &Account, id: JobId, wait: Span) -> Result<JobStatus> {
        require_user(caller)?;
        let (mut endings, deadline) = (self.job_ended.subscribe(), deadline(wait));
        while !self.store.read().await?.job(id).await?.progress.state().is_over()
            && self.hinted(&mut endings, deadline).await
        {}
        let mut db = self.store.read().await?;
        let (job, grid) = (db.job(id).await?, grid(&mut db).await?);
        describe(&mut db, job, &grid).await
    }

    pub async fn jobs(&self, caller: &Account, after: Option<&str>) -> Result<Page<JobStatus>> {
        require_user(caller)?;
        let before = after.map_or(Ok(i64::MAX), parse_cursor)?;
        let mut db = self.store.read().await?;
        let (grid, mut items) = (grid(&mut db).await?, Vec::new());
        for job in db.jobs_before(before, JOBS_PER_PAGE).await? {
            items.push(describe(&mut db, job, &grid).await?);
        }
        Ok(Page { cursor: items.last().map_or(before, |job| job.id.0).to_string(), items })
    }

    /// Results so far are kept. A job that is over stays as it is.
    pub async fn cancel(&self, caller: &Account, id: JobId) -> Result<JobStatus> {
        require_user(caller)?;
        let cancelled = self.store.write(move |db| {
            Box::pin(async move {
                let mut job = db.job(id).await?;
                job.progress.cancelled |= !job.progress.state().is_over();
                db.put_progress(&job).await
            })
        });
        cancelled.await?;
        self.job_ended.send_replace(());
        self.status(caller, id, Span::ZERO).await
    }
}

async fn add_job(
    db: &mut Db,
    author: &Account,
    spec: &JobSpec,
    key: Option<&str>,
) -> Result<JobId> {
    if let Some(key) = key
        && let Some(earlier) = db.job_with_key(author, key).await?
    {
        let conflict = format!("the idempotency key was used for another job, {}", earlier.id);
        return if *earlier.spec == *spec {
            Ok(earlier.id)
        } else {
            Err(Error::Conflict(conflict))
        };
    }
    let project = db.project_id(&spec.project).await?;
    let project = project.ok_or_else(|| invalid!("there is no project {}", spec.project))?;
    for name in spec.needs.clusters.iter().filter(|name| **name != Name::no_cluster()) {
        if db.account(name, Role::Cluster).await?.is_none() {
            return Err(invalid!("needs.clusters: there is no cluster {name}").into());
        }
    }
    let id = db.add_job(spec, project, author, key, now()).await?;
    db.use_blobs(id, None, BlobPurpose::Files, spec.files.clone()).await?;
    Ok(id)
}

async fn grid(db: &mut Db) -> Result<Grid> {
    let workers = db.standalone_workers().await?.into_iter();
    let standalone =
        workers.map(|(at, size)| (at.unwrap_or_else(Name::no_cluster), size)).collect();
    Ok(Grid { clusters: db.clusters(now()).await?, standalone })
}

async fn describe(db: &mut Db, job: Job, grid: &Grid) -> Result<JobStatus> {
    let Job { id, spec, progress } = job;
    let units = progress.counts();
    let (mut asides, mut waiting_reasons) = Default::default();
    if units.waiting > 0 {
        asides = db.set_asides(id, now()).await?;
        waiting_reasons = waiting::reasons(&spec, grid, &asides, units.running > 0);
    }
    let shown = |SetAside { cluster, node, reason, .. }| SetAsideNode { cluster, node, reason };
    Ok(JobStatus {
        id,
        name: spec.title().to_owned(),
        project: spec.project.clone(),
        state: progress.state(),
        units,
        exit_codes: progress.exit_codes,
        stopped_by: None,
        waiting_reasons,
        set_aside: asides.into_iter().take(SET_ASIDE_SHOWN).map(shown).collect(),
    })
}
