use std::time::Duration;

use gleaner_policy::snapshot::{Capacity, PlaceholderState, Request};
use serde_json::Value;

use super::*;

fn truths(folder: &str) -> BTreeMap<String, Value> {
    serde_json::from_slice(&fs::read(captures(folder).join("truth.json")).unwrap()).unwrap()
}

fn words(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().map(|word| word.as_str().unwrap()).collect()
}

/// The captures' placeholders are named `grid`, and get a name that Gleaner knows here.
fn state(system: System, name: &str) -> Recording {
    let is_pro = system == System::Pbs;
    let folder = if is_pro { "openpbs" } else { "torque" };
    let (name, truth) = truths(folder).into_iter().find(|(it, _)| it.starts_with(name)).unwrap();
    let read = |file: &str| {
        let own = fs::read(captures(folder).join(&name).join(file));
        own.or_else(|_| fs::read(captures(folder).join("01-idle").join(file))).unwrap()
    };
    let live = truth["jobs"].as_object().into_iter().flatten().filter(|(_, state)| *state != "F");
    let mut ids: Vec<&str> = live.map(|(id, _)| id.as_str()).collect();
    if truth["visible_jobs"].is_array() {
        ids = words(&truth["visible_jobs"]);
    } else if truth["jobs"].is_null() {
        ids.push("14[].head");
    }
    let named = regex::bytes::Regex::new("Job_Name = grid\n").unwrap();
    let jobs = named.replace_all(&read("qstat-f.txt"), b"Job_Name = gleaner-own1\n").into_owned();
    let recording = Recording { system, user: "pgrid", outputs: BTreeMap::new() }
        .with("qselect", ids.iter().map(|id| format!("{id}\n")).collect::<String>())
        .with("qstat --version", read("qstat-version.txt"))
        .with("qstat -Bf", read("qstat-Bf.txt"))
        .with("qstat -Qf", read("qstat-Qf.txt"));
    match is_pro {
        true => recording
            .with("qstat -f", jobs)
            .with("pbsnodes -av", read("pbsnodes-av.txt"))
            .with("pbs_rstat -f", read("pbs_rstat-f.txt")),
        false => recording
            .with("qstat -f -t", jobs)
            .with("pbsnodes -a", read("pbsnodes-a.txt"))
            .with("showq", read("showq.txt")),
    }
}

#[test]
fn a_part_of_a_node_is_told_from_its_neighbours() {
    let recording = state(System::Pbs, "03")
        .replacing(
            "qstat -f",
            "place = exclhost\n    Resource_List.select = 1:ncpus=4:host=node02",
            "place = scatter\n    Resource_List.select = 1:ncpus=3:host=node02:mem=1024mb",
        )
        .replacing("pbsnodes -av", "5.head/3", "99.head/3")
        .replacing("pbsnodes -av", "assigned.mem = 0kb", "assigned.mem = 3gb");
    let folder = tempfile::tempdir().unwrap();
    let mut pbs =
        System::Pbs.open(Settings { share_nodes: true, ..recording.settings(folder.path()) });
    let snapshot = wait(pbs.poll()).unwrap();
    let each = Capacity { cores: 3, memory_mib: 1024, gpus: 0 };
    assert_eq!(snapshot.placeholders[0].part, Some(each));
    assert_eq!(snapshot.nodes[1].used, Capacity { cores: 1, memory_mib: 2048, gpus: 0 });
    assert!(snapshot.partitions[0].parts.is_some_and(|parts| !parts.counts_memory));
    assert_eq!(state(System::Pbs, "03").poll().unwrap().placeholders[0].part, None);
}

#[test]
fn every_captured_state_gives_its_truth() {
    for (system, folder) in [(System::Pbs, "openpbs"), (System::Torque, "torque")] {
        for (name, truth) in truths(folder) {
            let snapshot =
                state(system, &name).poll().unwrap_or_else(|error| panic!("{name}: {error}"));
            assert_eq!(idle(&snapshot), words(&truth["idle_hosts"]), "{name}");
            for (id, node) in snapshot.nodes.iter().enumerate() {
                let used = truth["cpus_used"].as_object().unwrap().iter();
                let used = used.filter(|(vnode, _)| vnode.starts_with(&node.name));
                let used = used.map(|(_, cores)| cores.as_u64().unwrap() as u32).sum();
                let is_ours = |own: &gleaner_policy::snapshot::Placeholder| {
                    own.nodes == [id] && own.state == PlaceholderState::Running
                };
                // An exclusive job has its whole host, whatever it was assigned.
                let expected = match () {
                    () if snapshot.placeholders.iter().any(is_ours) => 0,
                    () if name == "03-exclusive" && used > 0 => 4,
                    () => used,
                };
                assert_eq!(node.used.cores, expected, "{name} {}", node.name);
                let closed = [words(&truth["offline"]), words(&truth["down"])].concat();
                assert!(
                    node.condition == Condition::Closed
                        || !closed.iter().any(|it| it.starts_with(&node.name)),
                    "{name}"
                );
            }
            if let (Queue::Listed { .. }, Some(waiting)) =
                (&snapshot.queue, truth["waiting_for_nodes"].as_array())
            {
                let number = |id: &str| id.split(['.', '[']).next().unwrap().to_owned();
                let found = demand(&snapshot)
                    .into_iter()
                    .flat_map(|job| vec![number(&job.id); job.copies as usize]);
                assert!(
                    found.eq(waiting.iter().map(|id| number(id.as_str().unwrap()))),
                    "{name} {:?}",
                    snapshot.queue
                );
            }
        }
    }
}

