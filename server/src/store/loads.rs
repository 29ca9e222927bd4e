//! Each cluster's load over time. Times here are Unix time in seconds, as in `PastLoad`.

use gleaner_protocol::outlook::PastLoad;

use super::columns::{Columns, json};
use super::{Db, Row, params};
use crate::error::Result;

fn loads(rows: &[Row]) -> Result<Vec<PastLoad>> {
    rows.iter().map(|row| row.json("load")).collect()
}

impl Db {
    pub async fn put_loads(&mut self, cluster: i64, loads: &[PastLoad], step: i64) -> Result<()> {
        for load in loads {
            let insert = "INSERT INTO loads (account_id, began_at, ended_at, step, load)
                 VALUES ($1, $2 * 1000, $3 * 1000, $4, $5)
                 ON CONFLICT (account_id, began_at) DO UPDATE SET ended_at = $3 * 1000, load = $5";
            self.execute(insert, params![cluster, load.at, load.until, step, json(load)?]).await?;
        }
        Ok(())
    }

    pub async fn last_load(&mut self, cluster: i64) -> Result<Option<PastLoad>> {
        let select = "SELECT load FROM loads WHERE account_id = $1 ORDER BY began_at DESC LIMIT 1";
        Ok(loads(&self.fetch_all(select, params![cluster]).await?)?.pop())
    }

    /// The first that end after a time.
    pub async fn loads(&mut self, cluster: i64, after: i64, limit: i64) -> Result<Vec<PastLoad>> {
        let select = "SELECT load FROM loads WHERE account_id = $1 AND ended_at > $2 ORDER BY began_at LIMIT $3";
        loads(&self.fetch_all(select, params![cluster, after.saturating_mul(1000), limit]).await?)
    }

    /// Removes and gives, in order, the first that ended before a time and are finer than `step`.
    pub async fn take_loads(
        &mut self,
        cluster: i64,
        before: i64,
        step: i64,
        limit: i64,
    ) -> Result<Vec<PastLoad>> {
        let delete = "DELETE FROM loads WHERE account_id = $1 AND began_at IN
               (SELECT began_at FROM loads WHERE account_id = $1 AND ended_at <= $2 * 1000 AND step < $3
                ORDER BY began_at LIMIT $4)
             RETURNING load";
        let mut taken =
            loads(&self.fetch_all(delete, params![cluster, before, step, limit]).await?)?;
        taken.sort_by_key(|load| load.at);
        Ok(taken)
    }
}
