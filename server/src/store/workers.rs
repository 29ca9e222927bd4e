//! Workers, and the clock by which their leases expire.

use gleaner_workunits::ids::{Name, WorkerId};

use super::columns::{Columns, json, word};
use super::{Db, Row, query};
use crate::error::Result;
use crate::model::{Machine, Worker};

fn worker(row: &Row) -> Result<Worker> {
    Ok(Worker {
        id: row.word("id")?,
        account: row.integer("account_id")?,
        placeholder: row.optional_word("placeholder")?,
        state: row.word("state")?,
        machine: row.json("machine")?,
        lease_sequence: row.count("lease_sequence")?,
        worked: row.flag("worked")?,
        expiry_tick: row.integer("expiry_tick")?,
    })
}

impl Db {
    /// The lease clock, and the time at which it was last advanced.
    pub async fn clock(&mut self) -> Result<(i64, i64)> {
        let row = query("SELECT * FROM installation").fetch_one(self).await?;
        Ok((row.integer("tick")?, row.integer("ticked_at")?))
    }

    pub async fn set_clock(&mut self, tick: i64, now: i64) -> Result<()> {
        let update =
            query("UPDATE installation SET tick = $1, ticked_at = $2").bind(tick).bind(now);
        update.execute(self).await?;
        Ok(())
    }

    pub async fn worker(&mut self, id: WorkerId) -> Result<Option<Worker>> {
        let select = query("SELECT * FROM workers WHERE id = $1").bind(id.to_string());
        select.fetch_optional(self).await?.as_ref().map(worker).transpose()
    }

    pub async fn put_worker(&mut self, worker: &Worker) -> Result<()> {
        query(
            "INSERT INTO workers (id, account_id, placeholder, state, machine, lease_sequence,
                                  worked, expiry_tick)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
             ON CONFLICT (id) DO UPDATE
             SET state = $4, machine = $5, lease_sequence = $6, worked = $7, expiry_tick = $8",
        )
        .bind(worker.id.to_string())
        .bind(worker.account)
        .bind(worker.placeholder.as_ref().map(Name::as_str))
        .bind(word(&worker.state)?)
        .bind(json(&worker.machine)?)
        .bind(i64::from(worker.lease_sequence))
        .bind(i64::from(worker.worked))
        .bind(worker.expiry_tick)
        .execute(self)
        .await?;
        Ok(())
    }

    /// Active workers whose leases expire before `tick`.
    pub async fn workers_expiring(&mut self, tick: i64, limit: i64) -> Result<Vec<Worker>> {
        let rows =
            query("SELECT * FROM workers WHERE state = 'active' AND expiry_tick < $1 LIMIT $2")
                .bind(tick)
                .bind(limit)
                .fetch_all(self)
                .await?;
        rows.iter().map(worker).collect()
    }

    pub async fn workers_in(&mut self, account: i64, placeholder: &Name) -> Result<Vec<Worker>> {
        let rows = query("SELECT * FROM workers WHERE account_id = $1 AND placeholder = $2")
            .bind(account)
            .bind(placeholder.as_str())
            .fetch_all(self)
            .await?;
        rows.iter().map(worker).collect()
    }

    /// Each size of active worker that is in no placeholder, with its cluster if it has one.
    pub async fn standalone_workers(&mut self) -> Result<Vec<(Option<Name>, Machine)>> {
        let rows = query(
            "SELECT DISTINCT CASE c.kind WHEN 'cluster' THEN c.name WHEN 'volunteer' THEN $1 END AS name,
                             w.machine
             FROM workers w JOIN accounts c ON c.id = w.account_id
             WHERE w.state = 'active' AND w.placeholder IS NULL",
        )
        .bind(Name::volunteers().as_str())
        .fetch_all(self)
        .await?;
        rows.iter().map(|row| Ok((row.optional_word("name")?, row.json("machine")?))).collect()
    }

    pub async fn forget_workers(&mut self, gone_before_tick: i64) -> Result<()> {
        query("DELETE FROM workers WHERE state IN ('lost', 'left') AND expiry_tick < $1")
            .bind(gone_before_tick)
            .execute(self)
            .await?;
        Ok(())
    }
}
