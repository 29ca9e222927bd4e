//! An attempt's working folder: filling it, and copying files out of it.

use std::fs::{self, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gleaner_transport::blocking;
use gleaner_transport::client::{self, BlobSource};
use gleaner_workunits::files::{MAX_FILES, Manifest};
use gleaner_workunits::job::{self, Invocation};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::pattern::{Found, Kind, Pattern};
use gleaner_workunits::split::cubes::CUBE;
use gleaner_workunits::{AttemptId, Invalid, StoredFile, digest, durable, invalid};
use tempfile::NamedTempFile;
use tokio_util::sync::CancellationToken;

use super::Assignment;
use crate::boinc::app::{self, Given};
use crate::outbox::Staged;
use crate::{Worker, cache, scratch};

const PROGRESS_BYTES: u64 = 256;

#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    /// The program left something that cannot be brought back.
    #[error(transparent)]
    Program(#[from] Invalid),
    #[error("cannot copy its files: {0}")]
    Node(#[from] io::Error),
}

impl From<CopyError> for Ending {
    fn from(error: CopyError) -> Self {
        let reason = error.to_string();
        match error {
            CopyError::Program(_) => Self::Failed { reason },
            CopyError::Node(_) => Self::NodeFault { reason },
        }
    }
}

type Copied = (Manifest, Vec<Staged>);

#[derive(Debug, Clone)]
pub struct Folder {
    path: PathBuf,
    /// A confined program's home, temporary folder and place for its progress.
    annex: Option<PathBuf>,
    staging: PathBuf,
    /// Only of a BOINC application.
    given: Option<Arc<Given>>,
}

impl Folder {
    pub fn new(worker: &Worker, attempt: AttemptId) -> Self {
        let staging = worker.scratch.root().to_owned();
        let path = staging.join(attempt.to_string());
        let annex = worker.confinement.as_ref().map(|_| path.with_extension("home"));
        Self { path, annex, staging, given: None }
    }

    pub fn annex(&self) -> Option<&Path> {
        self.annex.as_deref()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Beside the folder, where no wildcard in `outputs` finds it.
    pub fn progress_file(&self) -> PathBuf {
        self.annex().map_or_else(|| self.path.with_extension("progress"), |it| it.join(".progress"))
    }

    /// `is_deserted`: no process or abandoned copy can still be writing in it.
    pub async fn remove(self, worker: Arc<Worker>, is_deserted: bool) {
        let removed = blocking(move || {
            let progress = self.progress_file();
            self.annex().into_iter().for_each(scratch::remove_tree);
            match is_deserted {
                true => worker.scratch.take_back(self.path),
                false => scratch::remove_tree(&self.path),
            }
            durable::remove(&progress)
        });
        let _ = removed.await;
    }

    /// The number that the program has written.
    pub fn progress(&self) -> Option<f64> {
        let inside = self.annex().unwrap_or(&self.staging);
        let (mut file, mut text) =
            (scratch::open_inside(inside, self.progress_file()).ok()?, String::new());
        // The last number counts, for a program that appends.
        file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(PROGRESS_BYTES)))
            .ok()?;
        file.take(PROGRESS_BYTES).read_to_string(&mut text).ok()?;
        text.split_whitespace().next_back()?.parse().ok()
    }

    pub async fn has(&self, pattern: Pattern) -> Result<bool, CopyError> {
        self.copying(move |folder, _| Ok(!pattern.find(&folder.path, None)?.is_empty())).await
    }

    /// Lays out the job's files and the unit's own, and the checkpoint's over them.
    pub async fn prepare(
        &mut self,
        worker: &Worker,
        assignment: &Assignment,
    ) -> Result<(), Ending> {
        let lease = &assignment.lease;
        self.lay_out(worker, assignment)
            .await
            .map_err(|error| obstacle("the job's files", &error))?;
        if let Some(file) = &lease.file {
            self.restore(worker, file).await.map_err(|error| match error.is_bad_blob() {
                true => Ending::Failed { reason: format!("its file is unusable: {error}") },
                false => obstacle("its file", &error),
            })?;
        }
        if assignment.spec.kind == job::Kind::BoincApp {
            let path = self.path.clone();
            let given = blocking(move || Given::note(&path)).await;
            self.given = Some(Arc::new(given.map_err(CopyError::Node)?));
        }
        for file in lease.checkpoint.iter().flatten() {
            self.restore(worker, file).await.map_err(|error| match error.is_bad_blob() {
                // As for a program that cannot read it, the checkpoint before is tried.
                true => Ending::Failed { reason: format!("its checkpoint is unusable: {error}") },
                false => obstacle("its checkpoint", &error),
            })?;
        }
        Ok(())
    }

    async fn lay_out(&self, worker: &Worker, assignment: &Assignment) -> Result<(), client::Error> {
        let Assignment { spec, inputs, lease, .. } = assignment;
        worker.scratch.make(&self.path)?;
        self.annex().into_iter().try_for_each(durable::private_folder)?;
        let blobs = (spec.files.iter().map(|blob| (blob, cache::Kind::Files)))
            .chain(inputs.iter().map(|blob| (blob, cache::Kind::Results)))
            .chain(spec.split.formula().map(|blob| (blob, cache::Kind::Formula)));
        for (&blob, kind) in Vec::from_iter(blobs) {
            let unpacked = worker.cache.get(&worker.link, blob, kind).await?;
            let (path, cube) = (self.path.clone(), lease.params.get(CUBE).cloned());
            blocking(move || match (kind, cube) {
                (cache::Kind::Formula, Some(cube)) => unpacked.write_cube_into(&cube, &path),
                _ => unpacked.copy_into(&path),
            })
            .await?;
        }
        Ok(())
    }

    async fn restore(&self, worker: &Worker, file: &StoredFile) -> Result<(), client::Error> {
        let path = self.path.join(&file.path);
        fs::create_dir_all(path.parent().unwrap_or(&self.path))?;
        durable::remove(&path)?;
        cache::fetch(&worker.link, file.sha256, &path).await?;
        Ok(fs::set_permissions(
            &path,
            Permissions::from_mode(if file.executable { 0o755 } else { 0o644 }),
        )?)
    }

    pub async fn copy_outputs(&self, outputs: &[Pattern]) -> Result<Copied, CopyError> {
        if outputs.is_empty() {
            return Ok(Copied::default());
        }
        let outputs = outputs.to_vec();
        self.copying(move |folder, abandon| folder.stage(&folder.find(&outputs, true)?, abandon))
            .await
    }

    /// `None` if the program has saved nothing yet: outputs alone would be no place to continue from.
    pub async fn copy_checkpoint(
        &self,
        invocation: &Invocation,
    ) -> Result<Option<Copied>, CopyError> {
        let Invocation { checkpoint_files, outputs, .. } = invocation.clone();
        self.copying(move |folder, abandon| {
            let mut files = folder.find(&checkpoint_files, false)?;
            if let Some(given) = &folder.given {
                files.retain(|name, _| !given.is_unchanged(&folder.path.join(name)));
            }
            if files.is_empty() && !checkpoint_files.is_empty() {
                return Ok(None);
            }
            files.append(&mut folder.find(&outputs, false)?);
            (!files.is_empty()).then(|| folder.stage(&files, abandon)).transpose()
        })
        .await
    }

    /// Runs a copy that is abandoned when this future is dropped.
    async fn copying<T: Send + 'static>(
        &self,
        copy: impl FnOnce(&Self, &CancellationToken) -> Result<T, CopyError> + Send + 'static,
    ) -> Result<T, CopyError> {
        let (folder, abandon) = (self.clone(), CancellationToken::new());
        let _abandon_on_drop = abandon.clone().drop_guard();
        blocking(move || Ok(copy(&folder, &abandon))).await?
    }

    fn find(&self, patterns: &[Pattern], required: bool) -> Result<Found, Invalid> {
        let mut files = Found::new();
        for pattern in patterns {
            let found = pattern.find(&self.path, None)?;
            if required && found.is_empty() && !pattern.has_wildcard() {
                return Err(invalid!("the output {:?} was not written", pattern.as_str()));
            }
            let is_meant = |name: &str| {
                self.given.is_none() || !app::is_of_the_api(name) || name == pattern.as_str()
            };
            let found = found.into_iter();
            files.extend(
                found.filter(|(name, kind)| *kind == Kind::File && is_meant(name.as_str())),
            );
        }
        Ok(files)
    }

    fn stage(&self, files: &Found, abandon: &CancellationToken) -> Result<Copied, CopyError> {
        if files.len() > MAX_FILES {
            return Err(invalid!(
                "it has over {MAX_FILES} files to bring back; pack them into one"
            )
            .into());
        }
        let mut copied = Copied::default();
        for path in files.keys() {
            let original = scratch::open_inside(&self.path, path);
            let original =
                original.map_err(|error| invalid!("cannot read {:?}: {error}", path.as_str()))?;
            let executable = original.metadata()?.permissions().mode() & 0o100 != 0;
            let mut copy = NamedTempFile::new_in(&self.staging)?;
            let (sha256, size) = digest::copy(original, &mut copy, || abandon.is_cancelled())?;
            let source =
                BlobSource { digest: sha256, size, path: copy.path().to_owned(), offset: 0 };
            copied.0.push(StoredFile { path: path.clone(), sha256, size, executable });
            copied.1.push(Staged { source, _file: Arc::new(copy.into_temp_path()) });
        }
        Ok(copied)
    }
}

fn obstacle(what: &str, error: &client::Error) -> Ending {
    if error.is_bad_blob() || matches!(error, client::Error::Local(_)) {
        return Ending::NodeFault { reason: format!("cannot lay out {what}: {error}") };
    }
    // The server is away, or has taken the lease back.
    tracing::warn!("cannot fetch {what}: {error}");
    Ending::Returned
}
