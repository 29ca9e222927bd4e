//! Takes in what workers report: starts, output, checkpoints and results.

use std::collections::HashSet;

use gleaner_protocol::work::{Event, Receipt, Report, Sender};
use gleaner_workunits::files::{MAX_FILES, Manifest};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{AttemptId, Span};

use super::Service;
use super::leases::place;
use super::transaction::LeaseTransaction;
use crate::error::Result;
use crate::model::{
    Account, Attempt, BlobPurpose, SetAside, Worker, WorkerState, millis, now, span,
};
use crate::rules::rights::Rank;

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
        let Report { sender, events, mut holding, farewell } = report;
        let (worker, earlier) = self.greet(&caller, &sender).await?;
        if earlier == WorkerState::Lost {
            self.reinstate(&worker, &holding).await?;
        }
        self.db.preload(events.iter().map(|event| event.attempt)).await?;
        for event in events {
            self.take_event(&worker, &sender, event).await?;
        }
        if farewell {
            self.dismiss(worker, WorkerState::Left, &Ending::Yielded).await?;
            return Ok(Receipt { revoked: holding, recalled: Vec::new(), heartbeat });
        }
        self.db.put_worker(&worker).await?;

        // The report itself may have ended or paused a job.
        self.write_counters().await?;
        let mut wanted = self.db.open_attempts(worker.id).await?;
        wanted.retain(|open| !open.pointless);
        let recalled =
            wanted.iter().filter(|open| open.paused).map(|open| open.attempt.id).collect();
        let wanted: HashSet<AttemptId> = wanted.iter().map(|open| open.attempt.id).collect();
        holding.retain(|id| !wanted.contains(id));
        Ok(Receipt { revoked: holding, recalled, heartbeat })
    }

    async fn take_event(&mut self, worker: &Worker, sender: &Sender, event: Event) -> Result<()> {
        match self.attempt_of(worker, event.attempt).await? {
            Some(attempt) => self.take_attempts_event(attempt, sender, event).await,
            None => Ok(()),
        }
    }

    pub async fn take_attempts_event(
        &mut self,
        attempt: Attempt,
        sender: &Sender,
        event: Event,
    ) -> Result<()> {
        if attempt.outcome.as_ref().is_some_and(|end| !end.presumed) {
            return Ok(());
        }
        let Event { started, streams, progress, mut save, mut end, .. } = event;
        if attempt.volunteer().is_some() {
            // A volunteer can claim no more time than has passed.
            let passed = span(now() - attempt.id.millis());
            let times = save.iter_mut().map(|it| &mut it.time);
            times.chain(end.iter_mut().map(|it| &mut it.time)).for_each(|it| *it = passed.min(*it));
        }
        if let Some(checkpoint) = &save
            && !self.has_files(&attempt, &checkpoint.files).await?
        {
            tracing::warn!("job {}: dropped a checkpoint whose files did not arrive", attempt.job);
            save = None;
        }
        if let Some(end) = &mut end {
            self.act_on_ending(&attempt, sender, &mut end.ending).await?;
        }
        let streams = streams.unwrap_or_default();
        let (id, tick) = (attempt.id, self.tick);
        self.amend(attempt, |entry| {
            if started {
                entry.start();
            }
            if let Some(save) = save {
                entry.save(save, tick);
            }
            if let Some(progress) = progress {
                entry.advance(progress);
            }
            if let Some(end) = end {
                entry.end(end, &streams);
            }
        })
        .await?;
        if streams.kept() > 0 {
            self.db.put_streams(id, streams);
        }
        Ok(())
    }

    /// Secures a result's files or sets a bad node aside. A result without its files is none.
    async fn act_on_ending(
        &mut self,
        attempt: &Attempt,
        sender: &Sender,
        ending: &mut Ending,
    ) -> Result<()> {
        if let Ending::Finished { outputs } = ending {
            if self.has_files(attempt, outputs).await? {
                let blobs = outputs.iter().map(|file| file.sha256).collect();
                return self
                    .db
                    .use_blobs(attempt.job, Some(attempt.index), BlobPurpose::Result, blobs)
                    .await;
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
            self.db.set_aside(attempt.job, &aside, now() + millis(SET_ASIDE_TIME)).await?;
        }
        Ok(())
    }

    /// Whether each file was uploaded by the attempt's account, or is in a checkpoint that it
    /// may have.
    async fn has_files(&mut self, attempt: &Attempt, files: &Manifest) -> Result<bool> {
        if files.len() > MAX_FILES {
            return Ok(false);
        }
        let mut not_uploaded = HashSet::new();
        for file in files {
            if self.db.uploaded_size(attempt.account, file.sha256).await? != Some(file.size) {
                not_uploaded.insert((file.sha256, file.size));
            }
        }
        if !not_uploaded.is_empty() {
            let unit = self.db.unit(attempt.job, attempt.index).await?;
            for file in unit.lifecycle.checkpoints_for(attempt.volunteer()).flat_map(|it| &it.files)
            {
                not_uploaded.remove(&(file.sha256, file.size));
            }
        }
        Ok(not_uploaded.is_empty())
    }
}
