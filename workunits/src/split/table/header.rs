//! Finds a table's separator and header among its first lines.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::cells::{self, Record, number};
use crate::text::Lines;
use crate::{Invalid, invalid, params};

/// In the order in which they win a tie.
pub const SEPARATORS: [char; 5] = ['\t', ';', ',', '|', ' '];
const SAMPLE_RECORDS: usize = 300;
const MOST_TITLE_LINES: usize = 100;

/// The first records of a file as one separator gives them, and the error that ended them early.
pub struct Sample(char, Vec<Record>, Option<Invalid>);

impl Sample {
    pub fn read(mut lines: Lines, separator: char, from: usize) -> Self {
        let (all, mut fault) =
            (std::iter::from_fn(|| cells::next(&mut lines, separator).transpose()), None);
        let records = all.map_while(|it| it.map_err(|error| fault = Some(error)).ok());
        Self(separator, records.filter(|it| it.line >= from).take(SAMPLE_RECORDS).collect(), fault)
    }
}

pub struct Header {
    pub separator: char,
    pub record: Record,
    /// For each cell of a row. The empty ones are left out.
    pub names: Vec<String>,
    /// Neither a name that the job uses nor a key points to it.
    pub is_a_guess: bool,
}

/// A line that could be the header.
struct Candidate<'a> {
    separator: char,
    above: &'a [Record],
    record: &'a Record,
    below: Vec<&'a Record>,
    names: Vec<String>,
    /// How many of them the job asks for.
    hits: usize,
}

impl<'a> Candidate<'a> {
    fn new(Sample(separator, records, _): &'a Sample, at: usize, wanted: &HashSet<String>) -> Self {
        let (separator, record, mut names) = (*separator, &records[at], records[at].cells.clone());
        let below = Vec::from_iter(records[at + 1..].iter().filter(|it| !it.is_comment));
        // R writes no name, and no separator, above its row names. They are in quotes, or count up.
        let is_quoted = record.starts_with_quote && below.iter().all(|it| it.starts_with_quote);
        let counts_up =
            (1..).zip(&below).all(|(count, row)| row.cells[0] == u32::to_string(&count));
        let has_row_names = (is_quoted || (counts_up && separator == '\t'))
            && below.iter().all(|row| row.cells.len() == names.len() + 1)
            && below.iter().any(|row| row.width() == row.cells.len());
        // NumPy writes the header as a comment, and pandas names an index that it has read back.
        match &*names[0] {
            "#" if separator == ' ' => drop(names.remove(0)),
            _ if has_row_names => names.insert(0, String::new()),
            "Unnamed: 0" => names[0].clear(),
            first => names[0] = first.strip_prefix("# ").unwrap_or(first).to_owned(),
        }
        let hits = names.iter().filter(|name| wanted.contains(&params::variable(name))).count();
        Self { separator, above: &records[..at], record, below, names, hits }
    }

    /// Most rows, and not all, so that a bad row is reported as one.
    fn fits_the_rows(&self) -> bool {
        let fitting = self.below.iter().filter(|row| misfit(&self.names, row).is_none()).count();
        fitting > 0 && 2 * fitting >= self.below.len()
    }

    fn looks_like_names(&self) -> bool {
        let is_uncut = |cell: &String| self.names.len() == 1 && cell.contains(&SEPARATORS[..3]);
        !self.record.filled().any(|cell| number(cell).is_some() || is_uncut(cell))
    }

    /// Any text has spaces, so they part columns only on the word of R, NumPy or the job.
    fn has_a_separator(&self) -> bool {
        let is_marked = self.record.starts_with_quote || self.record.cells[0] == "#";
        let hints = self.hits + usize::from(self.below.iter().all(|row| row.has_a_number()));
        self.separator != ' ' || is_marked || hints > 1
    }

    fn rank(&self) -> impl Ord + use<> {
        let (is_cut, line) = (self.names.len() > 1 && self.has_a_separator(), self.record.line);
        (self.hits, self.looks_like_names(), is_cut, !self.record.is_comment, Reverse(line))
    }

