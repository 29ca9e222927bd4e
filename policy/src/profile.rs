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

/// What placeholders can have of the nodes that no setting keeps them off.
fn grants(snapshot: &Snapshot, partition: &Partition) -> impl Iterator<Item = Capacity> {
    let nodes = snapshot.pools[partition.pool].iter();
    let usable = nodes.filter(|&&node| !partition.bars_on(node).any(|bar| bar.is_lasting));
    usable.map(|&node| partition.grant(snapshot.nodes[node].capacity))
}

/// Why it would take nothing even if the cluster were empty, if that is so.
pub fn never_takes(snapshot: &Snapshot, settings: &Settings) -> Option<String> {
    let why_not = |partition: &Partition| {
        let name = &partition.name;
        if longest_placeholder(partition, settings) <= settings.overhead() {
            Some(format!("jobs in {name} may not run long enough to do any work"))
        } else if grants(snapshot, partition).next().is_some() {
            None
        } else if let Some(bar) = partition.bars.iter().find(|bar| bar.is_lasting) {
            Some(bar.reason.clone())
        } else {
            Some(format!("{name} has no nodes"))
        }
    };
    if settings.max_nodes == Some(0) || settings.max_jobs == 0 {
        return Some("`max_nodes` or `max_jobs` is 0".into());
    }
    let reasons: Option<BTreeSet<String>> = snapshot.partitions.iter().map(why_not).collect();
    Some(Vec::from_iter(reasons?).join("; "))
}

pub fn profile(snapshot: &Snapshot, settings: &Settings, hindrance: Option<String>) -> Profile {
    let kinds = BTreeSet::from_iter(snapshot.partitions.iter().flat_map(|it| grants(snapshot, it)));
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
