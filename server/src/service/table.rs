//! A job's results, picked and sorted. The order is worked out once for all pages, from the rows
//! that were there at the first.

use std::sync::Arc;

use gleaner_protocol::jobs::{Page, PageQuery, ResultOrder, UnitResult};
use gleaner_protocol::table::TableQuery;
use gleaner_workunits::{JobId, UnitIndex, invalid};

use super::results::{ROWS_PER_PAGE, unit_result};
use super::{Service, job_for};
use crate::error::{Error, Result};
use crate::model::{Account, Job};
use crate::rules::rights::Right;
use crate::rules::selection::Selection;
use crate::store::PAGE_BYTES;

pub const ORDERS_KEPT: usize = 8;
/// So many are read without waiting for a turn.
const FEW_ROWS: i64 = 20_000;
/// A thread of the runtime does nothing else while it goes through these.
const ROWS_PER_SCAN: i64 = 250;

/// By job, query, and the last place among its results that counts.
pub type Orders = quick_cache::sync::Cache<(JobId, TableQuery, i64), Arc<[UnitIndex]>>;

/// That last place, how many rows were picked, and how many of them have been given.
fn parse_cursor(text: &str) -> Option<(i64, usize, usize)> {
    let [last, picked, given] = Vec::from_iter(text.split('.'))[..] else { return None };
    Some((last.parse().ok()?, picked.parse().ok()?, given.parse().ok()?))
}

impl Service {
    pub async fn table(
        &self,
        caller: &Account,
        id: JobId,
        query: TableQuery,
        page: &PageQuery,
    ) -> Result<Page<UnitResult>> {
        let job = job_for(&mut self.store.read().await?, caller, Right::See, id).await?;
        let unreadable = |text| invalid!("{text:?} is not a cursor from an earlier page");
        let cursor = page.cursor().map(|it| parse_cursor(it).ok_or_else(|| unreadable(it)));
        let cursor = cursor.transpose()?;
        let (last, _, given) = cursor.unwrap_or((job.progress.settled, 0, 0));
        let key = (id, query, last);
        let order = match self.orders.get(&key).filter(|_| cursor.is_some()) {
            Some(order) => order,
            None => self.order(&job, &key.1, last).await?,
        };
        self.orders.insert(key, order.clone());
        if cursor.is_some_and(|(_, picked, _)| picked != order.len()) {
            return Err(Error::Conflict(
                "units were retried since the first page; ask again".into(),
            ));
        }

        let (items, used) =
            self.rows_of(&job, order.get(given..).unwrap_or_default(), last).await?;
        Ok(Page { items, cursor: format!("{last}.{}.{}", order.len(), given + used) })
    }

    /// A page of these units' rows, and how many of the units it covers.
    pub(super) async fn rows_of(
        &self,
        job: &Job,
        units: &[UnitIndex],
        last: i64,
    ) -> Result<(Vec<UnitResult>, usize)> {
        let (mut db, mut items, mut bytes, mut used) = (self.store.read().await?, Vec::new(), 0, 0);
        while let Some(&index) = units.get(used)
            && items.len() < ROWS_PER_PAGE as usize
            && bytes < PAGE_BYTES
        {
            let rows = db
                .results(job.id, job.metadata.unit_list, ResultOrder::Index, index.0 - 1, 1)
                .await?;
            // It may have been retried since.
            for row in rows
                .into_iter()
                .filter(|it| it.unit.index == index && it.unit.settled <= Some(last))
            {
                bytes += row.bytes();
                items.push(unit_result(job, row));
            }
            used += 1;
        }
        Ok((items, used))
    }

    async fn order(&self, job: &Job, query: &TableQuery, last: i64) -> Result<Arc<[UnitIndex]>> {
        let mut selection = Selection::new(query, &job.metadata.columns)?;
        self.scan(job, last, |row| _ = selection.offer(row), || true).await?;
        Ok(selection.finish().into())
    }

    /// Visits the rows up to the place `last`, a page at a time, so that it holds up no write. One
    /// large job is read at a time. Says whether it got to the end, as it does unless others wait and
    /// it is no longer wanted.
    pub(super) async fn scan(
        &self,
        job: &Job,
        last: i64,
        mut visit: impl FnMut(&UnitResult),
        is_wanted: impl Fn() -> bool,
    ) -> Result<bool> {
        let (mut after, list) = (-1, job.metadata.unit_list);
        let mut turn = if last > FEW_ROWS { Some(self.scanning.lock().await) } else { None };
        loop {
            if turn.is_some() && !is_wanted() {
                // The lock is fair, so it goes to whoever waits.
                drop(turn);
                let Ok(again) = self.scanning.try_lock() else { return Ok(false) };
                turn = Some(again);
            }
            let mut db = self.store.read().await?;
            let rows = db.results(job.id, list, ResultOrder::Index, after, ROWS_PER_SCAN).await?;
            let Some(end) = rows.last() else { return Ok(true) };
            after = end.unit.index.0;
            let rows = rows.into_iter().filter(|row| row.unit.settled <= Some(last));
            rows.for_each(|row| visit(&unit_result(job, row)));
        }
    }
}
