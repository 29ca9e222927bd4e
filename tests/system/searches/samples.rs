//! `--sample`.

use std::collections::BTreeSet;

use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::split::Branching;
use serde_json::{Value, json};

use super::{UNSATISFIABLE, finished, run_one};
use crate::support::{FakeWorker, Grid, Home, Run};

#[test]
fn a_run_samples_grows_its_sample_and_then_does_each_other_unit_once() {
    let home = Home::new();
    home.job("101-160,1-40:2", "echo $1 >>$TEST/ran", "");
    let ran = || Vec::from_iter(home.read("ran").lines().map(|it| it.parse::<u32>().unwrap()));
    let status = home.gleaner("run job.toml --sample 12 --json").json();
    assert!(status["state"] == "paused" && status["estimate"]["units"] == 12, "{status}");
    assert_eq!(home.read("results/results.csv").lines().count(), 13);
    assert!(ran().iter().any(|index| !(101..=112).contains(index)), "{:?}", ran());

    for (size, count) in [(12, 12), (20, 20)] {
        let said = home.gleaner(&format!("run job.toml --sample {size}")).ran();
        assert!(said.code == Some(0) && said.stderr.contains("core-hours in all"), "{said:?}");
        assert_eq!(ran().len(), count);
    }
    assert_eq!(home.gleaner("run job.toml --json").json()["units"]["done"], 80);
    assert_eq!((ran().len(), BTreeSet::from_iter(ran()).len()), (80, 80));
}

#[test]
fn a_sample_that_has_all_failed_can_be_tried_again() {
    let home = Home::new();
    home.job("1-1000", "test -e $TEST/mended", "retries = 0");
    for _ in 0..2 {
        assert_eq!(home.gleaner("run job.toml --sample 50").ran().code, Some(1));
    }
    home.write("mended", "");
    let status = home.gleaner("run job.toml --sample 50 --retry --json").json();
    assert!(status["units"]["done"] == 50 && status["state"] == "paused", "{status}");
}

#[tokio::test]
async fn the_estimate_counts_kept_time_and_the_time_left_follows_it() {
    let grid = Grid::new();
    let mut worker = FakeWorker::new(&grid, "a").await;
    grid.job("1-1000000", "true", "");
    grid.ask("submit job.toml --sample 10");
    run_one(&mut worker, Ending::Yielded, 36_000).await;
    grid.ask("pause 1");
    assert_eq!(grid.ask("resume 1")["sample"], 10);
    for _ in 0..10 {
        assert_eq!(grid.ask("status 1")["estimate"], json!(null));
        run_one(&mut worker, finished(), 3600).await;
    }
    assert!(worker.next_leases(1, None).await.is_empty());
    let waited = grid.gleaner("wait 1 --json").ran();
    let estimate = &serde_json::from_str::<Value>(&waited.stdout).unwrap()["estimate"];
    assert!(estimate["core_hours"] == 1e6 && estimate["doubts"] == json!([]), "{estimate}");
    assert_eq!((waited.code, grid.rows(1).len()), (Some(1), 10));
    let tiles = grid.api("GET", "jobs/1/map", "").1;
    let done = tiles.as_array().unwrap().iter().map(|it| it["units"]["done"].as_u64().unwrap());
    assert_eq!(done.sum::<u64>(), 10);

    grid.ask("resume 1");
    assert_eq!(worker.next_leases(100, None).await.len(), 100);
    // Half of the time has been lost.
    assert_eq!(grid.ask("status 1")["seconds_left"].as_f64().unwrap().round(), 999_990.0 * 72.0);
    grid.gleaner("resume 1 --sample 20").is_refused("it has gone on");
}

#[tokio::test]
async fn a_cube_costs_what_its_parts_do_and_one_that_dominates_is_doubted() {
    let grid = Grid::new();
    let mut worker = FakeWorker::new(&grid, "a").await;
    grid.write("f.cnf", UNSATISFIABLE);
    let cubes = "cnf = 'f.cnf', variables = [1, 2, 3, 4, 5, 6], resplit_after = '1h'";
    grid.write("job.toml", format!("command = ['a', '{{cnf}}']\nsplit.cubes = {{ {cubes} }}"));
    grid.ask("submit job.toml --sample 16");
    let branching = Branching([7, 0, 0, 0, 0, 0, 0]);
    let (_, hard) = run_one(&mut worker, Ending::Split { branching }, 3600).await;
    for seconds in [[0; 15].as_slice(), &[1800; 2]].concat() {
        run_one(&mut worker, finished(), seconds).await;
    }
    let status = grid.ask("status 1");
    assert_eq!(
        status["estimate"]["heaviest"][0],
        json!({ "index": hard.index, "core_hours": 2.0 })
    );
    assert_eq!(status["estimate"]["core_hours"], 8.0);
    assert!(grid.gleaner("status 1").text().contains("warning: a few units dominate: 100%"));
}

#[test]
fn a_sample_of_everything_is_the_job_and_an_open_job_has_none() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    grid.gleaner("submit --wait --sample 9 --range 1-3 -- true").text();
    let status = grid.ask("status 1");
    assert!(status["state"] == "done" && status["estimate"]["low"] == status["estimate"]["high"]);
    grid.gleaner("submit --wait --sample 2 --range 1-3 -- true").text();
    assert_eq!(grid.gleaner("submit --wait --sample 2 --range 1-3 -- false").ran().code, Some(1));
    assert!(grid.gleaner("status 3").text().contains("2 units of the sample did not finish"));

    grid.write("job.toml", "command = ['true']\nsplit.open = true");
    grid.gleaner("submit job.toml --sample 2").is_refused("no fixed set of units");
    assert_eq!(grid.ask("status").as_array().unwrap().len(), 3);
}
