//! Keeps jobs' bundles unpacked and their formulas tidied, so that each is fetched once per worker.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gleaner_transport::{Link, blocking, client};
use gleaner_workunits::split::cubes::CNF_FILE;
use gleaner_workunits::{Digest, Size, bundle, cnf, durable, script};
use tempfile::{NamedTempFile, TempDir};
use tokio::sync::OnceCell;
use walkdir::WalkDir;

use crate::lock;

/// Beyond this, or beyond `MAX_BUNDLES`, the bundles that were used longest ago make room.
const MAX_SIZE: Size = Size::gibibytes(16);
const MAX_BUNDLES: usize = 256;
/// How long a download waits for a server that is away.
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn fetch(link: &Link, blob: Digest, path: &Path) -> Result<(), client::Error> {
    let download = || client::retry(PATIENCE, || link.download(blob, path));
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A job's own files, whose scripts are mended.
    Files,
    /// An earlier job's results, which stay byte for byte.
    Results,
    Formula,
}

impl Kind {
    fn unpack(self, blob: &Path, folder: &Path) -> io::Result<()> {
        if self == Self::Formula {
            return cnf::tidy(blob, BufWriter::new(File::create(folder.join(CNF_FILE))?));
        }
        bundle::unpack(File::open(blob)?, folder).map_err(io::Error::other)?;
        if self == Self::Files { script::mend_all(folder) } else { Ok(()) }
    }
}

type Entry = Arc<OnceCell<Arc<Unpacked>>>;

#[derive(Debug)]
pub struct Cache {
    root: PathBuf,
    entries: Mutex<HashMap<(Digest, Kind), (Entry, Instant)>>,
}

impl Cache {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), entries: Mutex::default() }
    }

    pub async fn get(
        &self,
        link: &Link,
        blob: Digest,
        kind: Kind,
    ) -> Result<Arc<Unpacked>, client::Error> {
        let entry = self.entry((blob, kind));
        let unpack = || async {
            let (packed, folder) =
                (NamedTempFile::new_in(&self.root)?, TempDir::new_in(&self.root)?);
            fetch(link, blob, packed.path()).await?;
            let unpacked = blocking(move || {
                kind.unpack(packed.path(), folder.path())?;
                let files = WalkDir::new(folder.path()).into_iter().flatten();
                let size = files.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
                Ok(Arc::new(Unpacked { folder, size }))
            });
            Ok(unpacked.await?)
        };
        entry.get_or_try_init(unpack).await.cloned()
    }

    fn entry(&self, key: (Digest, Kind)) -> Entry {
        let mut entries = lock(&self.entries);
        if let Some((entry, used)) = entries.get_mut(&key) {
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
        entries.entry(key).or_insert_with(|| (Entry::default(), Instant::now())).0.clone()
    }
}

impl Unpacked {
    /// For a formula.
    pub fn write_cube_into(&self, cube: &str, folder: &Path) -> io::Result<()> {
        let (formula, target) =
            (File::open(self.folder.path().join(CNF_FILE))?, folder.join(CNF_FILE));
        durable::remove(&target)?;
        cnf::with_cube(BufReader::new(formula), cube, BufWriter::new(File::create_new(target)?))
    }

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
