//! The blob store: a folder, or an S3 bucket. A blob is put in place only after its digest is
//! checked and its bytes are durable. Small outputs are in the database, and are read from there.

mod bucket;
mod folder;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use gleaner_workunits::files::SmallFile;
use gleaner_workunits::{Digest, InstallationId, Invalid, digest, durable, invalid};
use tempfile::{NamedTempFile, TempDir, TempPath};
use tokio::task::spawn_blocking;

use self::bucket::Bucket;
use self::folder::Folder;
use crate::error::{Error, Result};
use crate::store::Readers;

/// The key that names the database whose blobs these are.
const OWNER: &str = "installation";

pub type Chunks = BoxStream<'static, io::Result<Bytes>>;

/// One account's upload in pieces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Partial {
    pub account: i64,
    pub blob: Digest,
}

impl std::fmt::Display for Partial {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "partial/{}-{}", self.account, self.blob)
    }
}

/// A blob as a file on this machine, for as long as this lives.
pub enum Local {
    Stored(PathBuf),
    Copied(TempPath),
}

impl Local {
    pub fn path(&self) -> &Path {
        match self {
            Self::Stored(path) => path,
            Self::Copied(path) => path,
        }
    }
}

/// A key is a path within the store. What is missing is `io::ErrorKind::NotFound`.
#[async_trait]
trait BlobBackend: Send + Sync {
    async fn put(&self, key: &str, draft: NamedTempFile) -> io::Result<()>;
    async fn size(&self, key: &str) -> io::Result<u64>;
    async fn read(&self, key: &str, from: u64) -> io::Result<Chunks>;
    async fn local(&self, key: &str, drafts: &Path) -> io::Result<Local>;
    async fn remove(&self, key: &str) -> io::Result<()>;
    /// The names in a folder.
    async fn list(&self, folder: &str) -> io::Result<Vec<String>>;

    /// Takes a piece if it joins what has come so far, and gives how far that now reaches.
    async fn add_piece(&self, partial: Partial, offset: u64, bytes: Bytes) -> io::Result<u64>;
    async fn join_pieces(&self, partial: Partial, into: &NamedTempFile) -> io::Result<()>;
    async fn remove_pieces(&self, partial: Partial) -> io::Result<()>;
    /// Of the uploads that nobody has added to for this long.
    async fn remove_old_pieces(&self, age: Duration) -> io::Result<()>;
}

#[derive(Clone)]
pub struct Blobs {
    backend: Arc<dyn BlobBackend>,
    drafts: PathBuf,
    keeps_pieces_here: bool,
    database: Option<Readers>,
}

