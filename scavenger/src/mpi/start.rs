//! One start of an MPI job on this cluster: its record, and what the server is told of it.

use std::io;
use std::time::Duration;

use gleaner_protocol::mpi::News;
use gleaner_protocol::work::{End, Event, Save};
use gleaner_workunits::lifecycle::Ending;
use tokio::task::spawn_blocking;

use super::folder::{Folder, MpiJobRecord};
use super::lifecycle::Phase;
use crate::{Error, about};

#[derive(Clone)]
pub struct Start {
    pub folder: Folder,
    pub record: MpiJobRecord,
    /// Why its last step failed.
    trouble: Option<String>,
}

impl Start {
    pub fn new(folder: Folder, record: MpiJobRecord) -> Self {
        Self { folder, record, trouble: None }
    }

    pub async fn on_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder, &MpiJobRecord) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (folder, record) = (self.folder.clone(), self.record.clone());
        let done = spawn_blocking(move || work(&folder, &record)).await;
        done.map_err(io::Error::from).flatten().map_err(about(&self.folder.0))
    }

    pub async fn save(&self) -> Result<(), Error> {
        self.on_files(Folder::save).await
    }

    /// For the log, and for the job's status.
    pub fn note(&mut self, outcome: Result<(), Error>) {
        let trouble = outcome.err().map(|error| error.to_string());
        if let Some(words) = trouble.as_ref().filter(|_| trouble != self.trouble) {
            tracing::warn!("MPI job {}: {words}", self.record.assignment.job);
        }
        self.trouble = trouble;
    }

    /// Its record may have been lost. What may be in the queue is then found by its name.
    pub async fn begin(&mut self) -> Result<(), Error> {
        if self.record.assignment.is_queued {
            self.record.phase = Phase::Queued;
        } else if self.folder.records(&self.record).exists() {
            self.record.phase = Phase::Submitting { submits: 1, refusal: None };
        }
        self.save().await
    }

    /// It goes on even if that cannot be saved: every step but a submit can be taken twice.
    pub async fn enter(&mut self, phase: Phase) -> Result<(), Error> {
        (self.record.phase, self.record.missed_for) = (phase, Duration::ZERO);
        self.save().await
    }

    pub async fn end(&mut self, end: End, save: Option<Save>) -> Result<(), Error> {
        let event = Event { end: Some(end), save, ..Event::new(self.record.assignment.attempt) };
        self.enter(Phase::Over(Box::new(event))).await
    }

    pub async fn news(&self) -> News {
        let (mut event, mut trouble) = match &self.record.phase {
            Phase::Over(event) => ((**event).clone(), None),
            Phase::Submitting { refusal, .. } => {
                (Event::new(self.record.assignment.attempt), refusal.clone())
            }
            _ => (Event::new(self.record.assignment.attempt), None),
        };
        match self.on_files(|folder, it| Ok((folder.traces(it)?, folder.streams(it)?))).await {
            Ok((traces, streams)) => {
                (event.started, event.streams) = (traces.has_started, Some(streams));
            }
            Err(error) => {
                // A result is not whole without its output.
                event.end.take_if(|end| matches!(end.ending, Ending::Finished { .. }));
                trouble = Some(error.to_string());
            }
        }
        News {
            job: self.record.assignment.job,
            batch_id: self.record.batch_id.clone(),
            event,
            trouble: self.trouble.clone().or(trouble),
        }
    }

    /// After its news was too large: first its logs are cut short, and come back as files instead.
    pub async fn say_less(&mut self, cause: String) -> Result<(), Error> {
        let had_short_logs = std::mem::replace(&mut self.record.has_short_logs, true);
        match self.record.phase.end().cloned() {
            Some(end) if had_short_logs => self.give_up_files(end, cause).await,
            _ => self.send_files_again().await,
        }
    }

    pub async fn send_files_again(&mut self) -> Result<(), Error> {
        self.record.uploaded = 0;
        match self.record.phase.end().cloned() {
            Some(end) => self.enter(Phase::Returning(end)).await,
            None => self.save().await,
        }
    }

    pub async fn give_up_files(&mut self, end: End, cause: String) -> Result<(), Error> {
        let kept = self.on_files(Folder::keep_work).await;
        let kept =
            kept.map_or(String::new(), |path| format!("; they are kept in {}", path.display()));
        let reason =
            format!("it {}, but its files cannot be brought back: {cause}{kept}", end.ending);
        self.end(End { ending: Ending::Abandoned { reason }, ..end }, None).await
    }
}
