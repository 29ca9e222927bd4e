//! Units that lose their work make way, and are named.

use gleaner_protocol::work::{Event, Save, TimeOffer};
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;
use nix::sys::signal::Signal;
use serde_json::json;

use super::{finished, run_one};
use crate::support::{FakeWorker, Grid, Run, wait_until};
use crate::web::Visitor;

#[test]
fn hard_units_do_not_starve_the_rest() {
    let grid = Grid::new();
    let job = grid.submit("1-20", "(($1 > 2)) || exec sleep 9999", "");
    for done in [0, 18] {
        let mut worker = grid.worker(2);
        wait_until("the hard ones to run", || {
            let hard =
                |it: &serde_json::Value| it["index"].as_u64() <= Some(2) && it["outcome"].is_null();
            grid.attempts(job).into_iter().filter(hard).count() == 2
        });
        assert_eq!(grid.units(job, "done"), done);
        worker.signal(Signal::SIGTERM);
        worker.ended();
    }
    let status = grid.gleaner("status 1").text();
    assert!(status.contains("lost to yields: 0.0") && status.contains("1 (2 times, "), "{status}");
}

#[tokio::test]
async fn the_unit_that_has_lost_least_goes_first_and_the_worst_are_named() {
    let grid = Grid::new();
    let (mut worker, mut order) = (FakeWorker::new(&grid, "a").await, Vec::new());
    grid.submit("1-3", "true", "needs.cores = 1");
    for seconds in [3600, 600, 1, 1, 1200] {
        order.push(run_one(&mut worker, Ending::Yielded, seconds).await.1.index.0);
    }
    order.push(run_one(&mut worker, Ending::Yielded, 1798).await.1.index.0);
    assert_eq!(order, [1, 2, 3, 3, 3, 2]);
    let status = grid.ask("status 1");
    let losing = json!([
        { "index": 2, "times": 2, "seconds": 2398.0 },
        { "index": 3, "times": 3, "seconds": 1202.0 },
    ]);
    assert_eq!((&status["lost_core_hours"], &status["losing_units"]), (&json!(2.0), &losing));

    assert_eq!(run_one(&mut worker, finished(), 5).await.1.index.0, 3);
    assert_eq!(grid.ask("status 1")["losing_units"], json!([losing[0]]));
    let page = tokio::task::spawn_blocking(move || Visitor::admin(&grid).read("/jobs/1"));
    assert!(page.await.unwrap().contains("unit 2</a> (2 times, 39 min 58 s)"));
}

#[tokio::test]
async fn a_job_of_hard_units_stands_back_for_a_later_one() {
    let grid = Grid::new();
    let mut worker = FakeWorker::new(&grid, "a").await;
    let [hard, easy] = ["1", "1-2"].map(|range| grid.submit(range, "true", "") as i64);
    let mut order = vec![run_one(&mut worker, Ending::Yielded, 3600).await.0];
    for _ in 0..3 {
        order.push(run_one(&mut worker, finished(), 1).await.0);
    }
    assert_eq!(order, [hard, easy, easy, hard]);
}

#[tokio::test]
async fn a_unit_that_lost_its_work_goes_to_a_place_that_lasts() {
    let grid = Grid::new();
    let (mut node, mut pc) =
        (FakeWorker::new(&grid, "a").await, FakeWorker::at(&grid.url(), &grid.token()).await);
    node.sender.placeholder = Some("p1".parse().unwrap());
    let minutes = |left: u64| {
        Some(TimeOffer {
            left: Span::from_secs(60 * left),
            longest: Span::from_secs(7200),
            usual: Span::from_secs(1800),
        })
    };
    grid.submit("1", "true", "");
    run_one(&mut node, Ending::Yielded, 1800).await;
    assert!(node.next_leases(1, minutes(20)).await.is_empty());
    let (_, lease) = node.next_leases(1, minutes(40)).await.pop().unwrap();

    assert!(pc.next_leases(1, None).await.is_empty());
    let yielded = FakeWorker::ended(&lease, Ending::Yielded, Span::from_secs(60));
    node.report(vec![yielded]).await.unwrap();
    assert!(node.next_leases(1, minutes(120)).await.is_empty());
    assert_eq!(pc.next_leases(1, None).await.len(), 1);
}

#[tokio::test]
async fn the_time_left_for_long_units_goes_by_their_whole_time_and_how_many_run() {
    let grid = Grid::new();
    let mut worker = FakeWorker::new(&grid, "a").await;
    grid.job("0-1000", "true", "checkpoint.files = ['state']");
    grid.ask("submit job.toml");
    let (lease, time) = (worker.next_leases(1, None).await.remove(0).1, Span::from_secs(1800));
    let save = Some(Save { sequence: 1, time, contents: Default::default() });
    let yielded = Event { save, ..FakeWorker::ended(&lease, Ending::Yielded, time) };
    worker.report(vec![yielded]).await.unwrap();
    let (_, resumed) = run_one(&mut worker, finished(), 1800).await;
    assert_eq!(resumed.index, lease.index);

    assert_eq!(worker.next_leases(50, None).await.len(), 50);
    assert_eq!(grid.ask("status 1")["seconds_left"].as_f64().unwrap().round(), 20.0 * 3600.0);
}
