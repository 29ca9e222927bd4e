//! How the policy shares nodes between BOINC and units.

use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase};

use crate::ActionKind;
use crate::scene::Scene;

/// Polls every 10 s, and counts the placeholders that were submitted for units and for BOINC.
/// With `is_dry` no client ever gets a task, and each leaves at once.
fn submissions(scene: &mut Scene, has_units: bool, is_dry: bool, minutes: u64) -> [usize; 2] {
    let mut counts = [0; 2];
    for _ in 0..minutes * 6 {
        scene.demand.waiting =
            if has_units { Demand::plenty(Payload::Units).waiting } else { Vec::new() };
        let known = scene.demand.placeholders.clone();
        scene.state.add_boinc(&mut scene.demand, |_| Default::default());
        if !is_dry {
            scene.demand.placeholders = known;
        }
        let actions = scene.decide().actions;
        scene.obey(&actions);
        for action in actions {
            let ActionKind::Submit { payload, tag, .. } = action.kind else { continue };
            counts[usize::from(payload == Payload::Boinc)] += 1;
            scene
                .snapshot
                .placeholders
                .retain(|it| !is_dry || payload != Payload::Boinc || it.tag != tag);
        }
        scene.pass(10);
    }
    counts
}

#[test]
fn nodes_are_shared_by_weight_even_if_there_is_only_one() {
    for nodes in [1, 8] {
        let mut scene = Scene::new(nodes);
        (scene.demand.weight, scene.settings.boinc_weight) = (3.0, 1.0);
        let (mut held, mut submitted) = ([0, 0], 0);
        for _ in 0..48 * 60 {
            submitted += submissions(&mut scene, true, false, 1).iter().sum::<usize>();
            held[0] += scene.state.phases_of(Payload::Units).count();
            held[1] += scene.state.phases_of(Payload::Boinc).count();
        }
        assert!((2.8..3.2).contains(&(held[0] as f64 / held[1] as f64)), "{held:?}");
        assert!(submitted < 2 * 96 * nodes, "{submitted} placeholders");
        assert_eq!(submissions(&mut scene, false, false, 60)[0], 0);
        assert_eq!(
            scene
                .state
                .phases_of(Payload::Units)
                .filter(|it| it.1 == PlaceholderPhase::Live)
                .count(),
            0
        );
    }
}

#[test]
fn a_project_with_no_tasks_is_asked_rarely_and_holds_up_no_units() {
    let mut scene = Scene::new(8);
    let [_, boinc] = submissions(&mut scene, false, true, 120);
    assert!((8 + 10..8 + 20).contains(&boinc), "{boinc}");
    scene.demand.weight = 1.0;
    let [units, boinc] = submissions(&mut scene, true, true, 120);
    assert!(units >= 8 * 4 && boinc <= 12, "{units} and {boinc}");
}

#[test]
fn nodes_take_turns_to_ask_for_tasks() {
    let (mut scene, mut asked) = (Scene::new(3), Vec::new());
    for _ in 0..200 {
        scene.demand.waiting.clear();
        scene.state.add_boinc(&mut scene.demand, |_| Default::default());
        for action in scene.decide().actions {
            let ActionKind::Submit { tag, nodes, .. } = action.kind else { continue };
            scene.state.submitted(&tag);
            asked.extend(nodes);
        }
        scene.pass(10);
    }
    assert_eq!(asked[..7].concat(), "0120120");
}

#[test]
fn a_client_that_works_ends_the_doubt_after_a_failed_submission() {
    let mut scene = Scene::new(8);
    scene.state.submit_failed("none", "the scheduler is busy".into());
    submissions(&mut scene, false, false, 60);
    assert_eq!((scene.held().len(), &scene.state.last_failure), (8, &None));
}

#[test]
fn units_that_come_later_need_not_wait_for_a_placeholder_to_end() {
    let mut scene = Scene::new(4);
    scene.demand.weight = 1.0;
    assert_eq!(submissions(&mut scene, false, false, 1), [0, 4]);
    assert_eq!(submissions(&mut scene, true, false, 5), [2, 0]);
}
