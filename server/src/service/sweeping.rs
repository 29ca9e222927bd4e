//! Removes what nothing needs: deleted jobs, unit lists with no job, and blobs with no use.
//!
//! A blob is *loose* from its upload until its first use, and again whenever a use ends. Only loose
//! blobs are looked at, so a sweep costs nothing for what is kept.

use std::time::Duration;

use futures_util::future::try_join_all;
use gleaner_workunits::Span;

use super::Service;
use crate::error::Result;
use crate::model::{millis, now};
use crate::store::Db;

/// How long an upload waits for the job or report that names it.
pub const UPLOAD_TIME: Span = Span::from_secs(7 * 24 * 3600);
/// How long a blob stays after its use, for another request that may be sending the same bytes.
pub const SPARE_TIME: Span = Span::from_secs(3600);
/// A removal that has failed cannot take effect later than this.
const REMOVAL_TIME: Span = Span::from_secs(600);
const SWEEP_EVERY: Duration = Duration::from_secs(300);
const ROWS_PER_WRITE: i64 = 1000;
const BLOBS_PER_WRITE: i64 = 100;

impl Service {
    /// Never returns.
    pub async fn keep_sweeping(&self) {
        loop {
            // By the clock, so that a server that is often restarted gets to every part.
            let first = (now() / millis(SWEEP_EVERY.into())) as u8;
            let later = now() + millis(UPLOAD_TIME);
            let swept = self.sweep().await.and(self.loosen_strays(first, later).await);
            if let Err(error) = swept.and(self.thin_loads().await) {
                tracing::error!("cannot remove what is no longer needed: {error}");
            }
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    pub(super) async fn sweep(&self) -> Result<()> {
        self.sweep_as_of(now(), UPLOAD_TIME).await
    }

    /// Also removes what only waits to be used, so it is for a grid that is at rest.
    pub async fn sweep_thoroughly(&self) -> Result<()> {
        for first in 0..=u8::MAX {
            self.loosen_strays(first, 0).await?;
        }
        self.sweep_as_of(i64::MAX, Span::ZERO).await
    }

    async fn sweep_as_of(&self, time: i64, age_of_pieces: Span) -> Result<()> {
        while self.store.write(move |db| Box::pin(remove_rows(db, time))).await? {}
        while self.store.write(move |db| Box::pin(condemn(db, time))).await? {}
        while self.remove_doomed().await? {}
        while self.store.write(|db| Box::pin(db.shrink())).await? {}
        self.blobs.remove_old_pieces(age_of_pieces.duration()).await
    }

    /// Outside any write, since the store may be slow. Says whether there may be more.
    async fn remove_doomed(&self) -> Result<bool> {
        let retry_at = now() + millis(REMOVAL_TIME);
        let doomed = self
            .store
            .write(move |db| Box::pin(db.claim_doomed(now(), retry_at, BLOBS_PER_WRITE)))
            .await?;
        let has_any = !doomed.is_empty();
        try_join_all(doomed.iter().map(|&blob| self.blobs.remove(blob))).await?;
        self.store.write(move |db| Box::pin(db.forget_doomed(doomed))).await.map(|()| has_any)
    }

    /// Looks through one part of the store for blobs that a crash kept from being recorded.
    async fn loosen_strays(&self, first: u8, free_at: i64) -> Result<()> {
        for blob in self.blobs.list(first).await? {
            if !self.store.read().await?.is_used(blob).await? {
                self.store.write(move |db| Box::pin(db.loosen(vec![blob], None, free_at))).await?;
            }
        }
        Ok(())
    }
}

/// Says whether there may be more.
async fn remove_rows(db: &mut Db, time: i64) -> Result<bool> {
    let released = if let Some(job) = db.hidden_job().await? {
        db.shrink_job(job, ROWS_PER_WRITE).await?
    } else if let Some(unit_list) = db.stray_unit_list(time).await? {
        db.shrink_unit_list(unit_list, ROWS_PER_WRITE).await?
    } else {
        return Ok(false);
    };
    db.loosen(released, None, 0).await.map(|()| true)
}

/// Says whether there may be more.
async fn condemn(db: &mut Db, time: i64) -> Result<bool> {
    let due = db.take_due_blobs(time, BLOBS_PER_WRITE).await?;
    for &blob in &due {
        if !db.is_used(blob).await? {
            db.doom(blob).await?;
        }
    }
    Ok(!due.is_empty())
}
