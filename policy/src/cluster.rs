//! A snapshot arranged by node, for the policy's questions.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use crate::placeholder::Known;
use crate::snapshot::{
    Capacity, Condition, Node, NodeId, Partition, Placeholder, PlaceholderState, PoolId, Snapshot,
};

/// Who is on a node. Owner jobs are taken to get nodes in this order, as the cheapest come first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// Owners have all of it.
    Full,
    /// Owners have a part of it, and no placeholder has any.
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
    /// How many of them come before the held ones.
    unheld: usize,
    /// What placeholders that have started have of the nodes that they share.
    parts: BTreeMap<NodeId, Capacity>,
    /// By node.
    open: Vec<bool>,
    has_closings: bool,
    room: OnceCell<u64>,
    /// These two are by pool.
    members: Vec<OnceCell<Vec<bool>>>,
    rooms: Vec<OnceCell<u64>>,
}

impl<'a> Cluster<'a> {
    pub fn new(snapshot: &'a Snapshot, known: &[Known]) -> Self {
        let count = snapshot.nodes.len();
        let (mut usage, mut open, mut has_closings) =
            (vec![Usage::Full; count], vec![false; count], false);
        for ((node, usage), open) in snapshot.nodes.iter().zip(&mut usage).zip(&mut open) {
            if node.used.cores < node.capacity.cores {
                *usage = if node.used.cores == 0 { Usage::Idle } else { Usage::Owned };
            }
            *open = node.condition != Condition::Closed;
            has_closings |= node.closes_in.is_some();
        }
        let (mut held, mut parts) =
            (Vec::with_capacity(known.len()), BTreeMap::<NodeId, Capacity>::new());
        for (placeholder, own) in snapshot.placeholders.iter().zip(known) {
            let mark = match placeholder.state {
                PlaceholderState::Waiting => Usage::Wanted,
                PlaceholderState::Running if !own.given_back => {
                    let unsaved = own.work.unwrap_or_default().unsaved.millis();
                    let by_node = unsaved / placeholder.nodes.len().max(1) as u64;
                    // Small jobs then join others, as they would have, and leave whole nodes whole.
                    let is_alone = placeholder.part.is_none();
                    held.push(((is_alone, by_node), placeholder));
                    Usage::Held
                }
                _ => Usage::Freed,
            };
            for &node in &placeholder.nodes {
                usage[node] = match (usage[node], mark) {
                    (Usage::Idle, _) | (_, Usage::Held) => mark,
                    (Usage::Held, _) | (_, Usage::Wanted) => usage[node],
                    _ => mark,
                };
                if let Some(part) = placeholder.part.filter(|_| mark != Usage::Wanted) {
                    parts.entry(node).and_modify(|sum| *sum = sum.plus(part)).or_insert(part);
                }
            }
        }
        held.sort_by_key(|&(cost, _)| cost);
        let held = held.into_iter().map(|(_, placeholder)| placeholder).collect();
        let members = vec![OnceCell::new(); snapshot.pools.len()];
        let (room, rooms) = (OnceCell::new(), vec![OnceCell::new(); snapshot.pools.len()]);
        let unheld =
            |&node: &NodeId| !matches!(usage[node], Usage::Full | Usage::Held) && open[node];
        let mut spare = Vec::with_capacity(count);
        spare.extend((0..count).filter(unheld));
        spare.sort_by_key(|&node| usage[node] as u8);
        let unheld = spare.len();
        Self {
            snapshot,
            usage,
            held,
            spare,
            unheld,
            parts,
            open,
            has_closings,
            room,
            members,
            rooms,
        }
        .arranged()
    }

    /// Lists the held nodes in the order of `held`.
    fn arranged(mut self) -> Self {
        self.spare.truncate(self.unheld);
        let mut shared = HashSet::new();
        for own in &self.held {
            let is_new =
                |node: &&NodeId| self.open[**node] && (own.part.is_none() || shared.insert(**node));
            self.spare.extend(own.nodes.iter().filter(is_new));
        }
        self
    }

    /// The same cluster, with the placeholders at these places in `held` to be yielded first.
    pub fn yielding_first(&self, places: &[usize]) -> Self {
        let mut order = Vec::from_iter(0..self.held.len());
        order.sort_by_cached_key(|place| !places.contains(place));
        let held = order.into_iter().map(|place| self.held[place]).collect();
        Self { held, ..self.clone() }.arranged()
    }

    /// The placeholders that have not started.
    pub fn waiting(&self) -> impl Iterator<Item = &'a Placeholder> + use<'a> {
        self.snapshot.placeholders.iter().filter(|own| own.state == PlaceholderState::Waiting)
    }

    pub fn is_open(&self, node: NodeId) -> bool {
        self.open[node]
    }

    /// By node: whether it is in the pool, and open.
    pub fn members(&self, pool: PoolId) -> &[bool] {
        self.members[pool].get_or_init(|| {
            let mut members = vec![false; self.open.len()];
            self.snapshot.pools[pool].iter().for_each(|&node| members[node] = self.is_open(node));
            members
        })
    }

    /// Whether the pools have an open node in common.
    pub fn overlap(&self, one: PoolId, other: PoolId) -> bool {
        one == other || self.snapshot.pools[one].iter().any(|&node| self.members(other)[node])
    }

    /// Cheapest first.
    pub fn spare_in(&self, pool: PoolId) -> impl Iterator<Item = NodeId> + Clone {
        let members = self.members(pool);
        self.spare.iter().copied().filter(|&node| members[node])
    }

    /// The spare nodes, parted by whether a placeholder runs there.
    pub fn unheld_and_held(&self) -> (&[NodeId], &[NodeId]) {
        self.spare.split_at(self.unheld)
    }

    /// The spare nodes of which something may be left, cheapest first.
    pub fn unfilled(&self) -> impl Iterator<Item = NodeId> {
        let shared =
            self.parts.keys().filter(|&&node| self.usage[node] == Usage::Held && self.open[node]);
        self.unheld_and_held().0.iter().chain(shared).copied()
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

    /// What the placeholders that share the node have of it.
    pub fn parts_on(&self, node: NodeId) -> Capacity {
        self.parts.get(&node).copied().unwrap_or_default()
    }

    /// What no job has of the node, not even a placeholder.
    pub fn rest(&self, node: NodeId) -> Capacity {
        let Node { capacity, used, .. } = self.snapshot.nodes[node];
        match self.is_ours(node) {
            true => {
                self.parts.get(&node).map(|&own| capacity.less(used).less(own)).unwrap_or_default()
            }
            false => capacity.less(used),
        }
    }

    /// Whether placeholders may take a part of it.
    pub fn is_shareable(&self, node: NodeId) -> bool {
        self.snapshot.partitions.iter().any(|it| it.parts.is_some() && self.admits(it, node))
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
        !self.has_closings
            || self.snapshot.nodes[node].closes_in.is_none_or(|closes| limit <= closes)
    }

    pub fn name(&self, node: NodeId) -> &'a str {
        &self.snapshot.nodes[node].name
    }

    pub fn capacity(&self, node: NodeId) -> Capacity {
        self.snapshot.nodes[node].capacity
    }
}
