//! Uploads and downloads.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use gleaner_protocol::accounts::Role;
use gleaner_protocol::{Piece, UploadProgress};
use gleaner_workunits::digest::Hasher;
use gleaner_workunits::files::MAX_BLOB;
use gleaner_workunits::{Digest, Size};
use tokio::fs::File;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::Service;
use super::sweeping::UPLOAD_TIME;
use crate::blobs::{Chunks, Partial};
use crate::error::{Error, Result};
use crate::model::{Account, millis, now};
use crate::rules::rights::Rank;
use crate::store::Db;

const LARGEST_PIECE: u64 = 16 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(180);

fn too_large(limit: u64) -> Error {
    Error::Http(StatusCode::PAYLOAD_TOO_LARGE, format!("the upload is over {}", Size(limit)))
}

/// Writes at most `limit` bytes of a request's body, and gives how many there were.
async fn receive(
    body: Body,
    file: &mut (impl AsyncWrite + Unpin),
    limit: u64,
    mut observe: impl FnMut(&Bytes),
) -> Result<u64> {
    let cut = || Error::Http(StatusCode::REQUEST_TIMEOUT, "the upload broke off".into());
    if body.size_hint().lower() > limit {
        return Err(too_large(limit));
    }
    let (mut chunks, mut size) = (body.into_data_stream(), 0);
    while let Some(chunk) = timeout(LONGEST_PAUSE, chunks.next()).await.map_err(|_| cut())? {
        let chunk = chunk.map_err(|_| cut())?;
        size += chunk.len() as u64;
        if size > limit {
            return Err(too_large(limit));
        }
        observe(&chunk);
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    Ok(size)
}

/// Whether the blob is in a checkpoint that the caller may have, of a unit that it holds.
async fn may_resume(db: &mut Db, caller: &Account, blob: Digest) -> Result<bool> {
    let units = db.held_with_checkpoint(caller.id, blob).await?;
    let checkpoints =
        units.iter().flat_map(|unit| unit.lifecycle.checkpoints_for(caller.volunteer()));
    Ok(checkpoints.flat_map(|it| &it.files).any(|file| file.sha256 == blob))
}

impl Service {
    pub async fn upload(&self, caller: &Account, blob: Digest, body: Body) -> Result<()> {
        caller.require(Rank::Contributor)?;
        let (draft, mut hasher) = (self.blobs.draft()?, Hasher::default());
        let mut file = File::from_std(draft.reopen()?);
        let size = receive(body, &mut file, MAX_BLOB.0, |chunk| hasher.update(chunk)).await?;
        self.blobs.keep(draft, blob, hasher.finish()).await?;
        self.record_upload(caller, blob, size).await
    }

    pub async fn upload_piece(
        &self,
        caller: &Account,
        blob: Digest,
        Piece { offset, size }: Piece,
        body: Body,
    ) -> Result<UploadProgress> {
        caller.require(Rank::Contributor)?;
        let stored = UploadProgress { received: size, stored: true };
        if size > MAX_BLOB.0 {
            return Err(too_large(MAX_BLOB.0));
        }
        // Sending it again mends a copy that the disk has damaged.
        let is_known = self.store.read().await?.uploaded_size(caller.id, blob).await? == Some(size);
        if !(is_known && offset == 0 && self.blobs.is_sound(blob).await?) {
            let (partial, mut bytes) = (Partial { account: caller.id, blob }, Vec::new());
            receive(body, &mut bytes, LARGEST_PIECE.min(size.saturating_sub(offset)), |_| ())
                .await?;
            let received = self.blobs.add_piece(partial, offset, bytes.into()).await?;
            if received < size {
                return Ok(UploadProgress { received, stored: false });
            } else if !self.blobs.keep_pieces(partial, size).await? {
                return Ok(UploadProgress { received: 0, stored: false });
            }
        }
        self.record_upload(caller, blob, size).await.map(|()| stored)
    }

    /// From its commit on, the blob stays until the caller has had time to use it.
    pub(super) async fn record_upload(
        &self,
        caller: &Account,
        blob: Digest,
        size: u64,
    ) -> Result<()> {
        let (account, free_at) = (caller.id, now() + millis(UPLOAD_TIME));
        self.store
            .write(move |db| Box::pin(db.add_upload(account, blob, size, now(), free_at)))
            .await?;
        self.blobs.confirm(blob).await.map(drop)
    }

    /// Gives the blob's whole size, and its bytes from an offset on.
    pub async fn download(
        &self,
        caller: &Account,
        blob: Digest,
        from: u64,
    ) -> Result<(u64, Chunks)> {
        let mut db = self.store.read().await?;
        let (allowed, refusal) = match caller.role {
            Role::Cluster | Role::Volunteer => (
                db.is_input_for(caller.id, blob).await?
                    || may_resume(&mut db, caller, blob).await?,
                "this token may read only the inputs of units it holds",
            ),
            _ => (
                caller.scope().is_none() || db.is_known_to(caller.id, blob).await?,
                "no job in your projects has this blob",
            ),
        };
        if !allowed {
            return Err(Error::Forbidden(refusal.into()));
        }
        drop(db);
        let size = self.blobs.size(blob).await?;
        if from > 0 && from >= size {
            return Err(Error::Http(
                StatusCode::RANGE_NOT_SATISFIABLE,
                format!("the blob has {size} bytes"),
            ));
        }
        Ok((size, self.blobs.read(blob, from).await?))
    }
}
