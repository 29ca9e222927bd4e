//! Turns Cleo's queues of single processors into a snapshot of nodes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use gleaner_policy::snapshot::{
    Capacity, Condition, Limit, Measure, Node, NodeId, Obstacle, Partition, Placeholder,
    PlaceholderState, PoolId, Queue, Request, RunningJob, Snapshot, WaitingJob, digest,
};

use super::listing::{CleoQueue, Values};
use crate::settings::{Offered, all_partitions, guess_nodes};
use crate::{Error, NAME_PREFIX, Settings};

/// The stock scheduler lets a job into a hole only with 300 s to spare.
const HOLE_MARGIN: Duration = Duration::from_secs(315);
const MOST_WAITING: u64 = 4;
/// The one hold that is tried again at every pass, as Cleo spells it.
const RETRIED: &str = "__scheduler__:Unsuccesfull run";
const SHARED_LIMITS: [&str; 3] = ["maximum np reached", "maximum cpu*hours", "maximum runned"];

struct Machine<'a> {
    settings: &'a Settings,
    nodes: Vec<Node>,
    node_cores: u64,
    /// Unix time. Cleo's clients run on the server's own host.
    now: u64,
}

fn node_of(cpu: &str) -> &str {
    cpu.rsplit_once(':').map_or(cpu, |(node, _)| node)
}

fn cpus_of(queue: &CleoQueue) -> impl Iterator<Item = &str> {
    let listed = ["Free_own", "Free_shared", "Blocked_pe"].map(|key| queue.values.cpus(key));
    listed.into_iter().flatten().chain(queue.jobs.iter().flat_map(|job| job.cpus("Cpus")))
}

fn limit(values: &Values, key: &str) -> Option<u64> {
    Some(values.number(key)).filter(|&limit| limit > 0)
}

/// `own`: the ids of the account's jobs, where the rows themselves cannot be trusted to tell.
pub fn snapshot(
    queues: &[CleoQueue],
    own: Option<&HashSet<String>>,
    settings: &Settings,
    now: u64,
) -> Result<Snapshot, Error> {
    let mut machine = Machine::new(queues, settings, now);
    let (mut running, mut waiting, mut placeholders, mut widths) =
        <(Vec<_>, Vec<_>, Vec<_>, Vec<_>)>::default();
    for (pool, queue) in queues.iter().enumerate() {
        // A sub-queue shows copies of the jobs above it.
        for job in queue.jobs.iter().filter(|job| job.text("Owner_id").is_empty()) {
            let id = queue.id_of(job);
            let tag = settings.own_tag(job.text("User"), job.text("Short_exe"));
            if let Some(tag) = tag.filter(|_| own.is_none_or(|own| own.contains(&id))) {
                placeholders.push(machine.placeholder(job, id, tag));
                widths.push(job.number("Np").div_ceil(machine.node_cores) as usize);
            } else if job.text("State") == "run" {
                running.push(machine.running_job(job));
            } else if !(job.text("Short_exe").starts_with(NAME_PREFIX)
                && job.number("Priority") == 1)
            {
                waiting.push(machine.waiting_job(job, id, queue, pool));
            }
        }
    }
    guess_nodes(&mut placeholders, &widths, &machine.nodes);

    let queue = if queues.iter().all(CleoQueue::is_genuine) {
        Queue::Listed { running, waiting }
    } else {
        // What the rows say of nodes may be false too, so none is taken.
        let queued =
            queues.iter().map(|queue| queue.values.number("Queued")).fold(0, u64::saturating_add);
        Queue::counted(queued.clamp(1, u32::MAX.into()) as u32)
    };
    let offered = Vec::from_iter(queues.iter().enumerate().map(offer));
    let (partitions, all_partitions) = (settings.usable(&offered)?, all_partitions(offered));
    let limits =
        partitions.first().map(|first| limits(&queues[first.pool], settings)).unwrap_or_default();
    let pools =
        queues.iter().map(|queue| machine.shares(cpus_of(queue)).into_keys().collect()).collect();
    let (nodes, hole_margin) = (machine.nodes, HOLE_MARGIN);
    Ok(Snapshot {
        nodes,
        pools,
        partitions,
        all_partitions,
        placeholders,
        hole_margin,
        limits,
        ..Snapshot::of(queue)
    })
}

fn offer((pool, queue): (PoolId, &CleoQueue)) -> Offered {
    let max_time = limit(&queue.values, "Max_timelimit").map(Duration::from_secs);
    Offered {
        partition: Partition { max_time, ..Partition::new(queue.name(), pool) },
        is_default: pool == 0,
        is_up: queue.values.number("Blocked") == 0 && queue.values.number("Norun") == 0,
    }
}

