//! `submit --update`.

use serde_json::{Value, json};

use super::{column, submit};
use crate::support::walk::{WALKS, assert_exact, submit_walk, write_walk};
use crate::support::{Grid, Run, processes_in, wait_until};

/// How many units it keeps, runs and sets aside.
fn counts(updated: &Value) -> [u64; 3] {
    ["kept", "to_run", "set_aside"].map(|key| updated[key].as_u64().unwrap())
}

fn table_job(grid: &Grid, script: &str, rows: &str, more: &str) {
    grid.write("program", format!("#!/bin/bash\n{script}\n"));
    grid.write("t.csv", format!("x\n{}\n", rows.replace(' ', "\n")));
    grid.write(
        "job.toml",
        format!("command = ['./program', '{{x}}']\nsplit.table = 't.csv'\n{more}"),
    );
}

#[test]
fn rows_may_come_and_go_and_move_and_needs_may_change() {
    let grid = Grid::new();
    let (_worker, script) = (grid.worker(2), "echo $1 $RANDOM$$ | tee out");
    table_job(&grid, script, "a b c b", "outputs = ['out']\nfiles = ['t*']");
    grid.gleaner("submit job.toml --wait").text();
    let more = "outputs = ['out']\nfiles = ['t*']\nneeds.cores = 2\nretries = 7\npriority = 3";
    table_job(&grid, script, "d c b a", more);
    assert_eq!(counts(&grid.ask("submit job.toml --update 1 --dry-run")), [3, 1, 1]);
    assert_eq!(grid.ask("status").as_array().unwrap().len(), 1);
    assert_eq!(grid.gleaner("submit job.toml --update 1 --wait").text(), "2\n");

    let (old, new) = (grid.rows(1), grid.rows(2));
    assert_eq!(column(&new, "job_version"), json!([2, 1, 1, 1]));
    for (was, is) in [(2, 1), (0, 3)] {
        let same = ["stdout", "outputs", "usage", "attempts", "cpu_seconds"];
        assert!(same.iter().all(|key| old[was][key] == new[is][key]), "{new:?}");
    }
    assert_eq!(old.len(), 4);
    assert!(grid.ask("status 1")["replaced_by"] == 2 && grid.ask("status 2")["version"] == 2);
    grid.gleaner("submit job.toml --update 1").is_refused("job 2 has taken the place");
    grid.gleaner("retry 1 --unit 0").is_refused("job 2 has taken");

    grid.ask("delete 1");
    grid.gleaner("results 2 --out out").text();
    assert_eq!(grid.read("out/3/out"), old[0]["stdout"]);
    assert!(grid.gleaner("logs 2 3").text().contains(old[0]["stdout"].as_str().unwrap()));
}

#[test]
fn what_a_unit_computes_from_decides_whether_it_runs_again() {
    let grid = Grid::new();
    let (_worker, script) = (grid.worker(2), "[[ $1 != bad ]] && echo $GLEANER_INDEX");
    table_job(&grid, script, "a b bad", "retries = 0");
    grid.ask("submit job.toml");
    grid.finish(1);
    let plan = |options: &str| grid.ask(&format!("submit job.toml --update 1 --dry-run {options}"));
    assert_eq!(counts(&plan("")), [2, 1, 0]);
    table_job(&grid, script, "a c b", "");
    assert_eq!(counts(&plan("")), [1, 2, 1]);
    assert!(plan("")["warnings"][0].as_str().unwrap().contains("program has GLEANER_INDEX"));
    grid.submit("1", "true", "");
    let others = [
        "env.A = '1'",
        "success = [3]",
        "inputs_from = [2]",
        "done_when.file = 'end'",
        "files = ['t.csv']",
    ];
    for (script, more) in others.map(|more| (script, more)).into_iter().chain([("true", "")]) {
        table_job(&grid, script, "a b", more);
        assert_eq!(counts(&plan("")), [0, 2, 2], "{more}");
    }
    table_job(&grid, "true", "b z", "");
    assert_eq!(counts(&plan("--keep-done")), [1, 1, 1]);
    grid.gleaner("submit job.toml --update 9").is_refused("no job 9");
    grid.gleaner("submit job.toml --keep-done").is_refused("--update");
}

#[test]
fn a_changed_file_of_its_own_always_runs_a_unit_again_and_deleted_versions_leave_no_gap() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    ["in/a", "in/b"].iter().for_each(|file| drop(grid.write(file, "old")));
    grid.finish(submit(&grid, "command = ['cat', '{file}']\nsplit.each_file = 'in/*'"));
    grid.write("in/b", "new");
    assert_eq!(counts(&grid.ask("submit job.toml --update 1 --keep-done")), [1, 1, 1]);
    assert_eq!(column(&grid.finish(2), "stdout"), json!(["old", "new"]));
    grid.ask("submit job.toml --update 2");
    grid.ask("delete 2");
    grid.gleaner("submit job.toml --update 1").is_refused("job 3 has taken the place");

    let job =
        json!({ "command": ["a"], "split": { "range": "1" }, "recorded_env": { "BASH_ENV": "x" } });
    assert_eq!(grid.api("POST", "jobs", job.to_string()).0, 400);
}

