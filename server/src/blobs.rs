//! The blob folder. A blob is put in place only after its digest is checked and its bytes are
//! durable. Every function here blocks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::http::StatusCode;
use gleaner_link::durable;
use gleaner_workunits::digest::{self, Digest};
use gleaner_workunits::invalid;
use tempfile::{NamedTempFile, TempDir};

use crate::error::{Error, Result};

#[derive(Debug, Clone)]
pub struct BlobFolder {
    root: PathBuf,
}

impl BlobFolder {
    pub fn open(root: PathBuf) -> io::Result<Self> {
        let folder = Self { root };
        // Drafts that a killed server left can never be finished.
        if folder.drafts().exists() {
            fs::remove_dir_all(folder.drafts())?;
        }
        durable::private_folder(&folder.drafts())?;
        durable::private_folder(&folder.root.join("partial"))?;
        Ok(folder)
    }

    fn drafts(&self) -> PathBuf {
        self.root.join("drafts")
    }

    pub fn path(&self, digest: Digest) -> PathBuf {
        let name = digest.to_string();
        self.root.join(&name[..2]).join(name)
    }

    /// Where one account's upload in pieces collects.
    pub fn partial(&self, account: i64, digest: Digest) -> PathBuf {
        self.root.join("partial").join(format!("{account}-{digest}"))
    }

    pub fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.drafts())
    }

    /// For the files of a form, until they are packed.
    pub fn draft_folder(&self) -> io::Result<TempDir> {
        TempDir::new_in(self.drafts().canonicalize()?)
    }

    pub fn size(&self, digest: Digest) -> io::Result<i64> {
        Ok(self.path(digest).metadata()?.len().cast_signed())
    }

    /// Stores a draft whose content has the digest `actual`.
    pub fn keep(&self, draft: NamedTempFile, claimed: Digest, actual: Digest) -> Result<()> {
        if actual != claimed {
            return Err(invalid!("the upload's SHA-256 is {actual}, not {claimed}").into());
        }
        let path = self.path(claimed);
        if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
            durable::private_folder(folder)?;
            durable::sync_folder(&self.root)?;
        }
        Ok(durable::publish(draft, &path)?)
    }

    /// For the write that records a blob just stored: a sweep may have taken an older copy's path.
    pub fn confirm(&self, digest: Digest) -> Result<()> {
        let gone = || format!("the blob {digest} was removed as it came; send it again");
        match self.path(digest).try_exists()? {
            true => Ok(()),
            false => Err(Error::Http(StatusCode::SERVICE_UNAVAILABLE, gone())),
        }
    }

    pub fn remove(&self, digest: Digest) -> io::Result<()> {
        durable::remove(&self.path(digest))
    }

    /// Removes the uploads in pieces that nobody has added to for this long.
    pub fn remove_partials(&self, age: Duration) -> io::Result<()> {
        let is_old = |entry: &fs::DirEntry| {
            Some(entry.metadata().ok()?.modified().ok()?.elapsed().ok()? > age)
        };
        let entries = fs::read_dir(self.root.join("partial"))?.flatten();
        entries
            .filter(|entry| is_old(entry) == Some(true))
            .try_for_each(|it| durable::remove(&it.path()))
    }

    /// Stores a copy of a finished upload. A rename would be cheaper, but a repeated request could
    /// still be writing to the file after it was checked.
    pub fn keep_partial(&self, partial: &Path, claimed: Digest, size: u64) -> Result<()> {
        let mut draft = self.draft()?;
        let (actual, _) = digest::copy(File::open(partial)?.take(size), &mut draft, || false)?;
        if actual != claimed {
            durable::remove(partial)?;
        }
        self.keep(draft, claimed, actual)
    }
}