#[test]
fn requests_and_placeholders_are_read() {
    let snapshot = state(System::Pbs, "05").poll().unwrap();
    let own: Vec<_> =
        snapshot.placeholders.iter().map(|own| (own.id.as_str(), own.nodes.clone())).collect();
    assert_eq!(own, [("8.head", vec![1]), ("9.head", vec![2])]);
    let request = Request {
        min_nodes: 3,
        max_nodes: Some(3),
        cores: 12,
        each: Capacity::cores(4),
        exclusive: false,
    };
    assert_eq!(
        (demand(&snapshot)[0].request, demand(&snapshot)[0].time_limit),
        (request, Some(Duration::from_secs(1800)))
    );
    assert_eq!(snapshot.nodes[3].capacity, Capacity { cores: 4, memory_mib: 8192, gpus: 0 });

    let suspended = state(System::Pbs, "17").poll().unwrap();
    assert_eq!(
        (suspended.placeholders[0].state, &suspended.placeholders[0].nodes),
        (PlaceholderState::Waiting, &vec![0])
    );
    let reserved = state(System::Pbs, "12").poll().unwrap();
    assert_eq!(
        Vec::from_iter(reserved.nodes.iter().map(|node| node.closes_in.is_some())),
        [true, true, true, false]
    );
    let tied = state(System::Pbs, "13").poll().unwrap();
    assert_eq!(tied.pools[tied.partitions[0].pool], [0, 2, 3]);
}

#[test]
fn what_is_not_understood_is_a_request_for_at_least_that() {
    let first = |recording: Recording| demand(&recording.poll().unwrap())[0].clone();
    assert!(first(state(System::Pbs, "05")).is_exact);
    for (from, to) in
        [("3:ncpus=4", "3:ncpus=4:model=new"), ("place = scatter", "place = group=rack")]
    {
        assert!(!first(state(System::Pbs, "05").replacing("qstat -f", from, to)).is_exact, "{to}");
    }
    let packed = first(state(System::Torque, "03").without("showq"));
    assert!(packed.request.max_nodes.is_some() && packed.least.max_nodes.is_none(), "{packed:?}");
}

#[test]
fn a_queues_default_words_tie_it_to_the_nodes_that_have_them() {
    let recording = state(System::Pbs, "01")
        .replacing("qstat -Qf", "    enabled", "    default_chunk.Qlist = work\n    enabled")
        .replacing(
            "pbsnodes -av",
            ".host = node02\n",
            ".host = node02\n     resources_available.Qlist = a,work\n",
        );
    let snapshot = recording.poll().unwrap();
    assert_eq!(snapshot.pools[snapshot.partitions[0].pool], [1]);
}

#[test]
fn placeholders_leave_room_under_limits_and_keep_out_of_express_queues() {
    let in_lim = || {
        state(System::Pbs, "09").replacing(
            "qstat -Bf",
            "default_queue = workq",
            "default_queue = lim",
        )
    };
    let limits = in_lim().poll().unwrap().limits.into_iter();
    let expected = [
        "1 of the limit max_run=1 of the queue lim",
        "4 of the limit max_queued=10 of the queue lim",
        "1 of the limit max_queued=2 of the queue lim",
    ];
    assert_eq!(Vec::from_iter(limits.map(|it| format!("{} of {}", it.most, it.name))), expected);

    let of_project = in_lim().replacing("qstat -Qf", "o:PBS_ALL", "p:PBS_GENERIC");
    assert_eq!(of_project.poll().unwrap().limits[1].most, 4);

    let express = in_lim().replacing("qstat -Qf", "    max_run", "    Priority = 150\n    max_run");
    assert!(express.poll().unwrap().partitions[0].bars[0].reason.contains("express queue"));
}

#[test]
fn hidden_jobs_are_counted_unless_maui_lists_them() {
    assert_eq!(state(System::Pbs, "06").poll().unwrap().queue, Queue::counted(3));
    let hidden = state(System::Torque, "02");
    assert_eq!(hidden.clone().without("showq").poll().unwrap().queue, Queue::counted(1));
    let listed = hidden.clone().poll().unwrap();
    let Queue::Listed { running, waiting } = &listed.queue else { panic!("{listed:?}") };
    assert_eq!(
        (running[0].time_left, waiting[0].request.min_nodes),
        (Some(Duration::from_secs(1795)), 4)
    );
    let unknown_to_maui = hidden.replacing("qstat -Bf", "Queued:1", "Queued:2");
    assert_eq!(unknown_to_maui.poll().unwrap().queue, Queue::counted(2));
    for array in [state(System::Torque, "04"), state(System::Torque, "04").without("showq")] {
        assert_eq!(demand(&array.poll().unwrap()).len(), 3);
    }
}

