//! Answers a scavenger: what waits for its cluster, and how its placeholders are doing.
//!
//! Both are read outside the writer, but as of one instant. A unit that was leased between them would
//! count in neither, and its placeholder would be given back as idle.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gleaner_protocol::cluster::{
    ClusterReport, Demand, Payload, PlaceholderPhase, PlaceholderWork, WaitingUnits,
};
use gleaner_workunits::job::Needs;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{Name, Span};

use super::Service;
use super::leases::places_to_avoid;
use super::transaction::{Departure, LeaseTransaction};
use crate::error::Result;
use crate::model::{Account, Job, now, span};
use crate::rules::rights::Rank;
use crate::store::{Crew, Db, JobRank};

/// The most jobs of one class that a poll counts. Others follow as these run out.
const COUNTED_JOBS: u32 = 10_000;

impl Service {
    pub async fn demand(&self, caller: Account, report: ClusterReport) -> Result<Demand> {
        caller.require(Rank::Cluster)?;
        let (installation, poll) = (Some(self.installation), Arc::new((caller, report)));
        let taken = poll.clone();
        self.transaction(move |transaction| {
            Box::pin(async move {
                let (caller, report) = &*taken;
                for (tag, &phase) in &report.placeholders {
                    transaction.follow_placeholder(caller, tag, phase).await?;
                }
                transaction.db.put_cluster_report(caller, report, now()).await
            })
        })
        .await?;
        self.store
            .read_at_once(move |db| {
                Box::pin(async move {
                    let ((caller, report), mut has_helpers_to_spare) = (&*poll, false);
                    let placeholders =
                        work_of(db, caller, report, &mut has_helpers_to_spare).await?;
                    let (waiting, weight) =
                        waiting_for(db, &caller.name, report, &mut has_helpers_to_spare).await?;
                    Ok(Demand {
                        waiting,
                        weight,
                        placeholders,
                        kept_core_ms: db.kept(caller.id).await?.unsigned_abs(),
                        notice: unknown_project(db, &report.projects).await?,
                        installation,
                        restraint: db.restraint(caller.id).await?,
                        has_helpers_to_spare,
                    })
                })
            })
            .await
    }
}

impl LeaseTransaction<'_> {
    async fn follow_placeholder(
        &mut self,
        cluster: &Account,
        tag: &Name,
        phase: PlaceholderPhase,
    ) -> Result<()> {
        let ending = match phase {
            // Its workers have their own heartbeats.
            PlaceholderPhase::Live => return Ok(()),
            PlaceholderPhase::Spooled | PlaceholderPhase::HandingOver => None,
            PlaceholderPhase::Yielded => Some(Ending::Yielded),
            PlaceholderPhase::Ended => Some(Ending::Lost),
        };
        for mut worker in self.db.workers_in(cluster.id, tag).await? {
            match &ending {
                Some(ending) => self.dismiss(worker, Departure::PlaceholderGone, ending).await?,
                None => {
                    self.extend(&mut worker);
                    self.db.put_worker(&worker).await?;
                }
            }
        }
        Ok(())
    }
}

/// What each placeholder has done and holds, once the report has been followed.
async fn work_of(
    db: &mut Db,
    cluster: &Account,
    report: &ClusterReport,
    has_helpers_to_spare: &mut bool,
) -> Result<BTreeMap<Name, PlaceholderWork>> {
    let mut placeholders = BTreeMap::new();
    for (tag, phase) in &report.placeholders {
        let settled = matches!(phase, PlaceholderPhase::Yielded | PlaceholderPhase::Ended);
        placeholders.insert(tag.clone(), PlaceholderWork { settled, ..PlaceholderWork::default() });
    }
    for Crew { placeholder, worked, was_not_needed } in db.crews(cluster.id).await? {
        if let Some(work) = placeholders.get_mut(&placeholder) {
            *work = PlaceholderWork { arrived: true, worked, was_not_needed, ..*work };
        }
    }
    for of_one_job in db.holdings(cluster.id).await?.chunk_by(|a, b| a.job == b.job) {
        let Some(job) = db.job_if_there(of_one_job[0].job).await? else { continue };
        for holding in of_one_job {
            if let Some(work) = placeholders.get_mut(&holding.placeholder).filter(|it| !it.settled)
            {
                *has_helpers_to_spare |= job.spec.needs_its_helpers_spared();
                work.units += holding.units;
                work.unsaved += span(holding.unsaved.saturating_mul(job.spec.needs.cores.into()));
            }
        }
    }
    Ok(placeholders)
}