pub fn key(blob: Digest) -> String {
    let name = blob.to_string();
    format!("{}/{name}", &name[..2])
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn unusable(error: io::Error) -> Invalid {
    invalid!("cannot use the blob store: {error}")
}

fn missing(blob: Digest) -> Error {
    Error::NotFound(format!("blob {blob}"))
}

impl Blobs {
    /// Changes nothing. With a `bucket`, the folder holds only drafts.
    pub fn at(folder: &Path, bucket: Option<&str>) -> Result<Self> {
        let backend: Arc<dyn BlobBackend> = match bucket {
            Some(url) => Arc::new(Bucket::at(url)?),
            None => Arc::new(Folder(folder.to_owned())),
        };
        let (drafts, keeps_pieces_here) = (folder.join("drafts"), bucket.is_none());
        Ok(Self { backend, drafts, keeps_pieces_here, database: None })
    }

    /// Reading a blob then takes one of these, so whoever reads must not hold another.
    pub fn with_small_ones_from(self, database: Readers) -> Self {
        Self { database: Some(database), ..self }
    }

    async fn small(&self, blob: Digest) -> Result<Option<SmallFile>> {
        match &self.database {
            Some(readers) => readers.one().await?.small_blob(blob).await,
            None => Ok(None),
        }
    }

    /// Readies the store for a database. One that serves another is refused, since each would
    /// remove the other's blobs as unused.
    pub async fn claim(&self, installation: InstallationId) -> Result<()> {
        // Drafts that a killed server left can never be finished.
        if_found(std::fs::remove_dir_all(&self.drafts))?;
        durable::private_folder(&self.drafts)?;
        match self.owner().await? {
            Some(owner) if owner == installation => Ok(()),
            Some(_) => Err(invalid!(
                "the blob store belongs to another database; give that one, or an empty store"
            )
            .into()),
            None => {
                let draft = self.draft()?;
                std::fs::write(draft.path(), installation.to_string())?;
                Ok(self.backend.put(OWNER, draft).await.map_err(unusable)?)
            }
        }
    }

    pub async fn owner(&self) -> Result<Option<InstallationId>> {
        let file = if_found(self.backend.local(OWNER, &self.drafts).await).map_err(unusable)?;
        let text = file.map(|file| std::fs::read_to_string(file.path())).transpose()?;
        Ok(text
            .map(|text| text.parse().map_err(|error: Invalid| error.within(OWNER)))
            .transpose()?)
    }

    pub fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(&self.drafts)
    }

    /// For the files of a form, until they are packed.
    pub fn draft_folder(&self) -> io::Result<TempDir> {
        TempDir::new_in(self.drafts.canonicalize()?)
    }

    /// Stores a draft whose content has the digest `actual`.
    pub async fn keep(&self, draft: NamedTempFile, claimed: Digest, actual: Digest) -> Result<()> {
        if actual != claimed {
            return Err(invalid!("the upload's SHA-256 is {actual}, not {claimed}").into());
        }
        Ok(self.backend.put(&key(claimed), draft).await?)
    }

    pub async fn keep_copy(&self, file: &Path, claimed: Digest) -> Result<()> {
        let (file, mut draft) = (std::fs::File::open(file)?, self.draft()?);
        let copied = spawn_blocking(move || {
            digest::copy(file, &mut draft, || false).map(|it| (it.0, draft))
        });
        let (actual, draft) = copied.await??;
        self.keep(draft, claimed, actual).await
    }

    pub async fn size(&self, blob: Digest) -> Result<u64> {
        if let Some(SmallFile(content)) = self.small(blob).await? {
            return Ok(content.len() as u64);
        }
        if_found(self.backend.size(&key(blob)).await)?.ok_or_else(|| missing(blob))
    }

    /// For a blob just stored and recorded: a sweep may have taken an older copy's place.
    pub async fn confirm(&self, blob: Digest) -> Result<u64> {
        if_found(self.backend.size(&key(blob)).await)?.ok_or_else(|| Error::removed(blob))
    }

    pub async fn read(&self, blob: Digest, from: u64) -> Result<Chunks> {
        if let Some(SmallFile(content)) = self.small(blob).await? {
            let rest = content.get(from as usize..).unwrap_or_default();
            return Ok(stream::iter([Ok(Bytes::copy_from_slice(rest))]).boxed());
        }
        if_found(self.backend.read(&key(blob), from).await)?.ok_or_else(|| missing(blob))
    }

    pub async fn local(&self, blob: Digest) -> Result<Local> {
        if let Some(SmallFile(content)) = self.small(blob).await? {
            let copy = self.draft()?.into_temp_path();
            tokio::fs::write(&copy, content).await?;
            return Ok(Local::Copied(copy));
        }
        if_found(self.backend.local(&key(blob), &self.drafts).await)?.ok_or_else(|| missing(blob))
    }

    /// Copies a blob that this store does not have whole. Says whether there was any need.
    pub async fn take_from(&self, source: &Self, blob: Digest) -> Result<bool> {
        if self.is_sound(blob).await? {
            return Ok(false);
        }
        self.keep_copy(source.local(blob).await?.path(), blob).await.map(|()| true)
    }

    /// Whether it is there, with the right bytes.
    pub async fn is_sound(&self, blob: Digest) -> Result<bool> {
        let Some(local) = if_found(self.backend.local(&key(blob), &self.drafts).await)? else {
            return Ok(false);
        };
        let measured =
            spawn_blocking(move || digest::measure(std::fs::File::open(local.path())?)).await?;
        Ok(if_found(measured)?.is_some_and(|(actual, _)| actual == blob))
    }

    pub async fn remove(&self, blob: Digest) -> Result<()> {
        Ok(if_found(self.backend.remove(&key(blob)).await).map(drop)?)
    }

    /// Those whose digests begin with this byte.
    pub async fn list(&self, first: u8) -> Result<Vec<Digest>> {
        let names = if_found(self.backend.list(&format!("{first:02x}")).await)?.unwrap_or_default();
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// Pieces may repeat, and two workers may send the same blob at once, since each byte has only
    /// one right value. Gives how much there now is.
    pub async fn add_piece(&self, partial: Partial, offset: u64, bytes: Bytes) -> Result<u64> {
        Ok(self.backend.add_piece(partial, offset, bytes).await?)
    }

    /// Stores a copy of the pieces, since a repeated request could still be writing to them. Says
    /// whether they were all there: another request may have finished the same upload.
    pub async fn keep_pieces(&self, partial: Partial, size: u64) -> Result<bool> {
        let draft = self.draft()?;
        if_found(self.backend.join_pieces(partial, &draft).await)?;
        let joined = draft.reopen()?;
        let (actual, length) = spawn_blocking(move || digest::measure(joined)).await??;
        let kept = match length == size {
            true => self.keep(draft, partial.blob, actual).await.map(|()| true),
            false => Ok(false),
        };
        // After a failure of the store they are worth keeping.
        if !matches!(kept, Err(Error::Disk(_))) {
            self.remove_pieces(partial).await?;
        }
        kept
    }

    /// On this machine, for the rest of an upload in pieces and for the copy that joins them.
    pub fn room_needed(&self, size: u64, received: u64) -> u64 {
        size + if self.keeps_pieces_here { size.saturating_sub(received) } else { 0 }
    }

    pub async fn remove_pieces(&self, partial: Partial) -> Result<()> {
        Ok(if_found(self.backend.remove_pieces(partial).await).map(drop)?)
    }

    pub async fn remove_old_pieces(&self, age: Duration) -> Result<()> {
        Ok(if_found(self.backend.remove_old_pieces(age).await).map(drop)?)
    }
}
