//! Reads and writes the units and attempts of one request together. A statement costs far more
//! than a row, and a request may name a thousand units.
//!
//! Writes wait here until the next statement of a [`Db`], or until the request's change ends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::take;

use gleaner_workunits::files::SmallFile;
use gleaner_workunits::output::{Output, Streams};
use gleaner_workunits::{AttemptId, Digest, JobId, UnitIndex};

use super::attempts::{attempt, attempt_columns};
use super::columns::{json, word};
use super::sql::{Listing, Value};
use super::units::unit;
use super::{Connection, Db};
use crate::error::Result;
use crate::model::{Attempt, BlobPurpose, ListedUnit, UnitListId, UnitRecord, millis};

/// An outer join keeps PostgreSQL from starting at the job, and reading all its attempts.
const READ: Listing = Listing {
    before: concat!(
        "SELECT ",
        attempt_columns!(),
        ", u.life, u.tally, u.settled FROM attempts a
         LEFT JOIN units u ON u.job_id = a.job_id AND u.unit_index = a.unit_index
         WHERE (SELECT state FROM jobs WHERE id = a.job_id) <> 'deleted' AND a.id IN ("
    ),
    after: ")",
};
const WRITE_UNITS: Listing = Listing {
    before: "INSERT INTO units (job_id, unit_index, life, tally, settled, state, decided_by,
                                resumable, suspect, min_time, savers, deferral) VALUES",
    after: "ON CONFLICT (job_id, unit_index) DO UPDATE
            SET life = excluded.life, tally = excluded.tally, settled = excluded.settled,
                state = excluded.state, decided_by = excluded.decided_by,
                resumable = excluded.resumable, suspect = excluded.suspect,
                min_time = excluded.min_time, savers = excluded.savers,
                deferral = excluded.deferral",
};
const WRITE_ATTEMPTS: Listing = Listing {
    before: "INSERT INTO attempts (id, job_id, unit_index, number, worker_id, account_id, cluster, node,
                 lease_sequence, resumed_from, charged_from, started, kept, safe_tick, ended, outcome) VALUES",
    after: "ON CONFLICT (id) DO UPDATE
            SET started = excluded.started, kept = excluded.kept, safe_tick = excluded.safe_tick,
                ended = excluded.ended, outcome = excluded.outcome",
};
const WRITE_LOGS: Listing = Listing {
    before: "INSERT INTO logs (attempt_id, stdout_head, stdout_skipped, stdout_tail,
                               stderr_head, stderr_skipped, stderr_tail) VALUES",
    after: "ON CONFLICT (attempt_id) DO UPDATE
            SET stdout_head = excluded.stdout_head, stdout_skipped = excluded.stdout_skipped,
                stdout_tail = excluded.stdout_tail, stderr_head = excluded.stderr_head,
                stderr_skipped = excluded.stderr_skipped, stderr_tail = excluded.stderr_tail",
};

const WRITE_SMALL_BLOBS: Listing = Listing {
    before: "INSERT INTO small_blobs (sha256, content) VALUES",
    // Sending one again mends a copy that the disk has damaged.
    after: "ON CONFLICT (sha256) DO UPDATE SET content = excluded.content
            WHERE small_blobs.content <> excluded.content",
};
const WRITE_BLOB_USES: Listing = Listing {
    before: "INSERT INTO blob_uses (job_id, unit_index, purpose, sha256) VALUES",
    after: "ON CONFLICT DO NOTHING",
};
const FASTEN_BLOBS: Listing =
    Listing { before: "DELETE FROM loose_blobs WHERE sha256 IN (", after: ")" };

/// A job's own files have no unit.
type BlobUse = (JobId, Option<UnitIndex>, BlobPurpose, Digest);

#[derive(Default)]
pub struct Backlog {
    pub units: HashMap<(JobId, UnitIndex), UnitRecord>,
    pub attempts: HashMap<AttemptId, Attempt>,
    /// Read ahead.
    pub listed_units: HashMap<(UnitListId, UnitIndex), ListedUnit>,
    changed_units: BTreeSet<(JobId, UnitIndex)>,
    changed_attempts: BTreeMap<(JobId, UnitIndex, u32), AttemptId>,
    logs: BTreeMap<AttemptId, Streams>,
    small_blobs: BTreeMap<Digest, SmallFile>,
    pub blob_uses: BTreeSet<BlobUse>,
}

fn unit_values(unit: &UnitRecord) -> Result<[Value; 12]> {
    let UnitRecord { job, index, lifecycle, tally, settled } = unit;
    let savers = String::from_iter(lifecycle.savers().map(|saver| format!("<{saver}>")));
    Ok([
        job.0.into(),
        index.0.into(),
        json(lifecycle)?.into(),
        json(tally)?.into(),
        (*settled).into(),
        lifecycle.state().as_str().into(),
        lifecycle.decided_by().map(i64::from).into(),
        i64::from(!lifecycle.checkpoints().is_empty()).into(),
        i64::from(lifecycle.is_suspect()).into(),
        millis(unit.min_time()).into(),
        Some(savers).filter(|savers| !savers.is_empty()).into(),
        millis(unit.deferral()).into(),
    ])
}

