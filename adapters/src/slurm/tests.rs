//! The captures are the output of Slurm 22.05 on `tests/slurm-site`, in the adapter's own formats.

use std::collections::HashMap;
use std::time::Duration;

use gleaner_policy::snapshot::{
    Capacity, Condition, Obstacle, PlaceholderState, Queue, Remark, WaitingJob,
};
use proptest::prelude::*;
use regex::bytes::Regex;

use super::config::Config;
use super::jobs::Layout;
use super::site::Site;
use super::*;

const FOLDER: &str = "/tmp/ph";
const GRID: u32 = 1001;
const CONFIG: usize = 0;
const PARTITIONS: usize = 1;
const ASSOCIATIONS: usize = 2;
const QOS: usize = 3;
const USAGE: usize = 4;
const SINFO: usize = 5;
const SQUEUE: usize = 6;
const CAPTURES: [&[u8]; 7] = [
    include_bytes!("captures/config.txt"),
    include_bytes!("captures/partitions.txt"),
    include_bytes!("captures/associations.txt"),
    include_bytes!("captures/qos.txt"),
    include_bytes!("captures/assoc_mgr.txt"),
    include_bytes!("captures/sinfo.txt"),
    include_bytes!("captures/squeue.txt"),
];

/// The nodes are c1 to c4, g1, g2 and m1. Placeholders run on the first three.
struct Scene {
    outputs: [Vec<u8>; 7],
    settings: Settings,
}

impl Scene {
    fn new() -> Self {
        let settings = Settings { tag_prefix: "0a1b2c3d-".into(), ..Settings::default() };
        Self { outputs: CAPTURES.map(Vec::from), settings }
    }

    /// Replaces each match, of which there must be one.
    fn with(mut self, output: usize, pattern: &str, text: &str) -> Self {
        let pattern = Regex::new(pattern).unwrap();
        assert!(pattern.is_match(&self.outputs[output]), "{pattern}");
        self.outputs[output] = pattern.replace_all(&self.outputs[output], text.as_bytes()).into();
        self
    }

    fn slurm(&self) -> Result<Slurm, Error> {
        let (text, mut site) =
            (|at: usize| String::from_utf8_lossy(&self.outputs[at]), Site::default());
        site.config = Config::parse(&self.outputs[CONFIG])?;
        site.partitions = partitions::parse(&self.outputs[PARTITIONS]);
        site.accounts.add_associations(&text(ASSOCIATIONS));
        site.accounts.add_qoses(&text(QOS));
        site.accounts.add_usage(&text(USAGE), GRID);
        site.accounts.trim();
        let observed = Observed {
            nodes: nodes::parse(&self.outputs[SINFO])?,
            jobs: jobs::parse(
                Vec::new(),
                &self.outputs[SQUEUE],
                Layout::new(FOLDER, &site.config),
            )?,
            hidden: site.config.hides_jobs.then_some((2, 9)),
            exclusions: HashMap::from([("9".into(), "c3".into())]),
            reservations: Vec::new(),
            site,
        };
        Ok(Slurm { user: GRID, observed, ..Slurm::new(self.settings.clone()) })
    }

    fn try_snapshot(&self) -> Result<Snapshot, Error> {
        self.slurm()?.observed.view(&self.settings, GRID).snapshot(0)
    }

    fn snapshot(&self) -> Snapshot {
        self.try_snapshot().unwrap()
    }

    fn waiting(&self) -> Vec<WaitingJob> {
        let Queue::Listed { waiting, .. } = self.snapshot().queue else { panic!("it is hidden") };
        waiting
    }

    fn job(&self, id: &str) -> WaitingJob {
        self.waiting().into_iter().find(|job| job.id.split(' ').next() == Some(id)).unwrap()
    }

    fn pool_of(&self, id: &str) -> Vec<usize> {
        self.snapshot().pools.swap_remove(self.job(id).pools[0])
    }

    fn ids(&self, is_wanted: impl Fn(&WaitingJob) -> bool) -> Vec<String> {
        self.waiting().into_iter().filter(is_wanted).map(|job| job.id).collect()
    }

    fn limits(&self) -> Vec<String> {
        let limits = self.snapshot().limits.into_iter();
        limits.map(|limit| format!("{} of {}", limit.most, limit.name)).collect()
    }

