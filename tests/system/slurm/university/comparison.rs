//! Sends the same random requests to two like sites, of which one has a scavenger.
//!
//! `GLEANER_COMPARISON=100..120` chooses other seeds. Each seed prints a line for each request. With odd
//! seeds the scavenger shares nodes.

use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::{Run, Site, Testbed, wait_for, wait_until};

const REQUESTS: usize = 8;
const AT_ONCE: usize = 4;
/// In seconds: what an owner may lose, and the time between passes of backfill.
const ALLOWED: u64 = 20;
const BACKFILL: u64 = 3;
/// The meter sees a job come and go only at its polls, which are 5 s apart.
const METER_ERROR: u64 = 8;
/// How long the scavenger gets to fill the site again before each request.
const REFILL: Duration = Duration::from_secs(30);

const SIZES: &[&str] = &[
    "-n1",
    "-n2",
    "-n8",
    "-n12",
    "-n20",
    "-n40",
    "-N1 -n8",
    "-N2",
    "-N2 -n16",
    "-N2-4",
    "-N3",
    "-N5",
    "-c4",
    "-c6 -n3",
    "-N2 --ntasks-per-node=3",
    "-n2 --array=1-3",
    "-N2 --overcommit -n40",
];
const OPTIONS: &[&str] = &[
    "--exclusive",
    "--exclusive=user",
    "--mem=14G",
    "--mem=60G",
    "--mem=0",
    "--mem-per-cpu=3500",
    "--hint=nomultithread",
    "--threads-per-core=1",
    "--ntasks-per-core=1",
    "--sockets-per-node=2",
    "--ntasks-per-socket=2",
    "-C amd",
    "-C intel&ib",
    "-C amd|bigmem",
    "-C (intel&bigmem)",
    "-C [amd|intel]",
    "-C [amd*1&bigmem*1]",
    "-w c2",
    "-w m1",
    "-x c[1-2]",
    "-p debug -t 10",
    "-p condo",
    "-p bigmem",
    "-p debug,batch -t 20",
    "-p gpu --gres=gpu:1",
    "-p gpu --gres=gpu:v100:2",
    "-p gpu --gpus=5",
    "-p gpu --gpus-per-task=1",
    "-p gpu -G1 --cpus-per-gpu=10",
    "-L matlab:2",
    "--qos=high",
    "--contiguous",
    "--spread-job",
    "--time-min=5 -t 900",
    "-t 900",
    "--nice=100",
    "--switches=1",
    "-m cyclic",
    "--tmp=0",
    ": -n4",
];

type Random = Xoshiro256PlusPlus;

#[derive(Debug)]
struct Setting {
    preempts_by: &'static str,
    epilog: u64,
    /// Placeholders are in the preemptible partition or QOS.
    gives_way: bool,
    /// Of the account above everybody's.
    cpu_limit: Option<u64>,
    has_job_limits: bool,
    /// What the colleague has in the queue from the start.
    background: Vec<&'static str>,
    has_stranger: bool,
    shares_nodes: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Outcome {
    Refused,
    Waits,
    Started { after: u64 },
}

impl Setting {
    fn draw(random: &mut Random, shares_nodes: bool) -> Self {
        let jobs = [
            "-n2 -w c1",
            "-w c4 --exclusive",
            "-p gpu --gres=gpu:a100:1",
            "-n4 -w m1 --mem=100G",
            "-N5 --exclusive --qos=high",
        ];
        let chance = if shares_nodes { 0.7 } else { 0.35 };
        let mut background =
            Vec::from_iter(jobs.into_iter().filter(|_| random.random_bool(chance)));
        // The wide job should wait, and not fill the site.
        if !background.iter().any(|job| job.contains("-w")) {
            background.retain(|job| !job.contains("-N5"));
        }
        Self {
            preempts_by: ["partition", "qos"].choose(random).unwrap(),
            epilog: *[0, 0, 3].choose(random).unwrap(),
            gives_way: random.random_bool(0.4),
            cpu_limit: random.random_bool(0.3).then(|| random.random_range(40..80)),
            has_job_limits: random.random_bool(0.3),
            background,
            has_stranger: random.random_bool(0.25),
            shares_nodes,
        }
    }

    /// A stranger stays for all of it, and a placeholder must not.
    fn grace(&self) -> u64 {
        if self.has_stranger { 5 } else { 60 }
    }

