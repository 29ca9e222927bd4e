//! Who gets a worker, shown with a worker that only says how long its units took.

use gleaner_protocol::work::{Event, Lease, Save, TimeOffer};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{JobId, Span};
use serde_json::json;

use super::column;
use crate::support::{FakeWorker, Grid, Run, wait_until};

fn ended(lease: &Lease, ending: Ending, seconds: u64) -> Event {
    FakeWorker::ended(lease, ending, Span::from_secs(seconds))
}

fn finished(lease: &Lease, seconds: u64) -> Event {
    ended(lease, Ending::Finished { outputs: Vec::new() }, seconds)
}

#[tokio::test]
async fn weights_of_three_and_one_give_core_time_in_that_ratio() {
    let grid = Grid::new();
    grid.ask("project add heavy --weight 3");
    grid.ask("project add light");
    // Neither going first nor priority counts between projects.
    grid.submit("1-100000", "true", "project = 'light'\npriority = 9");
    grid.submit("1-100000", "true", "project = 'heavy'");
    let (mut worker, mut used) = (FakeWorker::new(&grid, "a").await, [0, 0]);
    for _ in 0..40 {
        let mut events = Vec::new();
        for (JobId(job), lease) in worker.next_leases(8, None).await {
            let seconds = if job == 1 { 700 } else { 300 };
            used[job as usize - 1] += seconds;
            events.push(finished(&lease, seconds));
        }
        worker.report(events).await.unwrap();
    }
    let ratio = used[1] as f64 / used[0] as f64;
    assert!((2.7..3.3).contains(&ratio), "{used:?}");
    let hours = grid.ask("project list")[1]["recent_core_hours"].as_f64().unwrap();
    assert!((hours * 3600.0 / used[1] as f64 - 1.0).abs() < 0.01, "{hours}");

    grid.ask("pause 2");
    assert!(worker.next_leases(8, None).await.iter().map(|it| it.0).eq([JobId(1); 8]));
    grid.gleaner("project add light").is_refused("exists already");
    grid.gleaner("project set light --weight 0").is_refused("weight: it must be from");
    assert_eq!(grid.ask("project set light --weight 2.5")["weight"], 2.5);
}

#[tokio::test]
async fn jobs_with_different_needs_keep_their_order_and_none_goes_where_it_cannot_run() {
    let grid = Grid::new();
    let mut worker = FakeWorker::new(&grid, "a").await;
    let long_list = Vec::from_iter((0..100).map(|n| format!("software-with-a-long-name-{n}")));
    grid.submit("1", "true", "needs.cores = 2");
    grid.submit("1", "true", "priority = 9\nneeds.provides = ['licence']");
    grid.submit("1", "true", &format!("priority = 9\nneeds.provides = {long_list:?}"));
    grid.submit("1", "true", "");
    grid.submit("1", "true", "priority = 1\nneeds.clusters = ['a']");
    grid.submit("1", "true", "needs.cores = 2");
    assert!(worker.next_leases(64, None).await.iter().map(|it| it.0).eq([5, 1, 4, 6].map(JobId)));
}

#[tokio::test]
async fn a_job_runs_behind_more_than_can_compete_for_a_worker() {
    let grid = Grid::new();
    let job =
        json!({"command": ["true"], "split": {"range": "1"}, "needs": {"provides": ["licence"]}});
    grid.submit_copies(10_000, &job);
    grid.submit("1", "true", "");
    let leases = FakeWorker::new(&grid, "a").await.next_leases(1, None).await;
    assert!(leases.iter().map(|it| it.0).eq([JobId(10_001)]));
}

