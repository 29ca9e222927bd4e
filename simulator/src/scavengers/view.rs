//! The model cluster as a poll would show it.
//!
//! The policy thinks in nodes. Where jobs have no place, each placeholder keeps the nodes that it
//! asked for, and at each poll the owners' jobs are poured into the others.

use std::collections::HashMap;
use std::time::Duration;

use gleaner_policy::snapshot::{
    Capacity, Node, NodeId, Partition, Passes, Placeholder, PlaceholderState, Queue, Request,
    RunningJob, Snapshot, WaitingJob,
};

use crate::machine::{Machine, ModelPlaceholder, PlaceholderId, Who};
use crate::nodes;
use crate::replay::{Conditions, QueueVisibility};

pub struct View {
    pub snapshot: Snapshot,
    visibility: QueueVisibility,
    by_name: HashMap<String, NodeId>,
    /// Of each of the snapshot's placeholders.
    ids: Vec<PlaceholderId>,
}

impl View {
    pub fn new(processors: u32, conditions: &Conditions) -> Self {
        let Conditions { node_size, visibility, scheduler, .. } = *conditions;
        let cycle = Duration::from_secs(scheduler.cycle);
        let node = |(id, size)| Node::idle(format!("n{id}"), Capacity::cores(size));
        let nodes = Vec::from_iter(nodes::sizes(processors, node_size).enumerate().map(node));
        let by_name = nodes.iter().enumerate().map(|(id, node)| (node.name.clone(), id)).collect();
        let snapshot = Snapshot {
            pools: vec![(0..nodes.len()).collect()],
            partitions: vec![Partition::new("model", 0)],
            nodes,
            passes: Passes { quick: cycle, full: cycle },
            ..Snapshot::unknown(String::new())
        };
        Self { snapshot, visibility, by_name, ids: Vec::new() }
    }

    pub fn nodes_named(&self, names: &[String]) -> Vec<NodeId> {
        names.iter().filter_map(|name| self.by_name.get(name).copied()).collect()
    }

    pub fn add(&mut self, id: PlaceholderId, tag: String, nodes: Vec<NodeId>) {
        let (state, time_left) = (PlaceholderState::Waiting, Duration::ZERO);
        let placeholder =
            Placeholder { id: id.to_string(), tag, state, nodes, time_left, remark: None };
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
            QueueVisibility::Counted => Queue::counted(machine.waiting().count() as u32),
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

    /// Jobs with no place fill first the nodes that no placeholder names, and then those that one
    /// waits for.
    fn place_owners(&mut self, machine: &Machine) -> Vec<RunningJob> {
        let Snapshot { nodes, placeholders, .. } = &mut self.snapshot;
        nodes.iter_mut().for_each(|node| node.used.cores = 0);
        let (mut is_named, mut wanted) = (vec![false; nodes.len()], Vec::new());
        for placeholder in placeholders.iter() {
            placeholder.nodes.iter().for_each(|&node| is_named[node] = true);
            if placeholder.state == PlaceholderState::Waiting {
                wanted.extend(&placeholder.nodes);
            }
        }
        let mut order = (0..nodes.len()).filter(|&node| !is_named[node]).chain(wanted).peekable();
        let running = machine.running().map(|(ends, job, place)| {
            let (mut shares, mut lacking) = place.map_or((vec![], job.width), |it| (it.clone(), 0));
            shares.iter().for_each(|&(node, cores)| nodes[node].used.cores += cores);
            while let Some(&id) = order.peek().filter(|_| lacking > 0) {
                let Node { capacity, used, .. } = &mut nodes[id];
                let cores = lacking.min(capacity.cores - used.cores);
                shares.push((id, cores));
                (used.cores, lacking) = (used.cores + cores, lacking - cores);
                order.next_if(|_| used.cores == capacity.cores);
            }
            let left = ends - machine.now;
            let elapsed = Duration::from_secs(job.limit - left);
            RunningJob { shares, elapsed, time_left: Some(Duration::from_secs(left)) }
        });
        running.collect()
    }
}
