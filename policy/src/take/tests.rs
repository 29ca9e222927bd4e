//! Parts of nodes, and units that need their time in one piece.

use gleaner_protocol::cluster::{Payload, WaitingUnits};
use gleaner_workunits::{Resources, Span};

use crate::scene::{Scene, minutes};
use crate::snapshot::{Capacity, NodeId, Parts, Request, RunningJob};
use crate::{Action, ActionKind, Unused};

const NODE: Capacity = Capacity { cores: 4, memory_mib: 4000, gpus: 2 };

fn sharing(nodes: usize) -> Scene {
    let mut scene = Scene::new(nodes);
    scene.snapshot.nodes.iter_mut().for_each(|node| node.capacity = NODE);
    scene.snapshot.partitions[0].parts = Some(Parts { counts_memory: true, ..Parts::default() });
    scene
}

/// An owner job with one core and a tenth of the memory.
fn neighbour(scene: &mut Scene, node: NodeId, minutes_left: u64) {
    let used = &mut scene.snapshot.nodes[node].used;
    *used = used.plus(Capacity { cores: 1, memory_mib: 400, gpus: 0 });
    let (shares, elapsed) = (vec![(node, 1)], minutes(600));
    scene.jobs().0.push(RunningJob { shares, elapsed, time_left: Some(minutes(minutes_left)) });
}

fn ends(scene: &mut Scene, node: NodeId) {
    scene.snapshot.nodes[node].used = Capacity::default();
    scene.jobs().0.retain(|job| job.shares[0].0 != node);
}

fn said(actions: &[Action]) -> Vec<String> {
    actions.iter().map(|action| action.kind.to_string()).collect()
}

fn asked(scene: &mut Scene) -> Vec<Capacity> {
    let each = |action: Action| match action.kind {
        ActionKind::Submit { each, .. } => Some(each),
        _ => None,
    };
    scene.poll().into_iter().filter_map(each).collect()
}

fn units(count: u64, minutes: u64) -> WaitingUnits {
    let expected_time = Span::from_secs(60 * minutes);
    WaitingUnits { count, expected_time, ..WaitingUnits::any(Payload::Units) }
}

#[test]
fn the_rest_of_a_node_is_taken_only_where_nodes_are_shared() {
    let mut scene = sharing(2);
    neighbour(&mut scene, 1, 600);
    let parts = scene.snapshot.partitions[0].parts.take();
    let decision = scene.decide();
    assert_eq!(said(&decision.actions), ["take 0 for 30min"]);
    assert_eq!(decision.unused, Unused { partly_used: 3, ..Unused::default() });

    scene.obey(&decision.actions);
    scene.snapshot.partitions[0].parts = parts;
    assert_eq!(said(&scene.poll()), ["take 3 cores of 1 for 30min"]);
    assert_eq!(scene.poll(), []);
    ends(&mut scene, 1);
    assert_eq!(said(&scene.poll()), ["take 1 core of 1 for 30min"]);
}

#[test]
fn a_part_has_gpus_only_if_units_need_them_or_the_site_demands_them() {
    let gpus = |needed, demanded| {
        let mut scene = sharing(1);
        neighbour(&mut scene, 0, 600);
        scene.demand.waiting.push(units(1, 0));
        scene.demand.waiting[1].need = Resources { cores: 1, gpus: needed, ..Resources::default() };
        scene.snapshot.partitions[0].parts.as_mut().unwrap().least.gpus = demanded;
        asked(&mut scene).first().map(|each| each.gpus)
    };
    assert_eq!([gpus(0, 0), gpus(1, 0), gpus(0, 1), gpus(0, 3)], [Some(0), Some(2), Some(1), None]);
}

#[test]
fn a_part_has_no_memory_that_neighbours_may_be_using_and_no_core_without_some() {
    let memory = |counts_memory, used| {
        let mut scene = sharing(1);
        neighbour(&mut scene, 0, 600);
        scene.snapshot.nodes[0].used.memory_mib = used;
        scene.snapshot.partitions[0].parts = Some(Parts { counts_memory, ..Parts::default() });
        asked(&mut scene).first().map(|each| (each.cores, each.memory_mib))
    };
    let seen = [memory(true, 400), memory(false, 0), memory(false, 3400), memory(true, 3800)];
    assert_eq!(seen, [Some((3, 3600)), Some((3, 3000)), Some((2, 600)), None]);
}

