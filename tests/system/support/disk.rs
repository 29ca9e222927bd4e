//! A small file system of its own, over a folder whose content it takes along. It needs root.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

use super::Run;

pub struct Disk(PathBuf);

impl Disk {
    pub fn under(folder: PathBuf, size: &str) -> Self {
        let script = r#"cd "$1" && mount -t tmpfs -o "size=$2" tmpfs "$1" && cp -a . "$1""#;
        Command::new("sh").args(["-c", script, "-"]).arg(&folder).arg(size).text();
        Self(folder)
    }

    pub fn while_full(&self, wait: impl FnOnce()) {
        let ballast = self.0.join("ballast");
        let mut file = File::options().create(true).append(true).open(&ballast).unwrap();
        // Most of it at once, which is faster than writing it.
        let free = statvfs(&self.0).map(|it| it.blocks_available() * it.fragment_size()).unwrap();
        let _ = posix_fallocate(&file, 0, free.saturating_sub(16 << 20).cast_signed());
        assert!(std::io::copy(&mut std::io::repeat(0), &mut file).is_err());
        wait();
        fs::remove_file(ballast).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).ran();
    }
}
