//! The grid's own troubles reach its log and its alerts, once each.

use std::net::TcpListener;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::standin::Standin;
use crate::support::{Disk, Grid, Run, Site, hooks, wait_for, wait_until};
use crate::web::Visitor;

/// Makes hours pass, in the server's eyes.
fn age(grid: &Grid, update: &'static str) {
    let file = grid.path("data/gleaner.db");
    let change = async {
        let database = sqlx::SqlitePool::connect(file.to_str().unwrap()).await.unwrap();
        assert_eq!(sqlx::query(update).execute(&database).await.unwrap().rows_affected(), 1);
    };
    tokio::runtime::Runtime::new().unwrap().block_on(change);
}

fn events(grid: &Grid, kind: &str) -> Vec<Value> {
    let all = grid.ask("events");
    all.as_array().unwrap().iter().filter(|it| it["kind"] == kind).cloned().collect()
}

#[track_caller]
fn detail(grid: &Grid, kind: &str) -> String {
    wait_for(kind, || Some(events(grid, kind).pop()?["detail"].as_str()?.to_owned()))
}

#[test]
fn a_cluster_that_falls_silent_and_returns_is_told_once_by_webhook_and_mail() {
    let (mut grid, listener) = (Grid::local(), TcpListener::bind("127.0.0.1:0").unwrap());
    grid.install_sendmail();
    let alerts =
        format!("--alert http://{}/ --alert me@example.org", listener.local_addr().unwrap());
    let restart = |grid: &mut Grid| {
        grid.kill_server();
        grid.start_server_with(&format!("--lease-time 1s {alerts}"));
    };
    restart(&mut grid);
    let cluster = Visitor::made_by(&grid, "cluster add alpha");
    let call = || {
        let call = cluster
            .ask("POST /api/v1/work/demand")
            .header("gleaner-protocol", gleaner_protocol::PROTOCOL);
        assert_eq!(
            call.body(r#"{"projects":[],"profile":{},"placeholders":{}}"#).send().unwrap().status(),
            200
        );
    };
    call();
    let mut follower = grid.gleaner("events --since 1min -f").stdout(grid.log("events")).start();
    age(&grid, "UPDATE cluster_reports SET seen_at = seen_at - 3600000");
    let silent = "the scavenger of cluster alpha has been silent for 1 h";
    assert_eq!(hooks(&listener, 1)[0]["text"], silent);
    wait_until("the mail", || grid.read("mail").contains(silent));
    assert!(
        grid.read("mail").starts_with(
            "-i me@example.org\nTo: me@example.org\nSubject: Gleaner: cluster silent\n"
        )
    );

    restart(&mut grid);
    call();
    assert_eq!(
        detail(&grid, "cluster_returned"),
        "the scavenger of cluster alpha is heard from again"
    );
    wait_until("it to be followed", || grid.read("events.log").contains("cluster returned"));
    follower.signal(Signal::SIGTERM);
    follower.ended();
    assert_eq!(grid.read("events.log").matches(silent).count(), 1);
    assert_eq!(events(&grid, "cluster_silent").len(), 1);
    assert!(Visitor::admin(&grid).read("/admin/events").contains(silent));
    assert_eq!(grid.gleaner("events --since 2999-01-01").text(), "");
}

#[test]
fn a_refused_token_is_named_once_and_strangers_cannot_fill_the_log() {
    let grid = Grid::new();
    let old = Visitor::made_by(&grid, "token add --label laptop");
    grid.ask("token revoke 2");
    for host in 1..20 {
        old.gleaner(&grid, "status").is_refused("it has been revoked");
        let headers = format!("Authorization: Bearer wrong\r\nX-Forwarded-For: 192.0.2.{host}");
        assert_eq!(grid.http("GET /api/v1/jobs", &headers, "").0, 401);
    }
    let refused = events(&grid, "token_refused");
    let named =
        "token 2 of user admin (laptop), sent from 127.0.0.1, was refused: it has been revoked";
    assert!(refused.len() == 6 && refused[0]["detail"] == named, "{refused:?}");
}

#[test]
fn a_job_with_no_progress_is_told_with_its_name_and_the_reason() {
    let mut grid = Grid::local();
    grid.shorten_leases();
    grid.submit("1", "true", "name = 'sweep'");
    let earlier = "UPDATE jobs SET quiet_since = quiet_since - 4 * 3600000,
         progress = json_set(progress, '$.quiet_since', quiet_since - 4 * 3600000)";
    age(&grid, earlier);
    assert_eq!(
        detail(&grid, "stalled"),
        "job 1 (sweep) has had no result or checkpoint for 4 h: no cluster or worker that may run it \
         is connected"
    );
    assert!(grid.gleaner("events").text().contains("admin: job 1 (sweep) submitted"));
}

#[test]
fn a_spent_budget_is_told() {
    let site = Standin::pbs(1, "");
    let file = site.read("scavenger.toml");
    site.write(
        "scavenger.toml",
        file.replace("'unlimited'", "{ core_hours = 0.001, per = 'month' }"),
    );
    site.submit("1", "true", "");
    let _scavenger = site.start_scavenger();
    assert_eq!(
        detail(&site, "budget_spent"),
        "cluster alpha has spent its budget, and takes no more nodes"
    );
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_disk_is_told_of_while_the_server_still_works() {
    let mut grid = Grid::local();
    grid.kill_server();
    let _disk = Disk::under(grid.path("data"), "512m");
    grid.start_server();
    wait_until("the reserve", || grid.path("data/reserve").exists());
    Command::new("fallocate").args(["-l", "445M"]).arg(grid.path("data/ballast")).text();
    assert!(detail(&grid, "disk_nearly_full").contains("free, of 512"));
    grid.submit("1", "true", "");
}
