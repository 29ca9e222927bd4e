//! Keeps the data folder's disk from filling so far that nothing can be deleted.
//!
//! Uploads and new leases stop while some room is left. In case something else takes that, a file
//! holds more, which is given up for a cancel or a deletion.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use gleaner_workunits::{Size, durable};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;

use crate::error::{Error, Result};

/// More than the database's log grows to before it starts again from its beginning.
const RESERVE: Size = Size::mebibytes(20);
/// Longer than a sender's pause between two tries.
const LATELY: Duration = Duration::from_secs(5);
pub const FULL: &str = "the server's disk is full; delete old jobs, or give it more room";

pub struct Room {
    /// The data folder and that of the blobs, which may be on another disk.
    folders: [PathBuf; 2],
    reserve: Option<PathBuf>,
    was_short: AtomicBool,
    /// When something last had no room.
    refused: Mutex<Option<Instant>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
}

impl Disk {
    /// Absent where the file system does not say.
    fn under(folder: &Path) -> Option<Self> {
        let disk = statvfs(folder).ok().filter(|disk| disk.blocks() > 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
        Some(Self { size: bytes(disk.blocks()), free: bytes(disk.blocks_available()) })
    }

    fn reserve(self) -> u64 {
        RESERVE.0.min(self.size / 16)
    }

    /// Giving up the reserve must not let the uploads in again.
    fn has_room_for(self, bytes: u64) -> bool {
        self.free >= bytes.saturating_add(2 * self.reserve())
    }
}

impl Room {
    pub fn new(data: &Path, blobs: &Path, keeps_a_reserve: bool) -> Self {
        let reserve = keeps_a_reserve.then(|| data.join("reserve"));
        Self {
            folders: [data.into(), blobs.into()],
            reserve,
            was_short: AtomicBool::new(false),
            refused: Mutex::default(),
        }
    }

    /// Refuses what would leave too little.
    pub fn check(&self, bytes: u64) -> Result<()> {
        let [data, blobs] = self.folders.each_ref().map(|folder| Disk::under(folder));
        let is_short = [data, blobs].into_iter().flatten().any(|disk| !disk.has_room_for(0));
        self.was_short.store(is_short, Ordering::Relaxed);
        match blobs {
            Some(disk) if !Disk { free: disk.size, ..disk }.has_room_for(bytes) => {
                Err(Error::Http(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!(
                        "a file needs {}, which the server's disk can never hold",
                        Size(bytes).roughly()
                    ),
                ))
            }
            _ if is_short || blobs.is_some_and(|disk| !disk.has_room_for(bytes)) => {
                *self.refused.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
                Err(Error::Http(StatusCode::INSUFFICIENT_STORAGE, FULL.into()))
            }
            _ => Ok(()),
        }
    }

    /// Also refuses a disk that is not yet short, but would turn an ordinary upload away.
    pub fn check_health(&self) -> Result<()> {
        self.check(Disk::under(&self.folders[1]).map_or(0, Disk::reserve))
    }

    /// The one with less room, if there are two.
    pub fn disk(&self) -> Option<Disk> {
        self.folders.iter().filter_map(|folder| Disk::under(folder)).min_by_key(|disk| disk.free)
    }

    /// At the latest check.
    pub fn is_short(&self) -> bool {
        self.was_short.load(Ordering::Relaxed)
    }

    /// Also if only a large upload has none, which its sender keeps trying.
    pub fn is_wanted(&self) -> bool {
        let refused = *self.refused.lock().unwrap_or_else(PoisonError::into_inner);
        refused.is_some_and(|time| time.elapsed() < LATELY)
    }

    pub fn give_up_reserve(&self) -> io::Result<()> {
        self.reserve.iter().try_for_each(|file| durable::remove(file))
    }

    /// Takes it only where that leaves room.
    pub fn take_reserve(&self) -> io::Result<()> {
        let disk = Disk::under(&self.folders[0]).filter(|disk| disk.has_room_for(disk.reserve()));
        let Some((path, disk)) = self.reserve.as_ref().filter(|it| !it.exists()).zip(disk) else {
            return Ok(());
        };
        let length = disk.reserve().cast_signed();
        Ok(fallocate(File::create(path)?, FallocateFlags::empty(), 0, length)?)
    }
}
