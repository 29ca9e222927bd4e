//! Puts what the commands printed together into a snapshot.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use gleaner_policy::snapshot::{
    Bar, Capacity, Node, NodeId, Obstacle, Partition, Parts, Placeholder, PlaceholderState, PoolId,
    Queue, Remark, Request, RunningJob, Snapshot, WaitingJob, digest,
};

use super::Dialect;
use super::hosts::Host;
use super::jobs::Job;
use super::limits::{Holder, Submitter};
use super::maui::{Row, Showq};
use super::records::{self, Record, array_of, short_id};
use crate::limits::SiteLimit;
use crate::settings::{Offered, all_partitions};
use crate::{Error, Settings};

/// Allows for the scheduler's own rounding, and for the clocks' difference.
const HOLE_MARGIN: Duration = Duration::from_secs(30);
/// By default, PBS lets the jobs of a queue with this priority preempt all others.
const EXPRESS: u32 = 150;

pub struct Observed<'a> {
    pub dialect: Dialect,
    pub settings: &'a Settings,
    pub server: Record,
    pub queues: &'a [Record],
    pub reservations: &'a [Record],
    pub hosts: Vec<Host>,
    pub jobs: Vec<Record>,
    /// `jobs` has every user's, and not only the account's own.
    pub is_complete: bool,
    pub showq: Option<Showq>,
    /// Unix time.
    pub now: u64,
}

/// What is looked up while a snapshot is put together.
struct Index<'a> {
    /// By the name of a host or vnode.
    nodes: HashMap<&'a str, NodeId>,
    /// By short id.
    jobs: HashMap<&'a str, Job<'a>>,
    /// The short ids of this scavenger's placeholders.
    own: HashSet<&'a str>,
    node_cores: u32,
}

