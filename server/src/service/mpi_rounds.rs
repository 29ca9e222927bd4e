//! Takes a scavenger's news of its MPI jobs, and tells it which it should have.

use gleaner_protocol::events::EventKind;
use gleaner_protocol::mpi::{MpiAssignment, MpiLocation, News, Round, RoundReply};
use gleaner_protocol::work::{End, Event, Sender};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{UnitIndex, WorkerId};

use super::Service;
use super::events::{self, SERVER};
use super::mpi::{Watch, best, settle_if_cancelled};
use super::transaction::LeaseTransaction;
use crate::error::{Error, Result};
use crate::model::{Account, Attempt, Job, now};
use crate::rules::counters;
use crate::rules::placement::Unseen;
use crate::rules::rights::Rank;

/// The most that one cluster has at a time.
const MOST_JOBS: usize = 200;
/// A cluster that may have queued a job is given this many lease times.
const PATIENCE: u32 = 3;
const REASON_LENGTH: usize = 1000;

impl Service {
    pub async fn mpi_round(
        &self,
        caller: Account,
        Round { installation, news, peeks }: Round,
    ) -> Result<RoundReply> {
        caller.require(Rank::Cluster)?;
        let (worker, node) = (WorkerId::of_cluster(caller.id), caller.name.to_string());
        let (sender, watch) =
            (Sender { installation, worker, node, placeholder: None }, self.watch());
        self.check_installation(&sender)?;
        self.transaction(move |transaction| {
            Box::pin(async move {
                transaction.actor = caller.name.to_string();
                let (mut unknown, mut lacking_files) = (Vec::new(), Vec::new());
                for mut news in news {
                    let Some(attempt) = transaction.db.attempt(news.event.attempt).await? else {
                        let id = news.event.attempt;
                        let is_deleted = transaction.db.was_deleted(news.job, id.millis()).await?;
                        unknown.extend((!is_deleted).then_some(id));
                        continue;
                    };
                    // The cluster has the only copy, and removes it once the end is taken.
                    if attempt.ended.is_none()
                        && !transaction.has_all_files(&attempt, &news.event).await?
                    {
                        lacking_files.push(attempt.id);
                        (news.event.end, news.event.save) = (None, None);
                    }
                    transaction.take_news(&caller, &sender, attempt, news).await?;
                }
                transaction.move_from_silent_clusters(watch).await?;
                super::clusters::recount_mpi_cores(transaction.db, caller.id).await?;
                transaction.pick_up(&caller, &sender, watch).await?;
                let assignments = transaction.assignments(&sender).await?;
                let peeks = transaction.db.exchange_peeks(sender.worker, peeks).await?;
                Ok(RoundReply { assignments, unknown, lacking_files, peeks })
            })
        })
        .await
    }
}

