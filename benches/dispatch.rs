//! How fast units go through Gleaner, beside `xargs`, and what size costs the server.
//!
//! `GLEANER_PARTS` names the parts to run, from `PARTS`.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use gleaner_protocol::work::Event;
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;
use support::{FakeWorker, Grid, Run};
use tokio::task::JoinSet;
use tokio::time::sleep;

const PARTS: &str = "units bystanders server postgres latency workers growth";
const UNITS: u32 = 20_000;
const ROUNDS: usize = 3;
const FEEDERS: u32 = 4;
const BATCH: u32 = 500;
const WORKERS: u32 = 5000;
const BYSTANDERS: usize = 10_000;

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn median(times: usize, mut measure: impl FnMut() -> f64) -> f64 {
    let mut values = Vec::from_iter((0..times).map(|_| measure()));
    values.sort_by(f64::total_cmp);
    values[times / 2]
}

fn rate_of_xargs(grid: &Grid, arguments: &str) -> f64 {
    let line = format!("seq {UNITS} | xargs -P2 {arguments}");
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &line]).current_dir(grid.root()).env_clear().env("LC_ALL", "C");
    f64::from(UNITS) / seconds(|| drop(shell.text()))
}

fn xargs(grid: &Grid) -> f64 {
    rate_of_xargs(grid, "-n1 /bin/true")
}

/// With the server's own default, in place of the tests' short leases.
fn with_usual_leases(mut grid: Grid) -> Grid {
    grid.kill_server();
    grid.start_server_with("--lease-time 60s");
    grid
}

fn grid() -> Grid {
    with_usual_leases(Grid::local())
}

fn show(what: &str, rate: f64, yardstick: f64) {
    println!("{what:28} {rate:7.0} units/s  {:5.2} of xargs's {yardstick:.0}", rate / yardstick);
}

fn rate_of_job(grid: &Grid, script: &str, more: &str) -> f64 {
    let job = format!("command = ['/bin/sh', '-c', '{script}']\nsplit.range = '1-{UNITS}'\n{more}");
    grid.write("job.toml", job);
    f64::from(UNITS) / seconds(|| drop(grid.gleaner("submit --wait job.toml").text()))
}

fn units() {
    let kinds =
        [("true", "true", ""), ("echo x >out-N", "echo x >out-{index}", "outputs = ['out-*']")];
    for (for_xargs, script, more) in kinds {
        for _ in 0..ROUNDS {
            let grid = grid();
            let yardstick = rate_of_xargs(&grid, &format!("-IN /bin/sh -c '{for_xargs}'"));
            let _worker = grid.worker(2);
            show(for_xargs, rate_of_job(&grid, script, more), yardstick);
        }
    }
}

fn bystanders() {
    let job =
        json!({"command": ["true"], "split": {"range": "1"}, "needs": {"provides": ["licence"]}});
    for _ in 0..ROUNDS {
        let grid = grid();
        let _worker = grid.worker(2);
        let alone = rate_of_job(&grid, "true", "");
        grid.submit_copies(BYSTANDERS, &job);
        let ratio = alone / rate_of_job(&grid, "true", "");
        println!("behind {BYSTANDERS} jobs that cannot run, a job takes {ratio:.2} times as long");
    }
}

fn finished(lease: &gleaner_protocol::work::Lease) -> Event {
    FakeWorker::ended(lease, Ending::Finished { outputs: Vec::new() }, Span::from_millis(1))
}

/// Has workers that run nothing finish so many units, and gives their rate.
async fn feed(replicas: &[&Grid], units: u32) -> f64 {
    let (began, mut feeders) = (Instant::now(), JoinSet::new());
    for grid in replicas.iter().cycle().take(FEEDERS as usize) {
        let mut worker = FakeWorker::at(&grid.url(), &grid.token()).await;
        feeders.spawn(async move {
            for _ in 0..units / FEEDERS / BATCH {
                let leases = worker.next_leases(BATCH, None).await;
                assert_eq!(leases.len(), BATCH as usize);
                worker
                    .report(leases.iter().map(|(_, lease)| finished(lease)).collect())
                    .await
                    .unwrap();
            }
        });
    }
    feeders.join_all().await;
    f64::from(units) / began.elapsed().as_secs_f64()
}

fn huge_job() -> Grid {
    let grid = grid();
    let time = seconds(|| drop(grid.gleaner("submit --range 1-100000000 -- /bin/true").text()));
    println!("100 million units accepted in {:.0} ms", 1e3 * time);
    grid
}

