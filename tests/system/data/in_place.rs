//! Units in their author's own folder.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use super::tree;
use crate::jobs::column;
use crate::support::{Grid, Home, Process, Run, wait_until};

const APPENDS: &str =
    "echo start >>log$1; while [ -e gate ] && [ $1 != 1 ]; do sleep 0.1; done; echo end >>log$1";

/// Unit 1 is done, and 2 and 3 are halfway.
fn run_halfway(home: &Home, keys: &str) -> Process {
    home.write("gate", "");
    home.job("1-4", APPENDS, &format!("in_place = true\n{keys}"));
    let run = home.gleaner("run job.toml --cores 2").stderr(home.log("run")).start();
    wait_until("two units at work", || home.path("log2").exists() && home.path("log3").exists());
    wait_until("a result", || home.gleaner("status results --json").json()["units"]["done"] == 1);
    run
}

fn logs(home: &Home) -> String {
    [1, 2, 3, 4].map(|unit| home.read(&format!("log{unit}")).replace('\n', " ")).join("| ")
}

#[test]
fn nothing_is_copied_or_removed_and_an_output_must_exist() {
    let home = Home::new();
    let outside = Home::new();
    outside.write("a.txt", "b\na\n");
    home.write("work/bad.txt", "");
    std::os::unix::fs::symlink(outside.path("a.txt"), home.path("work/a.txt")).unwrap();
    let job = "command = ['sh', '-c', 'pwd; touch {file.stem}.tmp; [ -s {file} ] && sort {file} >{file.stem}.out; true']
        split.each_file = '*.txt'\noutputs = ['{file.stem}.out']\nin_place = true";
    home.write("work/job.toml", job);
    let ran = home.gleaner("run work/job.toml").ran();
    assert!(
        ran.stderr.contains("unit 1 failed: the output \"bad.out\" was not written"),
        "{ran:?}"
    );
    let files = tree(&home.path("work"));
    assert_eq!(Vec::from_iter(files.keys()), ["a.out", "a.tmp", "bad.tmp", "bad.txt", "job.toml"]);
    assert_eq!(files["a.out"], "a\nb\n");
    let rows = home.gleaner("results results --json").json();
    assert_eq!(rows[0]["stdout"], format!("{}\n", home.path("work").display()));
    assert_eq!(column(rows.as_array().unwrap(), "attempts"), json!([1, 1]));
    assert!(!home.path("results/0").exists() && !home.path("results/failed").exists());
}

#[test]
fn an_interrupted_unit_is_named_and_waits_for_retry() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let home = Home::new();
        let mut run = run_halfway(&home, "");
        wait_until("a look", || home.gleaner("peek results 2 log2").ran().stdout == "start\n");
        home.job("1-4", "true", "in_place = true");
        home.gleaner("run job.toml --update").is_refused("would stop units of job 1 halfway");
        home.job("1-4", APPENDS, "in_place = true");
        run.signal(signal);
        run.ended();
        wait_until("its programs to go", || crate::support::processes_in(home.root()).is_empty());
        std::fs::remove_file(home.path("gate")).unwrap();

        let ran = home.gleaner("run job.toml").ran();
        assert!(
            ran.code == Some(1) && ran.stderr.contains("waiting for `retry`: 2, 3\n"),
            "{ran:?}"
        );
        home.job("1-4", APPENDS, "in_place = true\npriority = 1");
        assert_eq!(home.gleaner("run job.toml --update").ran().code, Some(1));
        assert_eq!(logs(&home), "start end | start | start | start end ");
        home.gleaner("run job.toml --retry").text();
        assert_eq!(logs(&home), "start end | start start end | start start end | start end ");
    }
}

#[test]
fn with_requeue_it_starts_again_by_itself_and_knows_of_its_checkpoint() {
    let home = Home::new();
    let mut run = run_halfway(&home, "requeue = true\ncheckpoint.files = ['log{index}']");
    run.signal(Signal::SIGINT);
    run.ended();
    std::fs::remove_file(home.path("gate")).unwrap();
    home.gleaner("run job.toml").text();
    assert_eq!(logs(&home), "start end | start start end | start start end | start end ");
    let rows = home.gleaner("results results --json").json();
    assert_eq!(column(rows.as_array().unwrap(), "resumes"), json!([0, 1, 1, 0]));
}

