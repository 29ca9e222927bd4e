//! Removes what nothing needs: deleted jobs, sheets with no job, and blobs with no use.
//!
//! A blob is *loose* from its upload until its first use, and again whenever a use ends. Only loose
//! blobs are looked at, so a sweep costs nothing for what is kept.

use std::time::Duration;

use gleaner_workunits::digest::Digest;
use gleaner_workunits::quantity::Span;
use tokio::task::spawn_blocking;

use super::Service;
use crate::blobs::BlobFolder;
use crate::error::Result;
use crate::model::now;
use crate::store::Db;

/// How long an upload waits for the job or report that names it.
pub const UPLOAD_TIME: Span = Span::from_secs(7 * 24 * 3600);
/// How long a blob stays after its use, for another request that may be sending the same bytes.
pub const SPARE_TIME: Span = Span::from_secs(3600);
const SWEEP_EVERY: Duration = Duration::from_secs(300);
const ROWS_PER_WRITE: i64 = 1000;
const BLOBS_PER_WRITE: i64 = 100;

impl Service {
    /// Never returns.
    pub async fn keep_sweeping(&self) {
        loop {
            if let Err(error) = self.sweep().await.and(self.thin_loads().await) {
                tracing::error!("cannot remove what is no longer needed: {error}");
            }
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    pub(super) async fn sweep(&self) -> Result<()> {
        while self.store.write(|db| Box::pin(remove_rows(db))).await? {}
        // Two commits: were a file to go before its uploads, a crash could leave the server
        // accepting a result that names it.
        while let Some(blobs) = self.store.write(|db| Box::pin(condemn(db))).await? {
            let folder = self.blobs.clone();
            self.store.write(move |db| Box::pin(remove_files(db, folder, blobs))).await?;
        }
        let folder = self.blobs.clone();
        Ok(spawn_blocking(move || folder.remove_partials(UPLOAD_TIME.duration())).await??)
    }
}

/// Says whether there may be more.
async fn remove_rows(db: &mut Db) -> Result<bool> {
    let released = if let Some(job) = db.hidden_job().await? {
        db.shrink_job(job, ROWS_PER_WRITE).await?
    } else if let Some(sheet) = db.stray_sheet(now()).await? {
        db.shrink_sheet(sheet, ROWS_PER_WRITE).await?
    } else {
        return Ok(false);
    };
    db.loosen(released, None, 0).await.map(|()| true)
}

/// Forgets who uploaded some blobs that are due, so that nobody can refer to them any more.
async fn condemn(db: &mut Db) -> Result<Option<Vec<Digest>>> {
    let due = db.due_blobs(now(), BLOBS_PER_WRITE).await?;
    for &blob in &due {
        if !db.is_used(blob).await? {
            db.forget_uploads(blob).await?;
        }
    }
    Ok((!due.is_empty()).then_some(due))
}

/// Inside a write, so that no upload can be recorded between the check and the removal.
async fn remove_files(db: &mut Db, folder: BlobFolder, blobs: Vec<Digest>) -> Result<()> {
    let mut unused = Vec::new();
    for blob in blobs {
        if db.take_if_due(blob, now()).await?
            && !db.is_used(blob).await?
            && !db.has_uploads(blob).await?
        {
            unused.push(blob);
        }
    }
    Ok(spawn_blocking(move || unused.into_iter().try_for_each(|blob| folder.remove(blob)))
        .await??)
}
