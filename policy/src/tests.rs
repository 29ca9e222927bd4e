//! Each rule by example. `tests/rules` checks them all on random clusters.

use gleaner_workunits::Span;

use super::*;
use crate::scene::{Scene, minutes};
use crate::snapshot::{Condition, Obstacle, Queue};

fn full(nodes: usize) -> Scene {
    let mut scene = Scene::new(nodes);
    scene.poll();
    scene.poll();
    assert_eq!(scene.held().len(), nodes);
    scene
}

/// The minutes that each placeholder has left, shortest first.
fn lengths(scene: &Scene) -> Vec<u64> {
    let placeholders = scene.snapshot.placeholders.iter();
    let mut lengths = Vec::from_iter(placeholders.map(|own| own.time_left.as_secs().div_ceil(60)));
    lengths.sort_unstable();
    lengths
}

#[test]
fn the_nodes_with_the_least_unsaved_work_go_first() {
    let mut scene = full(4);
    for (work, unsaved) in scene.demand.placeholders.values_mut().zip([9, 1, 8, 2]) {
        work.unsaved = Span::from_secs(unsaved);
    }
    scene.waits("7", 2, 60);
    assert!(scene.poll().iter().all(|action| action.reason == "job 7 can start there now"));
    assert_eq!(scene.held(), [0, 2]);
}

#[test]
fn a_job_that_could_not_start_anyway_gets_nothing() {
    let mut scene = full(4);
    scene.waits("held", 1, 60).obstacle = Obstacle::Other;
    scene.waits("too wide", 5, 60);
    assert_eq!(scene.poll(), []);
}

#[test]
fn a_limit_that_placeholders_count_toward_takes_placeholders_and_not_idle_nodes() {
    let mut scene = Scene::new(4);
    scene.settings.max_nodes = Some(2);
    scene.poll();
    scene.waits("7", 1, 60).obstacle = Obstacle::SharedLimit;
    scene.poll();
    assert_eq!(scene.held().len(), 1);
}

#[test]
fn a_job_that_does_not_start_gets_more_and_is_then_shelved_for_a_while() {
    let mut scene = full(4);
    scene.waits("7", 1, 60);
    let mut held_after = |seconds| {
        scene.pass(seconds);
        scene.poll();
        scene.held().len()
    };
    assert_eq!([0, 60, 60, 120, 120, 120].map(&mut held_after), [3, 3, 0, 4, 4, 3]);
}

#[test]
fn the_hole_in_front_of_a_wide_job_is_filled_until_the_job_is_due() {
    let mut scene = Scene::new(5);
    scene.runs(0..2, 12);
    scene.waits("wide", 4, 60);
    scene.snapshot.hole_margin = minutes(1);
    scene.poll();
    assert_eq!(lengths(&scene), [11, 11, 30]);
}

#[test]
fn a_job_needs_only_the_nodes_of_its_own_partition() {
    let mut scene = full(4);
    scene.snapshot.pools.push(vec![2, 3]);
    scene.waits("7", 2, 60).pools = vec![1];
    scene.poll();
    assert_eq!(scene.held(), [0, 1]);
}

#[test]
fn placeholders_end_before_maintenance_and_leave_a_drained_node() {
    let mut scene = full(2);
    scene.snapshot.nodes[0].closes_in = Some(minutes(10));
    scene.snapshot.nodes[1].condition = Condition::Closed;
    scene.poll();
    scene.poll();
    assert_eq!((scene.held(), lengths(&scene)), (vec![0], vec![10]));
}

/// When the running job ends, `wide` needs two more nodes, or else `narrow` takes its place.
fn overtaking(narrow_minutes: u64, caution: u8) -> Scene {
    let mut scene = Scene::new(16);
    scene.settings.caution = caution;
    scene.runs(0..4, 40);
    scene.runs(4..12, 2000);
    scene.waits("whole machine", 16, 60);
    scene.waits("wide", 6, 1000);
    scene.waits("narrow", 4, narrow_minutes).request.min_nodes = 4;
    scene.snapshot.nodes[15].condition = Condition::OwnersOnly;
    scene.runs(12..13, 2000);
    scene.poll();
    scene
}

#[test]
fn nodes_stay_free_where_a_narrow_job_could_overtake_a_wide_one() {
    assert_eq!(overtaking(900, DEFAULT_CAUTION).held().len(), 1);
    assert_eq!(overtaking(900, 0).held().len(), 2);
}

#[test]
fn short_placeholders_let_the_reservation_keep_an_overtaker_out() {
    let mut scene = Scene::new(16);
    scene.runs(0..10, 40);
    scene.waits("wide", 16, 600);
    scene.waits("narrow", 8, 20);
    scene.poll();
    assert_eq!(lengths(&scene), [19; 6]);
}

#[test]
fn a_job_that_the_forecast_passes_over_gets_a_trial() {
    let mut scene = Scene::new(4);
    scene.runs(0..2, 600);
    scene.waits("wide", 4, 60);
    scene.waits("long", 1, 6000);
    let mut held_after = |seconds| {
        scene.pass(seconds);
        scene.poll();
        scene.held().len()
    };
    assert_eq!([0, 590, 10, 60].map(&mut held_after), [2, 2, 1, 2]);
}

#[test]
fn a_counted_queue_gets_nodes_in_growing_steps_and_none_are_taken_meanwhile() {
    let mut scene = full(16);
    scene.snapshot.queue = Queue::Counted { waiting: 1 };
    let held = [(); 5].map(|()| (scene.poll(), scene.held().len()).1);
    assert_eq!(held, [14, 10, 2, 0, 0]);
    scene.snapshot.queue = Queue::Counted { waiting: 0 };
    scene.poll();
    assert_eq!(scene.held().len(), 16);
}

#[test]
fn under_a_cap_on_jobs_every_node_is_taken_and_one_can_be_yielded_alone() {
    let mut scene = Scene::new(100);
    scene.settings.max_jobs = 12;
    scene.poll();
    scene.poll();
    scene.waits("7", 1, 60);
    scene.poll();
    assert_eq!(scene.held().len(), 99);
}

#[test]
fn a_window_lowers_the_limit_when_it_opens() {
    let mut scene = full(4);
    let window = "when = '1-59 12 * * 7'\nmax_nodes = 1";
    scene.settings.windows = vec![gleaner_workunits::toml_file::parse(window).unwrap()];
    assert_eq!((scene.poll(), scene.decide().next), (vec![], Some(minutes(1))));
    scene.pass(57);
    scene.poll();
    assert_eq!(scene.held().len(), 1);
}

#[test]
fn placeholders_never_promise_more_than_the_budget() {
    let mut scene = Scene::new(4);
    scene.settings.budget = Some(Budget { core_hours: 3.0, per: Period::Day });
    scene.poll();
    assert_eq!(lengths(&scene), [15, 30]);
    scene.pass(1800);
    assert_eq!(scene.decide().hindrance, Some(Hindrance::BudgetIsSpent));
    scene.pass(12 * 3600);
    assert_ne!(scene.poll(), []);
}

#[test]
fn a_unit_that_cannot_checkpoint_gets_a_longer_placeholder() {
    let mut scene = Scene::new(3);
    scene.demand.waiting[0].count = 5;
    scene.demand.waiting[0].expected_time = minutes(120).into();
    scene.poll();
    assert_eq!(lengths(&scene), [121, 121]);
}
