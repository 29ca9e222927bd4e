//! From SQLite and a folder to PostgreSQL and S3.

use std::fs;

use gleaner_workunits::Digest;

use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{Grid, Run, wait_until};

fn migrate(grid: &Grid, stores: &str) -> std::process::Command {
    let mut command = grid.gleaner(&format!("migrate --data data {stores}"));
    command.envs(std::env::vars().filter(|(name, _)| name.starts_with("AWS_")));
    command
}

#[test]
#[ignore = "needs PostgreSQL and S3: use tests/run"]
fn a_grid_moves_whole_while_its_workers_compute_on() {
    let (mut grid, stores) = (Grid::local(), Grid::new_stores().unwrap());
    let _worker = grid.worker(4);
    let script = "echo é$1 >small; seq 9999 >large; printf '\\0\\377'; (($1 != 3))";
    grid.finish(grid.submit("1-3", script, "outputs = ['small', 'large']\nretries = 0"));
    grid.write("gate", "");
    let walk = submit_walk(&grid, WALKS[2], 4, 0.02);
    wait_until("checkpoints", || grid.attempts(walk).iter().any(|it| it["kept_seconds"] != 0.0));
    let deleted = grid.submit("1", "true", "needs.gpus = 9");
    ["cancel", "delete"].iter().for_each(|verb| drop(grid.ask(&format!("{verb} {deleted}"))));
    let seen = |grid: &Grid| ["results 1", "logs 1", "user list"].map(|line| grid.ask(line));
    let before = seen(&grid);

    migrate(&grid, &stores).is_refused("stop the server first");
    grid.kill_server();
    assert!(migrate(&grid, &stores).text().contains("all checked"));
    migrate(&grid, &stores).is_refused("has moved");
    for too_few in ["", stores.split(" --blobs").next().unwrap()] {
        let mut server =
            grid.gleaner(&format!("server --listen 127.0.0.1:0 --data data {too_few}"));
        server.is_refused("give --database and --blobs");
    }
    grid.gleaner("backup --data data copy").is_refused("use pg_dump");
    fs::remove_file(grid.path("data/was-migrated")).unwrap();
    migrate(&grid, &stores).is_refused("has a grid already");

    fs::remove_dir_all(grid.path("data/blobs")).unwrap();
    grid.start_server_with(&stores);
    assert_eq!(seen(&grid), before);
    grid.gleaner("results 1 --out out").text();
    assert!(grid.read("out/2/small") == "é2\n" && grid.read("out/2/large").ends_with("\n9999\n"));
    fs::remove_file(grid.path("gate")).unwrap();
    assert!(grid.finish(walk).iter().all(|row| row["attempts"] == 1));
    assert_exact(&grid, walk, "append", 4);
    assert_eq!(grid.submit("1", "true", ""), deleted + 1);
}

#[test]
#[ignore = "needs PostgreSQL and S3: use tests/run"]
fn the_blobs_may_stay_and_a_damaged_one_is_named() {
    let (mut grid, stores) = (Grid::local(), Grid::new_stores().unwrap());
    let database = stores.split(" --blobs").next().unwrap();
    let _worker = grid.worker(1);
    grid.finish(grid.submit("1-2", "head -c 999$1 /dev/zero >out", "outputs = ['out']"));
    grid.kill_server();
    let damaged = Digest::of([0; 9992]).to_string();
    grid.write(&format!("data/blobs/{damaged:.2}/{damaged}"), "other");

    migrate(&grid, "--database postgres://127.0.0.1:1/absent").is_refused("cannot open PostgreSQL");
    let ran = migrate(&grid, database).ran();
    assert!(ran.code == Some(1) && ran.stderr.contains(&damaged), "{ran:?}");
    grid.start_server_with(database);
    grid.gleaner("results 1 --out out --where index=1").text();
    assert_eq!(grid.read("out/1/out").len(), 9991);
}
