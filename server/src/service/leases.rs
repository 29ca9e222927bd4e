//! Gives units to workers.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use gleaner_link::work::{Batch, Lease, LeaseReply, LeaseRequest, Sender};
use gleaner_workunits::ids::{AttemptId, JobId, Name};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::quantity::Span;

use super::shift::Shift;
use super::{Service, deadline};
use crate::error::Result;
use crate::model::{Account, Attempt, Job, Machine, SetAside, UnitRecord, WorkerState, now};
use crate::rules::allotment::{self, Allotment};
use crate::rules::ledger;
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
    job: JobId,
    cluster: &Name,
) -> Result<Option<Vec<String>>> {
    let mut asides: Vec<SetAside> = db.set_asides(job, now()).await?;
    asides.retain(|aside| aside.cluster == *cluster);
    let nodes = asides.iter().filter(|aside| aside.place == aside.node).count();
    if nodes >= NODES_THAT_SPEAK_FOR_A_CLUSTER && !db.has_started_on(job, cluster).await? {
        return Ok(None);
    }
    Ok(Some(asides.into_iter().map(|aside| aside.place).collect()))
}

impl Service {
    pub async fn lease(&self, caller: Account, request: LeaseRequest) -> Result<LeaseReply> {
        self.check_installation(&request.sender)?;
        let (mut new_work, deadline) = (self.new_work.subscribe(), deadline(request.wait));
        let asked = Arc::new((caller, request));
        loop {
            let asked = asked.clone();
            let answer = self.shift(move |shift| {
                Box::pin(async move { shift.answer(&asked.0, &asked.1).await })
            });
            match answer.await? {
                Some(batches)
                    if batches.is_empty() && self.hinted(&mut new_work, deadline).await => {}
                batches => return Ok(LeaseReply { batches: batches.unwrap_or_default() }),
            }
        }
    }
}

impl Shift<'_> {
    /// `None` if nobody waits for the answer any more.
    async fn answer(
        &mut self,
        caller: &Account,
        request: &LeaseRequest,
    ) -> Result<Option<Vec<Batch>>> {
        let (mut worker, earlier) = self.greet(caller, &request.sender).await?;
        if earlier == WorkerState::Left || request.sequence < worker.lease_sequence {
            return Ok(None);
        }
        if earlier == WorkerState::Lost {
            self.reinstate(&worker, &request.holding).await?;
        }

        let holding: HashSet<&AttemptId> = request.holding.iter().collect();
        let (mut unheard, mut has_suspect) = (Vec::new(), false);
        for open in self.db.open_attempts(worker.id).await? {
            if holding.contains(&open.attempt.id) {
                has_suspect |= open.suspect;
            } else if open.attempt.lease_sequence == request.sequence {
                unheard.push(open.attempt);
            } else {
                self.amend(open.attempt, |entry| entry.presume(Ending::Returned)).await?;
            }
        }
        self.write_counters().await?;
        let batches = if unheard.is_empty() {
            self.grant(caller, request, has_suspect).await?
        } else {
            self.grant_again(unheard).await?
        };

        worker.lease_sequence = request.sequence;
        worker.machine =
            Machine { capacity: request.offer.capacity, platform: request.offer.platform.clone() };
        worker.worked |= !batches.is_empty();
        self.db.put_worker(&worker).await?;
        Ok(Some(batches))
    }

    async fn grant(
        &mut self,
        caller: &Account,
        request: &LeaseRequest,
        mut has_suspect: bool,
    ) -> Result<Vec<Batch>> {
        let (offer, cluster, place) = (&request.offer, caller.cluster(), place(&request.sender));
        let (mut allotment, mut batches) = (Allotment::new(offer), Vec::new());
        for mut job in self.db.jobs_with_waiting_units().await? {
            if allotment.is_spent() {
                break;
            }
            if !allotment::suits(&job.spec, offer, &cluster) {
                continue;
            }
            let avoid = places_to_avoid(self.db, job.id, &cluster).await?;
            if avoid.is_none_or(|places| places.contains(&place)) {
                continue;
            }

            let need = job.spec.needs.resources();
            let appetite = allotment.appetite(job.id, need);
            let mut units = Vec::new();
            if job.progress.requeued() > 0 {
                let time = allotment::time_on_offer(offer);
                units = self.db.requeued_units(job.id, time, !has_suspect, appetite).await?;
                units.retain(|unit| {
                    !unit.life.is_suspect() || !std::mem::replace(&mut has_suspect, true)
                });
            }
            let requeued = units.len();
            let fresh = job.spec.split.range.starting_at(job.progress.expanded);
            let fresh = fresh.take(appetite as usize - requeued);
            units.extend(fresh.map(|index| UnitRecord::new(job.id, index)));
            units.truncate(allotment.grant(job.id, need, units.len() as u32) as usize);
            if !units.is_empty() {
                job.progress.expanded += units.len().saturating_sub(requeued) as i64;
                batches.push(self.lease_units(caller, request, job, units).await?);
            }
        }
        Ok(batches)
    }

    async fn lease_units(
        &mut self,
        caller: &Account,
        request: &LeaseRequest,
        mut job: Job,
        units: Vec<UnitRecord>,
    ) -> Result<Batch> {
        let mut leases = Vec::with_capacity(units.len());
        for mut unit in units {
            let run = ledger::lease(&mut job, &mut unit);
            let attempt = Attempt {
                id: AttemptId::random(),
                job: job.id,
                index: unit.index,
                number: run.number,
                worker: request.sender.worker,
                account: caller.id,
                cluster: caller.cluster(),
                node: request.sender.node.clone(),
                lease_sequence: request.sequence,
                resumed_from: run.resumed_from,
                started: false,
                kept: Span::ZERO,
                safe_tick: self.tick,
                ended: None,
                outcome: None,
            };
            self.db.put_unit(&unit).await?;
            self.db.put_attempt(&attempt).await?;
            leases.extend(lease(&attempt, &unit));
        }
        self.db.put_progress(&job).await?;
        Ok(Batch { job: job.id, spec: job.spec, leases })
    }

    /// Repeats an answer that never arrived.
    async fn grant_again(&mut self, attempts: Vec<Attempt>) -> Result<Vec<Batch>> {
        let mut by_job: BTreeMap<JobId, Vec<Lease>> = BTreeMap::new();
        for attempt in attempts {
            let unit = self.db.unit(attempt.job, attempt.index).await?;
            by_job.entry(attempt.job).or_default().extend(lease(&attempt, &unit));
        }
        let mut batches = Vec::new();
        for (job, leases) in by_job {
            batches.push(Batch { job, spec: self.db.job(job).await?.spec, leases });
        }
        Ok(batches)
    }
}

/// `None` if the checkpoint that the attempt was to start from has since been replaced.
fn lease(attempt: &Attempt, unit: &UnitRecord) -> Option<Lease> {
    let checkpoint = match attempt.resumed_from {
        Some(order) => {
            Some(unit.life.checkpoints().iter().find(|c| c.order == order)?.files.clone())
        }
        None => None,
    };
    Some(Lease { attempt: attempt.id, index: attempt.index, checkpoint })
}