impl Observed<'_> {
    pub fn snapshot(&self) -> Result<Snapshot, Error> {
        let index = self.index();
        let mut shares = BTreeMap::<&str, Vec<(NodeId, u32)>>::new();
        let mut nodes = Vec::new();
        for (id, host) in self.hosts.iter().enumerate() {
            let (mut used, mut parts) = (Capacity::default(), Capacity::default());
            for (job, &cores) in &host.jobs {
                let cores = cores.max(1).min(host.capacity.cores - used.cores);
                shares.entry(job).or_default().push((id, cores));
                match index.own.get(job.as_str()) {
                    Some(own) => parts = parts.plus(index.jobs[own].part().unwrap_or_default()),
                    None => used.cores += cores,
                }
            }
            if used.cores > 0 {
                used.memory_mib = host.assigned_memory_mib.saturating_sub(parts.memory_mib);
                used.gpus = host.assigned_gpus.saturating_sub(parts.gpus);
            }
            let (condition, closes_in) = (host.condition, self.closes_in(host));
            nodes.push(Node {
                used,
                condition,
                closes_in,
                ..Node::idle(host.name.clone(), host.capacity)
            });
        }
        let placeholders =
            self.jobs.iter().filter_map(|job| self.placeholder(Job(job), &index, &shares));
        let mut placeholders: Vec<Placeholder> = placeholders.collect();
        shares.retain(|job, _| !index.own.contains(job));
        let queue = match self.waiting(&index) {
            Some(mut waiting) => {
                // Nodes are read last, so a job may be seen both waiting and started.
                waiting.retain(|job| !shares.contains_key(short_id(&job.id)));
                Queue::Listed { running: self.running(shares, &index), waiting }
            }
            None => Queue::counted(self.counted(&index)?),
        };
        let mut pools: Vec<_> = self.queues.iter().map(|queue| self.pool(queue)).collect();
        pools.push((0..nodes.len()).collect());
        let (mut partitions, mut limits) = (self.settings.usable(&self.offered())?, Vec::new());
        for partition in &mut partitions {
            let machine = (&pools[partition.pool][..], &nodes[..]);
            self.fit(partition, machine, &index, &mut limits);
        }
        let bars =
            Vec::from_iter(partitions.iter().flat_map(|it| &it.bars).filter(|it| !it.is_lasting));
        for own in &mut placeholders {
            let bar = bars.iter().find(|bar| own.nodes.iter().any(|&node| bar.covers(node)));
            own.remark = bar.map(|bar| Remark::MustLeave(bar.reason.clone())).or(own.remark.take());
        }
        Ok(Snapshot {
            nodes,
            pools,
            partitions,
            all_partitions: all_partitions(self.offered()),
            placeholders,
            hole_margin: HOLE_MARGIN,
            limits: limits.into_iter().map(SiteLimit::share).collect(),
            ..Snapshot::of(queue)
        })
    }

    /// To the limits of its queue and the server, and to the jobs that it could preempt.
    fn fit(
        &self,
        partition: &mut Partition,
        (pool, nodes): (&[NodeId], &[Node]),
        index: &Index,
        limits: &mut Vec<SiteLimit>,
    ) {
        let (queue, submitter) = (&self.queues[partition.pool], &Submitter::new(self.settings));
        let holders =
            [(format!("the queue {}", queue.name), queue), ("the server".into(), &self.server)];
        for (name, record) in holders {
            let jobs = self.jobs.iter().map(Job).filter(|job| !matches!(job.state(), "C" | "F"));
            let jobs =
                jobs.filter(|job| std::ptr::eq(record, &self.server) || job.queue() == queue.name);
            let (own, jobs): (Vec<_>, _) =
                jobs.partition(|job| index.own.contains(short_id(job.id())));
            let holder = Holder { name, record, jobs, placeholders: own.len() as u64, submitter };
            holder.apply(partition, (pool, nodes), limits);
        }
        // Jobs need not ask for their memory here.
        partition.parts =
            (self.settings.share_nodes && self.dialect == Dialect::Pro).then(Parts::default);
        let is_express = queue.number("Priority") >= Some(EXPRESS) && self.dialect == Dialect::Pro;
        if is_express
            && !self.settings.risk_preemption
            && pool.iter().any(|&it| nodes[it].used.cores > 0)
        {
            let reason = format!(
                "{} is an express queue, whose jobs can get other people's preempted; name another \
                 in `submit.partitions`, or set `risk_preemption`",
                queue.name
            );
            partition.bars.push(Bar { nodes: pool.to_vec(), reason, is_lasting: false });
        }
    }

    fn index(&self) -> Index<'_> {
        let names = self.hosts.iter().enumerate().flat_map(|(id, host)| {
            host.vnodes.iter().chain([&host.name]).map(move |name| (name.as_str(), id))
        });
        let jobs = || self.jobs.iter().map(Job);
        let own = jobs().filter(|job| self.settings.own_tag(job.user(), job.name()).is_some());
        Index {
            nodes: names.collect(),
            jobs: jobs().map(|job| (short_id(job.id()), job)).collect(),
            own: own.map(|job| short_id(job.id())).collect(),
            node_cores: self.hosts.iter().map(|host| host.capacity.cores).max().unwrap_or(1).max(1),
        }
    }

    fn closes_in(&self, host: &Host) -> Option<Duration> {
        let booked = |it: &&Record| host.reservations.iter().any(|id| id == short_id(&it.name));
        let starts = self.reservations.iter().filter(booked);
        let start = starts.filter_map(|it| records::date(it.get("reserve_start")?)).min()?;
        Some(Duration::from_secs(start.saturating_sub(self.now)))
    }

    /// Nodes that are tied to a queue are all that it has, and no other queue's.
    fn pool(&self, queue: &Record) -> Vec<NodeId> {
        let tie =
            self.hosts.iter().find_map(|host| host.queue.as_ref().filter(|it| **it == queue.name));
        let property = queue.get("resources_default.neednodes");
        let mut defaults =
            Vec::from_iter(default_words(queue).map(|(name, it)| format!("{name}={it}")));
        // The scheduler must be ignoring a word that no node has.
        defaults.retain(|word| self.hosts.iter().any(|host| host.properties.contains(word)));
        let belongs = |host: &Host| {
            let has = |wanted: &str| host.properties.iter().any(|it| it == wanted);
            host.queue.as_ref() == tie
                && property.is_none_or(has)
                && defaults.iter().all(|it| has(it))
        };
        (0..self.hosts.len()).filter(|&node| belongs(&self.hosts[node])).collect()
    }

    /// The last pool has every node.
    fn pool_of(&self, queue: &str) -> PoolId {
        self.queues.iter().position(|it| it.name == queue).unwrap_or(self.queues.len())
    }

    fn offered(&self) -> Vec<Offered> {
        let offer = |(pool, queue): (PoolId, &Record)| {
            let most =
                [queue, &self.server].into_iter().find_map(|it| it.get("resources_max.walltime"));
            let max_time = most.and_then(records::duration);
            Offered {
                partition: Partition { max_time, ..Partition::new(&queue.name, pool) },
                is_default: self.server.get("default_queue") == Some(&queue.name),
                is_up: queue.is_true("enabled") && queue.is_true("started"),
            }
        };
        self.queues.iter().enumerate().map(offer).collect()
    }

    fn placeholder(
        &self,
        job: Job,
        index: &Index,
        shares: &BTreeMap<&str, Vec<(NodeId, u32)>>,
    ) -> Option<Placeholder> {
        let tag = self.settings.own_tag(job.user(), job.name())?.to_owned();
        let state = match job.state() {
            "C" | "F" => return None,
            "R" => PlaceholderState::Running,
            "E" => PlaceholderState::Leaving,
            // One that was suspended waits for its nodes too.
            _ => PlaceholderState::Waiting,
        };
        let nodes = match shares.get(short_id(job.id())) {
            Some(shares) => shares.iter().map(|&(node, _)| node).collect(),
            None => index.named_by(job),
        };
        let time_left = job.time_left(self.now).unwrap_or_default();
        let comment = job.0.get("comment").filter(|_| state == PlaceholderState::Waiting);
        let remark = comment.map(|comment| Remark::Waits(comment.to_owned()));
        let (id, part) = (job.id().to_owned(), job.part());
        Some(Placeholder { id, tag, state, nodes, part, time_left, remark })
    }

    fn running(
        &self,
        shares: BTreeMap<&str, Vec<(NodeId, u32)>>,
        index: &Index,
    ) -> Vec<RunningJob> {
        let active = self.showq.iter().flat_map(|showq| &showq.active);
        let active: HashMap<&str, &Row> = active.map(|row| (row.id.as_str(), row)).collect();
        let running = shares.into_iter().map(|(id, shares)| {
            let (elapsed, time_left) = match (index.jobs.get(id), active.get(id)) {
                (Some(job), _) => (job.elapsed(self.now), job.time_left(self.now)),
                (None, Some(row)) => (row.age, row.time),
                // A part of an array has at most the array's limit left.
                (None, None) => match index.jobs.get(&*array_of(id)) {
                    Some(array) => (array.elapsed(self.now), array.limit()),
                    None => (Duration::MAX, None),
                },
            };
            RunningJob { shares, elapsed: elapsed.min(Duration::from_secs(1 << 30)), time_left }
        });
        running.collect()
    }

    /// `None` if they can only be counted.
    fn waiting(&self, index: &Index) -> Option<Vec<WaitingJob>> {
        let unstarted =
            ["Queued", "Held", "Waiting"].map(|state| self.server.count("state_count", state));
        let unstarted: u64 = unstarted.into_iter().flatten().map(u64::from).sum();
        // Maui learns of a job only when it next asks Torque.
        let is_fresh =
            |showq: &&Showq| (showq.idle.len() + showq.blocked.len()) as u64 >= unstarted;
        if let Some(showq) = self.showq.as_ref().filter(is_fresh) {
            let blocked = showq
                .blocked
                .iter()
                .filter(|row| row.state == "Idle" && row.user == self.settings.user);
            let rows = showq.idle.iter().map(|row| (row, Obstacle::Nodes));
            let rows = rows.chain(blocked.map(|row| (row, Obstacle::SharedLimit)));
            return Some(
                rows.filter_map(|(row, obstacle)| self.told_by_maui(row, obstacle, index))
                    .collect(),
            );
        }
        let mut jobs: Vec<Job> = self.jobs.iter().map(Job).collect();
        let rank = |job: &Job| {
            self.queues.get(self.pool_of(job.queue()))?.text("Priority").parse::<i32>().ok()
        };
        jobs.sort_by_cached_key(|job| Reverse(rank(job).unwrap_or(0)));
        self.is_complete
            .then(|| jobs.into_iter().filter_map(|job| self.waiting_job(job, index)).collect())
    }

    fn waiting_job(&self, job: Job, index: &Index) -> Option<WaitingJob> {
        let copies = job.waiting_copies();
        if copies == 0 || job.is_a_placeholder() || index.own.contains(short_id(job.id())) {
            return None;
        }
        let (id, pool) = (job.id(), self.pool_of(job.queue()));
        let is_stopped = self.queues.get(pool).is_some_and(|queue| !queue.is_true("started"));
        let left = job.0.count("array_state_count", "Queued");
        // What a job names itself replaces its queue's default, and may lead to other nodes.
        let mut defaults = self.queues.get(pool).into_iter().flat_map(default_words);
        let may_stray = defaults.any(|(name, word)| {
            let named = job.specification().matches(&format!("{name}=")).count();
            named > job.specification().matches(&format!("{name}={word}")).count()
        });
        Some(WaitingJob {
            id: left.map_or_else(|| id.to_owned(), |left| format!("{id} (array, {left} left)")),
            copies,
            pools: vec![if may_stray { self.queues.len() } else { pool }],
            required: index.named_by(job),
            request: job.request(index.node_cores),
            least: job.least(index.node_cores),
            is_exact: job.is_exact(),
            time_limit: job.limit(),
            follows_a_placeholder: false,
            origin: digest((
                job.user(),
                job.queue(),
                Vec::from_iter(job.0.under("Resource_List.")),
            )),
            obstacle: if is_stopped {
                Obstacle::Other
            } else {
                job.obstacle(job.user() == self.settings.user)
            },
        })
    }

    /// Maui gives only a number of cores. Taking that for whole nodes yields too much at worst.
    fn told_by_maui(&self, row: &Row, obstacle: Obstacle, index: &Index) -> Option<WaitingJob> {
        if let Some(&job) = index.jobs.get(row.id.as_str()) {
            return Some(WaitingJob { obstacle, ..self.waiting_job(job, index)? });
        }
        let request = Request::whole_nodes(row.cores.max(1).div_ceil(index.node_cores));
        let request = Request { cores: row.cores, max_nodes: None, ..request };
        Some(WaitingJob {
            least: Request::cores(row.cores.max(1)),
            is_exact: false,
            obstacle,
            origin: digest(&row.user),
            ..WaitingJob::new(row.id.clone(), self.queues.len(), request, row.time)
        })
    }

    /// An array that has begun may have parts that wait, and nothing tells.
    fn counted(&self, index: &Index) -> Result<u32, Error> {
        let count = |state| self.server.count("state_count", state);
        let queued = count("Queued").ok_or(Error::cut_off("qstat"))?;
        let own = index.own.iter().filter(|&id| index.jobs[id].state() == "Q").count() as u32;
        Ok(queued.saturating_sub(own).saturating_add(count("Begun").unwrap_or(0)))
    }
}

/// The words, such as `Qlist=short`, that a queue adds to each chunk, and that a node must have.
fn default_words(queue: &Record) -> impl Iterator<Item = (&str, &str)> {
    let is_a_word = |word: &str| word.starts_with(char::is_alphabetic) && word != "False";
    queue.under("default_chunk.").filter(move |(_, value)| is_a_word(value))
}

impl Index<'_> {
    fn named_by(&self, job: Job) -> Vec<NodeId> {
        let named = job.named_hosts().into_iter().filter_map(|name| self.nodes.get(name).copied());
        let mut nodes: Vec<NodeId> = named.collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }
}
