//! `gleaner run` and `gleaner demo`, which need no server.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Home, Run, is_empty, processes_in, wait_until};

#[test]
fn an_interrupted_run_continues_from_its_checkpoints() {
    let home = Home::new();
    let script = "echo $1 $GLEANER_RESUMED >>$TEST/starts\n\
                  if (($1 == 2)) && [[ ! -e state ]]; then\n\
                  trap 'trap \"\" TERM; echo half >state; exit 0' TERM\n\
                  touch $TEST/waiting; while :; do sleep 0.1; done\nfi\n\
                  cat state >answer 2>/dev/null; echo whole";
    home.job("1-3", script, "files = ['data']\noutputs = ['answer']\ncheckpoint.files = ['state']");
    home.write("data", "1");
    let run = || home.gleaner("run job.toml --cores 1 --out out");
    let mut first = run().stderr(home.log("run")).start();
    wait_until("the second unit", || home.path("waiting").exists());
    first.signal(Signal::SIGINT);
    assert_eq!(first.ended().code(), Some(1));

    home.write("data", "2");
    run().is_refused("have changed");
    home.write("data", "1");
    run().text();
    run().text();
    assert_eq!(home.read("starts").lines().filter(|start| start.starts_with('1')).count(), 1);
    assert!(home.read("out/results.csv").contains("\n2,done,,0,whole,false,2,1,"));
    assert_eq!(home.read("out/2/answer"), "half\n");
}

#[test]
fn a_run_survives_kill_9_and_never_packs_its_own_results() {
    let home = Home::new();
    home.write("job/job.toml", "command = ['sh', 'step']\nfiles = ['.']\nsplit.range = '1-2'");
    home.write("job/step", "touch $TEST/began; until [ -e $TEST/go ]; do sleep 0.1; done; ls");
    let run = || home.gleaner("run job/job.toml --out job/out --scratch scratch");
    let first = run().stderr(home.log("run")).start();
    wait_until("a unit", || home.path("began").exists());
    drop(first);
    wait_until("the programs to end", || processes_in(&home.path("scratch")).is_empty());

    home.write("go", "");
    run().text();
    assert_eq!(home.read("job/out/results.csv").matches("\"job.toml\nstep\"").count(), 2);
}

#[test]
fn a_run_that_cannot_start_leaves_nothing_and_a_failed_one_says_why() {
    let home = Home::new();
    home.job("1-2", "echo broken >&2; exit 3", "needs.cores = 2");
    home.gleaner("run job.toml --cores 1").is_refused("a unit needs 2 cores");
    let program = home.read("program");
    home.write("program", program.replace("bash", "absent"));
    home.gleaner("run job.toml --cores 2").is_refused("interpreter is missing");
    assert!(!home.path("results").exists());

    home.write("program", program);
    assert_eq!(home.gleaner("run job.toml --cores 2").ran().code, Some(1));
    assert!(home.read("results/results.csv").contains("\n2,failed,exit code 3,3,"));
    assert!(home.read("results/failed.log").contains("broken"));

    home.write("mine/results.csv", "precious");
    home.gleaner("run job.toml --cores 2 --out mine").is_refused("not from a run of this job");
}

#[test]
fn a_first_run_that_cannot_go_on_keeps_its_checkpoint() {
    let home = Home::new();
    let script = "#!/bin/bash\n[[ -e state ]] && exec cat state\n\
                  echo saved >state; mv $TEST/software $TEST/away; exit 75";
    let program = home.path("software/model");
    home.write("software/source", script);
    Command::new("install").arg(home.path("software/source")).arg(&program).text();
    home.write(
        "job.toml",
        format!("command = [{program:?}]\nsplit.range = '1'\ncheckpoint.files = ['state']"),
    );
    home.gleaner("run job.toml").is_refused("there is no such program");
    std::fs::rename(home.path("away"), home.path("software")).unwrap();
    home.gleaner("run job.toml").text();
    assert!(home.read("results/results.csv").contains("\n1,done,,0,saved,"));
}

#[test]
fn the_demo_needs_only_the_binary_and_gets_the_published_count() {
    let home = Home::new();
    let mut demo = home.gleaner("demo --headless --json");
    let summary = demo.env("PATH", "").env("TMPDIR", home.root()).json();
    assert!(summary["answer"] == 171_200 && summary["units"] == 343, "{summary}");
    for figure in ["yields", "resumes", "harvest_pct"] {
        assert!(summary[figure].as_f64() > Some(0.0), "{summary}");
    }
    assert!(is_empty(home.root()) && processes_in(home.root()).is_empty());
}
