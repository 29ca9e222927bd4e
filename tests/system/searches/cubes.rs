//! Cubes that split themselves, and the verdict, with real workers.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::UNSATISFIABLE;
use crate::jobs::{column, submit};
use crate::support::{Grid, Home, Run, hooks, wait_until};
use crate::web::Visitor;

/// `script` has the cube's literals as its arguments.
fn job(home: &Home, formula: &str, script: &str, cubes: &str, more: &str) -> String {
    home.write("f.cnf", formula);
    home.write("solve", format!("#!/bin/bash\nset -- $GLEANER_PARAM_CUBE\n{script}\n"));
    let cubes = format!("split.cubes = {{ cnf = 'f.cnf', {cubes} }}");
    let text = format!("command = ['./solve', '{{cnf}}']\n{cubes}\n{more}");
    home.write("job.toml", &text);
    text
}

fn cubes(rows: &[Value]) -> Vec<&str> {
    rows.iter().map(|row| row["params"]["cube"].as_str().unwrap()).collect()
}

#[test]
fn a_hard_cube_of_a_file_is_split_with_no_server() {
    let home = Home::new();
    home.write("f.cubes", "4 0\n-4 5 0\n-4 -5 0\n");
    let script = "[[ $* != 4 ]] || exec sleep 9999; exit 20";
    job(&home, UNSATISFIABLE, script, "file = 'f.cubes', resplit_after = '3s'", "");
    let status = home.gleaner("run job.toml --cores 1 --json").json();
    assert_eq!(status["verdict"], "unsatisfiable");
    assert!(status["cubes_split"] == 1 && status["units"]["total"] == status["units"]["done"]);
    // Propagation refutes each of them, so two variables are enough.
    let table = home.read("results/results.csv");
    let cubes = Vec::from_iter(table.lines().skip(1).map(|row| row.split(',').nth(1).unwrap()));
    assert_eq!(cubes, ["'-4 5", "'-4 -5", "4 -1 -2", "4 -1 2", "4 1 -2", "4 1 2"]);

    home.gleaner("run job.toml").text();
    job(&home, UNSATISFIABLE, script, "file = 'f.cubes', resplit_after = '9s'", "");
    home.gleaner("run job.toml").is_refused("have changed");
}

#[test]
fn lost_work_counts_toward_a_split_and_the_depth_ends_it() {
    let grid = Grid::new();
    let keys = "variables = [4], resplit_after = '2s', resplit_depth = 1";
    let script = "[[ $1 == -4 || $2 == -1 || -e $TEST/easy ]] || sleep 9999; exit 20";
    let job = submit(&grid, &job(&grid, UNSATISFIABLE, script, keys, ""));
    let running = || grid.attempts(job).into_iter().filter(|it| it["outcome"].is_null());
    wait_until("a split", || {
        let mut worker = grid.worker(1);
        wait_until("a hard cube to run", || running().any(|it| it["index"] != 0));
        worker.signal(Signal::SIGTERM);
        worker.ended();
        grid.ask("status 1")["cubes_split"] == 1
    });
    let hard = Vec::from_iter(grid.leases(job).into_iter().filter(|it| it["index"] == 1));
    assert!(hard.len() > 1 && hard.last().unwrap()["seconds"].as_f64() < Some(2.0), "{hard:?}");

    let mut worker = grid.worker(2);
    wait_until("the easy ones", || grid.units(job, "done") == 3 && running().count() == 2);
    let status = grid.ask("status 1");
    assert!(status["progress"] == 0.75 && status["verdict"] == "incomplete", "{status}");
    assert_eq!(grid.api("GET", "jobs/1/units/1", "").1["reason"], "it was split into units 2 to 5");
    grid.gleaner("retry 1 --unit 1").is_refused("it was split into units 2 to 5");
    assert!(Visitor::admin(&grid).read("/jobs/1/units/2").contains("split from"));
    grid.write("easy", "");
    worker.signal(Signal::SIGTERM);
    worker.ended();
    let _worker = grid.worker(2);
    assert_eq!(cubes(&grid.finish(job)), ["-4", "4 -1 -2", "4 -1 2", "4 1 -2", "4 1 2"]);
    assert_eq!(grid.ask("status 1")["verdict"], "unsatisfiable");

    grid.gleaner("rerun 1 --wait").text();
    assert_eq!(cubes(&grid.rows(2)), ["-4", "4"]);
}

#[test]
fn a_false_model_fails_its_unit_and_the_search_goes_on() {
    let home = Home::new();
    // Its own copy of the formula is not what counts.
    let lie = "echo 'p cnf 1 0' >cube.cnf; printf 's SATISFIABLE\\nv 1 2 -3 4 -5 0\\n'; exit 10";
    let script = format!("(($GLEANER_INDEX)) && exit 20; {lie}");
    let keys = "stop_when = { exit_code = 10 }\nretries = 0";
    job(&home, UNSATISFIABLE, &script, "variables = 2", keys);
    let ran = home.gleaner("run job.toml --json").ran();
    let status: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(
        [&status["stopped_by"], &status["verdict"], &status["exit_codes"], &status["progress"]],
        [&json!(null), &json!("incomplete"), &json!({ "20": 3 }), &json!(0.75)]
    );
    assert!(ran.stderr.contains("its model is false: it does not satisfy clause 7, `-1 -2 3`"));
}

#[test]
fn a_model_at_the_end_of_long_output_is_checked_and_told_everywhere() {
    let (mut grid, listener) = (Grid::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    grid.kill_server();
    grid.start_server_with(&format!("--webhook-host {address}"));
    let _worker = grid.worker(1);
    let script =
        "(($GLEANER_INDEX)) && exec sleep 9999; echo v 1; yes c | head -c 3M; echo v -2 0; exit 10";
    let keys = format!("stop_when = {{ exit_code = 10 }}\nwebhook = 'http://{address}/'");
    let job =
        submit(&grid, &job(&grid, "p cnf 2 2\n1 2 0\n-1 -2 0\n", script, "variables = 1", &keys));
    assert_eq!(column(&grid.finish(job), "state"), json!(["done"]));
    let verdict = "satisfiable (the solver's model satisfies every clause)";
    assert!(grid.gleaner("status 1").text().contains(&format!("verdict: {verdict}")));
    assert!(Visitor::admin(&grid).read("/jobs/1").contains("<strong>Satisfiable</strong>"));
    assert_eq!(hooks(&listener, 1)[0]["verdict"], "satisfiable");
}

#[test]
fn only_cubes_that_cover_everything_refute_a_formula() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    grid.write("f.cubes", "1\n-1 2\n");
    let verdict = |script, cubes, more| {
        let job = submit(&grid, &job(&grid, UNSATISFIABLE, script, cubes, more));
        grid.finish(job);
        grid.ask(&format!("status {job}"))["verdict"].clone()
    };
    assert_eq!(verdict("exit 20", "variables = 1", ""), "unsatisfiable");
    assert_eq!(verdict("exit 20", "file = 'f.cubes', partial = true", ""), "incomplete");
    assert_eq!(verdict("exit 0", "variables = 1", "success = [0]"), "incomplete");
    assert_eq!(verdict("echo s UNKNOWN; exit 20", "variables = 1", ""), "incomplete");
    assert_eq!(verdict("exit 10", "variables = 1", "outputs = ['absent']"), "incomplete");
    assert_eq!(verdict("exit 10", "variables = 1", ""), "satisfiable");
    grid.finish(grid.submit("1", "exit 20", "success = [20]"));
    assert_eq!(grid.ask("status 7")["verdict"], json!(null));
}
