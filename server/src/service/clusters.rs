//! Clusters: what their scavengers see, and what operators ask of them.

use gleaner_protocol::accounts::{ClusterChange, Credentials, Role};
use gleaner_protocol::cluster::Restraint;
use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::outlook::{ClusterStatus, Outlook, PastLoad};
use gleaner_workunits::{Name, WorkerId, counted, invalid};

use super::{Service, page_of, tokens};
use crate::error::{Error, Result};
use crate::model::{Account, Cluster, hours, millis, now};
use crate::rules::loads;
use crate::rules::rights::Rank;
use crate::store::Db;

const LOADS_PER_PAGE: i64 = 10_000;
const THINNED_PER_WRITE: i64 = 2000;

fn describe(cluster: Cluster, outlook: Option<Outlook>) -> ClusterStatus {
    let state = cluster.state();
    let Cluster { name, projects, profile, silence, restraint, kept, .. } = cluster;
    ClusterStatus {
        name,
        state,
        silence,
        projects,
        restraint,
        harvested_core_hours: hours(kept),
        profile,
        outlook,
    }
}

async fn cluster_for(db: &mut Db, caller: &Account, name: &Name) -> Result<Cluster> {
    caller.require(Rank::User)?;
    let named = db.all_clusters(now()).await?.into_iter().find(|cluster| cluster.name == *name);
    named.ok_or_else(|| Error::NotFound(format!("cluster {name}")))
}

async fn mpi_cores(db: &mut Db, cluster: i64) -> Result<f64> {
    let mut cores = 0.0;
    for (attempt, _) in db.attempts_held_by(WorkerId::of_cluster(cluster)).await? {
        let job = db.job_if_there(attempt.job).await?.filter(|_| attempt.started);
        cores += job.and_then(|job| Some(job.spec.mpi.as_ref()?.cores() as f64)).unwrap_or(0.0);
    }
    Ok(cores)
}

/// An MPI job's start or end may be heard of after the load that shows it.
pub async fn recount_mpi_cores(db: &mut Db, cluster: i64) -> Result<()> {
    let (mpi, at) = (mpi_cores(db, cluster).await?, now() / 1000);
    let is_wrong = |last: &PastLoad| last.mpi != mpi && at - last.until <= loads::LONGEST_GAP;
    let Some(last) = db.last_load(cluster).await?.filter(is_wrong) else { return Ok(()) };
    db.put_loads(cluster, &loads::follow(Some(last), PastLoad { at, until: at, mpi, ..last }), 0)
        .await
}

/// Its work would have no way back.
async fn check_idle(db: &mut Db, Cluster { id, name, .. }: &Cluster) -> Result<()> {
    let mpi = db.attempts_held_by(WorkerId::of_cluster(*id)).await?.into_iter();
    let mpi = mpi.filter(|(_, is_pointless)| !is_pointless).map(|(attempt, _)| attempt.job);
    match db.holdings(*id).await?.into_iter().map(|it| it.job).chain(mpi).next() {
        None => Ok(()),
        Some(job) => Err(Error::Conflict(format!(
            "the cluster {name} has work of job {job}; pause it, and let its MPI jobs end"
        ))),
    }
}

/// Says whether there may be more to do.
async fn thin(db: &mut Db, cluster: i64, now: i64) -> Result<bool> {
    for (age, step) in loads::THINNING {
        let old =
            db.take_loads(cluster, (now - age) / step * step, step, THINNED_PER_WRITE).await?;
        db.put_loads(cluster, &loads::thin(&old, step), step).await?;
        if old.len() as i64 == THINNED_PER_WRITE {
            return Ok(true);
        }
    }
    db.take_loads(cluster, now - loads::KEPT_FOR, i64::MAX, THINNED_PER_WRITE).await.map(|_| false)
}

impl Service {
    pub async fn add_cluster(&self, caller: Account, name: Name) -> Result<Credentials> {
        caller.require(Rank::Admin)?;
        if name.stands_for_no_cluster() {
            return Err(
                invalid!(Name: "the name {name} stands for workers outside any cluster").into()
            );
        }
        let added = self.store.write(move |db| {
            Box::pin(async move {
                let cluster = tokens::new_account(db, &caller, &name, Role::Cluster).await?;
                tokens::issue(db, cluster, "", None).await
            })
        });
        added.await
    }

