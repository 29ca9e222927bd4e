//! Splits a hard cube again. A worker chooses the variables, and the server makes the new cubes of
//! them, so that no choice can leave a gap.

use std::collections::HashSet;
use std::path::Path;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::weights::Weights;
use crate::Invalid;
use crate::cnf::{self, Item, Literal};

/// Three levels, and so up to eight cubes.
const NODES: usize = 7;

/// A binary tree of variables: the branches of node `n` are `2n + 1` if its variable is false, and
/// `2n + 2`. A leaf is 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branching(pub [u32; NODES]);

impl Branching {
    /// Each variable is the best in what is left of the formula in its own branch.
    pub fn choose(formula: &Path, cube: &[Literal]) -> Result<Self, Invalid> {
        let (formula, mut tree) = (Clauses::read(formula, cube)?, Self::default());
        let mut open = vec![(0, cube.to_vec())];
        while let Some((node, cube)) = open.pop() {
            // The solver has found the cube hard, so it is split even if nothing seems left of it.
            let any = || formula.unfixed(&cube).filter(|_| node == 0);
            if let Some(variable) = formula.best(&cube).or_else(any) {
                tree.0[node] = variable;
                open.extend(halves(node, &cube, variable).into_iter().filter(|it| it.0 < NODES));
            }
        }
        Ok(tree)
    }

    /// Cubes that share no assignment, and together have those of `cube`. A variable that is fixed
    /// already, or beyond the formula's `variables`, counts as a leaf.
    pub fn leaves(&self, cube: &[Literal], variables: u32) -> Vec<Vec<Literal>> {
        let (mut leaves, mut open) = (Vec::new(), vec![(0, cube.to_vec())]);
        while let Some((node, cube)) = open.pop() {
            let is_free = |&variable: &u32| {
                (1..=variables).contains(&variable)
                    && cube.iter().all(|it| it.unsigned_abs() != variable)
            };
            match self.0.get(node).copied().filter(is_free) {
                Some(variable) => open.extend(halves(node, &cube, variable).into_iter().rev()),
                None => leaves.push(cube),
            }
        }
        leaves
    }
}

fn halves(node: usize, cube: &[Literal], variable: u32) -> [(usize, Vec<Literal>); 2] {
    [(2 * node + 1, -1), (2 * node + 2, 1)]
        .map(|(branch, sign)| (branch, [cube, &[sign * variable.cast_signed()]].concat()))
}

/// The clauses that a cube does not satisfy. Each literal is twice its variable's place, plus 1 if
/// it is true.
#[derive(Default)]
struct Clauses {
    /// As its header says.
    declared: u32,
    variables: IndexSet<u32>,
    clauses: Vec<Box<[u32]>>,
    /// For each literal, the clauses that hold it.
    holders: Vec<Vec<u32>>,
}

impl Clauses {
    fn read(path: &Path, cube: &[Literal]) -> Result<Self, Invalid> {
        let (mut this, cube) = (Self::default(), HashSet::<&Literal>::from_iter(cube));
        let header = cnf::read(path, |item| {
            if let Item::Clause(clause) = item
                && !clause.iter().any(|literal| cube.contains(literal))
            {
                this.add(clause);
            }
            Ok::<_, Invalid>(())
        })?;
        Ok(Self { declared: header.variables, ..this })
    }

    fn add(&mut self, clause: &[Literal]) {
        let code = |it: &Literal| {
            2 * self.variables.insert_full(it.unsigned_abs()).0 as u32 + u32::from(*it > 0)
        };
        let mut clause = Vec::from_iter(clause.iter().map(code));
        clause.sort_unstable();
        clause.dedup();
        self.holders.resize(2 * self.variables.len(), Vec::new());
        clause.iter().for_each(|&it| self.holders[it as usize].push(self.clauses.len() as u32));
        self.clauses.push(clause.into());
    }

    /// For each literal, whether the cube makes it true, by unit propagation. Absent at a conflict.
    fn propagate(&self, cube: &[Literal]) -> Option<Vec<bool>> {
        let code = |it: &Literal| {
            Some(2 * self.variables.get_index_of(&it.unsigned_abs())? as u32 + u32::from(*it > 0))
        };
        let units = self.clauses.iter().filter(|it| it.len() == 1).map(|it| it[0]);
        let mut implied = Vec::from_iter(cube.iter().filter_map(code).chain(units));
        let mut is_true = vec![false; self.holders.len()];
        let mut not_false = Vec::from_iter(self.clauses.iter().map(|clause| clause.len()));
        while let Some(literal) = implied.pop().map(|it| it as usize) {
            if is_true[literal ^ 1] {
                return None;
            } else if std::mem::replace(&mut is_true[literal], true) {
                continue;
            }
            for clause in self.holders[literal ^ 1].iter().map(|&it| it as usize) {
                not_false[clause] -= 1;
                if not_false[clause] == 1 {
                    let mut literals = self.clauses[clause].iter();
                    implied.extend(literals.find(|&&it| !is_true[it as usize ^ 1]));
                }
            }
        }
        Some(is_true)
    }

    /// Absent if propagation alone settles the cube.
    fn best(&self, cube: &[Literal]) -> Option<u32> {
        let (is_true, mut weights) = (self.propagate(cube)?, Weights::default());
        for clause in self.clauses.iter().filter(|it| !it.iter().any(|&it| is_true[it as usize])) {
            let free = || clause.iter().filter(|&&it| !is_true[it as usize ^ 1]);
            let length = free().count();
            free().for_each(|it| weights.add(it / 2, it % 2 == 1, length));
        }
        let place = weights.free().min_by(|&a, &b| weights.compare(a, b))?;
        Some(self.variables[place as usize])
    }

    fn unfixed(&self, cube: &[Literal]) -> Option<u32> {
        let fixed = HashSet::<u32>::from_iter(cube.iter().map(|it| it.unsigned_abs()));
        (1..=self.declared).find(|variable| !fixed.contains(variable))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn children(clauses: &[&str], cube: &[Literal]) -> Vec<Vec<Literal>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = format!("p cnf 9 {}\n{} 0\n", clauses.len(), clauses.join(" 0\n"));
        std::fs::write(&file, text).unwrap();
        Branching::choose(file.path(), cube).unwrap().leaves(cube, 9)
    }

    #[test]
    fn the_variable_is_the_best_of_what_the_cube_leaves() {
        // 1 implies 2, which satisfies every clause with 3. Without 1, those with 4 are satisfied.
        let clauses = ["-1 2", "2 3 5", "2 -3 6", "2 3 7", "2 -3 8", "-1 4 5 6", "-1 -4 7 8"];
        assert_eq!(children(&clauses, &[1])[0][..2], [1, -4]);
        assert_eq!(children(&clauses, &[-1])[0][..2], [-1, -3]);
        // Each branch has its own next variable.
        let all = children(&clauses, &[1]);
        assert_eq!(all, [[1, -4, -5], [1, -4, 5], [1, 4, -7], [1, 4, 7]]);
    }

    #[test]
    fn a_cube_that_propagation_settles_is_only_halved() {
        assert_eq!(children(&["-1 2", "-2 3", "-3 -1", "4 5"], &[1]), [[1, -2], [1, 2]]);
        assert_eq!(children(&["1 2"], &[1]), [[1, -2], [1, 2]]);
        assert_eq!(children(&["1 2"], &[1, 2, 3, 4, 5, 6, 7, 8, 9]).len(), 1);
    }
}
