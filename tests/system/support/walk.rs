//! Jobs of a program whose result is wrong if any of its steps is lost or taken twice.

use std::process::Command;

use serde_json::Value;

use super::{Grid, Home, Run};

const WALK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/programs/walk");

/// The three kinds of checkpointing program, each with the keys of its job file.
pub const WALKS: [(&str, &str); 3] = [
    ("term", "checkpoint.files = ['state']"),
    ("usr1", "checkpoint = { files = ['state'], signal = 'USR1', signal_to = 'main' }"),
    ("append", "outputs = ['steps']\ncheckpoint.copy_every = '300ms'"),
];

/// Writes `walk.toml`, whose units do not end while the file `gate` exists.
pub fn write_walk(home: &Home, (kind, keys): (&str, &str), units: u32, step: f64) {
    home.write("walk", std::fs::read(WALK).unwrap());
    let gate = home.path("gate");
    let job = format!(
        "command = ['./walk', '{{index}}', '{kind}']\nsplit.range = '1-{units}'\n\
         env = {{ STEP = '{step}', GATE = {gate:?} }}\n{keys}"
    );
    home.write("walk.toml", job);
}

pub fn submit_walk(grid: &Grid, walk: (&str, &str), units: u32, step: f64) -> u64 {
    write_walk(grid, walk, units, step);
    grid.ask("submit walk.toml")["id"].as_u64().unwrap()
}

/// The standard output and the output file of an uninterrupted run.
pub fn walk_alone(index: u32, kind: &str) -> (String, String) {
    let alone = Home::new();
    let stdout =
        Command::new(WALK).args([&index.to_string(), kind]).current_dir(alone.root()).text();
    (stdout, alone.read("steps"))
}

pub fn assert_exact(grid: &Grid, job: u64, kind: &str, units: u32) {
    grid.gleaner(&format!("results {job} --out out{job}")).text();
    let rows: Vec<Value> = grid.rows(job);
    assert_eq!(rows.len(), units as usize);
    for (row, index) in rows.iter().zip(1..) {
        let (stdout, steps) = walk_alone(index, kind);
        assert!(
            row["index"] == index && row["state"] == "done" && row["stdout"] == stdout,
            "{row}"
        );
        assert_eq!(grid.read(&format!("out{job}/{index}/steps")), steps);
    }
}
