//! Keeps and shows what scavengers see of their clusters.

use gleaner_link::outlook::{ClusterStatus, Outlook, PastLoad};
use gleaner_workunits::ids::Name;
use gleaner_workunits::quantity::Span;

use super::{Service, require_cluster, require_user};
use crate::error::{Error, Result};
use crate::model::{Account, Cluster, millis, now};

const LOAD_KEPT_FOR: Span = Span::from_secs(400 * 24 * 3600);

impl Service {
    pub async fn take_outlook(&self, caller: Account, outlook: Outlook) -> Result<()> {
        require_cluster(&caller)?;
        let stored = self.store.write(move |db| {
            Box::pin(async move {
                db.put_outlook(caller.id, &outlook, now() - millis(outlook.age)).await?;
                db.forget_loads(caller.id, now() - millis(LOAD_KEPT_FOR)).await
            })
        });
        stored.await
    }

    pub async fn clusters(&self, caller: &Account) -> Result<Vec<Cluster>> {
        require_user(caller)?;
        self.store.read().await?.clusters(now()).await
    }

    async fn cluster(&self, caller: &Account, name: &Name) -> Result<Cluster> {
        let named = self.clusters(caller).await?.into_iter().find(|cluster| cluster.name == *name);
        named.ok_or_else(|| Error::NotFound(format!("cluster {name}")))
    }

    pub async fn cluster_status(&self, caller: &Account, name: Name) -> Result<ClusterStatus> {
        let Cluster { id, profile, .. } = self.cluster(caller, &name).await?;
        let outlook = self.store.read().await?.outlook(id, now()).await?;
        Ok(ClusterStatus { name, profile, outlook })
    }

    /// A page of them, the oldest first, from after a Unix time in seconds.
    pub async fn loads(&self, caller: &Account, name: Name, after: i64) -> Result<Vec<PastLoad>> {
        let cluster = self.cluster(caller, &name).await?;
        self.store.read().await?.loads(cluster.id, after.saturating_mul(1000)).await
    }
}
