//! An attempt's working folder and the files beside it, from empty to ready.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gleaner_transport::{blocking, client};
use gleaner_workunits::checkpoint::{Contents, Moment};
use gleaner_workunits::files::{InnerPath, MAX_BLOB};
use gleaner_workunits::job::{self, Invocation};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::pattern::{Kind, Pattern};
use gleaner_workunits::split::cubes::{CNF_FILE, CUBE};
use gleaner_workunits::{AttemptId, Invalid, StoredFile, invalid};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::given::{self, Given};
use super::{Assignment, restoring};
use crate::boinc::app;
use crate::cache::{Origin, Unpacked};
use crate::scratch::{Folders, GATHERING, Remains};
use crate::{Worker, cache, scratch, stamp};

const PROGRESS_BYTES: u64 = 256;
/// A unit that has had its folder no longer, also in a series, cannot have filled it.
const SHORT_STAY: Duration = Duration::from_millis(100);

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

pub fn check_size(name: &str, size: u64) -> Result<(), Invalid> {
    match size > MAX_BLOB.0 {
        true => Err(invalid!("{name} is over {MAX_BLOB}; split it into several files")),
        false => Ok(()),
    }
}

/// The folder as it is before any checkpoint.
#[derive(Debug, Default)]
pub struct Fresh {
    pub files: Given,
    /// What each of the checkpoint's patterns matched, and what the outputs did.
    pub state: Vec<Vec<InnerPath>>,
    pub outputs: Vec<InnerPath>,
    /// Any change to its files will show, so that the others can go to a later unit.
    leaves_spares: bool,
}

#[derive(Debug, Clone)]
pub struct Folder {
    path: PathBuf,
    /// The program's `TMPDIR`. That of a confined one is also its home, and holds its progress.
    temporary: PathBuf,
    attempt: AttemptId,
    made: Instant,
    is_confined: bool,
    is_for_boinc: bool,
    pub(super) given: Arc<Fresh>,
    /// The bundles that it has links into.
    shared: Vec<Arc<Unpacked>>,
}