    fn site(&self) -> Testbed {
        let [grace, epilog] = [self.grace(), self.epilog].map(|it| it.to_string());
        let variables = [
            ("SITE_PREEMPT", self.preempts_by),
            ("SITE_PREEMPT_MODE", "CANCEL"),
            ("SITE_GRACE", &grace),
            ("SITE_EPILOG", if self.epilog > 0 { &epilog } else { "" }),
            ("SITE_SCHED", &format!("bf_continue,bf_interval={BACKFILL}")),
        ];
        let settings = match (self.gives_way, self.preempts_by) {
            (true, "partition") => "submit.partitions = ['scavenge']",
            (true, _) => "submit = { partitions = ['batch', 'gpu'], qos = 'scavenge' }",
            (false, _) => "submit.partitions = ['batch', 'gpu']",
        };
        let bed =
            Testbed::site(&variables, &format!("share_nodes = {}\n{settings}", self.shares_nodes));
        if let Some(limit) = self.cpu_limit {
            bed.manage(&format!("account science set GrpTRES=cpu={limit}"));
        }
        if self.has_job_limits {
            bed.manage("account physics set GrpSubmitJobs=24 MaxWall=1000");
        }
        for job in &self.background {
            let start = if job.contains("-N5") { Testbed::queue } else { Testbed::run };
            start(&bed, "colleague", &format!("-t 200 {job}"));
        }
        bed.use_the_default_poll();
        bed
    }

    /// Submits the preemptible job, unless it is still there.
    fn stranger(&self, bed: &Testbed, earlier: Option<String>) -> Option<String> {
        let way = if self.preempts_by == "qos" { "--qos=scavenge" } else { "-p scavenge" };
        let is_there = earlier.as_ref().is_some_and(|job| bed.is_undisturbed(job));
        if is_there || !self.has_stranger {
            return earlier;
        }
        Some(bed.run("colleague", &format!("{way} -w c3 -n2 -t 30")))
    }

