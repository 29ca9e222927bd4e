//! New jobs: from a spec, or from another job.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::TryStreamExt;
use gleaner_protocol::accounts::Role;
use gleaner_protocol::jobs::{Columns, EventKind, Submitted};
use gleaner_workunits::job::JobFile;
use gleaner_workunits::mpi::Mpi;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::split::{Split, SplitSummary};
use gleaner_workunits::text::{GZIP, MAX_EXPANSION};
use gleaner_workunits::{Digest, JobId, JobSpec, bundle, invalid};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

use super::projects::check_room;
use super::sweeping::SPARE_TIME;
use super::{Service, job_for};
use crate::error::{Error, Result};
use crate::model::{Account, BlobPurpose, Job, JobMetadata, Progress, UnitListId, millis, now};
use crate::rules::rights::{Rank, Right};
use crate::rules::waiting;
use crate::store::Db;
use crate::webhook;

/// Who asks for a job. The same `key` gives the same job again.
#[derive(Clone)]
pub struct Author {
    pub account: Account,
    pub key: Option<String>,
}

impl Service {
    /// It goes on if the request is dropped, so that it leaves a whole job or nothing.
    pub async fn submit(self: &Arc<Self>, author: Author, spec: JobSpec) -> Result<Submitted> {
        let service = self.clone();
        tokio::spawn(async move { service.take_job(author, spec).await }).await?
    }

    async fn take_job(&self, author: Author, mut spec: JobSpec) -> Result<Submitted> {
        author.account.require_in(&spec.project, Right::Work)?;
        spec.mpi = spec.mpi.map(Mpi::complete).transpose()?;
        spec.check()?;
        let mut db = self.store.read().await?;
        if let Some(id) = repeated(&mut db, &author, &spec).await? {
            return Ok(Submitted { id, warnings: Vec::new() });
        }
        // Before the long part, so that a refusal is quick.
        check_names(&mut db, &spec).await?;
        check_uploads(&mut db, &author.account, &spec).await?;
        let bytes = size_of(
            &mut db,
            &author.account,
            spec.files.iter().chain(spec.split.formula()).copied().collect(),
        )
        .await?;
        let to_read = size_of(
            &mut db,
            &author.account,
            spec.files.iter().chain(spec.split.files()).copied().collect(),
        )
        .await?;
        check_room(&mut db, &spec.project, bytes).await?;
        drop(db);
        self.room.check(0)?;
        let doubts = self.check_reach(&author.account, &spec).await?;
        let turn = self
            .turn(to_read.unsigned_abs().saturating_add(self.unpacked_more(&spec).await?))
            .await;
        self.check_bundles(&spec).await?;
        let unit_list = self.begin_unit_list(&spec).await?;
        let summary = self.summarise(&spec, unit_list, bytes).await;
        drop(turn);

        let added = async { self.add(author, spec, unit_list, summary?).await }.await;
        if let Some(unit_list) = unit_list {
            // From now on it stays only as a job's.
            self.store.write(move |db| Box::pin(db.abandon_unit_list(unit_list))).await?;
            if added.is_err() {
                self.sweep().await?;
            }
        }
        let (id, warnings) = added?;
        self.announce(id, [warnings, doubts].concat()).await
    }

    /// Gives the splitter's warnings too.
    async fn add(
        &self,
        author: Author,
        spec: JobSpec,
        unit_list: Option<UnitListId>,
        (SplitSummary { units, names, variables, warnings }, bytes): (SplitSummary, i64),
    ) -> Result<(JobId, Vec<String>)> {
        let columns = Columns { params: names, fields: Vec::new() };
        let metadata =
            JobMetadata { unit_list, variables, columns, bytes, ..JobMetadata::default() };
        let added = self.store.write(move |db| {
            Box::pin(async move {
                check_uploads(db, &author.account, &spec).await?;
                let id = add_job(db, &author, &spec, metadata, Progress::new(&spec, units)).await?;
                if let Split::EachFile(bundle) = spec.split {
                    // Its files are blobs of their own now.
                    db.fasten(bundle).await?;
                    db.loosen(vec![bundle], Some(id), now() + millis(SPARE_TIME)).await?;
                }
                Ok(id)
            })
        });
        Ok((added.await?, warnings))
    }

    /// Where the files of a form collect.
    pub fn staging(&self, caller: &Account) -> Result<TempDir> {
        caller.require(Rank::User).and(caller.require(Rank::Contributor))?;
        Ok(self.blobs.draft_folder()?)
    }

    /// Submits a job whose paths are in `folder`, as the command line would from there.
    pub async fn submit_from(
        self: &Arc<Self>,
        author: Author,
        job: JobFile,
        folder: PathBuf,
    ) -> Result<Submitted> {
        author.account.require_in(&job.project, Right::Work)?;
        let sizes = std::fs::read_dir(&folder)?.flatten().flat_map(|file| file.metadata());
        let turn = self
            .turn(
                sizes
                    .map(|it| if it.is_dir() { u64::MAX } else { it.len() })
                    .fold(0, u64::saturating_add),
            )
            .await;
        let packed = spawn_blocking(move || Packed::new(job, &folder, None)).await??;
        drop(turn);
        for (blob, size, path) in packed.blobs() {
            self.blobs.keep_copy(path, blob).await?;
            self.record_upload(&author.account, blob, size).await?;
        }
        self.submit(author, packed.spec).await
    }

