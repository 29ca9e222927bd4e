//! One account with no server, on login nodes that share only a folder.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::operations::hard_places::{without_locks, wrapped};
use crate::support::walk::{WALKS, walk_alone, write_walk};
use crate::support::{Account, Run, Testbed, wait_until};

const UNITS: u32 = 12;

/// Runs with a name, processes and a network of its own. Locks fail on one host, and on the other
/// they seem to work.
fn from_host(account: &Account<Testbed>, host: usize, line: &str) -> Command {
    let library = account.0.path("locks.so").display().to_string();
    let (name, say) = [("login1", ""), ("login2", "SAY=1")][host];
    let script = format!(
        "exec unshare --uts --pid --net --fork --kill-child --mount-proc sh -c 'hostname {name} && \
         exec setpriv --reuid grid --regid grid --init-groups env LD_PRELOAD={library} {say} \"$@\"' - \"$@\""
    );
    let mut command = wrapped(&script, &account.gleaner(line));
    command.env("PATH", "/usr/bin:/bin");
    command
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn three_jobs_are_exact_through_kills_suspensions_and_commands_from_two_hosts() {
    let bed = Testbed::new(3, "");
    let (account, library) = (Account::on(&bed), without_locks(&bed));
    let start = || {
        let mut scavenger = account.gleaner("scavenger run");
        scavenger.env("LD_PRELOAD", &library).stderr(bed.log("scavenger")).start()
    };
    let ask = |host, line: &str| from_host(&account, host, &format!("--json {line}")).json();
    let (gate, mut scavenger) = (bed.write("gate", ""), start());
    for (job, (kind, keys)) in WALKS.into_iter().enumerate() {
        write_walk(&bed, (kind, &format!("priority = {job}\n{keys}")), UNITS, 0.05);
        assert_eq!(ask(job % 2, "submit walk.toml")["id"], job + 1);
    }

    let is_over = AtomicBool::new(false);
    // What a command was told is never taken back, and no job is made twice.
    let visit = |host| {
        let (mut own, mut seen) = (Vec::new(), Vec::<Value>::new());
        while !is_over.load(Ordering::Relaxed) {
            let job = ask(host, "submit --range 1 -- true")["id"].as_u64().unwrap();
            ask(host, &format!("cancel {job}"));
            own.push(job);
            let rows = ask(host, "results 3").as_array().unwrap().clone();
            assert!(seen.iter().all(|row| rows.contains(row)), "{seen:?}\n{rows:?}");
            seen = rows;
        }
        own
    };
    let mut jobs = thread::scope(|scope| {
        let visitors = [0, 1].map(|host| scope.spawn(move || visit(host)));
        let mut random = StdRng::seed_from_u64(20);
        for round in 0..12 {
            if round == 2 {
                std::fs::remove_file(&gate).unwrap();
            }
            // The pauses choose the moments. A long one lets another host take the queue over.
            thread::sleep(Duration::from_millis(random.random_range(500..4000)));
            if round % 2 == 0 {
                drop(scavenger);
                scavenger = start();
            } else {
                scavenger.signal(Signal::SIGSTOP);
                thread::sleep(Duration::from_millis(random.random_range(5000..15000)));
                scavenger.signal(Signal::SIGCONT);
            }
        }
        is_over.store(true, Ordering::Relaxed);
        visitors.map(|it| it.join().unwrap()).concat()
    });
    jobs.sort_unstable();
    assert_eq!(jobs, Vec::from_iter(4..=account.ask("status").as_array().unwrap().len() as u64));

    for (job, (kind, _)) in (1..).zip(WALKS) {
        let (rows, out) = (account.finish(job), format!("slurm/home/grid/out{job}"));
        ask(1, &format!("results {job} --out {out}"));
        assert_eq!(rows.len(), UNITS as usize);
        for (row, index) in rows.iter().zip(1..) {
            let (stdout, steps) = walk_alone(index, kind);
            assert!(row["state"] == "done" && row["stdout"] == stdout, "{row}");
            assert_eq!(bed.read(&format!("{out}/{index}/steps")), steps);
        }
    }
    assert!(!bed.path("slurm/home/grid/state/queue/gleaner.db").exists(), "no takeover");
    bed.wait_for_no_placeholders();
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn an_update_runs_only_what_has_changed() {
    let bed = Testbed::new(3, "");
    let (account, starts) = (Account::on(&bed), "slurm/home/grid/starts");
    let _scavenger = account.start_scavenger();
    bed.write("job.toml", "command = ['./program', '{x}']\nsplit.table = 't.csv'");
    let mut before = 0;
    let mut units_run = |factor: u32, rows: u32, options: &str| {
        let script =
            format!("#!/bin/sh\necho $1 >>{:?}; echo $(($1 * {factor}))", bed.path(starts));
        bed.write("program", script);
        bed.write(
            "t.csv",
            format!("x\n{}", String::from_iter((0..rows).map(|x| format!("{x}\n")))),
        );
        let job = account.ask(&format!("submit job.toml {options}"))["id"].clone();
        wait_until("its end", || account.ask(&format!("status {job}"))["state"] == "done");
        // A unit starts twice if it gets to a placeholder that is just being given back as idle.
        let all = bed.read(starts);
        let new = &all[std::mem::replace(&mut before, all.len())..];
        std::collections::HashSet::<&str>::from_iter(new.lines()).len()
    };
    assert_eq!(units_run(2, 1000, ""), 1000);
    assert_eq!(units_run(2, 1010, "--update 1"), 10);
    assert_eq!(units_run(3, 1011, "--update 2 --keep-done"), 1);
    assert_eq!(units_run(4, 1011, "--update 3"), 1011);
    let products =
        |job| Vec::from_iter(account.finish(job).iter().map(|row| row["stdout"].clone()));
    assert_eq!([&products(3)[1009], &products(3)[1010]], ["2018\n", "3030\n"]);
    assert!(products(4).iter().zip(0..).all(|(stdout, x)| *stdout == format!("{}\n", 4 * x)));
}
