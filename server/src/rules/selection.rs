//! Picks and orders the rows of a job's results. Of each row it keeps only what it is sorted by.

use std::cmp::Ordering;

use gleaner_protocol::jobs::{Columns, UnitResult};
use gleaner_protocol::table::{Column, Comparison, Condition, Table, TableQuery};
use gleaner_workunits::{Invalid, UnitIndex};

/// Longer texts are sorted by so many of their first bytes.
const SORTED_BYTES: usize = 200;

#[derive(Debug, Clone, PartialEq)]
enum Value {
    /// With what a float drops of a long whole number, such as a seed.
    Number(f64, i32),
    Text(Box<str>),
    Empty,
}

impl Value {
    fn of(cell: &str, most_bytes: usize) -> Self {
        let bare = cell.trim();
        match bare.parse::<f64>().ok().filter(|number| !number.is_nan()) {
            Some(number) => {
                let rest = bare.parse::<i128>().map(|whole| whole.saturating_sub(number as i128));
                Self::Number(
                    number,
                    rest.unwrap_or(0).clamp(i32::MIN.into(), i32::MAX.into()) as i32,
                )
            }
            None if cell.is_empty() => Self::Empty,
            None => Self::Text(cell[..cell.floor_char_boundary(most_bytes)].into()),
        }
    }

    /// Absent unless they are of one kind.
    fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Number(a, rest), Self::Number(b, others)) => (a, rest).partial_cmp(&(b, others)),
            (Self::Text(a), Self::Text(b)) => Some(a.cmp(b)),
            (Self::Empty, Self::Empty) => Some(Ordering::Equal),
            _ => None,
        }
    }

    /// In either direction numbers come first, so that the first row is the best and not a failed one.
    fn rank(&self) -> u8 {
        match self {
            Self::Number(..) => 0,
            Self::Text(_) => 1,
            Self::Empty => 2,
        }
    }
}

fn holds(comparison: Comparison, order: Option<Ordering>) -> bool {
    use Ordering::{Equal, Greater, Less};
    match comparison {
        Comparison::Equal => order == Some(Equal),
        Comparison::Unequal => order != Some(Equal),
        Comparison::Below => order == Some(Less),
        Comparison::AtMost => matches!(order, Some(Less | Equal)),
        Comparison::Above => order == Some(Greater),
        Comparison::AtLeast => matches!(order, Some(Greater | Equal)),
    }
}

pub struct Selection {
    /// Each says whether its value is written as a whole number. Any other is only as fine as a float.
    conditions: Vec<(Column, Comparison, Value, bool)>,
    sort: Column,
    reverse: bool,
    limit: usize,
    rows: Vec<(Value, UnitIndex)>,
}

impl Selection {
    pub fn new(query: &TableQuery, columns: &Columns) -> Result<Self, Invalid> {
        let table = Table::whole(columns);
        let condition = |Condition { column, comparison, value }: &Condition| {
            Ok((
                table.column(column)?,
                *comparison,
                Value::of(value, usize::MAX),
                value.parse::<i128>().is_ok(),
            ))
        };
        Ok(Self {
            conditions: query.conditions.iter().map(condition).collect::<Result<_, Invalid>>()?,
            sort: table.column(query.sort.as_deref().unwrap_or("index"))?,
            reverse: query.reverse,
            limit: query.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX),
            rows: Vec::new(),
        })
    }

    /// Says whether it meets the conditions.
    pub fn offer(&mut self, row: &UnitResult) -> bool {
        let is_met = |(column, comparison, value, is_exact): &(Column, Comparison, Value, bool)| {
            let cell = match Value::of(&column.of(row), usize::MAX) {
                Value::Number(number, _) if !is_exact => Value::Number(number, 0),
                cell => cell,
            };
            holds(*comparison, cell.compare(value))
        };
        let is_picked = self.conditions.iter().all(is_met);
        if is_picked {
            self.rows.push((Value::of(&self.sort.of(row), SORTED_BYTES), row.index));
        }
        if self.rows.len() / 2 > self.limit {
            self.keep_the_first();
        }
        is_picked
    }

    fn keep_the_first(&mut self) {
        self.rows.sort_unstable_by(|(a, index), (b, others)| {
            let order = if self.reverse { b.compare(a) } else { a.compare(b) };
            order.unwrap_or_else(|| a.rank().cmp(&b.rank())).then(index.cmp(others))
        });
        self.rows.truncate(self.limit);
    }

    pub fn finish(mut self) -> Vec<UnitIndex> {
        self.keep_the_first();
        self.rows.into_iter().map(|(_, index)| index).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CELLS: [&str; 9] = [
        "10",
        "",
        "9",
        "NaN",
        "-1e1",
        "abc",
        "10.0",
        "18446744073709551615",
        "18446744073709551614",
    ];

    fn selected(query: &str) -> Vec<&'static str> {
        let pairs = Vec::from_iter(form_urlencoded::parse(query.as_bytes()).into_owned());
        let columns = Columns { params: vec!["x".into()], ..Columns::default() };
        let mut selection =
            Selection::new(&TableQuery::from_pairs(&pairs).unwrap(), &columns).unwrap();
        for (index, cell) in CELLS.into_iter().enumerate() {
            let row = json!({
                "index": index, "params": { "x": cell }, "state": "done", "stdout": "", "stdout_truncated": false,
                "fields": {}, "attempts": 1, "resumes": 0, "clusters": [], "cpu_seconds": 0,
                "usage": { "wall_seconds": 0 }, "job_version": 1, "outputs": [], "failure_files": [],
            });
            selection.offer(&serde_json::from_str(&row.to_string()).unwrap());
        }
        selection.finish().into_iter().map(|index| CELLS[index.0 as usize]).collect()
    }

    #[test]
    fn numbers_compare_as_numbers_and_come_first_both_ways() {
        let [most, next] = [CELLS[7], CELLS[8]];
        assert_eq!(selected("sort=x"), ["-1e1", "9", "10", "10.0", next, most, "NaN", "abc", ""]);
        assert_eq!(
            selected("sort=x&reverse=true"),
            [most, next, "10", "10.0", "9", "-1e1", "abc", "NaN", ""]
        );
        assert_eq!(selected("sort=x&limit=2"), ["-1e1", "9"]);
        assert_eq!(selected("reverse=true&limit=1"), [next]);
        assert_eq!(selected("where=x=10"), ["10", "10.0"]);
        assert_eq!(selected("where=x<=10&where=index>0"), ["9", "-1e1", "10.0"]);
        assert_eq!(selected(&format!("where=x={most}")), [most]);
        assert_eq!(selected("where=x>=1.8446744073709552e19"), [most, next]);
        assert_eq!(selected("where=x>Z"), ["abc"]);
        assert_eq!(selected("where=x!=&where=x!=10&where=index<5"), ["9", "NaN", "-1e1"]);
    }
}
