//! From a program that has ended to the attempt's last event, with its files.

use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::trouble::Trouble;
use gleaner_protocol::work::{End, Event, Save};
use gleaner_workunits::job::RUN_AGAIN;
use gleaner_workunits::lifecycle::Ending;
use tokio::time::{Instant, sleep_until};

use super::Attempt;
use super::folder::CopyError;
use super::outcome::{self, ExitOutcome, Interruption};
use super::results::Left;
use super::saving::{Copied, Occasion};
use super::supervision::{Ended, Stop};
use crate::keeper::{Exit, Termination};
use crate::outbox::Staged;
use crate::shutdown::Cause;

/// How long an exit inside a batch job waits for a signal that would explain it.
const HOLD: Duration = Duration::from_secs(2);

impl Attempt<'_> {
    pub(super) async fn conclude(&mut self, ended: Ended, time: Duration) -> (Event, Vec<Staged>) {
        let Ended { mut termination, exited_at, asked, straggler } = ended;
        let interruption = self.interruption(exited_at, asked.is_some()).await;
        let mut outcome = self.outcome(&mut termination, interruption);
        // A batch system ends a script's helpers too, and holds nothing against it.
        if let Some(name) = straggler.filter(|_| self.task.is_none()) {
            outcome = outcome::with_a_straggler(outcome, &name);
        }
        let (ending, copy) = match self.with_done_when(outcome).await {
            ExitOutcome::Finished => return self.finish(termination, time).await,
            ExitOutcome::Interrupted { copy } => (self.stop_ending(asked, time).await, copy),
            ExitOutcome::RunAgain => (Ending::RunAgain, true),
            ExitOutcome::Other(ending) => (ending, false),
        };
        let said_saved = ending == Ending::RunAgain || termination.exit == Exit::Code(RUN_AGAIN);
        let copied = match copy {
            true => self.copy_checkpoint(Occasion::Last { said_saved }).await,
            false => Ok(None),
        };
        let (ending, copied) = match copied {
            Err(error) if ending == Ending::RunAgain => (error.into(), Ok(None)),
            copied => (ending, copied),
        };
        let was_too_slow =
            !copy && termination.killed && asked.is_some() && self.spec.checkpointing().is_some();
        let (mut event, mut blobs) = self.leave(ending, termination, time).await;
        blobs.extend(self.tell_of(copied, time, &mut event));
        let grace = self.worker.settings.grace.into();
        event.troubles.extend(was_too_slow.then_some(Trouble::SaveTooSlow { grace }));
        (event, blobs)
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
    pub(super) async fn interruption(
        &self,
        exited_at: Instant,
        asked: bool,
    ) -> Option<Interruption> {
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

    async fn with_done_when(&self, outcome: ExitOutcome) -> ExitOutcome {
        let Some(file) =
            self.invocation.done_when.clone().filter(|_| outcome == ExitOutcome::Finished)
        else {
            return outcome;
        };
        let place = self.place.clone();
        let is_there = self.folder.with(move |folder, _| match place {
            Some(place) => Ok(!place.matches(&file)?.is_empty()),
            None => folder.has_written(&file),
        });
        match is_there.await {
            Ok(true) => ExitOutcome::Finished,
            Ok(false) => ExitOutcome::RunAgain,
            Err(error) => ExitOutcome::Other(error.into()),
        }
    }

    async fn stop_ending(&self, asked: Option<Stop>, time: Duration) -> Ending {
        match asked {
            Some(Stop::Recall) => return Ending::Recalled,
            Some(Stop::Owner | Stop::Fence) => return Ending::Yielded,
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

    /// Whether the unit has printed anything that the attempt's own log does not hold exactly.
    pub(super) fn has_more_stdout(&self, termination: &Termination) -> bool {
        let printed_before = self.lease.checkpoint.iter().any(|it| it.stdout.is_some());
        termination.unrecorded.is_none()
            && (printed_before || !termination.streams.stdout.is_exact())
    }

    async fn finish(&self, termination: Termination, time: Duration) -> (Event, Vec<Staged>) {
        let witness = match self.check_answer(&termination).await {
            Ok(witness) => witness,
            Err(ending) => {
                let (mut event, blobs) = self.leave(ending, termination, time).await;
                // Or the cube would be listed among those with that answer.
                event.end = event.end.map(|end| End { exit_code: None, ..end });
                return (event, blobs);
            }
        };
        let (outputs, has_more) =
            (self.invocation.outputs.clone(), self.has_more_stdout(&termination));
        let mut left = Ok(Left::default());
        if has_more || !outputs.is_empty() || !self.spec.shared.is_empty() {
            let (stop_when, place) = (self.spec.stop_when.clone(), self.place.clone());
            let carried =
                self.lease.checkpoint.as_ref().map(|_| self.invocation.checkpoint_files.clone());
            let copy = self.folder.with(move |folder, abandon| {
                folder.check_shared()?;
                let mut left = match place {
                    Some(place) => place.check_outputs(&outputs).map(|()| Left::default())?,
                    None => folder.copy_result(&outputs, carried.as_deref(), abandon)?,
                };
                has_more.then(|| folder.add_stdout(&mut left, stop_when.as_ref())).transpose()?;
                Ok(left)
            });
            left = copy.await;
        }
        let Left { files, blobs, small, whole_stdout, unmatched, .. } = match left {
            Ok(left) => left,
            Err(error) => return self.leave(error.into(), termination, time).await,
        };
        let mut event =
            self.last_event(Ending::Finished { outputs: files }, termination, time).await;
        event.end = event.end.map(|end| End { whole_stdout, witness, ..end });
        event
            .troubles
            .extend(unmatched.map(|it| Trouble::UnmatchedOutput { pattern: it.into_path() }));
        (Event { small_outputs: small, ..event }, blobs)
    }

    /// For any ending but a result. A failure takes its files along, so that it can be understood.
    pub(super) async fn leave(
        &self,
        ending: Ending,
        termination: Termination,
        time: Duration,
    ) -> (Event, Vec<Staged>) {
        let mut left = Left::default();
        // The server takes no file from a volunteer that it cannot check.
        if matches!(ending, Ending::Failed { .. } | Ending::Overtime)
            && !self.worker.is_a_volunteers
        {
            let (outputs, has_more) =
                (self.invocation.outputs.clone(), self.has_more_stdout(&termination));
            let is_in_place = self.place.is_some();
            let copy = self.folder.with(move |folder, abandon| {
                let mut left = if is_in_place {
                    Left::default()
                } else {
                    folder.copy_failure(&outputs, abandon)
                };
                let _ = has_more.then(|| folder.add_stdout(&mut left, None));
                Ok(left)
            });
            left = copy.await.unwrap_or_default();
        }
        let event = self.last_event(ending, termination, time).await;
        (Event { failure_files: left.files, ..event }, left.blobs)
    }

    /// `None` if it takes no checkpoints.
    pub(super) async fn copy_checkpoint(
        &mut self,
        occasion: Occasion,
    ) -> Result<Option<Copied>, CopyError> {
        let is_on_its_way_out = self.boinc.as_ref().is_some_and(|it| it.finish_status().is_some());
        if self.spec.checkpointing().is_none() || is_on_its_way_out {
            return Ok(None);
        }
        if self.worker.outbox.has_dropped_save(self.lease.attempt) {
            self.saved = Arc::default();
        }
        let (invocation, last, place) =
            (self.invocation.clone(), self.saved.clone(), self.place.clone());
        let copy = move |folder: &super::Folder, abandon: &_| match place {
            Some(place) => folder.note_checkpoint(&place, &invocation, &last, abandon).map(Some),
            None => folder.copy_checkpoint(&invocation, &last, &occasion, abandon).map(Some),
        };
        self.folder.with(copy).await
    }

    /// Adds a copy to an event as the next checkpoint, unless it is the same as the last. Gives the
    /// blobs that it needs.
    pub(super) fn tell_of(
        &mut self,
        copied: Result<Option<Copied>, CopyError>,
        time: Duration,
        event: &mut Event,
    ) -> Vec<Staged> {
        let Copied { saved, blobs, unmatched } = match copied {
            Ok(Some(copied)) => copied,
            Ok(None) => return Vec::new(),
            Err(error) => {
                tracing::warn!("unit {}: no checkpoint: {error}", self.lease.index);
                event.troubles.push(Trouble::copy_failed(error));
                return Vec::new();
            }
        };
        event
            .troubles
            .extend(unmatched.map(|it| Trouble::UnmatchedCheckpoint { pattern: it.into_path() }));
        if let Some(saved) = saved {
            if saved.contents != self.saved.contents {
                self.saves += 1;
                let contents = saved.contents.clone();
                event.save = Some(Save { sequence: self.saves, time: time.into(), contents });
            }
            self.saved = Arc::new(saved);
        }
        blobs
    }

    async fn last_event(
        &self,
        ending: Ending,
        mut termination: Termination,
        time: Duration,
    ) -> Event {
        let has_failed = matches!(ending, Ending::Failed { .. });
        termination.streams = self.with_logs(termination.streams, has_failed).await;
        if let Some(app) = &self.boinc {
            termination.streams.stderr = app.stderr(&termination.streams.stderr);
        }
        let exit_code = match termination.exit {
            // What a program says when it is stopped must not pass for its answer.
            Exit::Code(code) if ending != Ending::Overtime => Some(code),
            _ => None,
        };
        let (cpu, peak_memory) = (termination.cpu, Some(termination.peak_memory));
        let end = End { exit_code, cpu, peak_memory, ..End::new(ending, time.into()) };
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
