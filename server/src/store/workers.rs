//! Workers, and the clock by which their leases expire.

use gleaner_protocol::workers::WorkerStatus;
use gleaner_workunits::{JobId, Name, WorkerId, is_default};

use super::accounts::{account, accounts};
use super::columns::{Columns, json, word};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::{Machine, Worker, WorkerState};

/// What the workers of one placeholder have done.
pub struct Crew {
    pub placeholder: Name,
    pub worked: bool,
    pub was_not_needed: bool,
}

fn worker(row: &Row) -> Result<Worker> {
    Ok(Worker {
        id: row.word("id")?,
        account: row.integer("account_id")?,
        node: row.word("node")?,
        seen_at: row.integer("seen_at")?,
        placeholder: row.optional_word("placeholder")?,
        state: row.word("state")?,
        machine: row.json("machine")?,
        lease_sequence: row.count("lease_sequence")?,
        worked: row.flag("worked")?,
        is_unneeded: row.flag("unneeded")?,
        has_room: row.flag("has_room")?,
        streak: row.json::<Option<_>>("streak")?.unwrap_or_default(),
        expiry_tick: row.integer("expiry_tick")?,
    })
}

impl Db {
    /// The lease clock, and the time at which it was last advanced.
    pub async fn clock(&mut self) -> Result<(i64, i64)> {
        let row = self.fetch_one("SELECT * FROM installation", params![]).await?;
        Ok((row.integer("tick")?, row.integer("ticked_at")?))
    }

    pub async fn set_clock(&mut self, tick: i64, now: i64) -> Result<()> {
        let update = "UPDATE installation SET tick = $1, ticked_at = $2";
        self.execute(update, params![tick, now]).await
    }

    pub async fn worker(&mut self, id: WorkerId) -> Result<Option<Worker>> {
        let select = "SELECT * FROM workers WHERE id = $1";
        self.fetch_optional(select, params![id]).await?.as_ref().map(worker).transpose()
    }

    pub async fn put_worker(&mut self, worker: &Worker) -> Result<()> {
        let insert =
            "INSERT INTO workers (id, account_id, placeholder, state, machine, lease_sequence,
                                  worked, expiry_tick, streak, failing, unneeded, has_room, node,
                                  seen_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
             ON CONFLICT (id) DO UPDATE
             SET state = $4, machine = $5, lease_sequence = $6, worked = $7, expiry_tick = $8,
                 streak = $9, failing = $10, unneeded = $11, has_room = $12, node = $13, seen_at = $14";
        let streak = Some(&worker.streak).filter(|streak| !is_default(*streak));
        self.execute(
            insert,
            params![
                worker.id,
                worker.account,
                worker.placeholder.as_ref().map(Name::as_str),
                word(&worker.state)?,
                json(&worker.machine)?,
                worker.lease_sequence,
                worker.worked,
                worker.expiry_tick,
                streak.map(json).transpose()?,
                worker.streak.is_failing(),
                worker.is_unneeded,
                worker.has_room,
                &worker.node,
                worker.seen_at
            ],
        )
        .await
    }

    /// Those that have not said farewell, each with its id.
    pub async fn workers_after(
        &mut self,
        after: &str,
        limit: i64,
    ) -> Result<Vec<(WorkerId, WorkerStatus)>> {
        let select = accounts!(
            "w.id AS worker_id, w.node, w.seen_at, w.state, w.machine,
             (SELECT COUNT(*) FROM attempts WHERE worker_id = w.id AND ended IS NULL AND started = 1)
                 AS running,",
            "JOIN workers w ON w.account_id = a.id
             WHERE w.state IN ('active', 'lost') AND w.seen_at > 0 AND w.id > $1 ORDER BY w.id LIMIT $2"
        );
        let describe = |row: &Row| {
            let owner = account(row)?;
            let status = WorkerStatus {
                node: row.word("node")?,
                cluster: owner.cluster(),
                owner: owner.name,
                cores: row.json::<Machine>("machine")?.capacity.cores,
                running: row.count("running")?,
                last_seen: row.integer("seen_at")? / 1000,
                silent: row.word::<WorkerState>("state")? == WorkerState::Lost,
            };
            Ok((row.word("worker_id")?, status))
        };
        self.fetch_all(select, params![after, limit]).await?.iter().map(describe).collect()
    }

