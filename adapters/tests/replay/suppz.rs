use std::time::Duration;

use gleaner_adapters::MpiJob;
use gleaner_policy::snapshot::PlaceholderState;

use super::*;

/// Made up, in the layout that is known: five nodes of 8, of which a placeholder has two.
const PULT: &str = " Сведения о задачах, запущенных пользователем grid\n\nСЧЕТ:\n\
    * задача: gleaner-own1.1\nЗаказано процессоров: 16\nОсталось до окончания: 12 мин\n\n\
    ОЧЕРЕДЬ:\n\n---------------\nОчередь: открыта\nВсего:  40 проц. (узлов 5)\n\
    \x1b[1;32mСвободно:  8 проц. (узлов 1)\x1b[0m\nЗакрыто:  8 проц. (узлов 1)\n\n---------------\n\
    Задач в счете: 2\nЗадач в очереди: 3\n";
const MPS: &str = "Current run task list:\n\n1. gleaner-own1.1\n2. gleaner-own2.1 queued\n";
const MQINFO: &str = "Current schedule: 1\n\n--- 01.01.26 07:30: R=1 debug - 5/15\n\
    flow.1 : anna 1.0 16 600/600 90 >: 01.01.26 13:22\n\
    gleaner-own: grid 1.0 2 30/30 12 >: 01.01.26 12:04\n-- queue --\n\
    heat.2 : boris 0.2 1* 17 45/45 ~12 <: 01.01.26 11:33\n\
    late.1 : boris 0.2 1* 1 15/15 A~~~ <: 01.01.26 11:34\n\
    gleaner-own: grid 1.0 1* 1 30/30 ~0 <: 01.01.26 11:52\nFree: 8\n";

fn made_up() -> Recording {
    Recording { system: System::Suppz, user: "grid", outputs: BTreeMap::new() }
        .with("pult t", PULT)
        .with("mps", MPS)
}

#[test]
fn counts_become_nodes_in_any_encoding() {
    let snapshot = made_up().poll().unwrap();
    assert_eq!((idle(&snapshot), &snapshot.queue), (vec!["node1"], &Queue::counted(2)));
    assert_eq!(
        Vec::from_iter(snapshot.nodes.iter().map(|node| node.used.cores)),
        [0, 0, 0, 8, 8, 0]
    );
    let own =
        Vec::from_iter(snapshot.placeholders.iter().map(|own| (own.state, own.nodes.clone())));
    assert_eq!(
        own,
        [(PlaceholderState::Running, vec![1, 2]), (PlaceholderState::Waiting, vec![0])]
    );
    for encoding in [encoding_rs::WINDOWS_1251, encoding_rs::KOI8_R] {
        assert_eq!(made_up().with("pult t", encoding.encode(PULT).0).poll().unwrap(), snapshot);
    }
    assert_eq!(made_up().replacing("pult t", "открыта", "закрыта").poll().unwrap().partitions, []);
}

#[test]
fn mqinfo_counts_only_where_it_agrees() {
    let listed = made_up().with("mqinfo", MQINFO.replace("1.0 2 30/30", "1.0 16 30/30"));
    let snapshot = listed.poll().unwrap();
    let wanted =
        Vec::from_iter(demand(&snapshot).iter().map(|job| (job.request.min_nodes, job.time_limit)));
    assert_eq!(wanted, [(3, Some(Duration::from_secs(45 * 60)))]);
    let stale = listed.clone().replacing("pult t", "очереди: 3", "очереди: 4");
    assert_eq!(stale.poll().unwrap().queue, Queue::counted(3));
    let forged = listed.clone().replacing("mqinfo", "late.1", "x.1 : anna 1 1 1/1 ~0\nlate.1");
    assert_eq!(forged.poll().unwrap().queue, Queue::counted(2));
    listed.assert_no_cut_misleads();
}

#[test]
#[ignore = "needs GLEANER_SAMPLES"]
fn output_from_real_sites_is_read() {
    let samples = samples();
    let read = |file: &str| fs::read(samples.join("suppz").join(file)).unwrap();
    let busy = made_up()
        .with("pult t", read("pult-t-others-waiting.txt"))
        .with("mps", read("mps-empty.txt"));
    let snapshot = busy.poll().unwrap();
    assert_eq!(
        (snapshot.nodes.len(), idle(&snapshot).len(), snapshot.nodes[0].capacity.cores),
        (10, 1, 32)
    );
    assert_eq!(
        busy.clone().with("mps", read("mps-queued.txt")).poll().unwrap().queue,
        Queue::counted(5)
    );

    let own = made_up()
        .with("pult t", read("pult-t-own-job-running.txt"))
        .with("mps", read("mps-running.txt"));
    let own = own
        .replacing("pult t", "myapp2", "gleaner-own1")
        .replacing("mps", "myapp2", "gleaner-own1")
        .poll()
        .unwrap();
    assert_eq!(
        (
            idle(&own).len(),
            own.placeholders[0].nodes.len(),
            own.placeholders[0].time_left.as_secs()
        ),
        (4, 1, 300)
    );

    // The manual's example has one job running and four waiting.
    let agreeing = busy.replacing("pult t", "очереди: 5", "очереди: 4").replacing(
        "pult t",
        "Свободно:  32 проц. (узлов 1)",
        "Свободно:  256 проц. (узлов 8)",
    );
    assert_eq!(
        demand(&agreeing.with("mqinfo", read("mqinfo-manual-example.txt")).poll().unwrap()).len(),
        3
    );

    for number in 1..=3 {
        let (reply, folder) =
            (read(&format!("mpirun-started-{number}.txt")), tempfile::tempdir().unwrap());
        let mut suppz =
            System::Suppz.open(made_up().with("mpirun -np", &*reply).settings(folder.path()));
        let job = MpiJob { ranks: 4, minutes: 10, ..MpiJob::default() };
        let id = wait(suppz.submit_mpi(&job, &folder.path().join("myapp"))).unwrap();
        assert!(
            id.starts_with("myapp")
                && String::from_utf8_lossy(&reply).contains(&format!("\"{id}\""))
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(300))]
    #[test]
    fn no_output_causes_a_panic(recording in made_up().with("mqinfo", MQINFO).damaged()) {
        recording.assert_sound_or_refused();
    }
}
