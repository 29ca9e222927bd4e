//! Finds nodes for one owner job.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::snapshot::{Capacity, NodeId, Request};

/// The nodes of a job, with what it takes of each.
pub type Placement = Vec<(NodeId, Capacity)>;

/// Places a job on the fewest of `candidates`, preferring the earlier ones. `room` gives what is
/// free on a node that suits the job.
pub fn place(
    request: &Request,
    named: &[NodeId],
    candidates: impl Iterator<Item = NodeId> + Clone,
    room: impl Fn(NodeId) -> Option<Capacity>,
) -> Option<Placement> {
    let usable = |node| Some((node, room(node)?));
    let required: Placement = named.iter().map(|&node| usable(node)).collect::<Option<_>>()?;
    let named: HashSet<NodeId> = named.iter().copied().collect();
    let others = || candidates.clone().filter(|node| !named.contains(node)).filter_map(usable);

    let even_share = request.max_nodes.map_or(0, |nodes| request.cores.div_ceil(nodes.max(1)));
    let evenly = gather(request, &required, others().filter(|(_, free)| free.cores >= even_share));
    let chosen = evenly.or_else(|| {
        let mut roomiest: Placement = (even_share > 1).then(others)?.collect();
        roomiest.sort_by_key(|(_, free)| Reverse(free.cores));
        gather(request, &required, roomiest.into_iter())
    })?;
    Some(share_out(request, chosen))
}

fn gather(
    request: &Request,
    required: &Placement,
    mut others: impl Iterator<Item = (NodeId, Capacity)>,
) -> Option<Placement> {
    let mut chosen = required.clone();
    let mut cores: u64 = chosen.iter().map(|(_, free)| u64::from(free.cores)).sum();
    while chosen.len() < request.min_nodes as usize || cores < request.cores.into() {
        if request.max_nodes.is_some_and(|most| chosen.len() >= most as usize) {
            return None;
        }
        let (node, free) = others.next()?;
        cores += u64::from(free.cores);
        chosen.push((node, free));
    }
    Some(chosen)
}

/// Turns what is free on the chosen nodes into what the job takes of them.
fn share_out(request: &Request, mut chosen: Placement) -> Placement {
    if !request.exclusive {
        let least = request.each.cores;
        let mut extra = request.cores.saturating_sub(least.saturating_mul(chosen.len() as u32));
        for (_, share) in &mut chosen {
            let more = extra.min(share.cores - least);
            extra -= more;
            *share = Capacity { cores: least + more, ..request.each };
        }
    }
    chosen
}
