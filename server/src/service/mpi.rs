//! MPI jobs. A job belongs to no cluster until one picks it up, so it needs no moving before then.

use std::collections::BTreeMap;

use gleaner_protocol::jobs::EventKind;
use gleaner_protocol::mpi::{
    Estimate, EstimateRequest, Feasibility, MpiAssignment, MpiLocation, News, Round, RoundReply,
};
use gleaner_protocol::work::{End, Event, Sender};
use gleaner_workunits::job::Needs;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{JobSpec, Name, Span, UnitIndex, WorkerId, invalid};

use super::Service;
use super::events::{self, SERVER};
use super::transaction::LeaseTransaction;
use crate::error::{Error, Result};
use crate::model::{Account, Attempt, Job, now};
use crate::rules::counters;
use crate::rules::placement::{self, Site, Unseen, Wish};
use crate::rules::rights::Rank;
use crate::store::Db;

/// The most that one cluster has at a time.
const MOST_JOBS: usize = 200;
/// A cluster that may have queued a job is given this many lease times.
const PATIENCE: u32 = 3;
const REASON_LENGTH: usize = 1000;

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
            let outlook = db.outlook(cluster.id, now()).await?;
            let opens = db.open_attempts(WorkerId::of_cluster(cluster.id)).await?;
            let is_silent = self.has_missed(cluster.silence, 1);
            let mut site = Site { is_silent, cluster, outlook, unseen: Vec::new() };
            for open in opens.into_iter().filter(|it| !it.attempt.started && !it.pointless) {
                let Job { spec, progress, .. } = db.job(open.attempt.job).await?;
                let start = progress.mpi.and_then(|it| site.start_of(&it.batch_id?));
                let unseen = spec.mpi.as_ref().filter(|_| start.is_none());
                site.unseen.extend(unseen.map(|mpi| Unseen::new(open.attempt.job, mpi)));
            }
            sites.push(site);
        }
        Ok(sites)
    }
}

/// Empty for a job of units.
pub fn estimates(Job { spec, metadata, .. }: &Job, sites: &[Site]) -> Vec<Estimate> {
    let Some((user, mpi)) = metadata.author.as_ref().zip(spec.mpi.as_ref()) else {
        return Vec::new();
    };
    placement::estimates(
        &Wish { user, mpi, needs: &spec.needs, refusals: &metadata.refusals },
        sites,
    )
}

fn best(job: &Job, sites: &[Site]) -> Option<Estimate> {
    estimates(job, sites).into_iter().next().filter(|it| it.verdict == Feasibility::Fits)
}

fn no_cluster_can_run_it(estimates: &[Estimate]) -> String {
    format!("no cluster can run it: {}", placement::obstacles(estimates).join("; "))
}

/// The waiting jobs that every cluster has turned down, each with their reasons.
async fn hopeless(db: &mut Db, watch: Watch) -> Result<Vec<(Job, String)>> {
    let jobs = db.jobs_that_want_a_cluster().await?;
    let sites = if jobs.is_empty() { Vec::new() } else { watch.sites(db).await? };
    let with_reasons = |job: Job| {
        let estimates = estimates(&job, &sites);
        let is_hopeless = estimates.first()?.verdict == Feasibility::Never;
        is_hopeless.then(|| (job, no_cluster_can_run_it(&estimates)))
    };
    Ok(jobs.into_iter().filter_map(with_reasons).collect())
}

/// A cancelled MPI job that has run fails as a unit, so that what it wrote is a result. Says whether it did.
pub async fn settle_if_cancelled(db: &mut Db, job: &mut Job) -> Result<bool> {
    if job.spec.mpi.is_none() || !job.progress.cancelled {
        return Ok(false);
    }
    let mut unit = db.unit(job.id, UnitIndex(0)).await?;
    let has_run = unit.tally.starts > 0;
    if has_run {
        counters::give_up(job, &mut unit, "it was cancelled".into());
        db.put_unit(unit);
    }
    Ok(has_run)
}

impl Service {
    pub(super) fn watch(&self) -> Watch {
        Watch { lease_time: self.lease_time, uptime: self.steady_since.borrow().elapsed().into() }
    }

