//! What a worker does for programs, and does to them.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::support::{Grid, Run, is_empty, processes_in, wait_until};

/// Leaves a child that has no parent, has its own session and ignores TERM, and a locked folder.
const ESCAPE: &str = "trap '' TERM; (setsid sleep 9999 &); mkdir -p a/b; chmod 0 a";

fn sleepers(grid: &Grid) -> usize {
    processes_in(&grid.path("scratch")).iter().filter(|(_, line)| line.starts_with("sleep")).count()
}

#[test]
fn nothing_is_left_after_a_finish_a_stop_or_a_kill() {
    let grid = Grid::new();
    let worker = grid.worker(1);
    assert_eq!(grid.finish(grid.submit("1", ESCAPE, ""))[0]["state"], "done");
    assert_eq!(sleepers(&grid), 0);
    drop(worker);

    grid.submit("1", &format!("{ESCAPE}; sleep 9999"), "");
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut worker = grid.worker(1);
        wait_until("the program", || sleepers(&grid) == 2);
        worker.signal(signal);
        worker.ended();
        let scratch = grid.path("scratch");
        wait_until("a clean node", || processes_in(&scratch).is_empty() && is_empty(&scratch));
    }
}

#[test]
fn endless_output_keeps_its_head_and_tail() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let job =
        grid.submit("1", "echo first; yes | head -c 50000000 | tee /dev/stderr; echo last", "");
    let row = &grid.finish(job)[0];
    let stdout = row["stdout"].as_str().unwrap();
    assert!(
        stdout.starts_with("first\ny\n") && stdout.ends_with("y\nlast\n") && stdout.len() < 2 << 20
    );
    assert_eq!(row["stdout_truncated"], true);
}

#[test]
fn units_get_their_own_gpus_and_no_secrets() {
    let grid = Grid::new();
    let mut worker = grid.worker_command(8);
    let _worker =
        worker.env("CUDA_VISIBLE_DEVICES", "3,5,6,7").env("GLEANER_TOKEN", grid.token()).start();
    let script =
        "env >$TEST/env$1; until [[ -e $TEST/go ]]; do sleep 0.1; done; echo $CUDA_VISIBLE_DEVICES";
    let job = grid.submit("1-3", script, "needs.gpus = 2");
    wait_until("two units", || grid.path("env1").exists() && grid.path("env2").exists());
    assert_eq!(grid.units(job, "running"), 2);

    grid.write("go", "");
    let rows = grid.finish(job);
    let devices =
        rows[..2].iter().flat_map(|row| row["stdout"].as_str().unwrap().trim().split(','));
    assert_eq!(BTreeSet::from_iter(devices), BTreeSet::from(["3", "5", "6", "7"]));
    assert!(
        grid.read("env1").contains("GLEANER_INDEX=1\n")
            && !grid.read("env1").contains(&grid.token())
    );
    let plain = grid.submit("1", "echo \"[$CUDA_VISIBLE_DEVICES]\"", "");
    assert_eq!(grid.finish(plain)[0]["stdout"], "[]\n");
}

#[test]
fn slots_are_bounded_by_memory_too() {
    let grid = Grid::new();
    let _worker = grid.worker_command(4).args(["--memory", "100MiB"]).start();
    let script = "mkdir $TEST/alone && sleep 0.2 && rmdir $TEST/alone";
    let job = grid.submit("1-4", script, "retries = 0\nneeds.memory = '60MiB'");
    assert!(grid.finish(job).iter().all(|row| row["state"] == "done"));
}

#[test]
fn a_periodic_checkpoint_outlives_its_worker() {
    let mut grid = Grid::new();
    grid.shorten_leases();
    let script = "[[ -e state ]] && exec cat state; echo saved >new; mv new state; sleep 9999";
    let job = grid.submit(
        "1",
        script,
        "retries = 0\ncheckpoint = { files = ['state'], copy_every = '200ms' }",
    );
    let doomed = grid.worker(1);
    wait_until("a checkpoint", || {
        grid.attempts(job).iter().any(|attempt| attempt["kept_seconds"] != 0.0)
    });
    drop(doomed);

    let _heir = grid.worker(1);
    let row = &grid.finish(job)[0];
    assert!(row["stdout"] == "saved\n" && row["resumes"] == 1, "{row}");
}

#[test]
fn a_checkpoint_that_cannot_be_read_gives_way_to_the_one_before() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = "case $(cat state 2>/dev/null) in\n\
                  '') echo good >state; exit 75 ;;\n\
                  good) [[ -e $TEST/once ]] && exec echo recovered; touch $TEST/once; echo bad >state; exit 75 ;;\n\
                  bad) exit 1 ;;\nesac";
    let job = grid.submit("1", script, "retries = 0\ncheckpoint.files = ['state']");
    let row = &grid.finish(job)[0];
    assert!(row["stdout"] == "recovered\n" && row["attempts"] == 4, "{row}");
}

#[test]
fn an_exit_just_before_the_batch_systems_signal_is_no_result() {
    let grid = Grid::new();
    // The program gets the signal first, exits 0, and only then does the worker get its own.
    let script = "[[ -e $TEST/stopped ]] && exec echo whole\n\
                  touch $TEST/stopped; echo half; kill -TERM $(cut -d' ' -f4 /proc/$PPID/stat)";
    let job = grid.submit("1", script, "retries = 0");
    assert!(grid.worker_command(1).env("SLURM_JOB_ID", "1").start().ended().success());
    assert_eq!(grid.units(job, "waiting"), 1);

    let _heir = grid.worker(1);
    assert_eq!(grid.finish(job)[0]["stdout"], "whole\n");
}
