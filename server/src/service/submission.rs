//! New jobs: from a spec, or from another job.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::TryStreamExt;

use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Columns, Submitted};
use gleaner_workunits::job::{Invocation, JobFile};
use gleaner_workunits::mpi::Mpi;
use gleaner_workunits::packing::Packed;
use gleaner_workunits::split::SplitSummary;
use gleaner_workunits::text::{GZIP, MAX_EXPANSION};
use gleaner_workunits::{Digest, JobId, JobSpec, UnitIndex, bundle, invalid};
use tempfile::TempDir;
use tokio::task::spawn_blocking;

use super::projects::{check_in_use, check_room};
use super::sweeping::SPARE_TIME;
use super::{Service, dependencies, events, in_place, job_for, samples};
use crate::error::{Error, Result};
use crate::model::{Account, BlobPurpose, Job, JobMetadata, Progress, millis, now};
use crate::rules::rights::{Rank, Right};
use crate::rules::{sample, waiting};
use crate::store::Db;
use crate::{alerts, webhook};

const IN_PLACE: &str =
    "a job with `in_place` runs in its own folder, so use `gleaner submit` there";

/// Who asks for a job. The same `key` gives the same job again.
#[derive(Clone)]
pub struct Author {
    pub account: Account,
    pub key: Option<String>,
}

/// A job whose files have been read, and that has no number yet.
pub struct Draft {
    pub spec: JobSpec,
    metadata: JobMetadata,
    units: i64,
    pub warnings: Vec<String>,
}

/// A job that has passed every check, and whose files are stored, but that has not been submitted.
pub struct Preview {
    pub spec: JobSpec,
    pub units: i64,
    pub first: Vec<(UnitIndex, Invocation)>,
    pub warnings: Vec<String>,
}

impl Draft {
    pub fn into_job(self) -> Job {
        let Self { spec, metadata, units, .. } = self;
        Job { id: JobId(0), progress: Progress::new(&spec, units), spec: Arc::new(spec), metadata }
    }
}

impl Service {
    /// It goes on if the request is dropped, so that it leaves a whole job or nothing.
    pub async fn submit(
        self: &Arc<Self>,
        author: Author,
        spec: JobSpec,
        sample: Option<u32>,
    ) -> Result<Submitted> {
        let service = self.clone();
        tokio::spawn(async move { service.take_job(author, spec, sample).await }).await?
    }

    async fn take_job(
        &self,
        author: Author,
        mut spec: JobSpec,
        sample: Option<u32>,
    ) -> Result<Submitted> {
        author.account.require_in(&spec.project, Right::Work)?;
        spec.mpi = spec.mpi.map(Mpi::complete).transpose()?;
        sample.into_iter().try_for_each(sample::check_size)?;
        if let Some(id) = repeated(&mut self.store.read().await?, &author, &spec).await? {
            return Ok(Submitted { id, warnings: Vec::new() });
        }
        let by = author.clone();
        let add = |draft: Draft| {
            self.store.write(move |db| {
                Box::pin(async move {
                    let warnings = draft.warnings.clone();
                    Ok((add_job(db, &by, draft.into_job(), sample).await?, warnings))
                })
            })
        };
        let (id, warnings) = self.with_draft(&author, spec, add).await?;
        self.announce(id, warnings).await
    }

