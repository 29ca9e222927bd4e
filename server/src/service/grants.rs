//! Chooses the units for one worker's request, and leases them.

use std::collections::{BTreeMap, HashMap, VecDeque};

use gleaner_protocol::work::{Batch, Lease, LeaseRequest, Offer};
use gleaner_workunits::split::cubes::{self, CUBE};
use gleaner_workunits::{Name, Span, cnf};

use super::leases::{place, places_to_avoid};
use super::lines::Line;
use super::transaction::LeaseTransaction;
use super::{events, volunteers};
use crate::error::Result;
use crate::model::{Account, Attempt, FailedAt, Job, UnitRecord, Worker, millis, now};
use crate::rules::allocator::{self, Allocator, Claim, ProjectQueue};
use crate::rules::rights::Rank;
use crate::rules::{counters, quorum, search, share};
use crate::store::JobClass;

/// An answer ends early once its leases have this many bytes.
const ANSWER_BYTES: usize = 8 << 20;
/// How many jobs of a project are read at first, beyond one for each free core.
const SPARE_JOBS: u32 = 4;
/// How long a unit waits for the volunteer who has begun it, while others have other work.
const LEFT_FOR: Span = Span::from_secs(2 * 24 * 3600);

/// A job that has had a turn, and what it has got.
struct JobGrant {
    job: Job,
    requeued: VecDeque<UnitRecord>,
    /// Its program cannot start there.
    is_set_aside: bool,
    /// The worker may begin units that nobody has had yet.
    may_begin: bool,
    leases: Vec<Lease>,
}

impl JobGrant {
    /// `has_suspect`: the worker has a unit that may take workers down, and gets no second one.
    fn has_unit(&mut self, has_suspect: bool) -> bool {
        while self
            .requeued
            .pop_front_if(|unit| has_suspect && unit.lifecycle.is_suspect())
            .is_some()
        {}
        !self.is_set_aside
            && self.job.progress.room() > 0
            && (!self.requeued.is_empty() || self.fresh().is_some())
    }

    fn fresh(&self) -> Option<UnitRecord> {
        let index = self.job.next_fresh().filter(|_| self.may_begin)?;
        Some(UnitRecord::new(self.job.id, index))
    }

    fn take_unit(&mut self) -> Option<UnitRecord> {
        let urgent = self.requeued.pop_front_if(|unit| unit.deferral() == Span::ZERO);
        urgent.or_else(|| self.fresh()).or_else(|| self.requeued.pop_front())
    }
}

fn claim(job: &Job, offer: &Offer) -> Claim {
    Claim {
        job: job.id,
        need: job.spec.needs.resources(),
        deposit: share::deposit(job),
        // One that waits would count as running, and after a crash as half done.
        may_queue: job.spec.max_running.is_none() && !job.spec.runs_once(),
        is_choosy: allocator::is_choosy(job, offer),
    }
}

pub fn batch(job: &Job, caller: &Account, leases: Vec<Lease>) -> Batch {
    Batch {
        is_own: caller.is(Rank::User) && job.metadata.author.as_ref() == Some(&caller.name),
        job: job.id,
        first_version: job.first_version(),
        spec: job.spec_for_clusters(),
        inputs: job.metadata.inputs.clone(),
        leases,
    }
}

