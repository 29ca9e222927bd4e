//! Keeps jobs' bundles unpacked and their formulas tidied, so that each is fetched once per worker.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::io::{self, BufReader, BufWriter, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use gleaner_transport::{Link, blocking, client};
use gleaner_workunits::split::cubes::CNF_FILE;
use gleaner_workunits::{Digest, Name, Size, bundle, cnf, digest, durable, script};
use tempfile::{NamedTempFile, TempDir};
use tokio::sync::OnceCell;
use walkdir::WalkDir;

use crate::spares::{self, Spares};
use crate::{lock, scratch};

/// Beyond this, beyond `MAX_BUNDLES`, or beyond what the disk has left for the units themselves, the
/// bundles that were used longest ago make room. Shared files count only toward the last.
const MAX_SIZE: Size = Size::gibibytes(16);
const MAX_BUNDLES: usize = 256;
/// How long a download waits for a server that is away.
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn fetch(link: &Link, blob: Digest, path: &Path) -> Result<(), client::Error> {
    patiently(|| link.download(blob, path)).await
}

async fn patiently<T, F: Future<Output = Result<T, client::Error>>>(
    transfer: impl Fn() -> F,
) -> Result<T, client::Error> {
    let download = || client::retry(PATIENCE, &transfer);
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
    File(Digest, u64, Permissions),
    Shared(SharedFile),
}

/// What a write would change. Each unit's link to it changes the rest of its stamp.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SharedFile {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl SharedFile {
    pub fn of(about: &Metadata) -> Self {
        Self {
            inode: about.ino(),
            size: about.size(),
            modified: (about.mtime(), about.mtime_nsec()),
        }
    }

    /// The time must lie in the past, so that any write shows however coarse the clock.
    fn seal(path: &Path, time: SystemTime) -> io::Result<Self> {
        let file = File::open(path)?;
        file.set_modified(time)?;
        file.set_permissions(Permissions::from_mode(file.metadata()?.mode() & 0o555))?;
        Ok(Self::of(&file.metadata()?))
    }

    fn was_written(self, path: &Path) -> bool {
        path.symlink_metadata()
            .is_ok_and(|about| about.ino() == self.inode && Self::of(&about) != self)
    }
}

/// What a unit's folder has got from a bundle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Copy(Digest),
    Link(SharedFile),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A job's own files, whose scripts are mended.
    Files,
    /// An earlier job's results, which stay byte for byte.
    Results,
    /// Units get links to one read-only copy. A program can get round that, so no other project's do.
    Shared(Name),
    Formula,
}

impl Kind {
    fn unpack(&self, blob: impl Read, folder: &Path) -> io::Result<()> {
        bundle::unpack(blob, folder).map_err(|error| match error {
            bundle::Error::Io(error) => error,
            bundle::Error::Refused(invalid) => invalid.into(),
        })?;
        if *self == Self::Files { script::mend_all(folder) } else { Ok(()) }
    }
}

pub type Key = (Digest, Kind);
type Entry = Arc<OnceCell<Arc<Unpacked>>>;

#[derive(Debug)]
pub struct Cache {
    root: PathBuf,
    entries: Mutex<HashMap<Key, (Entry, Instant)>>,
    pub spares: Arc<Spares>,
}

impl Cache {
    pub fn new(root: &Path, spares: Spares) -> Self {
        Self { root: root.to_owned(), entries: Mutex::default(), spares: spares.into() }
    }

