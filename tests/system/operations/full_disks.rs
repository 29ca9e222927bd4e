//! Servers and workers on small disks.

use std::process::Command;

use crate::support::{Disk, Grid, Run, wait_until};

#[test]
#[ignore = "needs root: use tests/run"]
fn a_full_server_says_so_and_can_still_cancel_and_delete() {
    let mut grid = Grid::local();
    grid.kill_server();
    let disk = Disk::under(grid.path("data"), "128m");
    grid.start_server();
    let _worker = grid.worker(2);
    let job = grid.submit("1-400", "head -c 2M /dev/urandom >out", "outputs = ['out']");
    let health = || grid.http("GET /healthz", "X: y", "").0;
    wait_until("a full disk", || health() == 507);
    assert!(grid.gleaner("status 1").text().contains("waiting: the server's disk is full"));

    disk.while_full(|| {
        grid.gleaner(&format!("cancel {job}")).text();
        grid.gleaner(&format!("delete {job}")).text();
        wait_until("room", || health() == 200);
    });
}

#[test]
#[ignore = "needs root: use tests/run"]
fn an_output_that_the_server_can_never_hold_fails_its_unit_and_leaves_nothing() {
    let mut grid = Grid::local();
    grid.kill_server();
    let _disk = Disk::under(grid.path("data"), "32m");
    grid.start_server();
    let _worker = grid.worker(1);
    let row =
        &grid.finish(grid.submit("1", "truncate -s 16M out", "outputs = ['out']\nretries = 0"))[0];
    assert!(row["reason"].as_str().unwrap().contains("can never hold"), "{row}");
    assert!(crate::support::is_empty(&grid.path("data/blobs/partial")));
}

#[test]
#[ignore = "needs root: use tests/run"]
fn a_workers_cache_makes_room_on_a_small_disk() {
    let grid = Grid::new();
    std::fs::create_dir(grid.path("scratch")).unwrap();
    let (_disk, _worker) = (Disk::under(grid.path("scratch"), "16m"), grid.worker(1));
    for _ in 0..8 {
        Command::new("sh")
            .current_dir(grid.root())
            .args(["-c", "head -c 3M /dev/urandom >input"])
            .text();
        let job = grid.submit("1", "cp input copy", "files = ['input']\nretries = 0");
        assert_eq!(grid.finish(job)[0]["state"], "done");
    }
}
