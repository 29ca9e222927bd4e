//! Uploads and downloads.

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;

use gleaner_protocol::{Piece, UploadProgress};
use gleaner_workunits::digest::Hasher;
use gleaner_workunits::files::{MAX_BLOB, SmallFile};
use gleaner_workunits::{Digest, Size, invalid};
use tokio::fs::File;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::Service;
use super::sweeping::UPLOAD_TIME;
use crate::blobs::{Chunks, Partial};
use crate::error::{Error, Result};
use crate::model::{Account, millis, now};
use crate::rules::rights::Rank;
use crate::store::Db;

const LARGEST_PIECE: u64 = 16 << 20;

fn too_large(limit: u64) -> Error {
    Error::Http(StatusCode::PAYLOAD_TOO_LARGE, format!("the upload is over {}", Size(limit)))
}

/// Writes at most `limit` bytes of a request's body, and gives how many there were.
async fn receive(
    body: Body,
    file: &mut (impl AsyncWrite + Unpin),
    limit: u64,
    mut observe: impl FnMut(&Bytes) -> Result<()>,
) -> Result<u64> {
    let cut = || Error::Http(StatusCode::REQUEST_TIMEOUT, "the upload broke off".into());
    if body.size_hint().lower() > limit {
        return Err(too_large(limit));
    }
    let (mut chunks, mut size) = (body.into_data_stream(), 0);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| cut())?;
        size += chunk.len() as u64;
        if size > limit {
            return Err(too_large(limit));
        }
        observe(&chunk)?;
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
    Ok(checkpoints.flat_map(|it| it.contents.blobs()).any(|(saved, _)| saved == blob))
}

/// For a user.
async fn may_read(db: &mut Db, caller: &Account, blob: Digest) -> Result<bool> {
    Ok(caller.scope().is_none() || db.is_known_to(caller.id, blob).await?)
}

impl Service {
    pub async fn upload(&self, caller: &Account, blob: Digest, body: Body) -> Result<()> {
        caller.require(Rank::Contributor)?;
        self.room.check(body.size_hint().lower().min(MAX_BLOB.0))?;
        let (draft, mut hasher) = (self.blobs.draft()?, Hasher::default());
        let mut file = File::from_std(draft.reopen()?);
        let take = |chunk: &Bytes| {
            hasher.update(chunk);
            if self.room.is_short() { self.room.check(0) } else { Ok(()) }
        };
        let size = receive(body, &mut file, MAX_BLOB.0, take).await?;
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
        if size > MAX_BLOB.0 {
            return Err(too_large(MAX_BLOB.0));
        }
        let (upload, mut bytes) = (Partial { account: caller.id, blob }, Vec::new());
        let room = LARGEST_PIECE.min(size.saturating_sub(offset));
        receive(body, &mut bytes, room, |_| Ok(())).await?;
        let is_a_question = offset == 0 && bytes.is_empty();
        if is_a_question
            && !self.upload_checks.has(upload)
            && self.was_uploaded(upload, size).await?
        {
            // Sending it again mends a copy that the disk has damaged.
            let blobs = self.blobs.clone();
            self.upload_checks.begin(upload, async move { blobs.is_sound(blob).await });
        } else if !self.upload_checks.has(upload) {
            if let Err(refusal) = self.room.check(self.blobs.room_needed(size, offset)) {
                return self.blobs.remove_pieces(upload).await.and(Err(refusal));
            }
            let received = self.blobs.add_piece(upload, offset, bytes.into()).await?;
            if received < size {
                return Ok(UploadProgress { received, stored: false });
            }
            let blobs = self.blobs.clone();
            self.upload_checks.begin(upload, async move { blobs.keep_pieces(upload, size).await });
        }
        let verdict = self.upload_checks.verdict(upload).await?;
        if verdict == Some(true) {
            self.record_upload(caller, blob, size).await?;
        }
        let received = if verdict == Some(false) { 0 } else { size };
        Ok(UploadProgress { received, stored: verdict == Some(true) })
    }

    async fn was_uploaded(&self, Partial { account, blob }: Partial, size: u64) -> Result<bool> {
        Ok(self.store.read().await?.uploaded_size(account, blob).await? == Some(size))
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

    /// Those of the blobs that are in the database, and that the caller may read.
    pub async fn small_blobs(
        &self,
        caller: &Account,
        blobs: Vec<Digest>,
    ) -> Result<Vec<SmallFile>> {
        caller.require(Rank::User)?;
        if blobs.len() > SmallFile::MOST_ASKED {
            return Err(invalid!("ask for at most {} at a time", SmallFile::MOST_ASKED).into());
        }
        let (mut db, mut files) = (self.store.read().await?, Vec::new());
        for blob in blobs {
            if may_read(&mut db, caller, blob).await? {
                files.extend(db.small_blob(blob).await?);
            }
        }
        Ok(files)
    }

    /// Gives the blob's whole size, and its bytes from an offset on.
    pub async fn download(
        &self,
        caller: &Account,
        blob: Digest,
        from: u64,
    ) -> Result<(u64, Chunks)> {
        let mut db = self.store.read().await?;
        let (allowed, refusal) = match caller.is(Rank::User) {
            false => (
                db.is_input_for(caller.id, blob).await?
                    || may_resume(&mut db, caller, blob).await?,
                "this token may read only the inputs of units it holds",
            ),
            true => {
                (may_read(&mut db, caller, blob).await?, "no job in your projects has this blob")
            }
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
