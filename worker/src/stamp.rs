//! Tells from `stat` whether a file has changed.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use tempfile::NamedTempFile;

pub const SECOND: i64 = 1_000_000_000;
/// A kernel's clock for files ticks at least every 10 ms.
const LONGEST_TICK_MS: u32 = 12;

/// No program can change a file and keep all of this, but within one tick of the clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    inode: u64,
    pub size: u64,
    mode: u32,
    pub modified: i64,
    pub changed: i64,
}

impl Stamp {
    pub fn of(about: &Metadata) -> Self {
        let time = |seconds: i64, rest: i64| seconds.saturating_mul(SECOND).saturating_add(rest);
        Self {
            inode: about.ino(),
            size: about.size(),
            mode: about.mode(),
            modified: time(about.mtime(), about.mtime_nsec()),
            changed: time(about.ctime(), about.ctime_nsec()),
        }
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self::of(&path.symlink_metadata()?))
    }
}

/// Waits until any change in the folder would get a later time than those so far. Says `false` if
/// its clock is too coarse for that.
pub fn await_a_tick(folder: &Path) -> io::Result<bool> {
    let permissions = folder.metadata()?.permissions();
    let now = || {
        fs::set_permissions(folder, permissions.clone())?;
        Stamp::at(folder).map(|stamp| stamp.changed)
    };
    let began = now()?;
    for _ in 0..LONGEST_TICK_MS {
        if now()? > began {
            return Ok(true);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(false)
}

/// Some file systems, such as tmpfs, do not note a write to a mapped page that was read first.
#[expect(unsafe_code, reason = "there is no safe way to map a file")]
pub fn shows_mapped_writes(folder: &Path) -> io::Result<bool> {
    let probe = NamedTempFile::new_in(folder)?;
    fs::write(&probe, [0])?;
    let file: &File = probe.as_file();
    file.set_modified(UNIX_EPOCH)?;
    // SAFETY: the file is new, and nobody else has it.
    let mut page = unsafe { memmap2::MmapMut::map_mut(file) }?;
    page[0] = std::hint::black_box(page[0]) + 1;
    drop(page);
    Ok(file.metadata()?.modified()? != UNIX_EPOCH)
}
