//! A depth-first search that can stop after any step and continue from a line of text.

/// Rows, columns and the two diagonals, each with the set of values that it holds.
type Lines = [u16; 2 * MAX_ORDER + 2];
const MAX_ORDER: usize = 16;

#[derive(Debug, Clone)]
pub struct Search {
    order: u8,
    /// Names the part, so that another part's checkpoint is refused.
    part: String,
    /// For each open cell, the lines through it. The diagonals come first, as they prune most.
    cells: Vec<Vec<usize>>,
    lines: Lines,
    /// The values of the cells filled so far. The first `fixed` never change.
    path: Vec<u8>,
    fixed: usize,
    /// The least value still to be tried in the next cell.
    next: u8,
    count: u64,
    done: bool,
}

fn lines_through(row: usize, column: usize, order: usize) -> Vec<usize> {
    let mut lines = vec![2 + row, 2 + order + column];
    lines.extend((row == column).then_some(0));
    lines.extend((row + column == order - 1).then_some(1));
    lines
}

impl Search {
    /// The digits of `index` in base `order` are the values of the first `fixed` cells.
    pub fn new(order: u8, fixed: usize, index: u64) -> Result<Self, String> {
        let size = usize::from(order);
        if !(1..=MAX_ORDER).contains(&size) || fixed > size * (size - 1) {
            return Err(format!("a square of order {order} has no {fixed} open cells"));
        }
        let mut lines = [0; 2 * MAX_ORDER + 2];
        for column in 0..size {
            lines_through(0, column, size).into_iter().for_each(|line| lines[line] |= 1 << column);
        }
        let open = (size..size * size).map(|cell| lines_through(cell / size, cell % size, size));
        let mut cells: Vec<_> = open.collect();
        cells.sort_by_key(|lines| (!lines.contains(&0), !lines.contains(&1)));

        let (part, path) = (format!("{order} {fixed} {index}:"), Vec::new());
        let mut search =
            Self { order, part, cells, lines, path, fixed, next: 0, count: 0, done: false };
        let mut digits = index;
        for _ in 0..fixed {
            search.done = search.done || !search.fill((digits % u64::from(order)) as u8);
            digits /= u64::from(order);
        }
        if digits > 0 {
            return Err(format!("the index {index} has more than {fixed} digits in base {order}"));
        }
        Ok(search)
    }

    /// Takes at most `steps` steps, and gives the count if the search is over.
    pub fn advance(&mut self, steps: u64) -> Option<u64> {
        for _ in 0..steps {
            if self.done {
                break;
            }
            match self.candidates().map(|free| free >> self.next) {
                None => {
                    self.count += 1;
                    self.retreat();
                }
                Some(0) => self.retreat(),
                Some(free) => drop(self.fill(self.next + free.trailing_zeros() as u8)),
            }
        }
        self.done.then_some(self.count)
    }

    /// The values that the next cell may take, or `None` if the square is full.
    fn candidates(&self) -> Option<u32> {
        let lines = self.cells.get(self.path.len())?;
        let taken = lines.iter().fold(0, |taken, &line| taken | self.lines[line]);
        Some(!u32::from(taken) & ((1 << self.order) - 1))
    }

    /// Says whether the next cell could take the value.
    fn fill(&mut self, value: u8) -> bool {
        let fits = value < self.order && self.candidates().is_some_and(|f| f >> value & 1 == 1);
        if fits {
            self.toggle(value);
            self.path.push(value);
            self.next = 0;
        }
        fits
    }

    fn retreat(&mut self) {
        self.done = self.path.len() == self.fixed;
        if !self.done
            && let Some(value) = self.path.pop()
        {
            self.toggle(value);
            self.next = value + 1;
        }
    }

    fn toggle(&mut self, value: u8) {
        for &line in &self.cells[self.path.len()] {
            self.lines[line] ^= 1 << value;
        }
    }

    pub fn save(&self) -> String {
        let path: String = self.path[self.fixed..].iter().map(|v| format!(" {v}")).collect();
        format!("{} {} {}{path}\n", self.part, self.count, self.next)
    }

    /// Takes a new search to where [`Self::save`] left off.
    pub fn restore(&mut self, saved: &str) -> Result<(), &'static str> {
        let mut replay = || {
            let mut words = saved.strip_prefix(&self.part)?.strip_suffix('\n')?.split_whitespace();
            let (count, next) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            for word in words {
                self.fill(word.parse().ok()?).then_some(())?;
            }
            (self.count, self.next) = (count, next);
            (next <= self.order).then_some(())
        };
        replay().ok_or("the checkpoint is damaged, or belongs to another part")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_add_up_to_the_published_counts() {
        for (order, published) in [(1, 1), (2, 0), (3, 0), (4, 2), (5, 8), (6, 128), (7, 171_200)] {
            let fixed = usize::from(order).min(3) - 1;
            let part = |index| Search::new(order, fixed, index).unwrap().advance(u64::MAX).unwrap();
            let total: u64 = (0..u64::from(order).pow(fixed as u32)).map(part).sum();
            assert_eq!(total, published, "order {order}");
        }
    }

    #[test]
    fn a_search_can_be_saved_and_restored_after_every_step() {
        let mut search = Search::new(6, 0, 0).unwrap();
        while search.advance(1).is_none() {
            let saved = search.save();
            search = Search::new(6, 0, 0).unwrap();
            search.restore(&saved).unwrap();
        }
        assert_eq!(search.advance(0), Some(128));
    }

    #[test]
    fn a_cut_or_foreign_checkpoint_is_refused() {
        let mut search = Search::new(7, 1, 2).unwrap();
        search.advance(100);
        let saved = search.save();
        assert!(Search::new(7, 1, 3).unwrap().restore(&saved).is_err());
        assert!(Search::new(7, 1, 2).unwrap().restore(&saved[..saved.len() - 3]).is_err());
    }
}