impl LeaseTransaction<'_> {
    async fn has_all_files(&mut self, attempt: &Attempt, event: &Event) -> Result<bool> {
        let saved = event.save.iter().flat_map(|save| save.contents.blobs());
        let outputs = event.outputs().into_iter().flatten().map(|file| (file.sha256, file.size));
        self.has_blobs(attempt, saved.chain(outputs).collect()).await
    }

    async fn take_news(
        &mut self,
        caller: &Account,
        sender: &Sender,
        attempt: Attempt,
        News { batch_id, event, trouble, .. }: News,
    ) -> Result<()> {
        let mut job = match self.db.job(attempt.job).await {
            _ if attempt.worker != sender.worker || attempt.account != caller.id => return Ok(()),
            // It is being deleted.
            Err(Error::NotFound(_)) => return Ok(()),
            job => job?,
        };
        // Of a copy that was given up, only a result counts, and the core time.
        if attempt.ended.is_some() && event.outputs().is_none() {
            let Some(end) = event.end else { return Ok(()) };
            let end = Some(End { ending: Ending::Revoked, ..end });
            self.take_event(attempt, sender, Event { end, ..Event::new(event.attempt) }).await?;
            return self.write_counters().await;
        }
        if attempt.ended.is_some() && job.progress.done == 0 {
            let (cluster, batch_id) = (Some(caller.name.clone()), batch_id.clone());
            job.progress.mpi = Some(MpiLocation { cluster, batch_id, started: true });
            self.db.put_job(&job).await?;
        }
        if let Some(place) = job.progress.mpi.as_mut().filter(|_| attempt.ended.is_none()) {
            if let Some(id) = batch_id.filter(|_| place.batch_id.is_none()) {
                self.db
                    .log(job.id, &self.actor, EventKind::Queued, &format!("as job {id:.100}"))
                    .await?;
                place.batch_id = Some(id);
            }
            if event.started && !std::mem::replace(&mut place.started, true) {
                self.db.log(job.id, &self.actor, EventKind::Started, "").await?;
            }
            job.progress.mpi_trouble = trouble.map(|words| format!("{words:.REASON_LENGTH$}"));
            self.db.put_job(&job).await?;
        }
        let ending = event.end.as_ref().map(|end| end.ending.clone());
        self.take_event(attempt, sender, event).await?;
        self.write_counters().await?;

        let mut job = self.db.job(job.id).await?;
        if settle_if_cancelled(self.db, &mut job).await? {
            return self.db.put_job(&job).await;
        }
        match ending.filter(|_| job.progress.wants_a_cluster()) {
            Some(Ending::NodeFault { reason }) => {
                let reason = format!("{reason:.REASON_LENGTH$}");
                self.db
                    .log(job.id, &self.actor, EventKind::Refused, &format!("it: {reason}"))
                    .await?;
                job.metadata.refusals.insert(caller.name.clone(), reason);
                job.progress.mpi = Some(MpiLocation::default());
                self.db.put_job(&job).await
            }
            // At once, so that the cluster never sees the job without an assignment, and keeps its folder.
            Some(ending) => {
                let detail = format!("after it {ending}");
                self.db.log(job.id, &self.actor, EventKind::Restarted, &detail).await?;
                self.start(caller, sender, job).await
            }
            None => Ok(()),
        }
    }

    async fn move_from_silent_clusters(&mut self, watch: Watch) -> Result<()> {
        let clusters = self.db.clusters(now()).await?;
        for cluster in clusters.into_iter().filter(|it| watch.has_missed(it.silence, PATIENCE)) {
            for (attempt, is_pointless) in
                self.db.attempts_held_by(WorkerId::of_cluster(cluster.id)).await?
            {
                let job = self.db.job(attempt.job).await?;
                let may_move =
                    job.spec.mpi.as_ref().is_some_and(|mpi| mpi.may_move) && !is_pointless;
                if may_move && best(&job, &watch.sites(self.db).await?).is_some() {
                    let detail = format!("away from {}, which is silent", cluster.name);
                    self.db.log(job.id, SERVER, EventKind::Moved, &detail).await?;
                    self.amend(attempt, |entry| entry.presume(Ending::Revoked)).await?;
                    self.write_counters().await?;
                }
            }
        }
        Ok(())
    }

    async fn pick_up(&mut self, caller: &Account, sender: &Sender, watch: Watch) -> Result<()> {
        let jobs = self.db.jobs_that_want_a_cluster().await?;
        if jobs.is_empty() {
            return Ok(());
        }
        let mut room = MOST_JOBS.saturating_sub(self.db.open_attempts(sender.worker).await?.len());
        let mut sites = watch.sites(self.db).await?;
        for job in jobs {
            let Some((best, mpi)) = best(&job, &sites).zip(job.spec.mpi.as_ref()) else { continue };
            // Each cluster works out the same sharing, and takes its own part.
            let site = sites.iter_mut().find(|site| site.cluster.name == best.cluster);
            site.into_iter().for_each(|site| site.unseen.push(Unseen::new(job.id, mpi)));
            if best.cluster == caller.name && room > 0 {
                room -= 1;
                let mut job = job;
                job.metadata.partition = best.partition;
                self.db.log(job.id, &self.actor, EventKind::PickedUp, "").await?;
                self.start(caller, sender, job).await?;
            }
        }
        Ok(())
    }

    async fn start(&mut self, caller: &Account, sender: &Sender, mut job: Job) -> Result<()> {
        let mut unit = self.db.unit(job.id, UnitIndex(0)).await?;
        let run = counters::lease(&mut job, &mut unit, None);
        job.progress.mpi =
            Some(MpiLocation { cluster: Some(caller.name.clone()), ..MpiLocation::default() });
        self.db.put_attempt(Attempt::new(&unit, run, caller, sender, self.tick));
        self.db.put_unit(unit);
        events::save(self.db, &mut job, &self.actor).await
    }

    async fn assignments(&mut self, sender: &Sender) -> Result<Vec<MpiAssignment>> {
        let mut assignments = Vec::new();
        for (attempt, is_pointless) in self.db.attempts_held_by(sender.worker).await? {
            let job = self.db.job(attempt.job).await?;
            // A cancelled job stays with its cluster until that has told of its end.
            if is_pointless && !job.progress.cancelled {
                self.amend(attempt, |entry| entry.presume(Ending::Revoked)).await?;
            } else {
                assignments.extend(self.assignment(job, &attempt).await?);
            }
        }
        Ok(assignments)
    }

    async fn assignment(&mut self, job: Job, attempt: &Attempt) -> Result<Option<MpiAssignment>> {
        let unit = self.db.unit(job.id, attempt.index).await?;
        Ok(job.metadata.author.clone().map(|user| MpiAssignment {
            job: job.id,
            attempt: attempt.id,
            user,
            spec: job.spec_for_clusters(),
            partition: job.metadata.partition.clone(),
            inputs: job.metadata.inputs.clone(),
            checkpoint: unit
                .lifecycle
                .checkpoints()
                .last()
                .map(|it| it.contents.whole_files())
                .unwrap_or_default(),
            is_cancelled: job.progress.cancelled,
            is_queued: job.progress.mpi.is_some_and(|place| place.batch_id.is_some()),
        }))
    }
}
