//! A snapshot arranged by node, for the policy's questions.

use std::collections::BTreeSet;
use std::time::Duration;

use gleaner_adapters::{
    Capacity, Condition, NodeId, Partition, Placeholder, PlaceholderState, RunningJob, Snapshot,
};
use gleaner_link::cluster::{Demand, NodeCounts, Profile};
use gleaner_workunits::quantity::{Size, Span};
use gleaner_workunits::resources::Resources;
use serde::Serialize;

use super::memory::{Memory, work_of};
use super::{START_UP, Settings, whole_minutes};

/// What it costs to let an owner job have a node. Lower comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// Owners use part of it already.
    Shared,
    /// A placeholder is leaving it.
    Freed,
    Idle,
    /// A placeholder waits for it.
    Wanted,
    /// A placeholder runs there, with this much unsaved work.
    Held(Span),
}

pub struct Cluster<'a> {
    pub snapshot: &'a Snapshot,
    pub running: &'a [RunningJob],
    /// By node: the placeholder that runs there and has not been given back.
    pub holder: Vec<Option<&'a Placeholder>>,
    pub cost: Vec<Cost>,
    /// The snapshot's pools without their closed nodes, cheapest first.
    pub pools: Vec<Vec<NodeId>>,
}

impl<'a> Cluster<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        running: &'a [RunningJob],
        memory: &Memory,
        demand: Option<&Demand>,
    ) -> Self {
        let by_use = |used: Capacity| if used.cores > 0 { Cost::Shared } else { Cost::Idle };
        let mut cost: Vec<Cost> = snapshot.nodes.iter().map(|node| by_use(node.used)).collect();
        let mut holder = vec![None; cost.len()];
        for placeholder in &snapshot.placeholders {
            let given_back =
                memory.placeholders.get(&placeholder.tag).is_some_and(|own| own.given_back);
            let unsaved = work_of(demand, &placeholder.tag).unwrap_or_default().unsaved;
            for &node in &placeholder.nodes {
                match placeholder.state {
                    PlaceholderState::Waiting if cost[node] == Cost::Idle => {
                        cost[node] = Cost::Wanted
                    }
                    PlaceholderState::Waiting => {}
                    PlaceholderState::Running if !given_back => {
                        (cost[node], holder[node]) = (Cost::Held(unsaved), Some(placeholder));
                    }
                    PlaceholderState::Running | PlaceholderState::Leaving => {
                        cost[node] = Cost::Freed
                    }
                }
            }
        }
        let arrange = |pool: &Vec<NodeId>| {
            let mut open = pool.clone();
            open.retain(|&node| snapshot.nodes[node].condition != Condition::Closed);
            open.sort_by_key(|&node| cost[node]);
            open
        };
        let pools = snapshot.pools.iter().map(arrange).collect();
        Self { snapshot, running, holder, cost, pools }
    }

    pub fn name(&self, node: NodeId) -> &'a str {
        &self.snapshot.nodes[node].name
    }

    pub fn capacity(&self, node: NodeId) -> Capacity {
        self.snapshot.nodes[node].capacity
    }

    /// The open nodes of the partitions where placeholders may go, each once.
    pub fn usable(&self) -> BTreeSet<NodeId> {
        self.snapshot
            .partitions
            .iter()
            .flat_map(|partition| &self.pools[partition.pool])
            .copied()
            .collect()
    }
}

pub fn resources(capacity: Capacity) -> Resources {
    Resources {
        cores: capacity.cores,
        memory: Size::mebibytes(capacity.memory_mib),
        gpus: capacity.gpus,
    }
}

/// The longest placeholder that a partition and the settings allow.
pub fn longest_placeholder(partition: &Partition, settings: &Settings) -> Duration {
    whole_minutes(settings.max_placeholder_time.min(partition.max_time.unwrap_or(Duration::MAX)))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Idle,
    Owner,
    Placeholder,
    Unavailable,
}

/// In the order of the snapshot's nodes.
pub fn node_states(snapshot: &Snapshot) -> Vec<NodeState> {
    let states = snapshot.nodes.iter().map(|node| match node.condition {
        _ if node.used.cores > 0 => NodeState::Owner,
        Condition::Up => NodeState::Idle,
        Condition::Clearing | Condition::OwnersOnly | Condition::Closed => NodeState::Unavailable,
    });
    let mut states: Vec<_> = states.collect();
    let started = snapshot.placeholders.iter().filter(|own| own.state != PlaceholderState::Waiting);
    started.flat_map(|own| &own.nodes).for_each(|&node| states[node] = NodeState::Placeholder);
    states
}

pub fn profile(snapshot: &Snapshot, settings: &Settings, hindrance: Option<String>) -> Profile {
    let mut nodes = NodeCounts::default();
    for state in node_states(snapshot) {
        *match state {
            NodeState::Idle => &mut nodes.idle,
            NodeState::Owner => &mut nodes.owner,
            NodeState::Placeholder => &mut nodes.placeholder,
            NodeState::Unavailable => &mut nodes.unavailable,
        } += 1;
    }
    let usable = snapshot.partitions.iter().flat_map(|partition| &snapshot.pools[partition.pool]);
    let kinds: BTreeSet<Capacity> = usable.map(|&node| snapshot.nodes[node].capacity).collect();
    let longest =
        snapshot.partitions.iter().map(|partition| longest_placeholder(partition, settings)).max();
    let longest =
        longest.unwrap_or(settings.max_placeholder_time).saturating_sub(settings.margin + START_UP);
    Profile {
        nodes,
        node_kinds: kinds.into_iter().map(resources).collect(),
        longest: longest.into(),
        hindrance,
    }
}
