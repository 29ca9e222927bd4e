//! Uploads and downloads.

use std::io::{self, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use gleaner_link::accounts::Role;
use gleaner_link::{Piece, UploadProgress, durable};
use gleaner_workunits::digest::{Digest, Hasher};
use gleaner_workunits::files::MAX_BLOB;
use gleaner_workunits::quantity::Size;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Service;
use super::sweeping::UPLOAD_TIME;
use crate::error::{Error, Result};
use crate::model::{Account, millis, now};
use crate::rules::rights::Rank;

const LONGEST_PAUSE: Duration = Duration::from_secs(180);

fn too_large(limit: u64) -> Error {
    Error::Http(StatusCode::PAYLOAD_TOO_LARGE, format!("the upload is over {}", Size(limit)))
}

/// Writes at most `limit` bytes of a request's body, and gives how many there were.
async fn receive(
    body: Body,
    file: &mut File,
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

impl Service {
    pub async fn upload(&self, caller: &Account, blob: Digest, body: Body) -> Result<()> {
        caller.require(Rank::Contributor)?;
        let (draft, mut hasher) = (self.blobs.draft()?, Hasher::default());
        let mut file = File::from_std(draft.reopen()?);
        let size = receive(body, &mut file, MAX_BLOB.0, |chunk| hasher.update(chunk)).await?;
        let folder = self.blobs.clone();
        spawn_blocking(move || folder.keep(draft, blob, hasher.finish())).await??;
        self.record_upload(caller, blob, size).await
    }

    /// Takes a piece if it joins what has come so far. Pieces may repeat, and two workers may send
    /// the same blob at once, since each byte has only one right value.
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
        if self.has_uploaded(caller, blob, size).await? {
            // It must now stay until the caller has used it.
            return self.record_upload(caller, blob, size).await.map(|()| stored);
        }
        let partial = self.blobs.partial(caller.id, blob);
        let mut file =
            File::options().create(true).truncate(false).write(true).open(&partial).await?;
        if offset <= file.metadata().await?.len().min(size) {
            file.seek(SeekFrom::Start(offset)).await?;
            receive(body, &mut file, size - offset, |_| ()).await?;
        }
        let received = file.metadata().await?.len();
        if received < size {
            return Ok(UploadProgress { received, stored: false });
        }
        let (folder, path) = (self.blobs.clone(), partial.clone());
        match spawn_blocking(move || folder.keep_partial(&path, blob, size)).await? {
            // Another request finished the same upload.
            Err(Error::Disk(error)) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(UploadProgress { received: 0, stored: false });
            }
            outcome => outcome?,
        }
        self.record_upload(caller, blob, size).await?;
        durable::remove(&partial)?;
        Ok(stored)
    }

    pub(super) async fn record_upload(
        &self,
        caller: &Account,
        blob: Digest,
        size: u64,
    ) -> Result<()> {
        let (account, folder) = (caller.id, self.blobs.clone());
        let recorded = self.store.write(move |db| {
            Box::pin(async move {
                folder.confirm(blob)?;
                db.add_upload(account, blob, size, now(), now() + millis(UPLOAD_TIME)).await
            })
        });
        recorded.await
    }

    async fn has_uploaded(&self, caller: &Account, blob: Digest, size: u64) -> Result<bool> {
        let recorded = self.store.read().await?.uploaded_size(caller.id, blob).await?;
        let on_disk = tokio::fs::metadata(self.blobs.path(blob)).await.ok();
        Ok(recorded == Some(size) && recorded == on_disk.map(|file| file.len()))
    }

    /// The file of a blob that the caller may read.
    pub async fn blob_file(&self, caller: &Account, blob: Digest) -> Result<PathBuf> {
        let mut db = self.store.read().await?;
        let (allowed, refusal) = match caller.role {
            Role::Cluster => (
                db.is_input_for(caller.id, blob).await?,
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
        let path = self.blobs.path(blob);
        if tokio::fs::try_exists(&path).await? {
            Ok(path)
        } else {
            Err(Error::NotFound(format!("blob {blob}")))
        }
    }
}
