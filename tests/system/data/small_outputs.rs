//! Outputs that travel inside their reports, and are kept in the database.

use gleaner_protocol::work::Event;
use gleaner_workunits::files::SmallFile;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{Digest, Span, StoredFile};
use serde_json::json;

use crate::support::{FakeWorker, Grid, Run};

const SCRIPT: &str =
    "mkdir o; echo $1 >o/own; echo same >o/same; : >o/empty; head -c 4097 /dev/zero >o/large";

#[test]
fn they_reach_every_reader_and_go_with_their_last_job() {
    let grid = Grid::new();
    let _worker = grid.worker(2);
    for _ in 0..2 {
        grid.finish(grid.submit("1-3", SCRIPT, "outputs = ['o']"));
    }
    let later = grid.submit("1", "cat inputs/1/*/o/{own,empty}", "inputs_from = [1]");
    assert_eq!(grid.finish(later)[0]["stdout"], "1\n2\n3\n");
    let same = Digest::of("same\n");
    let bearer = format!("Authorization: Bearer {}", grid.token());
    let (_, rest) = grid.http(
        &format!("GET /api/v1/blobs/{same}"),
        &format!("{bearer}\r\nRange: bytes=2-"),
        "",
    );
    assert!(rest.ends_with("\r\n\r\nme\n"), "{rest}");

    grid.ask("delete 1");
    grid.gleaner("results 2 --out out").text();
    let read = ["own", "same", "empty", "large"].map(|name| grid.read(&format!("out/3/o/{name}")));
    assert_eq!(read, ["3\n", "same\n", "", &"\0".repeat(4097)]);
    let small =
        || grid.api("POST", "small-blobs", json!([same, Digest::of(&read[3])]).to_string()).1;
    assert_eq!(small(), json!(["c2FtZQo="]));
    grid.ask("delete 2");
    assert_eq!(small(), json!([]));
}

#[test]
fn a_backup_has_them_and_a_stranger_does_not() {
    let mut grid = Grid::local();
    let _worker = grid.worker(1);
    grid.finish(grid.submit("1", SCRIPT, "outputs = ['o']"));
    assert_eq!(grid.blob_count(), 2, "the program and the large output");
    grid.ask("project add hers");
    let token = grid.gleaner("user add ann --project hers").text();
    let bearer = format!("Authorization: Bearer {}", token.trim());
    let (_, answer) =
        grid.http("POST /api/v1/small-blobs", &bearer, json!([Digest::of("1\n")]).to_string());
    assert!(answer.ends_with("\r\n\r\n[]"), "{answer}");

    grid.gleaner("backup --data data copy").text();
    grid.kill_server();
    std::fs::remove_dir_all(grid.path("data")).unwrap();
    std::fs::rename(grid.path("copy"), grid.path("data")).unwrap();
    grid.start_server();
    grid.confirm_tokens();
    grid.gleaner("results 1 --out out").text();
    assert_eq!(grid.read("out/1/o/own"), "1\n");
}

#[tokio::test]
async fn a_result_is_none_if_the_content_that_came_is_not_its_files() {
    let grid = Grid::new();
    let job = grid.submit("1", "", "outputs = ['out']");
    let worker = FakeWorker::new(&grid, "a").await;
    let (path, sha256) = ("out".parse().unwrap(), Digest::of("right"));
    let outputs = vec![StoredFile { path, sha256, size: 5, executable: false }];
    let ended =
        FakeWorker::ended(&worker.lease().await[0], Ending::Finished { outputs }, Span::ZERO);
    worker
        .report(vec![Event { small_outputs: vec![SmallFile("wrong".into())], ..ended }])
        .await
        .unwrap();
    assert_eq!(grid.units(job, "waiting"), 1);
    assert_eq!(
        grid.api("POST", "small-blobs", json!([Digest::of("wrong")]).to_string()).1,
        json!([])
    );
}