/// The limit on the queue's length is shared by all users, so half of it is always left to them.
/// Of the account's own limit on jobs, a quarter is left for its other work.
fn limits(queue: &CleoQueue, settings: &Settings) -> Vec<Limit> {
    let of_user = || queue.jobs.iter().filter(|job| job.text("User") == settings.user);
    let is_own = |job: &&Values| settings.own_tag(&settings.user, job.text("Short_exe")).is_some();
    let own_waiting =
        of_user().filter(is_own).filter(|job| job.text("State") != "run").count() as u64;
    let places = limit(&queue.values, "Max_queue").map_or(u64::MAX, |most| most.div_ceil(2));
    let places = places.saturating_sub(queue.values.number("Queued").saturating_sub(own_waiting));
    let others = of_user().filter(|job| !is_own(job)).count() as u64;
    let jobs =
        limit(&queue.values, "Max_tasks").map(|most| (most - most / 4).saturating_sub(others));
    let most = places.min(MOST_WAITING);
    let waiting = Limit { name: "the queue's length".into(), measure: Measure::WaitingJobs, most };
    let jobs = jobs.map(|most| Limit { name: "Max_tasks".into(), measure: Measure::Jobs, most });
    [waiting].into_iter().chain(jobs).collect()
}

impl<'a> Machine<'a> {
    /// Nothing lists the nodes, but each processor is free, blocked or some job's.
    fn new(queues: &[CleoQueue], settings: &'a Settings, now: u64) -> Self {
        let mut cores = BTreeMap::<&str, u32>::new();
        for cpu in BTreeSet::from_iter(queues.iter().flat_map(cpus_of)) {
            *cores.entry(node_of(cpu)).or_default() += 1;
        }
        let blocked = queues.iter().flat_map(|queue| queue.values.cpus("Blocked_pe"));
        let blocked: HashSet<&str> = blocked.map(node_of).collect();
        let node_cores = cores.values().copied().max().unwrap_or(1).into();
        let node = |(name, cores): (&str, u32)| Node {
            condition: if blocked.contains(name) { Condition::Closed } else { Condition::Up },
            ..Node::idle(name.to_owned(), Capacity::cores(cores))
        };
        Self { settings, nodes: cores.into_iter().map(node).collect(), node_cores, now }
    }

    fn shares<'c>(&self, cpus: impl Iterator<Item = &'c str>) -> BTreeMap<NodeId, u32> {
        let place = |cpu| self.nodes.binary_search_by(|it| it.name.as_str().cmp(node_of(cpu))).ok();
        let mut shares = BTreeMap::new();
        cpus.filter_map(place).for_each(|node| *shares.entry(node).or_default() += 1);
        shares
    }

    /// `Timelimit` is a length while the job waits, and an instant once it runs.
    fn time_left(&self, job: &Values) -> Option<Duration> {
        let from = if job.text("State") == "run" { self.now } else { 0 };
        Some(Duration::from_secs(limit(job, "Timelimit")?.saturating_sub(from).min(1 << 32)))
    }

    fn placeholder(&self, job: &Values, id: String, tag: &str) -> Placeholder {
        let state = match job.text("State") {
            "run" => PlaceholderState::Running,
            _ => PlaceholderState::Waiting,
        };
        let nodes = self.shares(job.cpus("Cpus")).into_keys().collect();
        Placeholder {
            id,
            part: None,
            tag: tag.to_owned(),
            state,
            nodes,
            time_left: self.time_left(job).unwrap_or_default(),
            remark: None,
        }
    }

    fn running_job(&mut self, job: &Values) -> RunningJob {
        let mut shares = Vec::from_iter(self.shares(job.cpus("Cpus")));
        for (node, cores) in &mut shares {
            let Node { capacity, used, .. } = &mut self.nodes[*node];
            *cores = (*cores).min(capacity.cores - used.cores);
            used.cores += *cores;
        }
        let elapsed = Duration::from_secs(self.now.saturating_sub(job.number("Time")));
        RunningJob { shares, elapsed, time_left: self.time_left(job) }
    }

    /// Nothing tells whether the site gives out whole nodes. Assuming so yields too much at worst.
    fn waiting_job(&self, job: &Values, id: String, queue: &CleoQueue, pool: PoolId) -> WaitingJob {
        let cores = job.number("Np").clamp(1, u32::MAX.into());
        let nodes = Request::whole_nodes(cores.div_ceil(self.node_cores) as u32);
        let is_limit = |hold: &&str| SHARED_LIMITS.iter().any(|limit| hold.contains(limit));
        let holds = job.text("Blocks").split('#').filter(|hold| !["", RETRIED].contains(hold));
        let (limits, others): (Vec<&str>, Vec<&str>) = holds.partition(is_limit);
        let obstacle = match limits.is_empty() {
            _ if !others.is_empty() || queue.values.number("Norun") == 1 => Obstacle::Other,
            true => Obstacle::Nodes,
            false if job.text("User") == self.settings.user => Obstacle::SharedLimit,
            false => Obstacle::Other,
        };
        let request = Request { cores: cores as u32, max_nodes: None, ..nodes };
        WaitingJob {
            least: Request::cores(cores as u32),
            obstacle,
            origin: digest((job.text("User"), queue.name())),
            ..WaitingJob::new(id, pool, request, self.time_left(job))
        }
    }
}
