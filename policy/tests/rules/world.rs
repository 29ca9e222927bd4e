//! A random cluster with random owners. Its scheduler starts any job that fits.

use std::time::Duration;

use gleaner_policy::PolicyState;
use gleaner_policy::snapshot::{
    Capacity, Condition, Node, NodeId, Obstacle, Partition, Placeholder, PlaceholderState, Queue,
    Request, RunningJob, Snapshot, WaitingJob,
};
use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase, PlaceholderWork};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub const STEP: Duration = Duration::from_secs(5);
pub const CORES: u32 = 4;

pub struct World {
    pub random: Xoshiro256PlusPlus,
    pub clock: Duration,
    pub nodes: Vec<Node>,
    pub pools: Vec<Vec<NodeId>>,
    pub running: Vec<RunningJob>,
    /// Each with the time of its arrival.
    pub waiting: Vec<(WaitingJob, Duration)>,
    /// Each with the time at which the batch system takes it in.
    pub placeholders: Vec<(Placeholder, Duration)>,
    /// The tags of all placeholders so far, and of those that got work.
    pub tags: Vec<String>,
    worked: Vec<String>,
    pub is_counted: bool,
    pub has_work: bool,
    /// Placeholders die as they start.
    pub is_broken: bool,
    pub core_seconds_spent: u64,
    serial: u32,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let count = if random.random_bool(0.1) { 50 } else { random.random_range(1..12) };
        let node = |id: NodeId| Node::idle(id.to_string(), Capacity::cores(CORES));
        let mut pools = vec![Vec::from_iter(0..count)];
        if random.random_bool(0.4) {
            pools.extend([(0..count * 2 / 3).collect(), (count / 3..count).collect()]);
        }
        Self {
            nodes: (0..count).map(node).collect(),
            pools,
            is_counted: random.random_bool(0.15),
            random,
            clock: Duration::ZERO,
            running: Vec::new(),
            waiting: Vec::new(),
            placeholders: Vec::new(),
            tags: Vec::new(),
            worked: Vec::new(),
            has_work: true,
            is_broken: false,
            core_seconds_spent: 0,
            serial: 0,
        }
    }

    pub fn chance(&mut self, chance: f64) -> bool {
        self.random.random_bool(chance)
    }

    /// Owners come and go, and nodes fail or are booked for maintenance.
    pub fn stir(&mut self) {
        while self.chance(0.06) && self.waiting.len() < 8 {
            self.serial += 1;
            let random = &mut self.random;
            let pool = random.random_range(0..self.pools.len());
            let request =
                Request::whole_nodes(random.random_range(1..=self.nodes.len() as u32 + 1));
            let limit = Some(Duration::from_secs(60 * random.random_range(1..60)));
            let job = WaitingJob {
                obstacle: if random.random_bool(0.1) { Obstacle::Other } else { Obstacle::Nodes },
                origin: self.serial.into(),
                ..WaitingJob::new(self.serial.to_string(), pool, request, limit)
            };
            self.waiting.push((job, self.clock));
        }
        self.waiting.retain(|_| self.random.random_bool(0.99));
        for job in self.running.extract_if(.., |_| self.random.random_bool(0.03)) {
            job.shares.iter().for_each(|&(node, _)| self.nodes[node].used.cores = 0);
        }
        let node = self.random.random_range(0..self.nodes.len());
        match self.random.random_range(0..300) {
            0 => self.nodes[node].condition = Condition::Closed,
            1 => self.nodes[node].closes_in = Some(Duration::from_secs(600)),
            2..10 => {
                (self.nodes[node].condition, self.nodes[node].closes_in) = (Condition::Up, None)
            }
            _ => {}
        }
        self.has_work ^= self.chance(if self.has_work { 0.005 } else { 0.05 });
        self.is_broken ^= self.chance(if self.is_broken { 0.03 } else { 0.002 });
    }

    pub fn calm_down(&mut self) {
        self.nodes =
            self.nodes.drain(..).map(|node| Node::idle(node.name, node.capacity)).collect();
        (self.running, self.waiting) = Default::default();
        (self.has_work, self.is_broken) = (true, false);
    }

    pub fn step(&mut self) {
        self.clock += STEP;
        for job in &mut self.running {
            job.elapsed += STEP;
            job.time_left = job.time_left.map(|left| left.saturating_sub(STEP));
        }
        for node in &mut self.nodes {
            node.closes_in = node.closes_in.map(|time| time.saturating_sub(STEP));
        }
        self.placeholders.retain_mut(|(own, _)| {
            if own.state == PlaceholderState::Waiting {
                return true;
            }
            self.core_seconds_spent += STEP.as_secs() * u64::from(CORES) * own.nodes.len() as u64;
            own.time_left = own.time_left.saturating_sub(STEP);
            let has_left = own.state == PlaceholderState::Leaving && self.random.random_bool(0.7);
            !has_left && !own.time_left.is_zero() && self.worked.contains(&own.tag)
        });
        self.start_owners();
        self.start_placeholders();
    }

    pub fn is_open(&self, node: NodeId, limit: Duration) -> bool {
        let Node { condition, closes_in, .. } = &self.nodes[node];
        *condition == Condition::Up && closes_in.is_none_or(|time| limit <= time)
    }

    pub fn suits(&self, node: NodeId, limit: Duration) -> bool {
        self.nodes[node].used.cores == 0 && self.is_open(node, limit)
    }

    fn is_free(&self, node: NodeId, limit: Duration) -> bool {
        let mut started =
            self.placeholders.iter().filter(|(own, _)| own.state != PlaceholderState::Waiting);
        self.suits(node, limit) && !started.any(|(own, _)| own.nodes.contains(&node))
    }

    fn start_owners(&mut self) {
        for (job, arrived) in std::mem::take(&mut self.waiting) {
            let (limit, width) =
                (job.time_limit.unwrap_or_default(), job.request.min_nodes as usize);
            let free = self.pools[job.pools[0]].iter().filter(|&&node| self.is_free(node, limit));
            let shares: Vec<_> = free.take(width).map(|&node| (node, CORES)).collect();
            if job.obstacle == Obstacle::Other || shares.len() < width || self.chance(0.3) {
                self.waiting.push((job, arrived));
                continue;
            }
            shares.iter().for_each(|&(node, cores)| self.nodes[node].used.cores = cores);
            self.running.push(RunningJob {
                shares,
                elapsed: Duration::ZERO,
                time_left: Some(limit),
            });
        }
    }

    fn start_placeholders(&mut self) {
        for place in 0..self.placeholders.len() {
            let (own, taken_in) = &self.placeholders[place];
            let may_start = own.state == PlaceholderState::Waiting
                && *taken_in <= self.clock
                && own.nodes.iter().all(|&node| self.is_free(node, own.time_left));
            if may_start && self.chance(0.7) {
                let (own, _) = &mut self.placeholders[place];
                own.state = PlaceholderState::Running;
                self.worked.extend((!self.is_broken).then(|| own.tag.clone()));
            }
        }
    }

    pub fn submit(&mut self, tag: &str, nodes: Vec<NodeId>, time_left: Duration, delay: Duration) {
        let (id, state) = (format!("job-{tag}"), PlaceholderState::Waiting);
        let placeholder =
            Placeholder { id, tag: tag.into(), state, nodes, part: None, time_left, remark: None };
        self.placeholders.push((placeholder, self.clock + delay));
        self.tags.push(tag.into());
    }

    pub fn cancel(&mut self, id: &str) {
        self.placeholders.retain_mut(|(own, _)| {
            own.id != id
                || std::mem::replace(&mut own.state, PlaceholderState::Leaving)
                    != PlaceholderState::Waiting
        });
    }

    pub fn snapshot(&self) -> Snapshot {
        let shown = self.placeholders.iter().filter(|(_, taken_in)| *taken_in <= self.clock);
        let waiting: Vec<_> = self.waiting.iter().map(|(job, _)| job.clone()).collect();
        Snapshot {
            nodes: self.nodes.clone(),
            pools: self.pools.clone(),
            partitions: vec![Partition::new("all", 0)],
            placeholders: shown.map(|(own, _)| own.clone()).collect(),
            queue: match self.is_counted {
                true => Queue::counted(waiting.len() as u32),
                false => Queue::Listed { running: self.running.clone(), waiting },
            },
            ..Snapshot::unknown(String::new())
        }
    }

    /// The server's answer to a scavenger with this state.
    pub fn demand(&self, state: &PolicyState) -> Demand {
        let work = |(tag, phase): (&str, PlaceholderPhase)| {
            let worked = self.worked.iter().any(|other| other == tag);
            let (units, settled) =
                (u32::from(worked && self.has_work), phase != PlaceholderPhase::Live);
            let work =
                PlaceholderWork { arrived: worked, worked, units, settled, ..Default::default() };
            Some((tag.parse().ok()?, work))
        };
        let demand = if self.has_work { Demand::plenty(Payload::Units) } else { Demand::default() };
        Demand { placeholders: state.phases().filter_map(work).collect(), ..demand }
    }
}