    /// Checks a job and stores its list of units, which is removed again unless `finish` adds the job.
    pub(super) async fn with_draft<T, F: Future<Output = Result<T>>>(
        &self,
        author: &Author,
        spec: JobSpec,
        finish: impl FnOnce(Draft) -> F,
    ) -> Result<T> {
        author.account.require_in(&spec.project, Right::Work)?;
        spec.check()?;
        // A worker runs its own setup with them, outside any confinement.
        if !self.is_personal && !spec.recorded_env.is_empty() {
            return Err(invalid!("a server takes no `recorded_env`; variables go in `env`").into());
        }
        if spec.in_place != spec.place.is_some() {
            return Err(invalid!("{IN_PLACE}").into());
        } else if !self.is_personal && !spec.avoids_clusters() {
            spec.check_requeue()?;
        }
        let mut db = self.store.read().await?;
        // Before the long part, so that a refusal is quick.
        check_names(&mut db, &spec).await?;
        check_uploads(&mut db, &author.account, &spec).await?;
        let bytes =
            size_of(&mut db, &author.account, spec.common_files().copied().collect()).await?;
        let to_read = size_of(&mut db, &author.account, spec.blobs().copied().collect()).await?;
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

        let finished = async {
            let (SplitSummary { units, names, variables, space, warnings }, bytes) = summary?;
            let columns = Columns { params: names, ..Columns::default() };
            let metadata = JobMetadata {
                unit_list,
                variables,
                space,
                columns,
                bytes,
                ..JobMetadata::default()
            };
            finish(Draft { spec, metadata, units, warnings: [warnings, doubts].concat() }).await
        };
        let finished = finished.await;
        if let Some(unit_list) = unit_list {
            // From now on it stays only as a job's.
            self.store.write(move |db| Box::pin(db.abandon_unit_list(unit_list))).await?;
            if finished.is_err() {
                self.sweep().await?;
            }
        }
        finished
    }

    /// Where the files of a form collect.
    pub fn staging(&self, caller: &Account) -> Result<TempDir> {
        caller.require(Rank::User).and(caller.require(Rank::Contributor))?;
        Ok(self.blobs.draft_folder()?)
    }

    /// Packs a job whose paths are in `folder`, as the command line would from there.
    pub async fn preview(&self, author: Author, job: JobFile, folder: PathBuf) -> Result<Preview> {
        author.account.require_in(&job.project, Right::Work)?;
        if job.in_place {
            return Err(invalid!("{IN_PLACE}").into());
        }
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
        let Packed { mut spec, first, .. } = packed;
        spec.mpi = spec.mpi.map(Mpi::complete).transpose()?;
        let look = async |draft: Draft| {
            let Draft { spec, units, mut warnings, .. } = draft;
            let grid = self.grid(&mut self.store.read().await?).await?;
            warnings.extend(waiting::nothing_fits(&spec, &grid).filter(|_| spec.mpi.is_none()));
            Ok(Preview { spec, units, first, warnings })
        };
        self.with_draft(&author, spec, look).await
    }

    /// A new job with the same units. That of an open job has its units so far, and is closed.
    pub async fn rerun(&self, author: Author, id: JobId) -> Result<Submitted> {
        let spec =
            job_for(&mut self.store.read().await?, &author.account, Right::Work, id).await?.spec;
        let warnings = self.check_reach(&author.account, &spec).await?;
        let added = self.store.write(move |db| {
            Box::pin(async move {
                in_place::check_at_rest(db, id).await?;
                let Job { spec, mut metadata, progress: old, .. } = db.job(id).await?;
                metadata.columns =
                    Columns { params: metadata.columns.params, ..Columns::default() };
                metadata.origin = None;
                let new = Progress::new(&spec, old.total);
                let progress = Progress {
                    open: false,
                    dependency: old.dependency.and(new.dependency.clone()),
                    ..new
                };
                register(db, &author, Job { id, spec, metadata, progress }, None).await
            })
        });
        self.announce(added.await?, warnings).await
    }

    /// Refuses a job whose webhook or cluster is out of reach, and gives warnings.
    async fn check_reach(&self, author: &Account, spec: &JobSpec) -> Result<Vec<String>> {
        spec.webhook.as_ref().map(|url| webhook::check(url, &self.webhook_hosts)).transpose()?;
        let no_mail = spec.notify.as_ref().and_then(|_| alerts::sendmail().err());
        let mut warnings = self.check_mpi(&author.name, spec).await?;
        warnings.extend(no_mail.map(|error| error.within("notify").0));
        Ok(warnings)
    }