    pub async fn estimate(
        &self,
        caller: &Account,
        EstimateRequest { mpi, arch, command, name }: EstimateRequest,
    ) -> Result<Vec<Estimate>> {
        caller.require(Rank::User)?;
        let mpi = mpi.complete()?;
        mpi.check()?;
        let sites = self.watch().sites(&mut self.store.read().await?).await?;
        let (needs, refusals) = (&Needs { arch, ..Needs::default() }, &BTreeMap::new());
        let wish = Wish { user: &caller.name, mpi: &mpi, needs, refusals };
        let mut estimates = placement::estimates(&wish, &sites);
        for it in estimates.iter_mut().filter(|it| it.verdict == Feasibility::Fits) {
            let (title, partition) = (name.as_deref().unwrap_or("job"), it.partition.as_deref());
            let site = sites.iter().find(|site| site.cluster.name == it.cluster);
            it.script = site.and_then(|site| site.script(&mpi, title, &command, partition));
        }
        Ok(estimates)
    }

    /// Refuses an MPI job that no cluster could ever run. Warns if none can take it now, and of what a
    /// cluster that may get it would leave out.
    pub(super) async fn check_mpi(&self, user: &Name, spec: &JobSpec) -> Result<Vec<String>> {
        let Some(mpi) = &spec.mpi else { return Ok(Vec::new()) };
        mpi.check_for_a_server(&spec.command)?;
        let sites = self.watch().sites(&mut self.store.read().await?).await?;
        let wish = Wish { user, mpi, needs: &spec.needs, refusals: &BTreeMap::new() };
        let (estimates, mut warnings) =
            (placement::estimates(&wish, &sites), mpi.batch_script()?.warnings);
        match estimates.first().map(|best| best.verdict) {
            Some(Feasibility::Fits) => {}
            Some(Feasibility::Away) => warnings.push(format!(
                "no cluster can take it now: {}",
                placement::obstacles(&estimates).join("; ")
            )),
            Some(Feasibility::Never) => {
                return Err(invalid!(Cluster: "{}", no_cluster_can_run_it(&estimates)).into());
            }
            None => {
                let error =
                    invalid!(Cluster: "the server has no cluster; on a login node, use --here");
                return Err(error.into());
            }
        }
        let may_get_it = |site: &&Site| {
            estimates
                .iter()
                .any(|it| it.cluster == site.cluster.name && it.verdict != Feasibility::Never)
        };
        let admissions = sites.iter().filter(may_get_it).flat_map(|it| &it.cluster.profile.mpi);
        for warning in
            admissions.flat_map(|it| it.request(mpi, "", None)).flat_map(|it| it.warnings)
        {
            warnings.extend((!warnings.contains(&warning)).then_some(warning));
        }
        Ok(warnings)
    }

    pub(super) async fn fail_hopeless_mpi_jobs(&self) -> Result<()> {
        let watch = self.watch();
        if hopeless(&mut self.store.read().await?, watch).await?.is_empty() {
            return Ok(());
        }
        let fail = self.store.write(move |db| {
            Box::pin(async move {
                for (mut job, reasons) in hopeless(db, watch).await? {
                    let mut unit = db.unit(job.id, UnitIndex(0)).await?;
                    job.progress.expanded = 1;
                    counters::give_up(&mut job, &mut unit, reasons);
                    db.put_unit(unit);
                    events::save(db, &mut job, SERVER).await?;
                }
                Ok(())
            })
        });
        fail.await.map(|()| self.wakeups.wake_all())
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
                transaction.pick_up(&caller, &sender, watch).await?;
                let assignments = transaction.assignments(&sender).await?;
                Ok(RoundReply { assignments, unknown, lacking_files })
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
            let job = self.db.job(open.attempt.job).await?;
            // A cancelled job stays with its cluster until that has told of its end.
            if open.pointless && !job.progress.cancelled {
                self.amend(open.attempt, |entry| entry.presume(Ending::Revoked)).await?;
            } else {
                assignments.extend(self.assignment(job, &open.attempt).await?);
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
