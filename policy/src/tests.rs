//! Each rule by example. `tests/rules` checks them all on random clusters.

use gleaner_protocol::cluster::PlaceholderWork;
use gleaner_workunits::Span;

use super::*;
use crate::scene::{Scene, minutes};
use crate::snapshot::{
    Bar, Condition, Limit, Measure, Obstacle, Partition, PlaceholderState, Queue, Remark, Request,
};

fn full(nodes: usize) -> Scene {
    let mut scene = Scene::new(nodes);
    scene.poll();
    scene.poll();
    assert_eq!(scene.held().len(), nodes);
    scene
}

/// Polls each second, and gives the seconds at which the number of held nodes changes, and to what.
fn changes(scene: &mut Scene, seconds: u64) -> Vec<(u64, usize)> {
    let mut held = scene.held().len();
    let change = |second| {
        scene.poll();
        let before = std::mem::replace(&mut held, scene.held().len());
        (held != before).then_some((second, held))
    };
    (0..seconds).filter_map(change).collect()
}

#[test]
fn a_placeholder_that_got_no_work_is_blamed_only_if_it_could_have() {
    let backs_off = |was_not_needed, was_preempted| {
        let mut scene = Scene::new(1);
        scene.poll();
        scene.snapshot.placeholders.clear();
        for settled in [false, true] {
            let work = PlaceholderWork { was_not_needed, settled, ..PlaceholderWork::default() };
            scene.demand.placeholders.values_mut().for_each(|known| *known = work);
            scene.state.excuse_preempted(|_| was_preempted);
            scene.decide();
        }
        scene.state.last_failure.is_some()
    };
    assert!(backs_off(false, false) && !backs_off(true, false) && !backs_off(false, true));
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
fn a_placeholder_has_its_partition_s_least_nodes_and_fewer_go_to_the_next() {
    let widths = |nodes, has_another| {
        let mut scene = Scene::new(nodes);
        let (partitions, usual) = (&mut scene.snapshot.partitions, Partition::new("wide", 0));
        partitions.insert(0, Partition { min_nodes: 3, ..usual });
        partitions.truncate(1 + usize::from(has_another));
        scene.poll();
        Vec::from_iter(scene.snapshot.placeholders.iter().map(|it| it.nodes.len()))
    };
    assert_eq!(
        [widths(7, false), widths(2, false), widths(2, true)],
        [vec![4, 3], vec![], vec![1, 1]]
    );
}

#[test]
fn such_a_limit_takes_placeholders_from_any_partition() {
    let mut scene = Scene::new(4);
    scene.snapshot.pools = vec![vec![0, 1, 2], vec![3]];
    scene.poll();
    let job = scene.waits("7", 1, 60);
    (job.pools, job.obstacle) = (vec![1], Obstacle::SharedLimit);
    assert_eq!(changes(&mut scene, 30), [(0, 2), (11, 1), (22, 0)]);
}

#[test]
fn a_job_that_does_not_start_climbs_the_ladder_and_is_excused_for_ever_longer() {
    let mut scene = full(8);
    scene.waits("7", 2, 60);
    let first = [(0, 6), (11, 4), (22, 0), (63, 8)];
    let second = first.map(|(second, held)| (second + 63 + 120, held));
    assert_eq!(changes(&mut scene, 183 + 63 + 240), [first, second].concat());
}

#[test]
fn a_job_that_is_not_understood_gets_all_that_it_could_use_within_seconds() {
    let mut scene = Scene::new(8);
    scene.snapshot.pools.push((0..6).collect());
    scene.settings.max_nodes = Some(7);
    scene.poll();
    let job = scene.waits("7", 1, 60);
    (job.is_exact, job.pools) = (false, vec![1]);
    let first = scene.decide();
    assert!(first.is_urgent);
    scene.obey(&first.actions);
    changes(&mut scene, 9);
    assert_eq!(scene.held(), [6, 7]);
}

#[test]
fn a_job_is_offered_nodes_if_the_least_that_it_could_need_fits() {
    let mut scene = full(2);
    let job = scene.waits("7", 1, 60);
    job.request.cores = 8;
    job.least = Request::cores(8);
    assert_eq!(changes(&mut scene, 1), [(0, 0)]);
}

/// A job of one node has had them all, and has not started.
fn excused() -> Scene {
    let mut scene = Scene::new(5);
    scene.runs(4..5, 600);
    scene.poll();
    scene.waits("7", 1, 60);
    assert_eq!(changes(&mut scene, 70).last(), Some(&(63, 4)));
    scene
}

#[test]
fn an_excuse_covers_jobs_of_the_same_kind_and_no_others() {
    let mut scene = excused();
    scene.waits("8", 1, 60);
    assert_eq!(scene.poll(), []);
    scene.waits("another user's", 1, 60).origin = 1;
    assert_eq!(changes(&mut scene, 1), [(0, 3)]);
}

#[test]
fn an_excuse_ends_when_the_job_has_a_better_chance() {
    let more_room = |scene: &mut Scene| {
        scene.jobs().0.clear();
        scene.snapshot.nodes[4].used.cores = 0;
    };
    let planned = |scene: &mut Scene| scene.jobs().1[0].follows_a_placeholder = true;
    for change in [more_room, planned] {
        let mut scene = excused();
        change(&mut scene);
        assert!(changes(&mut scene, 30).iter().any(|&(_, held)| held == 0));
    }
}

#[test]
fn a_job_that_ends_shortens_an_excuse_even_if_there_was_once_more_room() {
    let mut scene = Scene::new(4);
    scene.waits("7", 1, 60);
    changes(&mut scene, 4000);
    scene.snapshot.placeholders.retain(|own| own.nodes != [3]);
    scene.runs(3..4, 600);
    assert!(changes(&mut scene, 5).is_empty() && scene.held().len() == 3);
    scene.jobs().0.clear();
    scene.snapshot.nodes[3].used.cores = 0;
    assert!(changes(&mut scene, 640).iter().any(|&(_, held)| held == 0));
}

#[test]
fn two_jobs_that_want_the_same_nodes_and_do_not_start_are_both_excused() {
    let mut scene = full(4);
    scene.waits("7", 3, 60);
    scene.waits("8", 3, 60).origin = 1;
    assert_eq!(changes(&mut scene, 150).last().map(|&(_, held)| held), Some(4));
}

#[test]
fn with_rare_polls_the_second_one_gives_all() {
    let mut scene = full(8);
    scene.waits("7", 1, 60);
    scene.poll();
    scene.pass(59);
    assert_eq!(changes(&mut scene, 1), [(0, 0)]);
}

#[test]
fn a_waiting_job_stops_the_taking_of_nodes_only_in_its_own_pools() {
    let mut scene = Scene::new(3);
    scene.snapshot.pools.push(vec![0]);
    scene.settings.max_nodes = Some(1);
    scene.poll();
    scene.settings.max_nodes = None;
    scene.waits("7", 1, 60).pools = vec![1];
    scene.poll();
    assert_eq!(scene.held(), [1, 2]);
}

#[test]
fn placeholders_keep_within_their_share_of_each_limit() {
    let limited = |measure, most| {
        let mut scene = Scene::new(4);
        scene.snapshot.limits = vec![Limit { name: "the limit".into(), measure, most }];
        changes(&mut scene, 3);
        scene
    };
    assert_eq!(lengths(&limited(Measure::Jobs, 3)).len(), 2);
    assert_eq!(lengths(&limited(Measure::Minutes(vec![4; 4]), 160)), [10, 30]);
    let mut scene = limited(Measure::Resources(vec![4, 4, 4, 0]), 11);
    assert_eq!(scene.held(), [0, 1, 3]);
    assert_eq!(scene.decide().hindrance, Some(Hindrance::SiteLimit("the limit".into())));
    scene.snapshot.limits[0].most = 0;
    scene.poll();
    assert_eq!(scene.held(), [3]);
}

#[test]
fn a_barred_node_is_left_alone_with_its_reason() {
    let mut scene = Scene::new(2);
    let bar = Bar { nodes: vec![0], reason: "it would sleep".into(), is_lasting: true };
    scene.snapshot.partitions[0].bars.push(bar);
    scene.poll();
    assert_eq!(scene.held(), [1]);
    assert_eq!(scene.decide().hindrance, Some(Hindrance::LeftFree("it would sleep".into())));
    assert_eq!(never_takes(&scene.snapshot, &scene.settings), None);
    scene.snapshot.partitions[0].bars[0].nodes.push(1);
    assert_eq!(never_takes(&scene.snapshot, &scene.settings).unwrap(), "it would sleep");
}

#[test]
fn a_held_placeholder_is_released_only_if_its_node_is_still_idle() {
    let mut scene = full(3);
    for own in &mut scene.snapshot.placeholders {
        (own.state, own.remark) = (PlaceholderState::Waiting, Some(Remark::Held));
    }
    scene.runs(0..1, 60);
    scene.snapshot.placeholders[1].remark = Some(Remark::MustLeave("a stranger waits".into()));
    let kinds = Vec::from_iter(scene.decide().actions.iter().map(|it| it.kind.to_string()));
    assert_eq!(kinds, ["withdraw from 0 (job 1)", "withdraw from 1 (job 2)", "release job 3 on 2"]);
}

#[test]
fn a_node_that_refuses_placeholders_does_not_stop_the_others() {
    let mut scene = Scene::new(4);
    for _ in 0..30 {
        let mut has_failed = false;
        for action in scene.decide().actions {
            match &action.kind {
                ActionKind::Submit { tag, .. } if has_failed => scene.state.not_submitted(tag),
                ActionKind::Submit { tag, nodes, .. } if nodes[0] == "0" => {
                    scene.state.submit_failed(tag, "refused".into());
                    has_failed = true;
                }
                _ => scene.obey(&[action]),
            }
        }
        scene.pass(1);
    }
    assert_eq!(scene.held(), [1, 2, 3]);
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
fn a_job_that_the_forecast_passes_over_gets_one_offer_at_once() {
    let mut scene = Scene::new(4);
    scene.runs(0..2, 600);
    scene.waits("wide", 4, 60);
    scene.poll();
    scene.waits("long", 1, 6000);
    assert_eq!(changes(&mut scene, 700), [(0, 1), (41, 2), (641, 1), (682, 2)]);
}

#[test]
fn the_guard_allows_for_jobs_that_reach_their_limits_together() {
    for (second_ends_in, held) in [(2, vec![]), (30, vec![7])] {
        let mut scene = Scene::new(8);
        for (nodes, minutes_left) in [(0..2, 2), (2..4, second_ends_in), (4..7, 600)] {
            scene.runs(nodes, minutes_left);
        }
        for (id, nodes) in [("first", 8), ("wide", 5), ("narrow", 4)] {
            scene.waits(id, nodes, 60);
        }
        scene.poll();
        assert_eq!(scene.held(), held);
    }
}

#[test]
fn a_long_placeholder_leaves_what_a_reservation_spares_to_the_next_job() {
    let mut scene = Scene::new(8);
    scene.demand.waiting[0].expected_time = minutes(200).into();
    scene.runs(0..2, 2);
    scene.runs(2..7, 100);
    for (id, nodes, limit) in [("first", 6, 60), ("long", 2, 600), ("short", 2, 30)] {
        scene.waits(id, nodes, limit);
    }
    assert_eq!(scene.poll(), []);
    scene.jobs().1.remove(1);
    scene.poll();
    assert_eq!(scene.held(), [7]);
}

#[test]
fn hidden_jobs_climb_the_ladder_and_stay_at_its_top_unless_they_may_be_held_or_one_waits_alone() {
    let (stays, is_excused) = ((8, 0), (49, 16));
    for (waiting, may_be_held, arrivals, last) in [
        (1, false, None, stays),
        (2, false, Some(7), stays),
        (1, false, Some(7), is_excused),
        (2, true, None, is_excused),
    ] {
        let mut scene = full(16);
        scene.snapshot.queue = Queue::Counted { waiting, may_be_held, arrivals };
        let seen = changes(&mut scene, 100);
        assert_eq!((&seen[..3], seen.last()), (&[(0, 14), (4, 12), (8, 0)][..], Some(&last)));
        let waiting = waiting + u32::from(arrivals.is_none());
        scene.snapshot.queue =
            Queue::Counted { waiting, may_be_held, arrivals: arrivals.map(|it| it + 1) };
        changes(&mut scene, 9);
        assert!(scene.held().is_empty());
        scene.snapshot.queue = Queue::counted(0);
        assert_eq!(changes(&mut scene, 1), [(0, 16)]);
    }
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
