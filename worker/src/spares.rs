//! Inputs that a unit has left as they were. A later unit gets them by a rename, in place of a copy.
//! A file belongs to one unit at a time, so one that changes it harms no other.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, Permissions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use gleaner_workunits::Digest;
use tempfile::TempPath;

use crate::stamp::{self, Stamp};
use crate::{lock, scratch};

/// Making a file costs about as much as copying this many bytes.
const FILE_COST: u64 = 64 << 10;
/// A smaller copy costs less than making sure that a change would show.
const LEAST_COST: u64 = 1 << 20;

/// Whether copying files of these sizes costs next to nothing.
pub fn are_light(sizes: impl Iterator<Item = u64>) -> bool {
    let mut costs = sizes.scan(0, |cost, size| {
        *cost += size + FILE_COST;
        Some(*cost)
    });
    costs.all(|cost| cost < LEAST_COST)
}

/// What one unit has left.
#[derive(Debug, Default)]
struct Leftovers {
    files: HashMap<Digest, Vec<(TempPath, Stamp)>>,
    bytes: u64,
}

#[derive(Debug)]
pub struct Spares {
    root: PathBuf,
    /// How many units' leftovers are kept. It is 0 where a change might not show.
    most: usize,
    /// The oldest first.
    kept: Mutex<VecDeque<Leftovers>>,
}

impl Spares {
    pub fn new(root: &Path, most: usize) -> Self {
        let is_safe = most > 0 && stamp::shows_mapped_writes(root).unwrap_or(false);
        Self { root: root.to_owned(), most: if is_safe { most } else { 0 }, kept: Mutex::default() }
    }

    /// Whether to keep a unit's inputs of these sizes.
    pub fn are_wanted(&self, sizes: impl Iterator<Item = u64>) -> bool {
        self.most > 0 && !are_light(sizes)
    }

    /// Moves the files out of a unit's folder. They are kept only while room is plentiful.
    pub fn keep(&self, files: Vec<(PathBuf, Digest)>) {
        let mut left = Leftovers::default();
        for (path, digest) in files {
            if let Ok((spare, stamp)) = self.move_here(&path) {
                left.bytes += stamp.size;
                left.files.entry(digest).or_default().push((spare, stamp));
            }
        }
        let (room, mut dropped) = (self.room(), Vec::new());
        let mut kept = lock(&self.kept);
        kept.push_back(left);
        kept.retain(|it| !it.files.is_empty());
        while kept.len() > self.most || kept.iter().map(|it| it.bytes).sum::<u64>() > room {
            dropped.extend(kept.pop_front());
        }
        // Removing them takes time, which no other unit should wait for.
        drop(kept);
    }

    fn room(&self) -> u64 {
        scratch::free_bytes(&self.root) / 4
    }

    /// Before a file of this size is fetched.
    pub fn make_way_for(&self, size: u64) {
        if size > self.room() {
            self.clear();
        }
    }

    fn move_here(&self, path: &Path) -> io::Result<(TempPath, Stamp)> {
        // A rename replaces what is there, so the name must be long.
        let moved =
            tempfile::Builder::new().rand_bytes(20).make_in(&self.root, |to| fs::rename(path, to));
        let spare = moved?.into_temp_path();
        Stamp::at(&spare).map(|stamp| (spare, stamp))
    }

    /// Says whether it had a file with this content, which is now at `target`.
    pub fn take(&self, digest: Digest, permissions: &Permissions, target: &Path) -> bool {
        let found = lock(&self.kept).iter_mut().find_map(|left| {
            let (spare, stamp) = left.files.get_mut(&digest)?.pop()?;
            if left.files[&digest].is_empty() {
                left.files.remove(&digest);
            }
            left.bytes -= stamp.size;
            Some((spare, stamp))
        });
        found.is_some_and(|(spare, stamp)| {
            Stamp::at(&spare).is_ok_and(|now| now == stamp)
                && fs::set_permissions(&spare, permissions.clone()).is_ok()
                && spare.persist(target).is_ok()
        })
    }

    pub fn clear(&self) {
        let _all = std::mem::take(&mut *lock(&self.kept));
    }
}
