//! What ends a unit or a job.

use serde_json::json;

use super::{column, submit};
use crate::support::{Grid, Home, Run, processes_in, wait_until};

#[test]
fn the_first_answer_ends_the_job_and_a_crash_is_no_answer() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let script = "case $1 in 1) exec sleep 9999 ;; 2) echo FOUND; exit 1 ;; 3) echo NOT FOUND ;;\n\
                  4) echo x; echo FOUND ;; *) exec sleep 9999 ;; esac";
    let by_text = grid.submit("1-1000", script, "retries = 0\nstop_when.stdout = '^FOUND$'");
    let status = grid.ask("wait 1");
    assert!(
        status["state"] == "done"
            && status["stopped_by"] == 4
            && status["units"]["cancelled"] == 997
    );
    assert_eq!(column(&grid.rows(by_text), "state"), json!(["failed", "done", "done"]));
    wait_until("the others to end", || {
        !processes_in(&grid.path("scratch")).iter().any(|it| it.1.contains("9999"))
    });
    grid.gleaner("retry 1").is_refused("`gleaner resume` continues it");

    grid.submit("0-1000", "exit $(($1 == 7 ? 10 : 0))", "stop_when.exit_code = 10");
    assert_eq!(grid.ask("wait 2")["stopped_by"], 7);
}

#[test]
fn a_solvers_time_out_is_no_finished_cube() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    grid.write("f.cnf", "p cnf 2 1\n1 2 0\n");
    let solver = "case $GLEANER_INDEX in 0) exit 20 ;; 1) exit 0 ;; 2) exit 10 ;; esac\n\
                  trap 'exit 20' TERM; while :; do sleep 0.1; done";
    grid.write("solver.sh", solver);
    let keys = "files = ['solver.sh']\nneeds.time_limit = '3s'\nsplit.cubes = { cnf = 'f.cnf', variables = 2 }";
    let job = submit(&grid, &format!("command = ['sh', 'solver.sh']\n{keys}"));
    let rows = grid.finish(job);
    assert_eq!(column(&rows, "state"), json!(["done", "failed", "done", "failed"]));
    assert_eq!(column(&rows, "exit_code"), json!([20, 0, 10, null]));
    assert!(rows[3]["reason"] == "it reached its `time_limit` of 3s" && rows[3]["attempts"] == 1);
    assert_eq!(grid.ask("status 1")["state"], "failed");
}

#[test]
fn success_without_the_final_file_means_run_me_again_until_the_time_is_up() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let script =
        "echo >>steps; sleep 0.2; (($1 == 1 && $(wc -l <steps) == 3)) && touch final-1; exit 0";
    let keys =
        "done_when.file = 'final-{index}'\ncheckpoint.files = ['steps']\nneeds.time_limit = '5s'";
    let rows = grid.finish(grid.submit("1-2", script, keys));
    assert!(rows[0]["state"] == "done" && rows[0]["attempts"] == 3 && rows[0]["resumes"] == 2);
    assert!(rows[1]["state"] == "failed" && rows[1]["resumes"] != 0, "{}", rows[1]);
}

#[test]
fn memory_is_enforced_over_the_whole_tree_and_only_when_stated() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let hog = "hog() { printf -v text %40000000s; until [[ -e $TEST/go ]]; do sleep 0.1; done; }\n\
               for ((k = 0; k < $1; k++)); do hog & done; wait";
    let limited = grid.submit("0,6", hog, "retries = 0\nneeds.memory = '200MiB'");
    let rows = grid.finish(limited);
    assert_eq!(column(&rows, "state"), json!(["done", "failed"]));
    assert!(rows[1]["reason"].as_str().unwrap().ends_with("over its `needs.memory` of 200MiB"));
    grid.write("go", "");
    assert_eq!(grid.finish(grid.submit("6", hog, ""))[0]["state"], "done");
}

#[test]
fn a_program_can_say_how_far_it_is() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = "(($1 == 1)) && exit; echo 0.1 >$GLEANER_PROGRESS; echo 0.5 >>$GLEANER_PROGRESS; exec sleep 9999";
    grid.submit("1-2", script, "");
    wait_until("the progress", || grid.ask("status 1")["progress"] == 0.75);
    assert!(grid.gleaner("status 1").text().contains("75% of the work"));
}

#[test]
fn a_typo_pauses_the_job_and_shows_what_the_program_said() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let script = "[[ -e $TEST/mended ]] || { echo 'no such option' >&2; sleep 0.1; exit 2; }";
    let job = grid.submit("1-300", script, "");
    let waited = grid.gleaner("wait 1").ran();
    assert!(
        waited.code == Some(1) && waited.stderr.contains("exit code 2\n    no such option"),
        "{waited:?}"
    );
    wait_until("the last units to end", || grid.units(job, "running") == 0);
    let status = grid.ask("status 1");
    assert!(status["state"] == "paused" && status["failures"][0]["stderr"] == "no such option");
    assert!(grid.units(job, "failed") < 50, "{status}");

    grid.write("mended", "");
    grid.ask("retry 1");
    assert_eq!(grid.ask("wait 1")["units"]["done"], 300);

    grid.submit("1-300", "(($1 == 3)) && exec sleep 9999; sleep 0.02; exit 1", "retries = 0");
    assert!(grid.gleaner("wait 2").ran().stderr.contains("paused itself"));
    grid.ask("cancel 2");

    // Failures that are not all of the first units are only failures.
    grid.submit("1-30", "(($1 == 10))", "retries = 0");
    assert_eq!(grid.gleaner("wait 3").ran().code, Some(1));
    assert_eq!(grid.units(3, "failed"), 29);
}

#[test]
fn a_run_ends_at_a_typo_and_can_retry() {
    let home = Home::new();
    home.job(
        "1-200",
        "[[ -e $TEST/mended ]] || { echo oops >&2; sleep 0.1; exit 2; }",
        "retries = 0",
    );
    let ran = home.gleaner("run job.toml --cores 2").ran();
    assert!(
        ran.code == Some(1) && ran.stderr.contains("paused itself") && ran.stderr.contains("oops")
    );
    home.write("mended", "");
    home.gleaner("run job.toml --retry").text();
    assert_eq!(home.read("results/results.csv").matches(",done,").count(), 200);
    assert!(!home.path("results/failed.log").exists());
}
