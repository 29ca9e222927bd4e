//! Takes one start of an MPI job through the batch system: its files there, its submit, and its files back.

use std::io;
use std::time::Duration;

use gleaner_adapters::{BatchSystem, OwnJob};
use gleaner_protocol::mpi::{MpiAssignment, News};
use gleaner_protocol::work::{End, Event, Save};
use gleaner_transport::client::{self, BlobSource, Client};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::mpi::{Follower, Mpi, Request, Terms};
use gleaner_workunits::{Invalid, Span, invalid};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use super::folder::{Folder, MpiJobRecord};
use super::lifecycle::{self, Observation, Phase, Step};
use super::{Supervision, Wrapper, family};
use crate::config::Config;
use crate::placeholder::text_of;
use crate::{Error, about};

/// One job's transfers then give way to the others, and go on in a later round.
pub const TRANSFER_TIME: Duration = Duration::from_secs(20);
/// A submit that fails later than this has timed out, and may have worked.
const QUICK_ANSWER: Duration = Duration::from_secs(20);

pub struct Start {
    folder: Folder,
    pub record: MpiJobRecord,
    /// Why its last step failed.
    trouble: Option<String>,
}

pub struct Steps {
    pub client: Client,
    pub config: Config,
    pub batch: Box<dyn BatchSystem>,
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
        self.on_files(Folder::save).await
    }

    /// Only a submit must wait until that is on disk. The other steps can be taken twice.
    async fn enter(&mut self, phase: Phase) -> Result<(), Error> {
        (self.record.phase, self.record.missed_for) = (phase, Duration::ZERO);
        self.on_files(Folder::save).await
    }

    async fn end(&mut self, end: End, save: Option<Save>) -> Result<(), Error> {
        let event = Event { end: Some(end), save, ..Event::new(self.record.assignment.attempt) };
        self.enter(Phase::Over(Box::new(event))).await
    }

    pub async fn news(&self) -> News {
        let mut event = match &self.record.phase {
            Phase::Over(event) => (**event).clone(),
            _ => Event::new(self.record.assignment.attempt),
        };
        let mut trouble = self.trouble.clone();
        match self.on_files(|folder, it| Ok((folder.traces(it)?, folder.streams(it)?))).await {
            Ok((traces, streams)) => {
                (event.started, event.streams) = (traces.has_started, Some(streams));
            }
            // A result is not whole without its output.
            Err(error) if event.outputs().is_some() => {
                (event.end, trouble) = (None, Some(error.to_string()))
            }
            Err(error) => trouble = Some(error.to_string()),
        }
        News { batch_id: self.record.batch_id.clone(), event, trouble }
    }

    /// After its news was too large: first its logs are cut short, and come back as files instead.
    pub async fn say_less(&mut self, error: &client::Error) -> Result<(), Error> {
        let had_short_logs = std::mem::replace(&mut self.record.has_short_logs, true);
        match self.record.phase.end().cloned() {
            Some(end) if had_short_logs => self.give_up_files(end, error.to_string()).await,
            Some(end) => {
                (self.record.outputs, self.record.uploaded) = (None, 0);
                self.enter(Phase::Returning(end)).await
            }
            None => self.on_files(Folder::save).await,
        }
    }

    async fn give_up_files(&mut self, end: End, cause: String) -> Result<(), Error> {
        let kept = self.on_files(Folder::keep_work).await;
        let kept =
            kept.map_or(String::new(), |path| format!("; they are kept in {}", path.display()));
        let reason =
            format!("it {}, but its files cannot be brought back: {cause}{kept}", end.ending);
        self.end(End { ending: Ending::Abandoned { reason }, ..end }, None).await
    }
}

impl Steps {
    pub async fn advance(
        &mut self,
        start: &mut Start,
        listing: &[OwnJob],
        passed: Duration,
    ) -> Result<(), Error> {
        let mpi = start.record.assignment.spec.mpi.clone().unwrap_or_default();
        match start.record.phase {
            Phase::Preparing if start.record.is_stopping() => {
                self.conclude(start, &mpi, End::new(Ending::Revoked, Span::ZERO)).await?;
            }
            Phase::Preparing => return self.prepare(start, &mpi).await,
            Phase::Submitting { .. } | Phase::Queued => {
                self.follow(start, &mpi, listing, passed).await?
            }
            Phase::Returning(_) | Phase::Over(_) => {}
        }
        match start.record.phase.clone() {
            Phase::Returning(end) if start.record.is_dismissed => {
                start.end(End { ending: Ending::Revoked, ..end }, None).await
            }
            Phase::Returning(end) => self.bring_back(start, end).await,
            _ => Ok(()),
        }
    }

