//! Going on after `stop_when`, single units, and results as a table.

use gleaner_protocol::work::{Event, Save};
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;
use serde_json::json;

use super::{finished, run_one};
use crate::jobs::{column, submit};
use crate::support::{FakeWorker, Grid, Run, wait_until};

#[test]
fn resume_finds_the_next_unit_that_meets_stop_when() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = "sleep 0.3; (($1 % 2)) || [[ -e $TEST/mended ]] || echo found";
    let job = grid.submit("1-5", script, "stop_when.stdout = 'found'");
    let stopper = || grid.ask("wait 1")["stopped_by"].clone();
    assert_eq!(stopper(), 2);
    grid.gleaner("retry 1 --unit 1").is_refused("`gleaner resume` continues it");
    grid.ask("resume 1");
    assert_eq!(stopper(), 4);
    grid.write("mended", "");
    grid.ask("retry 1 --unit 4");
    assert_eq!(stopper(), json!(null));
    assert_eq!(column(&grid.rows(job), "stdout"), json!(["", "found\n", "", "", ""]));
    grid.gleaner("resume 1").is_refused("it is done");
}

#[test]
fn single_units_are_cancelled_and_run_again() {
    let grid = Grid::new();
    let script = "(($1 != 2)) || [[ -e $TEST/mended ]] || exec sleep 9999; echo $RANDOM$$";
    let job = grid.submit("1-5", script, "");
    grid.gleaner("cancel 1 --unit 4 --unit 9").is_refused("no unit 9");
    assert_eq!(grid.ask("cancel 1 --unit 4")["units"]["cancelled"], 1);
    let _worker = grid.worker(1);
    wait_until("the hard one", || grid.attempts(job).iter().any(|it| it["index"] == 2));
    grid.gleaner("cancel 1 --unit 1").is_refused("its result stays");
    grid.ask("cancel 1 --unit 2");
    let counts =
        json!({ "total": 5, "waiting": 0, "running": 0, "done": 3, "failed": 0, "cancelled": 2 });
    assert_eq!(grid.ask("wait 1")["units"], counts);
    let before = grid.rows(job);
    assert_eq!(column(&before, "index"), json!([1, 3, 5]));

    grid.write("mended", "");
    grid.ask("retry 1 --unit 1 --unit 2,4");
    let after = grid.finish(job);
    assert_eq!(column(&after, "attempts"), json!([2, 2, 1, 1, 1]));
    assert!(after[0]["stdout"] != before[0]["stdout"] && after[2] == before[1]);
    assert!(grid.gleaner("status 1").text().contains("admin: retried units 1, 2, 4"));
}

#[tokio::test]
async fn all_that_a_node_computed_runs_again_and_its_late_word_counts_for_nothing() {
    let grid = Grid::new();
    let (mut bad, mut good) =
        (FakeWorker::new(&grid, "a").await, FakeWorker::new(&grid, "b").await);
    (bad.sender.node, good.sender.node) = ("bad".into(), "good".into());
    let job = grid.submit("1-5", "true", "checkpoint.files = ['state']");
    run_one(&mut bad, finished(), 0).await;
    // Unit 2 is finished elsewhere, from this node's checkpoint. Unit 3 only passes through.
    let (_, lease) = bad.next_leases(1, None).await.pop().unwrap();
    let save = Some(Save { sequence: 1, time: Span::from_secs(5), contents: Default::default() });
    let yielded = FakeWorker::ended(&lease, Ending::Yielded, Span::from_secs(5));
    bad.report(vec![Event { save, ..yielded }]).await.unwrap();
    grid.ask("cancel 1 --unit 2");
    grid.ask("retry 1 --unit 2");
    assert!(run_one(&mut good, finished(), 1).await.1.checkpoint.is_some());
    run_one(&mut bad, Ending::Returned, 0).await;
    run_one(&mut good, finished(), 1).await;
    // The server takes unit 4 back, though its result may still come, and unit 5 is at work.
    let (_, silent) = bad.next_leases(1, None).await.pop().unwrap();
    bad.next_leases(0, None).await;
    good.next_leases(1, None).await;
    let (_, running) = bad.next_leases(1, None).await.pop().unwrap();
    good.next_leases(0, None).await;

    grid.gleaner("retry 1 --node bda").is_refused("never run on a node \"bda\"");
    assert_eq!(grid.ask("retry 1 --node bad")["units"]["running"], 0);
    for lease in [silent, running] {
        bad.finish(&lease, "wrong", &[]).await.unwrap();
    }
    assert_eq!(column(&grid.rows(job), "index"), json!([3]));
    for index in [1, 2, 4, 5] {
        let (_, lease) = run_one(&mut good, finished(), 1).await;
        assert_eq!((lease.index.0, lease.checkpoint), (index, None));
    }
    assert_eq!(grid.ask("retry 1 --node bad")["units"]["done"], 5);
}

#[test]
fn a_jobs_results_are_the_table_of_another() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = r#"test {index} -lt 2 && echo "{\"y\": 1}" || ! head -c 500K /dev/urandom"#;
    let first = format!("command = ['sh', '-c', '{script}']\nretries = 0");
    grid.finish(submit(
        &grid,
        &format!("{first}\nsplit.grid = {{ x = ['a', 'b', '-3 1', '=1'] }}"),
    ));
    for (job, format) in [(1, "csv"), (1, "jsonl"), (2, "csv")] {
        let state = if job == 1 { "failed" } else { "done" };
        grid.write(
            "t",
            grid.gleaner(&format!("results {job} --state {state} --format {format}")).text(),
        );
        let next = submit(&grid, "command = ['echo', '{index}', '{x}']\nsplit.table = 't'");
        assert_eq!(column(&grid.finish(next), "stdout"), json!(["2 -3 1\n", "3 =1\n"]));
    }
    assert!(grid.gleaner("results 4").text().starts_with("index,params.index,x,state,"));
}
