//! Workers' tokens, tokens that are replaced in use, and those that a restore brings back.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::standin::Standin;
use crate::support::{Grid, Run, Site, wait_until};
use crate::web::Visitor;

fn token(grid: &Grid, id: &Value) -> Value {
    let tokens = grid.ask("token list");
    tokens.as_array().unwrap().iter().find(|it| it["id"] == *id).unwrap().clone()
}

#[test]
fn a_workers_token_runs_units_and_the_list_shows_its_machine() {
    let grid = Grid::new();
    let added = grid.ask("token add --worker --label pc");
    let (secret, listed) = (added["token"].as_str().unwrap(), token(&grid, &added["id"]));
    assert_eq!((&listed["worker"], &listed["last_used_at"]), (&json!(true), &json!(null)));
    grid.gleaner("submit --range 1 -- true")
        .env("GLEANER_TOKEN", secret)
        .is_refused("only run units");
    assert!(token(&grid, &added["id"])["last_used_at"].is_u64());

    let job = grid.submit("1-2", "(($1 == 1)) || exec sleep 9999", "");
    let running = grid.worker_command(3).env("GLEANER_TOKEN", secret).start();
    wait_until("one unit to run on", || {
        grid.units(job, "done") == 1 && grid.ask("workers")[0]["running"] == 1
    });
    let (worker, node) = (&grid.ask("workers")[0], &grid.attempts(job)[0]["node"]);
    assert!(
        worker["node"] == *node && worker["cores"] == 3 && worker["silent"] == false,
        "{worker}"
    );
    let node = node.as_str().unwrap();
    assert!(grid.gleaner("workers").text().lines().nth(1).unwrap().starts_with(node));
    assert!(Visitor::admin(&grid).read("/workers").contains(node));
    running.signal(Signal::SIGTERM);
    wait_until("it to leave the list", || grid.ask("workers") == json!([]));
}

#[test]
fn a_token_is_replaced_under_a_scavenger_and_its_workers() {
    let site = Standin::pbs(1, "");
    let job =
        site.submit("1", &format!("until [[ -e {:?} ]]; do sleep 0.1; done", site.path("go")), "");
    let _scavenger = site.start_scavenger();
    wait_until("it to run", || site.attempts(job).len() == 1);
    let replace = || {
        let added = site.ask("token add --cluster alpha");
        site.write("cluster.token", added["token"].as_str().unwrap());
        added["id"].clone()
    };
    // First with no hurry, and then at once.
    let second = replace();
    wait_until("the new one to be used", || token(&site, &second)["last_used_at"].is_u64());
    site.ask("token revoke 2");
    replace();
    site.ask(&format!("token revoke {second}"));
    let seen = || site.ask("workers")[0]["last_seen"].as_u64().unwrap();
    let before = seen();
    wait_until("the worker to be heard from", || seen() > before + 2);
    site.wait_for_polls(2);

    site.write("cluster.token", "mistyped");
    wait_until("an alarm", || site.gleaner("events").text().contains("refused: it is wrong"));
    site.write("go", "");
    assert_eq!(site.finish(job)[0]["attempts"], 1);
}

/// `restore` turns the server's data into what it was when `back_up` was called.
fn restores(mut grid: Grid, back_up: impl Fn(&Grid), restore: impl Fn(&Grid)) {
    grid.shorten_leases();
    let thief = Visitor::made_by(&grid, "user add thief");
    grid.api("PUT", "users/thief/password", r#"{"password": "long enough"}"#);
    let (browser, old_admin) = (thief.in_a_browser(), grid.token());
    let job = grid.submit("1", "until [[ -e $TEST/go ]]; do sleep 0.1; done", "");
    let _worker = grid.worker(1);
    wait_until("it to run", || grid.attempts(job).len() == 1);
    back_up(&grid);
    let (lost, newcomer) = (grid.submit("1", "true", ""), Visitor::made_by(&grid, "token add"));
    grid.ask("token revoke 2");
    grid.kill_server();
    restore(&grid);

    // The hold outlasts a restart.
    for _ in 0..2 {
        grid.kill_server();
        grid.start_server();
        grid.gleaner("status").is_refused("wait until its administrator");
    }
    let nobody = Visitor::nobody(&grid);
    let log_in =
        || nobody.post("/login", &[("name", "thief"), ("password", "long enough")]).status();
    assert_eq!([thief.status("GET /api/v1/jobs"), browser.status("GET /jobs")], [503, 401]);
    assert!(log_in() == 503 && grid.token() != old_admin);
    grid.write("go", "");
    let admin = Visitor::admin(&grid);
    let said = admin.gleaner(&grid, "token list").ran();
    assert!(said.stdout.contains("thief") && said.stderr.contains("up to 2"), "{said:?}");
    assert_eq!(newcomer.status("GET /api/v1/jobs"), 503);
    let log = admin.gleaner(&grid, "events").text();
    assert!(
        log.matches("server: restored").count() == 1 && log.contains("not in the backup"),
        "{log}"
    );
    for line in ["token revoke 2", "token confirm"] {
        admin.gleaner(&grid, line).text();
    }
    assert!(thief.status("GET /api/v1/jobs") == 401 && log_in() == 303);
    assert_eq!(grid.finish(job)[0]["attempts"], 1);
    assert!(grid.submit("1", "true", "") > lost);
}

#[test]
fn a_restored_server_admits_only_its_new_token_until_the_others_are_confirmed() {
    let back_up = |grid: &Grid| drop(grid.gleaner("backup --data data copy").text());
    let restore = |grid: &Grid| {
        fs::remove_dir_all(grid.path("data")).unwrap();
        fs::rename(grid.path("copy"), grid.path("data")).unwrap();
    };
    restores(Grid::local(), back_up, restore);
}

mod replicas {
    use super::*;

    #[test]
    #[ignore = "needs PostgreSQL and S3: use tests/run"]
    fn a_dump_of_postgresql_is_known_for_a_restore() {
        let run = |grid: &Grid, script: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script, "-", grid.database()]).current_dir(grid.root()).text();
        };
        let back_up = |grid: &Grid| run(grid, r#"pg_dump --clean --file dump.sql "$1""#);
        restores(Grid::new(), back_up, |grid| run(grid, r#"psql --file dump.sql "$1""#));
    }
}
