//! Takes one start of an MPI job through the batch system, from its submit to its end.

use std::path::PathBuf;
use std::time::Duration;

use gleaner_adapters::{BatchSystem, MpiJob, OwnJob};
use gleaner_protocol::mpi::MpiAssignment;
use gleaner_protocol::work::End;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::mpi::{Follower, Mpi, Request, Terms};
use gleaner_workunits::{Invalid, Span, invalid};

use super::folder::{Folder, MpiJobRecord};
use super::lifecycle::{self, Observation, Phase, Step};
use super::start::Start;
use super::transfers::Transfers;
use super::{Supervision, Wrapper, family};
use crate::Error;
use crate::config::Config;
use crate::placeholder::text_of;

pub struct Steps {
    pub config: Config,
    pub batch: Box<dyn BatchSystem>,
    pub transfers: Transfers,
}

impl Steps {
    /// `listing` has the account's jobs, and `passed` is the time since the last.
    pub async fn advance(
        &mut self,
        start: &mut Start,
        listing: &Result<Vec<OwnJob>, gleaner_adapters::Error>,
        passed: Duration,
    ) {
        let mpi = start.record.assignment.spec.mpi.clone().unwrap_or_default();
        let outcome = match (start.record.phase.clone(), listing) {
            (Phase::Preparing, _) => return self.prepare(start, &mpi).await,
            (Phase::Submitting { .. } | Phase::Queued, Err(error)) => Err(error.clone().into()),
            (Phase::Submitting { .. } | Phase::Queued, Ok(listing)) => {
                self.follow(start, &mpi, listing, passed).await
            }
            (Phase::Returning(end), _) if start.record.is_dismissed => {
                self.transfers.stop(start).await;
                start.end(End { ending: Ending::Revoked, ..end }, None).await
            }
            (Phase::Returning(_), _) => return self.transfers.tend(start).await,
            (Phase::Over(_), _) => return,
        };
        start.note(outcome);
        if !start.record.is_dismissed {
            self.transfers.tend(start).await;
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
        // Of two that were submitted, the one that started is the job.
        record.batch_id =
            traces.batch_id.clone().or(record.batch_id.take()).or(ids.first().cloned());
        record.missed_for = if is_in_queue { Duration::ZERO } else { record.missed_for + passed };
        let copies = if family(self.config.scheduler).runs_once() { 1 } else { mpi.ranks };
        let missed_for = record.missed_for;
        let seen = Observation { is_in_queue, is_stopping, traces: &traces, missed_for, copies };
        match lifecycle::next(&record.phase, &seen, mpi) {
            Step::Submit => self.submit(start, mpi).await,
            Step::Adopt => start.enter(Phase::Queued).await,
            Step::Conclude(end) => self.conclude(start, mpi, end).await,
            Step::Wait if is_in_queue => Ok(()),
            Step::Wait => start.save().await,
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
        record.seen.time = Span::from_secs(age.as_secs());
        // This is only a stand-in for the system's own figures.
        let _ = start.save().await;
    }

    async fn conclude(&mut self, start: &mut Start, mpi: &Mpi, end: End) -> Result<(), Error> {
        let record = &start.record;
        let given = match record.batch_id.clone() {
            Some(id) => self.batch.allocations(&OwnJob { id, name: record.name() }).await,
            None => Ok(Vec::new()),
        };
        let mut end = lifecycle::charged(end, &given.unwrap_or_default(), record.seen, mpi);
        let has_begun = start.on_files(Folder::traces).await?.has_started;
        if record.assignment.is_cancelled && !matches!(end.ending, Ending::Finished { .. }) {
            end.ending = Ending::Revoked;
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

    async fn prepare(&mut self, start: &mut Start, mpi: &Mpi) {
        let end = if start.record.is_stopping() {
            Some(End::new(Ending::Revoked, Span::ZERO))
        } else {
            self.admit(&start.record.assignment, mpi).err().map(|error| lifecycle::refused(error.0))
        };
        let outcome = if let Some(end) = end {
            self.transfers.stop(start).await;
            start.end(end, None).await
        } else {
            self.transfers.tend(start).await;
            if self.transfers.is_under_way(start) || start.record.phase != Phase::Preparing {
                return;
            }
            self.submit(start, mpi).await
        };
        start.note(outcome);
    }

    /// Writes its wrapper, and puts on disk that it is about to be submitted.
    async fn write_wrapper(
        &self,
        start: &Start,
        mpi: &Mpi,
        phase: Phase,
    ) -> Result<(MpiJob, PathBuf), Error> {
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
        let request = Request::new(mpi, &terms)?;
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
        let phase = match self.batch.submit_mpi(&job, &script).await {
            Ok(id) => {
                let MpiAssignment { job, user, .. } = &start.record.assignment;
                tracing::info!("submitted MPI job {job} of {user} as job {id}");
                start.record.batch_id = Some(id);
                Phase::Queued
            }
            Err(error) => Phase::Submitting { submits, refusal: Some(error.to_string()) },
        };
        start.enter(phase).await
    }
}
