//! When a unit in place may have its next attempt.

use gleaner_protocol::cluster::{ClusterReport, PlaceholderPhase};
use gleaner_protocol::work::Lease;
use gleaner_workunits::Span;
use gleaner_workunits::lifecycle::Ending;

use crate::support::{FakeWorker, Grid, Run, wait_until};

const KEYS: &str = "in_place = true\nrequeue = true";

/// The first has the only unit, and has fallen silent.
async fn cut_off(grid: &mut Grid, placeholder: Option<&str>) -> (FakeWorker, Lease, FakeWorker) {
    grid.shorten_leases();
    grid.submit("1", "", KEYS);
    let (mut first, mut second) =
        (FakeWorker::new(grid, "a").await, FakeWorker::new(grid, "b").await);
    (first.sender.placeholder, second.sender.node) =
        (placeholder.map(|tag| tag.parse().unwrap()), "n2".into());
    first.fence = placeholder.map(|_| Span::from_secs(1));
    let lease = first.lease().await.remove(0);
    wait_until("its lease to expire", || grid.ask("status 1")["held_up"] == true);
    (first, lease, second)
}

#[tokio::test]
async fn no_retry_or_update_gets_past_a_silent_worker() {
    let mut grid = Grid::new();
    let (first, lease, mut second) = cut_off(&mut grid, None).await;
    for line in ["retry 1", "retry 1 --unit 1", "cancel 1 --unit 1", "retry 1 --unit 1"] {
        grid.ask(line);
        assert!(second.next_leases(1, None).await.is_empty(), "{line}");
    }
    grid.gleaner("retry 1 --node n1").is_refused("may still be at work");
    grid.gleaner("rerun 1").is_refused("may still be at work");
    // The attempt moves to the first update, and belongs to neither of the others.
    for (old, script) in [(1, ""), (2, "true"), (3, "false")] {
        grid.job("1", script, KEYS);
        grid.ask(&format!("submit job.toml --update {old}"));
        assert!(second.next_leases(1, None).await.is_empty(), "{old}");
    }
    ["delete 2", "rerun 1", "rerun 4"]
        .iter()
        .for_each(|line| grid.gleaner(line).is_refused("may still be at work"));
    assert!(grid.gleaner("status 4").text().contains("--stopped n1"));

    first.report(vec![FakeWorker::ended(&lease, Ending::Revoked, Span::ZERO)]).await.unwrap();
    assert_eq!(second.next_leases(1, None).await[0].0.0, 4);
}

#[tokio::test]
async fn its_users_word_frees_a_unit_and_a_late_result_then_counts_for_nothing() {
    let mut grid = Grid::new();
    let (first, lease, mut second) = cut_off(&mut grid, None).await;
    grid.gleaner("retry 1 --stopped n9").is_refused("no unit in place on a silent node");
    grid.ask("retry 1 --stopped n1");
    assert_eq!(second.next_leases(1, None).await.len(), 1);
    first.finish(&lease, "late", &[]).await.unwrap();
    assert_eq!([grid.units(1, "done"), grid.units(1, "running")], [0, 1]);
}

#[tokio::test]
async fn a_placeholders_unit_waits_for_the_end_of_both_that_and_its_fence() {
    let mut grid = Grid::new();
    let (first, _, mut second) = cut_off(&mut grid, Some("p")).await;
    let placeholders = [("p".parse().unwrap(), PlaceholderPhase::Ended)].into();
    let ended = std::time::Instant::now();
    first
        .client
        .demand(&ClusterReport { placeholders, projects: Vec::new(), profile: Default::default() })
        .await
        .unwrap();
    // Its word moves the fence no further, and no nearer.
    first.report(Vec::new()).await.unwrap();
    while second.await_lease().await.is_none() {
        assert!(ended.elapsed() < crate::support::PATIENCE);
    }
    assert!(ended.elapsed().as_secs() >= 10);
}
