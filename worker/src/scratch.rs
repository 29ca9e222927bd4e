//! The worker's own folder on the node.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gleaner_workunits::{durable, random_hex};
use nix::fcntl::OFlag;
use nix::sys::statvfs::statvfs;
use nix::unistd::{gethostname, getuid};

use crate::{keeper, lock};

const LOCK: &str = "lock";

/// How long the remains of very short units gather, since a thread's wake-up for each costs much.
pub const GATHERING: Duration = Duration::from_millis(20);

/// Each is empty, or not there yet.
#[derive(Debug, Clone)]
pub struct Folders {
    /// Its name is never used again, since a program may take that for its own.
    pub working: PathBuf,
    /// Its path leaves room for a socket's name, of which Linux takes 108 bytes in all.
    pub temporary: PathBuf,
}

/// What an attempt has had here.
#[derive(Debug)]
pub struct Remains {
    pub folders: Folders,
    /// They may not be there.
    pub files: [PathBuf; 2],
    /// No process or abandoned copy can still be writing in them.
    pub is_deserted: bool,
}

/// Removed by the keepers when the worker goes, however it goes.
#[derive(Debug)]
pub struct Scratch {
    root: PathBuf,
    /// Emptied folders. Making and freeing one costs the disk more than all else about a short unit.
    spare: Mutex<Vec<Folders>>,
    uncleared: Mutex<Vec<Remains>>,
    names: AtomicU64,
    _lock: File,
}

impl Scratch {
    pub fn create(base: &Path) -> io::Result<Self> {
        fs::create_dir_all(base)?;
        let base = base.canonicalize()?;
        let prefix = format!("gleaner-{}-", gethostname()?.to_string_lossy());
        sweep(&base, &prefix);
        let root = base.join(format!("{prefix}{}-{}", std::process::id(), random_hex(4)));
        durable::private_folder(&root)?;
        let lock = File::create(root.join(LOCK))?;
        // Where locks do not work, the process id in the folder's name has to do.
        let _ = lock.try_lock();
        let (spare, uncleared, names) = Default::default();
        Ok(Self { root, spare, uncleared, names, _lock: lock })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn new_name(&self) -> PathBuf {
        self.root.join(random_hex(12))
    }

    pub fn folders(&self) -> Folders {
        lock(&self.spare).pop().unwrap_or_else(|| {
            let temporary = format!("t{:x}", self.names.fetch_add(1, Ordering::Relaxed));
            Folders { working: self.new_name(), temporary: self.root.join(temporary) }
        })
    }

    pub fn clear(&self, Remains { folders, files, is_deserted }: Remains) {
        self.take_back(folders, is_deserted);
        files.iter().for_each(|file| drop(durable::remove(file)));
    }

    fn take_back(&self, Folders { working, temporary }: Folders, is_deserted: bool) {
        let (both, renamed) = ([&working, &temporary], self.new_name());
        let are_as_new = is_deserted && both.iter().all(|folder| empty(folder).unwrap_or(false));
        match are_as_new && fs::rename(&working, &renamed).is_ok() {
            true => lock(&self.spare).push(Folders { working: renamed, temporary }),
            false => both.iter().for_each(|folder| remove_tree(folder)),
        }
    }

    /// Says whether they are the first since [`Self::clear_gathered`].
    pub fn gather(&self, remains: Remains) -> bool {
        let mut uncleared = lock(&self.uncleared);
        uncleared.push(remains);
        uncleared.len() == 1
    }

    pub fn clear_gathered(&self) {
        let gathered = std::mem::take(&mut *lock(&self.uncleared));
        // One listing costs less than a search for each file that is not there.
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let there = HashSet::<_>::from_iter(entries.map(|entry| entry.file_name()));
        for Remains { folders, files, is_deserted } in gathered {
            self.take_back(folders, is_deserted);
            let files =
                files.iter().filter(|it| it.file_name().is_some_and(|name| there.contains(name)));
            files.for_each(|file| drop(durable::remove(file)));
        }
    }
}

/// A cleaner of old files may have taken all of a worker that sat idle, also its spare folders.
pub fn make(folder: &Path) -> io::Result<()> {
    if folder.is_dir() { Ok(()) } else { durable::private_folder(folder) }
}

/// On the folder's disk. One that cannot say has plenty.
pub fn free_bytes(folder: &Path) -> u64 {
    let disk = statvfs(folder).ok().filter(|disk| disk.blocks() > 0);
    disk.map_or(u64::MAX, |disk| disk.blocks_available() * disk.fragment_size())
}

/// Opens a program's file. It may have put a link or a pipe there, even since the last look, to
/// have the worker read what it cannot.
pub fn open_inside(folder: &Path, name: impl AsRef<Path>) -> io::Result<File> {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags.bits()).open(folder.join(name))?;
    let place = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    match place.starts_with(folder) && file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other("it is not a file inside the unit's folder")),
    }
}

