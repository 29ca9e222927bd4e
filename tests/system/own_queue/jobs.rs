//! Many jobs under one scavenger.

use std::io::Read;
use std::thread;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::jobs::column;
use crate::standin::Standin;
use crate::support::walk::{WALKS, walk_alone, write_walk};
use crate::support::{Account, Home, Run, Site, wait_until};

#[test]
fn jobs_share_one_scavenger_by_priority_and_wait_for_each_other() {
    let site = Standin::pbs(1, "");
    let account = Account::on(&site);
    let submit = |word: &str, more: &str| {
        let script = "echo $WORD >>$TEST/order; echo $WORD $(cat inputs/1/1/out) | tee out";
        site.job("1", script, &format!("outputs = ['out']\nneeds.cores = 2\n{more}"));
        account.gleaner("submit job.toml").env("WORD", word).ran()
    };
    let first = submit("first", "");
    assert!(first.stdout == "1\n" && first.stderr.contains("scavenger install"), "{first:?}");
    submit("later", "inputs_from = [1]\npriority = 9");
    submit("urgent", "priority = 5");
    submit("dropped", "");
    assert_eq!(account.ask("cancel 4")["state"], "cancelled");

    let _scavenger = account.start_scavenger();
    account.gleaner("wait 2").text();
    assert_eq!(site.read("order"), "urgent\nfirst\nlater\n");
    account.gleaner("results 2 --out out").text();
    assert_eq!(site.read("out/1/out"), "later first\n");
    assert!(account.gleaner("logs 3").text().contains("urgent"));
    let states = column(account.ask("status").as_array().unwrap(), "state");
    assert_eq!(states, json!(["done", "done", "done", "cancelled"]));
    account.gleaner("user list").is_refused("no server is known");
    assert_eq!(site.ask("status"), json!([]), "a login goes before the queue");
}

#[test]
fn a_large_input_reaches_the_nodes_with_no_second_copy_on_the_shared_disk() {
    let site = Standin::pbs(1, "");
    let account = Account::on(&site);
    let mut noise = Vec::new();
    std::fs::File::open("/dev/urandom").unwrap().take(9 << 20).read_to_end(&mut noise).unwrap();
    site.write("database", noise);
    let script = "cmp database $TEST/database && find $TEST -path '*/spool/*' -size +8M -printf %n";
    site.job("1", script, "shared = ['database']");
    account.ask("submit job.toml");
    let _scavenger = account.start_scavenger();
    assert_eq!(account.finish(1)[0]["stdout"], "2", "the links to the spool's blob");
}

#[test]
fn work_goes_on_over_short_runs_and_a_waiting_command_keeps_none_out() {
    let site = Standin::pbs(1, "");
    let account = Account::on(&site);
    site.write("gate", "");
    write_walk(&site, WALKS[0], 2, 0.05);
    account.ask("submit walk.toml");
    let mut waiter = account.gleaner("wait 1").stderr(site.log("wait")).start();
    let scavenger = account.start_scavenger();
    site.wait_for_sleepers(2);
    drop(scavenger);
    // Nobody else is there to take the checkpoints.
    account.gleaner("scavenger stop").text();
    assert_eq!(account.ask("status 1")["units"]["waiting"], 2);
    account.gleaner("scavenger start").text();

    std::fs::remove_file(site.path("gate")).unwrap();
    wait_until("the job", || {
        account.gleaner("scavenger run --for 3s").text();
        account.ask("status 1")["state"] == "done"
    });
    assert!(waiter.ended().success());
    for (row, index) in account.finish(1).iter().zip(1..) {
        assert!(row["stdout"] == walk_alone(index, WALKS[0].0).0 && row["resumes"] != 0, "{row}");
    }
}

#[test]
fn commands_at_once_each_get_a_job_of_their_own_whoever_has_the_lock() {
    let site = Standin::pbs(1, "");
    let account = Account::on(&site);
    site.owner_submits(1, false);
    let submit_many = || {
        let commands = [0; 8].map(|_| account.gleaner("submit --range 1 -- true"));
        let threads = commands.map(|mut command| thread::spawn(move || command.text()));
        threads.map(|it| it.join().unwrap().trim().parse::<u32>().unwrap())
    };
    let mut jobs = Vec::from(submit_many());
    let scavenger = account.start_scavenger();
    site.wait_for_polls(1);
    jobs.extend(submit_many());
    scavenger.signal(Signal::SIGSTOP);
    jobs.extend(submit_many());
    scavenger.signal(Signal::SIGCONT);
    jobs.extend(submit_many());
    jobs.sort_unstable();
    assert_eq!(jobs, Vec::from_iter(1..=32));
    assert_eq!(account.ask("status").as_array().unwrap().len(), 32);
}

#[test]
fn an_mpi_job_goes_through_the_queue_and_can_be_looked_into() {
    let site = Standin::pbs(1, "[mpi]\nlaunchers.own = 'env'");
    let account = Account::on(&site);
    let _scavenger = account.start_scavenger();
    site.wait_for_polls(2);
    let script = format!(
        "echo $WORD; echo wrote >log; until [ -e {:?} ]; do sleep 0.1; done",
        site.path("go")
    );
    account.gleaner("mpi submit -n 1 --time 1min -- sh -c").arg(script).env("WORD", "said").text();
    wait_until("its output", || account.gleaner("peek 1").ran().stdout == "said\n");
    assert_eq!(account.gleaner("peek 1 0 log").text(), "wrote\n");
    site.write("go", "");
    assert_eq!(account.finish(1)[0]["outputs"][0]["path"], "log");
}

#[test]
fn a_mail_tells_of_the_end() {
    let site = Standin::pbs(1, "");
    let account = Account::on(&site);
    site.install_sendmail();
    site.job("1", "true", "notify = 'me@example.org'");
    account.ask("submit job.toml");
    let _scavenger = account.start_scavenger();
    wait_until("the mail", || site.read("mail").contains("Subject: Gleaner: job 1 done\n"));
}

#[test]
fn with_neither_a_server_nor_a_scavenger_both_ways_are_named() {
    let home = Home::new();
    home.gleaner("status").is_refused("gleaner login");
    home.gleaner("submit --range 1 -- true").is_refused("gleaner scavenger init");
    assert!(crate::support::is_empty(home.root()));
}
