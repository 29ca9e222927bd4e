//! One attempt, from an empty folder to its last event.

mod conclusion;
mod cubes;
mod folder;
mod given;
mod outcome;
mod place;
mod restoring;
mod results;
mod saving;
mod scan;
mod stragglers;
mod supervision;
mod task;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::work::{COMPLETE, End, Event, Lease};
use gleaner_transport::blocking;
use gleaner_workunits::job::{Invocation, Kind, StopSignal};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::mpi::TaskLaunch;
use gleaner_workunits::output::Streams;
use gleaner_workunits::params::INDEX_VARIABLE;
use gleaner_workunits::{Digest, JobId, JobSpec, Span, script};
use nix::errno::Errno;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::folder::{CopyError, Folder};
use self::place::UsersFolder;
use self::saving::Saved;
use self::supervision::{Supervision, Watched};

use crate::allocation::{self, Gpu};
use crate::boinc::app::App;
use crate::environment::{self, PROGRESS_VARIABLE, StandIns, Variables};
use crate::keeper::{Handed, Launch, Recording, Seat};
use crate::outbox::Staged;
use crate::{Worker, cache, lock};

pub struct Assignment {
    pub job: JobId,
    pub first_version: JobId,
    pub spec: Arc<JobSpec>,
    pub inputs: Arc<[Digest]>,
    /// The job is that of the worker's own user.
    pub is_own: bool,
    pub lease: Lease,
}

impl Assignment {
    fn has_files(&self) -> bool {
        let Self { spec, inputs, lease, .. } = self;
        !spec.in_place && spec.common_files().count() + inputs.len() + lease.files.len() > 0
    }

    fn bundles(&self) -> impl Iterator<Item = cache::Key> {
        let Self { spec, inputs, .. } = self;
        (spec.files.iter().map(|&blob| (blob, cache::Kind::Files)))
            .chain(
                spec.shared.iter().map(|&blob| (blob, cache::Kind::Shared(spec.project.clone()))),
            )
            .chain(inputs.iter().map(|&blob| (blob, cache::Kind::Results)))
            .chain(spec.split.formula().map(|&blob| (blob, cache::Kind::Formula)))
            .filter(|_| !spec.in_place)
    }

    /// Whether its folder is quickly made, and small enough to wait in a series.
    pub fn is_light(&self, worker: &Worker) -> bool {
        let Self { spec, lease, .. } = self;
        !spec.in_place
            && spec.kind != Kind::BoincApp
            && lease.files.is_empty()
            && spec.checkpointing().is_none()
            && lease.split_after != Some(Span::ZERO)
            && self.bundles().all(|bundle| worker.cache.is_light(&bundle))
    }
}

/// The server's word on a running attempt.
#[derive(Clone, Default)]
pub struct Cancellation {
    /// Nobody needs its result.
    pub revoked: CancellationToken,
    /// Its job is paused.
    pub recalled: CancellationToken,
}

/// Dropping it frees the slot.
pub struct Slot {
    pub gpus: Vec<Gpu>,
    pub seat: Seat,
    pub _occupied: oneshot::Sender<()>,
}

struct Attempt<'a> {
    worker: &'a Worker,
    spec: &'a JobSpec,
    lease: &'a Lease,
    invocation: Invocation,
    /// Its own. In place, that holds only what Gleaner needs.
    folder: &'a mut Folder,
    place: Option<UsersFolder>,
    boinc: Option<App>,
    task: Option<TaskLaunch>,
    cancellation: Cancellation,
    saved: Arc<Saved>,
    saves: u32,
    /// When the program was started, and later by as long as it has been paused.
    began: Instant,
    paused: Duration,
}

pub async fn run(
    worker: Arc<Worker>,
    assignment: Assignment,
    slot: Slot,
    cancellation: Cancellation,
) {
    let Assignment { job, spec, lease, .. } = &assignment;
    tracing::debug!("starting job {job}, unit {}, under lease {}", lease.index, lease.attempt);
    let mut folder = Folder::new(&worker, &assignment);
    lock(&worker.places).insert(lease.attempt, folder.path().to_owned());
    let (event, blobs) = match spec.invocation(lease.index, &lease.params) {
        Ok(invocation) => {
            let saved = Arc::new(lease.checkpoint.clone().unwrap_or_default().into());
            let (worker, folder) = (&*worker, &mut folder);
            Attempt {
                worker,
                spec,
                lease,
                invocation,
                folder,
                place: None,
                boinc: None,
                task: None,
                cancellation,
                saved,
                saves: 0,
                began: Instant::now(),
                paused: Duration::ZERO,
            }
            .run(&assignment, slot)
            .await
        }
        Err(error) => {
            (Event::unstarted(lease.attempt, Ending::Failed { reason: error.0 }), Vec::new())
        }
    };
    if let Some(End { ending: Ending::NodeFault { reason }, .. }) = &event.end
        && worker.confinement.is_some()
    {
        // Only this machine's owner can give its units more.
        tracing::warn!("job {job} cannot run here: {reason}");
    }
    event.end.iter().for_each(|end| tracing::debug!("lease {}: {}", lease.attempt, end.ending));
    lock(&worker.places).remove(&lease.attempt);
    // A program counts as started only once its keeper has seen its last process go.
    let is_deserted = event.started;
    worker.outbox.post(event, blobs);
    folder.remove(worker, is_deserted).await;
}

