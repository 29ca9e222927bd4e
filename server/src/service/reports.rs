//! Takes in what workers report: starts, output, checkpoints and results.

use std::collections::{HashMap, HashSet};

use gleaner_protocol::trouble::Trouble;
use gleaner_protocol::work::{End, Event, Receipt, Report, Save, Sender};
use gleaner_workunits::files::{MAX_FILES, Manifest, SmallFile};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::split::Branching;
use gleaner_workunits::split::cubes::CUBE;
use gleaner_workunits::{AttemptId, Digest, JobId, Span, UnitIndex, cnf};

use super::Service;
use super::blame::Failing;
use super::leases::place;
use super::transaction::{Departure, LeaseTransaction};
use crate::error::Result;
use crate::model::{
    Account, Attempt, BlobPurpose, SetAside, Worker, WorkerState, millis, now, span,
};
use crate::rules::blame::Streak;
use crate::rules::rights::Rank;
use crate::rules::search;

const HEARTBEATS_PER_LEASE: u32 = 12;
const LONGEST_HEARTBEAT: Span = Span::from_secs(5);
/// After this a node is tried again, so that a mended one needs no word from anybody.
const SET_ASIDE_TIME: Span = Span::from_secs(600);

impl Service {
    pub async fn report(&self, caller: Account, mut report: Report) -> Result<Receipt> {
        caller.require(Rank::Contributor)?;
        caller.vet(&mut report.sender);
        self.check_installation(&report.sender)?;
        let heartbeat = self.heartbeat();
        self.transaction(move |transaction| {
            Box::pin(transaction.take_report(caller, report, heartbeat))
        })
        .await
    }

    pub(super) fn heartbeat(&self) -> Span {
        LONGEST_HEARTBEAT.min((self.lease_time.duration() / HEARTBEATS_PER_LEASE).into())
    }
}

