//! The server's peak memory while a table of a million rows, and a file of 2 GiB, go through it.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::time::Instant;

use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{Span, digest};
use support::{FakeWorker, Grid, Run};

const ROWS: usize = 1_000_000;
const FILE_BYTES: u64 = 2 << 30;

fn report(grid: &Grid, step: &str, began: &mut Instant) {
    let seconds = std::mem::replace(began, Instant::now()).elapsed().as_secs_f64();
    println!("{step:40} {seconds:7.1} s {:7.1} MiB", grid.server().peak_mebibytes());
}

/// A worker that runs nothing, so that the time is the server's.
async fn table() {
    let grid = Grid::local();
    let mut table = BufWriter::new(File::create(grid.path("table.csv")).unwrap());
    writeln!(table, "name;alpha;seed").unwrap();
    (0..ROWS).for_each(|row| writeln!(table, "sample {row};0.{row};{}", row * 7919).unwrap());
    drop(table);
    grid.write("job.toml", "command = ['echo', '{name}']\nsplit.table = 'table.csv'");
    let (mut worker, mut began) = (FakeWorker::new(&grid, "a").await, Instant::now());
    grid.gleaner("submit job.toml").text();
    report(&grid, "submit a table of a million rows", &mut began);

    while let leases @ [_, ..] = &worker.next_leases(1000, None).await[..] {
        let finish =
            |lease| FakeWorker::ended(lease, Ending::Finished { outputs: Vec::new() }, Span::ZERO);
        worker.report(leases.iter().map(|(_, lease)| finish(lease)).collect()).await.unwrap();
    }
    report(&grid, "lease and finish them all", &mut began);
    assert_eq!(grid.gleaner("results 1").text().lines().count(), ROWS + 1);
    report(&grid, "read the results", &mut began);
    grid.gleaner("results 1 --sort alpha --reverse --limit 10").text();
    report(&grid, "find the ten largest", &mut began);
    grid.write("table.csv", grid.read("table.csv") + "one more;0.5;1\n");
    assert_eq!(grid.ask("submit job.toml --update 1")["to_run"], 1);
    report(&grid, "update the job with one more row", &mut began);
}

fn file() {
    let grid = Grid::local();
    let noise = File::open("/dev/urandom").unwrap().take(FILE_BYTES);
    let mut input = File::create(grid.path("input")).unwrap();
    let (sum, _) = digest::copy(io::BufReader::new(noise), &mut input, || false).unwrap();
    let (_worker, mut began) = (grid.worker(1), Instant::now());
    grid.gleaner("submit --wait --range 1 --file input -- sha256sum input").text();
    assert_eq!(grid.rows(1)[0]["stdout"], format!("{sum}  input\n"));
    report(&grid, "send 2 GiB of noise to a worker", &mut began);
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!("{:40} {:>9} {:>11}", "", "took", "server peak");
    table().await;
    file();
}