    /// How many nodes placeholders hold, and how many they could: those that no other job is on, or
    /// with `share_nodes` has to itself, less those that strangers and limits keep free.
    fn harvest(&self, bed: &Testbed) -> (usize, usize) {
        let held = bed.held();
        let others = bed.slurm("squeue --noheader --user=colleague --states=R --format=%N,%C");
        let others = Vec::from_iter(others.lines().map(|line| line.split_once(',').unwrap()));
        let used: u64 = others.iter().map(|(_, cores)| cores.parse::<u64>().unwrap()).sum();
        let mut room = self.cpu_limit.map_or(u64::MAX, |limit| limit.saturating_sub(used) * 3 / 4);
        let is_barred = |node: &str| self.has_stranger && !self.gives_way && !node.starts_with('g');
        let nodes = ["c1", "c2", "c3", "c4", "m1", "g1", "g2"].into_iter();
        let leaves_room = |cores: &str| self.shares_nodes && cores != "8";
        let has_room = |node: &str| others.iter().all(|it| it.0 != node || leaves_room(it.1));
        let idle = nodes.filter(|node| !is_barred(node) && has_room(node));
        let mut idle = Vec::from_iter(idle);
        idle.sort_by_key(|&node| !held.contains(node));
        let fits = |node: &&str| {
            let left = room.checked_sub(if node.starts_with('c') { 8 } else { 16 });
            left.inspect(|&left| room = left).is_some()
        };
        let takeable = idle.into_iter().filter(fits).count();
        (held.len().min(takeable), takeable)
    }
}

fn draw_request(random: &mut Random) -> String {
    let count = *[0, 1, 1, 1, 2].choose(random).unwrap();
    let mut options = Vec::from_iter(OPTIONS.sample(random, count).copied());
    options.sort_by_key(|option| option.starts_with(':'));
    format!("{} {}", SIZES.choose(random).unwrap(), options.join(" "))
}

/// By Slurm's own clock. For an array, that of its first task.
fn wait_of(bed: &Testbed, job: &str) -> Option<u64> {
    let mut squeue = bed.command("root", "squeue");
    squeue.args(["--noheader", "--states=R", "--format=%V,%S", "--jobs", job]);
    let wait = |line: &str| {
        let (submitted, started) = line.split_once(',')?;
        started.parse::<u64>().ok()?.checked_sub(submitted.parse().ok()?)
    };
    squeue.env("SLURM_TIME_FORMAT", "%s").text().lines().filter_map(wait).min()
}

fn outcome(bed: &Testbed, job: Option<&str>, seconds: u64) -> Outcome {
    let (Some(job), began) = (job, Instant::now()) else { return Outcome::Refused };
    wait_for("an outcome", || match wait_of(bed, job) {
        Some(after) => Some(Outcome::Started { after }),
        None => (began.elapsed().as_secs() > seconds).then_some(Outcome::Waits),
    })
}

/// The sum of all held times so far, and their number.
fn holds(bed: &Testbed) -> (u64, u64) {
    let measured = bed.scavenger("status --json").json()["measured"].take();
    let figure = |name: &str| measured[name].as_f64().unwrap_or(0.0);
    ((figure("held_mean_s") * figure("owner_jobs")).round() as u64, figure("held_jobs") as u64)
}

/// Gives what went wrong.
fn compare(seed: u64) -> Vec<String> {
    let random = &mut Random::seed_from_u64(seed);
    let setting = Setting::draw(random, seed % 2 == 1);
    println!("seed {seed}: {setting:?}");
    let beds @ [plain, scavenged] = &[(); 2].map(|()| setting.site());
    let mut strangers = beds.each_ref().map(|bed| setting.stranger(bed, None));
    let _scavenger = scavenged.scavenge();
    let (mut faults, mut all_held, mut all_takeable) = (Vec::new(), 0, 0);
    for _ in 0..REQUESTS {
        strangers = [0, 1].map(|at| setting.stranger(&beds[at], strangers[at].take()));
        let began = Instant::now();
        let (held, takeable) = wait_for("nodes to be taken", || {
            let (held, takeable) = setting.harvest(scavenged);
            (held == takeable || began.elapsed() > REFILL).then_some((held, takeable))
        });
        let earlier = holds(scavenged);
        (all_held, all_takeable) = (all_held + held, all_takeable + takeable);

        let (user, options) =
            (*["owner", "colleague"].choose(random).unwrap(), draw_request(random));
        let jobs = beds.each_ref().map(|bed| bed.try_queue(user, &options));
        let jobs = jobs.each_ref().map(|ran| (ran.code == Some(0)).then(|| ran.stdout.trim()));
        let preemption = if setting.has_stranger { setting.grace() + setting.epilog } else { 0 };
        let without = outcome(plain, jobs[0], 3 * BACKFILL + preemption);
        let with =
            outcome(scavenged, jobs[1], if let Outcome::Started { .. } = without { 90 } else { 0 });
        let is_spared =
            [0, 1].map(|at| strangers[at].as_ref().is_none_or(|it| beds[at].is_undisturbed(it)));
        if held > 0 {
            scavenged.wait_for_polls(2);
        }
        // Each part of a heterogeneous job is held by itself.
        let (seconds, jobs_held) = holds(scavenged);
        let metered = (seconds - earlier.0) / (jobs_held - earlier.1).max(1);
        let line = format!(
            "seed {seed}: {user} {options}: {without:?}, then {with:?}; metered {metered}; held {held} of {takeable}"
        );
        println!("{line}");
        let is_fair = match (without, with) {
            (Outcome::Started { after: before }, Outcome::Started { after }) => {
                let is_metered = after.saturating_sub(before) <= metered + METER_ERROR
                    && metered <= after + METER_ERROR;
                after <= before + ALLOWED + setting.epilog + BACKFILL && is_metered
            }
            (Outcome::Started { .. }, _) | (Outcome::Waits, Outcome::Refused) => false,
            _ => true,
        };
        faults.extend((!is_fair).then(|| line.clone()));
        faults.extend(
            (is_spared == [true, false] && !setting.gives_way)
                .then(|| format!("{line}; a stranger was preempted")),
        );
        for (bed, job) in beds.iter().zip(jobs).filter_map(|(bed, job)| Some((bed, job?))) {
            bed.owner_cancels(job);
            wait_until("the job to go", || !bed.state_of(job).contains("ING"));
        }
    }
    faults.extend(
        (all_held * 5 < all_takeable * 4)
            .then(|| format!("seed {seed}: held {all_held} of {all_takeable}")),
    );
    if !faults.is_empty() {
        println!("seed {seed}: {}", scavenged.read("scavenger.log"));
    }
    faults
}

#[test]
#[ignore = "needs Slurm and root: use tests/run"]
fn owners_fare_as_well_with_a_scavenger_as_without() {
    let seeds = std::env::var("GLEANER_COMPARISON").unwrap_or("0..2".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds = Vec::from_iter(first.parse::<u64>().unwrap()..end.parse().unwrap());
    let faults = std::thread::scope(|scope| {
        let shares = seeds.chunks(seeds.len().div_ceil(AT_ONCE));
        let threads = Vec::from_iter(shares.map(|seeds| {
            scope.spawn(|| Vec::from_iter(seeds.iter().flat_map(|&seed| compare(seed))))
        }));
        Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
