//! A cluster for tests to arrange by hand. No owner job starts or ends unless the test says so.

use std::ops::Range;
use std::time::Duration;

use chrono::NaiveDate;
use gleaner_protocol::cluster::{Demand, Payload, PlaceholderPhase, PlaceholderWork};

use crate::snapshot::{
    Capacity, Node, NodeId, Partition, Placeholder, PlaceholderState, Queue, Request, RunningJob,
    Snapshot, WaitingJob,
};
use crate::{Action, ActionKind, Decision, Now, PolicyState, Settings, decide};

const CORES: u32 = 4;

pub struct Scene {
    pub snapshot: Snapshot,
    pub demand: Demand,
    pub settings: Settings,
    pub state: PolicyState,
    clock: Duration,
}

pub fn minutes(count: u64) -> Duration {
    Duration::from_secs(count * 60)
}

impl Scene {
    /// Idle nodes of four cores named `0`, `1` …, and plenty of work.
    pub fn new(nodes: usize) -> Self {
        let node = |id: NodeId| Node::idle(id.to_string(), Capacity::cores(CORES));
        let snapshot = Snapshot {
            nodes: (0..nodes).map(node).collect(),
            pools: vec![(0..nodes).collect()],
            partitions: vec![Partition::new("batch", 0)],
            queue: Queue::Listed { running: Vec::new(), waiting: Vec::new() },
            ..Snapshot::unknown(String::new())
        };
        let (settings, state, clock) = Default::default();
        Self { snapshot, demand: Demand::plenty(Payload::Units), settings, state, clock }
    }

    pub fn jobs(&mut self) -> (&mut Vec<RunningJob>, &mut Vec<WaitingJob>) {
        let Queue::Listed { running, waiting } = &mut self.snapshot.queue else { panic!("hidden") };
        (running, waiting)
    }

    /// An owner job that started an hour ago.
    pub fn runs(&mut self, nodes: Range<NodeId>, minutes_left: u64) -> &mut RunningJob {
        nodes.clone().for_each(|node| self.snapshot.nodes[node].used.cores = CORES);
        let (shares, running) = (nodes.map(|node| (node, CORES)).collect(), self.jobs().0);
        running.push(RunningJob {
            shares,
            elapsed: minutes(60),
            time_left: Some(minutes(minutes_left)),
        });
        running.last_mut().unwrap()
    }

    pub fn waits(&mut self, id: &str, nodes: u32, limit_in_minutes: u64) -> &mut WaitingJob {
        let waiting = self.jobs().1;
        let (request, limit) = (Request::whole_nodes(nodes), Some(minutes(limit_in_minutes)));
        waiting.push(WaitingJob::new(id.into(), 0, request, limit));
        waiting.last_mut().unwrap()
    }

    pub fn starts(&mut self, id: &str, nodes: Range<NodeId>) {
        self.jobs().1.retain(|job| job.id != id);
        self.runs(nodes, 600).elapsed = Duration::ZERO;
    }

    /// The clock starts at noon on a Sunday.
    pub fn now(&self) -> Now {
        let start = NaiveDate::from_ymd_opt(2026, 3, 1).unwrap().and_hms_opt(12, 0, 0).unwrap();
        Now { clock: self.clock, local: start + self.clock }
    }

    pub fn pass(&mut self, seconds: u64) {
        let time = Duration::from_secs(seconds);
        self.clock += time;
        self.snapshot.placeholders.retain_mut(|placeholder| {
            placeholder.time_left = placeholder.time_left.saturating_sub(time);
            !placeholder.time_left.is_zero()
        });
        if let Queue::Listed { running, .. } = &mut self.snapshot.queue {
            for job in running {
                job.elapsed += time;
                job.time_left = job.time_left.map(|left| left.saturating_sub(time));
            }
        }
    }

    pub fn decide(&mut self) -> Decision {
        let (now, state) = (self.now(), std::mem::take(&mut self.state));
        let decision = decide(&self.snapshot, Some(&self.demand), &self.settings, state, now);
        self.state = decision.state.clone();
        decision
    }

    /// Placeholders start, get work and leave at once.
    pub fn obey(&mut self, actions: &[Action]) {
        for action in actions {
            match action.kind.clone() {
                ActionKind::Withdraw { job, .. } | ActionKind::Yield { job, .. } => {
                    self.snapshot.placeholders.retain(|placeholder| placeholder.id != job);
                }
                ActionKind::Release { .. } => {}
                ActionKind::Submit { tag, nodes, each, is_part, time, .. } => {
                    self.state.submitted(&tag);
                    let work = PlaceholderWork {
                        arrived: true,
                        worked: true,
                        units: 1,
                        ..Default::default()
                    };
                    self.demand.placeholders.insert(tag.parse().unwrap(), work);
                    let nodes = nodes.iter().map(|name| name.parse().unwrap()).collect();
                    let (id, state, time_left) =
                        (tag.clone(), PlaceholderState::Running, time.duration());
                    self.snapshot.placeholders.push(Placeholder {
                        id,
                        tag,
                        state,
                        nodes,
                        part: is_part.then_some(each),
                        time_left,
                        remark: None,
                    });
                }
            }
        }
        for (tag, phase) in self.state.phases() {
            let work = self.demand.placeholders.entry(tag.parse().unwrap()).or_default();
            work.settled = phase != PlaceholderPhase::Live;
        }
    }

    /// Decides, obeys, and lets a second pass.
    pub fn poll(&mut self) -> Vec<Action> {
        let actions = self.decide().actions;
        self.obey(&actions);
        self.pass(1);
        actions
    }

    /// The nodes that placeholders have, in order.
    pub fn held(&self) -> Vec<NodeId> {
        let nodes = self.snapshot.placeholders.iter().flat_map(|placeholder| &placeholder.nodes);
        let mut nodes: Vec<NodeId> = nodes.copied().collect();
        nodes.sort_unstable();
        nodes
    }
}
