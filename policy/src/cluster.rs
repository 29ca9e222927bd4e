//! A snapshot arranged by node, for the policy's questions.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::placeholder::TrackedPlaceholder;
use crate::snapshot::{
    Capacity, Condition, NodeId, Partition, Placeholder, PlaceholderState, PoolId, Snapshot,
};

/// Who is on a node. Owner jobs are taken to get nodes in this order, as the cheapest come first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// Owners have all or part of it.
    Owned,
    /// A placeholder is leaving it.
    Freed,
    Idle,
    /// A placeholder waits for it.
    Wanted,
    /// A placeholder runs there.
    Held,
}

#[derive(Clone)]
pub struct Cluster<'a> {
    pub snapshot: &'a Snapshot,
    /// By node.
    pub usage: Vec<Usage>,
    /// The placeholders that run and have not been given back, in the order in which to yield them.
    pub held: Vec<&'a Placeholder>,
    /// The open nodes with cores that no owner job uses, cheapest first.
    pub spare: Vec<NodeId>,
    room: OnceCell<u64>,
    /// These two are by pool.
    members: Vec<OnceCell<Vec<bool>>>,
    rooms: Vec<OnceCell<u64>>,
}

impl<'a> Cluster<'a> {
    pub fn new(snapshot: &'a Snapshot, tracked: &BTreeMap<String, TrackedPlaceholder>) -> Self {
        let by_use = |used: Capacity| if used.cores > 0 { Usage::Owned } else { Usage::Idle };
        let mut usage: Vec<Usage> = snapshot.nodes.iter().map(|node| by_use(node.used)).collect();
        let mut held = Vec::new();
        for placeholder in &snapshot.placeholders {
            let own = tracked.get(&placeholder.tag).filter(|own| !own.given_back);
            let mark = match (placeholder.state, own) {
                (PlaceholderState::Waiting, _) => Usage::Wanted,
                (PlaceholderState::Running, Some(own)) => {
                    let unsaved = own.work.unwrap_or_default().unsaved.duration();
                    held.push((unsaved / placeholder.nodes.len().max(1) as u32, placeholder));
                    Usage::Held
                }
                _ => Usage::Freed,
            };
            for &node in &placeholder.nodes {
                if mark != Usage::Wanted || usage[node] == Usage::Idle {
                    usage[node] = mark;
                }
            }
        }
        held.sort_by_key(|&(unsaved, _)| unsaved);
        let held = held.into_iter().map(|(_, placeholder)| placeholder).collect();
        let members = vec![OnceCell::new(); snapshot.pools.len()];
        let (room, rooms) = (OnceCell::new(), vec![OnceCell::new(); snapshot.pools.len()]);
        Self { snapshot, usage, held, spare: Vec::new(), room, members, rooms }.arranged()
    }

    fn arranged(mut self) -> Self {
        let mut by_usage: [Vec<NodeId>; 5] = Default::default();
        for (id, node) in self.snapshot.nodes.iter().enumerate() {
            if node.used.cores < node.capacity.cores && self.is_open(id) {
                by_usage[self.usage[id] as usize].push(id);
            }
        }
        let held = self.held.iter().flat_map(|placeholder| &placeholder.nodes).copied();
        by_usage[Usage::Held as usize] = held.filter(|&node| self.is_open(node)).collect();
        self.spare = by_usage.concat();
        self
    }

    /// The same cluster, with the placeholders at these places in `held` to be yielded first.
    pub fn yielding_first(&self, places: &[usize]) -> Self {
        let mut order: Vec<usize> = (0..self.held.len()).collect();
        order.sort_by_key(|place| !places.contains(place));
        let held = order.into_iter().map(|place| self.held[place]).collect();
        Self { held, ..self.clone() }.arranged()
    }

    /// The placeholders that have not started.
    pub fn waiting(&self) -> impl Iterator<Item = &'a Placeholder> + use<'a> {
        self.snapshot.placeholders.iter().filter(|own| own.state == PlaceholderState::Waiting)
    }

    pub fn is_open(&self, node: NodeId) -> bool {
        self.snapshot.nodes[node].condition != Condition::Closed
    }

    /// By node: whether it is in the pool, and open.
    pub fn members(&self, pool: PoolId) -> &[bool] {
        self.members[pool].get_or_init(|| {
            let mut members = vec![false; self.usage.len()];
            self.snapshot.pools[pool].iter().for_each(|&node| members[node] = self.is_open(node));
            members
        })
    }

    /// Cheapest first.
    pub fn spare_in(&self, pool: PoolId) -> impl Iterator<Item = NodeId> + Clone {
        let members = self.members(pool);
        self.spare.iter().copied().filter(|&node| members[node])
    }

    /// The spare nodes, parted by whether a placeholder runs there.
    pub fn unheld_and_held(&self) -> (&[NodeId], &[NodeId]) {
        self.spare.split_at(self.spare.partition_point(|&node| self.usage[node] != Usage::Held))
    }

    /// The cores that no owner job has.
    pub fn room(&self) -> u64 {
        *self.room.get_or_init(|| self.free_cores(self.spare.iter().copied()))
    }

    pub fn room_in(&self, pool: PoolId) -> u64 {
        *self.rooms[pool].get_or_init(|| self.free_cores(self.spare_in(pool)))
    }

    fn free_cores(&self, nodes: impl Iterator<Item = NodeId>) -> u64 {
        let nodes = nodes.map(|node| &self.snapshot.nodes[node]);
        nodes.map(|node| u64::from(node.capacity.less(node.used).cores)).sum()
    }

    /// Whether a placeholder is on the node, if only to leave it.
    pub fn is_ours(&self, node: NodeId) -> bool {
        matches!(self.usage[node], Usage::Freed | Usage::Held)
    }

    /// Whether placeholders may go there.
    pub fn is_usable(&self, node: NodeId) -> bool {
        self.snapshot.partitions.iter().any(|partition| self.admits(partition, node))
    }

    pub fn admits(&self, partition: &Partition, node: NodeId) -> bool {
        self.members(partition.pool)[node] && partition.bars_on(node).next().is_none()
    }

    /// Whether a job with this time limit would end before the node's maintenance or reservation.
    pub fn stays_open(&self, node: NodeId, limit: Duration) -> bool {
        self.snapshot.nodes[node].closes_in.is_none_or(|closes| limit <= closes)
    }

    pub fn name(&self, node: NodeId) -> &'a str {
        &self.snapshot.nodes[node].name
    }

    pub fn capacity(&self, node: NodeId) -> Capacity {
        self.snapshot.nodes[node].capacity
    }
}
