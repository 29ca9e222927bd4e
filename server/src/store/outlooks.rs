//! Each cluster's latest outlook, and its load over time.

use gleaner_link::outlook::{Outlook, PastLoad};
use sqlx::query;

use super::columns::{Columns, json};
use super::{Db, Row};
use crate::error::Result;
use crate::model::span;

const MINUTE: i64 = 60_000;
const LOADS_PER_PAGE: i64 = 10_000;

impl Db {
    pub async fn put_outlook(&mut self, cluster: i64, outlook: &Outlook, at: i64) -> Result<()> {
        query(
            "INSERT INTO outlooks (account_id, outlook, polled_at) VALUES ($1, $2, $3)
             ON CONFLICT (account_id) DO UPDATE SET outlook = $2, polled_at = $3",
        )
        .bind(cluster)
        .bind(json(outlook)?)
        .bind(at)
        .execute(&mut *self.connection)
        .await?;
        query(
            "INSERT INTO loads (account_id, minute_at, load) VALUES ($1, $2, $3)
             ON CONFLICT (account_id, minute_at) DO UPDATE SET load = $3",
        )
        .bind(cluster)
        .bind(at / MINUTE * MINUTE)
        .bind(json(&outlook.load)?)
        .execute(&mut *self.connection)
        .await?;
        Ok(())
    }

    pub async fn outlook(&mut self, cluster: i64, now: i64) -> Result<Option<Outlook>> {
        let select = query("SELECT * FROM outlooks WHERE account_id = $1").bind(cluster);
        let aged = |row: Row| {
            Ok(Outlook { age: span(now - row.integer("polled_at")?), ..row.json("outlook")? })
        };
        select.fetch_optional(&mut *self.connection).await?.map(aged).transpose()
    }

    pub async fn loads(&mut self, cluster: i64, after: i64) -> Result<Vec<PastLoad>> {
        let rows = query(
            "SELECT * FROM loads WHERE account_id = $1 AND minute_at > $2
             ORDER BY minute_at LIMIT $3",
        )
        .bind(cluster)
        .bind(after)
        .bind(LOADS_PER_PAGE)
        .fetch_all(&mut *self.connection)
        .await?;
        let load = |row: &Row| {
            Ok(PastLoad { at: row.integer("minute_at")? / 1000, load: row.json("load")? })
        };
        rows.iter().map(load).collect()
    }

    pub async fn forget_loads(&mut self, cluster: i64, before: i64) -> Result<()> {
        let delete = query("DELETE FROM loads WHERE account_id = $1 AND minute_at < $2");
        delete.bind(cluster).bind(before).execute(&mut *self.connection).await?;
        Ok(())
    }
}
