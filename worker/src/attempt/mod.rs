//! One attempt, from an empty folder to its last event.

mod folder;
mod outcome;
mod supervision;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::work::{COMPLETE, End, Event, Lease, Save};
use gleaner_workunits::files::Manifest;
use gleaner_workunits::job::{Invocation, Kind, StopSignal};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{Digest, JobId, JobSpec};
use nix::errno::Errno;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use self::folder::{CopyError, Folder};
use self::outcome::{ExitOutcome, Interruption};
use self::supervision::{Stop, Supervision, Watched};
use crate::Worker;
use crate::boinc::app::App;
use crate::keeper::{Exit, Launch, Termination};
use crate::outbox::Staged;
use crate::shutdown::Cause;

/// How long an exit inside a batch job waits for a signal that would explain it.
const HOLD: Duration = Duration::from_secs(2);

pub struct Assignment {
    pub job: JobId,
    pub spec: Arc<JobSpec>,
    pub inputs: Arc<[Digest]>,
    pub lease: Lease,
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
    pub gpus: Vec<String>,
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
    /// The checkpoint that the server has, or is being sent.
    saved: Manifest,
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
    let mut folder = Folder::new(&worker, lease.attempt);
    let (event, blobs) = match spec.invocation(lease.index, &lease.params) {
        Ok(invocation) => {
            let saved = lease.checkpoint.clone().unwrap_or_default();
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
        match prepared {
            Ok(provided) => drop(self.invocation.env.splice(..0, provided)),
            Err(ending) => return unstarted(ending),
        }

        self.began = Instant::now();
        let watched = self.supervise(self.launch(&slot)).await;
        let time = self.began.elapsed();
        drop(slot);
        match watched {
            Ok(Watched::NotStarted { errno, mut message }) => {
                if self.worker.confinement.is_some() && errno == Some(Errno::EACCES as i32) {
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
            Ok(Watched::Ended { termination, exited_at, asked }) => {
                let interruption = self.interruption(exited_at, asked.is_some()).await;
                self.conclude(termination, interruption, asked, time).await
            }
            Ok(Watched::Killed(termination, ending)) => {
                (self.last_event(ending, termination, time), Vec::new())
            }
            Err(error) => {
                tracing::warn!("lost the keeper of unit {}: {error}", self.lease.index);
                let stopped = self.interruption(Instant::now(), false).await.is_some();
                unstarted(if stopped { Ending::Yielded } else { Ending::Lost })
            }
        }
    }

    /// Gives the variables of what the job needs the machine to provide.
    async fn prepare(&mut self, assignment: &Assignment) -> Result<Vec<(String, String)>, Ending> {
        self.folder.prepare(self.worker, assignment).await?;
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

    fn launch(&self, slot: &Slot) -> Launch {
        let folder = self.folder.path().to_string_lossy().into_owned();
        let own = [
            ("GLEANER_INDEX", self.lease.index.to_string()),
            ("GLEANER_CORES", self.spec.needs.cores.to_string()),
            ("GLEANER_RESUMED", u8::from(self.lease.checkpoint.is_some()).to_string()),
            ("GLEANER_PROGRESS", self.folder.progress_file().to_string_lossy().into_owned()),
            ("CUDA_VISIBLE_DEVICES", slot.gpus.join(",")),
            ("PWD", folder.clone()),
        ];
        let own = own.into_iter().map(|(name, value)| (name.to_owned(), value));
        let annex = self.folder.annex();
        let homes = annex.into_iter().flat_map(|annex| {
            ["HOME", "TMPDIR"].map(|name| (name.to_owned(), annex.to_string_lossy().into_owned()))
        });
        let confinement = self.worker.confinement.as_ref().zip(annex);
        let signal = self.spec.checkpoint.as_ref().map(|it| it.signal).unwrap_or_default();
        Launch {
            command: self.invocation.command.clone(),
            env: homes.chain(self.invocation.env.iter().cloned()).chain(own).collect(),
            folder,
            ignore_term: signal != StopSignal::Term || self.boinc.is_some(),
            confinement: confinement
                .map(|(it, annex)| it.with_folders(&[self.folder.path(), annex])),
        }
    }

    /// In thousandths, if the program has given a number from 0 to 1.
    fn progress(&self) -> Option<u16> {
        let share = self.boinc.as_ref().map_or_else(|| self.folder.progress(), |it| it.progress)?;
        (0.0..=1.0).contains(&share).then_some((share * f64::from(COMPLETE)).round() as u16)
    }

    fn outcome(
        &self,
        termination: &mut Termination,
        interruption: Option<Interruption>,
    ) -> ExitOutcome {
        let Some(app) = &self.boinc else {
            return outcome::of_exit(self.spec, termination, interruption);
        };
        let status = app.finish_status();
        if let (Exit::Code(code @ 0), Some(status)) = (&mut termination.exit, status) {
            // A script around it may have dropped the code.
            *code = status;
        }
        let outcome = outcome::of_exit(self.spec, termination, interruption);
        outcome::of_a_boinc_app(outcome, termination.exit, status, app.has_saved())
    }

    /// Whether an exit may be the answer to a stop. A program can get the batch system's signal,
    /// save and exit 0 before the worker gets its own, so an exit is held for a while.
    async fn interruption(&self, exited_at: Instant, asked: bool) -> Option<Interruption> {
        if asked {
            return Some(Interruption::Asked);
        }
        let held = async {
            if self.worker.settings.in_batch_job {
                sleep_until(exited_at + HOLD).await;
            }
        };
        tokio::select! {
            biased;
            signalled = self.worker.shutdown.signalled() => {
                Some(Interruption::SignalAfter(signalled.saturating_duration_since(exited_at)))
            }
            () = held => None,
        }
    }

    async fn conclude(
        &mut self,
        mut termination: Termination,
        interruption: Option<Interruption>,
        asked: Option<Stop>,
        time: Duration,
    ) -> (Event, Vec<Staged>) {
        let outcome = self.outcome(&mut termination, interruption);
        let (ending, copy) = match self.with_done_when(outcome).await {
            ExitOutcome::Finished => {
                let (ending, blobs) = match self.folder.copy_outputs(&self.invocation.outputs).await
                {
                    Ok((outputs, blobs)) => (Ending::Finished { outputs }, blobs),
                    Err(error) => (error.into(), Vec::new()),
                };
                return (self.last_event(ending, termination, time), blobs);
            }
            ExitOutcome::Interrupted { copy } => (self.stop_ending(asked, time).await, copy),
            ExitOutcome::RunAgain => (Ending::RunAgain, true),
            ExitOutcome::Other(ending) => (ending, false),
        };
        let copied = if copy { self.copy_checkpoint().await } else { Ok(None) };
        let (ending, copied) = match copied {
            Ok(copied) => (ending, copied),
            Err(error) if ending == Ending::RunAgain => (error.into(), None),
            Err(error) => {
                tracing::warn!("unit {}: no last checkpoint: {error}", self.lease.index);
                (ending, None)
            }
        };
        let (save, blobs) = copied.and_then(|copied| self.changes(copied, time)).unzip();
        (Event { save, ..self.last_event(ending, termination, time) }, blobs.unwrap_or_default())
    }

    async fn with_done_when(&self, outcome: ExitOutcome) -> ExitOutcome {
        let Some(file) =
            self.invocation.done_when.clone().filter(|_| outcome == ExitOutcome::Finished)
        else {
            return outcome;
        };
        match self.folder.has(file).await {
            Ok(true) => ExitOutcome::Finished,
            Ok(false) => ExitOutcome::RunAgain,
            Err(error) => ExitOutcome::Other(error.into()),
        }
    }

    async fn stop_ending(&self, asked: Option<Stop>, time: Duration) -> Ending {
        match asked {
            Some(Stop::Recall) => return Ending::Recalled,
            Some(Stop::Owner) => return Ending::Yielded,
            Some(Stop::TimeLimit) => return Ending::Overtime,
            Some(Stop::Shutdown) | None => {}
        }
        match (self.worker.shutdown.begun().await.cause, &self.worker.settings.placeholder) {
            (Cause::Deadline, Some(placeholder)) => Ending::OutOfTime {
                longest: placeholder.time_offer().is_about_longest(time.into()),
            },
            _ => Ending::Yielded,
        }
    }

    async fn copy_checkpoint(&self) -> Result<Option<(Manifest, Vec<Staged>)>, CopyError> {
        let is_on_its_way_out = self.boinc.as_ref().is_some_and(|it| it.finish_status().is_some());
        match self.spec.checkpointing().filter(|_| !is_on_its_way_out) {
            Some(_) => self.folder.copy_checkpoint(&self.invocation).await,
            None => Ok(None),
        }
    }

    /// A copy as the next checkpoint, with only the files that changed. `None` if none did.
    fn changes(
        &mut self,
        (files, mut blobs): (Manifest, Vec<Staged>),
        time: Duration,
    ) -> Option<(Save, Vec<Staged>)> {
        if self.worker.outbox.has_dropped_save(self.lease.attempt) {
            self.saved.clear();
        }
        if files == self.saved {
            return None;
        }
        let earlier = std::mem::replace(&mut self.saved, files.clone());
        let earlier: std::collections::HashSet<_> =
            earlier.iter().map(|file| file.sha256).collect();
        blobs.retain(|blob| !earlier.contains(&blob.source.digest));
        self.saves += 1;
        Some((Save { sequence: self.saves, time: time.into(), files }, blobs))
    }

    fn last_event(&self, ending: Ending, mut termination: Termination, time: Duration) -> Event {
        if let Some(app) = &self.boinc {
            termination.streams.stderr = app.stderr(&termination.streams.stderr);
        }
        let exit_code = match termination.exit {
            // What a program says when it is stopped must not pass for its answer.
            Exit::Code(code) if ending != Ending::Overtime => Some(code),
            _ => None,
        };
        let end = End { ending, exit_code, time: time.into(), cpu: termination.cpu };
        Event {
            streams: Some(termination.streams),
            progress: (!matches!(end.ending, Ending::Finished { .. }))
                .then(|| self.progress())
                .flatten(),
            end: Some(end),
            ..Event::started(self.lease.attempt)
        }
    }
}
