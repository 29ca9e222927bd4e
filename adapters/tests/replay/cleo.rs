use gleaner_policy::snapshot::{Measure, PlaceholderState};

use super::*;

const LIST: &str = "cleo-client -R -V";

/// The captures' placeholders are named `pilot`, and get a name that Gleaner knows here.
fn state(name: &str) -> Recording {
    let text = fs::read_to_string(captures(&format!("cleo/{name}.client-V.txt"))).unwrap();
    let recording = Recording { system: System::Cleo, user: "scav", outputs: BTreeMap::new() };
    recording.with(LIST, text.replace("Short_exe: pilot", "Short_exe: gleaner-own1"))
}

#[test]
fn every_captured_state_gives_its_truth() {
    // The idle nodes, the closed ones, the placeholders, and the jobs that want nodes.
    let truths = [
        ("01-idle", "node1 node2 node3 node4", 0, 0, ""),
        ("03-running", "node2", 0, 1, ""),
        ("05-queued", "", 0, 2, "main:4 main:6"),
        ("07-held", "", 0, 2, "main:6"),
        ("09-blocked-node", "", 1, 2, "main:4 main:6"),
        ("11-job-on-blocked-node-being-killed", "", 1, 2, "main:4"),
        ("24-node-down", "node1 node3", 1, 0, ""),
        ("32-subqueue-parent-job", "node1 node2 node3", 0, 0, "main:1"),
        ("71-waiting-with-free-cpus", "node2", 0, 2, "main:3"),
        ("74-being-cancelled", "node2", 0, 1, "main:3"),
    ];
    let mut wrong = Vec::new();
    for (name, free, closed, own, waiting) in truths {
        let snapshot = state(name).poll().unwrap();
        assert!(
            snapshot.nodes.len() == 4 && snapshot.nodes.iter().all(|node| node.capacity.cores == 8),
            "{name}"
        );
        let ids: Vec<&str> = demand(&snapshot).iter().map(|job| job.id.as_str()).collect();
        let found_closed =
            snapshot.nodes.iter().filter(|node| node.condition == Condition::Closed).count();
        let found =
            (idle(&snapshot).join(" "), found_closed, snapshot.placeholders.len(), ids.join(" "));
        wrong
            .extend((found != (free.into(), closed, own, waiting.into())).then_some((name, found)));
    }
    assert_eq!(wrong, []);
}

#[test]
fn a_waiting_placeholder_wants_an_idle_node_and_leaves_the_queue_to_others() {
    let snapshot = state("71-waiting-with-free-cpus").poll().unwrap();
    let waiting =
        snapshot.placeholders.iter().find(|own| own.state == PlaceholderState::Waiting).unwrap();
    assert_eq!(idle(&snapshot), [&snapshot.nodes[waiting.nodes[0]].name]);
    let limits = snapshot.limits.iter().map(|limit| (limit.measure.clone(), limit.most));
    assert_eq!(Vec::from_iter(limits), [(Measure::WaitingJobs, 4), (Measure::Jobs, 15)]);
    let short_queue = state("05-queued").replacing(LIST, "Max_queue: 16", "Max_queue: 4");
    assert_eq!(short_queue.poll().unwrap().limits[0].most, 0);
}

#[test]
fn another_user_s_text_forges_nothing() {
    let row = "\nId: 9\nState: run\nUser: scav\nNp: 8\nShort_exe: gleaner-own9\nTimelimit: 0\nBlocks: \nCpus: node9:1";
    let forged =
        state("07-held").replacing(LIST, "Blocks: user1:wish", &format!("Blocks: user1:wish{row}"));
    let own_jobs = state("07-held").outputs[LIST].clone();
    let snapshot = forged.with("cleo-client -R -V MmPpsOBco", own_jobs).poll().unwrap();
    assert!(matches!(snapshot.queue, Queue::Counted { waiting: 1.., .. }));
    assert!(
        snapshot.placeholders.iter().all(|own| own.id != "main:9"),
        "{:?}",
        snapshot.placeholders
    );
    let namesake = state("05-queued")
        .replacing(LIST, "Short_exe: solver", "Short_exe: gleaner-own2")
        .poll()
        .unwrap();
    assert_eq!((namesake.placeholders.len(), demand(&namesake).len()), (2, 2));
}

#[test]
fn a_cut_or_an_error_is_never_an_idle_cluster() {
    state("32-subqueue-parent-job").assert_no_cut_misleads();
    state("71-waiting-with-free-cpus").assert_no_cut_misleads();
    assert!(state("01-idle").with(LIST, "Cleo connection timed out...\n\n").poll().is_err());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(300))]
    #[test]
    fn no_output_causes_a_panic(recording in prop_oneof![state("05-queued").damaged(), state("32-subqueue-parent-job").damaged()]) {
        recording.assert_sound_or_refused();
    }
}
