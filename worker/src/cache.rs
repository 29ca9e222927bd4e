//! Keeps jobs' bundles unpacked and their formulas tidied, so that each is fetched once per worker.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::io::{self, BufReader, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gleaner_transport::{Link, blocking, client};
use gleaner_workunits::split::cubes::CNF_FILE;
use gleaner_workunits::{Digest, Size, bundle, cnf, digest, durable, script};
use nix::sys::statvfs::statvfs;
use tempfile::{NamedTempFile, TempDir};
use tokio::sync::OnceCell;
use walkdir::WalkDir;

use crate::lock;

/// Beyond this, beyond `MAX_BUNDLES`, or beyond what the disk has left for the units themselves, the
/// bundles that were used longest ago make room.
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
    /// Folders come before what is in them. A copy goes by this list and not by what it finds, since
    /// the node's cleaner may have been there.
    items: Vec<(PathBuf, Item)>,
    size: u64,
}

#[derive(Debug)]
enum Item {
    Folder,
    Link(PathBuf),
    File(Digest, u64),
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
        bundle::unpack(File::open(blob)?, folder).map_err(|error| match error {
            bundle::Error::Io(error) => error,
            bundle::Error::Refused(invalid) => invalid.into(),
        })?;
        if self == Self::Files { script::mend_all(folder) } else { Ok(()) }
    }
}

type Key = (Digest, Kind);
type Entry = Arc<OnceCell<Arc<Unpacked>>>;

#[derive(Debug)]
pub struct Cache {
    root: PathBuf,
    entries: Mutex<HashMap<Key, (Entry, Instant)>>,
}

impl Cache {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), entries: Mutex::default() }
    }

    /// Puts a bundle's files into a folder, or a formula with the cube added.
    pub async fn copy(
        &self,
        link: &Link,
        key: Key,
        cube: Option<&String>,
        folder: &Path,
    ) -> Result<Arc<Unpacked>, client::Error> {
        let entry = self.entry(key);
        match self.copy_entry(link, key, &entry, cube, folder).await {
            // It has lost files, or the disk is full. Either may be mended by starting afresh.
            Err(client::Error::Local(error)) => {
                let is_full = matches!(error.kind(), StorageFull | QuotaExceeded);
                let stale: Vec<_> = (lock(&self.entries))
                    .extract_if(|_, (other, _)| is_full || Arc::ptr_eq(other, &entry))
                    .collect();
                let removal = tokio::task::spawn_blocking(move || drop((stale, entry)));
                removal.await.map_err(io::Error::from)?;
                self.copy_entry(link, key, &self.entry(key), cube, folder).await
            }
            outcome => outcome,
        }
    }

    async fn copy_entry(
        &self,
        link: &Link,
        key: Key,
        entry: &Entry,
        cube: Option<&String>,
        folder: &Path,
    ) -> Result<Arc<Unpacked>, client::Error> {
        let unpacked = entry.get_or_try_init(|| self.unpack(link, key)).await?.clone();
        let (cube, folder) = (cube.cloned(), folder.to_owned());
        let copied = blocking(move || {
            match cube {
                Some(cube) => unpacked.write_cube_into(&cube, &folder)?,
                None => unpacked.copy_into(&folder)?,
            }
            Ok(unpacked)
        });
        Ok(copied.await?)
    }

    async fn unpack(&self, link: &Link, (blob, kind): Key) -> Result<Arc<Unpacked>, client::Error> {
        let (packed, folder) = (NamedTempFile::new_in(&self.root)?, TempDir::new_in(&self.root)?);
        fetch(link, blob, packed.path()).await?;
        let unpacked = blocking(move || {
            kind.unpack(packed.path(), folder.path())?;
            Unpacked::list(folder).map(Arc::new)
        });
        Ok(unpacked.await?)
    }

    fn entry(&self, key: Key) -> Entry {
        let mut entries = lock(&self.entries);
        if let Some((entry, used)) = entries.get_mut(&key) {
            *used = Instant::now();
            return entry.clone();
        }
        let size = |entry: &Entry| entry.get().map_or(0, |unpacked| unpacked.size);
        let free = || {
            let disk = statvfs(&self.root).ok().filter(|disk| disk.blocks() > 0);
            disk.map_or(u64::MAX, |disk| disk.blocks_available() * disk.fragment_size())
        };
        while (entries.len() >= MAX_BUNDLES
            || entries.values().map(|e| size(&e.0)).sum::<u64>() > MAX_SIZE.0.min(free()))
            && let Some((&oldest, _)) = entries.iter().min_by_key(|(_, (_, used))| *used)
        {
            // Its folder goes when the last attempt has finished copying from it.
            entries.remove(&oldest);
        }
        entries.entry(key).or_insert_with(|| (Entry::default(), Instant::now())).0.clone()
    }
}

impl Unpacked {
    fn list(folder: TempDir) -> io::Result<Self> {
        let (mut items, mut size) = (Vec::new(), 0);
        for entry in WalkDir::new(folder.path()).min_depth(1) {
            let entry = entry?;
            let item = match entry.file_type() {
                kind if kind.is_dir() => Item::Folder,
                kind if kind.is_symlink() => Item::Link(fs::read_link(entry.path())?),
                _ => {
                    let (digest, length) = digest::measure(File::open(entry.path())?)?;
                    size += length;
                    Item::File(digest, length)
                }
            };
            let inner = entry.path().strip_prefix(folder.path()).map_err(io::Error::other)?;
            items.push((inner.to_owned(), item));
        }
        Ok(Self { folder, items, size })
    }

    pub fn digests(&self) -> impl Iterator<Item = (PathBuf, Digest)> {
        self.items.iter().filter_map(|(path, item)| match item {
            Item::File(digest, _) => Some((path.clone(), *digest)),
            _ => None,
        })
    }

    fn write_cube_into(&self, cube: &str, folder: &Path) -> io::Result<()> {
        let (formula, target) =
            (File::open(self.folder.path().join(CNF_FILE))?, folder.join(CNF_FILE));
        check_length(formula.metadata()?.len(), self.size)?;
        durable::remove(&target)?;
        cnf::with_cube(BufReader::new(formula), cube, BufWriter::new(File::create_new(target)?))
    }

    /// Copies rather than links, since a program may change its files.
    fn copy_into(&self, folder: &Path) -> io::Result<()> {
        for (path, item) in &self.items {
            let target = folder.join(path);
            match (target.symlink_metadata(), item) {
                (Ok(there), Item::Folder) if there.is_dir() => continue,
                // Never write through what an earlier bundle put here: it may be a link.
                (Ok(_), _) => fs::remove_file(&target)?,
                (Err(_), _) => {}
            }
            match item {
                Item::Folder => fs::create_dir(&target)?,
                Item::Link(to) => std::os::unix::fs::symlink(to, &target)?,
                Item::File(_, length) => {
                    check_length(fs::copy(self.folder.path().join(path), &target)?, *length)?;
                }
            }
        }
        Ok(())
    }
}

fn check_length(found: u64, unpacked: u64) -> io::Result<()> {
    if found == unpacked { Ok(()) } else { Err(io::Error::other("a cached file has changed")) }
}
