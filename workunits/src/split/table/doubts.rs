//! Every row is a unit, so one that may be something else is refused.

use std::collections::HashSet;

use super::cells::{Record, number};
use super::header::Header;
use crate::{Invalid, expression, invalid};

expression!(TOTAL = r"(?i)^(?:grand |sub-?)?(?:totals?|итого|всего|gesamt|summe)\W*$");
expression!(SUMMARY = r"(?i)^(?:total|sum|mean|average|avg)\b|^$");
expression!(NO_NUMBER = r"(?i)^(?:n/?a|nan|null|none|auto|[-+]?inf|)$");

pub struct Doubts {
    /// The sum so far, for each column that mostly holds numbers.
    sums: Vec<Option<f64>>,
    rows: usize,
    names: HashSet<String>,
    /// Every row starts with `#`, as colours do.
    pub is_all_marked: bool,
    /// Against the latest row, should it be the last.
    pub if_last: Option<Invalid>,
}

pub fn refusal(line: usize, doubt: &str) -> Invalid {
    invalid!("line {line} {doubt}; remove it, or set `split.every_row = true` if it is a unit")
}

impl Doubts {
    pub fn new(header: &Header, rows: &[&Record]) -> Self {
        let sum = |(column, name): (usize, &String)| {
            let cells = rows.iter().filter_map(|row| row.cells.get(column));
            let vote = |it: &String| if number(it).is_some() { 1 } else { -1 };
            let votes = Vec::from_iter(cells.filter(|it| !NO_NUMBER.is_match(it)).map(vote));
            (!name.is_empty() && !votes.is_empty() && votes.iter().sum::<i32>() >= 0).then_some(0.0)
        };
        let sums = header.names.iter().enumerate().map(sum).collect();
        let names = header.record.filled().map(|name| name.to_lowercase()).collect();
        let is_all_marked = rows.iter().all(|row| row.is_marked);
        Self { sums, rows: 0, names, is_all_marked, if_last: None }
    }

    pub fn check(&mut self, row: &Record, header: &Header) -> Result<(), Invalid> {
        let numeric =
            || self.sums.iter().zip(&row.cells).filter_map(|(sum, it)| Some(((*sum)?, it)));
        let numbers = Vec::from_iter(numeric().filter_map(|(sum, it)| Some((sum, number(it)?))));
        let words = numeric().filter(|(_, it)| !NO_NUMBER.is_match(it)).count() - numbers.len();
        // Units of measure stand in brackets, or leave some cells blank.
        let is_blank = |it: &String| it.is_empty() || it == "-" || it.starts_with(['(', '[']);
        let is_a_subhead = self.rows == 0 && (header.is_a_guess || row.cells.iter().any(is_blank));
        let lower = HashSet::from_iter(row.filled().map(|it| it.to_lowercase()));
        let names = lower.intersection(&self.names).count();
        let is_ditto = |it: &String| {
            let edges = ['\n', header.separator];
            it.contains('\n') && it.starts_with(edges) && it.ends_with(edges)
        };
        let matching = |rows: usize| {
            let is_close =
                |(sum, it): &&(f64, f64)| (sum / rows as f64 - it).abs() < 1e-3 * it.abs();
            numbers.iter().filter(|_| self.rows > 1).filter(is_close).count()
        };
        let (sums, means) = (matching(1), matching(self.rows));
        let label = row.cells.iter().find(|it| number(it).is_none());
        let [is_total, is_summary] =
            [&TOTAL, &SUMMARY].map(|it| label.is_some_and(|label| it.is_match(label)));
        let doubt = match () {
            () if row.is_marked && !self.is_all_marked => {
                Some("may be a comment, which needs a space after its #")
            }
            () if names >= self.names.len().min(2) && 2 * names >= self.names.len() => {
                Some("looks like a second header")
            }
            () if numbers.is_empty() && words > usize::from(!is_a_subhead) => {
                Some(match header.is_a_guess {
                    true => "has words above numbers, and may be the header (`split.header_line`)",
                    false => "has words where other rows have numbers",
                })
            }
            () if row.cells.iter().any(is_ditto) => Some("has ditto marks, which join rows"),
            () => (is_total && sums > 0).then_some("looks like a total"),
        };
        // Under any label, or a blank one, the numbers alone must show it.
        let adds_up = self.rows > 2 && sums == numbers.len() && sums > usize::from(!is_summary);
        let sums_up = match label {
            Some(_) if is_total => numeric().next().is_some(),
            Some(label) if is_summary && !label.is_empty() => sums + means > 0,
            label => label.is_some() && adds_up,
        };
        self.if_last = sums_up.then(|| refusal(row.line, "looks like a total"));
        for (sum, cell) in self.sums.iter_mut().zip(&row.cells) {
            *sum = sum.map(|sum| sum + number(cell).unwrap_or_default());
        }
        self.rows += 1;
        doubt.map_or(Ok(()), |doubt| Err(refusal(row.line, doubt)))
    }
}