    pub async fn change_cluster(
        &self,
        caller: &Account,
        name: &Name,
        ClusterChange { retired }: ClusterChange,
    ) -> Result<ClusterStatus> {
        caller.require(Rank::Admin)?;
        let cluster = cluster_for(&mut self.store.read().await?, caller, name).await?;
        let actor = caller.name.clone();
        let changed = self.store.write(move |db| {
            Box::pin(async move {
                if retired {
                    check_idle(db, &cluster).await?;
                }
                db.retire(cluster.id, retired).await?;
                let detail = format!(
                    "cluster {}: {}",
                    cluster.name,
                    if retired { "retired" } else { "in use" }
                );
                db.log(None, actor.as_str(), EventKind::Changed, &detail).await
            })
        });
        changed.await?;
        self.cluster_status(caller, name).await
    }

    pub async fn restrain(
        &self,
        caller: &Account,
        name: &Name,
        restraint: Restraint,
    ) -> Result<ClusterStatus> {
        caller.require(Rank::Operator)?;
        let (id, actor) = (
            cluster_for(&mut self.store.read().await?, caller, name).await?.id,
            caller.name.clone(),
        );
        let limit = restraint
            .max_nodes
            .map_or("no limit".into(), |most| format!("at most {}", counted(most, "node")));
        let detail = format!(
            "cluster {name}: {}, {limit}",
            if restraint.paused { "paused" } else { "not paused" }
        );
        let restrained = self.store.write(move |db| {
            Box::pin(async move {
                db.restrain(id, restraint).await?;
                db.log(None, actor.as_str(), EventKind::Changed, &detail).await
            })
        });
        restrained.await?;
        self.wakeups.wake_all();
        self.cluster_status(caller, name).await
    }

    pub async fn take_outlook(&self, caller: Account, outlook: Outlook) -> Result<()> {
        caller.require(Rank::Cluster)?;
        let stored = self.store.write(move |db| {
            Box::pin(async move {
                let at = now() - millis(outlook.age);
                let mpi = mpi_cores(db, caller.id).await?;
                let seen = PastLoad { mpi, ..loads::instant(outlook.load, at / 1000) };
                let last = db.last_load(caller.id).await?;
                db.put_loads(caller.id, &loads::follow(last, seen), 0).await?;
                db.put_outlook(caller.id, &outlook, at).await
            })
        });
        stored.await
    }

    pub(super) async fn thin_loads(&self) -> Result<()> {
        let clusters = self.store.read().await?.all_clusters(now()).await?;
        for Cluster { id, .. } in clusters {
            while self.store.write(move |db| Box::pin(thin(db, id, now() / 1000))).await? {}
        }
        Ok(())
    }

    pub async fn clusters(
        &self,
        caller: &Account,
        query: &PageQuery,
    ) -> Result<Page<ClusterStatus>> {
        caller.require(Rank::User)?;
        let clusters = self.store.read().await?.all_clusters(now()).await?;
        let clusters = clusters.into_iter().map(|cluster| describe(cluster, None)).collect();
        Ok(page_of(clusters, query, |cluster| cluster.name.to_string()))
    }

    pub async fn cluster_status(&self, caller: &Account, name: &Name) -> Result<ClusterStatus> {
        let mut db = self.store.read().await?;
        let cluster = cluster_for(&mut db, caller, name).await?;
        let outlook = db.outlook(cluster.id, now()).await?;
        Ok(describe(cluster, outlook))
    }

    /// A page of those that end after a Unix time, the oldest first.
    pub async fn loads(&self, caller: &Account, name: &Name, after: i64) -> Result<Page<PastLoad>> {
        let mut db = self.store.read().await?;
        let cluster = cluster_for(&mut db, caller, name).await?;
        let items = db.loads(cluster.id, after, LOADS_PER_PAGE).await?;
        Ok(Page { cursor: items.last().map_or(after, |load| load.until).to_string(), items })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Store;

    #[tokio::test]
    async fn a_long_history_is_thinned_to_few_rows_with_no_time_lost() {
        const NOW: i64 = 200 * 24 * 3600;
        let folder = tempfile::tempdir().unwrap();
        let store = Store::for_a_test(folder.path()).await.unwrap();
        let thinned = store.write(|db| {
            Box::pin(async move {
                let id = db.add_account(&"a".parse()?, Role::Cluster).await?.id;
                let stretch =
                    |at| PastLoad { at, until: at + 600, owner: 2.0, ..PastLoad::default() };
                db.put_loads(id, &Vec::from_iter((0..NOW).step_by(600).map(stretch)), 0).await?;
                while thin(db, id, NOW).await? {}
                db.loads(id, 0, i64::MAX).await
            })
        });
        let thinned = thinned.await.unwrap();
        assert!((3100..3130).contains(&thinned.len()), "{}", thinned.len());
        assert_eq!(
            thinned.iter().map(|it| it.owner * (it.until - it.at) as f64).sum::<f64>(),
            2.0 * NOW as f64
        );
    }
}
