//! Placeholders of several nodes: how wide to make them, and which to end.

use std::cmp::Reverse;

/// Placeholders need be no narrower than one part in this many of all that is held.
const FINEST: usize = 64;

/// More placeholders than this for so many new `nodes` would only load the scheduler.
pub fn enough_jobs(nodes: usize, held: usize) -> usize {
    let width = (held / FINEST).max(1);
    nodes.div_ceil(width) + width.ilog2() as usize
}

/// Splits `nodes` into at most `jobs` placeholders. The widths grow as 1, 2, 4 … until they can be
/// equal, so that some of them add up to any number of nodes that an owner may need.
pub fn mix(mut nodes: usize, jobs: usize) -> Vec<usize> {
    let (mut widths, mut so_far) = (Vec::new(), 0);
    for jobs_left in (1..=jobs.min(nodes)).rev() {
        let width = if jobs_left == 1 { nodes } else { nodes.div_ceil(jobs_left).min(so_far + 1) };
        widths.push(width);
        (nodes, so_far) = (nodes - width, so_far + width);
    }
    widths
}

/// The same where each must have from `least` to `most` nodes. Those that are left over stay free.
pub fn mix_within(nodes: usize, jobs: usize, least: usize, most: usize) -> Vec<usize> {
    let mut widths = mix(nodes / least, jobs);
    widths.iter_mut().for_each(|width| *width = (*width * least).min(most));
    if let Some(first) = widths.first_mut() {
        *first = (*first + nodes % least).min(most);
    }
    widths.retain(|&width| width >= least);
    widths
}

/// The places of some widths that add up to `needed`, or to little more. Of equal widths the
/// earlier are chosen.
pub fn covering(widths: &[usize], needed: usize) -> Vec<usize> {
    let mut widest_first: Vec<usize> = (0..widths.len()).collect();
    widest_first.sort_by_key(|&place| Reverse(widths[place]));

    // Takes each that still fits. Any that does not could end the search, with some nodes over.
    let (mut chosen, mut lacking) = (Vec::new(), needed);
    let mut least_over: Option<(usize, usize, usize)> = None;
    for place in widest_first {
        match widths[place].checked_sub(lacking) {
            Some(0) | None => {
                chosen.push(place);
                lacking -= widths[place];
            }
            Some(over) if least_over.is_none_or(|(least, ..)| over < least) => {
                least_over = Some((over, chosen.len(), place));
            }
            Some(_) => {}
        }
    }
    if let Some((_, count, last)) = least_over.filter(|_| lacking > 0) {
        chosen.splice(count.., [last]);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_single_nodes_while_jobs_are_plenty() {
        assert_eq!(mix(3, 200), [1, 1, 1]);
        assert_eq!(mix(40, 6), [1, 2, 4, 8, 13, 12]);
        assert_eq!([mix_within(7, 200, 2, 9), mix_within(7, 2, 2, 3)], [vec![3, 2, 2], vec![3, 3]]);
        assert_eq!((mix(5, 1), mix(5, 0)), (vec![5], vec![]));
    }

    #[test]
    fn a_mix_can_yield_any_number_exactly() {
        for (nodes, jobs) in [(40, 6), (33, 32), (1000, 32), (100, 16)] {
            let widths = mix(nodes, jobs);
            assert!(widths.len() <= jobs && widths.iter().sum::<usize>() == nodes);
            for needed in 0..=nodes {
                let yielded: usize = covering(&widths, needed).iter().map(|&at| widths[at]).sum();
                assert_eq!(yielded, needed, "{widths:?}");
            }
        }
    }

    #[test]
    fn a_wide_placeholder_that_must_go_spares_the_narrow_ones() {
        assert_eq!(covering(&[1, 1, 64, 16], 10), [3]);
    }
}