#[test]
fn a_grid_and_a_range_grow_at_either_end() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    let job = |split: &str| format!("command = ['sh', '-c', 'echo $GLEANER_A$GLEANER_B']\n{split}");
    grid.finish(submit(&grid, &job("split.grid = { a = '2-3', b = ['x', 'y'] }")));
    grid.write("job.toml", job("split.grid = { b = ['w', 'y', 'x'], a = '1-3' }"));
    assert_eq!(counts(&grid.ask("submit job.toml --update 1")), [4, 5, 0]);
    let rows = grid.finish(2);
    assert_eq!(column(&rows, "job_version"), json!([2, 2, 2, 2, 1, 1, 2, 1, 1]));
    assert!(rows[5]["params"] == json!({ "b": "y", "a": "3" }) && rows[5]["state"] == "done");

    grid.gleaner("submit --wait --range 5-6 -- echo {index}").text();
    grid.gleaner("submit --wait --update 3 --range 4-7 -- echo {index}").text();
    assert_eq!(column(&grid.rows(4), "job_version"), json!([2, 1, 1, 2]));
    assert_eq!(column(&grid.rows(4), "stdout"), json!(["4\n", "5\n", "6\n", "7\n"]));
}

#[test]
fn running_units_run_on_and_checkpoints_are_kept() {
    let mut grid = Grid::new();
    let gate = grid.write("gate", "");
    let (mut worker, kind) = (grid.worker(2), WALKS[0].0);
    submit_walk(&grid, WALKS[0], 2, 0.05);
    let sleepers =
        || processes_in(&grid.path("scratch")).into_iter().filter(|it| it.1.starts_with("sleep"));
    wait_until("two programs", || sleepers().count() == 2 && grid.attempts(1).len() == 2);
    write_walk(&grid, WALKS[0], 3, 0.05);
    assert_eq!(grid.ask("submit walk.toml --update 1")["continued"], 2);
    assert!(grid.units(2, "running") == 2 && grid.ask("status 1")["state"] == "cancelled");
    grid.kill_server();
    grid.start_server();
    worker.signal(nix::sys::signal::Signal::SIGTERM);
    worker.ended();

    write_walk(&grid, WALKS[0], 4, 0.05);
    assert_eq!(grid.ask("submit walk.toml --update 2")["continued"], 2);
    grid.ask("delete 1");
    grid.ask("delete 2");
    std::fs::remove_file(gate).unwrap();
    let _worker = grid.worker(2);
    assert_eq!(column(&grid.finish(3), "resumes"), json!([1, 1, 0, 0]));
    assert_exact(&grid, 3, kind, 4);
}

#[test]
fn a_job_that_waits_gets_the_results_of_the_update() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    table_job(&grid, "[[ $1 != bad ]] && echo $1 >out", "a bad", "outputs = ['out']\nretries = 0");
    grid.ask("submit job.toml");
    grid.write(
        "sum.toml",
        "command = ['sh', '-c', 'cat inputs/1/*/out']\nsplit.range = '1'\ninputs_from = [1]",
    );
    grid.ask("submit sum.toml");
    grid.finish(1);
    grid.write("t.csv", "x\na\nb\n");
    grid.ask("submit job.toml --update 1");
    assert_eq!(grid.finish(2)[0]["stdout"], "a\nb\n");
    assert_eq!(grid.gleaner("wait 1 --json").json()["id"], 3);

    assert_eq!(counts(&grid.ask("submit sum.toml --update 2")), [1, 0, 0]);
    grid.write("t.csv", "x\na\nb\nc\n");
    grid.gleaner("submit job.toml --update 3 --wait").text();
    assert_eq!(counts(&grid.ask("submit sum.toml --update 4")), [0, 1, 1]);
    assert_eq!(grid.finish(6)[0]["stdout"], "a\nb\nc\n");
}

#[test]
fn a_search_keeps_its_split_cubes_but_never_those_of_another_formula() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    grid.write("f.cnf", "p cnf 4 3\n1 2 3 4 0\n-1 -2 -3 0\n2 -4 3 0\n");
    let job = |more: &str| {
        let script = "case \"{cube}\" in 1) exec sleep 999 ;; -1) test -e $TEST/mended || exit 1 ;; esac; exit 20";
        let cubes = "cnf = 'f.cnf', variables = [1], resplit_after = '1s'";
        format!(
            "command = ['sh', '-c', '{script}']\nsplit.cubes = {{ {cubes} }}\nretries = 0\n{more}"
        )
    };
    let parts = grid.finish(submit(&grid, &job(""))).len() as u64 - 1;
    assert!(parts > 1 && grid.ask("status 1")["verdict"] == "incomplete");
    grid.write("mended", "");
    grid.write("job.toml", job("priority = 1"));
    assert_eq!(counts(&grid.ask("submit job.toml --update 1")), [parts, 1, 0]);
    let status = grid.ask("wait 2");
    assert!(status["verdict"] == "unsatisfiable" && status["progress"] == 1.0, "{status}");

    grid.write("f.cnf", "p cnf 4 1\n1 2 3 4 0\n");
    let plan = grid.ask("submit job.toml --update 2 --keep-done --dry-run");
    assert_eq!(counts(&plan), [0, 2, parts + 1]);
}
