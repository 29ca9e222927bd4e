//! What no job has and no owner job claims: idle nodes, and the rest of partly used ones.

use std::collections::HashSet;

use crate::claims::{Claim, Claims};
use crate::cluster::{Cluster, Usage};
use crate::placeholder::Phase;
use crate::snapshot::{Capacity, Condition, NodeId};
use crate::state::PolicyState;
use crate::{Action, ActionKind, Unused};

/// Beside placeholders, a part is worth a job of its own only if it adds one core to this many of
/// theirs, or a GPU. Smaller ones wait until those end.
const LEAST_GAIN: u32 = 16;

#[derive(Debug, Clone, Copy)]
pub struct Vacancy {
    pub node: NodeId,
    pub free: Capacity,
    pub is_part: bool,
}

#[derive(Default)]
pub struct Vacancies {
    pub whole: Vec<Vacancy>,
    pub parts: Vec<Vacancy>,
    /// How many more there are on nodes where placeholders have lately come to nothing.
    pub paused: usize,
    /// With those that are paused.
    pub idle_nodes: usize,
    /// The free cores that are not among them.
    unused: Unused,
}

impl Vacancies {
    pub fn new(cluster: &Cluster, claims: &Claims, state: &PolicyState) -> Self {
        // Nothing is taken where a placeholder is just coming or going.
        let moving = state.placeholders.values();
        let moving = moving
            .filter(|own| own.is_unstarted() || (own.given_back && own.phase == Phase::Running));
        let unsettled =
            HashSet::<&str>::from_iter(moving.flat_map(|own| &own.nodes).map(String::as_str));
        let mut all = Self::default();
        for node in cluster.unfilled() {
            let (free, is_part) = (cluster.rest(node), cluster.usage[node] != Usage::Idle);
            let is_up = || cluster.snapshot.nodes[node].condition == Condition::Up;
            if free.cores == 0 || !is_up() || !cluster.is_usable(node) {
                continue;
            }
            let (cores, name) = (u64::from(free.cores), cluster.name(node));
            let is_a_gain = free.cores.saturating_mul(LEAST_GAIN) >= cluster.parts_on(node).cores
                || free.gpus > 0;
            match claims.now[node] {
                None if unsettled.contains(name) => {}
                _ if free != cluster.capacity(node)
                    && !(cluster.is_shareable(node) && is_a_gain) =>
                {
                    all.unused.partly_used += cores;
                }
                Some(Claim::Guards(_) | Claim::TooLong(_)) => all.unused.guard += cores,
                Some(_) => all.unused.offers += cores,
                None => {
                    all.idle_nodes += usize::from(!is_part);
                    match state.node_backoffs.get(name) {
                        Some(backoff) if state.clock() < backoff.until => all.paused += 1,
                        _ if is_part => all.parts.push(Vacancy { node, free, is_part }),
                        _ => all.whole.push(Vacancy { node, free, is_part }),
                    }
                }
            }
        }
        all
    }

    pub fn all(&self) -> impl Iterator<Item = &Vacancy> {
        self.whole.iter().chain(&self.parts)
    }

    /// With those that are paused.
    pub fn count(&self) -> usize {
        self.whole.len() + self.parts.len() + self.paused
    }

    pub fn cores(&self) -> u64 {
        self.all().map(|it| u64::from(it.free.cores)).sum()
    }

    /// A node is likely to stay free longer if no waiting job counts on it, and if it is in few pools
    /// of which owners use little.
    pub fn put_the_quietest_first(&mut self, cluster: &Cluster, claims: &Claims) {
        if self.whole.len() + self.parts.len() < 2 {
            return;
        }
        let nodes = &cluster.snapshot.nodes;
        let mut percent_used = vec![0; nodes.len()];
        for pool in &cluster.snapshot.pools {
            let (used, all) =
                pool.iter().map(|&node| &nodes[node]).fold((0, 1), |(used, all), it| {
                    (used + u64::from(it.used.cores), all + u64::from(it.capacity.cores))
                });
            pool.iter().for_each(|&node| percent_used[node] += 1 + 100 * used / all);
        }
        let is_reserved = |node| claims.reservations.iter().any(|due| due.counts_on(node));
        self.sort_by_key(|node| (is_reserved(node), percent_used[node]));
    }

    pub fn put_the_failed_last(&mut self, cluster: &Cluster, state: &PolicyState) {
        self.sort_by_key(|node| state.node_backoffs.get(cluster.name(node)).map(|it| it.failures));
    }

    fn sort_by_key<Key: Ord>(&mut self, key: impl Fn(NodeId) -> Key) {
        self.whole.sort_by_key(|it| key(it.node));
        self.parts.sort_by_key(|it| key(it.node));
    }

    /// `too_brief`: those of them that are not free for long enough, by the cause.
    pub fn unused_after(&self, actions: &[Action], too_brief: Unused) -> Unused {
        let taken = actions.iter().map(|action| match &action.kind {
            ActionKind::Submit { nodes, each, .. } => nodes.len() as u64 * u64::from(each.cores),
            _ => 0,
        });
        let Unused { guard, short_gaps, .. } = too_brief;
        let limits = self.cores().saturating_sub(taken.sum::<u64>() + guard + short_gaps);
        Unused { guard: self.unused.guard + guard, short_gaps, limits, ..self.unused }
    }
}
