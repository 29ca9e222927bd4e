use gleaner_protocol::work::{Event, Lease, Save, WholeStdout};
use gleaner_transport::client::BlobSource;
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::{Digest, Span, StoredFile};
use serde_json::Value;

use super::{grid_with, install, worker_of};
use crate::support::{FakeWorker, Grid, Run, wait_until};

fn standing(grid: &Grid, name: &str) -> Value {
    let all = grid.ask("volunteer list");
    all.as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
}

#[track_caller]
fn wait_for_confirmation(grid: &Grid, job: u64, units: &str) {
    wait_until("results that wait to be confirmed", || {
        grid.gleaner(&format!("status {job}")).text().contains(&format!("must confirm {units},"))
    });
}

async fn fake(grid: &Grid, name: &str) -> FakeWorker {
    FakeWorker::at(&grid.url(), &grid.read(&format!("{name}.token"))).await
}

async fn next(worker: &mut FakeWorker) -> Lease {
    worker.await_lease().await.unwrap()
}

#[test]
fn with_two_honest_volunteers_and_a_liar_every_result_is_right() {
    let grid = grid_with(&["ann", "bob", "liar"]);
    for name in ["ann", "bob"] {
        install(&grid, name, "echo $(($1 * $1)) | tee out");
    }
    // A wrong line, a wrong file, or a failure.
    install(
        &grid,
        "liar",
        "echo $(($1 * $1)) >out; echo $(($1 * $1 + $1 % 3 % 2)); case $(($1 % 3)) in 0) echo 7 >out ;; 2) exit 1 ;; esac",
    );
    grid.ask("project add private");
    let private = grid.submit("1", "true", "project = 'private'");
    let job = grid.submit("1-12", "compute $1", "outputs = ['out']\nretries = 0");
    let mut liar = worker_of(&grid, "liar").start();
    wait_for_confirmation(&grid, job, "12 units");
    assert!(grid.rows(job).is_empty());

    let _honest = ["ann", "bob"].map(|name| worker_of(&grid, name).start());
    let rows = grid.finish(job);
    grid.gleaner(&format!("results {job} --out out")).text();
    assert_eq!(rows.len(), 12);
    for (index, row) in (1..).zip(rows) {
        let square = format!("{}\n", index * index);
        assert_eq!((&row["state"], &row["stdout"]), (&"done".into(), &square.as_str().into()));
        assert_eq!(grid.read(&format!("out/{index}/out")), square);
    }
    assert!(grid.leases(private).is_empty());
    assert!(grid.gleaner("status 1").text().contains("volunteers do not work for the project"));

    assert_eq!(liar.ended().code(), Some(2));
    assert!(grid.read("worker.log").contains("disagreed with others' too often"));
    let (ann, liar) = (standing(&grid, "ann"), standing(&grid, "liar"));
    assert!(ann["agreed"] == 12 && ann["credit_core_hours"].as_f64() > Some(0.0), "{ann}");
    assert!(liar["state"] == "barred" && liar["credit_core_hours"] == 0.0, "{liar}");
    let page = grid.http("GET /volunteers", &format!("Authorization: Bearer {}", grid.token()), "");
    assert!(
        page.1.find(">bob<") < page.1.find(">liar<") && page.1.contains(">barred<"),
        "{page:?}"
    );
    assert_eq!(grid.ask("volunteer enable liar")["state"], "active");
    grid.ask(&format!("delete {job}"));
}

#[test]
fn one_volunteer_with_two_workers_is_no_quorum_but_a_cluster_settles_alone() {
    let grid = grid_with(&["ann"]);
    grid.write("second.token", grid.gleaner("token add --volunteer ann").text());
    let job = grid.submit("1-6", "echo $1", "");
    let _workers = ["ann", "second"].map(|name| worker_of(&grid, name).start());
    wait_for_confirmation(&grid, job, "6 units");
    assert_eq!((grid.units(job, "done"), grid.attempts(job).len()), (0, 6));
    assert_eq!(standing(&grid, "ann")["credit_core_hours"], 0.0);

    grid.write("alpha.token", grid.gleaner("cluster add alpha").text());
    let _cluster = worker_of(&grid, "alpha").start();
    assert!(grid.finish(job).iter().all(|row| row["state"] == "done" && row["attempts"] == 2));
    wait_until("the credit", || standing(&grid, "ann")["agreed"] == 6);
    let own = grid.gleaner("volunteer list").env("GLEANER_TOKEN", grid.read("ann.token")).text();
    assert!(own.contains("ann  "), "{own}");
}

