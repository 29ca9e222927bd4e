//! Counts diagonal Latin squares with a fixed first row (OEIS A274171), one part at a time.
//!
//! It shows all that a program needs in order to checkpoint under Gleaner: continue from a file
//! if there is one, replace that file by rename, and save once more at SIGTERM.

mod search;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

pub use crate::search::Search;

/// The exit code that means "saved, run me again".
const RUN_AGAIN: u8 = 75;
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// The steps between two looks at the clock and at the signal.
const STRIDE: u64 = 2000;

/// Prints how many diagonal Latin squares with a fixed first row begin with certain cells
#[derive(Debug, clap::Parser)]
pub struct Arguments {
    /// The squares' size
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=16))]
    order: u8,
    /// How many cells the index fixes; there are ORDER to the power of CELLS parts
    #[arg(long, default_value_t = 0)]
    cells: usize,
    /// The part to count: its digits in base ORDER are the values of the first cells
    #[arg(long, default_value_t = 0)]
    index: u64,
    /// The values of the first cells, in place of --cells and --index
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["cells", "index"])]
    start: Vec<u8>,
    /// Print the count as the field `squares` of a JSON object
    #[arg(long)]
    field: bool,
    /// The checkpoint file
    #[arg(long, default_value = "state")]
    state: PathBuf,
    /// Take at most this many steps a second, in order to be watched
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    rate: Option<u64>,
}

pub fn main(arguments: &Arguments) -> ExitCode {
    match count(arguments) {
        Ok(Some(count)) => {
            match arguments.field {
                true => println!("{{\"squares\": {count}}}"),
                false => println!("{count}"),
            }
            ExitCode::SUCCESS
        }
        Ok(None) => ExitCode::from(RUN_AGAIN),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn part(Arguments { order, cells, index, start, .. }: &Arguments) -> Result<Search, String> {
    let add = |index: u64, &digit: &u8| {
        index.checked_mul((*order).into())?.checked_add(digit.into()).filter(|_| digit < *order)
    };
    let index =
        start.iter().rev().try_fold(*index, add).ok_or("the start is no part of such a square")?;
    Search::new(*order, cells + start.len(), index)
}

/// `None` if it was asked to stop, and has saved.
fn count(arguments @ Arguments { state, rate, .. }: &Arguments) -> io::Result<Option<u64>> {
    let stop = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGTERM, stop.clone())?;

    let mut search = part(arguments).map_err(io::Error::other)?;
    match fs::read_to_string(state) {
        Ok(saved) => search.restore(&saved).map_err(io::Error::other)?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }

    let (began, mut saved_at, mut steps) = (Instant::now(), Instant::now(), 0);
    loop {
        if let Some(count) = search.advance(STRIDE) {
            return Ok(Some(count));
        }
        steps += STRIDE;
        if let Some(rate) = *rate {
            let due = Duration::from_secs_f64(steps as f64 / rate as f64);
            thread::sleep(due.saturating_sub(began.elapsed()));
        }
        let stopping = stop.load(Ordering::Relaxed);
        if stopping || saved_at.elapsed() >= SAVE_EVERY {
            // A copy taken at any instant then sees the old file or the new one, never half of one.
            let draft = state.with_added_extension("new");
            fs::write(&draft, search.save())?;
            fs::rename(draft, state)?;
            saved_at = Instant::now();
        }
        if stopping {
            return Ok(None);
        }
    }
}
