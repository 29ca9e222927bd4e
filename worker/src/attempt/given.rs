//! The files that a unit was given, so that what it has written can be told from them.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use gleaner_workunits::checkpoint::Moment;
use gleaner_workunits::{Digest, digest};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::{TimeSpec, TimeValLike};
use walkdir::WalkDir;

use crate::cache::{Origin, SharedFile};
use crate::scratch::open_inside;

use crate::stamp::Stamp;

/// Unix time in nanoseconds, as are all times of files here.
pub fn now() -> i64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// Of a link, the link's own. It counts as just read, since a node's cleaner may go by that.
pub fn set_time(path: &Path, time: i64) -> io::Result<()> {
    let (read, written) = (TimeSpec::UTIME_NOW, TimeSpec::nanoseconds(time));
    Ok(utimensat(AT_FDCWD, path, &read, &written, UtimensatFlags::NoFollowSymlink)?)
}

/// Paths are relative to the unit's folder.
#[derive(Debug, Default)]
pub struct Given {
    time: i64,
    entries: HashMap<PathBuf, (Stamp, Option<Origin>)>,
}

impl Given {
    /// Dates all that is in the folder. The time must lie in the past, so that any write shows
    /// however coarse the clock. Shared files have theirs, which other units rely on.
    pub fn date(folder: &Path, time: i64, origins: &HashMap<PathBuf, Origin>) -> io::Result<Self> {
        let mut entries = HashMap::new();
        for entry in WalkDir::new(folder).min_depth(1) {
            let entry = entry?;
            let path = entry.path().strip_prefix(folder).map_err(io::Error::other)?;
            let origin = origins.get(path).copied();
            if !matches!(origin, Some(Origin::Link(_))) {
                set_time(entry.path(), time)?;
            }
            let stamp = Stamp::at(entry.path())?;
            entries.insert(path.to_owned(), (stamp, origin));
        }
        Ok(Self { time, entries })
    }

    pub fn nothing(time: i64) -> Self {
        Self { time, ..Self::default() }
    }

    pub fn moment(&self, about: &Metadata) -> Moment {
        Moment(Stamp::of(about).modified.saturating_sub(self.time))
    }

    /// Whether a fresh folder would have it just so.
    pub fn is_untouched(&self, path: &Path, about: &Metadata) -> bool {
        self.entries.get(path).is_some_and(|given| match given {
            (_, Some(Origin::Link(file))) => *file == SharedFile::of(about),
            (stamp, _) => *stamp == Stamp::of(about),
        })
    }

    /// The size of each file that is a copy.
    pub fn copies(&self) -> impl Iterator<Item = u64> {
        let copies = self.entries.values().filter(|it| matches!(it.1, Some(Origin::Copy(_))));
        copies.map(|(stamp, _)| stamp.size)
    }

    /// The copies that are just as they were given. It follows no link, since a program may have
    /// moved a folder of them to a place of its own.
    pub fn untouched_copies(&self, folder: &Path) -> Vec<(PathBuf, Digest)> {
        let given =
            |entry: &walkdir::DirEntry| self.entries.get(entry.path().strip_prefix(folder).ok()?);
        let walk = WalkDir::new(folder).follow_root_links(false).min_depth(1).into_iter();
        let untouched = |entry: walkdir::DirEntry| {
            let (stamp, Some(Origin::Copy(digest))) = given(&entry)? else { return None };
            let is_so = entry.file_type().is_file() && Stamp::at(entry.path()).ok()? == *stamp;
            is_so.then(|| (entry.into_path(), *digest))
        };
        walk.filter_entry(|entry| given(entry).is_some()).flatten().filter_map(untouched).collect()
    }

    /// A file that only got another mode or one more name is still the job's own.
    pub fn is_unwritten(&self, folder: &Path, path: &Path) -> bool {
        let Some((given, origin)) = self.entries.get(path) else { return false };
        let Ok(about) = folder.join(path).symlink_metadata() else { return false };
        let stamp = Stamp::of(&about);
        let has_its_content = || {
            let found = open_inside(folder, path).and_then(digest::measure);
            found.is_ok_and(|(found, _)| Some(Origin::Copy(found)) == *origin)
        };
        match about.is_symlink() {
            true => stamp == *given && self.leads_to_unwritten(folder, path),
            false => {
                self.is_untouched(path, &about)
                    || (stamp.modified == given.modified && has_its_content())
            }
        }
    }

    fn leads_to_unwritten(&self, folder: &Path, link: &Path) -> bool {
        let target = folder.join(link).canonicalize().unwrap_or_default();
        target.strip_prefix(folder).is_ok_and(|target| self.is_unwritten(folder, target))
    }
}
