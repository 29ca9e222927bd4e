//! On a real Slurm, with the scavenger as the user `grid` and owners as `owner`.

mod crashes;
mod cron;
mod forecast;
mod owners;
mod results;

use std::process::Command;

use crate::support::{Home, Run, Testbed};

const WALK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/programs/walk");

/// The three kinds of checkpointing program, each with the keys of its job file.
const WALKS: [(&str, &str); 3] = [
    ("term", "checkpoint.files = ['state']"),
    ("usr1", "checkpoint = { files = ['state'], signal = 'USR1', signal_to = 'main' }"),
    ("append", "outputs = ['steps']\ncheckpoint.copy_every = '300ms'"),
];

/// Its units do not end while the file `gate` exists.
fn submit_walk(bed: &Testbed, (kind, keys): (&str, &str), units: u32, step: f64) -> u64 {
    bed.write("walk", std::fs::read(WALK).unwrap());
    let gate = bed.path("gate");
    let job = format!(
        "command = ['./walk', '{{index}}', '{kind}']\nsplit.range = '1-{units}'\n\
         env = {{ STEP = '{step}', GATE = {gate:?} }}\n{keys}"
    );
    bed.write("walk.toml", job);
    bed.ask("submit walk.toml")["id"].as_u64().unwrap()
}

/// Compares each unit's output, and its output file, with those of an uninterrupted run.
fn assert_exact(bed: &Testbed, job: u64, kind: &str, units: u32) {
    bed.gleaner(&format!("results {job} --out out{job}")).text();
    let rows = bed.rows(job);
    assert_eq!(rows.len(), units as usize);
    for (row, index) in rows.iter().zip(1..) {
        let alone = Home::new();
        let mut walk = Command::new(WALK);
        let expected = walk.args([&index.to_string(), kind]).current_dir(alone.root()).text();
        assert!(
            row["index"] == index && row["state"] == "done" && row["stdout"] == expected,
            "{row}"
        );
        assert_eq!(bed.read(&format!("out{job}/{index}/steps")), alone.read("steps"));
    }
}
