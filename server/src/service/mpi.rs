//! MPI jobs. A job belongs to no cluster until one picks it up, so it needs no moving before then.

use gleaner_protocol::jobs::EventKind;
use gleaner_protocol::mpi::{
    Estimate, EstimateRequest, Feasibility, MpiAssignment, MpiLocation, News, Round, RoundReply,
};
use gleaner_protocol::work::Sender;
use gleaner_workunits::job::Needs;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{JobId, JobSpec, Name, Span, UnitIndex, WorkerId, invalid};

use super::Service;
use super::events::{self, SERVER};
use super::transaction::LeaseTransaction;
use crate::error::Result;
use crate::model::{Account, Attempt, Job, now};
use crate::rules::counters;
use crate::rules::placement::{self, Site, Wish};
use crate::rules::rights::Rank;
use crate::store::Db;

/// The most that one cluster has at a time.
const MOST_JOBS: usize = 200;
/// A cluster that may have queued a job is given this many lease times.
const PATIENCE: u32 = 3;

/// Judges how long clusters have been silent, less the time in which the server or its database
/// was down.
#[derive(Debug, Clone, Copy)]
pub struct Watch {
    lease_time: Span,
    uptime: Span,
}

impl Watch {
    fn has_missed(self, silence: Option<Span>, lease_times: u32) -> bool {
        silence.is_none_or(|it| {
            it.min(self.uptime).duration() > self.lease_time.duration() * lease_times
        })
    }

    pub async fn sites(self, db: &mut Db) -> Result<Vec<Site>> {
        let mut sites = Vec::new();
        for cluster in db.clusters(now()).await? {
            let (outlook, mut unseen) = (db.outlook(cluster.id, now()).await?, Vec::new());
            for open in db.open_attempts(WorkerId::of_cluster(cluster.id)).await? {
                let Job { spec, progress, .. } = db.job(open.attempt.job).await?;
                let batch_id = progress.mpi.and_then(|it| it.batch_id);
                let mut bookings = outlook.iter().flat_map(|it| it.schedule.iter().flatten());
                let is_seen = open.attempt.started
                    || (batch_id.is_some() && bookings.any(|it| it.job == batch_id));
                unseen.extend(
                    spec.mpi.as_ref().filter(|_| !is_seen).map(|mpi| (mpi.cores(), mpi.time)),
                );
            }
            sites.push(Site {
                is_silent: self.has_missed(cluster.silence, 1),
                cluster,
                outlook,
                unseen,
            });
        }
        Ok(sites)
    }
}

/// Empty for a job of units.
pub fn estimates(user: &Name, spec: &JobSpec, sites: &[Site]) -> Vec<Estimate> {
    let of = |mpi| placement::estimates(&Wish { user, mpi, needs: &spec.needs }, sites);
    spec.mpi.as_ref().map(of).unwrap_or_default()
}

fn best(job: &Job, sites: &[Site]) -> Option<Estimate> {
    let best = estimates(job.metadata.author.as_ref()?, &job.spec, sites).into_iter().next();
    best.filter(|it| it.verdict == Feasibility::Fits)
}

impl Service {
    pub(super) fn watch(&self) -> Watch {
        Watch { lease_time: self.lease_time, uptime: self.steady_since.borrow().elapsed().into() }
    }

    pub async fn estimate(
        &self,
        caller: &Account,
        EstimateRequest { mpi, arch }: EstimateRequest,
    ) -> Result<Vec<Estimate>> {
        caller.require(Rank::User)?;
        mpi.check()?;
        let sites = self.watch().sites(&mut self.store.read().await?).await?;
        let wish =
            Wish { user: &caller.name, mpi: &mpi, needs: &Needs { arch, ..Needs::default() } };
        Ok(placement::estimates(&wish, &sites))
    }

    /// Refuses an MPI job that no cluster could ever run, and warns if none can take it now.
    pub(super) async fn check_mpi(&self, user: &Name, spec: &JobSpec) -> Result<Vec<String>> {
        if spec.mpi.is_none() {
            return Ok(Vec::new());
        }
        let estimates =
            estimates(user, spec, &self.watch().sites(&mut self.store.read().await?).await?);
        let obstacles = placement::obstacles(&estimates).join("; ");
        match estimates.first().map(|best| best.verdict) {
            Some(Feasibility::Fits) => Ok(Vec::new()),
            Some(Feasibility::Away) => Ok(vec![format!("no cluster can take it now: {obstacles}")]),
            Some(Feasibility::Never) => {
                Err(invalid!(Cluster: "no cluster can run it: {obstacles}").into())
            }
            None => {
                Err(invalid!(Cluster: "the server has no cluster; on a login node, use --here")
                    .into())
            }
        }
    }