    /// The nodes that are barred for a reason with these words.
    fn barred(&self, words: &str) -> Vec<usize> {
        let bars = self.snapshot().partitions.swap_remove(0).bars.into_iter();
        bars.filter(|bar| bar.reason.contains(words)).flat_map(|bar| bar.nodes).collect()
    }

    fn sbatch_args(&self, node: usize, partition: &str) -> Vec<String> {
        let snapshot = self.snapshot();
        let submission = Submission {
            tag: "t".into(),
            nodes: vec![snapshot.nodes[node].name.clone()],
            partition: partition.into(),
            time: Duration::from_secs(120),
            each: snapshot.partitions[0].grant(snapshot.nodes[node].capacity),
            is_part: false,
            script: Default::default(),
        };
        self.slurm().unwrap().sbatch_args(&submission, true)
    }

    /// The running job on c4 has the preemptible QOS.
    fn with_a_stranger(self) -> Self {
        self.with(SQUEUE, r"(\|4\|N/A\|1003\|RUNNING\|batch\|)normal", "${1}scavenge")
    }
}

#[test]
fn only_our_own_jobs_are_placeholders() {
    use PlaceholderState::{Running, Waiting};
    let snapshot = Scene::new().snapshot();
    let own = snapshot.placeholders.iter().map(|own| (own.id.as_str(), own.state, own.nodes[0]));
    let expected = [("1", Running, 0), ("2", Running, 1), ("3", Running, 2), ("25", Waiting, 3)];
    assert_eq!(Vec::from_iter(own), expected);
    assert_eq!(snapshot.placeholders[3].remark, Some(Remark::Held));
    // Job 5 is this account's and 23 another's, both under a placeholder's name. 24 is another Gleaner's.
    assert_eq!(snapshot.nodes[6].used.cores, 16);
    assert_eq!(Scene::new().ids(|job| ["23", "24"].contains(&&*job.id)), ["23"]);
}

#[test]
fn nodes_show_what_owners_use() {
    let snapshot = Scene::new().snapshot();
    let used: Vec<_> = snapshot.nodes.iter().map(|node| node.used.cores).collect();
    assert_eq!(used, [0, 0, 0, 2, 0, 0, 16]);
    let Queue::Listed { running, .. } = &snapshot.queue else { panic!("the queue is not listed") };
    assert_eq!(running.iter().map(|job| job.shares[0]).collect::<Vec<_>>(), [(6, 16), (3, 2)]);
    assert_eq!(snapshot.nodes[4].capacity, Capacity { cores: 16, memory_mib: 64_000, gpus: 2 });
    assert_eq!(snapshot.nodes[5].condition, Condition::Closed);
    assert_eq!(snapshot.partitions.iter().map(|p| p.name.as_str()).collect::<Vec<_>>(), ["batch"]);
}

#[test]
fn parts_are_taken_only_where_each_user_gets_cores_of_their_own() {
    let sharing = || Scene {
        settings: Settings { share_nodes: true, ..Scene::new().settings },
        ..Scene::new()
    };
    let has_parts = |scene: Scene| scene.snapshot().partitions[0].parts.is_some();
    assert!(has_parts(sharing()) && has_parts(sharing().with(SINFO, r"\|NO\|", "|FORCE:1|")));
    assert!(!has_parts(Scene::new()));
    for (output, pattern, text) in [
        (SINFO, r"\|NO\|", "|EXCLUSIVE|"),
        (SINFO, r"\|NO\|", "|FORCE:4|"),
        (PARTITIONS, "ExclusiveUser=NO", "ExclusiveUser=YES"),
        (CONFIG, "select/cons_tres", "select/linear"),
    ] {
        assert!(!has_parts(sharing().with(output, pattern, text)), "{text}");
    }
    let alone = sharing().with(SQUEUE, r"(\|4\|N/A\|1003\|RUNNING\|.*?\|)OK\|", "${1}USER|");
    assert_eq!((sharing().barred("share it"), alone.barred("share it")), (vec![], vec![3]));
}

