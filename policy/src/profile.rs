//! The cluster in brief, for people and for the server.

use std::collections::BTreeSet;
use std::time::Duration;

use gleaner_protocol::cluster::{NodeState, Profile};
use gleaner_workunits::{Resources, Size};

use crate::snapshot::{Capacity, Condition, Partition, PlaceholderState, Snapshot};
use crate::{Settings, whole_minutes};

pub fn resources(capacity: Capacity) -> Resources {
    let Capacity { cores, memory_mib, gpus } = capacity;
    Resources { cores, memory: Size::mebibytes(memory_mib), gpus }
}

/// The longest placeholder that a partition and the settings allow.
pub fn longest_placeholder(partition: &Partition, settings: &Settings) -> Duration {
    whole_minutes(settings.max_placeholder_time.min(partition.max_time.unwrap_or(Duration::MAX)))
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
    let usable = snapshot.partitions.iter().flat_map(|partition| &snapshot.pools[partition.pool]);
    let kinds: BTreeSet<Capacity> = usable.map(|&node| snapshot.nodes[node].capacity).collect();
    let longest =
        snapshot.partitions.iter().map(|partition| longest_placeholder(partition, settings)).max();
    let longest = longest.unwrap_or(settings.max_placeholder_time);
    Profile {
        nodes: node_states(snapshot).into_iter().map(|state| (state, 1)).collect(),
        node_kinds: kinds.into_iter().map(resources).collect(),
        longest: longest.saturating_sub(settings.overhead()).into(),
        hindrance,
        ..Profile::default()
    }
}
