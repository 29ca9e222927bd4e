//! The captures are the output of Slurm 22.05 on the test bed, in the adapter's own formats.

use gleaner_policy::snapshot::{Condition, Obstacle, PlaceholderState, Queue, WaitingJob};
use proptest::prelude::*;
use regex::bytes::Regex;

use super::*;

const SINFO: &[u8] = include_bytes!("captures/sinfo.txt");
const SQUEUE: &[u8] = include_bytes!("captures/squeue.txt");
const FOLDER: &str = "/tmp/ph";
const GRID: u32 = 1001;

fn snapshot_with(
    config: &str,
    settings: Settings,
    sinfo: &[u8],
    squeue: &[u8],
) -> Result<Snapshot, Error> {
    let settings = Settings { tag_prefix: "0a1b2c3d-".into(), ..settings };
    let observed = Observed {
        site: Site::parse(config.as_bytes())?,
        nodes: nodes::parse(sinfo)?,
        jobs: jobs::parse(squeue, FOLDER)?,
        hidden: config.contains("jobs").then_some(2),
        exclusions: &HashMap::from([("8".into(), "n3".into())]),
        closings: HashMap::new(),
    };
    observed.snapshot(&settings, GRID)
}

fn snapshot_of(sinfo: &[u8], squeue: &[u8]) -> Result<Snapshot, Error> {
    snapshot_with("PrivateData = none", Settings::default(), sinfo, squeue)
}

fn captured() -> (Snapshot, Vec<WaitingJob>) {
    let snapshot = snapshot_of(SINFO, SQUEUE).unwrap();
    let Queue::Listed { waiting, .. } = snapshot.queue.clone() else {
        panic!("the queue is not listed")
    };
    (snapshot, waiting)
}

#[test]
fn only_our_own_jobs_are_placeholders() {
    use PlaceholderState::{Running, Waiting};
    let (snapshot, waiting) = captured();
    let own: Vec<_> =
        snapshot.placeholders.iter().map(|p| (p.id.as_str(), p.state, p.nodes[0])).collect();
    assert_eq!(own, [("1", Running, 0), ("2", Running, 1), ("3", Running, 2), ("17", Waiting, 3)]);
    // Job 5 is this account's and 15 another's, both under a placeholder's name. 16 is another Gleaner's.
    assert_eq!(snapshot.nodes[4].used.cores, 4);
    let ids: Vec<_> = waiting.iter().map(|job| job.id.as_str()).collect();
    assert_eq!(
        ids,
        ["6", "7", "8", "9 (array, 11 left)", "10", "12", "13", "14", "15", "18", "19", "11"]
    );
}

#[test]
fn nodes_show_what_owners_use() {
    let (snapshot, _) = captured();
    let used: Vec<_> = snapshot.nodes.iter().map(|node| node.used.cores).collect();
    assert_eq!(used, [0, 0, 0, 1, 4, 0]);
    let Queue::Listed { running, .. } = &snapshot.queue else { panic!("the queue is not listed") };
    assert_eq!(running.iter().map(|job| job.shares[0]).collect::<Vec<_>>(), [(4, 4), (3, 1)]);
    assert_eq!(snapshot.nodes[5].condition, Condition::Closed);
    assert_eq!(snapshot.partitions.iter().map(|p| p.name.as_str()).collect::<Vec<_>>(), ["batch"]);
}

#[test]
fn requests_are_read_as_the_scheduler_means_them() {
    let (snapshot, waiting) = captured();
    let shape =
        |job: &WaitingJob| (job.request.min_nodes, job.request.max_nodes, job.request.cores);
    assert_eq!(shape(&waiting[0]), (2, None, 1), "-N2-4");
    assert_eq!(shape(&waiting[1]), (1, None, 12), "-n12");
    assert_eq!((waiting[2].request.exclusive, &waiting[2].required[..]), (true, &[0][..]), "-w n1");
    assert_eq!(snapshot.pools[waiting[2].pools[0]], [0, 1, 3, 4, 5], "-x n3");
    assert_eq!((waiting[3].copies, waiting[3].request.each.cores), (4, 4), "a throttled array");
    assert_eq!(snapshot.pools[waiting[4].pools[0]], [2], "-C big|fast");
    assert_eq!(waiting[7].pools.len(), 2, "-p short,batch");
}

