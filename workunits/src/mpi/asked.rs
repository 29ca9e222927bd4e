//! What a script's directives ask for, as far as Gleaner understands them.

use super::{Mpi, Part};
use crate::{Size, Span};

/// Where a directive is not understood, this is the least that the job could need.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Asked {
    pub ranks: Option<u32>,
    pub nodes: Option<u32>,
    pub ranks_per_node: Option<u32>,
    pub threads: Option<u32>,
    pub time: Option<Span>,
    pub node_memory: Option<Size>,
    pub rank_memory: Option<Size>,
    pub core_memory: Option<Size>,
    pub total_memory: Option<Size>,
    pub node_gpus: u32,
    pub exclusive: bool,
    /// Its own system may put it on fewer nodes.
    pub may_be_packed: bool,
}

impl Asked {
    /// For a job whose parts differ in shape.
    pub fn cores(cores: u64) -> Self {
        Self { ranks: Some(cores.try_into().unwrap_or(u32::MAX)), ..Self::default() }
    }

    fn has_a_shape(&self) -> bool {
        self.ranks.or(self.nodes).or(self.ranks_per_node).or(self.threads).is_some()
    }

    pub fn lacks_part_of(&self, other: &Self) -> bool {
        (other.has_a_shape() && !self.has_a_shape())
            || (other.time.is_some() && self.time.is_none())
    }

    /// With the parts that the user has `given` in place of the script's.
    pub fn describe(&self, given: &Mpi) -> Mpi {
        let is = |part| given.overrides(part);
        let nodes = if is(Part::Nodes) { given.nodes } else { self.nodes };
        let ranks = if is(Part::Ranks) { Some(given.ranks) } else { self.ranks };
        let (ranks, nodes) = match (ranks, nodes, self.ranks_per_node) {
            (None, None, None) => (1, None),
            (None, nodes, each) => {
                (nodes.unwrap_or(1).saturating_mul(each.unwrap_or(1)), nodes.or(Some(1)))
            }
            (Some(_), _, Some(0)) => (0, nodes),
            (Some(ranks), None, Some(each)) => (ranks, Some(ranks.div_ceil(each))),
            (Some(ranks), nodes, _) if is(Part::Nodes) => (ranks, nodes),
            (Some(ranks), nodes, _) => (ranks, nodes.map(|nodes| nodes.min(ranks))),
        };
        let threads = if is(Part::Threads) { given.threads } else { self.threads };
        let of_cores =
            self.core_memory.map(|it| Size(it.0.saturating_mul(threads.unwrap_or(1).into())));
        let of_total = self.total_memory.map(|it| Size(it.0.div_ceil(ranks.max(1).into())));
        let (memory, rank_memory) = match self.node_memory {
            _ if is(Part::Memory) => (given.memory, given.rank_memory),
            Some(memory) => (Some(memory), None),
            None => (None, self.rank_memory.max(of_cores).max(of_total)),
        };
        Mpi {
            ranks,
            nodes,
            threads,
            memory,
            rank_memory,
            time: if is(Part::Time) { given.time } else { self.time.unwrap_or_default() },
            gpus: if is(Part::Gpus) { given.gpus } else { self.node_gpus },
            exclusive: is(Part::Exclusive) || self.exclusive,
            overrides: Some(Part::ALL.iter().copied().filter(|&part| is(part)).collect()),
            ..given.clone()
        }
    }
}

/// `text` is `A:B:C` or shorter, and `scales` gives each part's seconds.
pub fn clock(text: &str, scales: &[u64]) -> Option<Span> {
    let parts = text.split([':', '-']).map(|part| part.parse::<u32>().ok());
    let parts = parts.collect::<Option<Vec<_>>>().filter(|parts| parts.len() == scales.len())?;
    let seconds = parts.iter().zip(scales).map(|(&part, scale)| u64::from(part) * scale);
    Some(Span::from_secs(seconds.sum()))
}

/// To both systems every prefix is binary. Zero means all that there is.
pub fn size(text: &str, bare_unit: &str) -> Option<Size> {
    let text = text.trim_end_matches(['b', 'B']);
    let unit = if text.ends_with(char::is_alphabetic) { "" } else { bare_unit };
    format!("{text}{unit}").parse().ok().filter(|size: &Size| size.0 > 0)
}

pub fn mebibytes(size: Option<Size>) -> u64 {
    size.map_or(0, |size| size.0.div_ceil(1 << 20))
}
