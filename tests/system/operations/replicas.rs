//! Two servers on one PostgreSQL and one bucket.

use std::time::Duration;

use super::meddler::Meddler;
use crate::support::walk::{WALKS, assert_exact, submit_walk};
use crate::support::{FakeWorker, Grid, Run, wait_until};

#[test]
#[ignore = "needs PostgreSQL and S3: use tests/run"]
fn a_job_outlives_the_replica_that_took_it() {
    let mut first = Grid::new();
    let second = first.replica();
    let balancer = Meddler::start(vec![first.address.clone(), second.address.clone()], 0);
    let login =
        [("GLEANER_URL", format!("http://{}", balancer.address)), ("GLEANER_TOKEN", first.token())];
    let _workers = [0; 2].map(|_| second.worker_command(3).envs(login.clone()).start());

    // Each of its pieces goes to another replica than the last.
    let large = Vec::from_iter((0..10 << 20).map(|_| rand::random::<u8>()));
    first.write("large", &large);
    let copy = "submit --wait --range 1 --file large --output copy -- cp large copy";
    first.gleaner(copy).envs(login.clone()).text();
    second.gleaner("results 1 --out out").text();
    assert!(std::fs::read(second.path("out/1/copy")).unwrap() == large);

    let job = submit_walk(&first, WALKS[2], 24, 0.02);
    wait_until("some results", || first.units(job, "done") >= 6);
    first.kill_server();
    assert!(second.finish(job).iter().all(|row| row["attempts"] == 1));
    assert_exact(&second, job, "append", 24);
    assert_eq!(second.api("GET", &format!("jobs/{job}/results"), "").1["cursor"], "24");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3: use tests/run"]
async fn a_long_poll_on_one_replica_wakes_for_work_sent_to_the_other() {
    let first = Grid::new();
    let second = first.replica();
    let mut worker = FakeWorker::new(&second, "a").await;
    let mut poll = Box::pin(worker.await_lease());
    // It has found nothing by then, and looks again only at a hint.
    assert!(tokio::time::timeout(Duration::from_secs(2), &mut poll).await.is_err());
    first.submit("1", "true", "");
    assert!(poll.await.is_some());
}
