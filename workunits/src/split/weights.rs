//! Which variables are worth fixing.

use std::cmp::Ordering;

/// Jeroslow and Wang weigh a literal by 2^-length for each clause that holds it. The product of a
/// variable's two weights is high when both of its branches are much simpler than the formula.
#[derive(Default)]
pub struct Weights(Vec<[f32; 2]>);

impl Weights {
    pub fn add(&mut self, variable: u32, is_true: bool, clause_length: usize) {
        // Half the cubes of a variable that is fixed already would be empty.
        let weight = match clause_length {
            1 => f32::NAN,
            length => 0.5f32.powi(length.min(60) as i32),
        };
        self.0.resize(self.0.len().max(variable as usize + 1), [0.0; 2]);
        self.0[variable as usize][usize::from(is_true)] += weight;
    }

    /// The variables that are in some clause, and in no unit clause.
    pub fn free(&self) -> impl Iterator<Item = u32> {
        (0..self.0.len() as u32).filter(|&variable| self.score(variable).1 > 0.0)
    }

    /// The better one comes first.
    pub fn compare(&self, a: u32, b: u32) -> Ordering {
        let (first, second) = (self.score(a), self.score(b));
        second.0.total_cmp(&first.0).then(second.1.total_cmp(&first.1)).then(a.cmp(&b))
    }

    fn score(&self, variable: u32) -> (f64, f64) {
        let [no, yes] = self.0[variable as usize].map(f64::from);
        (no * yes, no + yes)
    }
}
