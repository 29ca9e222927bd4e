//! One write transaction's work on leases: it loads records, has the rules change them, and
//! writes each job's counters once at the end.

use std::collections::{HashMap, HashSet, hash_map};

use futures_util::future::BoxFuture;
use gleaner_protocol::work::Sender;
use gleaner_workunits::lifecycle::{Ending, Unit, UnitState};
use gleaner_workunits::{AttemptId, JobId, Name, Span, UnitIndex};

use super::Service;
use super::events::{self, SERVER};
use super::in_place::FENCE_MARGIN;
use super::sweeping::SPARE_TIME;
use super::wakeups::Wakeups;
use crate::error::{Error, Result};
use crate::model::{
    Account, Attempt, BlobPurpose, CoreTime, Job, Machine, Payer, UnitRecord, Worker, WorkerState,
    millis, now,
};
use crate::rules::blame::Streak;
use crate::rules::counters::{self, Entry};
use crate::rules::rights::Rank;
use crate::rules::share::Share;
use crate::store::{Bulk, Db};

pub struct LeaseTransaction<'a> {
    pub db: &'a mut Db,
    /// The lease clock.
    pub tick: i64,
    /// Whose word it acts on, for the jobs' logs.
    pub actor: String,
    lease_time: Span,
    changed_jobs: HashMap<JobId, Job>,
    /// By account: the core time that has become kept work.
    kept: HashMap<i64, i64>,
    changed_shares: HashMap<Name, Share>,
    usages: HashMap<Payer, CoreTime>,
    news: News,
}

/// What is known of a worker that is dismissed.
#[derive(Clone, Copy)]
pub enum Departure<'a> {
    /// It may come back.
    Silence,
    /// Its programs may not have gone with that, as on a node that is cut off.
    PlaceholderGone,
    /// Somebody has looked for each attempt's programs.
    Found(&'a (dyn Fn(&Attempt) -> bool + Sync)),
    /// Its programs have gone too.
    Certain,
}

/// Which long polls to wake.
#[derive(Default)]
struct News {
    work: bool,
    results: bool,
    job_ended: bool,
    votes: bool,
}

impl Service {
    /// Runs `work` in a write transaction, and then wakes the long polls that it concerns.
    pub(super) async fn transaction<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut LeaseTransaction<'_>) -> BoxFuture<'a, Result<T>>
        + Send
        + 'static,
    ) -> Result<T> {
        self.transaction_in_bulk(Bulk::Usual, work).await
    }

    pub(super) async fn transaction_in_bulk<T: Send + 'static>(
        &self,
        bulk: Bulk,
        work: impl for<'a> FnOnce(&'a mut LeaseTransaction<'_>) -> BoxFuture<'a, Result<T>>
        + Send
        + 'static,
    ) -> Result<T> {
        let lease_time = self.lease_time;
        let committed = self.store.write_in_bulk(bulk, move |db| {
            Box::pin(async move {
                let (tick, _) = db.clock().await?;
                let (changed_jobs, kept, changed_shares, usages, news) = Default::default();
                let mut transaction = LeaseTransaction {
                    db,
                    tick,
                    actor: SERVER.to_owned(),
                    lease_time,
                    changed_jobs,
                    kept,
                    changed_shares,
                    usages,
                    news,
                };
                let value = work(&mut transaction).await?;
                transaction.write_counters().await?;
                Ok((value, transaction.news))
            })
        });
        let (value, news) = committed.await?;
        let Wakeups { new_work, new_results, job_ended, new_votes } = &self.wakeups;
        let wakeups = [
            (news.work, new_work),
            (news.results, new_results),
            (news.job_ended, job_ended),
            (news.votes, new_votes),
        ];
        wakeups.iter().filter(|it| it.0).for_each(|(_, wakeup)| wakeup.give());
        Ok(value)
    }

    pub(super) fn check_installation(&self, sender: &Sender) -> Result<()> {
        if sender.installation == self.installation {
            return Ok(());
        }
        Err(Error::Conflict(
            "the message is for another installation: the server now has other data".into(),
        ))
    }
}

