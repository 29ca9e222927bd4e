//! The list of the machines that run units.

use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::workers::WorkerStatus;

use super::{ITEMS_PER_PAGE, Service};
use crate::error::Result;
use crate::model::Account;
use crate::rules::rights::Rank;

impl Service {
    /// Within a page, by cluster and node.
    pub async fn workers(&self, caller: &Account, query: &PageQuery) -> Result<Page<WorkerStatus>> {
        caller.require(Rank::User)?;
        let after = query.cursor().unwrap_or_default();
        let workers = self.store.read().await?.workers_after(after, ITEMS_PER_PAGE as i64).await?;
        let (ids, mut items): (Vec<_>, Vec<_>) = workers.into_iter().unzip();
        items.sort_by(|a, b| (&a.cluster, &a.node).cmp(&(&b.cluster, &b.node)));
        Ok(Page { items, cursor: ids.last().map_or_else(|| after.to_owned(), ToString::to_string) })
    }
}