impl Folder {
    pub fn new(worker: &Worker, assignment: &Assignment) -> Self {
        let Folders { working, temporary } = worker.scratch.folders();
        Self {
            path: working,
            temporary,
            attempt: assignment.lease.attempt,
            made: Instant::now(),
            is_confined: worker.confinement.is_some(),
            is_for_boinc: assignment.spec.kind == job::Kind::BoincApp,
            given: Arc::default(),
            shared: Vec::new(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn temporary(&self) -> &Path {
        &self.temporary
    }

    /// Where copies wait to be sent.
    pub fn staging(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// These two are beside the folder, where no wildcard in `outputs` finds them.
    pub fn progress_file(&self) -> PathBuf {
        match self.is_confined {
            true => self.temporary.join(".progress"),
            false => self.staging().join(format!("{}.progress", self.attempt)),
        }
    }

    pub fn stdout_file(&self) -> PathBuf {
        self.staging().join(format!("{}.stdout", self.attempt))
    }

    /// `is_deserted`: no process or abandoned copy can still be writing in it.
    pub async fn remove(self, worker: Arc<Worker>, is_deserted: bool) {
        let files = [self.progress_file(), self.stdout_file()];
        let Self { path, temporary, given, made, .. } = self;
        let remains = Remains { folders: Folders { working: path, temporary }, files, is_deserted };
        if made.elapsed() > SHORT_STAY || given.leaves_spares {
            let clear = move || {
                if is_deserted && given.leaves_spares {
                    worker
                        .cache
                        .spares
                        .keep(given.files.untouched_copies(&remains.folders.working));
                }
                worker.scratch.clear(remains);
            };
            let _ = spawn_blocking(clear).await;
        } else if worker.scratch.gather(remains) {
            sleep(GATHERING).await;
            let _ = spawn_blocking(move || worker.scratch.clear_gathered()).await;
        }
    }

    /// The number that the program has written.
    pub fn progress(&self) -> Option<f64> {
        let inside = if self.is_confined { &self.temporary } else { self.staging() };
        let (mut file, mut text) =
            (scratch::open_inside(inside, self.progress_file()).ok()?, String::new());
        // The last number counts, for a program that appends.
        file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(PROGRESS_BYTES)))
            .ok()?;
        file.take(PROGRESS_BYTES).read_to_string(&mut text).ok()?;
        text.split_whitespace().next_back()?.parse().ok()
    }

    pub(super) fn open(&self, path: &InnerPath) -> Result<File, Invalid> {
        let file = scratch::open_inside(&self.path, path);
        file.map_err(|error| invalid!("cannot read {:?}: {error}", path.as_str()))
    }

    /// The files of BOINC's API count only where they are named.
    pub(super) fn is_meant(&self, path: &InnerPath, by: Option<&Pattern>) -> bool {
        !(self.is_for_boinc && app::is_of_the_api(path.as_str()))
            || by.is_some_and(|pattern| pattern.as_str() == path.as_str())
    }

    /// A file that came with the job says nothing of the unit.
    pub fn has_written(&self, pattern: &Pattern) -> Result<bool, CopyError> {
        let mut found = pattern.find(&self.path, None)?;
        found.retain(|_, kind| *kind != Kind::LinkToNothing);
        Ok(found.keys().any(|path| !self.given.files.is_unwritten(&self.path, path.as_ref())))
    }

    /// What a program has made of a shared file while that changed cannot be trusted.
    pub fn check_shared(&self) -> Result<(), Invalid> {
        self.shared.iter().find_map(|it| it.written_file(&self.path)).map_or(Ok(()), |path| {
            Err(invalid!(
                "a unit on its node wrote to the shared file {path:?}; list what units change in `files`"
            ))
        })
    }

    /// Runs work on its files that is abandoned when this future is dropped.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &CancellationToken) -> Result<T, CopyError> + Send + 'static,
    ) -> Result<T, CopyError> {
        let (folder, abandon) = (self.clone(), CancellationToken::new());
        let _abandon_on_drop = abandon.clone().drop_guard();
        blocking(move || Ok(work(&folder, &abandon))).await?
    }

    /// Lays out the job's files and the unit's own, and the checkpoint over them.
    pub async fn prepare(
        &mut self,
        worker: &Worker,
        assignment: &Assignment,
        invocation: &Invocation,
    ) -> Result<(), Ending> {
        let lease = &assignment.lease;
        let laid_out = self.lay_out(worker, assignment).await;
        let mut origins = laid_out.map_err(|error| obstacle("the job's files", &error))?;
        for file in &lease.files {
            self.add(worker, file).await.map_err(|error| unusable("its file", &error))?;
            origins.insert(file.path.as_str().into(), Origin::Copy(file.sha256));
        }
        let timeline =
            lease.checkpoint.as_ref().unwrap_or(&Contents::default()).timeline(given::now());
        let time = timeline[&Moment::GIVEN];
        self.given = Arc::new(match assignment.has_files() {
            true => self.note_given(worker, time, origins, invocation.clone(), assignment).await?,
            false => {
                let state = vec![Vec::new(); invocation.checkpoint_files.len()];
                Fresh { files: Given::nothing(time), state, ..Fresh::default() }
            }
        });
        match &lease.checkpoint {
            // As for a program that cannot read it, the checkpoint before is then tried.
            Some(contents) => restoring::restore(self, &worker.link, contents, timeline)
                .await
                .map_err(|error| unusable("its checkpoint", &error)),
            None => Ok(()),
        }
    }

    async fn note_given(
        &self,
        worker: &Worker,
        time: i64,
        origins: HashMap<PathBuf, Origin>,
        Invocation { checkpoint_files, mut outputs, .. }: Invocation,
        assignment: &Assignment,
    ) -> Result<Fresh, CopyError> {
        outputs.retain(|_| assignment.spec.checkpointing().is_some());
        let spares = worker.cache.spares.clone();
        self.with(move |folder, _| {
            let paths = |patterns: &[Pattern]| {
                folder.matches(patterns).map(|entries| Vec::from_iter(entries.into_keys()))
            };
            let state = checkpoint_files.chunks(1).map(paths).collect::<Result<_, _>>()?;
            let files = Given::date(&folder.path, time, &origins)?;
            let leaves_spares =
                spares.are_wanted(files.copies()) && stamp::await_a_tick(&folder.path)?;
            Ok(Fresh { files, state, outputs: paths(&outputs)?, leaves_spares })
        })
        .await
    }

    async fn lay_out(
        &mut self,
        worker: &Worker,
        assignment: &Assignment,
    ) -> Result<HashMap<PathBuf, Origin>, client::Error> {
        [&self.path, &self.temporary].iter().try_for_each(|folder| scratch::make(folder))?;
        let mut origins = HashMap::new();
        for (blob, kind) in Vec::from_iter(assignment.bundles()) {
            let cube = assignment.lease.params.get(CUBE).filter(|_| kind == cache::Kind::Formula);
            let is_shared = matches!(kind, cache::Kind::Shared(_));
            let unpacked = worker.cache.copy(&worker.link, &(blob, kind), cube, &self.path).await?;
            match cube {
                // With its cube, the formula is like no other unit's.
                Some(_) => drop(origins.remove(Path::new(CNF_FILE))),
                None => origins.extend(unpacked.origins()),
            }
            self.shared.extend(is_shared.then_some(unpacked));
        }
        Ok(origins)
    }

    async fn add(&self, worker: &Worker, file: &StoredFile) -> Result<(), client::Error> {
        let path = self.path.join(&file.path);
        restoring::vacate(&self.path, &file.path)?;
        let permissions = Permissions::from_mode(if file.executable { 0o755 } else { 0o644 });
        if !worker.cache.spares.take(file.sha256, &permissions, &path) {
            let (spares, size) = (worker.cache.spares.clone(), file.size);
            spawn_blocking(move || spares.make_way_for(size)).await.map_err(io::Error::from)?;
            cache::fetch(&worker.link, file.sha256, &path).await?;
            fs::set_permissions(&path, permissions)?;
        }
        Ok(())
    }
}

/// For what only this unit needs.
fn unusable(what: &str, error: &client::Error) -> Ending {
    match error.is_bad_blob() {
        true => Ending::Failed { reason: format!("{what} is unusable: {error}") },
        false => obstacle(what, error),
    }
}

pub fn obstacle(what: &str, error: &client::Error) -> Ending {
    if error.is_bad_blob() || matches!(error, client::Error::Local(_)) {
        return Ending::NodeFault { reason: format!("cannot lay out {what}: {error}") };
    }
    // The server is away, or has taken the lease back.
    tracing::warn!("cannot fetch {what}: {error}");
    Ending::Returned
}