impl LeaseTransaction<'_> {
    pub async fn grant(
        &mut self,
        caller: &Account,
        worker: &mut Worker,
        request: &LeaseRequest,
        mut has_suspect: bool,
    ) -> Result<Vec<Batch>> {
        let (offer, cluster) = (&request.offer, caller.cluster());
        if caller.is(Rank::Cluster) && self.db.restraint(caller.id).await?.paused {
            return Ok(Vec::new());
        }
        let mut classes = self.db.classes_that_want_workers().await?;
        classes.retain(|it| worker.machine.accepts(&it.project) && it.needs.allows(&cluster));
        worker.is_unneeded = classes.is_empty();
        classes.retain(|it| allocator::meets(&it.project, &it.needs, &worker.machine, &cluster));
        classes
            .retain(|it| offer.time.is_none_or(|time| Some(time.left) >= it.needs.expected_time));
        if let Some(volunteer) = caller.volunteer() {
            // The request may have waited, and these may have changed meanwhile.
            let projects = volunteers::projects_for(self.db, volunteer).await?;
            classes.retain(|class| projects.contains(&class.project));
        }
        let first_page = SPARE_JOBS.saturating_add(offer.free.cores);
        let (mut lines, queues) = self.lines(classes, first_page).await?;
        let mut allocator = Allocator::new(offer, queues);

        let (mut unseen, mut grants, mut bytes) = (HashMap::new(), Vec::<JobGrant>::new(), 0);
        while bytes < ANSWER_BYTES {
            while let Some(place) = allocator.drained_queue() {
                lines[place].classes.retain(|class| allocator.heeds(class.needs.resources()));
                let (mut jobs, has_more) = lines[place].next_page(self.db, self.tick).await?;
                jobs.retain(|job| allocator::suits(job, offer, &worker.machine, &cluster));
                allocator.fill_up(
                    place,
                    jobs.iter().map(|job| claim(job, offer)).collect(),
                    has_more,
                );
                unseen.extend(jobs.into_iter().map(|job| (job.id, job)));
            }
            let Some(claim) = allocator.next_claim() else { break };
            if let Some(job) = unseen.remove(&claim.job) {
                grants.push(
                    self.job_grant(
                        job,
                        caller,
                        request,
                        has_suspect,
                        allocator.most_units(claim.need),
                    )
                    .await?,
                );
            }
            let Some(grant) = grants.iter_mut().rfind(|grant| grant.job.id == claim.job) else {
                break;
            };
            if allocator.allocate(claim, grant.has_unit(has_suspect))
                && let Some(unit) = grant.take_unit()
            {
                has_suspect |= unit.lifecycle.is_suspect();
                let lease =
                    self.lease_unit(caller, request, &mut grant.job, unit, claim.deposit).await?;
                bytes += lease.as_ref().map_or(0, Lease::weight);
                grant.leases.extend(lease);
            }
        }
        let mut batches = Vec::new();
        for JobGrant { mut job, leases, .. } in
            grants.into_iter().filter(|grant| !grant.leases.is_empty())
        {
            events::save(self.db, &mut job, &self.actor).await?;
            batches.push(batch(&job, caller, leases));
        }
        Ok(batches)
    }

    /// For each project, its line and its queue, which is still empty.
    async fn lines(
        &mut self,
        classes: Vec<JobClass>,
        first_page: u32,
    ) -> Result<(Vec<Line>, Vec<ProjectQueue>)> {
        let mut projects: BTreeMap<Name, Vec<JobClass>> = BTreeMap::new();
        for class in classes {
            projects.entry(class.project.clone()).or_default().push(class);
        }
        let (mut lines, mut queues) = (Vec::new(), Vec::new());
        for (project, classes) in projects {
            let share = self.db.share(&project).await?;
            lines.push(Line::new(classes, first_page));
            queues.push(ProjectQueue {
                core_seconds: share.core_seconds(now(), self.tick),
                weight: share.weight,
                claims: VecDeque::new(),
                has_more: true,
            });
        }
        Ok((lines, queues))
    }

    async fn job_grant(
        &mut self,
        job: Job,
        caller: &Account,
        request: &LeaseRequest,
        has_suspect: bool,
        most_units: u32,
    ) -> Result<JobGrant> {
        let avoid = places_to_avoid(self.db, &job, &caller.cluster()).await?;
        let volunteer = caller.volunteer();
        let is_set_aside = avoid.is_none_or(|places| places.contains(&place(&request.sender)));
        let may_begin = volunteer.is_none() || job.progress.unconfirmed < quorum::MOST_UNCONFIRMED;
        // One more than can be given tells the allocator that the job would take more.
        let (limit, time) = (most_units + 1, allocator::time_on_offer(&request.offer));

        let mut requeued = match volunteer {
            _ if job.progress.requeued() == 0 || is_set_aside => Vec::new(),
            None => self.db.requeued_units(job.id, time, !has_suspect, limit).await?,
            Some(volunteer) => {
                let has_others = may_begin && job.next_fresh().is_some();
                let left_since = has_others.then(|| now() - millis(LEFT_FOR));
                self.db.units_for_a_volunteer(job.id, volunteer, left_since, limit).await?
            }
        };
        let is_left_to_others = |failed: &FailedAt| {
            self.tick < failed.until && failed.is(&caller.cluster(), &place(&request.sender))
        };
        requeued.retain(|unit| !unit.tally.failed_at.last().is_some_and(is_left_to_others));
        if requeued.iter().any(UnitRecord::has_lost_its_work)
            && self.has_a_more_lasting_peer(&job, request).await?
        {
            requeued.retain(|unit| !unit.has_lost_its_work());
        }
        Ok(JobGrant { job, requeued: requeued.into(), is_set_aside, may_begin, leases: Vec::new() })
    }

    /// Whether this is a placeholder, and a machine that no owner takes back has room for the job.
    /// That counts only for a while after a loss, in case the machine never asks again.
    async fn has_a_more_lasting_peer(&mut self, job: &Job, request: &LeaseRequest) -> Result<bool> {
        if request.sender.placeholder.is_none() || !job.progress.losses.are_recent(self.tick) {
            return Ok(false);
        }
        let peers = self.db.peers(request.sender.worker, job.id, true).await?;
        Ok(peers.iter().any(|(cluster, machine)| allocator::can_run(&job.spec, machine, cluster)))
    }

    async fn lease_unit(
        &mut self,
        caller: &Account,
        request: &LeaseRequest,
        job: &mut Job,
        mut unit: UnitRecord,
        deposit: Span,
    ) -> Result<Option<Lease>> {
        if job.metadata.space.is_some() {
            let params = job.params(&unit, self.db.params_row(job, &unit).await?);
            let cube = cnf::literals(params.get(CUBE).map_or("", String::as_str));
            unit.tally.fixed = cubes::fixed_by(&cube);
        }
        let run = counters::lease(job, &mut unit, caller.volunteer());
        let attempt = Attempt {
            lease_sequence: request.sequence,
            charged_from: self.tick - millis(deposit),
            ..Attempt::new(&unit, run, caller, &request.sender, self.tick)
        };
        self.share(&job.spec.project)
            .await?
            .hold(job.spec.needs.cores.into(), attempt.charged_from);
        tracing::debug!("leased {attempt}");
        let lease = self.lease_of(job, &unit, &attempt).await;
        self.db.put_unit(unit);
        self.db.put_attempt(attempt);
        lease
    }

    /// `None` if the checkpoint that the attempt was to start from has since been replaced.
    pub async fn lease_of(
        &mut self,
        job: &Job,
        unit: &UnitRecord,
        attempt: &Attempt,
    ) -> Result<Option<Lease>> {
        let checkpoint =
            unit.lifecycle.checkpoints().iter().find(|it| Some(it.order) == attempt.resumed_from);
        if checkpoint.is_some() != attempt.resumed_from.is_some() {
            return Ok(None);
        }
        let row = self.db.params_row(job, unit).await?;
        let files = self.db.files_of(job, unit, row.as_ref()).await?;
        Ok(Some(Lease {
            attempt: attempt.id,
            index: unit.index,
            files: if job.spec.in_place { Vec::new() } else { files },
            starts: unit.tally.starts.try_into().unwrap_or(u32::MAX),
            params: job.params(unit, row),
            checkpoint: checkpoint.map(|checkpoint| checkpoint.contents.clone()),
            time_left: job.spec.needs.time_limit.map(|limit| limit - unit.tally.spent),
            split_after: search::time_until_split(job, unit),
        }))
    }
}
