//! Takes the server's MPI jobs through the batch system. It runs beside the polls, and may be
//! killed between any two steps.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use gleaner_adapters::{BatchSystem, OwnJob};
use gleaner_protocol::mpi::{MpiAssignment, News, Round, RoundReply};
use gleaner_protocol::work::{End, Event, Save};
use gleaner_transport::client::{self, BlobSource, Client};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::mpi::Mpi;
use gleaner_workunits::{AttemptId, InstallationId, Invalid, JobId, invalid};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::folder::{Folder, MpiJobRecord};
use super::lifecycle::{self, Observation, Phase, Step, abandoned};
use super::{RAREST_ROUND, Script, Supervision, family};
use crate::config::Config;
use crate::state::StateFolder;
use crate::state::log::Complaint;
use crate::{Error, about, batch_system};

/// One job's transfers then give way to the others, and go on in the next round.
const TRANSFER_TIME: Duration = Duration::from_secs(20);
/// A submit that fails later than this has timed out, and may have worked.
const QUICK_ANSWER: Duration = Duration::from_secs(20);
/// Each job's logs may be over a megabyte, and a request may have 64.
const LOGS_AT_ONCE: usize = 16;

pub struct MpiRunner {
    client: Client,
    config: Config,
    batch: Box<dyn BatchSystem>,
    root: PathBuf,
    installation: Option<InstallationId>,
    jobs: BTreeMap<JobId, MpiJobRecord>,
    /// How much of each start's output the server has.
    shown: HashMap<AttemptId, (u64, u64)>,
    looked: Instant,
}

async fn on_files<T: Send + 'static>(
    folder: &Folder,
    record: &MpiJobRecord,
    work: impl FnOnce(&Folder, &MpiJobRecord) -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let (path, folder, record) = (folder.0.clone(), folder.clone(), record.clone());
    let done = spawn_blocking(move || work(&folder, &record)).await;
    done.map_err(io::Error::from).flatten().map_err(about(path))
}

/// The logs that do not fit wait for the next round, and so do the ends that they belong to.
fn keep_within_one_request(news: &mut [News]) {
    news.sort_by_key(|news| news.event.end.is_none());
    let with_logs = news.iter_mut().filter(|news| news.event.streams.is_some());
    for News { event, .. } in with_logs.skip(LOGS_AT_ONCE) {
        *event = Event { started: event.started, ..Event::new(event.attempt) };
    }
}

impl MpiRunner {
    /// Absent if it neither takes jobs nor may have some left.
    pub fn new(client: Client, config: &Config, state: &StateFolder) -> Option<Self> {
        let root = state.root().join("mpi");
        (!config.mpi.users.is_empty() || root.exists()).then(|| Self {
            client,
            config: config.clone(),
            batch: batch_system(config, state),
            root,
            installation: None,
            jobs: BTreeMap::new(),
            shown: HashMap::new(),
            looked: Instant::now(),
        })
    }

    pub async fn run(mut self) -> Infallible {
        let mut complaint = Complaint::default();
        loop {
            if complaint.note("MPI jobs", self.round().await) != Some(true) {
                sleep(self.config.poll.duration().min(RAREST_ROUND)).await;
            }
        }
    }

    /// A folder names its server, so that another server's job of that number cannot get it.
    fn folder(&self, job: JobId) -> Folder {
        let installation = self.installation.map(|it| it.to_string()).unwrap_or_default();
        Folder(self.root.join(format!("{installation:.8}-{job}")))
    }