    /// Those whose leases expire before `tick`.
    pub async fn workers_expiring(&mut self, tick: i64, limit: i64) -> Result<Vec<Worker>> {
        let select = "SELECT * FROM workers WHERE state IN ('active', 'fenced') AND expiry_tick < $1 LIMIT $2";
        let rows = self.fetch_all(select, params![tick, limit]).await?;
        rows.iter().map(worker).collect()
    }

    /// Those that are active, or hold a lease.
    pub async fn workers_at_work(&mut self) -> Result<Vec<Worker>> {
        let select = "SELECT * FROM workers w WHERE state = 'active'
               OR EXISTS (SELECT 1 FROM attempts WHERE worker_id = w.id AND ended IS NULL)";
        self.fetch_all(select, params![]).await?.iter().map(worker).collect()
    }

    pub async fn workers_in(&mut self, account: i64, placeholder: &Name) -> Result<Vec<Worker>> {
        let select = "SELECT * FROM workers WHERE account_id = $1 AND placeholder = $2";
        let rows = self.fetch_all(select, params![account, placeholder.as_str()]).await?;
        rows.iter().map(worker).collect()
    }

    /// Those of a cluster.
    pub async fn crews(&mut self, account: i64) -> Result<Vec<Crew>> {
        let select =
            "SELECT placeholder, MAX(worked) AS worked, MAX(unneeded) AS unneeded FROM workers
             WHERE account_id = $1 AND placeholder IS NOT NULL GROUP BY placeholder";
        let crew = |row: &Row| {
            Ok(Crew {
                placeholder: row.word("placeholder")?,
                worked: row.flag("worked")?,
                was_not_needed: row.flag("unneeded")?,
            })
        };
        self.fetch_all(select, params![account]).await?.iter().map(crew).collect()
    }

    /// Each size of active worker that is in no placeholder, with its cluster if it has one.
    pub async fn standalone_workers(&mut self) -> Result<Vec<(Option<Name>, Machine)>> {
        let select = "SELECT DISTINCT CASE c.kind WHEN 'cluster' THEN c.name WHEN 'volunteer' THEN $1 END AS name,
                             w.machine
             FROM workers w JOIN accounts c ON c.id = w.account_id
             WHERE w.state = 'active' AND w.placeholder IS NULL";
        let rows = self.fetch_all(select, params![Name::volunteers().as_str()]).await?;
        rows.iter().map(|row| Ok((row.optional_word("name")?, row.json("machine")?))).collect()
    }

    /// Whether another trusted worker, which is not failing, has a unit of the job.
    pub async fn is_a_peer_at_work(&mut self, of: WorkerId, job: JobId) -> Result<bool> {
        let select = "SELECT 1 FROM attempts a JOIN workers w ON w.id = a.worker_id
             WHERE a.job_id = $1 AND a.ended IS NULL AND a.cluster <> $3 AND w.id <> $2 AND w.failing = 0
             LIMIT 1";
        Ok(self
            .fetch_optional(select, params![job, of, Name::volunteers().as_str()])
            .await?
            .is_some())
    }

    /// Some of the other trusted workers that ask for work, are not failing and are not set aside for
    /// the job, each with the cluster that it counts as. `lasting`: only those in no placeholder.
    pub async fn peers(
        &mut self,
        of: WorkerId,
        job: JobId,
        lasting: bool,
    ) -> Result<Vec<(Name, Machine)>> {
        let select = "SELECT CASE c.kind WHEN 'cluster' THEN c.name ELSE $2 END AS name, w.machine
             FROM workers w JOIN accounts c ON c.id = w.account_id
             WHERE w.state = 'active' AND w.failing = 0 AND w.id <> $1 AND c.kind <> 'volunteer'
               AND w.has_room = 1 AND w.id NOT IN (SELECT place FROM set_asides WHERE job_id = $3)
               AND ($4 = 0 OR w.placeholder IS NULL)
             LIMIT 100";
        let rows =
            self.fetch_all(select, params![of, Name::no_cluster().as_str(), job, lasting]).await?;
        rows.iter().map(|row| Ok((row.word("name")?, row.json("machine")?))).collect()
    }

    pub async fn forget_workers(&mut self, gone_before_tick: i64) -> Result<()> {
        let delete = "DELETE FROM workers WHERE state IN ('lost', 'left') AND expiry_tick < $1
               AND NOT EXISTS (SELECT 1 FROM attempts WHERE worker_id = workers.id AND ended IS NULL)";
        self.execute(delete, params![gone_before_tick]).await
    }
}