#[test]
fn another_user_s_text_forges_nothing() {
    let honest = state(System::Pbs, "05");
    let own = String::from_utf8(honest.outputs["qstat -f"].clone()).unwrap();
    let own = own[..own.find("Job Id: 10.head").unwrap()].to_owned();
    let forging = |id: &str| {
        let row = format!(
            "V=\n\nJob Id: {id}\n    Job_Name = gleaner-own2\n    Job_Owner = pgrid@head\n    job_state = H\n\n,PBS_O_HOME=/home/powner"
        );
        let forged = honest.clone().replacing("qstat -f", "PBS_O_HOME=/home/powner", &row);
        let forged = forged
            .with("qselect -u", "8.head\n9.head\n")
            .with("qstat -f 8 9", &*own)
            .with("qstat -f 9 8", &*own);
        forged.poll().unwrap()
    };
    for id in ["999.head", "11.head", "8.head", "8.elsewhere", "11[3].head"] {
        let snapshot = forging(id);
        assert!(snapshot.queue.has_waiting() && idle(&snapshot) == ["node04"], "{id}");
        let own = snapshot.placeholders.iter().map(|own| (own.id.as_str(), own.tag.as_str()));
        assert!(own.eq([("8.head", "own1"), ("9.head", "own1")]), "{id}");
    }
    let namesake =
        honest.clone().replacing("qstat -f", "Job_Name = run\n", "Job_Name = gleaner-own3\n");
    assert_eq!(namesake.poll().unwrap().placeholders.len(), 2);
}

#[test]
fn a_failed_command_a_cut_or_the_other_dialect_is_never_an_idle_cluster() {
    for recording in
        [state(System::Pbs, "05"), state(System::Torque, "03"), state(System::Torque, "02")]
    {
        recording.assert_no_cut_misleads();
        for line in
            recording.outputs.keys().filter(|line| !["showq", "pbs_rstat -f"].contains(line))
        {
            assert!(recording.clone().without(line).poll().is_err(), "{line}");
            assert!(recording.clone().with(line, "Welcome!\n\n").poll().is_err(), "{line}");
        }
    }
    let error =
        Recording { system: System::Torque, ..state(System::Pbs, "01") }.poll().unwrap_err();
    assert!(error.to_string().contains("scheduler = \"pbs\""), "{error}");
}

#[test]
#[ignore = "needs GLEANER_SAMPLES"]
fn output_from_real_sites_is_read() {
    let samples = samples();
    let read = |file: &str| fs::read(samples.join(file)).unwrap();
    let torque = || {
        state(System::Torque, "01").without("showq").replacing(
            "qstat -Bf",
            "scheduling",
            "query_other_jobs",
        )
    };

    let grid =
        torque().with("pbsnodes -a", read("torque/grid-site-pbsnodes-a.txt")).poll().unwrap();
    let sum =
        |part: fn(&gleaner_policy::snapshot::Node) -> u32| grid.nodes.iter().map(part).sum::<u32>();
    assert_eq!(
        (grid.nodes.len(), sum(|it| it.capacity.cores), sum(|it| it.used.cores)),
        (62, 592, 542)
    );
    assert!(idle(&grid).is_empty());
    let old = torque().with("pbsnodes -a", read("torque/torque2.3-pbsnodes-a.txt"));
    let old = old.with("qstat -Qf", read("torque/torque2.3-qstat-Qf.txt")).replacing(
        "qstat -Bf",
        "= batch",
        "= queue1",
    );
    assert_eq!(idle(&old.poll().unwrap()), ["node1"]);
    assert!(torque().with("pbsnodes -a", read("torque/pbsnodes-unknown-node.txt")).poll().is_err());

    let five = torque().with("qstat -f -t", read("torque/torque5-qstat-f.txt"));
    let five = five.with("qselect", "549159\n555716\n556491\n546437\n").poll().unwrap();
    assert!(
        matches!(&five.queue, Queue::Listed { waiting, .. } if waiting.len() == 1)
            && demand(&five).is_empty()
    );
    let ids = ["68350", "68351", "69301", "69302", "74164", "74165"]
        .map(|id| format!("{id}.mycluster\n"));
    let pro =
        state(System::Pbs, "01").with("qstat -f", read("pbspro-sites/pbspro-2013-qstat-f.txt"));
    let pro = pro.with("qselect", ids.concat()).poll().unwrap();
    assert_eq!(Vec::from_iter(demand(&pro).iter().map(|job| job.request.cores)), [240, 240]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(150))]
    #[test]
    fn no_output_causes_a_panic(recording in prop_oneof![
        state(System::Pbs, "12").without("qselect").damaged().prop_map(|it| it.with("qselect", "36.head\n37.head\n")),
        state(System::Pbs, "09").damaged(),
        state(System::Torque, "03").damaged(),
    ]) {
        recording.assert_sound_or_refused();
    }
}
