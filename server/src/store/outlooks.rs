//! Each cluster's latest outlook.

use gleaner_protocol::outlook::Outlook;

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::span;

impl Db {
    pub async fn put_outlook(&mut self, cluster: i64, outlook: &Outlook, at: i64) -> Result<()> {
        let insert = "INSERT INTO outlooks (account_id, outlook, polled_at) VALUES ($1, $2, $3)
             ON CONFLICT (account_id) DO UPDATE SET outlook = $2, polled_at = $3";
        self.execute(insert, params![cluster, json(outlook)?, at]).await
    }

    pub async fn outlook(&mut self, cluster: i64, now: i64) -> Result<Option<Outlook>> {
        let select = "SELECT * FROM outlooks WHERE account_id = $1";
        let aged = |row: Row| {
            Ok(Outlook { age: span(now - row.integer("polled_at")?), ..row.json("outlook")? })
        };
        self.fetch_optional(select, params![cluster]).await?.map(aged).transpose()
    }
}
