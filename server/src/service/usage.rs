//! Core-hours for a period.

use chrono::{NaiveDate, NaiveTime};
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::usage::{Usage, UsageQuery};
use gleaner_workunits::invalid;

use super::{Service, page_of};
use crate::error::Result;
use crate::model::Account;
use crate::rules::rights::Rank;

impl Service {
    pub async fn usage(
        &self,
        caller: &Account,
        UsageQuery { from, to, by }: UsageQuery,
        query: &PageQuery,
    ) -> Result<Page<Usage>> {
        caller.require(Rank::User)?;
        let start = |day: NaiveDate| day.and_time(NaiveTime::MIN).and_utc().timestamp_millis();
        let days = [from.map_or(i64::MIN, start), to.map_or(i64::MAX, start)];
        if !days.is_sorted() {
            return Err(invalid!(To: "the period ends before it begins").into());
        }
        let rows = self.store.read().await?.usages(days, by, caller.scope()).await?;
        Ok(page_of(rows, query, |row| row.names().map(|name| format!("{name},")).collect()))
    }
}