    async fn follow(
        &mut self,
        start: &mut Start,
        mpi: &Mpi,
        listing: &[OwnJob],
        passed: Duration,
    ) -> Result<(), Error> {
        let name = start.record.name();
        let ids =
            Vec::from_iter(listing.iter().filter(|it| it.name == name).map(|it| it.id.clone()));
        let (is_in_queue, is_stopping) = (!ids.is_empty(), start.record.is_stopping());
        let traces = start.on_files(Folder::traces).await;
        if let (Ok(traces), true) = (&traces, is_in_queue) {
            self.watch_its_use(start, traces.age, &ids).await;
        }
        if is_stopping && is_in_queue {
            self.batch.cancel(&ids).await?;
        }
        let (traces, record) = (traces?, &mut start.record);
        record.batch_id =
            record.batch_id.take().or(ids.first().cloned()).or(traces.batch_id.clone());
        record.missed_for = if is_in_queue { Duration::ZERO } else { record.missed_for + passed };
        let copies = if family(self.config.scheduler).runs_once() { 1 } else { mpi.ranks };
        let missed_for = record.missed_for;
        let seen = Observation { is_in_queue, is_stopping, traces: &traces, missed_for, copies };
        match lifecycle::next(&record.phase, &seen, mpi) {
            Step::Submit => self.submit(start, mpi).await,
            Step::Adopt => start.enter(Phase::Queued).await,
            Step::Conclude(end) => self.conclude(start, mpi, end).await,
            Step::Wait if is_in_queue => Ok(()),
            Step::Wait => start.on_files(Folder::save).await,
        }
    }

    /// For a system that forgets a job as it ends, and a job that is killed before it can say a word.
    async fn watch_its_use(&mut self, start: &mut Start, age: Option<Duration>, ids: &[String]) {
        let record = &mut start.record;
        let is_due = |&age: &Duration| record.is_stopping() || record.seen.is_stale_at(age);
        let (Some(age), Some(id)) = (age.filter(is_due), ids.first()) else { return };
        if record.seen.cores == 0 {
            let given =
                self.batch.allocations(&OwnJob { id: id.clone(), name: record.name() }).await;
            record.seen.cores = given.unwrap_or_default().iter().map(|it| it.cores).sum();
        }
        record.seen.time = age.into();
        // This is only a stand-in for the system's own figures.
        let _ = start.on_files(Folder::save).await;
    }

    async fn conclude(&mut self, start: &mut Start, mpi: &Mpi, end: End) -> Result<(), Error> {
        let record = &start.record;
        let given = match record.batch_id.clone() {
            Some(id) => self.batch.allocations(&OwnJob { id, name: record.name() }).await,
            None => Ok(Vec::new()),
        };
        let mut end = lifecycle::charged(end, &given.unwrap_or_default(), record.seen, mpi);
        let has_begun = start.on_files(Folder::traces).await?.has_started;
        if record.assignment.is_cancelled {
            let has_files = has_begun || !record.assignment.checkpoint.is_empty();
            end.ending = lifecycle::cancelled(end.ending, has_files);
        }
        match has_begun {
            true => start.enter(Phase::Returning(end)).await,
            false => start.end(end, None).await,
        }
    }

    /// The server is trusted with neither who may send jobs nor where they go.
    fn admit(&self, assignment: &MpiAssignment, mpi: &Mpi) -> Result<(), Invalid> {
        let settings = &self.config.mpi;
        let admission = settings.admission(self.config.scheduler, false);
        admission.ok_or_else(|| invalid!("it takes no MPI jobs"))?.admit(&assignment.user, mpi)?;
        assignment.spec.check()?;
        let is_open = |name: &str| {
            settings.partitions.is_empty() || settings.partitions.iter().any(|it| it == name)
        };
        let named =
            mpi.partition.iter().map(|it| it.as_str()).chain(assignment.partition.as_deref());
        match named.into_iter().find(|name| !is_open(name) || name.contains(char::is_whitespace)) {
            Some(name) => Err(invalid!("it does not offer the partition {name}")),
            None => Ok(()),
        }
    }

    async fn prepare(&mut self, start: &mut Start, mpi: &Mpi) -> Result<(), Error> {
        let laid_out = match self.admit(&start.record.assignment, mpi) {
            Ok(()) if start.folder.work().exists() => Ok(()),
            Ok(()) => match timeout(TRANSFER_TIME, self.fetch(start)).await {
                Ok(Ok(())) => start.on_files(|folder, it| folder.lay_out(&it.assignment)).await,
                Ok(Err(error)) if error.is_transient() => return Err(error.into()),
                Ok(Err(error)) => Err(error.into()),
                Err(_) => return Ok(()),
            },
            Err(error) => Err(error.into()),
        };
        match laid_out {
            Ok(()) => self.submit(start, mpi).await,
            Err(error) => start.end(lifecycle::refused(error.to_string()), None).await,
        }
    }