    /// A new job with the same units. That of an open job has its units so far, and is closed.
    pub async fn rerun(&self, author: Author, id: JobId) -> Result<Submitted> {
        let spec =
            job_for(&mut self.store.read().await?, &author.account, Right::Work, id).await?.spec;
        let warnings = self.check_reach(&author.account, &spec).await?;
        let added = self.store.write(move |db| {
            Box::pin(async move {
                let Job { spec, mut metadata, progress: old, .. } = db.job(id).await?;
                metadata.columns.fields.clear();
                let new = Progress::new(&spec, old.total);
                let progress = Progress {
                    open: false,
                    dependency: old.dependency.and(new.dependency.clone()),
                    ..new
                };
                add_job(db, &author, &spec, metadata, progress).await
            })
        });
        self.announce(added.await?, warnings).await
    }

    /// Refuses a job whose webhook or cluster is out of reach, and gives warnings.
    async fn check_reach(&self, author: &Account, spec: &JobSpec) -> Result<Vec<String>> {
        spec.webhook.as_ref().map(|url| webhook::check(url, &self.webhook_hosts)).transpose()?;
        self.check_mpi(&author.name, spec).await
    }

    async fn announce(&self, id: JobId, mut warnings: Vec<String>) -> Result<Submitted> {
        self.wakeups.wake_all();
        let mut db = self.store.read().await?;
        let (job, grid) = (db.job(id).await?, self.grid(&mut db).await?);
        warnings.extend(waiting::nothing_fits(&job.spec, &grid).filter(|_| job.spec.mpi.is_none()));
        Ok(Submitted { id, warnings })
    }

    /// How much more than their size the splitter's files may come to.
    async fn unpacked_more(&self, spec: &JobSpec) -> Result<u64> {
        let mut more = 0;
        for &blob in spec.split.files() {
            let start = self.blobs.read(blob, 0).await?.try_next().await?.unwrap_or_default();
            more += if start.starts_with(&GZIP) {
                self.blobs.size(blob).await? * MAX_EXPANSION
            } else {
                0
            };
        }
        Ok(more)
    }

    async fn check_bundles(&self, spec: &JobSpec) -> Result<()> {
        let (program, mut has_program) = (spec.own_program()?, false);
        for &blob in &spec.files {
            let file = File::open(self.blobs.local(blob).await?.path())?;
            let paths = spawn_blocking(move || bundle::inspect(file)).await??;
            has_program |= program.as_ref().is_some_and(|program| paths.contains(program));
        }
        match program {
            Some(_) if !has_program => {
                Err(invalid!("the program {:?} is not among the job's files", spec.program())
                    .into())
            }
            _ => Ok(()),
        }
    }
}

async fn repeated(db: &mut Db, author: &Author, spec: &JobSpec) -> Result<Option<JobId>> {
    let Some(key) = &author.key else { return Ok(None) };
    match db.job_with_key(&author.account, key).await? {
        Some(Job { id, spec: earlier, .. }) if *earlier != *spec => {
            Err(Error::Conflict(format!("the idempotency key was used for another job, {id}")))
        }
        earlier => Ok(earlier.map(|job| job.id)),
    }
}

async fn size_of(db: &mut Db, author: &Account, blobs: Vec<Digest>) -> Result<i64> {
    let mut bytes = 0;
    for blob in blobs {
        bytes += db.uploaded_size(author.id, blob).await?.unwrap_or(0).cast_signed();
    }
    Ok(bytes)
}

async fn check_uploads(db: &mut Db, author: &Account, spec: &JobSpec) -> Result<()> {
    for &blob in spec.files.iter().chain(spec.split.files()) {
        if db.uploaded_size(author.id, blob).await?.is_none() {
            return Err(invalid!("the blob {blob} has not been uploaded").into());
        }
    }
    Ok(())
}

/// Gives the project's id.
async fn check_names(db: &mut Db, spec: &JobSpec) -> Result<i64> {
    for name in spec.needs.clusters.iter().filter(|name| !name.stands_for_no_cluster()) {
        if db.account(name, Role::Cluster).await?.is_none() {
            return Err(invalid!(Cluster: "there is no cluster {name}").into());
        }
    }
    let project = db.project_id(&spec.project).await?;
    Ok(project.ok_or_else(|| invalid!(Project: "there is no project {}", spec.project))?)
}

async fn add_job(
    db: &mut Db,
    author: &Author,
    spec: &JobSpec,
    metadata: JobMetadata,
    progress: Progress,
) -> Result<JobId> {
    if let Some(id) = repeated(db, author, spec).await? {
        return Ok(id);
    }
    let project = check_names(db, spec).await?;
    check_room(db, &spec.project, metadata.bytes).await?;
    let id = db.add_job(spec, project, &author.account, author.key.as_deref(), now()).await?;
    let name = &author.account.name;
    let metadata = JobMetadata { author: Some(name.clone()), submitted_at: now(), ..metadata };
    let job = Job { id, spec: Arc::new(spec.clone()), metadata, progress };
    db.put_job(&job).await?;
    db.log(id, name.as_str(), EventKind::Submitted, "").await?;
    for earlier in spec.earlier_jobs().into_iter().filter(|_| job.progress.dependency.is_some()) {
        match job_for(db, &author.account, Right::See, earlier).await {
            Ok(_) if earlier != id => db.add_dependency(id, earlier).await?,
            Ok(_) | Err(Error::NotFound(_)) => {
                return Err(invalid!("there is no job {earlier} to wait for").into());
            }
            Err(error) => return Err(error),
        }
    }
    let read: Vec<Digest> = match &spec.split {
        Split::EachFile(_) => Vec::new(),
        split => split.files().into_iter().copied().collect(),
    };
    let sent = spec.files.iter().chain(&*job.metadata.inputs).chain(spec.split.formula());
    db.use_blobs(id, None, BlobPurpose::Files, sent.copied().collect()).await?;
    db.use_blobs(id, None, BlobPurpose::Source, read).await?;
    Ok(id)
}
