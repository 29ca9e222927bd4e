//! Work that is lost without a failure shows in `status` and on the page, with the fix.

use nix::sys::signal::Signal;

use crate::support::{Grid, Run, wait_until};

#[track_caller]
fn wait_for_warning(grid: &Grid, words: &str) {
    wait_until("the warning", || grid.gleaner("status 1").text().contains(words));
    let header = format!("Authorization: Bearer {}", grid.token());
    assert!(grid.http("GET /jobs/1", &header, "").1.contains(words));
}

#[test]
fn a_save_that_outlasts_the_grace_is_shown() {
    let mut grid = Grid::new();
    grid.grace = "200ms";
    let mut worker = grid.worker(1);
    grid.submit("1", "trap '' TERM; touch $TEST/began; sleep 999", "checkpoint.files = ['state']");
    wait_until("the unit", || grid.path("began").exists());
    worker.signal(Signal::SIGTERM);
    worker.ended();
    wait_for_warning(&grid, "1 was killed before it had saved");
}

#[test]
fn a_name_that_matches_nothing_and_copies_that_fail_are_shown_until_a_copy_works() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = "step() { until [[ -e $TEST/$1 ]]; do sleep 0.05; done; }\n\
                  step 1; mkdir new; touch new/$'\\377'; mv new state\n\
                  step 2; mv state/* state/fine; sleep 999";
    grid.submit("1", script, "checkpoint = { files = ['state'], copy_every = '200ms' }");
    wait_for_warning(&grid, "when its checkpoint was due");
    grid.write("1", "");
    wait_for_warning(&grid, "is not UTF-8");
    grid.write("2", "");
    wait_until("no warning", || grid.ask("status 1")["warnings"] == serde_json::json!([]));
}

#[test]
fn a_value_that_is_no_wildcard_costs_no_result_when_its_pattern_matches_nothing() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let job = "command = ['touch', 'other']\nsplit.grid.x = ['a[b']\noutputs = ['out-{x}-*']";
    grid.write("job.toml", job);
    grid.gleaner("submit job.toml").text();
    assert_eq!(grid.finish(1)[0]["outputs"][0]["path"], "other");
    wait_for_warning(&grid, "out-a[b-*");
}