    async fn installation(&mut self) -> Result<InstallationId, Error> {
        if let Some(installation) = self.installation {
            return Ok(installation);
        }
        let installation = *self.installation.insert(self.client.identity().await?.installation);
        for entry in std::fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let record = match Folder(entry.path()).load() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                record => Complaint::default().note(
                    &format!("cannot follow the MPI job in {}", entry.path().display()),
                    record,
                ),
            };
            let own = record.filter(|it| self.folder(it.assignment.job).0 == entry.path());
            self.jobs.extend(own.map(|record| (record.assignment.job, record)));
        }
        Ok(installation)
    }

    /// Says whether there is more to do at once. One job's trouble never holds up the others.
    async fn round(&mut self) -> Result<bool, Error> {
        let installation = self.installation().await?;
        let listing =
            if self.jobs.is_empty() { Ok(Vec::new()) } else { self.batch.own_jobs().await };
        let passed =
            std::mem::replace(&mut self.looked, Instant::now()).elapsed().min(RAREST_ROUND);
        let (mut news, mut trouble) =
            (Vec::new(), listing.as_ref().err().cloned().map(Error::from));
        for (job, mut record) in std::mem::take(&mut self.jobs) {
            let folder = self.folder(job);
            let advanced = match &listing {
                Ok(listing) => self.advance(&folder, &mut record, listing, passed).await,
                Err(_) => Ok(()),
            };
            match advanced.and(self.news(&folder, &record).await.map(|it| news.extend(it))) {
                Ok(()) => {}
                Err(error) => trouble = Some(error),
            }
            self.jobs.insert(job, record);
        }
        keep_within_one_request(&mut news);
        let sizes = |it: &News| {
            it.event
                .streams
                .as_ref()
                .map(|all| (it.event.attempt, (all.stdout.written(), all.stderr.written())))
        };
        let sent = Vec::from_iter(news.iter().filter_map(sizes));
        let RoundReply { assignments, unknown } =
            self.client.mpi_round(&Round { installation, news }).await?;
        for record in self.jobs.values_mut().filter(|it| unknown.contains(&it.assignment.attempt)) {
            record.is_unknown = true;
        }
        self.shown.extend(sent);
        let has_new = self.obey(assignments).await?;
        trouble.map_or(Ok(has_new), Err)
    }

    async fn news(&self, folder: &Folder, record: &MpiJobRecord) -> Result<Option<News>, Error> {
        let (attempt, batch_id) = (record.assignment.attempt, record.batch_id.clone());
        let mut event = if let Phase::Over(event) = &record.phase {
            (**event).clone()
        } else {
            Event::new(attempt)
        };
        let look =
            on_files(folder, record, |folder, it| Ok((folder.traces(it)?, folder.streams(it)?)));
        let (traces, streams) = look.await?;
        let is_news =
            self.shown.get(&attempt) != Some(&(streams.stdout.written(), streams.stderr.written()));
        event.started = traces.has_started;
        event.streams = (is_news || event.end.is_some()).then_some(streams);
        Ok((!record.is_dismissed).then_some(News { batch_id, event }))
    }

    /// A start that has no assignment any more must have left the queue before another takes its folder.
    async fn obey(&mut self, assignments: Vec<MpiAssignment>) -> Result<bool, Error> {
        let mut assignments: BTreeMap<JobId, MpiAssignment> =
            assignments.into_iter().map(|it| (it.job, it)).collect();
        for job in Vec::from_iter(self.jobs.keys().copied()) {
            let (folder, wanted) = (self.folder(job), assignments.get(&job).map(|it| it.attempt));
            let Some(record) = self.jobs.get_mut(&job) else { continue };
            let is_out_of_the_queue =
                !matches!(record.phase, Phase::Submitting { .. } | Phase::Queued);
            if wanted == Some(record.assignment.attempt) || !is_out_of_the_queue {
                record.is_dismissed = wanted != Some(record.assignment.attempt);
                assignments.remove(&job);
            } else if let Some(record) = self.jobs.remove(&job) {
                self.shown.remove(&record.assignment.attempt);
                if wanted.is_none() || record.is_unknown {
                    on_files(&folder, &record, Folder::remove).await?;
                }
            }
        }
        let has_new = !assignments.is_empty();
        for (job, assignment) in assignments {
            let mut record = MpiJobRecord::new(assignment);
            if record.assignment.is_queued {
                // Its folder was lost. What may be in the queue is found by its name.
                record.phase = Phase::Queued;
            }
            on_files(&self.folder(job), &record, Folder::save).await?;
            self.jobs.insert(job, record);
        }
        Ok(has_new)
    }

    async fn enter(
        &self,
        folder: &Folder,
        record: &mut MpiJobRecord,
        phase: Phase,
    ) -> Result<(), Error> {
        let next = MpiJobRecord { phase, missed_for: Duration::ZERO, ..record.clone() };
        on_files(folder, &next, Folder::save).await?;
        *record = next;
        Ok(())
    }

    async fn advance(
        &mut self,
        folder: &Folder,
        record: &mut MpiJobRecord,
        listing: &[OwnJob],
        passed: Duration,
    ) -> Result<(), Error> {
        let (name, mpi) = (record.name(), record.assignment.spec.mpi.clone().unwrap_or_default());
        let ids =
            Vec::from_iter(listing.iter().filter(|it| it.name == name).map(|it| it.id.clone()));
        match record.phase {
            Phase::Preparing => return self.prepare(folder, record, &mpi).await,
            Phase::Submitting { .. } | Phase::Queued => {
                self.follow(folder, record, &mpi, &ids, passed).await?
            }
            Phase::Returning(_) | Phase::Over(_) => {}
        }
        match record.phase.clone() {
            Phase::Returning(end) if !record.is_dismissed => {
                self.bring_back(folder, record, end).await
            }
            _ => Ok(()),
        }
    }

    /// `ids`: those that the queue shows under its name.
    async fn follow(
        &mut self,
        folder: &Folder,
        record: &mut MpiJobRecord,
        mpi: &Mpi,
        ids: &[String],
        passed: Duration,
    ) -> Result<(), Error> {
        let traces = on_files(folder, record, Folder::traces).await?;
        if record.is_dismissed && !ids.is_empty() {
            return Ok(self.batch.cancel(ids).await?);
        }
        record.missed_for =
            if ids.is_empty() { record.missed_for + passed } else { Duration::ZERO };
        let copies = if family(self.config.scheduler).runs_once() { 1 } else { mpi.ranks };
        let seen = Observation {
            is_in_queue: !ids.is_empty(),
            traces: &traces,
            missed_for: record.missed_for,
            copies,
        };
        let given_up = || Phase::Returning(abandoned(String::new()));
        match lifecycle::next(&record.phase, &seen, mpi) {
            _ if record.is_dismissed && record.phase == Phase::Queued => {
                self.enter(folder, record, given_up()).await
            }
            Step::Submit if record.is_dismissed => self.enter(folder, record, given_up()).await,
            Step::Submit => self.submit(folder, record, mpi).await,
            Step::Adopt => {
                record.batch_id = ids.first().cloned();
                self.enter(folder, record, Phase::Queued).await
            }
            Step::Conclude(end) => self.enter(folder, record, Phase::Returning(end)).await,
            Step::Wait if ids.is_empty() => on_files(folder, record, Folder::save).await,
            Step::Wait => Ok(()),
        }
    }

    /// The server is trusted with neither who may send jobs nor where they go.
    fn admit(&self, assignment: &MpiAssignment, mpi: &Mpi) -> Result<(), Invalid> {
        let settings = &self.config.mpi;
        let admission = settings.admission(self.config.scheduler, false);
        admission.ok_or_else(|| invalid!("it takes no MPI jobs"))?.admit(&assignment.user, mpi)?;
        assignment.spec.check()?;
        let is_open =
            |name: &String| settings.partitions.is_empty() || settings.partitions.contains(name);
        match &assignment.partition {
            Some(name) if !is_open(name) || name.contains(char::is_whitespace) => {
                Err(invalid!("it does not offer the partition {name}"))
            }
            _ => Ok(()),
        }
    }

    async fn prepare(
        &mut self,
        folder: &Folder,
        record: &mut MpiJobRecord,
        mpi: &Mpi,
    ) -> Result<(), Error> {
        let laid_out = match self.admit(&record.assignment, mpi) {
            Ok(()) if folder.work().exists() => Ok(()),
            Ok(()) => match timeout(TRANSFER_TIME, self.fetch(folder, &record.assignment)).await {
                Ok(Ok(())) => {
                    on_files(folder, record, |folder, it| folder.lay_out(&it.assignment)).await
                }
                Ok(Err(error)) if !error.is_transient() => Err(error.into()),
                _ => return Ok(()),
            },
            Err(error) => Err(error.into()),
        };
        match laid_out {
            Ok(()) => self.submit(folder, record, mpi).await,
            Err(error) => {
                let end = abandoned(format!("the cluster cannot take it: {error}"));
                let event = Event { end: Some(end), ..Event::new(record.assignment.attempt) };
                self.enter(folder, record, Phase::Over(Box::new(event))).await
            }
        }
    }

    async fn fetch(
        &self,
        folder: &Folder,
        assignment: &MpiAssignment,
    ) -> Result<(), client::Error> {
        let saved = assignment.checkpoint.iter().map(|file| &file.sha256);
        for &blob in
            Vec::from_iter(assignment.spec.files.iter().chain(&*assignment.inputs).chain(saved))
        {
            let (whole, partial) = (folder.blob(blob), folder.blob(blob).with_extension("partial"));
            if !whole.exists() {
                self.client.download(blob, &partial).await?;
                tokio::fs::rename(partial, whole).await?;
            }
        }
        Ok(())
    }

    async fn submit(
        &mut self,
        folder: &Folder,
        record: &mut MpiJobRecord,
        mpi: &Mpi,
    ) -> Result<(), Error> {
        let (settings, spec, system) =
            (&self.config.mpi, &record.assignment.spec, self.config.scheduler);
        let mut job = settings.job(record.name(), mpi);
        job.partition = record.assignment.partition.clone().or(job.partition);
        let script = Script {
            system,
            header: self.batch.mpi_header(&job),
            job: &job,
            mpi,
            command: &spec.command,
            env: &spec.env,
            launcher: settings.launcher(mpi, family(system))?,
            prologue: &settings.prologue,
            folder: &folder.work(),
            enters_folder: true,
            title: spec.title(),
            supervision: Supervision::Scavenger(&folder.records(record)),
        };
        let text = script.text()?;
        let script =
            on_files(folder, record, move |folder, it| folder.write_script(it, &text)).await?;
        let submits =
            if let Phase::Submitting { submits, .. } = record.phase { submits + 1 } else { 1 };
        self.enter(folder, record, Phase::Submitting { submits, refusal: None }).await?;

        let began = Instant::now();
        let phase = match self.batch.submit_mpi(&job, &script).await {
            Ok(id) => {
                tracing::info!(
                    "submitted MPI job {} of {} as job {id}",
                    record.assignment.job,
                    record.assignment.user
                );
                record.batch_id = Some(id);
                Phase::Queued
            }
            Err(error) if began.elapsed() < QUICK_ANSWER => {
                Phase::Submitting { submits, refusal: Some(error.to_string()) }
            }
            Err(error) => return Err(error.into()),
        };
        self.enter(folder, record, phase).await
    }

    /// What a failed start wrote comes back too, as a checkpoint.
    async fn bring_back(
        &mut self,
        folder: &Folder,
        record: &mut MpiJobRecord,
        mut end: End,
    ) -> Result<(), Error> {
        let mut event = Event::new(record.assignment.attempt);
        let found = match record.outputs.clone() {
            Some(found) => Ok(found),
            None => {
                let is_done = matches!(end.ending, Ending::Finished { .. });
                on_files(folder, record, move |folder, it| folder.outputs(it, is_done)).await
            }
        };
        let sent = match found {
            Ok(found) => {
                record.outputs = Some(found.clone());
                match timeout(TRANSFER_TIME, self.upload(folder, record)).await {
                    Ok(Ok(())) => Ok(found),
                    Ok(Err(error)) if !error.is_transient() => Err(error.into()),
                    _ => return on_files(folder, record, Folder::save).await,
                }
            }
            Err(error) => Err::<_, Error>(error),
        };
        match (sent, &mut end.ending) {
            (Ok((files, None)), Ending::Finished { outputs }) => *outputs = files,
            (Ok((files, missing)), ending) => {
                if let (Some(path), Ending::Finished { .. }) = (missing, &ending) {
                    *ending = Ending::Failed {
                        reason: format!("the output {:?} was not written", path.as_str()),
                    };
                }
                event.save = Some(Save { sequence: 1, time: end.time, contents: files.into() });
            }
            (Err(error), ending) => {
                let kept = on_files(folder, record, Folder::keep_work).await;
                let kept = kept
                    .map_or(String::new(), |path| format!("; they are kept in {}", path.display()));
                *ending = Ending::Abandoned {
                    reason: format!(
                        "it {ending}, but its files cannot be brought back: {error}{kept}"
                    ),
                };
            }
        }
        event.end = Some(end);
        self.enter(folder, record, Phase::Over(Box::new(event))).await
    }

    async fn upload(
        &self,
        folder: &Folder,
        record: &mut MpiJobRecord,
    ) -> Result<(), client::Error> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_tells_of_every_job_and_carries_the_logs_of_only_some() {
        let with_logs = |_| {
            let attempt = gleaner_workunits::AttemptId::random();
            let event = Event { streams: Some(Default::default()), ..Event::started(attempt) };
            News { batch_id: None, event }
        };
        let mut news = Vec::from_iter((0..50).map(with_logs));
        keep_within_one_request(&mut news);
        assert!(news.len() == 50 && news.iter().all(|it| it.event.started));
        assert_eq!(news.iter().filter(|it| it.event.streams.is_some()).count(), LOGS_AT_ONCE);
    }
}
