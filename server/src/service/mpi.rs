//! Where MPI jobs can go. A job belongs to no cluster until one picks it up, so it needs no moving
//! before then.

use std::collections::BTreeMap;

use gleaner_protocol::mpi::{Estimate, EstimateRequest, Feasibility};
use gleaner_workunits::job::Needs;
use gleaner_workunits::{JobSpec, Name, Span, UnitIndex, WorkerId, invalid};

use super::Service;
use super::events::{self, SERVER};
use crate::error::Result;
use crate::model::{Account, Job, now};
use crate::rules::counters;
use crate::rules::placement::{self, Site, Unseen, Wish};
use crate::rules::rights::Rank;
use crate::store::Db;

/// Judges how long clusters have been silent, less the time in which the server or its database
/// was down.
#[derive(Debug, Clone, Copy)]
pub struct Watch {
    lease_time: Span,
    uptime: Span,
}

impl Watch {
    pub fn has_missed(self, silence: Option<Span>, lease_times: u32) -> bool {
        silence.is_none_or(|it| {
            it.min(self.uptime).duration() > self.lease_time.duration() * lease_times
        })
    }

    pub async fn sites(self, db: &mut Db) -> Result<Vec<Site>> {
        let mut sites = Vec::new();
        for cluster in db.clusters(now()).await? {
            let outlook = db.outlook(cluster.id, now()).await?;
            let opens = db.attempts_held_by(WorkerId::of_cluster(cluster.id)).await?;
            let is_silent = self.has_missed(cluster.silence, 1);
            let mut site = Site { is_silent, cluster, outlook, unseen: Vec::new() };
            for (attempt, _) in
                opens.into_iter().filter(|(it, is_pointless)| !it.started && !is_pointless)
            {
                let Job { spec, progress, .. } = db.job(attempt.job).await?;
                let start = progress.mpi.and_then(|it| site.start_of(&it.batch_id?));
                let unseen = spec.mpi.as_ref().filter(|_| start.is_none());
                site.unseen.extend(unseen.map(|mpi| Unseen::new(attempt.job, mpi)));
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

pub fn best(job: &Job, sites: &[Site]) -> Option<Estimate> {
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
        let title = format!("{:.200}", name.as_deref().unwrap_or("job"));
        for it in estimates.iter_mut().filter(|it| it.verdict == Feasibility::Fits) {
            let site = sites.iter().find(|site| site.cluster.name == it.cluster);
            it.script =
                site.and_then(|site| site.script(&mpi, &title, &command, it.partition.as_deref()));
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
                return Err(invalid!("{}", no_cluster_can_run_it(&estimates)).into());
            }
            None if self.is_personal => {
                let error = invalid!(Cluster: "your queue has not yet seen its cluster; run the scavenger once, or use --here");
                return Err(error.into());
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

                    counters::give_up(&mut job, &mut unit, reasons);
                    db.put_unit(unit);
                    events::save(db, &mut job, SERVER).await?;
                }
                Ok(())
            })
        });
        fail.await.map(|()| self.wakeups.wake_all())
    }
}