#[test]
fn a_run_leaves_alone_the_units_whose_programs_may_live() {
    let home = Home::new();
    let first = run_halfway(&home, "requeue = true");
    // As Ctrl-Z does, which the programs do not get.
    first.signal(Signal::SIGSTOP);
    let ran = home.gleaner("run job.toml --update --cores 2").stderr(home.log("second")).start();
    wait_until("the other unit", || home.path("log4").exists());
    assert_eq!(logs(&home), "start end | start | start | start ");
    let status = home.gleaner("status results --json").json();
    assert_eq!(status["cut_off"][0]["units"], 2, "{status}");
    drop((ran, first));
}

#[test]
fn work_for_idle_nodes_needs_its_authors_word() {
    let grid = Grid::new();
    grid.job("1-2", "touch ran$1", "in_place = true");
    for line in ["submit job.toml", "run job.toml --scavenge"] {
        grid.gleaner(line).is_refused("would append twice. If that is safe, add `requeue = true`");
        grid.gleaner(line).is_refused("private folder");
    }
    assert!(grid.ask("status") == json!([]) && !grid.path("results").exists());

    let answer = |word: &str| {
        let line = format!(
            "echo {word} | script -qec '{} submit job.toml' /dev/null",
            env!("CARGO_BIN_EXE_gleaner")
        );
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &line])
            .current_dir(grid.root())
            .env("HOME", grid.root())
            .env_remove("XDG_CONFIG_HOME")
            .ran()
    };
    let (no, yes) = (answer(""), answer("y"));
    assert!(no.code == Some(2) && no.stdout.contains("start a unit again? [y/N]"), "{no:?}");
    assert_eq!(yes.code, Some(0), "{yes:?}");
    let _worker = grid.worker(1);
    grid.finish(1);
    assert!(grid.path("ran2").exists());
}

#[test]
fn two_units_may_not_write_one_file() {
    let home = Home::new();
    home.write("t.csv", "f\na/x.fq\nb/y.fq\nc/x.fq\n");
    home.write("a.sh", "echo\r\n");
    let cases = [
        ("command = ['sh', 'a.sh', '{f}']", "a.sh has Windows line ends"),
        (
            "command = ['a', '{f}']\noutputs = ['{f.stem}.out']",
            "units 0 and 2 would both write \"x.out\"",
        ),
        ("command = ['sh', '-c', 'wc {f} >counts']", "units 0 and 1 would both write \"counts\""),
        (
            "command = ['a', '{f}']\nrequeue = true\ncheckpoint.files = ['state']",
            "both write \"state\"",
        ),
        ("command = ['a', '{f}']\ncheckpoint.files = ['{index}']", "add `requeue = true`"),
        ("command = ['a', '{f}']\ninputs_from = [1]", "does not go with `in_place`"),
    ];
    for (keys, cause) in cases {
        home.write("job.toml", format!("in_place = true\nsplit.table = 't.csv'\n{keys}"));
        home.gleaner("submit job.toml --dry-run").is_refused(cause);
    }
    home.write("job.toml", "in_place = true\nsplit.each_file = '*.csv'\ncommand = ['sh', '-c', 'sort {file} >{file.dir}/{file.stem}.csv']");
    home.gleaner("run job.toml").is_refused("would empty its own input, t.csv");
}

#[test]
fn a_node_with_another_folder_of_that_name_runs_nothing() {
    let grid = Grid::new();
    let job = "command = ['touch', 'ran']\nsplit.range = '1'\nin_place = true\nrequeue = true";
    grid.write("work/job.toml", job);
    grid.ask("submit work/job.toml");
    std::fs::rename(grid.path("work"), grid.path("moved")).unwrap();
    grid.write("work/other", "");
    let _worker = grid.worker(1);
    wait_until("the reason", || {
        grid.gleaner("status 1").text().contains("is another folder there")
    });
    assert!(!grid.path("work/ran").exists());
}
