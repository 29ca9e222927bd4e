//! A run's folder answers commands, and its job can change.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::jobs::column;
use crate::support::{Home, Run, wait_until};

const HELD: &str = "echo began $1; echo step >log; until [[ -e $TEST/go ]]; do sleep 0.05; done";

#[test]
fn a_folder_answers_while_its_run_works_and_afterwards() {
    let home = Home::new();
    let script = format!("{HELD}; (($1 == 1)) || [[ -e $TEST/mended ]]");
    home.job("1-2", &script, "retries = 0");
    let ask = |line: &str| home.gleaner(line).arg("--json").json();
    home.gleaner("status results").is_refused("neither a job's number nor a run's folder");
    let mut run = home.gleaner("run job.toml --cores 2").stderr(home.log("run")).start();
    wait_until("its output", || home.gleaner("peek results 2").ran().stdout == "began 2\n");
    assert_eq!(ask("status results")["units"]["running"], 2);
    assert_eq!(home.gleaner("peek results 1 log").text(), "step\n");

    home.write("go", "");
    assert_eq!(home.gleaner("wait results").ran().code, Some(1));
    assert!(home.read("results/results.csv").contains("\n2,failed,"));
    assert_eq!(run.ended().code(), Some(1));
    assert!(home.gleaner("logs results 2").text().contains("began 2"));

    home.write("mended", "");
    let retried = home.gleaner("retry results").text();
    assert!(retried.contains("waiting: no run is at work in results"), "{retried}");
    assert!(!retried.contains("no cluster or worker"), "{retried}");
    assert_eq!(ask("pause results")["waiting_reasons"][1], "it is paused");
    ask("resume results");
    home.gleaner("run job.toml").text();
    assert_eq!(column(ask("results results").as_array().unwrap(), "attempts"), json!([1, 2]));
}

/// Each unit notes its start, and writes its row and `word` to `out`.
fn write_job(home: &Home, word: &str, rows: &str) {
    home.write("program", format!("#!/bin/sh\necho $1 >>$TEST/starts; echo $1 {word} >out"));
    home.write(
        "job.toml",
        "command = ['./program', '{x}']\nsplit.table = 't.csv'\noutputs = ['out']",
    );
    home.write("t.csv", format!("x\n{}\n", rows.replace(' ', "\n")));
}

#[test]
fn an_update_keeps_what_holds_and_sets_the_rest_aside() {
    let home = Home::new();
    let update = |more: &str| home.gleaner(&format!("run job.toml --cores 1 --update {more}"));
    write_job(&home, "old", "a b c");
    update("").text();
    home.write("results/1/notes", "mine");
    write_job(&home, "old", "a c d");
    home.gleaner("run job.toml").is_refused("add --update");
    let plan = "the update keeps 2 units and runs 1; it sets 1 result aside\n";
    assert_eq!(update("--dry-run").text(), plan);
    assert_eq!(home.read("starts"), "a\nb\nc\n");
    assert!(update("").ran().stderr.contains(plan));
    assert_eq!(home.read("starts"), "a\nb\nc\nd\n");
    let files = ["0/out", "1/out", "2/out", "earlier/1/1/out", "earlier/1/1/notes"];
    let expected = ["a old\n", "c old\n", "d old\n", "b old\n", "mine"];
    assert_eq!(files.map(|file| home.read(&format!("results/{file}"))), expected);
    assert!(home.read("results/earlier/1/results.csv").contains("\n1,b,done,"));

    write_job(&home, "new", "a c d e");
    update("--keep-done").text();
    let table = home.read("results/results.csv");
    let versions = Vec::from_iter(table.lines().map(|line| line.rsplit(',').next().unwrap()));
    assert_eq!(versions, ["job_version", "1", "1", "2", "3"]);
    write_job(&home, "newer", "a c d e");
    assert!(update("").ran().stderr.contains("files have changed (program)"));
    let files = ["0/out", "earlier/3/0/out", "earlier/3/3/out"];
    let expected = ["a newer\n", "a old\n", "e new\n"];
    assert_eq!(files.map(|file| home.read(&format!("results/{file}"))), expected);
    home.gleaner("run job.toml").text();
    assert_eq!(home.read("starts").lines().count(), 9);
}

#[test]
fn a_run_at_work_goes_on_with_its_update() {
    let home = Home::new();
    home.job("1", &format!("echo $1 >>$TEST/starts; {HELD}"), "");
    let mut first = home.gleaner("run job.toml --cores 2").stderr(home.log("first")).start();
    wait_until("a unit", || home.read("starts") == "1\n");
    home.write("job.toml", home.read("job.toml").replace("'1'", "'1-2'"));
    let mut second = home.gleaner("run job.toml --update").stderr(home.log("second")).start();
    wait_until("the new unit", || home.read("starts") == "1\n2\n");
    home.write("go", "");
    assert!(first.ended().success() && second.ended().success());
    assert!(home.read("second.log").contains("1 of them from where"));
    assert_eq!(home.read("results/results.csv").matches(",done,").count(), 2);
    assert_eq!(home.read("starts"), "1\n2\n");
}

#[test]
fn an_edited_file_holds_up_neither_the_table_nor_other_files() {
    let home = Home::new();
    write_job(&home, "old", "a");
    home.gleaner("run job.toml").text();
    home.write("results/0/out", "mine");
    write_job(&home, "old", "a b");
    assert_eq!(home.gleaner("run job.toml --update").ran().code, Some(2));
    assert_eq!([home.read("results/0/out"), home.read("results/1/out")], ["mine", "b old\n"]);
    assert!(home.read("results/results.csv").contains("\n1,b,done,"));
}

#[test]
fn a_retried_result_is_set_aside() {
    let home = Home::new();
    home.job("1", "echo >>$TEST/starts; wc -l <$TEST/starts >out", "outputs = ['out']");
    home.gleaner("run job.toml").text();
    home.gleaner("retry results --unit 1").text();
    home.gleaner("run job.toml").text();
    let files = ["results/1/out", "results/earlier/retry-1/1/out"];
    assert_eq!(files.map(|file| home.read(file)), ["2\n", "1\n"]);
}

#[test]
fn unchanged_files_are_not_packed_again_and_any_change_is_seen() {
    let home = Home::new();
    home.job("1", HELD, "files = ['data']");
    let data = home.write("data/a", "1");
    // Packing needs a temporary file.
    let run = || home.gleaner("run job.toml --scratch scratch");
    let without_packing = || run().env("TMPDIR", "/absent").ran();
    let mut first = run().stderr(home.log("run")).start();
    wait_until("a unit", || home.gleaner("peek results 1").ran().code == Some(0));
    first.signal(Signal::SIGINT);
    first.ended();
    home.write("go", "");
    run().text();
    assert_eq!(without_packing().code, Some(0));

    let before = fs::metadata(&data).unwrap();
    home.write("data/a", "2");
    fs::File::open(&data).unwrap().set_modified(before.modified().unwrap()).unwrap();
    assert_eq!(fs::metadata(&data).unwrap().ino(), before.ino());
    assert_eq!(without_packing().code, Some(2));
    run().is_refused("have changed");
    home.write("data/a", "1");
    run().text();
    home.write("data/b", "");
    run().is_refused("have changed");
}