/// Says whether the folder is now as good as new.
fn empty(folder: &Path) -> io::Result<bool> {
    let about = folder.symlink_metadata()?;
    if !about.is_dir() || about.mode() & 0o5777 != 0o700 {
        return Ok(false);
    }
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
    }
    Ok(true)
}

/// Removes the programs and folders of workers on this host that were killed with their keepers.
fn sweep(base: &Path, prefix: &str) {
    let abandoned = |entry: &fs::DirEntry| -> Option<bool> {
        let name = entry.file_name();
        let (pid, _) = name.to_str()?.strip_prefix(prefix)?.split_once('-')?;
        let stat = procfs::process::Process::new(pid.parse::<u32>().ok()?.cast_signed())
            .and_then(|it| it.stat());
        let dead = !stat.is_ok_and(|stat| stat.state != 'Z');
        let own =
            entry.metadata().is_ok_and(|about| about.is_dir() && about.uid() == getuid().as_raw());
        Some(dead && own && File::open(entry.path().join(LOCK)).ok()?.try_lock_shared().is_ok())
    };
    for entry in fs::read_dir(base).into_iter().flatten().flatten() {
        if abandoned(&entry) == Some(true) {
            keeper::kill_those_of(&entry.path());
            remove_tree(&entry.path());
        }
    }
}

/// Removes a folder, also if a program made parts of it read-only or others remove it too.
pub fn remove_tree(root: &Path) {
    for _ in 0..5 {
        if fs::remove_dir_all(root).is_ok() || !root.exists() {
            return;
        }
        let mut folders = vec![root.to_owned()];
        while let Some(folder) = folders.pop() {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            let inside = fs::read_dir(folder).into_iter().flatten().flatten();
            let inside = inside.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            folders.extend(inside.map(|entry| entry.path()));
        }
    }
    tracing::warn!("cannot remove {}", root.display());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_workers_folder_is_swept() {
        let base = tempfile::tempdir().unwrap();
        let live = Scratch::create(base.path()).unwrap();
        let host = gethostname().unwrap().into_string().unwrap();
        let dead = base.path().join(format!("gleaner-{host}-{}-00", u32::MAX));
        fs::create_dir(&dead).unwrap();
        fs::write(dead.join(LOCK), "").unwrap();
        Scratch::create(base.path()).unwrap();
        assert!(live.root().exists() && !dead.exists());
    }

    #[test]
    fn a_folder_that_is_used_again_has_nothing_of_its_past() {
        let base = tempfile::tempdir().unwrap();
        let scratch = Scratch::create(base.path()).unwrap();
        let used = |work: &dyn Fn(&Path)| {
            let (folders, files) =
                (scratch.folders(), ["a", "b"].map(|it| scratch.root().join(it)));
            for folder in [&folders.working, &folders.temporary] {
                make(folder).unwrap();
                assert!(fs::read_dir(folder).unwrap().next().is_none());
                assert_eq!(folder.metadata().unwrap().mode() & 0o777, 0o700);
                work(folder);
            }
            fs::write(&files[0], "").unwrap();
            scratch.gather(Remains {
                folders: folders.clone(),
                files: files.clone(),
                is_deserted: true,
            });
            scratch.clear_gathered();
            assert!(!folders.working.exists() && !files[0].exists());
        };
        used(&|folder| {
            fs::create_dir_all(folder.join("inner/most")).unwrap();
            std::os::unix::fs::symlink(base.path(), folder.join(".link")).unwrap();
        });
        used(&|folder| fs::set_permissions(folder, Permissions::from_mode(0o777)).unwrap());
        used(&|_| {});
    }
}