#[test]
fn a_job_that_may_not_start_is_no_demand_whatever_its_first_reason() {
    // With no other job before it, a dependent or deferred job first shows `Resources`.
    let reasons = Regex::new("(Dependency|BeginTime)").unwrap();
    let fresh = snapshot_of(SINFO, &reasons.replace_all(SQUEUE, b"Resources")).unwrap();
    let Queue::Listed { waiting, .. } = fresh.queue else { panic!("the queue is not listed") };
    let beyond_help = waiting.into_iter().filter(|job| job.obstacle == Obstacle::Other);
    assert_eq!(beyond_help.map(|job| job.id).collect::<Vec<_>>(), ["12", "13", "18", "19", "11"]);
}

#[test]
fn hidden_jobs_are_counted_and_their_nodes_are_owners() {
    let snapshot =
        snapshot_with("PrivateData = jobs,usage", Settings::default(), SINFO, b"").unwrap();
    assert_eq!((snapshot.queue, snapshot.nodes[4].used.cores), (Queue::Counted { waiting: 2 }, 4));
}

#[test]
fn a_wrong_partition_is_named_and_a_forbidden_one_unused() {
    let partitions = |named: &str, allowed: Option<&str>| {
        let allowed_partitions = allowed.map(|name| vec![name.to_owned()]);
        let settings =
            Settings { partitions: vec![named.into()], allowed_partitions, ..Settings::default() };
        snapshot_with("PrivateData = none", settings, SINFO, SQUEUE)
            .map(|snapshot| snapshot.partitions.len())
    };
    assert!(partitions("bach", None).unwrap_err().to_string().contains("batch, short, hid"));
    assert_eq!((partitions("short", None), partitions("short", Some("batch"))), (Ok(1), Ok(0)));
}

#[test]
fn output_cut_within_a_row_is_an_error() {
    let whole_rows = (1..=SQUEUE.len()).filter(|&end| jobs::parse(&SQUEUE[..end], FOLDER).is_ok());
    assert_eq!(whole_rows.count(), 19);
    let whole_lines = (0..=SINFO.len()).filter(|&end| nodes::parse(&SINFO[..end]).is_ok());
    assert_eq!(whole_lines.count(), 10);
}

#[test]
fn the_users_arguments_cannot_raise_the_priority() {
    let slurm = Slurm::new(Settings {
        args: vec!["--nice=0".into(), "--mem=1G".into()],
        ..Settings::default()
    });
    let (tag, nodes, partition) = ("t".into(), vec!["n1".into()], "batch".into());
    let args = slurm.sbatch_args(&Submission {
        tag,
        nodes,
        partition,
        time: Duration::from_secs(120),
        each: Default::default(),
        script: Default::default(),
    });
    assert_eq!(args.last().unwrap(), LOWEST_PRIORITY);
    assert!(args.contains(&"--time=2".to_owned()) && !args.contains(&"--mem=0".to_owned()));
}

proptest! {
    #[test]
    fn no_name_can_break_or_forge_a_row(name in prop::array::uniform32(prop::sample::select(&b"|\n 1a\xff"[..]))) {
        let renamed = [&name, &SQUEUE[32..]].concat();
        prop_assert_eq!(snapshot_of(SINFO, &renamed), snapshot_of(SINFO, SQUEUE));
    }

    #[test]
    fn damaged_output_never_refers_to_a_node_that_is_not_there(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut both = [SINFO, SQUEUE].concat();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut both) = *byte);
        if let Ok(snapshot) = snapshot_of(&both[..SINFO.len()], &both[SINFO.len()..]) {
            let mut nodes = snapshot.pools.iter().chain(snapshot.placeholders.iter().map(|p| &p.nodes)).flatten();
            prop_assert!(nodes.all(|&node| node < snapshot.nodes.len()));
        }
    }
}
