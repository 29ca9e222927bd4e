//! `pause`, `resume`, `retry`, `rerun` and `delete`.

use serde_json::json;

use super::{blobs, column, submit};
use crate::support::{Grid, Run, wait_until};

#[test]
fn a_pause_loses_no_work() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let wait = "touch $TEST/began-$1; until [[ -e $TEST/go ]]; do sleep 0.1; done";
    let saves = format!("trap 'trap \"\" TERM; echo half >state; exit 0' TERM; {wait}; cat state");
    let saving = grid.submit("1", &saves, "checkpoint.files = ['state']");
    let plain = grid.submit("2-3", wait, "");
    wait_until("both to run", || grid.path("began-1").exists() && grid.path("began-2").exists());
    for job in [plain, saving] {
        assert_eq!(grid.ask(&format!("pause {job}"))["state"], "paused");
    }
    wait_until("the first to save", || grid.units(saving, "running") == 0);
    grid.write("go", "");
    wait_until("the second to finish", || grid.units(plain, "done") == 1);
    assert!(grid.units(plain, "waiting") == 1 && grid.units(saving, "waiting") == 1);

    grid.ask("resume 1");
    assert_eq!(grid.finish(saving)[0]["stdout"], "half\n");
    assert!(!grid.path("began-3").exists());
    grid.ask("resume 2");
    assert_eq!(column(&grid.finish(plain), "attempts"), json!([1, 1]));
    grid.gleaner("pause 2").is_refused("it is done");
}

#[test]
fn retry_repeats_only_what_failed_and_the_cursor_shows_it_again() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let job = grid.submit("1-3", "(($1 != 2)) || [[ -e $TEST/mended ]]", "retries = 0");
    grid.finish(job);
    let cursor = grid.api("GET", "jobs/1/results", "").1["cursor"].clone();
    grid.write("mended", "");
    grid.ask("retry 1");
    assert_eq!(grid.ask("wait 1")["exit_codes"], json!({ "0": 3 }));
    assert_eq!(column(&grid.rows(job), "attempts"), json!([1, 2, 1]));
    let (_, page) =
        grid.api("GET", &format!("jobs/1/results?after={}", cursor.as_str().unwrap()), "");
    assert_eq!(column(page["items"].as_array().unwrap(), "index"), json!([2]));
}

#[test]
fn delete_frees_the_blobs_that_no_other_job_needs() {
    let grid = Grid::local();
    let _worker = grid.worker(2);
    grid.write("in/a", "first");
    grid.write("in/b", "second");
    grid.write(
        "step.sh",
        "[ -e state ] || { echo $RANDOM$$ >state; exit 75; }; cat $1 state >out; cat $1",
    );
    let keys = "files = ['step.sh']\noutputs = ['out']\ncheckpoint.files = ['state']\nsplit.each_file = 'in'";
    grid.finish(submit(&grid, &format!("command = ['sh', 'step.sh', '{{file}}']\n{keys}")));
    let stored = blobs(&grid).len();

    grid.gleaner("rerun 1 --wait").text();
    grid.ask("delete 1");
    grid.gleaner("status 1").is_refused("no job 1");
    assert!(blobs(&grid).len() < stored);
    grid.gleaner("results 2 --out got").text();
    assert!(grid.read("got/1/out").starts_with("second"));
    grid.gleaner("rerun 2 --wait").text();
    assert_eq!(column(&grid.rows(3), "stdout"), json!(["first", "second"]));

    let running = grid.submit("1", "exec sleep 9999", "");
    wait_until("it to run", || grid.units(running, "running") == 1);
    grid.gleaner("delete 4").is_refused("cancel it first");
    for line in ["cancel 4", "delete 4", "delete 3", "delete 2"] {
        grid.ask(line);
    }
    assert_eq!((grid.ask("status"), blobs(&grid).len()), (json!([]), 0));
    assert_eq!(grid.finish(grid.submit("1", "echo on", ""))[0]["stdout"], "on\n");
}

#[test]
fn submit_warns_of_a_job_that_nothing_fits() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    grid.finish(grid.submit("1", "true", ""));
    assert_eq!(grid.gleaner("submit job.toml").ran().stderr, "");
    grid.job("1", "true", "needs.cores = 64");
    let submitted = grid.gleaner("submit job.toml").ran();
    assert!(
        submitted.stderr.contains("can run it: no connected worker has 64 cores"),
        "{submitted:?}"
    );
}