#[tokio::test]
async fn a_volunteer_cannot_vote_twice_through_an_expired_lease_or_claim_more_time_than_passed() {
    let mut grid = grid_with(&["ann", "bob"]);
    grid.shorten_leases();
    let job = grid.submit("1", "true", "");
    let (mut first, mut second) = (fake(&grid, "ann").await, fake(&grid, "ann").await);
    let (expired, again) = (next(&mut first).await, next(&mut second).await);
    let year = Span::from_secs(365 * 24 * 3600);
    for (worker, lease) in [(&first, &expired), (&second, &again)] {
        let ended = FakeWorker::ended(lease, Ending::Finished { outputs: Vec::new() }, year);
        worker.report(vec![ended]).await.unwrap();
    }
    wait_for_confirmation(&grid, job, "1 unit");

    let mut bob = fake(&grid, "bob").await;
    let lease = next(&mut bob).await;
    bob.finish(&lease, "", &[]).await.unwrap();
    assert_eq!(grid.finish(job)[0]["state"], "done");
    let ann = standing(&grid, "ann");
    assert!(ann["agreed"] == 1 && ann["credit_core_hours"].as_f64() < Some(1.0), "{ann}");
}

#[test]
fn numbers_agree_within_a_tolerance_and_what_is_not_compared_is_not_shown() {
    let grid = grid_with(&["ann", "bob"]);
    install(&grid, "ann", "echo 'x = 1.0000000'");
    install(&grid, "bob", "echo 'x =  0.9999999'");
    let _workers = ["ann", "bob"].map(|name| worker_of(&grid, name).start());
    let submit = |script, more| grid.submit("1", script, &format!("outputs = ['out']\n{more}"));

    let job = submit("compute | tee out", "tolerance = { relative = 1e-6 }");
    assert!(grid.finish(job)[0]["stdout"].as_str().unwrap().starts_with("x = "));
    let job = submit("compute; echo same >out", "compare_stdout = false");
    let row = &grid.finish(job)[0];
    assert!(
        row["state"] == "done" && row["stdout"] == "" && row["outputs"][0]["size"] == 5,
        "{row}"
    );
    let padded = "compute | grep -q 9 && printf %9999s >out; echo 1 >>out";
    let differing = [
        ("compute >out", ""),
        ("compute >out", "tolerance = { absolute = 1e-9 }"),
        (padded, "tolerance = { absolute = 1 }"),
    ];
    for (script, more) in differing {
        let job = submit(script, more);
        wait_until("both results", || grid.attempts(job).len() >= 2);
        wait_for_confirmation(&grid, job, "1 unit");
        assert_eq!(grid.attempts(job).len(), 2);
    }
}

#[tokio::test]
async fn a_unit_fails_only_when_volunteers_agree_on_that_or_on_nothing() {
    let names = ["a", "b", "c", "d", "e", "f"];
    let grid = grid_with(&names);
    let job = grid.submit("1", "true", "");
    for name in names {
        let mut worker = fake(&grid, name).await;
        let lease = next(&mut worker).await;
        worker.finish(&lease, name, &[]).await.unwrap();
    }
    let row = &grid.finish(job)[0];
    assert!(row["reason"].as_str().unwrap().contains("no 2 of 6") && row["stdout"] == "", "{row}");
    assert_eq!(standing(&grid, "a")["disagreed"], 0);

    grid.ask("retry 1");
    for name in ["a", "b"] {
        let mut worker = fake(&grid, name).await;
        let failed = Ending::Failed { reason: "exit code 3".into() };
        let ended = FakeWorker::ended(&next(&mut worker).await, failed, Span::ZERO);
        worker.report(vec![ended]).await.unwrap();
    }
    assert_eq!(grid.finish(job)[0]["reason"], "exit code 3, after 2 volunteers had tried");
}