    pub async fn mpi_round(
        &self,
        caller: Account,
        Round { installation, news }: Round,
    ) -> Result<RoundReply> {
        caller.require(Rank::Cluster)?;
        let (worker, node) = (WorkerId::of_cluster(caller.id), caller.name.to_string());
        let (sender, watch) =
            (Sender { installation, worker, node, placeholder: None }, self.watch());
        self.check_installation(&sender)?;
        self.transaction(move |transaction| {
            Box::pin(async move {
                transaction.actor = caller.name.to_string();
                let mut unknown = Vec::new();
                for news in news {
                    let id = news.event.attempt;
                    unknown.extend(transaction.db.attempt(id).await?.is_none().then_some(id));
                    transaction.take_news(&caller, &sender, news).await?;
                }
                transaction.move_from_silent_clusters(watch).await?;
                transaction.pick_up(&caller, &sender, watch).await?;
                Ok(RoundReply { assignments: transaction.assignments(&sender).await?, unknown })
            })
        })
        .await
    }
}

impl LeaseTransaction<'_> {
    async fn take_news(
        &mut self,
        caller: &Account,
        sender: &Sender,
        News { batch_id, event }: News,
    ) -> Result<()> {
        let attempt = self.db.attempt(event.attempt).await?;
        let Some(attempt) =
            attempt.filter(|it| it.worker == sender.worker && it.account == caller.id)
        else {
            return Ok(());
        };
        // Of a copy that was given up, only a result counts.
        if attempt.ended.is_some() && event.outputs().is_none() {
            return Ok(());
        }
        let mut job = self.db.job(attempt.job).await?;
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
            self.db.put_job(&job).await?;
        }
        let ending = event.end.as_ref().map(|end| end.ending.to_string());
        self.take_event(attempt, sender, event).await?;
        self.write_counters().await?;

        // At once, so that the cluster never sees the job without an assignment, and keeps its folder.
        let job = self.db.job(job.id).await?;
        if let Some(ending) = ending.filter(|_| job.progress.wants_a_cluster()) {
            self.db
                .log(job.id, &self.actor, EventKind::Restarted, &format!("after it {ending}"))
                .await?;
            self.start(caller, sender, job).await?;
        }
        Ok(())
    }

    async fn move_from_silent_clusters(&mut self, watch: Watch) -> Result<()> {
        let clusters = self.db.clusters(now()).await?;
        for cluster in clusters.into_iter().filter(|it| watch.has_missed(it.silence, PATIENCE)) {
            for open in self.db.open_attempts(WorkerId::of_cluster(cluster.id)).await? {
                let job = self.db.job(open.attempt.job).await?;
                let may_move =
                    job.spec.mpi.as_ref().is_some_and(|mpi| mpi.may_move) && !open.pointless;
                if may_move && best(&job, &watch.sites(self.db).await?).is_some() {
                    let detail = format!("away from {}, which is silent", cluster.name);
                    self.db.log(job.id, SERVER, EventKind::Moved, &detail).await?;
                    self.amend(open.attempt, |entry| entry.presume(Ending::Revoked)).await?;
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
            site.into_iter().for_each(|site| site.unseen.push((mpi.cores(), mpi.time)));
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
        job.progress.expanded = 1;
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
        for open in self.db.open_attempts(sender.worker).await? {
            if open.pointless {
                self.amend(open.attempt, |entry| entry.presume(Ending::Revoked)).await?;
            } else {
                assignments.extend(self.assignment(open.attempt.job, &open.attempt).await?);
            }
        }
        Ok(assignments)
    }

    async fn assignment(&mut self, id: JobId, attempt: &Attempt) -> Result<Option<MpiAssignment>> {
        let (job, unit) = (self.db.job(id).await?, self.db.unit(id, attempt.index).await?);
        Ok(job.metadata.author.clone().map(|user| MpiAssignment {
            job: id,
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
            is_queued: job.progress.mpi.is_some_and(|place| place.batch_id.is_some()),
        }))
    }
}