#[test]
fn a_part_has_its_own_size_whatever_the_users_arguments_say() {
    let words = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
    let all = words(
        "--mem 9G -C ib --gpus=1 --exclusive --gres gpu:2 --gres=tmp:1 -G 1 --mem-bind=local",
    );
    assert_eq!(without_sizes(&all), words("-C ib --gres=tmp:1 --mem-bind=local"));
}

#[test]
fn a_higher_tier_goes_before_a_higher_priority() {
    assert_eq!(Scene::new().ids(|_| true)[..3], ["22", "6", "14"]);
}

#[test]
fn requests_are_read_as_the_scheduler_means_them() {
    let scene = Scene::new();
    let shape = |job: WaitingJob| (job.request.min_nodes, job.request.max_nodes, job.request.cores);
    assert_eq!(shape(scene.job("7")), (2, None, 1), "-N2-4");
    assert_eq!(shape(scene.job("8")), (1, None, 20), "-n20");
    assert_eq!(
        (scene.job("9").request.exclusive, scene.job("9").required),
        (true, vec![0]),
        "-w c1"
    );
    assert_eq!(scene.pool_of("9"), [0, 1, 3, 6], "-x c3");
    assert_eq!((scene.job("10").copies, scene.job("10").request.each.cores), (4, 4), "an array");
    assert_eq!(scene.pool_of("11"), [2, 3, 6], "-C bigmem|amd");
    assert_eq!(
        (scene.job("11").request.max_nodes, scene.job("11").least.max_nodes),
        (Some(1), None)
    );

    let choice = Scene::new().with(SQUEUE, r"\|\|c1\|", "||c[1,2,4]|");
    assert_eq!(
        (choice.job("9").required, choice.pool_of("9")),
        (vec![], vec![0, 1, 3]),
        "-N2 of 3"
    );
    let typed = Scene::new()
        .with(SQUEUE, r"N/A {45}\|", &format!("{:48}|", "gres:gpu:v100:3"))
        .with(SQUEUE, r"PENDING\|condo", "PENDING|gpu");
    assert_eq!((typed.job("22").least.each.gpus, typed.pool_of("22")), (3, vec![5]));
}

#[test]
fn once_many_jobs_have_pools_of_their_own_a_later_one_could_mean_any_node() {
    let scene = Scene::new();
    let mut observed = scene.slurm().unwrap().observed;
    let (node, job) =
        (observed.nodes[0].clone(), observed.jobs.iter().find(|it| it.id == "9").unwrap().clone());
    observed
        .nodes
        .extend((0..5000).map(|it| nodes::NodeRow { name: format!("m{it}"), ..node.clone() }));
    for id in (1000..2000).map(|id| id.to_string()) {
        observed.exclusions.insert(id.clone(), format!("m{id}"));
        observed.jobs.push(jobs::JobRow { id, ..job.clone() });
    }
    let snapshot = observed.view(&scene.settings, GRID).snapshot(0).unwrap();
    let Queue::Listed { waiting, .. } = &snapshot.queue else { panic!("it is hidden") };
    let seen = |id: &str| {
        let job = waiting.iter().find(|job| job.id == id).unwrap();
        (job.is_exact, snapshot.pools[0].len() - snapshot.pools[job.pools[0]].len())
    };
    assert_eq!([seen("1000"), seen("1999")], [(true, 1), (false, 0)]);
    assert!(snapshot.pools.len() < 250);
}

#[test]
fn what_is_not_understood_is_a_request_for_at_least_that_on_any_node_that_it_could_mean() {
    let scene = Scene::new();
    // One thread a core, the two parts of a heterogeneous job, parentheses, and `--exclusive=user`.
    assert_eq!(scene.ids(|job| !job.is_exact), ["17", "20", "21", "18", "19"]);
    assert_eq!(scene.pool_of("18").len(), 5);
    for (pattern, text) in [("Resources", "SomethingNew"), ("condo", "unheard-of")] {
        assert!(!Scene::new().with(SQUEUE, pattern, text).job("22").is_exact, "{text}");
    }
    assert_eq!(Scene::new().with(SQUEUE, "condo", "unheard-of").pool_of("22").len(), 7);
    let reserved = Scene::new().with(SQUEUE, r"\|\|\|\(null\)", "|||hidden").job("22");
    assert_eq!((reserved.obstacle, reserved.least.min_nodes), (Obstacle::Nodes, 1));
}

