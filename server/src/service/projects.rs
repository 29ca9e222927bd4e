//! Projects and their weights.

use gleaner_link::projects::{NewProject, ProjectChange, ProjectStatus};
use gleaner_workunits::ids::Name;
use gleaner_workunits::invalid;

use super::{Service, require_user};
use crate::error::{Error, Result};
use crate::model::{Account, now};
use crate::rules::share::Share;
use crate::store::Db;

pub const DEFAULT_WEIGHT: f64 = 1.0;

fn describe(name: Name, share: &Share, tick: i64) -> ProjectStatus {
    ProjectStatus {
        name,
        weight: share.weight,
        recent_core_hours: share.core_seconds(now(), tick) / 3600.0,
    }
}

async fn put(db: &mut Db, name: Name, share: Share) -> Result<ProjectStatus> {
    if !(1e-6..=1e6).contains(&share.weight) {
        return Err(invalid!("a weight must be from 0.000001 to 1000000").into());
    }
    db.put_share(&name, &share).await?;
    Ok(describe(name, &share, db.clock().await?.0))
}

impl Service {
    pub async fn add_project(&self, caller: &Account, new: NewProject) -> Result<ProjectStatus> {
        require_user(caller)?;
        let added = self.store.write(move |db| {
            Box::pin(async move {
                if db.project_id(&new.name).await?.is_some() {
                    return Err(Error::Conflict(format!(
                        "the project {} exists already",
                        new.name
                    )));
                }
                put(db, new.name, Share::new(new.weight.unwrap_or(DEFAULT_WEIGHT))).await
            })
        });
        added.await
    }

    pub async fn change_project(
        &self,
        caller: &Account,
        name: Name,
        change: ProjectChange,
    ) -> Result<ProjectStatus> {
        require_user(caller)?;
        let changed = self.store.write(move |db| {
            Box::pin(async move {
                let mut share = db.share(&name).await?;
                share.weight = change.weight.unwrap_or(share.weight);
                put(db, name, share).await
            })
        });
        changed.await
    }

    pub async fn projects(&self, caller: &Account) -> Result<Vec<ProjectStatus>> {
        require_user(caller)?;
        let mut db = self.store.read().await?;
        let (shares, (tick, _)) = (db.shares().await?, db.clock().await?);
        Ok(shares.into_iter().map(|(name, share)| describe(name, &share, tick)).collect())
    }
}
