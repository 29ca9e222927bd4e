//! Which processors of the model cluster each job has, where jobs stay on their nodes.

use std::collections::BTreeSet;

use fixedbitset::FixedBitSet;
use gleaner_policy::snapshot::NodeId;

/// A job's processors on each of its nodes.
pub type Shares = Vec<(NodeId, u32)>;

/// The processors of each node. The last may be smaller than the others.
pub fn sizes(processors: u32, node_size: u32) -> impl Iterator<Item = u32> {
    (0..processors).step_by(node_size as usize).map(move |first| node_size.min(processors - first))
}

pub struct Nodes {
    sizes: Vec<u32>,
    free: Vec<u32>,
    idle: FixedBitSet,
    /// With their free processors, so that the fullest comes first.
    partly_used: BTreeSet<(u32, NodeId)>,
}

impl Nodes {
    pub fn new(processors: u32, node_size: u32) -> Self {
        let sizes = Vec::from_iter(sizes(processors, node_size));
        let (free, idle) = (sizes.clone(), (0..sizes.len()).collect());
        Self { sizes, free, idle, partly_used: BTreeSet::new() }
    }

    pub fn has_room(&self, shares: &[(NodeId, u32)]) -> bool {
        shares.iter().all(|&(node, share)| share <= self.free[node])
    }

    /// The idle nodes that have this many processors.
    pub fn idle(&self, size: u32) -> impl Iterator<Item = NodeId> {
        self.idle.ones().filter(move |&node| self.sizes[node] == size)
    }

    /// Packs a job as tightly as the free processors allow, of which there must be enough: whole
    /// nodes while it needs that much, and the rest on the fullest node that has room.
    pub fn place(&mut self, mut width: u32) -> Shares {
        let mut shares = Shares::new();
        while width > 0 {
            let idle = self.idle.minimum();
            let whole = idle.filter(|&node| self.sizes[node] <= width);
            let tightest = || Some(self.partly_used.range((width, 0)..).next()?.1);
            let roomiest = || Some(self.partly_used.last()?.1);
            let Some(node) = whole.or_else(tightest).or(idle).or_else(roomiest) else { break };
            let share = width.min(self.free[node]);
            self.take(&[(node, share)]);
            shares.push((node, share));
            width -= share;
        }
        shares
    }

    pub fn take(&mut self, shares: &[(NodeId, u32)]) {
        shares.iter().for_each(|&(node, share)| self.set_free(node, self.free[node] - share));
    }

    pub fn release(&mut self, shares: &[(NodeId, u32)]) {
        shares.iter().for_each(|&(node, share)| self.set_free(node, self.free[node] + share));
    }

    fn set_free(&mut self, node: NodeId, free: u32) {
        self.partly_used.remove(&(std::mem::replace(&mut self.free[node], free), node));
        self.idle.set(node, free == self.sizes[node]);
        if (1..self.sizes[node]).contains(&free) {
            self.partly_used.insert((free, node));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_are_packed_when_they_start_and_never_again() {
        let mut nodes = Nodes::new(12, 4);
        let [first, second, third] = [5, 2, 3].map(|width| nodes.place(width));
        assert_eq!([&first[..], &second, &third], [&[(0, 4), (1, 1)][..], &[(1, 2)], &[(2, 3)]]);
        nodes.release(&first);
        assert_eq!(Vec::from_iter(nodes.idle(4)), [0]);
        assert_eq!(nodes.place(7), [(0, 4), (1, 2), (2, 1)]);
    }
}