impl LeaseTransaction<'_> {
    async fn take_report(
        &mut self,
        caller: Account,
        report: Report,
        heartbeat: Span,
    ) -> Result<Receipt> {
        let Report { sender, events, mut holding, farewell, peeks } = report;
        let (mut worker, earlier) = self.greet(&caller, &sender).await?;
        if earlier == WorkerState::Lost {
            self.reinstate(&worker, &holding).await?;
        }
        self.db.preload(events.iter().map(|event| event.attempt)).await?;
        let unsaved = self.take_events(&mut worker, &sender, events).await?;
        let peeks = self.db.exchange_peeks(worker.id, peeks).await?;
        let (recalled, is_dismissed) = (Vec::new(), farewell || earlier.is_dismissed());
        match farewell {
            true => self.dismiss(worker.clone(), Departure::Certain, &Ending::Yielded).await?,
            false => self.db.put_worker(&worker).await?,
        }
        if is_dismissed {
            return Ok(Receipt {
                revoked: holding,
                recalled,
                unsaved,
                peeks,
                heartbeat,
                is_dismissed,
            });
        }

        // The report itself may have ended or paused a job.
        self.write_counters().await?;
        let mut wanted = self.db.open_attempts(worker.id).await?;
        wanted.retain(|open| !open.pointless);
        let recalled = wanted.iter().filter(|open| open.paused).map(|open| open.id).collect();
        let wanted: HashSet<AttemptId> = wanted.iter().map(|open| open.id).collect();
        holding.retain(|id| !wanted.contains(id));
        Ok(Receipt { revoked: holding, recalled, unsaved, peeks, heartbeat, is_dismissed })
    }

    /// Gives the attempts whose checkpoints were not kept.
    async fn take_events(
        &mut self,
        worker: &mut Worker,
        sender: &Sender,
        events: Vec<Event>,
    ) -> Result<Vec<AttemptId>> {
        let (mut unsaved, mut peers) = (Vec::new(), HashMap::new());
        // A report keeps no order, and one that has any success is not from a node that fails all.
        let got_on = |event: &Event| event.save.is_some() || event.outputs().is_some();
        let is_sound = events.iter().any(got_on);
        for event in events {
            let Some(attempt) = self.attempt_of(worker, event.attempt).await? else { continue };
            let (id, failing) = (attempt.id, Failing::of(&attempt, &event));
            if !self.take_event(attempt, sender, event).await? {
                unsaved.push(id);
            }
            if is_sound {
                worker.streak = Streak::default();
            }
            if let Some(failing) = failing {
                self.blame(worker, sender, failing, &mut peers).await?;
            }
        }
        Ok(unsaved)
    }

    /// Says `false` if it had a checkpoint that cannot be kept.
    pub async fn take_event(
        &mut self,
        attempt: Attempt,
        sender: &Sender,
        mut event: Event,
    ) -> Result<bool> {
        if attempt.outcome.as_ref().is_some_and(|end| !end.presumed) {
            return Ok(true);
        }
        if attempt.volunteer().is_some() {
            self.vet(&attempt, &mut event).await?;
        }
        let Event {
            started,
            streams,
            progress,
            mut save,
            mut end,
            small_outputs,
            mut failure_files,
            mut troubles,
            ..
        } = event;
        let mut is_kept = true;
        if let Some(Save { contents, .. }) = &save
            && !(contents.check().is_ok()
                && self.has_blobs(&attempt, contents.blobs().collect()).await?)
        {
            tracing::warn!("job {}: dropped a checkpoint whose files did not arrive", attempt.job);
            troubles.push(Trouble::copy_failed("its files did not reach the server"));
            (save, is_kept) = (None, false);
        }
        if !self.has_files(&attempt, &failure_files, &HashMap::new()).await? {
            failure_files.clear();
        }
        if let Some(end) = &mut end {
            self.drop_second_result(&attempt, end).await?;
            self.act_on_ending(&attempt, sender, &mut end.ending, small_outputs).await?;
        }
        let streams = streams.unwrap_or_default();
        let Attempt { id, job, index, number, .. } = attempt;
        let split = match end {
            Some(End { ending: Ending::Split { branching }, time, .. }) => Some((branching, time)),
            _ => None,
        };
        self.amend(attempt, |entry| {
            if started {
                entry.start();
            }
            if let Some(save) = save {
                entry.save(save);
            }
            if let Some(progress) = progress {
                entry.advance(progress);
            }
            for trouble in troubles {
                entry.job.progress.troubles.note(entry.unit.index, trouble);
            }
            if let Some(end) = end {
                if matches!(end.ending, Ending::Failed { .. } | Ending::Overtime) {
                    entry.keep_failure_files(failure_files);
                }
                entry.end(end, &streams);
            }
        })
        .await?;
        if streams.kept() > 0 {
            self.db.put_streams(id, streams);
        }
        if let Some((branching, time)) = split {
            self.split(job, index, branching, (number, time)).await?;
        }
        Ok(is_kept)
    }

    async fn split(
        &mut self,
        id: JobId,
        index: UnitIndex,
        branching: Branching,
        attempt: (u32, Span),
    ) -> Result<()> {
        let (job, unit) = (self.job(id).await?.clone(), self.db.unit(id, index).await?);
        let params = job.params(&unit, self.db.params_row(&job, &unit).await?);
        let cube = cnf::literals(params.get(CUBE).map_or("", String::as_str));
        let split = self.change_unit(id, index, |job, unit| {
            search::split(job, unit, &cube, branching, attempt)
        });
        split.await?.into_iter().for_each(|part| self.db.put_unit(part));
        Ok(())
    }

    /// Takes out of a volunteer's event what nobody will check.
    async fn vet(&mut self, attempt: &Attempt, event: &mut Event) -> Result<()> {
        let Event { save, end, troubles, .. } = event;
        // A volunteer can claim no more time than has passed, and put no words on a job's page.
        let passed = span(now() - attempt.id.millis());
        let times = save.iter_mut().map(|it| &mut it.time);
        times.chain(end.iter_mut().map(|it| &mut it.time)).for_each(|it| *it = passed.min(*it));
        troubles.retain(|trouble| matches!(trouble, Trouble::SaveTooSlow { .. }));
        if !self.db.job(attempt.job).await?.spec.compare_stdout {
            end.as_mut().and_then(End::take_stdout);
        }
        Ok(())
    }

    /// The first result stands, and nobody could fetch the files of another.
    async fn drop_second_result(&mut self, attempt: &Attempt, end: &mut End) -> Result<()> {
        if let Ending::Finished { outputs } = &mut end.ending
            && attempt.volunteer().is_none()
            && !self.db.unit(attempt.job, attempt.index).await?.lifecycle.heeds(attempt.number)
        {
            (*outputs, end.whole_stdout) = Default::default();
        }
        Ok(())
    }

    /// Secures a result's files or sets a bad node aside. A result without its files is none.
    async fn act_on_ending(
        &mut self,
        attempt: &Attempt,
        sender: &Sender,
        ending: &mut Ending,
        small: Vec<SmallFile>,
    ) -> Result<()> {
        if let Ending::Finished { outputs } = ending {
            let small = small.into_iter().map(|it| ((Digest::of(&it.0), it.0.len() as u64), it));
            let mut small = small.filter(|((_, size), _)| *size <= SmallFile::LARGEST).collect();
            if self.has_files(attempt, outputs, &small).await? {
                for file in outputs.iter() {
                    if let Some(content) = small.remove(&(file.sha256, file.size)) {
                        self.db.put_small_blob(file.sha256, content);
                    }
                }
                let blobs = outputs.iter().map(|file| file.sha256);
                self.db.use_blobs(attempt.job, Some(attempt.index), BlobPurpose::Result, blobs);
                return Ok(());
            }
            *ending =
                Ending::NodeFault { reason: "its output files did not reach the server".into() };
        }
        if let Ending::NodeFault { reason } = ending {
            let aside = SetAside {
                cluster: attempt.cluster.clone(),
                place: place(sender),
                node: attempt.node.clone(),
                reason: reason.clone(),
            };
            self.set_aside(attempt.job, &aside).await?;
        }
        Ok(())
    }

    pub async fn set_aside(&mut self, job: JobId, aside: &SetAside) -> Result<()> {
        self.db.set_aside(job, aside, now() + millis(SET_ASIDE_TIME)).await
    }

    /// `at_hand`: those that have come with the report.
    async fn has_files(
        &mut self,
        attempt: &Attempt,
        files: &Manifest,
        at_hand: &HashMap<(Digest, u64), SmallFile>,
    ) -> Result<bool> {
        let blobs = files.iter().map(|file| (file.sha256, file.size));
        let blobs = blobs.filter(|blob| !at_hand.contains_key(blob)).collect();
        // One more, for its standard output.
        Ok(files.len() <= MAX_FILES + 1 && self.has_blobs(attempt, blobs).await?)
    }

    /// Whether each is in a checkpoint that the attempt may have, or was uploaded by its account.
    pub async fn has_blobs(
        &mut self,
        attempt: &Attempt,
        mut blobs: HashSet<(Digest, u64)>,
    ) -> Result<bool> {
        if !blobs.is_empty() {
            let unit = self.db.unit(attempt.job, attempt.index).await?;
            for checkpoint in unit.lifecycle.checkpoints_for(attempt.volunteer()) {
                for blob in checkpoint.contents.blobs() {
                    blobs.remove(&blob);
                }
            }
        }
        for (blob, size) in blobs {
            if self.db.uploaded_size(attempt.account, blob).await? != Some(size) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