    async fn fetch(&self, Start { folder, record, .. }: &Start) -> Result<(), client::Error> {
        let MpiAssignment { spec, inputs, checkpoint, .. } = &record.assignment;
        let saved = checkpoint.iter().map(|file| &file.sha256);
        for &blob in Vec::from_iter(spec.files.iter().chain(&**inputs).chain(saved)) {
            let (whole, partial) = (folder.blob(blob), folder.blob(blob).with_extension("partial"));
            if !whole.exists() {
                self.client.download(blob, &partial).await?;
                tokio::fs::rename(partial, whole).await?;
            }
        }
        Ok(())
    }

    /// Writes its wrapper, and puts on disk that it is about to be submitted.
    async fn write_wrapper(
        &self,
        start: &Start,
        mpi: &Mpi,
        phase: Phase,
    ) -> Result<(gleaner_adapters::MpiJob, std::path::PathBuf), Error> {
        let (Start { folder, record, .. }, settings) = (start, &self.config.mpi);
        let (spec, family) = (&record.assignment.spec, family(self.config.scheduler));
        let (name, work, records) = (record.name(), folder.work(), folder.records(record));
        let usual = settings.terms(family, spec.title());
        let terms = Terms {
            name: Some(&name),
            partition: record.assignment.partition.as_deref().or(usual.partition),
            follower: Some(Follower { log_folder: text_of(&records)? }),
            ..usual
        };
        let mut request = Request::new(mpi, &terms)?;
        request.options.extend(settings.args.iter().cloned());
        let job = super::job(mpi, &terms, &request, &work);
        let wrapper = Wrapper {
            family,
            request: &request,
            remark: self.batch.mpi_remark(&job),
            mpi,
            command: &spec.command,
            env: &spec.env,
            launcher: settings.launcher(mpi, family)?,
            prologue: &settings.prologue,
            folder: &work,
            title: spec.title(),
            supervision: Supervision::Scavenger(&records),
        };
        let text = wrapper.text()?;
        let write = move |folder: &Folder, record: &MpiJobRecord| {
            folder.make_room_for(&request)?;
            let path = folder.write_script(record, &text)?;
            folder.save(&MpiJobRecord { phase, ..record.clone() }).map(|()| path)
        };
        Ok((job, start.on_files(write).await?))
    }

    async fn submit(&mut self, start: &mut Start, mpi: &Mpi) -> Result<(), Error> {
        let submits = if let Phase::Submitting { submits, .. } = start.record.phase {
            submits + 1
        } else {
            1
        };
        let unanswered = Phase::Submitting { submits, refusal: None };
        let (job, script) = match self.write_wrapper(start, mpi, unanswered.clone()).await {
            Ok(written) => written,
            Err(error) => return start.end(lifecycle::refused(error.to_string()), None).await,
        };
        (start.record.phase, start.record.missed_for) = (unanswered, Duration::ZERO);
        let began = Instant::now();
        let phase = match self.batch.submit_mpi(&job, &script).await {
            Ok(id) => {
                let MpiAssignment { job, user, .. } = &start.record.assignment;
                tracing::info!("submitted MPI job {job} of {user} as job {id}");
                start.record.batch_id = Some(id);
                Phase::Queued
            }
            Err(error) if began.elapsed() < QUICK_ANSWER => {
                Phase::Submitting { submits, refusal: Some(error.to_string()) }
            }
            Err(error) => return Err(error.into()),
        };
        start.enter(phase).await
    }

    /// What a start that failed or was cancelled wrote comes back too, as a checkpoint.
    async fn bring_back(&mut self, start: &mut Start, mut end: End) -> Result<(), Error> {
        let is_done = matches!(end.ending, Ending::Finished { .. });
        let found = match start.record.outputs.clone() {
            Some(found) => Ok(found),
            None => start.on_files(move |folder, it| folder.outputs(it, is_done)).await,
        };
        let (files, missing) = match found {
            Ok(found) => start.record.outputs.insert(found).clone(),
            Err(error) => return start.give_up_files(end, error.to_string()).await,
        };
        match timeout(TRANSFER_TIME, self.upload(start)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) if error.is_transient() => {
                return start.on_files(Folder::save).await.and(Err(error.into()));
            }
            Ok(Err(error)) => return start.give_up_files(end, error.to_string()).await,
            Err(_) => return start.on_files(Folder::save).await,
        }
        if let Some(path) = missing.filter(|_| is_done) {
            let reason = format!("the output {:?} was not written", path.as_str());
            end.ending = Ending::Failed { reason };
        }
        if let Ending::Finished { outputs } = &mut end.ending {
            *outputs = files;
            return start.end(end, None).await;
        }
        let save = Save { sequence: 1, time: end.time, contents: files.into() };
        start.end(end, Some(save)).await
    }

    async fn upload(&self, Start { folder, record, .. }: &mut Start) -> Result<(), client::Error> {
        for file in record.outputs.iter().flat_map(|(files, _)| files).skip(record.uploaded) {
            let path = folder.work().join(&file.path);
            self.client
                .upload(&BlobSource { digest: file.sha256, size: file.size, path, offset: 0 })
                .await?;
            record.uploaded += 1;
        }
        Ok(())
    }
}
