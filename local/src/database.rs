//! A run's database, on a disk that several login nodes share.
//!
//! A run that was only suspended may wake after another has taken its folder over. So the new one
//! works on a copy under a new name, which the old one's open files and journal cannot reach.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use gleaner_scavenger::state::lock::Turn;
use gleaner_server::DATABASE;
use gleaner_workunits::durable;

/// The database's own file comes last, since a copy counts from when that is there.
const PARTS: [&str; 3] = ["-journal", "-wal", ""];

fn path(state: &Path, copy: u64, part: &str) -> PathBuf {
    state.join(if copy == 0 {
        format!("{DATABASE}{part}")
    } else {
        format!("{copy}.{DATABASE}{part}")
    })
}

/// Gives the file that this turn works on.
pub fn take(state: &Path, turn: &Turn) -> io::Result<PathBuf> {
    let number = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_suffix(DATABASE)?.strip_suffix('.')?.parse::<u64>().ok()
    };
    let latest = fs::read_dir(state)?.flatten().filter_map(number).max().unwrap_or(0);
    if !turn.is_a_takeover {
        return Ok(path(state, latest, ""));
    }
    let next = turn.number.max(latest + 1);
    for part in PARTS.into_iter().filter(|part| path(state, latest, part).exists()) {
        let mut copy = durable::draft(&path(state, next, part))?;
        io::copy(&mut File::open(path(state, latest, part))?, &mut copy)?;
        durable::publish(copy, &path(state, next, part))?;
    }
    PARTS.iter().try_for_each(|part| durable::remove(&path(state, latest, part)))?;
    Ok(path(state, next, ""))
}
