//! The scavenger's log, which keeps one older file, and the last words in other logs.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Starts the line with which a command that fails ends its output.
pub const ERROR: &str = "error: ";
const MOST_BYTES: u64 = 4 << 20;

/// Set once this process acts as a scavenger.
pub(crate) static FILE: OnceLock<PathBuf> = OnceLock::new();

pub fn append(text: &[u8]) -> io::Result<()> {
    let Some(path) = FILE.get() else { return Ok(()) };
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(text)?;
    if file.metadata()?.len() > MOST_BYTES {
        fs::rename(path, path.with_extension("log.1"))?;
    }
    Ok(())
}

pub fn last_line(path: &Path) -> Option<String> {
    const TAIL: u64 = 500;
    let (mut file, mut tail) = (File::open(path).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(TAIL))).ok()?;
    file.take(TAIL).read_to_end(&mut tail).ok()?;
    Some(String::from_utf8_lossy(&tail).trim_end().lines().last()?.to_owned())
}

/// Logs an error that comes again and again only when it changes.
#[derive(Debug, Default)]
pub(crate) struct Complaint(Option<String>);

impl Complaint {
    pub fn note<T>(&mut self, topic: &str, outcome: Result<T, impl ToString>) -> Option<T> {
        let earlier =
            std::mem::replace(&mut self.0, outcome.as_ref().err().map(ToString::to_string));
        if let Some(error) = self.0.as_ref().filter(|_| self.0 != earlier) {
            tracing::error!("{topic}: {error}");
        }
        outcome.ok()
    }
}
