//! One attempt, from an empty folder to its last event.

mod conclusion;
mod folder;
mod given;
mod outcome;
mod restoring;
mod results;
mod saving;
mod scan;
mod stragglers;
mod supervision;

use std::io;
use std::path::Path;
use std::sync::Arc;

use gleaner_protocol::work::{COMPLETE, End, Event, Lease};
use gleaner_workunits::job::{Invocation, Kind, StopSignal};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::params::INDEX_VARIABLE;
use gleaner_workunits::{Digest, JobId, JobSpec};
use nix::errno::Errno;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::folder::{CopyError, Folder};
use self::saving::Saved;
use self::supervision::{Supervision, Watched};
use crate::Worker;
use crate::allocation::{self, Gpu};
use crate::boinc::app::App;
use crate::environment::{self, PROGRESS_VARIABLE, StandIns, Variables};
use crate::keeper::{Launch, Recording};
use crate::outbox::Staged;

pub struct Assignment {
    pub job: JobId,
    pub spec: Arc<JobSpec>,
    pub inputs: Arc<[Digest]>,
    /// The job is that of the worker's own user.
    pub is_own: bool,
    pub lease: Lease,
}

impl Assignment {
    fn has_files(&self) -> bool {
        let Self { spec, inputs, lease, .. } = self;
        spec.files.len() + inputs.len() > 0
            || spec.split.formula().is_some()
            || lease.file.is_some()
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
    pub _occupied: oneshot::Sender<()>,
}

struct Attempt<'a> {
    worker: &'a Worker,
    spec: &'a JobSpec,
    lease: &'a Lease,
    invocation: Invocation,
    folder: &'a mut Folder,
    boinc: Option<App>,
    cancellation: Cancellation,
    saved: Arc<Saved>,
    saves: u32,
    /// When the program was started, and later by as long as it has been paused.
    began: Instant,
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
                boinc: None,
                cancellation,
                saved,
                saves: 0,
                began: Instant::now(),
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
            Ok(provided) => self.launch(&slot, provided, assignment.is_own),
            Err(ending) => return unstarted(ending),
        };

        self.began = Instant::now();
        let watched = self.supervise(launch).await;
        let time = self.began.elapsed();
        drop(slot);
        match watched {
            Ok(Watched::NotStarted { errno, mut message }) => {
                if self.worker.confinement.is_some()
                    && (errno == Some(Errno::EACCES as i32) || self.worker.is_a_volunteers)
                {
                    message +=
                        "; units are confined, and the worker's `--readable` gives them more";
                }
                let program = self.invocation.command.first();
                let exists = program.is_some_and(|it| self.folder.path().join(it).is_file());
                unstarted(outcome::of_failed_start(
                    self.spec,
                    &self.invocation,
                    errno,
                    &message,
                    exists,
                ))
            }
            Ok(Watched::Ended(ended)) => {
                let time = time.min(ended.termination.time.duration());
                self.conclude(ended, time).await
            }
            Ok(Watched::Killed(termination, ending)) => self.leave(ending, termination, time).await,
            Err(error) => {
                tracing::warn!("lost the keeper of unit {}: {error}", self.lease.index);
                let stopped = self.interruption(Instant::now(), false).await.is_some();
                unstarted(if stopped { Ending::Yielded } else { Ending::Lost })
            }
        }
    }

    /// Gives the variables of what the job needs the machine to provide.
    async fn prepare(&mut self, assignment: &Assignment) -> Result<Variables, Ending> {
        self.folder.prepare(self.worker, assignment, &self.invocation).await?;
        StandIns::within(self.worker.scratch.root()).provide().map_err(CopyError::Node)?;
        if self.spec.kind == Kind::BoincApp {
            self.boinc = Some(App::set_up(self.folder.path(), self.spec).map_err(CopyError::Node)?);
        }
        let provided = self.worker.provisions.variables(&self.spec.needs.provides).await;
        provided.map_err(|reason| Ending::NodeFault { reason })
    }

    async fn supervise(&mut self, launch: Launch) -> io::Result<Watched> {
        let mut keeper = match self.worker.keepers.take().await {
            Ok(keeper) => keeper,
            Err(error) => {
                return Ok(Watched::NotStarted { errno: None, message: error.to_string() });
            }
        };
        let watched = Supervision::new(self, &mut keeper).run(launch).await?;
        self.worker.keepers.put_back(keeper);
        Ok(watched)
    }

    fn launch(&self, slot: &Slot, provided: Variables, is_own: bool) -> Launch {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let (folder, temporary) = (self.folder.path(), self.folder.temporary());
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
        let mut env = provided;
        env.extend(environment::defaults(cores));
        env.extend(homes.map(|name| named((name, text(temporary)))));
        env.extend(self.invocation.env.iter().cloned());
        env.extend(own.into_iter().chain(allocation::showing(&slot.gpus)).map(named));
        let stand_ins = StandIns::within(self.worker.scratch.root());
        for (_, path) in env.iter_mut().filter(|(name, _)| name == "PATH") {
            *path = text(stand_ins.ahead_of(Some(path.as_ref())).as_ref());
        }

        let confinement = self.worker.confinement.as_ref().map(|all| {
            all.with_folders(&[folder, temporary], !slot.gpus.is_empty())
                .also_reading(stand_ins.folder())
        });
        let signal = self.spec.checkpoint.as_ref().map(|it| it.signal).unwrap_or_default();
        Launch {
            command: self.invocation.command.clone(),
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