fn attempt_values(attempt: &Attempt) -> Result<[Value; 16]> {
    Ok([
        attempt.id.to_string().into(),
        attempt.job.0.into(),
        attempt.index.0.into(),
        i64::from(attempt.number).into(),
        attempt.worker.to_string().into(),
        attempt.account.into(),
        attempt.cluster.as_str().into(),
        attempt.node.as_str().into(),
        i64::from(attempt.lease_sequence).into(),
        attempt.resumed_from.as_ref().map(json).transpose()?.into(),
        attempt.charged_from.into(),
        i64::from(attempt.started).into(),
        millis(attempt.kept).into(),
        attempt.safe_tick.into(),
        attempt.ended.into(),
        attempt.outcome.as_ref().map(json).transpose()?.into(),
    ])
}

fn log_values((id, Streams { stdout, stderr }): (AttemptId, Streams)) -> Result<[Value; 7]> {
    let parts =
        |Output { head, skipped, tail }| [head.into(), skipped.cast_signed().into(), tail.into()];
    let ([a, b, c], [d, e, f]) = (parts(stdout), parts(stderr));
    Ok([id.to_string().into(), a, b, c, d, e, f])
}

fn use_values(&(job, unit, purpose, blob): &BlobUse) -> Result<[Value; 4]> {
    Ok([job.into(), unit.map_or(-1, |unit| unit.0).into(), word(&purpose)?.into(), blob.into()])
}

impl Db {
    /// Reads attempts and their units, so that asking for each costs no statement.
    pub async fn preload(&mut self, ids: impl Iterator<Item = AttemptId> + Send) -> Result<()> {
        let unknown = Vec::from_iter(ids.filter(|id| !self.backlog.attempts.contains_key(id)));
        let mut unknown = unknown.into_iter().map(|id| Ok([id.to_string().into()]));
        while let Some((select, ids)) = READ.next(&mut unknown, self.connection.is_sqlite())? {
            for row in self.fetch_all(&select, ids).await? {
                let (attempt, unit) = (attempt(&row)?, unit(&row)?);
                self.backlog.units.insert((unit.job, unit.index), unit);
                self.backlog.attempts.insert(attempt.id, attempt);
            }
        }
        Ok(())
    }

    pub fn put_unit(&mut self, unit: UnitRecord) {
        self.backlog.changed_units.insert((unit.job, unit.index));
        self.backlog.units.insert((unit.job, unit.index), unit);
    }

    pub fn put_attempt(&mut self, attempt: Attempt) {
        self.backlog
            .changed_attempts
            .insert((attempt.job, attempt.index, attempt.number), attempt.id);
        self.backlog.attempts.insert(attempt.id, attempt);
    }

    pub fn put_streams(&mut self, id: AttemptId, streams: Streams) {
        self.backlog.logs.insert(id, streams);
    }

    /// Only for one that gets a use in the same change, since nothing else would ever remove it.
    pub fn put_small_blob(&mut self, blob: Digest, content: SmallFile) {
        self.backlog.small_blobs.insert(blob, content);
    }

    pub fn use_blobs(
        &mut self,
        job: JobId,
        unit: Option<UnitIndex>,
        purpose: BlobPurpose,
        blobs: impl IntoIterator<Item = Digest>,
    ) {
        self.backlog.blob_uses.extend(blobs.into_iter().map(|blob| (job, unit, purpose, blob)));
    }

    /// Keeps a change to very many units from holding them all in memory.
    pub async fn unload(&mut self) -> Result<()> {
        self.flush().await?;
        self.backlog = Backlog::default();
        Ok(())
    }

    pub(super) async fn flush(&mut self) -> Result<&mut Connection> {
        let Self { backlog, connection, .. } = self;
        let units = take(&mut backlog.changed_units)
            .into_iter()
            .map(|key| unit_values(&backlog.units[&key]));
        WRITE_UNITS.execute(units, connection).await?;
        let attempts = take(&mut backlog.changed_attempts)
            .into_values()
            .map(|id| attempt_values(&backlog.attempts[&id]));
        WRITE_ATTEMPTS.execute(attempts, connection).await?;
        WRITE_LOGS.execute(take(&mut backlog.logs).into_iter().map(log_values), connection).await?;
        let small = take(&mut backlog.small_blobs).into_iter();
        let small = small.map(|(blob, content)| Ok([blob.into(), content.0.into()]));
        WRITE_SMALL_BLOBS.execute(small, connection).await?;
        let uses = take(&mut backlog.blob_uses);
        WRITE_BLOB_USES.execute(uses.iter().map(use_values), connection).await?;
        FASTEN_BLOBS
            .execute(uses.into_iter().map(|(.., blob)| Ok([blob.into()])), connection)
            .await?;
        Ok(connection)
    }
}
