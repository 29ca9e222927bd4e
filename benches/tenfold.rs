//! What ten times the size costs. Time that grows no faster than the work gives a ratio of at most 10.
//! Where the size is only that of bystanders, the ratio should be near 1.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::time::Instant;

use gleaner_protocol::cluster::{ClusterReport, PlaceholderPhase, Profile};
use gleaner_protocol::work::{Event, Lease, Save};
use gleaner_workunits::files::SmallFile;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{Digest, Name, Span, StoredFile};
use serde_json::{Map, Value, json};
use support::{FakeWorker, Grid, Run};

fn file(path: &str, content: &str) -> StoredFile {
    let (sha256, size) = (Digest::of(content), content.len() as u64);
    StoredFile { path: path.parse().unwrap(), sha256, size, executable: false }
}

fn finished(lease: &Lease) -> Event {
    let content = lease.attempt.to_string();
    let ending = Ending::Finished { outputs: vec![file("out", &content)] };
    let small_outputs = vec![SmallFile(content.into())];
    Event { small_outputs, ..FakeWorker::ended(lease, ending, Span::ZERO) }
}

async fn finish_all(grid: &Grid, cores: u32) {
    let mut worker = FakeWorker::at(&grid.url(), &grid.token()).await;
    while let leases @ [_, ..] = &worker.next_leases(cores, None).await[..] {
        worker.report(leases.iter().map(|(_, lease)| finished(lease)).collect()).await.unwrap();
    }
}

/// Each of these gives the instant at which the part that counts began.
async fn small_jobs(grid: &Grid, count: usize) -> Instant {
    grid.ask("project set default --quota 100GiB");
    grid.submit_copies(count, &json!({"command": ["true"], "split": {"range": "1"}}));
    let began = Instant::now();
    finish_all(grid, 8).await;
    began
}

async fn reading(grid: &Grid, units: usize, command: &str) -> Instant {
    grid.submit(&format!("1-{units}"), "", "outputs = ['out']");
    finish_all(grid, 1000).await;
    let began = Instant::now();
    grid.gleaner(command).text();
    began
}

fn wide_job(grid: &Grid, columns: usize) -> Instant {
    grid.api("POST", "jobs", json!({"command": ["true"], "split": {"open": true}}).to_string());
    let add = |units: Vec<Value>| {
        let (status, answer) =
            grid.api("POST", "jobs/1/units", json!({"units": units}).to_string());
        assert!(status < 300, "{answer}");
    };
    add(vec![
        json!({"params": Map::from_iter((0..columns).map(|it| (format!("c{it}"), json!(1))))}),
    ]);
    let began = Instant::now();
    add(vec![json!({"params": {"c99": 2}}); 10_000]);
    began
}

/// One file of the checkpoint changes, twenty times.
async fn many_files(grid: &Grid, count: usize) -> Instant {
    grid.submit("1", "", "checkpoint.files = ['.']");
    let worker = FakeWorker::at(&grid.url(), &grid.token()).await;
    let (attempt, mut began) = (worker.lease().await[0].attempt, Instant::now());
    let upload = |path: usize, content: String| {
        grid.api("PUT", &format!("blobs/{}", Digest::of(&content)), &content);
        file(&format!("f{path:05}"), &content)
    };
    let mut files = Vec::from_iter((0..count).map(|it| upload(it, it.to_string())));
    for sequence in 1..=21 {
        files[0] = upload(0, format!("version {sequence}"));
        let save = Save { sequence, time: Span::ZERO, contents: files.clone().into() };
        worker.report(vec![Event { save: Some(save), ..Event::started(attempt) }]).await.unwrap();
        began = if sequence == 1 { Instant::now() } else { began };
    }
    began
}

/// Ten polls.
async fn polls(grid: &Grid, units: usize) -> Instant {
    grid.submit("1-1000000", "", "");
    let (mut worker, mut placeholders) = (FakeWorker::new(grid, "a").await, Vec::new());
    for node in 0..units / 100 {
        let tag: Name = format!("p{node}").parse().unwrap();
        placeholders.push((tag.clone(), PlaceholderPhase::Live));
        (worker.sender.worker, worker.sender.placeholder) =
            (gleaner_workunits::WorkerId::random(), Some(tag));
        worker.next_leases(100, None).await;
    }
    let (projects, profile) = (vec![Name::default_project()], Profile::default());
    let report =
        ClusterReport { projects, profile, placeholders: placeholders.into_iter().collect() };
    let began = Instant::now();
    for _ in 0..10 {
        worker.client.demand(&report).await.unwrap();
    }
    began
}

async fn compare(what: &str, usual: usize, work: impl AsyncFn(&Grid, usize) -> Instant) {
    let mut figures = Vec::new();
    for size in [usual, 10 * usual] {
        let grid = Grid::local();
        figures.push((
            work(&grid, size).await.elapsed().as_secs_f64(),
            grid.server().peak_mebibytes(),
        ));
    }
    let [(time, memory), (more_time, more_memory)] = figures[..] else { return };
    let ratio = more_time / time;
    println!(
        "{what:44} {usual:6} {time:7.3} {more_time:7.3} {ratio:6.1} {memory:5.0} {more_memory:5.0}"
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!("{:44} {:>6} {:>15} {:>6} {:>11}", "", "N", "seconds", "ratio", "server MiB");
    compare("lease and finish N jobs, under a quota", 1000, small_jobs).await;
    compare("`logs` of N units", 20_000, async |grid, n| reading(grid, n, "logs 1").await).await;
    let download = async |grid: &Grid, n| reading(grid, n, "results 1 --out out").await;
    compare("`results --out` of N small outputs", 5000, download).await;
    compare("add 10,000 units to a job of N columns", 100, async |grid, n| wide_job(grid, n)).await;
    compare("20 checkpoints of N files, of which 1 changes", 500, many_files).await;
    compare("10 polls beside N running units", 10_000, polls).await;
}
