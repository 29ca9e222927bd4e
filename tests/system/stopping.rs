//! Nodes go back whatever else is broken.

use nix::sys::signal::Signal;

use crate::standin::Standin;
use crate::support::{Process, Run, Site, wait_until};

/// A scavenger that has seen its two placeholders run.
fn at_work(settings: &str) -> (Standin, Process) {
    let site = Standin::pbs(2, &format!("grace = '1s'\n{settings}"));
    let scavenger = site.start_scavenger();
    site.submit("1-9", "sleep 9999", "");
    site.wait_for_sleepers(4);
    site.wait_for_polls(2);
    (site, scavenger)
}

#[test]
fn a_mistake_in_the_file_keeps_no_command_from_giving_back() {
    for (command, code) in [("stop", 0), ("uninstall", 0), ("run --for 10s", 2)] {
        let (site, scavenger) = at_work("");
        drop(scavenger);
        site.write("scavenger.toml", site.read("scavenger.toml").replace("state_dir", "state_dri"));
        let ran = site.scavenger(command).ran();
        assert!(ran.code == Some(code) && ran.stderr.contains("state_dri"), "{ran:?}");
        wait_until(command, || site.own_jobs().is_empty());
    }
}

#[test]
fn stop_cancels_what_it_remembers_when_no_poll_works() {
    let (site, scavenger) = at_work("");
    drop(scavenger);
    site.write("scavenger.toml", site.read("scavenger.toml") + "\nsubmit.partitions = ['wrokq']");
    assert!(site.scavenger("stop").text().contains("ended 2 placeholders"));
    wait_until("them to go", || site.own_jobs().is_empty());
}

#[test]
fn ctrl_c_outlasts_commands_that_fail_for_a_while() {
    let (site, mut scavenger) = at_work("");
    let (real, flaky) = (site.command_path("pbsnodes"), site.path("flaky"));
    let script = site.write(
        "script",
        format!("#!/bin/sh\nrm {flaky:?}.* 2>/dev/null && exit 1\nexec {real:?} \"$@\"\n"),
    );
    std::process::Command::new("install").arg(script).arg(&flaky).text();
    site.write("scavenger.toml", site.read("scavenger.toml") + "\ncommands.pbsnodes = 'flaky'");
    wait_until("the new settings", || site.read("scavenger.log").contains("have changed"));
    site.wait_for_polls(1);
    scavenger.signal(Signal::SIGSTOP);
    site.write("flaky.fails", "");
    scavenger.signal(Signal::SIGINT);
    scavenger.signal(Signal::SIGCONT);
    assert!(scavenger.ended().success());
    assert_eq!(site.own_jobs(), [""; 0]);
}

#[test]
fn a_state_file_that_cannot_be_read_is_kept_and_no_node_is_taken() {
    let (site, scavenger) = at_work("");
    drop(scavenger);
    let file = site.folder().join("state/state.json");
    let whole = std::fs::read_to_string(&file).unwrap();
    for broken in [&whole[..whole.len() / 2], &whole.replace("\"format\":1", "\"format\":99")] {
        std::fs::write(&file, broken).unwrap();
        let _scavenger = site.start_scavenger();
        wait_until("the nodes to go back", || site.own_jobs().is_empty());
        assert!(site.scavenger("status").text().contains("what is left of the budget is unknown"));
        assert_eq!(std::fs::read_to_string(&file).unwrap(), broken);
        std::fs::write(&file, &whole).unwrap();
        site.wait_for_sleepers(4);
    }
}

#[test]
fn a_run_that_is_itself_a_job_leaves_no_placeholder_unwatched() {
    let (site, scavenger) = at_work("");
    drop(scavenger);
    site.scavenger("run --for 2s").env("SLURM_JOB_ID", "7").text();
    assert_eq!(site.own_jobs(), [""; 0]);
}
