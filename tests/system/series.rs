//! Very short units, which a keeper runs one after another with no word from its worker.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::jobs::submit;
use crate::support::{Grid, Home, Run, wait_until};

#[test]
fn a_launch_that_would_wait_long_is_withdrawn_and_a_late_command_reaches_no_other() {
    let home = Home::new();
    let mut keeper =
        home.gleaner("keep-units").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut commands, mut notices) =
        (keeper.stdin.take().unwrap(), BufReader::new(keeper.stdout.take().unwrap()).lines());
    let mut ask = move |lines: &[Value]| {
        lines.iter().for_each(|line| writeln!(commands, "{line}").unwrap());
        serde_json::from_str::<Value>(&notices.next().unwrap().unwrap()).unwrap()
    };
    let launch = |command: &[&str]| json!({"command": command, "env": [], "withheld": [], "folder": home.root(), "ignore_term": false});
    assert!(ask(&[json!([0, {"Launch": [launch(&["true"])]}])])["Gone"].is_object());
    let series = [launch(&["sleep", "9999"]), launch(&["touch", "ran"])];
    assert_eq!(ask(&[json!([1, {"Launch": series}])]), "Withdrawn");
    assert_eq!(ask(&[json!([0, "Kill"]), json!([1, "Freeze"])]), json!({"Still": true}));
    assert_eq!(ask(&[json!([1, "Kill"])])["Gone"]["killed"], true);
    drop(ask);
    assert!(keeper.wait().unwrap().success() && !home.path("ran").exists());
}

fn short_units(grid: &Grid, script: &str, more: &str) -> u64 {
    let line = format!("{script}; echo {{index}} >out; echo {{index}}");
    submit(
        grid,
        &format!(
            "command = ['sh', '-c', '{line}']\nsplit.range = '1-900'\noutputs = ['out']\n{more}"
        ),
    )
}

#[track_caller]
fn assert_each_has_its_own(grid: &Grid, rows: &[Value]) {
    grid.gleaner("results 1 --out out").text();
    for row in rows {
        let own = format!("{}\n", row["index"]);
        assert!(
            row["stdout"] == own && grid.read(&format!("out/{}/out", row["index"])) == own,
            "{row}"
        );
    }
}

#[test]
fn each_runs_once_and_alone_in_its_slot() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = "echo {index} >>$TEST/ran; [ {index} != 600 ] || sleep 0.3; echo {index} >>$TEST/ran; \
                  [ {index} != 500 ] || exit 3";
    let mut rows = grid.finish(short_units(&grid, script, "retries = 0"));
    assert_eq!(rows.remove(499)["exit_code"], 3);
    assert_each_has_its_own(&grid, &rows);
    let ran = grid.read("ran");
    let lines = Vec::from_iter(ran.lines());
    assert!(lines.len() == 2 * 900 && lines.chunks(2).all(|pair| pair[0] == pair[1]), "{ran}");
    assert!(rows[598]["usage"]["wall_seconds"].as_f64() >= Some(0.3));
}

#[test]
fn none_is_lost_with_its_keeper_or_its_worker() {
    let grid = Grid::new();
    let mut worker = grid.worker(1);
    let script = "[ {index} != 300 ] || ! mkdir $TEST/once || kill -9 $PPID; \
                  [ {index} != 600 ] || ! mkdir $TEST/stopped || sleep 9999";
    let job = short_units(&grid, script, "retries = 0");
    wait_until("the long unit", || grid.path("stopped").exists());
    worker.signal(Signal::SIGTERM);
    worker.ended();
    let _worker = grid.worker(1);
    let rows = grid.finish(job);
    assert_eq!(rows.len(), 900);
    assert_each_has_its_own(&grid, &rows);
}