impl Attempt<'_> {
    async fn run(mut self, assignment: &Assignment, slot: Slot) -> (Event, Vec<Staged>) {
        let id = self.lease.attempt;
        let unstarted = |ending| (Event::unstarted(id, ending), Vec::new());
        let (worker, cancellation) = (self.worker, self.cancellation.clone());
        let prepared = tokio::select! {
            biased;
            _ = worker.shutdown.begun() => Err(Ending::Returned),
            () = cancellation.revoked.cancelled() => Err(Ending::Revoked),
            () = cancellation.recalled.cancelled() => Err(Ending::Returned),
            prepared = self.prepare(assignment) => prepared,
        };
        let launch = match prepared {
            Ok(_) if self.lease.split_after == Some(Span::ZERO) => {
                return unstarted(self.split().await);
            }
            Ok(provided) => self.launch(&slot, provided, assignment.is_own),
            Err(ending) => return unstarted(ending),
        };

        let Slot { seat, _occupied: slot, .. } = slot;
        let mut watched = self.supervise(seat, launch).await;
        let time = self.began.elapsed();
        if let Ok(Watched::Killed(_, ending @ Ending::Split { .. })) = &mut watched {
            // In its slot, since this takes a core and the solver's memory.
            *ending = self.split().await;
        }
        drop(slot);
        match watched {
            Ok(Watched::NotStarted { errno: Some(errno), .. }) if errno == Errno::ETIME as i32 => {
                unstarted(Ending::Returned)
            }
            Ok(Watched::NotStarted { errno, mut message }) => {
                if self.worker.confinement.is_some()
                    && (errno == Some(Errno::EACCES as i32) || self.worker.is_a_volunteers)
                {
                    message +=
                        "; units are confined, and the worker's `--readable` gives them more";
                }
                let program = self.invocation.command.first();
                let exists = program.is_some_and(|it| self.working_folder().join(it).is_file());
                unstarted(outcome::of_failed_start(
                    self.spec,
                    &self.invocation,
                    errno,
                    &message,
                    exists,
                ))
            }
            Ok(Watched::Ended(ended)) => {
                // The worker may hear of a start or an end much later.
                let time = ended.termination.time.duration().saturating_sub(self.paused);
                self.conclude(ended, time).await
            }
            Ok(Watched::Killed(termination, ending)) => self.leave(ending, termination, time).await,
            Err(error) => {
                tracing::warn!("lost the keeper of unit {}: {error}", self.lease.index);
                let stopped = self.interruption(Instant::now(), false).await.is_some();
                // In place, only a loss says that the program may have run.
                unstarted(if stopped && !self.spec.runs_once() {
                    Ending::Yielded
                } else {
                    Ending::Lost
                })
            }
        }
    }

    /// Gives the variables that the job has recorded, and those of what it needs provided.
    async fn prepare(&mut self, assignment: &Assignment) -> Result<Variables, Ending> {
        self.place = self.find_place().await?;
        self.folder.prepare(self.worker, assignment, &self.invocation).await?;
        self.task = self.set_up_task(assignment).await?;
        StandIns::within(self.worker.scratch.root()).provide().map_err(CopyError::Node)?;
        if self.spec.kind == Kind::BoincApp {
            self.boinc = Some(App::set_up(self.folder.path(), self.spec).map_err(CopyError::Node)?);
        }
        let JobSpec { needs, recorded_env, .. } = self.spec;
        let provided = self.worker.provisions.variables(&needs.provides, recorded_env).await;
        provided.map_err(|reason| Ending::NodeFault { reason })
    }

    async fn find_place(&mut self) -> Result<Option<UsersFolder>, Ending> {
        let Some(place) = self.spec.place.clone() else { return Ok(None) };
        let program = self.spec.own_program().ok().flatten();
        let find = move || {
            let found = UsersFolder::find(&place)?;
            Ok((program.map(|it| script::interpreter_if_needed(&found.path().join(it))), found))
        };
        let found = match self.worker.confinement {
            Some(_) => Err("it runs in place, and units are confined there".to_owned()),
            None => blocking(move || Ok(find())).await.map_err(CopyError::Node)?,
        };
        let (interpreter, found) = found.map_err(|reason| Ending::NodeFault { reason })?;
        self.invocation.command.splice(..0, interpreter.unwrap_or_default());
        lock(&self.worker.places).insert(self.lease.attempt, found.path().to_owned());
        Ok(Some(found))
    }

    async fn set_up_task(
        &self,
        Assignment { first_version, spec, lease, .. }: &Assignment,
    ) -> Result<Option<TaskLaunch>, CopyError> {
        let Some(array) = spec.array.clone() else { return Ok(None) };
        let (installation, spec, place) =
            (self.worker.sender.installation, spec.clone(), self.place.clone());
        let identity = task::Identity {
            installation,
            job: *first_version,
            index: lease.index,
            restarts: lease.starts,
        };
        self.folder
            .with(move |folder, _| {
                task::set_up(&array, &spec, identity, (folder, place.as_ref())).map(Some)
            })
            .await
    }

    fn working_folder(&self) -> &Path {
        let of_a_task = self.task.as_ref().map(|task| task.folder.as_path());
        of_a_task.or(self.place.as_ref().map(UsersFolder::path)).unwrap_or(self.folder.path())
    }

    /// A task's output goes to files, as under its batch system.
    async fn with_logs(&self, own: Streams, has_failed: bool) -> Streams {
        let Some(task) = &self.task else { return own };
        let logs = task::Logs(task.stdout.clone(), task.stderr.clone());
        blocking(move || Ok(logs.read(own, has_failed))).await.unwrap_or_default()
    }

    async fn supervise(&mut self, seat: Seat, launch: Launch) -> io::Result<Watched> {
        let not_started = |errno, message| Ok(Watched::NotStarted { errno, message });
        let (mut keeper, launches) = match seat.await_turn(launch, &self.worker.keepers).await? {
            Handed::Keeper(keeper, launches) => (keeper, launches),
            Handed::Nothing(error) => return not_started(None, error.to_string()),
            Handed::Withdrawn => return not_started(Some(Errno::ETIME as i32), String::new()),
        };
        self.began = Instant::now();
        let watched = Supervision::new(self, &mut keeper).run(launches).await;
        match watched {
            Ok(_) => self.worker.keepers.put_back(keeper),
            Err(_) => self.worker.keepers.see_off(keeper).await,
        }
        watched
    }

    fn launch(&self, slot: &Slot, provided: Variables, is_own: bool) -> Launch {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let (folder, temporary) = (self.working_folder(), self.folder.temporary());
        let (cores, has_checkpoints) = (self.spec.needs.cores, self.spec.checkpointing().is_some());
        let named = |(name, value): (&str, String)| (name.to_owned(), value);
        let homes = ["TMPDIR"].into_iter().chain(self.worker.confinement.as_ref().map(|_| "HOME"));
        let own = [
            (INDEX_VARIABLE, self.lease.index.to_string()),
            ("GLEANER_CORES", cores.to_string()),
            ("GLEANER_RESUMED", u8::from(self.lease.checkpoint.is_some()).to_string()),
            (PROGRESS_VARIABLE, text(&self.folder.progress_file())),
            ("PWD", text(folder)),
        ];
        // Later ones win.
        let threads = self
            .task
            .as_ref()
            .map_or(cores, |task| environment::threads_within(task.threads, &provided));
        let mut env = provided;
        env.extend(environment::defaults(threads));
        env.extend(homes.map(|name| named((name, text(temporary)))));
        env.extend(
            self.task.iter().flat_map(|task| &task.env).chain(&self.invocation.env).cloned(),
        );
        env.extend(own.into_iter().chain(allocation::showing(&slot.gpus)).map(named));
        let stand_ins = StandIns::within(self.worker.scratch.root());
        for (_, path) in env.iter_mut().filter(|(name, _)| name == "PATH") {
            *path = text(stand_ins.ahead_of(Some(path.as_ref())).as_ref());
        }

        let confinement = self.worker.confinement.as_ref().map(|all| {
            all.with_folders(&[self.folder.path(), temporary], !slot.gpus.is_empty())
                .also_reading(stand_ins.folder())
        });
        let signal = self.spec.checkpoint.as_ref().map(|it| it.signal).unwrap_or_default();
        Launch {
            command: self
                .task
                .as_ref()
                .map_or(&self.invocation.command, |task| &task.command)
                .clone(),
            deadline: None,
            env,
            withheld: if is_own { Vec::new() } else { self.worker.private_variables.clone() },
            folder: text(folder),
            ignore_term: signal != StopSignal::Term || self.boinc.is_some(),
            confinement,
            stdout: Some(Recording {
                path: text(&self.folder.stdout_file()),
                always: has_checkpoints,
            }),
        }
    }

    /// In thousandths, if the program has given a number from 0 to 1.
    fn progress(&self) -> Option<u16> {
        let share = self.boinc.as_ref().map_or_else(|| self.folder.progress(), |it| it.progress)?;
        (0.0..=1.0).contains(&share).then_some((share * f64::from(COMPLETE)).round() as u16)
    }
}
