//! The blob folder. A blob is put in place only after its digest is checked and its bytes are
//! durable. Every function here blocks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gleaner_link::durable;
use gleaner_workunits::digest::{self, Digest};
use gleaner_workunits::invalid;
use tempfile::NamedTempFile;

use crate::error::Result;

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
