//! A job's units at a glance, its failures, and one unit.

use gleaner_protocol::jobs::{Page, PageQuery, ResultOrder};
use gleaner_protocol::units::{Cause, ChunkedFile, SavedCheckpoint, Tile, UnitStatus};
use gleaner_protocol::work::COMPLETE;
use gleaner_workunits::checkpoint::SavedFile;
use gleaner_workunits::lifecycle::Checkpoint;
use gleaner_workunits::{JobId, UnitIndex};

use super::results::check_unit;
use super::{Service, job_for, parse_cursor, status};
use crate::error::Result;
use crate::model::{Account, Job};
use crate::rules::rights::Right;
use crate::rules::{causes, tiles};

const FAILURES_PER_PAGE: i64 = 500;

impl Service {
    pub async fn map(&self, caller: &Account, id: JobId) -> Result<Vec<Tile>> {
        let Job { spec, progress, .. } =
            job_for(&mut self.store.read().await?, caller, Right::See, id).await?;
        let tile = |(position, units, split)| {
            let first = spec.split.indices(position, progress.places()).next()?;
            Some(Tile { first, units, split })
        };
        Ok(tiles::map(&progress).into_iter().filter_map(tile).collect())
    }

    /// Each page groups the next failed units, in index order.
    pub async fn causes(
        &self,
        caller: &Account,
        id: JobId,
        query: &PageQuery,
    ) -> Result<Page<Cause>> {
        let mut db = self.store.read().await?;
        job_for(&mut db, caller, Right::See, id).await?;
        let after = UnitIndex(query.cursor().map_or(Ok(-1), parse_cursor)?);
        let failures = status::failures(&mut db, id, Some(after), FAILURES_PER_PAGE).await?;
        let cursor = failures.last().map_or(after, |failure| failure.index).to_string();
        Ok(Page { items: causes::group(failures), cursor })
    }

    pub async fn unit(&self, caller: &Account, id: JobId, index: UnitIndex) -> Result<UnitStatus> {
        let mut db = self.store.read().await?;
        let job = job_for(&mut db, caller, Right::See, id).await?;
        check_unit(&job, index)?;
        let unit = db.unit(id, index).await?;
        let row = db.params_row(&job, &unit).await?;
        drop(db);
        let mut outputs = Vec::new();
        if unit.settled.is_some() {
            let (rows, _) = self.rows(id, ResultOrder::Index, index.0 - 1, 1).await?;
            outputs.extend(
                rows.into_iter().filter(|row| row.index == index).flat_map(|row| row.outputs),
            );
        }
        let saved = |it: &Checkpoint| SavedCheckpoint {
            attempt: it.order.attempt,
            sequence: it.order.sequence,
            files: it.contents.whole_files(),
            large_files: it.contents.files.iter().filter_map(chunked).collect(),
        };
        Ok(UnitStatus {
            index,
            params: job.params(&unit, row),
            parent: unit.tally.part.as_ref().map(|part| part.parent),
            state: unit.lifecycle.state(),
            reason: unit.lifecycle.reason().map(str::to_owned),
            progress: f64::from(unit.tally.progress) / f64::from(COMPLETE),
            latest_attempt: unit.lifecycle.latest_attempt(),
            checkpoints: unit.lifecycle.checkpoints().iter().map(saved).collect(),
            outputs,
            failure_files: unit.lifecycle.failure_files().clone(),
        })
    }
}

fn chunked(SavedFile { path, chunks, executable, .. }: &SavedFile) -> Option<ChunkedFile> {
    (!chunks.more.is_empty()).then(|| ChunkedFile {
        path: path.clone(),
        chunks: chunks.blobs().map(|(blob, _)| blob).collect(),
        size: chunks.size,
        executable: *executable,
    })
}