async fn unknown_project(db: &mut Db, projects: &[Name]) -> Result<Option<String>> {
    for name in projects {
        if db.project_id(name).await?.is_none() {
            return Ok(Some(format!("`projects` names {name}, which the server does not have")));
        }
    }
    Ok(None)
}

/// A placeholder that is slow to start must still have the time that a unit needs.
fn with_slack(time: Span) -> Span {
    (time.duration() * 9 / 8).into()
}

/// Also gives the weight of their projects.
async fn waiting_for(
    db: &mut Db,
    cluster: &Name,
    ClusterReport { projects, profile, .. }: &ClusterReport,
    has_helpers_to_spare: &mut bool,
) -> Result<(Vec<WaitingUnits>, f64)> {
    let can_run = |project: &Name, needs: &Needs| {
        projects.contains(project)
            && needs.allows(cluster)
            && profile.platform.lack(needs).is_none()
    };
    let mut classes = db.classes_that_want_workers().await?;
    classes.retain(|class| can_run(&class.project, &class.needs));
    let mut jobs = Vec::new();
    for class in &classes {
        // One job is enough for the scavenger to say that it has no such node.
        let fits = profile.node_kinds.iter().any(|node| node.fits(class.needs.resources()) > 0);
        let limit = if fits || profile.node_kinds.is_empty() { COUNTED_JOBS } else { 1 };
        jobs.extend(db.jobs_that_want_workers(class, JobRank::BEFORE_ALL, limit).await?);
    }
    let (mut standings, tick, now) = (BTreeMap::new(), db.clock().await?.0, now());
    for project in BTreeSet::from_iter(classes.iter().map(|class| &class.project)) {
        let share = db.share(project).await?;
        standings.insert(project, (share.core_seconds(now, tick) / share.weight, share.weight));
    }
    // In the order in which workers would get them.
    let standing = |job: &Job| standings.get(&job.spec.project).map_or(0.0, |&(used, _)| used);
    jobs.sort_by(|a, b| {
        standing(a).total_cmp(&standing(b)).then(JobRank::of(a).cmp(&JobRank::of(b)))
    });
    let (mut waiting, mut weights) = (Vec::new(), BTreeMap::new());
    for job in jobs {
        if !can_run(&job.spec.project, &job.spec.needs) || job.spec.runs_once() {
            continue;
        }
        let Some(avoid) = places_to_avoid(db, &job, cluster).await? else {
            continue;
        };
        *has_helpers_to_spare |= job.spec.needs_its_helpers_spared();
        weights
            .extend(standings.get_key_value(&job.spec.project).map(|(name, &(_, it))| (name, it)));
        let mut groups = match job.progress.requeued() {
            0 => Vec::new(),
            _ => db.overlong_units(job.id).await?,
        };
        let overlong: i64 = groups.iter().map(|(count, _)| count).sum();
        groups.push((job.progress.on_offer() - overlong, Span::ZERO));
        let (usual, mut room) = (job.measured_time(), job.progress.room());
        for (count, longest) in groups {
            let count = count.clamp(0, room);
            room -= count;
            if count > 0 {
                waiting.push(WaitingUnits {
                    payload: Payload::Units,
                    count: count.cast_unsigned(),
                    need: job.spec.needs.resources(),
                    expected_time: job.spec.unbroken_time(),
                    wanted_time: with_slack(longest.max(usual)),
                    avoid: avoid.clone(),
                });
            }
        }
    }
    Ok((waiting, weights.values().sum()))
}
