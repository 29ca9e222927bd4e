//! A queue's database, on a disk that several login nodes share.
//!
//! A holder that was only suspended may wake after another has taken its lock. So the new one works
//! on a copy under a new name, which the old one's open files and journal cannot reach.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gleaner_scavenger::state::lock::Turn;
use gleaner_server::DATABASE;
use gleaner_workunits::{Digest, digest, durable};

/// The database's own file is written last and removed first, since a copy counts while that is there.
const PARTS: [&str; 3] = ["-journal", "-wal", ""];

fn path(folder: &Path, copy: u64, part: &str) -> PathBuf {
    folder.join(if copy == 0 {
        format!("{DATABASE}{part}")
    } else {
        format!("{copy}.{DATABASE}{part}")
    })
}

/// Absent in a new folder.
fn latest(folder: &Path) -> io::Result<Option<u64>> {
    let number = |name: &str| match name.strip_suffix(DATABASE)? {
        "" => Some(0),
        start => start.strip_suffix('.')?.parse().ok(),
    };
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.iter().filter_map(|entry| number(entry.file_name().to_str()?)).max())
}

/// Absent if there is no such file.
fn read(path: &Path, to: impl Write) -> io::Result<Option<Digest>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => Ok(Some(digest::copy(file?, to, || false)?.0)),
    }
}

/// Gives the file that this turn works on.
pub fn take(folder: &Path, turn: &Turn, is_taking_over: bool) -> io::Result<PathBuf> {
    loop {
        let latest = latest(folder)?;
        // After the look, or this process could have slept, and have seen the next holder's file.
        if !turn.lasts() {
            return Err(io::Error::other("another process has taken it over"));
        }
        let next = turn.number.max(latest.unwrap_or(0) + 1);
        match latest {
            _ if !is_taking_over => return Ok(path(folder, latest.unwrap_or(0), "")),
            Some(latest) if !move_on(folder, latest, next)? => {}
            _ => return Ok(path(folder, next, "")),
        }
    }
}

/// Says `false` if the files did not hold still. If they read the same twice, the copy is what a
/// crash between the two readings would have left.
fn move_on(folder: &Path, from: u64, to: u64) -> io::Result<bool> {
    let mut copies = Vec::new();
    for part in PARTS {
        let mut copy = durable::draft(&path(folder, to, part))?;
        copies.push((part, read(&path(folder, from, part), &mut copy)?, copy));
    }
    for (part, first, _) in &copies {
        if read(&path(folder, from, part), io::sink())? != *first
            || (part.is_empty() && first.is_none())
        {
            return Ok(false);
        }
    }
    for (part, _, copy) in copies.into_iter().filter(|(_, digest, _)| digest.is_some()) {
        durable::publish(copy, &path(folder, to, part))?;
    }
    PARTS.iter().rev().try_for_each(|part| durable::remove(&path(folder, from, part)))?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use gleaner_scavenger::state::lock::Watch;

    use super::*;

    #[test]
    fn no_two_holders_that_may_be_awake_get_one_file() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, root) = (folder.path(), folder.path().join("lock"));
        fs::create_dir(&root).unwrap();
        let next = || Watch::new(&root).look().unwrap().take_next().unwrap().unwrap().turn;
        let (first, second) = (take(folder, &next(), false).unwrap(), next());
        // The first has not yet made its file.
        let database = take(folder, &second, true).unwrap();
        assert_ne!(database, first);

        fs::write(&database, "rows").unwrap();
        fs::write(path(folder, 2, "-journal"), "undo").unwrap();
        let copy = take(folder, &next(), true).unwrap();
        assert_eq!(
            [&copy, &path(folder, 3, "-journal")].map(|it| fs::read(it).unwrap()),
            [b"rows", b"undo"]
        );
        assert!(!database.exists() && take(folder, &second, false).is_err());
    }
}
