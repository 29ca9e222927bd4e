//! Moves blobs. A transfer that broke off continues where it stopped when it is called again.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gleaner_protocol::{Piece, UploadProgress};
use gleaner_workunits::files::SmallFile;
use gleaner_workunits::{Digest, digest};
use reqwest::{Method, Response, StatusCode, header};
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::{Client, Error, TRANSFER_TIMEOUT, carrier, retry, unreachable};
use crate::pieces::Pieces;

/// Up to this size, sending a blob costs less than asking whether the server has it.
const SMALL: u64 = 64 << 10;
const PIECE: u64 = 4 << 20;
/// Behind a proxy that takes less at a time, as nginx does by default.
const SMALL_PIECE: u64 = 256 << 10;
const CHECK_PAUSE: Duration = Duration::from_secs(1);

/// A blob that lies in a file, perhaps among others.
#[derive(Debug, Clone)]
pub struct BlobSource {
    pub digest: Digest,
    pub size: u64,
    pub path: PathBuf,
    pub offset: u64,
}

impl BlobSource {
    async fn read(&self, from: u64, count: u64) -> io::Result<Vec<u8>> {
        let (path, offset) = (self.path.clone(), self.offset + from);
        let mut bytes = vec![0; usize::try_from(count).map_err(io::Error::other)?];
        spawn_blocking(move || File::open(path)?.read_exact_at(&mut bytes, offset).map(|()| bytes))
            .await?
    }
}

impl Client {
    pub async fn upload(&self, blob: &BlobSource) -> Result<(), Error> {
        let route = format!("blobs/{}", blob.digest);
        if blob.size <= SMALL {
            let bytes = blob.read(0, blob.size).await?;
            return self.send(self.long_call(Method::PUT, &route).body(bytes)).await.map(drop);
        }
        match self.upload_in_pieces(blob, &route, PIECE).await {
            Err(error) if error.is_too_large() => {
                self.upload_in_pieces(blob, &route, SMALL_PIECE).await
            }
            outcome => outcome,
        }
    }

    async fn upload_in_pieces(
        &self,
        blob: &BlobSource,
        route: &str,
        piece: u64,
    ) -> Result<(), Error> {
        // The first piece is empty: it asks how much the server has.
        let (mut offset, mut bytes, mut pieces) = (0, Vec::new(), 0);
        while pieces < 2 * (blob.size / piece + 2) {
            let request = self.long_call(Method::PATCH, route).body(bytes);
            let progress: UploadProgress =
                self.json(request.query(&Piece { offset, size: blob.size })).await?;
            if progress.stored {
                return Ok(());
            }
            offset = progress.received.min(blob.size);
            bytes = blob.read(offset, piece.min(blob.size - offset)).await?;
            match bytes.is_empty() {
                // The server has it all, and is still checking it.
                true => sleep(CHECK_PAUSE).await,
                false => pieces += 1,
            }
        }
        Err(self.garbled("the upload makes no progress"))
    }

    /// The blob from an offset on, or else all of it if the answer's status says so.
    async fn ask_for(&self, digest: Digest, from: u64) -> Result<Response, Error> {
        let mut request = self.request(Method::GET, &format!("blobs/{digest}"));
        if from > 0 {
            request = request.header(header::RANGE, format!("bytes={from}-"));
        }
        let sent = timeout(TRANSFER_TIMEOUT, self.send(request)).await;
        sent.map_err(|late| unreachable(&self.url, &late))?
    }

    pub(crate) async fn pour(&self, pieces: &mut Pieces, patience: Duration) -> Result<(), Error> {
        let digest = pieces.digest;
        match self.open_here(digest).await? {
            Some(file) => pieces.add_file(file).await?,
            None => {
                let pieces = Mutex::new(&mut *pieces);
                retry(patience, || async { self.pour_the_rest(*pieces.lock().await).await })
                    .await?;
            }
        }
        if pieces.are_sound() { Ok(()) } else { Err(damaged(digest)) }
    }

    async fn pour_the_rest(&self, pieces: &mut Pieces) -> Result<(), Error> {
        let from = pieces.count.saturating_sub(1);
        let mut response = self.ask_for(pieces.digest, from).await?;
        let mut known =
            pieces.count - if response.status() == StatusCode::PARTIAL_CONTENT { from } else { 0 };
        while let Some(chunk) = self.in_time(response.chunk()).await? {
            let skipped = known.min(chunk.len() as u64);
            known -= skipped;
            pieces.add(chunk.slice(skipped as usize..)).await;
        }
        Ok(())
    }

    /// Where the blob would lie, if the server is a folder here.
    pub fn blob_here(&self, digest: Digest) -> Option<std::path::PathBuf> {
        self.carrier().map(|carrier| carrier.blob(digest))
    }

    async fn open_here(&self, digest: Digest) -> io::Result<Option<tokio::fs::File>> {
        let Some(path) = self.blob_here(digest) else { return Ok(None) };
        match tokio::fs::File::open(path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file.map(Some),
        }
    }

    /// Those of them that the server has in its database, by their true digests.
    pub(super) async fn small_blobs(
        &self,
        blobs: &[Digest],
    ) -> Result<HashMap<Digest, SmallFile>, Error> {
        let request = self.long_call(Method::POST, "small-blobs").json(blobs);
        let files: Vec<SmallFile> = self.json(request).await?;
        Ok(files.into_iter().map(|file| (Digest::of(&file.0), file)).collect())
    }

    /// Appends to `path` what it lacks of the blob, and checks the whole.
    pub async fn download(&self, digest: Digest, path: &Path) -> Result<(), Error> {
        if let Some(file) = self.open_here(digest).await? {
            return carrier::copy(file.into_std().await, digest, path).await;
        }
        let mut file = tokio::fs::File::options().create(true).append(true).open(path).await?;
        // Asking again for the last byte keeps the range valid when the file is already whole.
        let keep = file.metadata().await?.len().saturating_sub(1);
        let mut response = self.ask_for(digest, keep).await?;
        file.set_len(if response.status() == StatusCode::PARTIAL_CONTENT { keep } else { 0 })
            .await?;
        while let Some(chunk) = self.in_time(response.chunk()).await? {
            file.write_all(&chunk).await?;
            // A write still under way after a failure would land behind those of the next try.
            file.flush().await?;
        }
        let written = path.to_owned();
        let check = spawn_blocking(move || digest::measure(File::open(written)?));
        if check.await.map_err(io::Error::from)??.0 == digest {
            return Ok(());
        }
        tokio::fs::remove_file(path).await?;
        Err(damaged(digest))
    }
}

fn damaged(blob: Digest) -> Error {
    Error::Damaged(format!("the blob {blob} arrived damaged"))
}
