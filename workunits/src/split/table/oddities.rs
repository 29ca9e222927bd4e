//! Notices the odd value in a column of numbers: a row of units or totals, `#DIV/0!`, `1,250.75`.

const MOST_NOTES: usize = 3;

#[derive(Debug, Clone, Default)]
struct Column {
    numbers: u64,
    others: u64,
    /// The first of the others, with its line.
    first: Option<(usize, String)>,
}

#[derive(Debug, Default)]
pub struct Oddities(Vec<Column>);

impl Oddities {
    pub fn observe(&mut self, line: usize, values: &[String]) {
        self.0.resize_with(values.len(), Column::default);
        for (column, value) in self.0.iter_mut().zip(values) {
            if super::header::is_number(value) {
                column.numbers += 1;
            } else {
                column.others += 1;
                column.first.get_or_insert_with(|| (line, value.chars().take(40).collect()));
            }
        }
    }

    pub fn notes(&self, names: &[String]) -> Vec<String> {
        let of_numbers = self.0.iter().zip(names).filter(|(it, _)| it.numbers >= 2 * it.others);
        let mut odd =
            Vec::from_iter(of_numbers.filter_map(|(it, name)| Some((it.first.as_ref()?, name))));
        odd.sort_by_key(|((line, _), _)| *line);
        odd.dedup_by_key(|((line, _), _)| *line);
        let note = |((line, value), name): (&(usize, String), &String)| {
            format!(
                "line {line}: {name} is {value:?}, in a column of numbers; it is passed on as typed"
            )
        };
        odd.into_iter().take(MOST_NOTES).map(note).collect()
    }
}