    pub(super) async fn announce(&self, id: JobId, mut warnings: Vec<String>) -> Result<Submitted> {
        self.wakeups.wake_all();
        let mut db = self.store.read().await?;
        let (job, grid) = (db.job(id).await?, self.grid(&mut db).await?);
        // Whoever has a server to themselves brings its workers, or is told to.
        let is_early = self.is_personal && grid.clusters.is_empty();
        let lack = waiting::nothing_fits(&job.spec, &grid);
        warnings.extend(lack.filter(|_| job.spec.mpi.is_none() && !is_early));
        Ok(Submitted { id, warnings })
    }

    /// How much more than their size the splitter's files may come to.
    async fn unpacked_more(&self, spec: &JobSpec) -> Result<u64> {
        let mut more = 0;
        for &blob in spec.split.files().into_iter().chain(&spec.unit_bundle).collect::<Vec<_>>() {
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
        for &blob in spec.files.iter().chain(&spec.shared) {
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

pub async fn repeated(db: &mut Db, author: &Author, spec: &JobSpec) -> Result<Option<JobId>> {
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
    for &blob in spec.blobs() {
        if db.uploaded_size(author.id, blob).await?.is_none() {
            return Err(invalid!("the blob {blob} has not been uploaded").into());
        }
    }
    Ok(())
}

/// Gives the project's id.
async fn check_names(db: &mut Db, spec: &JobSpec) -> Result<i64> {
    for name in spec.needs.clusters.iter().filter(|name| !name.stands_for_no_cluster()) {
        if !db.clusters(now()).await?.iter().any(|cluster| cluster.name == *name) {
            return Err(invalid!(Cluster: "there is no cluster {name} in use").into());
        }
    }
    let project = db.project_id(&spec.project).await?;
    let project =
        project.ok_or_else(|| invalid!(Project: "there is no project {}", spec.project))?;
    check_in_use(db, &spec.project).await.map(|()| project)
}

/// For a job whose files its author has uploaded.
pub async fn add_job(db: &mut Db, author: &Author, job: Job, sample: Option<u32>) -> Result<JobId> {
    let spec = job.spec.clone();
    check_uploads(db, &author.account, &spec).await?;
    let id = register(db, author, job, sample).await?;
    for &bundle in spec.bundles_for_single_units() {
        // Its files are blobs of their own now.
        db.fasten(bundle).await?;
        db.loosen(vec![bundle], Some(id), now() + millis(SPARE_TIME)).await?;
    }
    Ok(id)
}

/// Gives the job a number of its own.
async fn register(
    db: &mut Db,
    author: &Author,
    mut job: Job,
    sample: Option<u32>,
) -> Result<JobId> {
    let spec = &*job.spec.clone();
    if let Some(id) = repeated(db, author, spec).await? {
        return Ok(id);
    }
    let project = check_names(db, spec).await?;
    check_room(db, &spec.project, job.metadata.bytes).await?;
    let id = db.add_job(spec, project, &author.account, author.key.as_deref(), now()).await?;
    let name = &author.account.name;
    (job.id, job.metadata.author, job.metadata.submitted_at) = (id, Some(name.clone()), now());
    sample.into_iter().try_for_each(|size| samples::draw(db, &mut job, size))?;
    if job.progress.dependency.is_some() {
        for earlier in spec.earlier_jobs() {
            let newest = db.newest_version(earlier).await?;
            match job_for(db, &author.account, Right::See, newest).await {
                Ok(_) if earlier != id => {}
                Ok(_) | Err(Error::NotFound(_)) => {
                    return Err(invalid!("there is no job {earlier} to wait for").into());
                }
                Err(error) => return Err(error),
            }
        }
        dependencies::record(db, &mut job).await?;
    }
    db.log(id, name.as_str(), EventKind::Submitted, "").await?;
    events::save(db, &mut job, name.as_str()).await?;
    let read = spec.split.files().into_iter().filter(|_| spec.split.each_file().is_none());
    let sent = spec.common_files().chain(&*job.metadata.inputs);
    db.use_blobs(id, None, BlobPurpose::Files, sent.copied());
    db.use_blobs(id, None, BlobPurpose::Source, read.copied());
    Ok(id)
}
