//! Submitting a job, following it, and getting its results.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::{Grid, Run, processes_in, wait_until};

#[test]
fn a_job_runs_with_its_files_and_brings_its_outputs_back() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    grid.write("inputs/deep/input", "text");
    let script =
        "mkdir out; echo \"$(<inputs/deep/input) $1 $WIDTH\" | tee out/$1.txt; echo note >&2";
    grid.job(
        "0-10:5",
        script,
        "files = ['inputs/']\noutputs = ['out/*.txt']\nenv.WIDTH = '{cores}'",
    );
    assert_eq!(grid.ask("submit job.toml --wait"), json!({ "id": 1 }));

    let status = grid.ask("status 1");
    let units =
        json!({ "total": 3, "waiting": 0, "running": 0, "done": 3, "failed": 0, "cancelled": 0 });
    assert_eq!((&status["state"], &status["units"]), (&json!("done"), &units));
    assert_eq!((&status["exit_codes"], &status["stopped_by"]), (&json!({ "0": 3 }), &json!(null)));

    let table = grid.gleaner("results 1 --out got").text();
    assert!(
        table.lines().nth(2).unwrap().starts_with("5,done,,0,text 5 1,false,1,0,local,"),
        "{table}"
    );
    assert_eq!(grid.read("got/10/out/10.txt"), "text 10 1\n");
    assert_eq!(grid.gleaner("results 1 --format jsonl").text().lines().count(), 3);
    let log = grid.gleaner("logs 1 5").text();
    assert!(
        log.contains("text 5 1\n") && log.contains("note\n") && !log.contains("text 0"),
        "{log}"
    );
    assert!(grid.gleaner("status").text().lines().nth(1).unwrap().ends_with("program"));
}

#[test]
fn arguments_never_pass_through_a_shell_and_cells_never_become_formulas() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let hostile = "=SUM({index}); $(id) \"${HOME}\" {{index}} *";
    grid.gleaner("submit --wait --range 4 -- echo").arg(hostile).text();
    assert_eq!(grid.rows(1)[0]["stdout"], "=SUM(4); $(id) \"${HOME}\" {index} *\n");
    assert!(grid.gleaner("results 1").text().contains(",\"'=SUM(4); $(id) \"\"${HOME}"));
}

#[test]
fn failures_use_their_retries_and_fail_the_job() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let script = "echo try >&2; (($1 == 3)) || touch answer; exit $1";
    let job = grid.submit("0-3", script, "retries = 1\nsuccess = [0, 1, 3]\noutputs = ['answer']");
    assert_eq!(grid.gleaner("wait 1").ran().code, Some(1));

    let rows = grid.rows(job);
    let seen: Vec<_> = rows.iter().map(|row| json!([row["state"], row["attempts"]])).collect();
    assert_eq!(json!(seen), json!([["done", 1], ["done", 1], ["failed", 2], ["failed", 2]]));
    assert!(rows[3]["reason"].as_str().unwrap().contains("\"answer\" was not written"));
    assert_eq!(grid.ask("results 1 --state failed --exit-code 2")[0], rows[2]);
    assert_eq!(grid.gleaner("logs 1 2").text().matches("try\n").count(), 2);
}

#[test]
fn cancel_ends_the_programs_and_keeps_the_results_so_far() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let job = grid.submit("1-100000000", "(($1 == 1)) || exec sleep 9999", "");
    let sleeping = || processes_in(&grid.path("scratch")).iter().any(|p| p.1.starts_with("sleep"));
    wait_until("the second unit", || sleeping() && grid.units(job, "done") == 1);
    let status = grid.ask("cancel 1");
    assert!(status["state"] == "cancelled" && status["units"]["cancelled"] == 99_999_999);
    wait_until("the program to end", || !sleeping());
    assert_eq!((grid.gleaner("wait 1").ran().code, grid.rows(job).len()), (Some(1), 1));
}

#[test]
fn following_shows_each_line_once_and_rides_out_a_restart() {
    let mut grid = Grid::new();
    let script = "echo early; until [[ -e $TEST/go ]]; do sleep 0.1; done; echo late";
    let job = grid.submit("1", script, "");
    let mut waiting = grid.gleaner("wait 1").stderr(grid.log("wait")).start();
    // Only a server that has answered once is tried again.
    wait_until("its first answers", || grid.read("wait.log").contains("waiting: "));
    let _worker = grid.worker(1);
    let followed = File::create(grid.path("followed")).unwrap();
    let mut following =
        grid.gleaner("logs 1 1 --follow").stdout(followed).stderr(grid.log("logs")).start();
    wait_until("the first line", || grid.read("followed").contains("early"));

    grid.kill_server();
    grid.write("go", "");
    wait_until("the outage to be noticed", || grid.read("wait.log").contains("trying again"));
    grid.start_server();
    assert!(waiting.ended().success() && following.ended().success());
    assert!(grid.read("followed").contains("<==\nearly\nlate\n==>"), "{}", grid.read("followed"));
    assert_eq!(grid.rows(job)[0]["attempts"], 1);
}

#[test]
fn status_says_why_units_wait() {
    let grid = Grid::new();
    grid.submit("1", "true", "needs.cores = 8");
    assert!(grid.gleaner("status 1").text().contains("no cluster or worker"));
    let _worker = grid.worker(1);
    wait_until("a reason", || {
        grid.gleaner("status 1").text().contains("no connected worker has 8 cores")
    });

    let submitted = grid.gleaner("submit --range 1 -- no-such-solver").ran();
    assert!(submitted.stderr.contains("not installed here"), "{submitted:?}");
    wait_until("a reason", || grid.gleaner("status 2").text().contains("there is no such program"));
    assert_eq!(grid.units(2, "failed"), 0);
}

#[test]
fn secrets_are_private_and_the_environment_goes_before_the_login() {
    let grid = Grid::new();
    for secret in ["data/admin.token", ".config/gleaner/login.toml"] {
        assert_eq!(grid.path(secret).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert!(!grid.read("server.log").contains(&grid.token()));
    grid.gleaner("status").env("GLEANER_URL", "").env("GLEANER_TOKEN", "").text();
    grid.gleaner("status").env("GLEANER_TOKEN", "gl_wrong").is_refused("refused the token");
    let other = Grid::new();
    grid.gleaner("status").env("GLEANER_URL", other.url()).is_refused("no token is known for");
    grid.gleaner("status").env("GLEANER_URL", grid.url() + "/").text();
}