#[test]
fn a_part_ends_with_its_neighbours_for_a_job_that_needs_the_whole_node() {
    let all_gpus =
        Request { each: Capacity { gpus: 2, ..Capacity::cores(1) }, ..Request::cores(1) };
    for request in
        [Request::whole_nodes(1), Request { max_nodes: Some(1), ..Request::cores(4) }, all_gpus]
    {
        let mut scene = sharing(1);
        scene.settings.caution = 0;
        scene.demand.waiting[0].need.gpus = 1;
        neighbour(&mut scene, 0, 20);
        scene.snapshot.nodes[0].used.gpus = 1;
        scene.poll();
        let job = scene.waits("7", 1, 60);
        (job.request, job.least) = (request, request);
        assert_eq!(said(&scene.poll()), ["yield 0 (job 1)"], "{request:?}");
        // Nothing tells when GPUs come free, so that could be at any moment.
        let hole = (request != all_gpus).then_some("take 3 cores and 1 GPU of 0 for 19min");
        assert_eq!(said(&scene.poll()), hole.as_slice(), "{request:?}");
        ends(&mut scene, 0);
        scene.poll();
        assert_eq!(scene.held(), [0; 0], "{request:?}");
    }
}

#[test]
fn a_small_job_gets_a_part_and_leaves_whole_nodes_whole() {
    let mut scene = sharing(2);
    neighbour(&mut scene, 1, 600);
    scene.poll();
    scene.poll();
    scene.demand.placeholders.values_mut().nth(1).unwrap().unsaved = Span::from_secs(99);
    scene.waits("7", 1, 60).request = Request::cores(2);
    scene.poll();
    assert_eq!(scene.held(), [0]);
}

#[test]
fn keep_free_counts_only_nodes_that_no_owner_is_on() {
    let mut scene = sharing(2);
    scene.settings.keep_free = 2;
    neighbour(&mut scene, 1, 600);
    assert_eq!(said(&scene.poll()), ["take 3 cores of 1 for 30min"]);
    assert_eq!(scene.poll(), []);
    ends(&mut scene, 1);
    assert_eq!(said(&scene.poll()), ["yield 1 (job 1)"]);
}

/// The nodes 0 and 1 are free for 20 min, and 2 for ever.
fn with_gaps(waiting: Vec<WaitingUnits>) -> Scene {
    let mut scene = Scene::new(4);
    scene.snapshot.pools.push(vec![0, 1, 3]);
    scene.runs(3..4, 20);
    scene.waits("wide", 3, 60).pools = vec![1];
    (scene.settings.caution, scene.demand.waiting) = (0, waiting);
    scene
}

#[test]
fn long_units_get_the_nodes_that_stay_free_and_short_ones_the_gaps() {
    let taken = said(&with_gaps(vec![units(4, 0), units(99, 60)]).poll());
    assert_eq!(taken, ["take 0 for 20min", "take 2 for 1h1min"]);

    let decision = with_gaps(vec![units(99, 60)]).decide();
    assert_eq!(decision.unused, Unused { short_gaps: 8, ..Unused::default() });
}

#[test]
fn long_units_do_not_pass_an_earlier_job_that_can_use_every_node() {
    let taken = said(&with_gaps(vec![units(12, 0), units(99, 60)]).poll());
    assert!(taken.contains(&"take 2 for 30min".into()), "{taken:?}");
}

#[test]
fn a_long_unit_goes_to_the_partition_that_owners_use_least() {
    let mut scene = Scene::new(4);
    scene.snapshot.pools.extend([vec![0, 1], vec![2, 3]]);
    scene.runs(0..1, 600);
    scene.demand.waiting = vec![units(1, 60)];
    assert_eq!(said(&scene.poll()), ["take 2 for 1h1min"]);
}
