//! The model cluster as a poll would show it.
//!
//! The policy thinks in nodes. Where jobs have no place, each placeholder keeps what it asked for,
//! and at each poll the owners' jobs are poured into the rest.

use std::collections::VecDeque;
use std::time::Duration;

use gleaner_policy::snapshot::{
    Capacity, Node, NodeId, Partition, Parts, Passes, Placeholder, PlaceholderState, Queue,
    Request, RunningJob, Snapshot, WaitingJob,
};

use crate::machine::{Machine, ModelPlaceholder, PlaceholderId, Who};
use crate::nodes::{self, Shares};
use crate::replay::{Conditions, QueueVisibility};

pub struct View {
    pub snapshot: Snapshot,
    visibility: QueueVisibility,

    /// Of each of the snapshot's placeholders.
    ids: Vec<PlaceholderId>,
}

impl View {
    pub fn new(processors: u32, conditions: &Conditions) -> Self {
        let Conditions { node_size, visibility, scheduler, share_nodes, .. } = *conditions;
        let cycle = Duration::from_secs(scheduler.cycle);
        let node = |(id, size)| Node::idle(format!("{id}"), Capacity::cores(size));
        let nodes = Vec::from_iter(nodes::sizes(processors, node_size).enumerate().map(node));

        let snapshot = Snapshot {
            pools: vec![(0..nodes.len()).collect()],
            partitions: vec![Partition {
                parts: share_nodes.then(Parts::default),
                ..Partition::new("model", 0)
            }],
            nodes,
            passes: Passes { quick: cycle, full: cycle },
            ..Snapshot::unknown(String::new())
        };
        Self { snapshot, visibility, ids: Vec::new() }
    }

    pub fn nodes_named(names: &[String]) -> Vec<NodeId> {
        names.iter().filter_map(|name| name.parse().ok()).collect()
    }

    pub fn add(
        &mut self,
        id: PlaceholderId,
        tag: String,
        (nodes, part): (Vec<NodeId>, Option<Capacity>),
    ) {
        let (state, time_left) = (PlaceholderState::Waiting, Duration::ZERO);
        let placeholder =
            Placeholder { id: id.to_string(), tag, state, nodes, part, time_left, remark: None };
        self.snapshot.placeholders.push(placeholder);
        self.ids.push(id);
    }

    /// The placeholders, each with what the cluster knows of it.
    pub fn placeholders<'a>(
        &'a self,
        machine: &'a Machine,
    ) -> impl Iterator<Item = (&'a Placeholder, &'a ModelPlaceholder)> {
        self.snapshot.placeholders.iter().zip(machine.placeholders.values())
    }

    pub fn refresh(&mut self, machine: &Machine) {
        self.refresh_placeholders(machine);
        let running = self.place_owners(machine);
        let waiting = machine.waiting().filter_map(|(who, ask)| {
            let Who::Owner(job) = who else { return None };
            let (request, limit) = (Request::cores(ask.width), Duration::from_secs(ask.limit));
            let origin = machine.jobs[job].user.into();
            Some(WaitingJob { origin, ..WaitingJob::new(job.to_string(), 0, request, Some(limit)) })
        });
        self.snapshot.queue = match self.visibility {
            QueueVisibility::Listed => Queue::Listed { running, waiting: waiting.collect() },
            QueueVisibility::Counted => Queue::Counted {
                waiting: machine.waiting().count() as u32,
                may_be_held: false,
                arrivals: Some(machine.arrived as i64),
            },
        };
    }

    fn refresh_placeholders(&mut self, machine: &Machine) {
        let (mut ids, mut models) = (self.ids.iter(), machine.placeholders.iter().peekable());
        self.snapshot.placeholders.retain_mut(|placeholder| {
            let id = ids.next();
            let Some((_, model)) = models.next_if(|(other, _)| Some(*other) == id) else {
                return false;
            };
            let elapsed = model.run.map_or(0, |(began, _)| machine.now - began);
            placeholder.time_left = Duration::from_secs(model.spec.ask.limit - elapsed);
            placeholder.state = match model.run {
                None => PlaceholderState::Waiting,
                Some(_) if model.is_leaving => PlaceholderState::Leaving,
                Some(_) => PlaceholderState::Running,
            };
            true
        });
        self.ids.clear();
        self.ids.extend(machine.placeholders.keys());
    }

    fn place_owners(&mut self, machine: &Machine) -> Vec<RunningJob> {
        let (nodes, mut rest) = (&mut self.snapshot.nodes, None);
        nodes.iter_mut().for_each(|node| node.used.cores = 0);
        let running = machine.running().map(|(ends, job, place)| {
            let shares = place.cloned().unwrap_or_else(|| {
                pour(job.width, rest.get_or_insert_with(|| beside_placeholders(nodes, machine)))
            });
            shares.iter().for_each(|&(node, cores)| nodes[node].used.cores += cores);
            let left = ends - machine.now;
            let elapsed = Duration::from_secs(job.limit - left);
            RunningJob { shares, elapsed, time_left: Some(Duration::from_secs(left)) }
        });
        running.collect()
    }
}

/// What jobs with no place can have, with what a placeholder waits for last.
fn beside_placeholders(nodes: &[Node], machine: &Machine) -> VecDeque<(NodeId, u32)> {
    let mut rest = VecDeque::from_iter(nodes.iter().map(|node| node.capacity.cores).enumerate());
    for model in machine.placeholders.values().filter(|model| model.run.is_some()) {
        model.named.iter().for_each(|&(node, cores)| rest[node].1 -= cores);
    }
    let waiting = machine.placeholders.values().filter(|model| model.run.is_none());
    for &(node, cores) in waiting.flat_map(|model| &model.named) {
        let cores = cores.min(rest[node].1);
        rest[node].1 -= cores;
        rest.push_back((node, cores));
    }
    rest.retain(|&(_, cores)| cores > 0);
    rest
}

fn pour(mut width: u32, rest: &mut VecDeque<(NodeId, u32)>) -> Shares {
    let mut shares = Shares::new();
    while let Some((node, free)) = rest.front_mut().filter(|_| width > 0) {
        let cores = width.min(*free);
        shares.push((*node, cores));
        (*free, width) = (*free - cores, width - cores);
        rest.pop_front_if(|(_, free)| *free == 0);
    }
    shares
}
