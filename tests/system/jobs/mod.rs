//! Research jobs: splitters, the rules that end them, chains, shares and the examples.

mod chains;
mod control;
mod endings;
pub mod examples;
mod insight;
mod queries;
mod shares;
mod splitters;
mod updates;

use serde_json::Value;

use crate::support::Grid;

/// Submits a job file, and gives the job's id.
pub fn submit(grid: &Grid, text: &str) -> u64 {
    grid.write("job.toml", text);
    grid.ask("submit job.toml")["id"].as_u64().unwrap()
}

pub fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

/// The contents of the server's blobs.
fn blobs(grid: &Grid) -> Vec<Vec<u8>> {
    let files = crate::support::files_in(&grid.path("data/blobs")).into_iter();
    files
        .filter(|it| !it.ends_with("installation"))
        .filter_map(|it| std::fs::read(it).ok())
        .collect()
}