#[tokio::test]
async fn a_volunteers_checkpoint_is_given_to_nobody_else() {
    let grid = grid_with(&["ann", "bob"]);
    let job = grid.submit("1", "true", "checkpoint.files = ['state']");
    let stored = grid.ask("status 1")["stored_bytes"].clone();
    let (sha256, path) = (Digest::of("forged"), grid.write("state", "forged"));
    let files =
        vec![StoredFile { path: "state".parse().unwrap(), sha256, size: 6, executable: false }];
    let mut ann = fake(&grid, "ann").await;
    let lease = next(&mut ann).await;
    ann.client.upload(&BlobSource { digest: sha256, size: 6, path, offset: 0 }).await.unwrap();
    let save = Some(Save { sequence: 1, time: Span::ZERO, contents: files.clone().into() });
    let yielded = |lease: &Lease| FakeWorker::ended(lease, Ending::Yielded, Span::ZERO);
    ann.report(vec![Event { save, ..yielded(&lease) }]).await.unwrap();

    for mut other in [fake(&grid, "bob").await, FakeWorker::new(&grid, "alpha").await] {
        let lease = next(&mut other).await;
        assert_eq!(lease.checkpoint, None);
        assert!(other.client.download(sha256, &grid.path("copy")).await.is_err());
        other.report(vec![yielded(&lease)]).await.unwrap();
    }
    assert_eq!(next(&mut ann).await.checkpoint, Some(files.into()));
    ann.client.download(sha256, &grid.path("copy")).await.unwrap();
    assert_eq!(grid.ask("status 1")["stored_bytes"], stored);
    let last = grid.leases(job).pop().unwrap();
    assert_eq!((&last["cluster"], &last["node"]), (&"volunteers".into(), &"ann".into()));
}

#[tokio::test]
async fn a_unit_that_a_volunteer_has_begun_is_left_for_them_while_there_are_others() {
    let grid = grid_with(&["ann", "bob"]);
    grid.submit("1-3", "true", "checkpoint.files = ['state']");
    let (mut ann, mut bob) = (fake(&grid, "ann").await, fake(&grid, "bob").await);
    let leases = ann.next_leases(2, None).await;
    let yielded = |place: usize| FakeWorker::ended(&leases[place].1, Ending::Yielded, Span::ZERO);
    let save = Some(Save { sequence: 1, time: Span::ZERO, contents: Default::default() });
    ann.report(vec![yielded(0), Event { save, ..yielded(1) }]).await.unwrap();

    let indices = |leases: Vec<(_, Lease)>| Vec::from_iter(leases.iter().map(|it| it.1.index.0));
    assert_eq!(indices(bob.next_leases(2, None).await), [3, 1]);
    assert_eq!(indices(bob.next_leases(3, None).await), [3, 1, 2]);
    bob.next_leases(0, None).await;
    assert_eq!(indices(ann.next_leases(1, None).await), [2]);
}

#[test]
fn a_job_whose_results_never_repeat_bars_nobody_and_says_so() {
    let grid = grid_with(&["ann", "bob"]);
    let job = grid.submit("1-8", "date +%N", "");
    let _workers = ["ann", "bob"].map(|name| worker_of(&grid, name).start());
    wait_until("all results", || grid.attempts(job).len() >= 16);
    wait_for_confirmation(&grid, job, "8 units");
    assert_eq!(grid.attempts(job).len(), 16);
    assert!(grid.gleaner("status 1").text().contains("server: disputed unit"));
    let _trusted = grid.worker(1);
    wait_until("the verdicts", || standing(&grid, "ann")["disagreed"] == 8);
    assert!(["ann", "bob"].iter().all(|name| standing(&grid, name)["state"] == "active"));
}

#[tokio::test]
async fn a_resumed_result_confirms_a_complete_one_and_its_own_past_is_not_taken_on_trust() {
    for (whole, last) in [("step\n42\n", "42\n"), ("forged\nstep\n42\n", "step\n42\n")] {
        let grid = grid_with(&["ann", "bob"]);
        let job = grid.submit("1", "true", "");
        let (mut ann, mut bob) = (fake(&grid, "ann").await, fake(&grid, "bob").await);
        let (sha256, size, path) =
            (Digest::of(whole), whole.len() as u64, grid.write("whole", whole));
        ann.client.upload(&BlobSource { digest: sha256, size, path, offset: 0 }).await.unwrap();
        let file = StoredFile { path: "stdout".parse().unwrap(), sha256, size, executable: false };
        let whole_stdout = Some(WholeStdout { path: file.path.clone(), matches: false });
        let finished = Ending::Finished { outputs: vec![file] };
        let mut event = FakeWorker::ended(&next(&mut ann).await, finished, Span::ZERO);
        event.end.as_mut().unwrap().whole_stdout = whole_stdout;
        event.streams.get_or_insert_default().stdout.head = last.into();
        ann.report(vec![event]).await.unwrap();
        let lease = next(&mut bob).await;
        bob.finish(&lease, "step\n42\n", &[]).await.unwrap();
        let row = &grid.finish(job)[0];
        assert!(row["stdout"] == "step\n42\n" && row["outputs"][0].is_null(), "{row}");
    }
}
