//! What the batch system's limits leave for placeholders.

use std::time::Duration;

use crate::MINUTE;
use crate::snapshot::{Limit, Measure, NodeId, Placeholder};

pub struct Headroom<'a>(Vec<(&'a Limit, i128)>);

fn weight(limit: &Limit, nodes: &[NodeId], time: Duration) -> i128 {
    limit.measure.of(nodes, time).into()
}

impl<'a> Headroom<'a> {
    pub fn beside<'p>(
        limits: &'a [Limit],
        placeholders: impl Iterator<Item = &'p Placeholder> + Clone,
    ) -> Self {
        let left = |limit: &'a Limit| {
            let used = placeholders.clone().map(|own| weight(limit, &own.nodes, own.time_left));
            (limit, used.fold(limit.most.into(), i128::saturating_sub))
        };
        Self(limits.iter().map(left).collect())
    }

    /// A limit that is exceeded, and that the placeholder counts toward. Minutes are counted too
    /// late for that, and only keep more from being taken.
    pub fn exceeded_by(&self, own: &Placeholder) -> Option<&'a Limit> {
        let mut exceeded = self.0.iter().filter(|(_, left)| *left < 0).map(|&(limit, _)| limit);
        exceeded.find(|limit| weight(limit, &own.nodes, Duration::ZERO) > 0)
    }

    pub fn give_back(&mut self, own: &Placeholder) {
        for (limit, left) in &mut self.0 {
            *left = left.saturating_add(weight(limit, &own.nodes, own.time_left));
        }
    }

    /// For how long the node may be taken, or the limit that has no room for it.
    pub fn longest_on(&self, node: NodeId) -> Result<Duration, &'a Limit> {
        self.by_node().try_fold(Duration::MAX, |longest, &(limit, left)| {
            match left.checked_div(weight(limit, &[node], MINUTE)) {
                Some(..=0) => Err(limit),
                Some(minutes) if matches!(limit.measure, Measure::Minutes(_)) => {
                    Ok(longest.min(MINUTE * minutes.try_into().unwrap_or(u32::MAX)))
                }
                _ => Ok(longest),
            }
        })
    }

    /// How many jobs the nodes will make is settled later.
    pub fn take(&mut self, node: NodeId, time: Duration) {
        for (limit, left) in self.0.iter_mut().filter(|(limit, _)| limit.measure != Measure::Jobs) {
            *left = left.saturating_sub(weight(limit, &[node], time));
        }
    }

    fn by_node(&self) -> impl Iterator<Item = &(&'a Limit, i128)> {
        self.0.iter().filter(|(limit, _)| limit.measure != Measure::Jobs)
    }
}

/// The tightest limit on a number of jobs.
pub fn tightest<'a>(limits: &'a [Limit], measure: &Measure) -> Option<&'a Limit> {
    limits.iter().filter(|limit| limit.measure == *measure).min_by_key(|limit| limit.most)
}