#[tokio::test]
async fn jobs_beyond_the_first_few_keep_their_order_and_their_projects_turn() {
    let grid = Grid::new();
    let job = |more: &str| {
        let job = format!(r#"{{"command": ["true"], "split": {{"range": "1"}}, {more}}}"#);
        serde_json::from_str::<serde_json::Value>(&job).unwrap()
    };
    grid.ask("project add other");
    grid.submit_copies(100, &job(r#""needs": {"expected_time": "8min"}"#));
    grid.submit_copies(1, &job(r#""needs": {"expected_time": "5min"}"#));
    grid.submit("1-999", "true", "project = 'other'");
    let left = Some(TimeOffer {
        left: Span::from_secs(400),
        longest: Span::from_secs(9999),
        usual: Span::from_secs(1800),
    });
    let mut worker = FakeWorker::new(&grid, "a").await;
    let jobs = |leases: Vec<(JobId, Lease)>| Vec::from_iter(leases.iter().map(|it| it.0.0));
    assert!(jobs(worker.next_leases(2, left).await).contains(&101), "those before it are too long");

    grid.ask("cancel 102");
    grid.submit_copies(1, &job(r#""priority": 1"#));
    let expected = Vec::from_iter([103].into_iter().chain(1..=101));
    assert_eq!(jobs(worker.next_leases(200, None).await), expected);
}

#[tokio::test]
async fn priority_goes_first_and_then_units_with_a_checkpoint() {
    let grid = Grid::new();
    for priority in [0, 0, 1] {
        grid.submit("1-2", "true", &format!("priority = {priority}\ncheckpoint.files = ['state']"));
    }
    let mut worker = FakeWorker::new(&grid, "a").await;
    let order =
        |leases: &[(JobId, Lease)]| Vec::from_iter(leases.iter().map(|it| (it.0.0, it.1.index.0)));
    let leases = worker.next_leases(6, None).await;
    assert_eq!(order(&leases), [(3, 1), (3, 2), (1, 1), (1, 2), (2, 1), (2, 2)]);
    let mut events = Vec::from_iter(leases.iter().map(|it| ended(&it.1, Ending::Yielded, 1)));
    events[5].save =
        Some(Save { sequence: 1, time: Span::from_secs(1), contents: Default::default() });
    worker.report(events).await.unwrap();
    assert_eq!(order(&worker.next_leases(3, None).await), [(3, 1), (3, 2), (2, 2)]);
}

#[tokio::test]
async fn a_unit_that_cannot_checkpoint_goes_only_where_its_measured_time_is_left() {
    let grid = Grid::new();
    grid.submit("1-9", "true", "needs.time_limit = '15min'");
    let mut worker = FakeWorker::new(&grid, "a").await;
    let left = |minutes: u64| {
        Some(TimeOffer {
            left: Span::from_secs(60 * minutes),
            longest: Span::from_secs(9999),
            usual: Span::from_secs(1800),
        })
    };
    let leases = worker.next_leases(2, left(5)).await;
    worker
        .report(vec![finished(&leases[0].1, 600), ended(&leases[1].1, Ending::Yielded, 500)])
        .await
        .unwrap();
    assert!(worker.next_leases(1, left(9)).await.is_empty());
    // What the yield lost is not taken off its limit.
    let (_, again) = &worker.next_leases(8, left(11)).await[7];
    assert_eq!((again.index, again.time_left), (leases[1].1.index, Some(Span::from_secs(900))));
}

#[tokio::test]
async fn a_placeholder_that_was_made_for_long_units_gets_them_first() {
    let grid = Grid::new();
    for time in ["1min", "20min", "1h"] {
        grid.submit("1-2", "true", &format!("needs.expected_time = '{time}'"));
    }
    let mut worker = FakeWorker::new(&grid, "a").await;
    let [left, longest, usual] = [3660, 9999, 1800].map(Span::from_secs);
    let leases = worker.next_leases(5, Some(TimeOffer { left, longest, usual })).await;
    assert_eq!(Vec::from_iter(leases.iter().map(|it| it.0.0)), [3, 3, 1, 1, 2]);
}

#[tokio::test]
async fn a_result_that_comes_after_the_end_of_its_job_is_kept() {
    let grid = Grid::new();
    let job = grid.submit("1-9", "true", "stop_when.exit_code = 0");
    let mut worker = FakeWorker::new(&grid, "a").await;
    for (_, lease) in worker.next_leases(2, None).await {
        worker.report(vec![finished(&lease, 1)]).await.unwrap();
    }
    assert_eq!(column(&grid.rows(job), "index"), json!([1, 2]));
    assert!(grid.ask("status 1")["stopped_by"] == 1 && grid.units(job, "cancelled") == 7);
}

#[test]
fn units_that_wait_behind_a_long_one_move_to_an_idle_worker() {
    let grid = Grid::new();
    let _first = grid.worker(1);
    let job = grid.submit("1-200", "(($1 != 190)) || { touch $TEST/stuck; exec sleep 9999; }", "");
    wait_until("the long unit", || grid.path("stuck").exists());
    let _second = grid.worker(1);
    wait_until("all the others", || grid.units(job, "done") == 199);
    assert!(grid.rows(job).iter().all(|row| row["attempts"] == 1));
}
