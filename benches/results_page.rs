//! What a job's page costs with a million rows, and what it costs the workers beside it.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/system/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use gleaner_protocol::work::{Event, Lease};
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Streams;
use serde_json::json;
use support::{FakeWorker, Grid};

const ROWS: usize = 1_000_000;
const QUIET: Duration = Duration::from_secs(10);
const BETWEEN_LEASES: Duration = Duration::from_millis(20);
const VIEWS: [(&str, &str); 4] = [
    ("the page as it opens", "1"),
    ("sorted and filtered", "1?sort=energy&where=a%3C900"),
    ("the next page of that", "1?sort=energy&where=a%3C900&from=15"),
    ("its best 100,000 rows as CSV", "1/downloads/results.csv?sort=energy&limit=100000"),
];

fn finished(lease: &Lease) -> Event {
    let (mut streams, index) = (Streams::default(), lease.index.0 as f64);
    streams.stdout.head =
        json!({ "energy": index.sin(), "steps": index % 97.0 }).to_string().into();
    let ending = Ending::Finished { outputs: Vec::new() };
    Event { streams: Some(streams), ..FakeWorker::ended(lease, ending, Span::from_secs(1)) }
}

/// Leases and finishes single units until `is_over`, and prints how long the leases took.
async fn lease_beside(what: &str, worker: &mut FakeWorker, is_over: impl Fn() -> bool) {
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || !is_over() {
        let asked = Instant::now();
        let leases = worker.next_leases(1, None).await;
        times.push(asked.elapsed().as_secs_f64() * 1000.0);
        worker.report(vec![finished(&leases[0].1)]).await.unwrap();
        tokio::time::sleep(BETWEEN_LEASES).await;
    }
    times.sort_by(f64::total_cmp);
    let [median, nearly_all, most] = [50, 99, 100].map(|it| times[(times.len() - 1) * it / 100]);
    println!(
        "{what:30} {:7.2} {median:8.1} {nearly_all:6.1} {most:8.1}",
        began.elapsed().as_secs_f64()
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let _ = gleaner_transport::client::cryptography().install_default();
    let grid = Grid::local();
    let sweep = json!({ "grid": { "a": format!("1-{}", ROWS / 1000), "b": "1-1000" } });
    grid.submit_copies(1, &json!({ "command": ["true", "{a}", "{b}"], "split": sweep }));
    let mut worker = FakeWorker::at(&grid.url(), &grid.token()).await;
    while let leases @ [_, ..] = &worker.next_leases(1000, None).await[..] {
        worker.report(leases.iter().map(|(_, lease)| finished(lease)).collect()).await.unwrap();
    }
    grid.submit("1-1000000", "", "");

    println!("{ROWS} rows{:18} seconds   a lease, in ms: median, 99%, longest", "");
    let began = Instant::now();
    lease_beside("no page", &mut worker, || began.elapsed() > QUIET).await;
    for (what, path) in VIEWS {
        let (url, token) = (format!("{}/jobs/{path}", grid.url()), grid.token());
        let reader = std::thread::spawn(move || {
            let client =
                reqwest::blocking::Client::builder().no_proxy().timeout(None).build().unwrap();
            let read = || client.get(&url).bearer_auth(&token).send()?.error_for_status()?.text();
            while read().unwrap().contains("still being read") {}
        });
        lease_beside(what, &mut worker, || reader.is_finished()).await;
        reader.join().unwrap();
    }
    println!("The server's peak memory: {:.0} MiB", grid.server().peak_mebibytes());
}