#[test]
fn since_26_05_whole_nodes_have_a_field_of_their_own() {
    let scene = Scene::new()
        .with(CONFIG, "22.05.8", "26.05.0")
        .with(SQUEUE, r"\|NO\|", "|NODE|")
        .with(SQUEUE, r"\|OK\|", "|NO|");
    assert_eq!(scene.ids(|job| job.least.exclusive), ["22", "6", "9"]);
    let config = scene.slurm().unwrap().observed.site.config;
    assert!(Layout::new(FOLDER, &config).format().contains(",Exclusive:|"));
}

#[test]
fn a_job_that_may_not_start_is_no_demand_whatever_its_first_reason() {
    // With no other job before it, a dependent or deferred job first shows `Resources`.
    let fresh = Scene::new().with(SQUEUE, "Dependency|BeginTime", "Resources");
    assert_eq!(fresh.ids(|job| job.obstacle == Obstacle::Other), ["14", "13", "16", "12"]);
}

#[test]
fn a_planned_start_is_evidence_only_if_a_placeholder_ends_then() {
    let planned = |time: &str| {
        let scene =
            Scene::new().with(SQUEUE, r"N/A\|N/A\|Resources", &format!("{time}|N/A|Resources"));
        scene.job("22").follows_a_placeholder
    };
    assert_eq!(["1798598718", "1798600518"].map(planned), [true, false]);
}

#[test]
fn placeholders_get_a_share_of_each_limit_up_to_the_root() {
    let limits = [
        "18 of the limit GrpSubmitJobs=40 of the account physics",
        "136 of the limit GrpTRES=cpu=200 of the account science",
        "9880 of the limit GrpTRESMins=cpu=20000 of the account science",
        "24 of the limit MaxSubmitJobsPU=50 of the QOS normal",
        "5 of the limit MaxTRESPA=node=9 of the QOS normal",
    ];
    assert_eq!(Scene::new().limits(), limits);
    let mut two_partitions = Scene::new();
    two_partitions.settings.partitions = vec!["gpu".into(), "batch".into()];
    assert_eq!(two_partitions.limits(), limits);
    let without_sacctmgr = Scene::new().with(ASSOCIATIONS, "(?s).+", "").with(QOS, "(?s).+", "");
    assert_eq!(without_sacctmgr.limits(), limits);
    let hidden = Scene::new().with(USAGE, "(?m)^.*UserName= .*$", "");
    assert_eq!(hidden.limits()[1], "138 of the limit GrpTRES=cpu=200 of the account science");
    assert!(Scene::new().with(CONFIG, "limits,", "").limits().is_empty());
}

#[test]
fn placeholders_fit_the_limits_on_each_job() {
    let scene = Scene::new();
    let partition = scene.snapshot().partitions.remove(0);
    assert_eq!(
        (partition.max_time, partition.max_nodes),
        (Some(Duration::from_secs(36_000)), Some(6))
    );
    assert!(scene.sbatch_args(0, "batch").contains(&"--mem=0".into()));
    assert!(scene.sbatch_args(6, "batch").contains(&"--mem=100000".into()));
    assert!(scene.sbatch_args(4, "gpu").contains(&"--gres=gpu:2".into()));
    assert_eq!(
        Scene::new().with(USAGE, "MaxTRESPJ=cpu=96", "MaxTRESPJ=cpu=8").barred("MaxTRESPJ"),
        [6]
    );
    assert_eq!(Scene::new().with(USAGE, r"cpu=20000\(0", "cpu=20000(9999").barred("Mins").len(), 5);
}

#[test]
fn a_limit_holds_a_job_for_our_sake_only_if_placeholders_count_toward_it() {
    let obstacle =
        |reason| Scene::new().with(SQUEUE, "Nodes required[^|]*", reason).job("6").obstacle;
    // It is of a sister account, and has another QOS.
    assert_eq!(
        ["AssocGrpCpuLimit", "QOSGrpCpuLimit"].map(obstacle),
        [Obstacle::SharedLimit, Obstacle::Other]
    );
    let under = |parent: &str| {
        let scene = Scene::new().with(SQUEUE, "Nodes required[^|]*", "AssocGrpCpuLimit");
        let place = format!("${{1}}{parent}");
        scene.with(USAGE, r"(Account=chemistry .*ParentAccount=)science", &place).job("6").obstacle
    };
    assert_eq!(["physics", "root"].map(under), [Obstacle::SharedLimit, Obstacle::Other]);
}