impl LeaseTransaction<'_> {
    pub async fn write_counters(&mut self) -> Result<()> {
        let mut replaced = Vec::new();
        for mut job in std::mem::take(&mut self.changed_jobs).into_values() {
            self.news.job_ended |= job.progress.state().is_over();
            self.news.work |= job.progress.max_running.is_some() && job.progress.wants_workers();
            replaced
                .extend((job.spec.in_place && job.progress.successor.is_some()).then_some(job.id));
            events::save(self.db, &mut job, &self.actor).await?;
        }
        for job in replaced {
            self.news.work |= self.let_successor_start(job).await?;
        }
        for (project, share) in std::mem::take(&mut self.changed_shares) {
            self.db.put_share(&project, &share).await?;
        }
        for (account, kept) in std::mem::take(&mut self.kept) {
            self.db.add_kept(account, kept).await?;
        }
        for (payer, time) in std::mem::take(&mut self.usages) {
            self.db.add_usage(&payer, time, now()).await?;
        }
        Ok(())
    }

    /// With the changes that are not yet written.
    pub async fn job(&mut self, id: JobId) -> Result<&mut Job> {
        Ok(match self.changed_jobs.entry(id) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(new) => new.insert(self.db.job(id).await?),
        })
    }

    /// To change.
    pub async fn share(&mut self, project: &Name) -> Result<&mut Share> {
        Ok(match self.changed_shares.entry(project.clone()) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(new) => new.insert(self.db.share(project).await?),
        })
    }

    /// Books the change in an attempt to the reports, its project's share and its cluster's kept work.
    async fn book(&mut self, job: &Job, before: &Attempt, after: &Attempt) -> Result<()> {
        let (spec, more) = (&job.spec, counters::core_time(&job.spec, before, after));
        if let Some(author) = job.metadata.author.clone().filter(|_| more != CoreTime::default()) {
            let payer =
                Payer { project: spec.project.clone(), author, cluster: after.cluster.clone() };
            let sum = self.usages.entry(payer).or_default();
            *sum = CoreTime {
                used: sum.used + more.used,
                kept: sum.kept + more.kept,
                mpi: sum.mpi + more.mpi,
            };
        }
        // An MPI job is an owner job: no harvest, and no part of a share.
        let cores = if spec.mpi.is_none() { i64::from(spec.needs.cores) } else { return Ok(()) };
        if more.kept > 0 {
            *self.kept.entry(after.account).or_default() += more.kept;
        }
        if after.ended != before.ended {
            let opened = i64::from(after.ended.is_none()) - i64::from(before.ended.is_none());
            let share = self.share(&spec.project).await?;
            share.hold(opened * cores, after.charged_from);
            share.charge((after.time().seconds() - before.time().seconds()) * cores as f64, now());
        }
        Ok(())
    }

    /// Has a unit reviewed when it gets a vote, or a trusted result to judge its votes by.
    async fn book_vote(
        &mut self,
        job: &Job,
        (earlier, unit): (&Unit, &Unit),
        before: &Attempt,
        after: &Attempt,
    ) -> Result<()> {
        if !unit.has_votes() || after.outcome == before.outcome {
            return Ok(());
        } else if unit.last_vote() == Some(after.number) {
            let (kept, first) = self.db.kept_before(after).await?;
            let time = (millis(kept) + millis(after.time())).min(now() - first.millis()).max(0);
            self.db.cast_vote(after, time.saturating_mul(job.spec.needs.cores.into())).await?;
        } else if unit.decided_by() != earlier.decided_by() {
            self.db.set_review(job.id, after.index, Some(0)).await?;
        } else {
            return Ok(());
        }
        self.news.votes = true;
        Ok(())
    }

    /// The sender's record with its leases extended, and the state it was in. It is not yet written.
    pub async fn greet(
        &mut self,
        caller: &Account,
        sender: &Sender,
    ) -> Result<(Worker, WorkerState)> {
        if caller.is(Rank::Cluster) {
            self.actor = caller.name.to_string();
        }
        let mut worker = self.db.worker(sender.worker).await?.unwrap_or_else(|| Worker {
            id: sender.worker,
            account: caller.id,
            node: String::new(),
            seen_at: 0,
            placeholder: sender.placeholder.clone(),
            state: WorkerState::Active,
            machine: Machine::default(),
            lease_sequence: 0,
            worked: false,
            is_unneeded: false,
            has_room: false,
            streak: Streak::default(),
            expiry_tick: 0,
        });
        if worker.account != caller.id || worker.id.is_of_a_cluster() {
            return Err(Error::Forbidden("the worker belongs to another account".into()));
        }
        let earlier = worker.state;
        if earlier == WorkerState::Lost {
            worker.state = WorkerState::Active;
        }
        (worker.node, worker.seen_at) = (sender.node.clone(), now());
        self.extend(&mut worker);
        Ok((worker, earlier))
    }

    /// A fenced worker's time is set.
    pub fn extend(&self, worker: &mut Worker) {
        if worker.state != WorkerState::Fenced {
            worker.expiry_tick = self.tick + millis(self.lease_time);
        }
    }

    /// An attempt, if it is this worker's own.
    pub async fn attempt_of(&mut self, worker: &Worker, id: AttemptId) -> Result<Option<Attempt>> {
        let own =
            |attempt: &Attempt| attempt.worker == worker.id && attempt.account == worker.account;
        Ok(self.db.attempt(id).await?.filter(own))
    }

    pub async fn amend(
        &mut self,
        mut attempt: Attempt,
        change: impl FnOnce(&mut Entry),
    ) -> Result<()> {
        let mut job = self.take_job(attempt.job).await?;
        let mut unit = self.db.unit(attempt.job, attempt.index).await?;
        let (before, attempt_before) = (unit.lifecycle.clone(), attempt.clone());
        change(&mut Entry {
            job: &mut job,
            unit: &mut unit,
            attempt: &mut attempt,
            tick: self.tick,
        });
        if let Some(ending) = attempt.ending().filter(|_| attempt.outcome != attempt_before.outcome)
        {
            tracing::debug!("{attempt} has ended: {ending}");
        }
        self.book(&job, &attempt_before, &attempt).await?;
        self.book_vote(&job, (&before, &unit.lifecycle), &attempt_before, &attempt).await?;
        self.changed_jobs.insert(job.id, job);
        self.put_unit(&before, unit).await?;
        self.db.put_attempt(attempt);
        Ok(())
    }

    /// For a change that is no attempt's doing.
    pub async fn change_unit<T>(
        &mut self,
        id: JobId,
        index: UnitIndex,
        change: impl FnOnce(&mut Job, &mut UnitRecord) -> T,
    ) -> Result<T> {
        let (mut job, mut unit) = (self.take_job(id).await?, self.db.unit(id, index).await?);
        let before = unit.clone();
        let value = change(&mut job, &mut unit);
        self.changed_jobs.insert(id, job);
        if unit != before {
            self.put_unit(&before.lifecycle, unit).await?;
        }
        Ok(value)
    }

    async fn take_job(&mut self, id: JobId) -> Result<Job> {
        match self.changed_jobs.remove(&id) {
            Some(job) => Ok(job),
            None => self.db.job(id).await,
        }
    }

    /// Holds on to the blobs that it has gained, and lets go of the others.
    async fn put_unit(&mut self, before: &Unit, unit: UnitRecord) -> Result<()> {
        self.news.work |= unit.lifecycle.state() == UnitState::Waiting;
        self.news.results |= unit.settled.is_some();

        let [held, holds] = [before, &unit.lifecycle]
            .map(|unit| HashSet::<_>::from_iter(unit.blobs().map(|(blob, _)| blob)));
        let (gone, new) = (held.difference(&holds).copied(), holds.difference(&held).copied());
        let free_at = now() + millis(SPARE_TIME);
        self.db.release_checkpoint_blobs(unit.job, unit.index, gone.collect(), free_at).await?;
        self.db.use_blobs(unit.job, Some(unit.index), BlobPurpose::Checkpoint, new);
        self.db.put_unit(unit);
        Ok(())
    }

    /// Gives a worker that was taken for lost its attempts again.
    pub async fn reinstate(&mut self, worker: &Worker, holding: &[AttemptId]) -> Result<()> {
        self.db.preload(holding.iter().copied()).await?;
        for &id in holding {
            if let Some(attempt) = self.attempt_of(worker, id).await? {
                let unit = self.db.unit(attempt.job, attempt.index).await?;
                if !unit.lifecycle.is_void(attempt.number) {
                    self.amend(attempt, |entry| entry.reopen()).await?;
                }
            }
        }
        Ok(())
    }

    /// Ends what a worker that is gone still holds, but for what may be at work in place.
    pub async fn dismiss(
        &mut self,
        mut worker: Worker,
        departure: Departure<'_>,
        ending: &Ending,
    ) -> Result<()> {
        let last_heard = self.tick.min(worker.expiry_tick - millis(self.lease_time));
        let mut holds_on = false;
        for (attempt, _) in self.db.attempts_held_by(worker.id).await? {
            let has_stopped = match departure {
                Departure::Certain => true,
                Departure::Found(has_stopped) => has_stopped(&attempt),
                Departure::Silence | Departure::PlaceholderGone => false,
            };
            match has_stopped || !self.job(attempt.job).await?.spec.in_place {
                true => {
                    self.amend(attempt, |it| it.presume_since(ending.clone(), last_heard)).await?
                }
                false => holds_on = true,
            }
        }
        worker.state = match (departure, worker.machine.fence) {
            (Departure::Silence, _) => WorkerState::Lost,
            _ if !holds_on => WorkerState::Left,
            _ if worker.state == WorkerState::Fenced => WorkerState::Fenced,
            (Departure::PlaceholderGone, Some(fence)) => {
                worker.expiry_tick = self.tick + millis(fence + FENCE_MARGIN);
                WorkerState::Fenced
            }
            _ => WorkerState::Lost,
        };
        self.db.put_worker(&worker).await
    }
}
