//! What a unit finds when it continues, and what that costs.

use std::os::unix::fs::MetadataExt;

use super::run;
use crate::support::{Grid, Home, Run, files_in, wait_until};

const ONCE: &str = "(($GLEANER_RESUMED)) || {";

#[test]
fn removals_links_empty_folders_and_the_order_of_times_come_back_and_all_else_is_fresh() {
    let home = Home::new();
    let script = format!(
        "{ONCE} rm todo/1; echo changed >other; mkdir -p state/empty; echo 5 >z; ln -s ../z state/last\n\
         touch state/b; sleep 0.02; touch state/a; chmod 500 state/empty; exit 75; }}\n\
         echo $(ls todo) $(<other) $(readlink state/last) $(<state/last) $(stat -c %a state/empty) >out\n\
         [[ state/a -nt state/b && state/b -nt other ]] && find . -mtime +1 >>out"
    );
    home.job(
        "1",
        &script,
        "files = ['todo', 'other']\noutputs = ['out']\ncheckpoint.files = ['todo', 'state']",
    );
    ["todo/1", "todo/2", "other"].iter().for_each(|name| drop(home.write(name, "fresh")));
    run(&home, 0);
    assert_eq!(home.read("results/1/out"), "2 fresh ../z 5 500\n");
}

#[test]
fn a_program_that_only_touches_its_state_and_prints_makes_no_progress() {
    let home = Home::new();
    home.job("1", "echo again; touch state; exit 75", "checkpoint.files = ['state']");
    assert!(run(&home, 1).contains("10 times with no new checkpoint"));
}

/// Stops the unit once it has begun, and gives its row when another worker has finished it.
fn after_a_stop(script: &str, keys: &str) -> (Grid, serde_json::Value) {
    let mut grid = Grid::new();
    grid.grace = "3s";
    let (mut worker, job) = (grid.worker(1), grid.submit("1", script, keys));
    wait_until("the unit", || grid.path("began").exists());
    worker.signal(nix::sys::signal::Signal::SIGTERM);
    worker.ended();
    let _heir = grid.worker(1);
    let row = grid.finish(job).remove(0);
    (grid, row)
}

#[test]
fn folders_that_are_only_made_ready_are_no_checkpoint() {
    let script = "mkdir -p state/rank0; echo header >>out; [[ -e $TEST/began ]] && exec cat out\n\
                  touch $TEST/began; sleep 999";
    let (_, row) = after_a_stop(script, "outputs = ['out']\ncheckpoint.files = ['state']");
    assert_eq!(row["stdout"], "header\n");
}

#[test]
fn a_helper_that_was_never_told_to_stop_does_not_cost_the_save() {
    let script = "[[ -e $TEST/began ]] && exec cat state; trap 'echo saved >state; exit 75' TERM\n\
                  sleep 999 & touch $TEST/began; wait";
    let (grid, row) =
        after_a_stop(script, "checkpoint = { files = ['state'], signal_to = 'main' }");
    assert!(row["stdout"] == "saved\n" && grid.ask("status 1")["warnings"][0].is_null(), "{row}");
}

#[test]
fn a_checkpoint_outlasts_failures_that_were_not_its_fault() {
    let home = Home::new();
    let script = "touch log; [[ -e $TEST/broken ]] && exit 1; [[ -e state ]] && exec cat state\n\
                  [[ -e $TEST/began ]] && exec echo anew\n\
                  echo saved >state; touch $TEST/began $TEST/broken; exit 75";
    home.job("1", script, "checkpoint.files = ['state']");
    run(&home, 1);
    std::fs::remove_file(home.path("broken")).unwrap();
    home.gleaner("run job.toml --retry").text();
    assert!(home.read("results/results.csv").contains("\n1,done,,0,saved,"));
    assert!(!home.path("results/failed").exists());
}

fn newest_size(grid: &Grid, job: u64) -> Option<u64> {
    let unit = grid.api("GET", &format!("jobs/{job}/units/1"), "").1;
    let newest = unit["checkpoints"].as_array()?.last()?;
    ["files", "large_files"].iter().find_map(|list| newest[list][0]["size"].as_u64())
}

#[test]
fn a_growing_checkpoint_is_stored_once_and_comes_back_whole() {
    let grid = Grid::local();
    let _worker = grid.worker(1);
    let script = "for n in {1..6}; do\n\
                  head -c 4M /dev/urandom | tee -a $TEST/copy >>state\n\
                  until [[ -e $TEST/go$n ]]; do sleep 0.05; done; done; exit 75";
    let script = format!("{ONCE} {script}; }}; cmp state $TEST/copy");
    let job = grid.submit(
        "1",
        &script,
        "retries = 0\ncheckpoint = { files = ['state'], copy_every = '300ms' }",
    );
    for step in 1..=6 {
        wait_until("the next checkpoint", || newest_size(&grid, job) == Some(step << 22));
        grid.write(&format!("go{step}"), "");
    }
    assert_eq!(grid.finish(job)[0]["state"], "done");
    let stored: u64 = files_in(&grid.path("data/blobs"))
        .iter()
        .flat_map(|it| it.metadata())
        .map(|it| it.size())
        .sum();
    // A copy may fall in the middle of a write, and its last chunk is then stored again.
    assert!(stored < 48 << 20, "{stored} bytes");
}

#[test]
fn an_unchanged_file_is_not_read_again_but_a_mapped_one_is() {
    let grid = Grid::new();
    let worker = grid.worker(1);
    grid.write(
        "mapper.c",
        r#"#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
int main(int count, char **words) {
    int file = open("a-mapped", O_RDWR | O_CREAT, 0644);
    ftruncate(file, 1);
    char *byte = mmap(0, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (*byte = '1'; access(words[1], F_OK); usleep(10000));
    *byte = '2';
    pause();
}"#,
    );
    std::process::Command::new("cc")
        .current_dir(grid.root())
        .args(["-w", "-o", "mapper", "mapper.c"])
        .text();
    let script = "head -c 1M /dev/urandom >big; $TEST/mapper $TEST/go & while :; do echo $((++n)) >tick; sleep 0.1; done";
    let job = grid.submit(
        "1",
        script,
        "checkpoint = { files = ['a-mapped', 'big', 'tick'], copy_every = '200ms' }",
    );
    let newest = || grid.api("GET", &format!("jobs/{job}/units/1"), "").1["checkpoints"][1].clone();
    let read = |worker: u32| {
        let io = std::fs::read_to_string(format!("/proc/{worker}/io")).unwrap();
        io.lines().next().unwrap()["rchar: ".len()..].parse::<u64>().unwrap()
    };
    wait_until("copies that leave the large file unread", || {
        let (before, sequence) = (read(worker.id()), newest()["sequence"].as_u64());
        wait_until("two more", || newest()["sequence"].as_u64() > sequence.map(|it| it + 1));
        sequence.is_some() && read(worker.id()) - before < 1 << 20
    });
    grid.write("go", "");
    let changed = gleaner_workunits::Digest::of("2").to_string();
    wait_until("the mapped file's change", || newest()["files"][0]["sha256"] == changed);
}