#[test]
fn nodes_are_left_to_owners_near_a_job_that_placeholders_outrank() {
    assert!(Scene::new().barred("preempted").is_empty());
    assert!(Scene::new().sbatch_args(0, "batch").contains(&"--hold".into()));
    let mut scene = Scene::new().with_a_stranger();
    assert_eq!(scene.barred("with the QOS scavenge"), [0, 1, 2, 3, 6]);
    assert!(matches!(scene.snapshot().placeholders[0].remark, Some(Remark::MustLeave(_))));
    scene.settings.risk_preemption = true;
    assert!(scene.barred("preempted").is_empty());

    let mut equals = Scene::new().with_a_stranger();
    equals.settings.qos = Some("scavenge".into());
    assert!(equals.barred("preempted").is_empty());
    assert!(!equals.sbatch_args(0, "batch").contains(&"--hold".into()));
    // The site's filter has given a placeholder the normal QOS after all.
    let Slurm { mut observed, settings, .. } = equals.slurm().unwrap();
    let own = observed.jobs.iter().find(|job| job.id == "25").unwrap();
    assert!(observed.site.learn_from(own, &settings));
    assert_eq!(observed.view(&settings, GRID).snapshot(0).unwrap().partitions[0].bars.len(), 1);
    assert!(!Scene::new().with(CONFIG, "= none", "= jobs").barred("preempted").is_empty());
}

#[test]
fn a_placeholder_that_is_being_preempted_must_leave() {
    let scene = Scene::new().with(SQUEUE, r"(\|c1\|c1\|\(null\)\|\d+\|\d+\|)N/A", "${1}1798596999");
    let must_leave = |own: gleaner_policy::snapshot::Placeholder| {
        matches!(own.remark, Some(Remark::MustLeave(_)))
    };
    assert_eq!(
        Vec::from_iter(scene.snapshot().placeholders.into_iter().map(must_leave)),
        [true, false, false, false]
    );
}

#[test]
fn nodes_that_would_power_down_or_are_rented_are_not_idle() {
    assert_eq!(Scene::new().with(SINFO, r"\|mixed\|", "|mixed+cloud|").barred("keep_awake"), [3]);
    let mut saving = Scene::new()
        .with(CONFIG, "(SuspendProgram +=) .*", "$1 /bin/off")
        .with(CONFIG, "INFINITE", "600 sec")
        .with(CONFIG, "(SuspendExcNodes +=) .*", "$1 c[1-2]")
        .with(CONFIG, "(SuspendExcParts +=) .*", "$1 gpu");
    assert_eq!(saving.barred("keep_awake"), [2, 3, 6]);
    saving.settings.keep_awake = true;
    assert!(saving.barred("keep_awake").is_empty());
}

#[test]
fn the_survey_finds_the_free_qos_and_names_the_risks_without_it() {
    let survey =
        |scene: &Scene| scene.slurm().unwrap().observed.view(&scene.settings, GRID).survey();
    let mut scene = Scene::new().with(SQUEUE, "(?s-u).+", "");
    let Survey { partitions, qos, risks, guide } = survey(&scene);
    assert_eq!((partitions, qos.as_deref()), (vec![], Some("scavenge")));
    assert!(
        risks[0].detail.contains("outrank") && risks[0].fix.contains("submit.qos"),
        "{risks:?}"
    );
    assert!(guide.contains("needs no change"), "{guide}");
    scene.settings.qos = qos;
    assert_eq!(survey(&scene).risks, []);

    let only_to_high = Scene::new().with(QOS, r"normal\|scavenge", "normal|");
    assert!(!survey(&only_to_high).guide.contains("needs no change"));

    let without = scene.with(ASSOCIATIONS, ",scavenge", "");
    assert!(
        survey(&Scene { settings: Settings::default(), ..without })
            .guide
            .contains("sacctmgr add qos")
    );
}

