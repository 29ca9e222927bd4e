//! The time and memory of one decision on a very large cluster.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

use std::time::{Duration, Instant};

use gleaner_policy::outlook::outlook;
use gleaner_policy::snapshot::{
    Capacity, Node, Partition, Placeholder, PlaceholderState, Queue, Request, RunningJob, Snapshot,
    WaitingJob,
};
use gleaner_policy::{Now, PolicyState, Settings};
use gleaner_protocol::cluster::{Demand, Payload};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const NODES: usize = 10_000;
const OWNED: usize = 8000;
const WAITING: usize = 50_000;
const CORES: u32 = 64;
const ROUNDS: usize = 11;

type Random = Xoshiro256PlusPlus;
/// Gives what the job at a place in the queue asks for.
type Requests = fn(usize, &mut Random) -> Request;

fn hours(random: &mut Random) -> Duration {
    Duration::from_secs(random.random_range(60..24 * 3600))
}

/// Owners have 8,000 nodes, 200 placeholders have 1,000, and 1,000 are idle.
fn cluster(pools: usize, request: Requests) -> Snapshot {
    let (random, capacity) = (&mut Random::seed_from_u64(1), Capacity::cores(CORES));
    let node = |id| Node {
        used: if id < OWNED { capacity } else { Capacity::default() },
        ..Node::idle(format!("n{id}"), capacity)
    };
    let running = (0..OWNED).step_by(2).map(|node| RunningJob {
        shares: vec![(node, CORES), (node + 1, CORES)],
        elapsed: hours(random),
        time_left: Some(hours(random)),
    });
    let running = running.collect();
    let waiting = (0..WAITING).map(|place| {
        let request = request(place, random);
        WaitingJob::new(place.to_string(), place % pools, request, Some(hours(random)))
    });
    let placeholder = |first: usize| Placeholder {
        part: None,
        id: first.to_string(),
        tag: format!("old-{first}"),
        state: PlaceholderState::Running,
        nodes: (first..first + 5).collect(),
        time_left: Duration::from_secs(900),
        remark: None,
    };
    Snapshot {
        nodes: (0..NODES).map(node).collect(),
        pools: (0..pools)
            .map(|pool| (0..NODES).filter(|node| pool == 0 || node % 40 != pool).collect())
            .collect(),
        partitions: vec![Partition::new("all", 0)],
        placeholders: (OWNED..OWNED + 1000).step_by(5).map(placeholder).collect(),
        queue: Queue::Listed { running, waiting: waiting.collect() },
        ..Snapshot::unknown(String::new())
    }
}

fn median_ms<T>(work: impl Fn() -> T) -> f64 {
    let time = |()| {
        let began = Instant::now();
        std::hint::black_box(work());
        began.elapsed()
    };
    let mut times = [(); ROUNDS].map(time);
    times.sort_unstable();
    times[ROUNDS / 2].as_secs_f64() * 1000.0
}

fn peak_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024
}

fn main() {
    let any_width = |_, random: &mut Random| Request::whole_nodes(1 << random.random_range(0..12));
    let too_wide = |_, random: &mut Random| Request::whole_nodes(random.random_range(2001..3000));
    let small = |place, random: &mut Random| match place {
        0 => Request::whole_nodes(9000),
        _ => Request::cores(random.random_range(1..8)),
    };
    let queues: [(&str, usize, Requests); 4] = [
        ("1 to 2,048 nodes each", 1, any_width),
        ("the same, in 32 partitions", 32, any_width),
        ("all too wide to start", 1, too_wide),
        ("a few cores each", 1, small),
    ];
    println!("{NODES} nodes and {WAITING} waiting jobs; the median of {ROUNDS}.");
    println!("{:28}decision    outlook", "waiting jobs");
    let (demand, settings) =
        (Demand::plenty(Payload::Units), Settings { max_jobs: 400, ..Settings::default() });
    let now = Now { clock: Duration::ZERO, local: Default::default() };
    for (name, pools, request) in queues {
        let snapshot = cluster(pools, request);
        let decision = median_ms(|| {
            gleaner_policy::decide(&snapshot, Some(&demand), &settings, PolicyState::default(), now)
        });
        println!("{name:28}{decision:5.1} ms   {:5.1} ms", median_ms(|| outlook(&snapshot, None)));
    }
    println!("the process, with its snapshots, used {} MiB at most", peak_mib());
}
