//! How much of a site's limit placeholders may use, and what a limit rules out altogether.

use gleaner_policy::snapshot::{Bar, Limit, Measure, NodeId, Partition};

/// What running into a limit would do to others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stake {
    /// The user's own jobs would wait, and they get a yield like any owner's.
    OwnWait,
    /// Other people's jobs would wait until a yield.
    Wait,
    /// A job would be refused, and never show in the queue.
    Refusal,
    /// What is spent is gone, and no yield brings it back.
    Allocation,
}

impl Stake {
    /// The most that placeholders may use of a limit, of which `used` is not theirs to plan with.
    fn share(self, limit: u64, used: u64) -> u64 {
        let left = limit.saturating_sub(used);
        match self {
            Self::OwnWait => left,
            Self::Wait => left - left.div_ceil(4),
            Self::Refusal => left / 2,
            Self::Allocation => (limit / 2).saturating_sub(used),
        }
    }
}

/// A limit as the site has set it.
pub struct SiteLimit {
    pub name: String,
    pub stake: Stake,
    pub measure: Measure,
    pub limit: u64,
    /// By others, or already spent.
    pub used: u64,
}

impl SiteLimit {
    /// The placeholders' part of it.
    pub fn share(self) -> Limit {
        let Self { name, stake, measure, limit, used } = self;
        Limit { name, measure, most: stake.share(limit, used) }
    }

    /// Adds it to `limits`, and bars the partition's nodes that could never fit into it.
    pub fn apply(self, partition: &mut Partition, nodes: &[NodeId], limits: &mut Vec<Self>) {
        let spent = if self.stake == Stake::Allocation { self.used } else { 0 };
        let at_best = self.stake.share(self.limit, spent);
        let exceeds = |node: NodeId| match &self.measure {
            Measure::Jobs | Measure::WaitingJobs => at_best == 0,
            Measure::Resources(by_node) | Measure::Minutes(by_node) => by_node[node] > at_best,
        };
        let reason = format!("a placeholder would leave too little of {}", self.name);
        bar(partition, nodes.iter().copied().filter(|&node| exceeds(node)), reason);

        let Some(known) = limits.iter_mut().find(|known| known.name == self.name) else {
            return limits.push(self);
        };
        // It binds in several partitions.
        if let (
            Measure::Resources(all) | Measure::Minutes(all),
            Measure::Resources(more) | Measure::Minutes(more),
        ) = (&mut known.measure, self.measure)
        {
            all.iter_mut().zip(more).for_each(|(all, more)| *all = more.max(*all));
        }
    }
}

/// For a reason that follows from the site's settings.
pub fn bar(partition: &mut Partition, nodes: impl Iterator<Item = NodeId>, reason: String) {
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_unstable();
    partition.bars.extend((!nodes.is_empty()).then_some(Bar { nodes, reason, is_lasting: true }));
}

/// Fits placeholders to a limit on each job. `by_node` is what each node counts toward it.
pub fn fit_each_job(
    partition: &mut Partition,
    (nodes, by_node): (&[NodeId], &[u64]),
    name: &str,
    limit: u64,
) {
    let too_large = nodes.iter().copied().filter(|&node| by_node[node] > limit);
    bar(partition, too_large, format!("a whole node is more than {name} allows"));
    let largest = nodes.iter().map(|&node| by_node[node]).filter(|&it| it <= limit).max();
    let widest = largest.and_then(|largest| u32::try_from(limit.checked_div(largest)?).ok());
    lower(&mut partition.max_nodes, widest);
}

pub fn lower<T: Ord>(limit: &mut Option<T>, other: Option<T>) {
    *limit = limit.take().into_iter().chain(other).min();
}

#[cfg(test)]
mod tests {
    use super::Stake::*;

    #[test]
    fn the_more_a_limit_could_cost_others_the_more_of_it_is_left() {
        let shares =
            |limit, used| [OwnWait, Wait, Refusal, Allocation].map(|it| it.share(limit, used));
        assert_eq!(shares(100, 0), [100, 75, 50, 50]);
        assert_eq!(shares(100, 60), [40, 30, 20, 0]);
        assert_eq!(shares(1, 0), [1, 0, 0, 0]);
    }
}