#[test]
fn hidden_jobs_are_counted_and_their_nodes_are_owners() {
    let scene = Scene::new().with(CONFIG, "= none", "= jobs,usage").with(SQUEUE, "(?s-u).+", "");
    let snapshot = scene.snapshot();
    assert_eq!(snapshot.queue, Queue::Counted { waiting: 2, may_be_held: true, arrivals: Some(9) });
    assert_eq!(snapshot.nodes[6].used.cores, 16);
    assert_eq!(
        scene.with(SINFO, r"\|idle\|", "|idle+planned|").snapshot().queue,
        Queue::Counted { waiting: 2, may_be_held: false, arrivals: Some(9) }
    );
}

#[test]
fn a_wrong_partition_is_named_and_a_forbidden_one_unused() {
    let scene = |named: &str, allowed: Option<&str>| {
        let mut scene = Scene::new();
        scene.settings.partitions = vec![named.into()];
        scene.settings.allowed_partitions = allowed.map(|name| vec![name.to_owned()]);
        scene
    };
    assert!(scene("bach", None).try_snapshot().unwrap_err().to_string().contains("some of: "));
    let count = |scene: Scene| scene.snapshot().partitions.len();
    assert_eq!((count(scene("debug", None)), count(scene("debug", Some("batch")))), (1, 0));
    assert_eq!(scene("condo", None).barred("does not admit"), [2, 3]);
}

#[test]
fn output_cut_within_a_row_is_an_error() {
    let (sinfo, squeue, layout) =
        (CAPTURES[SINFO], CAPTURES[SQUEUE], Layout::new(FOLDER, &Config::default()));
    // The later rows are like the first.
    let whole_rows =
        (1..=2000).filter(|&end| jobs::parse(Vec::new(), &squeue[..end], layout).is_ok());
    assert_eq!(whole_rows.count(), 3);
    let whole_lines = (0..=sinfo.len()).filter(|&end| nodes::parse(&sinfo[..end]).is_ok());
    assert_eq!(whole_lines.count(), 12);
}

#[test]
fn the_users_arguments_cannot_raise_the_priority() {
    let mut scene = Scene::new();
    scene.settings.args = vec!["--nice=0".into(), "--mem=1G".into()];
    let args = scene.sbatch_args(0, "batch");
    assert_eq!(args.last().unwrap(), LOWEST_PRIORITY);
    assert!(args.contains(&"--time=2".to_owned()) && !args.contains(&"--mem=0".to_owned()));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn no_name_can_break_or_forge_a_row(name in prop::array::uniform32(prop::sample::select(&b"|\n 1a\xff"[..]))) {
        let mut renamed = Scene::new();
        renamed.outputs[SQUEUE][..32].copy_from_slice(&name);
        prop_assert_eq!(renamed.try_snapshot(), Scene::new().try_snapshot());
    }

    #[test]
    fn damaged_output_never_refers_to_a_node_that_is_not_there(
        damage in prop::collection::vec((0..7usize, any::<prop::sample::Index>(), any::<u8>()), 1..9),
    ) {
        let mut scene = Scene::new();
        damage.iter().for_each(|(output, at, byte)| *at.get_mut(&mut scene.outputs[*output]) = *byte);
        if let Ok(snapshot) = scene.try_snapshot() {
            let mut nodes = snapshot.pools.iter().chain(snapshot.placeholders.iter().map(|p| &p.nodes)).flatten();
            prop_assert!(nodes.all(|&node| node < snapshot.nodes.len()));
        }
    }

    #[test]
    fn no_number_in_the_output_takes_much_memory(
        edits in prop::collection::vec(
            (0..7usize, any::<prop::sample::Index>(), "[0-9]{1,20}|\\[1-[0-9]{1,10}\\]|-[0-9]{1,10}"),
            1..6,
        ),
    ) {
        let mut scene = Scene::new();
        for (output, place, number) in edits {
            let output = &mut scene.outputs[output];
            let digits = Vec::from_iter((0..output.len()).filter(|&at| output[at].is_ascii_digit()));
            let at = if digits.is_empty() { 0 } else { *place.get(&digits) };
            output.splice(at..at, number.bytes());
        }
        let peak = allocation_counter::measure(|| drop(scene.try_snapshot())).bytes_max;
        let input: usize = scene.outputs.iter().map(Vec::len).sum();
        prop_assert!(peak as usize <= (1 << 20) + 100 * input, "{} bytes", peak);
    }
}
