//! Answers a scavenger: what waits for its cluster, and how its placeholders are doing.

use std::collections::BTreeMap;

use gleaner_protocol::cluster::{
    ClusterReport, Demand, Payload, PlaceholderPhase, PlaceholderWork, WaitingUnits,
};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{Name, Span};

use super::Service;
use super::leases::places_to_avoid;
use super::transaction::LeaseTransaction;
use crate::error::Result;
use crate::model::{Account, Worker, WorkerState, now, span};
use crate::rules::rights::Rank;

impl Service {
    pub async fn demand(&self, caller: Account, report: ClusterReport) -> Result<Demand> {
        caller.require(Rank::Cluster)?;
        let installation = Some(self.installation);
        self.transaction(move |transaction| {
            Box::pin(async move {
                transaction.db.put_cluster_report(&caller, &report, now()).await?;
                let (mut placeholders, mut has_helpers_to_spare) = (BTreeMap::new(), false);
                for (tag, &phase) in &report.placeholders {
                    let work = transaction
                        .follow_placeholder(&caller, tag, phase, &mut has_helpers_to_spare)
                        .await?;
                    placeholders.insert(tag.clone(), work);
                }
                transaction.write_counters().await?;
                let (waiting, weight) = transaction
                    .waiting_for(&caller.name, &report, &mut has_helpers_to_spare)
                    .await?;
                let kept_core_ms = transaction.db.kept(caller.id).await?.unsigned_abs();
                let notice = transaction.unknown_project(&report.projects).await?;
                let restraint = transaction.db.restraint(caller.id).await?;
                Ok(Demand {
                    waiting,
                    weight,
                    placeholders,
                    kept_core_ms,
                    notice,
                    installation,
                    restraint,
                    has_helpers_to_spare,
                })
            })
        })
        .await
    }
}

/// A placeholder that is slow to start must still have the time that a unit needs.
fn with_slack(time: Span) -> Span {
    (time.duration() * 9 / 8).into()
}

impl LeaseTransaction<'_> {
    async fn follow_placeholder(
        &mut self,
        cluster: &Account,
        tag: &Name,
        phase: PlaceholderPhase,
        has_helpers_to_spare: &mut bool,
    ) -> Result<PlaceholderWork> {
        let settled = matches!(phase, PlaceholderPhase::Yielded | PlaceholderPhase::Ended);
        let (mut work, mut unsaved) =
            (PlaceholderWork { settled, ..PlaceholderWork::default() }, 0i64);
        for worker in self.db.workers_in(cluster.id, tag).await? {
            work.arrived = true;
            work.worked |= worker.worked;
            work.was_not_needed |= worker.is_unneeded;
            match phase {
                PlaceholderPhase::Live
                | PlaceholderPhase::Spooled
                | PlaceholderPhase::HandingOver => {
                    for open in self.db.open_attempts(worker.id).await? {
                        let spec = self.db.job(open.attempt.job).await?.spec;
                        *has_helpers_to_spare |= spec.needs_its_helpers_spared();
                        let cores = spec.needs.cores;
                        let time = self.tick - open.attempt.safe_tick;
                        unsaved = unsaved.saturating_add(time.saturating_mul(cores.into()));
                        work.units += 1;
                    }
                    if phase != PlaceholderPhase::Live {
                        self.db
                            .put_worker(&Worker { expiry_tick: self.expiry(), ..worker })
                            .await?;
                    }
                }
                PlaceholderPhase::Yielded => {
                    self.dismiss(worker, WorkerState::Left, &Ending::Yielded).await?;
                }
                PlaceholderPhase::Ended => {
                    self.dismiss(worker, WorkerState::Left, &Ending::Lost).await?
                }
            }
        }
        Ok(PlaceholderWork { unsaved: span(unsaved), ..work })
    }

    async fn unknown_project(&mut self, projects: &[Name]) -> Result<Option<String>> {
        for name in projects {
            if self.db.project_id(name).await?.is_none() {
                return Ok(Some(format!(
                    "`projects` names {name}, which the server does not have"
                )));
            }
        }
        Ok(None)
    }

    /// Also gives the weight of their projects.
    async fn waiting_for(
        &mut self,
        cluster: &Name,
        ClusterReport { projects, profile, .. }: &ClusterReport,
        has_helpers_to_spare: &mut bool,
    ) -> Result<(Vec<WaitingUnits>, f64)> {
        let (mut waiting, mut weights) = (Vec::new(), BTreeMap::new());
        for job in self.db.jobs_that_want_workers().await? {
            let can_run =
                job.spec.needs.allows(cluster) && profile.platform.lack(&job.spec.needs).is_none();
            if !projects.contains(&job.spec.project) || !can_run {
                continue;
            }
            let Some(avoid) = places_to_avoid(self.db, &job, cluster).await? else {
                continue;
            };
            *has_helpers_to_spare |= job.spec.needs_its_helpers_spared();
            if !weights.contains_key(&job.spec.project) {
                let weight = self.db.share(&job.spec.project).await?.weight;
                weights.insert(job.spec.project.clone(), weight);
            }
            let (overlong, longest) = self.db.overlong_units(job.id).await?;
            let ordinary = job.progress.counts().waiting - overlong;
            let usual = with_slack(job.measured_time());
            for (count, wanted_time) in [(overlong, longest.max(usual)), (ordinary, usual)] {
                if count > 0 {
                    waiting.push(WaitingUnits {
                        payload: Payload::Units,
                        count: count.cast_unsigned(),
                        need: job.spec.needs.resources(),
                        expected_time: job.spec.unbroken_time(),
                        wanted_time,
                        avoid: avoid.clone(),
                    });
                }
            }
        }
        Ok((waiting, weights.values().sum()))
    }
}
