//! Answers a worker's request for units.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use gleaner_protocol::work::{Batch, LeaseReply, LeaseRequest, Sender};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{AttemptId, JobId, Name};
use tokio::sync::watch;
use tokio::time::Instant;

use super::grants::batch;
use super::transaction::LeaseTransaction;
use super::{Service, deadline};
use crate::error::Result;
use crate::model::{Account, Attempt, Job, Machine, SetAside, WorkerState, now};
use crate::rules::rights::Rank;
use crate::store::Db;

/// When a job fails to start on this many of a cluster's nodes and has started on none, the whole
/// cluster is set aside.
const NODES_THAT_SPEAK_FOR_A_CLUSTER: usize = 3;

/// What is set aside when a program cannot start. A worker outside a placeholder stands for
/// itself, so that starting it again with the fault mended is enough.
pub fn place(sender: &Sender) -> String {
    if sender.placeholder.is_some() { sender.node.clone() } else { sender.worker.to_string() }
}

/// The places of a cluster that a job must avoid, or `None` if it must avoid the whole cluster.
pub async fn places_to_avoid(
    db: &mut Db,
    job: &Job,
    cluster: &Name,
) -> Result<Option<Vec<String>>> {
    let mut asides: Vec<SetAside> = db.set_asides(job.id, now()).await?;
    asides.retain(|aside| aside.cluster == *cluster);
    let nodes = asides.iter().filter(|aside| aside.place == aside.node).count();
    if nodes >= NODES_THAT_SPEAK_FOR_A_CLUSTER && !job.progress.started_on.contains(cluster) {
        return Ok(None);
    }
    Ok(Some(asides.into_iter().map(|aside| aside.place).collect()))
}

impl Service {
    pub async fn lease(&self, caller: Account, mut request: LeaseRequest) -> Result<LeaseReply> {
        caller.require(Rank::Contributor)?;
        caller.vet(&mut request.sender);
        request.offer.projects = caller.narrow(request.offer.projects);
        self.check_installation(&request.sender)?;
        if self.room.is_short() {
            // Their results would have nowhere to go.
            request.offer.loads.iter_mut().for_each(|load| load.ahead = 0);
            (request.offer.free, request.wait) = Default::default();
        }
        let (mut new_work, deadline) = (self.wakeups.new_work.subscribe(), deadline(request.wait));
        let asked = Arc::new((caller, request));
        loop {
            let asked = asked.clone();
            let answer = self.transaction(move |transaction| {
                Box::pin(async move { transaction.answer(&asked.0, &asked.1).await })
            });
            match answer.await? {
                Some(batches)
                    if batches.is_empty() && self.work_appears(&mut new_work, deadline).await? => {}
                batches => {
                    let mut batches = batches.unwrap_or_default();
                    batches.iter_mut().for_each(|batch| batch.is_own |= self.is_personal);
                    return Ok(LeaseReply { batches });
                }
            }
        }
    }

    /// A wake-up reaches every idle worker's request. Those that come too late for the work need no write.
    async fn work_appears(
        &self,
        wakeups: &mut watch::Receiver<()>,
        deadline: Instant,
    ) -> Result<bool> {
        while self.woken(wakeups, deadline).await {
            if self.store.read().await?.is_any_worker_wanted().await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl LeaseTransaction<'_> {
    /// `None` if nobody waits for the answer any more.
    async fn answer(
        &mut self,
        caller: &Account,
        request: &LeaseRequest,
    ) -> Result<Option<Vec<Batch>>> {
        let (mut worker, earlier) = self.greet(caller, &request.sender).await?;
        if earlier.is_dismissed() || request.sequence < worker.lease_sequence {
            return Ok(None);
        }
        if earlier == WorkerState::Lost {
            self.reinstate(&worker, &request.holding).await?;
        }

        let holding: HashSet<&AttemptId> = request.holding.iter().collect();
        let open = self.db.open_attempts(worker.id).await?;
        let has_suspect = open.iter().any(|open| open.suspect && holding.contains(&open.id));
        let unknown = open.iter().map(|open| open.id).filter(|id| !holding.contains(id)).collect();
        let mut unheard = Vec::new();
        for attempt in self.db.attempts(unknown).await? {
            if attempt.lease_sequence == request.sequence {
                unheard.push(attempt);
            } else {
                self.amend(attempt, |entry| entry.presume(Ending::Returned)).await?;
            }
        }
        self.write_counters().await?;
        worker.machine = Machine::of(&request.offer);
        let batches = if unheard.is_empty() {
            self.grant(caller, &mut worker, request, has_suspect).await?
        } else {
            self.grant_again(caller, unheard).await?
        };

        worker.lease_sequence = request.sequence;
        worker.has_room = batches.is_empty() && request.offer.free.cores > 0;
        worker.worked |= !batches.is_empty();
        self.db.put_worker(&worker).await?;
        Ok(Some(batches))
    }

    /// Repeats an answer that never arrived.
    async fn grant_again(
        &mut self,
        caller: &Account,
        attempts: Vec<Attempt>,
    ) -> Result<Vec<Batch>> {
        let mut batches: BTreeMap<JobId, Batch> = BTreeMap::new();
        for attempt in attempts {
            let (job, unit) =
                (self.db.job(attempt.job).await?, self.db.unit(attempt.job, attempt.index).await?);
            let lease = self.lease_of(&job, &unit, &attempt).await?;
            batches
                .entry(job.id)
                .or_insert_with(|| batch(&job, caller, Vec::new()))
                .leases
                .extend(lease);
        }
        Ok(batches.into_values().collect())
    }
}
