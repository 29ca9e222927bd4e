//! Keeps jobs' bundles unpacked, so that each is fetched once per worker.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gleaner_link::{Link, client};
use gleaner_workunits::bundle;
use gleaner_workunits::digest::Digest;
use gleaner_workunits::quantity::Size;
use tempfile::{NamedTempFile, TempDir};
use tokio::sync::OnceCell;
use walkdir::WalkDir;

use crate::{blocking, lock};

/// Beyond this, or beyond `MAX_BUNDLES`, the bundles that were used longest ago make room.
const MAX_SIZE: Size = Size::gibibytes(16);
const MAX_BUNDLES: usize = 256;
/// How long a download waits for a server that is away.
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn fetch(link: &Link, blob: Digest, path: &Path) -> Result<(), client::Error> {
    let download = || client::persist(PATIENCE, || link.download(blob, path));
    match download().await {
        // Once more, in case it was damaged on the way and not on the server.
        Err(client::Error::Damaged(_)) => download().await,
        outcome => outcome,
    }
}

#[derive(Debug)]
pub struct Unpacked {
    folder: TempDir,
    size: u64,
}

type Entry = Arc<OnceCell<Arc<Unpacked>>>;

#[derive(Debug)]
pub struct Cache {
    root: PathBuf,
    entries: Mutex<HashMap<Digest, (Entry, Instant)>>,
}

impl Cache {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), entries: Mutex::default() }
    }

    pub async fn get(&self, link: &Link, bundle: Digest) -> Result<Arc<Unpacked>, client::Error> {
        let entry = self.entry(bundle);
        let unpack = || async {
            let (packed, folder) =
                (NamedTempFile::new_in(&self.root)?, TempDir::new_in(&self.root)?);
            fetch(link, bundle, packed.path()).await?;
            let unpacked = blocking(move || {
                bundle::unpack(File::open(packed.path())?, folder.path())
                    .map_err(io::Error::other)?;
                let files = WalkDir::new(folder.path()).into_iter().flatten();
                let size = files.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
                Ok(Arc::new(Unpacked { folder, size }))
            });
            Ok(unpacked.await?)
        };
        entry.get_or_try_init(unpack).await.cloned()
    }

    fn entry(&self, bundle: Digest) -> Entry {
        let mut entries = lock(&self.entries);
        if let Some((entry, used)) = entries.get_mut(&bundle) {
            *used = Instant::now();
            return entry.clone();
        }
        let size = |entry: &Entry| entry.get().map_or(0, |unpacked| unpacked.size);
        while (entries.len() >= MAX_BUNDLES
            || entries.values().map(|e| size(&e.0)).sum::<u64>() > MAX_SIZE.0)
            && let Some((&oldest, _)) = entries.iter().min_by_key(|(_, (_, used))| *used)
        {
            // Its folder goes when the last attempt has finished copying from it.
            entries.remove(&oldest);
        }
        entries.entry(bundle).or_insert_with(|| (Entry::default(), Instant::now())).0.clone()
    }
}

impl Unpacked {
    /// Copies rather than links, since a program may change its files.
    pub fn copy_into(&self, folder: &Path) -> io::Result<()> {
        for entry in WalkDir::new(self.folder.path()).min_depth(1) {
            let entry = entry?;
            let inner = entry.path().strip_prefix(self.folder.path()).map_err(io::Error::other)?;
            let target = folder.join(inner);
            let there = target.symlink_metadata().ok();
            match there {
                Some(about) if about.is_dir() && entry.file_type().is_dir() => continue,
                // Never write through what an earlier bundle put here: it may be a link.
                Some(_) => fs::remove_file(&target)?,
                None => {}
            }
            if entry.file_type().is_dir() {
                fs::create_dir(&target)?;
            } else if entry.file_type().is_symlink() {
                std::os::unix::fs::symlink(fs::read_link(entry.path())?, &target)?;
            } else {
                fs::copy(entry.path(), &target)?;
            }
        }
        Ok(())
    }
}
