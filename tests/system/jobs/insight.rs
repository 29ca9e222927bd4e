//! Seeing what happens: what units use, `peek`, and mail.

use crate::support::{Grid, Run, wait_until};

#[test]
fn each_result_has_its_usage_and_needs_that_are_far_off_are_named() {
    let grid = Grid::new();
    let _worker = grid.worker_command(4).args(["--node", "n7", "--memory", "64GiB"]).start();
    let script = "dd if=/dev/zero of=/dev/null bs=$(($1 * 50))M count=1; sleep 0.5";
    let rows = grid.finish(grid.submit("1-3", script, "needs = { cores = 4, memory = '8GiB' }"));
    for (row, mebibytes) in rows.iter().zip([50, 100, 150]) {
        let peak = row["usage"]["peak_memory_bytes"].as_u64().unwrap() >> 20;
        assert!((mebibytes..mebibytes + 40).contains(&peak), "{row}");
        assert!(row["usage"]["wall_seconds"].as_f64() >= Some(0.5) && row["usage"]["node"] == "n7");
    }
    let table = grid.gleaner("results 1 --usage").text();
    assert!(table.contains(",wall_seconds,peak_memory_bytes,node\n") && table.ends_with(",n7\n"));
    let status = grid.gleaner("status 1").text();
    assert!(status.contains("`needs.memory` is 8GiB; with 256MiB"), "{status}");
    assert!(status.contains("`needs.cores` gives each 4 cores; with 1"), "{status}");
}

#[test]
fn peek_shows_the_end_of_a_running_unit_s_output_or_file_and_nothing_outside() {
    let grid = Grid::new();
    let _worker = grid.worker(1);
    let script = "seq 100000 | tee log; echo oops >&2; ln -s $TEST/job.toml link; mkfifo pipe\n\
                  until [[ -e $TEST/go ]]; do sleep 0.05; done";
    grid.submit("1-2", script, "");
    wait_until("its output", || grid.gleaner("peek 1 1").ran().stderr.contains("oops"));
    let end = grid.gleaner("peek 1 1 log").text();
    assert!(end.starts_with("97") && end.ends_with("\n100000\n") && end.len() <= 16 << 10);
    assert_eq!(grid.gleaner("peek 1 1").text(), end);
    grid.gleaner("peek 1 1 lgo").is_refused("the folder has link, log, pipe, program");
    for outside in ["link", "pipe", "../x", "/etc/passwd"] {
        grid.gleaner(&format!("peek 1 1 {outside}")).is_refused(outside);
    }
    grid.gleaner("peek 1 2").is_refused("has not started");
    grid.write("go", "");
    grid.finish(1);
    grid.gleaner("peek 1 1 log").is_refused("is not running");
}

#[test]
fn a_mail_tells_of_a_job_s_end_and_of_its_own_pause() {
    let grid = Grid::new();
    grid.job("1", "true", "notify = '-oQ/tmp me@example.org'");
    grid.gleaner("submit job.toml").is_refused("is not one mail address");
    grid.install_sendmail();
    let _worker = grid.worker(2);
    grid.submit("1", "true", "notify = 'me@example.org'\nname = 'Bcc: you@example.org'");
    wait_until("the mail", || grid.read("mail").contains("1 of 1 units are done"));
    let mail = grid.read("mail");
    assert!(
        mail.starts_with("-i me@example.org\nTo: me@example.org\nSubject: Gleaner: job 1 done\n")
    );
    assert!(!mail.split("\n\n").next().unwrap().contains("you@"), "{mail}");
    grid.submit("1-1000", "exit 1", "notify = 'me@example.org'\nretries = 0");
    wait_until("the next", || grid.read("mail").contains("Subject: Gleaner: job 2 paused\n"));
    assert_eq!(grid.read("mail").matches("Subject:").count(), 2);
}