    /// A line above that is not certainly a title: one narrower than any row, one of words over rows
    /// with numbers, or the first line if an empty one follows it.
    fn row_above(&self) -> Option<&Record> {
        let rows = || self.below.iter().filter(|row| misfit(&self.names, row).is_none());
        let least = rows().map(|row| row.filled().count()).min().unwrap_or_default();
        let has_numbers = rows().all(|row| row.has_a_number());
        let stands_apart = matches!(self.above, [only] if only.line + 1 < self.record.line && !only.has_a_number());
        self.above.iter().filter(|it| !stands_apart && (!it.is_comment || self.hits == 0)).find(
            |it| {
                let is_wide = it.filled().count() >= least.min(self.record.filled().count());
                (is_wide && (it.has_a_number() || !has_numbers))
                    || it.filled().all(|it| number(it).is_some())
            },
        )
    }
}

/// What is wrong with a row under these names, if anything. The first column needs no name.
pub fn misfit(names: &[String], row: &Record) -> Option<String> {
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if row.cells.len() < named || row.width() > names.len() {
        return Some(format!("it has {} cells, but the header has {named}", row.cells.len()));
    }
    let mut columns = names.iter().zip(&row.cells).enumerate().skip(1);
    let (column, _) = columns.find(|(_, (name, cell))| name.is_empty() && !cell.is_empty())?;
    Some(format!("column {} has a value, but no name in the header", column + 1))
}

/// The names that the job wants settle most doubts. `line` is the header's, if given. Also gives
/// the first rows.
pub fn find<'a>(
    samples: &'a [Sample],
    wanted: &HashSet<String>,
    line: Option<usize>,
) -> Result<(Header, Vec<&'a Record>), Invalid> {
    let places =
        samples.iter().flat_map(|it| (0..it.1.len().min(MOST_TITLE_LINES)).map(move |at| (it, at)));
    let is_given = samples.len() == 1;
    let is_possible = |it: &Candidate| match line {
        Some(line) => it.record.line == line && (it.fits_the_rows() || is_given),
        None => {
            it.fits_the_rows()
                && (it.hits > 0 || it.looks_like_names())
                && (it.has_a_separator() || is_given)
        }
    };
    let mut all =
        Vec::from_iter(places.map(|(it, at)| Candidate::new(it, at, wanted)).filter(is_possible));
    all.sort_by_cached_key(|it| Reverse(it.rank()));
    let best = all.first().ok_or_else(|| no_header(samples, line))?;
    let is_a_rival = |it: &Candidate| it.rank() == best.rank() && it.separator == ',';
    if best.separator == ';' && best.names.len() > 1 && all.get(1).is_some_and(is_a_rival) {
        return Err(invalid!("both ; and , could part its columns; set `split.separator`"));
    } else if let Some(row) = best.row_above() {
        return Err(invalid!(
            "line {} could be the header, but line {} above it may be a row; move it, or set \
             `split.header_line`",
            best.record.line,
            row.line
        ));
    }
    let Candidate { separator, record, below, names, hits, .. } = all.swap_remove(0);
    let is_a_guess = hits == 0 && line.is_none();
    let shape = |cell: &str| cell.replace(|c: char| c.is_ascii_digit(), "0");
    let is_alike = |(name, cell): (&String, &String)| name != cell && shape(name) == shape(cell);
    if is_a_guess && below.iter().any(|row| names.iter().zip(&row.cells).any(is_alike)) {
        let line = record.line;
        return Err(invalid!(
            "line {line} looks like a row; add a header, or set `split.header_line`"
        ));
    }
    Ok((Header { separator, record: record.clone(), names, is_a_guess }, below))
}

fn no_header(samples: &[Sample], given: Option<usize>) -> Invalid {
    let tables = samples.iter().filter(|it| it.0 != ' ' || samples.len() == 1);
    let widest = tables.max_by_key(|it| it.1.first().map(|first| first.cells.len()));
    let fault = samples.iter().find_map(|it| it.2.clone());
    let cause = match (fault, widest.map_or(&[][..], |it| &it.1), given) {
        (Some(fault), ..) => return fault,
        (_, records, Some(line)) if records.first().is_none_or(|it| it.line != line) => {
            return invalid!("`split.header_line` is {line}, but there is nothing in that line");
        }
        (_, [], _) => return invalid!("it is empty"),
        (_, [_], _) => return invalid!("it has no rows below its header"),
        (_, [first, rest @ ..], _) => rest
            .iter()
            .find_map(|row| Some(format!("line {}: {}", row.line, misfit(&first.cells, row)?)))
            .unwrap_or(format!("line {} does not look like the columns' names", first.line)),
    };
    invalid!(
        "{cause}. It needs a header; `split.header_line` and `split.separator` can point to it"
    )
}
