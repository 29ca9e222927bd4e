//! Backups, damage, and what is cleared away.

use std::fs;
use std::os::unix::fs::FileExt;

use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Streams;
use gleaner_workunits::{Digest, Span};
use nix::sys::signal::Signal;

use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{FakeWorker, Grid, Run, wait_until};

fn path_of(blob: Digest) -> String {
    format!("data/blobs/{:.2}/{blob}", blob.to_string())
}

#[test]
fn a_backup_of_a_busy_server_replaces_a_ruined_one() {
    let mut grid = Grid::local();
    grid.shorten_leases();
    let worker = grid.worker(4);
    let job = submit_walk(&grid, WALKS[2], 16, 0.02);
    for done in [1, 5] {
        wait_until("results", || grid.units(job, "done") >= done);
        grid.gleaner("backup --data data copy").text();
    }
    grid.gleaner("backup --data data data").is_refused("neither empty nor an earlier backup");
    let later = grid.submit("1", "true", "");
    drop(worker);
    grid.kill_server();

    let database = fs::File::options().write(true).open(grid.path("data/gleaner.db")).unwrap();
    database.write_all_at(&[0; 4096], 0).unwrap();
    fs::remove_file(grid.path("data/gleaner.db-wal")).unwrap();
    grid.gleaner("server --listen 127.0.0.1:0 --data data")
        .is_refused("cannot open data/gleaner.db");
    fs::remove_file(grid.path("data/gleaner.db")).unwrap();
    grid.gleaner("server --listen 127.0.0.1:0 --data data")
        .is_refused("belongs to another database");

    fs::remove_dir_all(grid.path("data"))
        .and_then(|()| fs::rename(grid.path("copy"), grid.path("data")))
        .unwrap();
    grid.start_server();
    grid.confirm_tokens();
    assert!(grid.units(job, "done") >= 5 && grid.submit("1", "true", "") > later);
    let _worker = grid.worker(4);
    grid.finish(job);
    assert_exact(&grid, job, "append", 16);
}

#[test]
fn a_cluster_continues_from_a_checkpoint_in_a_backup() {
    let mut grid = Grid::local();
    grid.shorten_leases();
    let token = grid.gleaner("cluster add alpha").text();
    let start = |grid: &Grid| grid.worker_command(1).env("GLEANER_TOKEN", &token).start();
    let script = "cat state || { echo saved >new; mv new state; sleep 9999; }";
    let job = grid.submit("1", script, "checkpoint = { files = ['state'], copy_every = '100ms' }");
    let worker = start(&grid);
    wait_until("a checkpoint", || grid.attempts(job).iter().any(|it| it["kept_seconds"] != 0.0));
    drop(worker);
    grid.gleaner("backup --data data copy").text();
    grid.kill_server();
    fs::remove_dir_all(grid.path("data")).unwrap();
    fs::rename(grid.path("copy"), grid.path("data")).unwrap();
    grid.start_server();
    grid.confirm_tokens();
    let _worker = start(&grid);
    assert_eq!(grid.finish(job)[0]["stdout"], "saved\n");
}

#[test]
fn a_damaged_blob_is_named_and_sending_it_again_mends_it() {
    let (grid, table) = (Grid::local(), format!("a\n{}", "1\n".repeat(50_000)));
    grid.write("job.toml", "command = ['true']\nsplit.table = 't.csv'");
    grid.write("t.csv", &table);
    grid.gleaner("submit job.toml").text();
    grid.write(&path_of(Digest::of(&table)), table.replacen('1', "2", 1));
    let ran = grid.gleaner("backup --data data copy").ran();
    assert!(ran.code == Some(1) && ran.stderr.contains(&Digest::of(&table).to_string()), "{ran:?}");
    grid.gleaner("submit job.toml").text();
    assert_eq!(grid.ask("backup --data data copy")["new_blobs"], 1);

    fs::rename(grid.path("data/blobs"), grid.path("elsewhere")).unwrap();
    grid.gleaner("backup --data data copy").is_refused("blobs are not there");
    assert_eq!(grid.read(&path_of(Digest::of(&table)).replace("data", "copy")), table);
}

#[tokio::test]
async fn the_store_shrinks_by_itself_and_keeps_an_upload_in_flight() {
    let mut grid = Grid::local();
    let (mut worker, job) = (FakeWorker::new(&grid, "a").await, grid.submit("1-1000", "true", ""));
    let mut streams = Streams::default();
    streams.stdout.head = vec![b'x'; 20_000];
    let events = worker.next_leases(1000, None).await.into_iter().map(|(_, lease)| {
        gleaner_protocol::work::Event {
            streams: Some(streams.clone()),
            ..FakeWorker::ended(&lease, Ending::Finished { outputs: Vec::new() }, Span::ZERO)
        }
    });
    worker.report(events.collect()).await.unwrap();
    let [stray, fresh] = ["stray", "fresh"].map(Digest::of);
    grid.write(&path_of(stray), "stray");
    grid.api("PUT", &format!("blobs/{fresh}"), "fresh");

    grid.gleaner(&format!("delete {job}")).text();
    assert!(grid.path(&path_of(fresh)).exists());
    grid.server().signal(Signal::SIGTERM);
    assert!(grid.server_mut().ended().success());
    assert!(grid.path("data/gleaner.db").metadata().unwrap().len() < 1 << 20);
    assert!(!grid.path("data/gleaner.db-wal").exists(), "a graceful end leaves one whole file");
    grid.start_server_with("--sweep");
    assert_eq!(grid.blob_count(), 0);
}