    /// Puts a bundle's files into a folder, or a formula with the cube added.
    pub async fn copy(
        &self,
        link: &Link,
        key: &Key,
        cube: Option<&String>,
        folder: &Path,
    ) -> Result<Arc<Unpacked>, client::Error> {
        let entry = self.entry(key);
        match self.copy_entry(link, key, &entry, cube, folder).await {
            // Its files are lost or changed, or the disk is full. Either may be mended by starting afresh.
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

    /// Whether it is here, and a copy costs next to nothing.
    pub fn is_light(&self, key: &Key) -> bool {
        let copied =
            |(_, item): &(PathBuf, Item)| if let Item::File(_, size, _) = item { *size } else { 0 };
        let entries = lock(&self.entries);
        let unpacked = entries.get(key).and_then(|(entry, _)| entry.get());
        unpacked.is_some_and(|it| spares::are_light(it.items.iter().map(copied)))
    }

    /// It is fetched again if the node's cleaner has been there while a unit ran.
    pub async fn formula(&self, link: &Link, blob: Digest) -> Result<Arc<Unpacked>, client::Error> {
        let key = &(blob, Kind::Formula);
        let kept = self.entry(key).get().cloned();
        let is_whole = |it: &Arc<Unpacked>| {
            it.formula_file().metadata().is_ok_and(|about| about.len() == it.size)
        };
        match kept.filter(is_whole) {
            Some(kept) => Ok(kept),
            None => self.unpack(link, key).await,
        }
    }

    async fn copy_entry(
        &self,
        link: &Link,
        key: &Key,
        entry: &Entry,
        cube: Option<&String>,
        folder: &Path,
    ) -> Result<Arc<Unpacked>, client::Error> {
        let unpacked = entry.get_or_try_init(|| self.unpack(link, key)).await?.clone();
        let (cube, folder, spares) = (cube.cloned(), folder.to_owned(), self.spares.clone());
        let copied = blocking(move || {
            match cube {
                Some(cube) => unpacked.write_cube_into(&cube, &folder)?,
                None => unpacked.copy_into(&folder, &spares)?,
            }
            Ok(unpacked)
        });
        Ok(copied.await?)
    }

    async fn unpack(
        &self,
        link: &Link,
        (blob, kind): &Key,
    ) -> Result<Arc<Unpacked>, client::Error> {
        // Another job has come, which may need the room.
        let spares = self.spares.clone();
        tokio::task::spawn_blocking(move || spares.clear()).await.map_err(io::Error::from)?;
        let unpack = || async {
            let (folder, kind) = (TempDir::new_in(&self.root)?, kind.clone());
            if kind != Kind::Formula {
                let read = move |bytes| {
                    kind.unpack(bytes, folder.path()).and_then(|()| Unpacked::list(folder, &kind))
                };
                return link.read(*blob, PATIENCE, read).await;
            }
            let packed = NamedTempFile::new_in(&self.root)?;
            link.download(*blob, packed.path()).await?;
            let tidied = blocking(move || {
                cnf::tidy(
                    packed.path(),
                    BufWriter::new(File::create(folder.path().join(CNF_FILE))?),
                )?;
                Unpacked::list(folder, &kind)
            });
            Ok(tidied.await?)
        };
        patiently(unpack).await.map(Arc::new)
    }

    fn entry(&self, key: &Key) -> Entry {
        let mut entries = lock(&self.entries);
        if let Some((entry, used)) = entries.get_mut(key) {
            *used = Instant::now();
            return entry.clone();
        }
        let size = |entry: &Entry| entry.get().map_or(0, |unpacked| unpacked.size);
        let is_crowded = |entries: &HashMap<Key, (Entry, Instant)>| {
            let copied = entries.iter().filter(|((_, kind), _)| !matches!(kind, Kind::Shared(_)));
            entries.len() >= MAX_BUNDLES
                || copied.map(|(_, it)| size(&it.0)).sum::<u64>() > MAX_SIZE.0
                || entries.values().map(|it| size(&it.0)).sum::<u64>()
                    > scratch::free_bytes(&self.root)
        };
        // Dropping one that an attempt still has would free nothing.
        let is_idle = |entry: &Entry| {
            Arc::strong_count(entry) + entry.get().map_or(0, Arc::strong_count) <= 2
        };
        while is_crowded(&entries)
            && let Some((oldest, _)) =
                entries.iter().filter(|(_, it)| is_idle(&it.0)).min_by_key(|(_, it)| it.1)
        {
            let oldest = oldest.clone();
            entries.remove(&oldest);
        }
        entries.entry(key.clone()).or_insert_with(|| (Entry::default(), Instant::now())).0.clone()
    }
}

impl Unpacked {
    fn list(folder: TempDir, kind: &Kind) -> io::Result<Self> {
        let (mut items, mut size) = (Vec::new(), 0);
        let sealed_at =
            matches!(kind, Kind::Shared(_)).then(|| SystemTime::now() - Duration::from_secs(5));
        for entry in WalkDir::new(folder.path()).min_depth(1) {
            let entry = entry?;
            let item = match entry.file_type() {
                kind if kind.is_dir() => Item::Folder,
                kind if kind.is_symlink() => Item::Link(fs::read_link(entry.path())?),
                _ if let Some(time) = sealed_at => {
                    let file = SharedFile::seal(entry.path(), time)?;
                    size += file.size;
                    Item::Shared(file)
                }
                _ => {
                    let (digest, length) = digest::measure(File::open(entry.path())?)?;
                    size += length;
                    Item::File(digest, length, fs::metadata(entry.path())?.permissions())
                }
            };
            let inner = entry.path().strip_prefix(folder.path()).map_err(io::Error::other)?;
            items.push((inner.to_owned(), item));
        }
        Ok(Self { folder, items, size })
    }

    pub fn origins(&self) -> impl Iterator<Item = (PathBuf, Origin)> {
        self.items.iter().filter_map(|(path, item)| match item {
            Item::File(digest, ..) => Some((path.clone(), Origin::Copy(*digest))),
            Item::Shared(file) => Some((path.clone(), Origin::Link(*file))),
            _ => None,
        })
    }

    /// A shared file that some program has written, here or by its link in a unit's folder.
    pub fn written_file(&self, folder: &Path) -> Option<&Path> {
        let was_written = |(path, item): &&(PathBuf, Item)| matches!(item, Item::Shared(file) if [self.folder.path(), folder].iter().any(|it| file.was_written(&it.join(path))));
        self.items.iter().find(was_written).map(|(path, _)| path.as_path())
    }

    pub fn formula_file(&self) -> PathBuf {
        self.folder.path().join(CNF_FILE)
    }

    fn write_cube_into(&self, cube: &str, folder: &Path) -> io::Result<()> {
        let (formula, target) = (File::open(self.formula_file())?, folder.join(CNF_FILE));
        check_same(formula.metadata()?.len(), self.size)?;
        durable::remove(&target)?;
        cnf::with_cube(BufReader::new(formula), cube, BufWriter::new(File::create_new(target)?))
    }

    /// Only shared files are links, since a program may change the others.
    fn copy_into(&self, folder: &Path, spares: &Spares) -> io::Result<()> {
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
                Item::File(digest, _, permissions)
                    if spares.take(*digest, permissions, &target) => {}
                Item::File(_, length, _) => {
                    check_same(fs::copy(self.folder.path().join(path), &target)?, *length)?;
                }
                Item::Shared(file) => {
                    fs::hard_link(self.folder.path().join(path), &target)?;
                    check_same(SharedFile::of(&target.symlink_metadata()?), *file)?;
                }
            }
        }
        Ok(())
    }
}

fn check_same<T: PartialEq>(found: T, unpacked: T) -> io::Result<()> {
    if found == unpacked { Ok(()) } else { Err(io::Error::other("a cached file has changed")) }
}