async fn server() {
    let grid = huge_job();
    for _ in 0..ROUNDS {
        let yardstick = xargs(&grid);
        show("the server alone", feed(&[&grid], 10 * UNITS).await, yardstick);
    }
    println!("the server's peak memory: {:.0} MiB", grid.server().peak_mebibytes());
}

/// The database shares the machine with the servers.
async fn postgres() {
    let (sqlite, first) = (grid(), with_usual_leases(Grid::new()));
    let second = with_usual_leases(first.replica());
    let rate_of_units = |replicas: &[&Grid]| {
        let _workers =
            Vec::from_iter(replicas.iter().map(|it| it.worker(2 / replicas.len() as u32)));
        rate_of_job(replicas[0], "true", "")
    };
    let stores: [(&str, &[&Grid]); 3] =
        [("SQLite", &[&sqlite]), ("PostgreSQL", &[&first]), ("two replicas", &[&first, &second])];
    for _ in 0..ROUNDS {
        let mut of_sqlite = None;
        for (name, replicas) in stores {
            let units = rate_of_units(replicas);
            replicas[0].gleaner(&format!("submit --range 1-{} -- /bin/true", 3 * UNITS)).text();
            let alone = feed(replicas, 3 * UNITS).await;
            let shares = of_sqlite.get_or_insert((units, alone));
            println!(
                "{name:14} sh -c true {units:5.0} units/s ({:.2}), the server alone {alone:5.0} ({:.2})",
                units / shares.0,
                alone / shares.1
            );
        }
    }
}

fn latency() {
    let grid = grid();
    let _worker = grid.worker(2);
    let time = median(101, || {
        // So that the worker is in its long poll again.
        std::thread::sleep(Duration::from_millis(100));
        seconds(|| drop(grid.gleaner("submit --wait --range 1 -- /bin/true").text()))
    });
    println!("from submit to the result of one unit: {:.1} ms", 1e3 * time);
}

/// Half of them hold a unit for two lease times, while the others wait in long polls.
async fn workers() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (grid, mut all) = (grid(), JoinSet::new());
    let end = Instant::now() + Duration::from_secs(130);
    for _ in 0..WORKERS {
        let mut worker = FakeWorker::at(&grid.url(), &grid.token()).await;
        let heart = FakeWorker {
            sender: worker.sender.clone(),
            ..FakeWorker::at(&grid.url(), &grid.token()).await
        };
        all.spawn(async move {
            while Instant::now() < end {
                heart.report(Vec::new()).await.unwrap();
                sleep(Duration::from_secs(5)).await;
            }
        });
        all.spawn(async move {
            while Instant::now() < end {
                if let Some(lease) = worker.await_lease().await {
                    sleep(end - Instant::now()).await;
                    worker.report(vec![finished(&lease)]).await.unwrap();
                }
            }
        });
    }
    grid.gleaner(&format!("submit --range 1-{} -- /bin/true", WORKERS / 2)).text();
    all.join_all().await;
    let (attempts, done) = (grid.attempts(1).len() as u64, grid.units(1, "done"));
    let lost = attempts - done + grid.read("server.log").matches("fell silent").count() as u64;
    println!(
        "{WORKERS} workers: {done} units done, {lost} leases lost, {:.0} MiB",
        grid.server().peak_mebibytes()
    );
}

async fn growth() {
    let (grid, bearer) =
        (huge_job(), |grid: &Grid| format!("Authorization: Bearer {}", grid.token()));
    for more in [1_000_000, 8_800_000] {
        feed(&[&grid], more).await;
        let (done, yardstick) = (grid.units(1, "done"), xargs(&grid));
        show(&format!("after {done} units"), feed(&[&grid], 10 * UNITS).await, yardstick);
        let status = median(51, || seconds(|| drop(grid.gleaner("status 1").text())));
        let page = median(51, || {
            seconds(|| assert_eq!(grid.http("GET /jobs/1", &bearer(&grid), "").0, 200))
        });
        let (memory, disk) = (
            grid.server().peak_mebibytes(),
            grid.path("data/gleaner.db").metadata().unwrap().len() >> 20,
        );
        println!(
            "  status {:.1} ms, job page {:.1} ms, {memory:.0} MiB of memory, {disk} MiB of disk",
            1e3 * status,
            1e3 * page
        );
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    for part in std::env::var("GLEANER_PARTS").unwrap_or(PARTS.into()).split_whitespace() {
        match part {
            "units" => units(),
            "bystanders" => bystanders(),
            "server" => server().await,
            "postgres" => postgres().await,
            "latency" => latency(),
            "workers" => workers().await,
            "growth" => growth().await,
            _ => panic!("the parts are: {PARTS}"),
        }
    }
}
