//! Whether cubes cover every assignment. Only then does "all unsatisfiable" prove anything.

use indexmap::IndexSet;

use crate::cnf::Literal;
use crate::{Invalid, invalid};

/// Of cubes that have not merged with their neighbours.
const MAX_LITERALS: usize = 50_000_000;
/// The question is as hard as SAT, but cubes from a tree need a step for each literal and level.
const STEPS_PER_LITERAL: usize = 64;
const LEAST_STEPS: usize = 100_000_000;

#[derive(Default)]
pub struct Cover {
    variables: IndexSet<u32>,
    /// Each literal is twice its variable's place, plus 1 if it is true.
    cubes: Vec<Vec<u32>>,
    literals: usize,
}

impl Cover {
    /// Two halves merge, so cubes in the order of their tree take no more memory than its depth.
    pub fn add(&mut self, cube: &[Literal]) -> Result<(), Invalid> {
        let code = |it: &Literal| {
            2 * self.variables.insert_full(it.unsigned_abs()).0 as u32 + u32::from(*it > 0)
        };
        let mut cube = Vec::from_iter(cube.iter().map(code));
        while let Some((&last, start)) = cube.split_last()
            && let Some(half) =
                self.cubes.pop_if(|it| it.split_last() == Some((&(last ^ 1), start)))
        {
            self.literals -= half.len();
            cube.pop();
        }
        self.literals += cube.len();
        self.cubes.push(cube);
        if self.literals > MAX_LITERALS { Err(too_hard()) } else { Ok(()) }
    }

    /// A cube that shares no assignment with any of them, if there is one.
    pub fn gap(mut self) -> Result<Option<Vec<Literal>>, Invalid> {
        let mut steps = LEAST_STEPS + STEPS_PER_LITERAL * self.literals;
        // For each literal, whether it is true; and for each variable, how many open cubes have it.
        let (mut is_true, mut counts) =
            (vec![false; 2 * self.variables.len()], vec![0; self.variables.len()]);
        // Each branch has its depth, its literal, and how many cubes at the front were open above it.
        let (mut trail, mut branches) = (Vec::<u32>::new(), vec![(0, None, self.cubes.len())]);
        while let Some((depth, literal, above)) = branches.pop() {
            trail.drain(depth..).for_each(|it| is_true[it as usize] = false);
            trail.extend(literal.inspect(|&it| is_true[it as usize] = true));
            let mut open = 0;
            for at in 0..above {
                steps = steps.checked_sub(self.cubes[at].len()).ok_or_else(too_hard)?;
                if !self.cubes[at].iter().any(|&it| is_true[it as usize ^ 1]) {
                    self.cubes.swap(open, at);
                    open += 1;
                }
            }
            if open == 0 {
                let literal = |it: &u32| {
                    self.variables[*it as usize / 2].cast_signed()
                        * if it % 2 == 1 { 1 } else { -1 }
                };
                return Ok(Some(trail.iter().map(literal).collect()));
            }
            if let Some(next) = choose(&self.cubes[..open], &is_true, &mut counts) {
                branches.extend([next, next ^ 1].map(|it| (trail.len(), Some(it), open)));
            }
        }
        Ok(None)
    }
}

/// The literal to branch on. Absent if one of the cubes holds already.
fn choose(cubes: &[Vec<u32>], is_true: &[bool], counts: &mut [usize]) -> Option<u32> {
    let free = |cube| <[u32]>::iter(cube).copied().filter(|&it| !is_true[it as usize]);
    let shortest = cubes.iter().min_by_key(|cube| free(cube).count())?;
    free(shortest).for_each(|it| counts[it as usize / 2] = 0);
    cubes.iter().flatten().for_each(|&it| counts[it as usize / 2] += 1);
    free(shortest).max_by_key(|&it| counts[it as usize / 2])
}

fn too_hard() -> Invalid {
    invalid!(
        "it is too hard to tell whether its cubes cover every assignment; give them in the order \
         of their tree, or set `partial = true` in split.cubes"
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn gap(cubes: &[Vec<Literal>]) -> Option<Vec<Literal>> {
        let mut cover = Cover::default();
        cubes.iter().for_each(|cube| cover.add(cube).unwrap());
        cover.gap().unwrap()
    }

    #[test]
    fn a_large_tree_is_checked_in_any_order() {
        let cube = |at: i32| {
            Vec::from_iter((1..=12).map(|it| if at >> (12 - it) & 1 == 1 { it } else { -it }))
        };
        for stride in [1, 1237] {
            let mut cubes = Vec::from_iter((0..4096).map(|at| cube(at * stride % 4096)));
            assert_eq!(gap(&cubes), None);
            let (lost, mut found) = (cubes.remove(777), gap(&cubes).unwrap());
            found.sort_by_key(|it| it.abs());
            assert_eq!(found, lost);
        }
    }

    proptest! {
        #[test]
        fn a_gap_is_found_exactly_if_there_is_one(
            cubes in prop::collection::vec(prop::collection::vec(prop_oneof![-4..0, 1..5], 1..4), 0..14),
        ) {
            let holds = |cube: &Vec<Literal>, bits: i32| cube.iter().all(|it| (bits >> (it.abs() - 1) & 1 == 1) == (*it > 0));
            let is_covered = |bits| cubes.iter().any(|cube| holds(cube, bits));
            match gap(&cubes) {
                Some(gap) => {
                    let inside = Vec::from_iter((0..16).filter(|&bits| holds(&gap, bits)));
                    prop_assert!(!inside.is_empty() && !inside.into_iter().any(is_covered));
                }
                None => prop_assert!((0..16).all(is_covered)),
            }
        }
    }
}
