//! The server's promises to workers, tried with messages that repeat, come late or overreach.

use gleaner_protocol::jobs::Action;
use gleaner_transport::client::{BlobSource, Error};
use gleaner_workunits::{Digest, InstallationId, JobId, StoredFile};

use crate::support::{FakeWorker, Grid, wait_until};

#[tokio::test]
async fn every_request_can_be_sent_twice() {
    let grid = Grid::new();
    let (job, worker) = (grid.submit("1-5", "true", ""), FakeWorker::new(&grid, "a").await);
    let leases = worker.lease().await;
    assert_eq!((leases.len(), &worker.lease().await), (1, &leases));
    for stdout in ["first", "second"] {
        worker.finish(&leases[0], stdout, &[]).await.unwrap();
    }
    let [row] = &grid.rows(job)[..] else { panic!("one row") };
    assert!(row["stdout"] == "first" && row["attempts"] == 1 && grid.units(job, "waiting") == 4);

    let body = r#"{"command": ["true"], "split": {"range": "1"}}"#;
    let header = format!("Authorization: Bearer {}\r\nIdempotency-Key: k", grid.token());
    for _ in 0..2 {
        assert!(grid.http("POST /api/v1/jobs", &header, body).1.contains(r#"{"id":2"#));
    }
    assert_eq!(grid.http("POST /api/v1/jobs", &header, body.replace("true", "false")).0, 409);
}

#[tokio::test]
async fn the_first_result_stands_even_from_an_expired_lease() {
    let mut grid = Grid::new();
    grid.shorten_leases();
    let job = grid.submit("1", "true", "retries = 0");
    let (slow, quick) = (FakeWorker::new(&grid, "a").await, FakeWorker::new(&grid, "b").await);
    let expired = slow.lease().await;
    wait_until("the lease to expire", || grid.units(job, "waiting") == 1);
    let current = quick.lease().await;

    quick.finish(&expired[0], "forged", &[]).await.unwrap();
    slow.finish(&expired[0], "late", &[]).await.unwrap();
    let (path, sha256) = (grid.write("a", "x"), Digest::of("x"));
    quick.client.upload(&BlobSource { digest: sha256, size: 1, path, offset: 0 }).await.unwrap();
    let file = StoredFile { path: "a".parse().unwrap(), sha256, size: 1, executable: false };
    quick.finish(&current[0], "later", &[file]).await.unwrap();
    assert!(grid.rows(job)[0]["stdout"] == "late" && grid.units(job, "done") == 1);

    let second_file = |grid: &Grid| grid.api("GET", &format!("blobs/{sha256}"), "").0;
    assert_eq!(second_file(&grid), 200);
    grid.kill_server();
    grid.start_server_with("--sweep");
    assert_eq!(second_file(&grid), 404);
}

#[tokio::test]
async fn a_result_without_its_files_or_from_another_installation_is_none() {
    let grid = Grid::new();
    let (job, mut worker) = (grid.submit("1", "true", ""), FakeWorker::new(&grid, "a").await);
    let lease = &worker.lease().await[0];
    let installation = std::mem::replace(&mut worker.sender.installation, InstallationId::random());
    assert!(matches!(worker.finish(lease, "", &[]).await, Err(Error::Refused { status: 409, .. })));

    worker.sender.installation = installation;
    let file = StoredFile {
        path: "a".parse().unwrap(),
        sha256: Digest::of("x"),
        size: 1,
        executable: false,
    };
    worker.finish(lease, "", &[file]).await.unwrap();
    assert!(grid.rows(job).is_empty() && grid.units(job, "waiting") == 1);
}

#[tokio::test]
async fn a_clusters_token_can_only_work() {
    let grid = Grid::new();
    let (job, worker) = (grid.submit("1", "true", ""), FakeWorker::new(&grid, "a").await);
    let (client, job, secret) = (&worker.client, JobId(job.cast_signed()), Digest::of("secret"));
    grid.api("PUT", &format!("blobs/{secret}"), "secret");
    let attempts = [
        client.status(job, None).await.err(),
        client.act(job, Action::Cancel).await.err(),
        client.rerun(job, "key").await.err(),
        client.delete(job).await.err(),
        client.projects().await.err(),
        client.results(job, &Default::default()).await.err(),
        client.attempts(job, &Default::default()).await.err(),
        client.add_cluster("b".parse().unwrap()).await.err(),
        client.login_link().await.err(),
        client.download(secret, &grid.path("stolen")).await.err(),
    ];
    for refusal in attempts {
        assert!(matches!(refusal, Some(Error::Refused { status: 403, .. })), "{refusal:?}");
    }
}

#[test]
fn only_health_needs_no_token_and_errors_are_problems() {
    let grid = Grid::new();
    assert_eq!(grid.http("GET /healthz", "Accept: */*", "").0, 200);
    for request in ["GET /api/v1/jobs", "POST /api/v1/jobs", "POST /api/v1/work/lease"] {
        let (status, reply) = grid.http(request, "Authorization: Bearer gl_wrong", "{}");
        assert!(status == 401 && reply.contains("application/problem+json"), "{reply}");
    }
    for (route, body) in
        [("jobs", "{"), ("jobs", r#"{"comand": []}"#), ("jobs/x/cancel", ""), ("none", "")]
    {
        let (status, problem) = grid.api("POST", route, body);
        assert!((400..500).contains(&status) && problem["status"] == status, "{route}: {problem}");
    }
    let newer = format!("Authorization: Bearer {}\r\nGleaner-Protocol: 999", grid.token());
    assert!(grid.http("POST /api/v1/work/lease", &newer, "{}").1.contains("999"));
}
