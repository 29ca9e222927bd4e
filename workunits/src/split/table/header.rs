//! Finds a table's separator and header among its first lines.

use std::cmp::Reverse;

use super::cells::Record;
use crate::{Invalid, invalid, params};

/// In the order in which they win a tie.
pub const SEPARATORS: [char; 4] = ['\t', ';', ',', ' '];
const MOST_TITLE_LINES: usize = 50;

/// The first records of a file, as one separator gives them.
pub struct Sample {
    pub separator: char,
    pub records: Vec<Record>,
}

#[derive(Debug, Clone)]
pub struct Header {
    pub separator: char,
    pub record: Record,
    /// For each cell of a row. The empty ones are left out.
    pub names: Vec<String>,
    pub notes: Vec<String>,
}

/// A line that could be the header.
struct Candidate<'a> {
    separator: char,
    above: &'a [Record],
    record: &'a Record,
    below: &'a [Record],
    /// How many of its cells the job asks for by name.
    hits: usize,
}

pub fn is_number(cell: &str) -> bool {
    cell.contains(|c: char| c.is_ascii_digit()) && cell.replace(',', ".").parse::<f64>().is_ok()
}

impl Candidate<'_> {
    /// R writes no name, and no separator, above its row names. They are in quotes, or count up.
    fn has_row_names(&self) -> bool {
        let is_longer = |row: &Record| row.cells.len() == self.record.cells.len() + 1;
        let is_quoted =
            self.record.starts_with_quote && self.below.iter().all(|it| it.starts_with_quote);
        let counts_up =
            (1..).zip(self.below).all(|(number, row)| row.cells[0] == u32::to_string(&number));
        (is_quoted || (counts_up && self.separator == '\t'))
            && self.below.iter().all(is_longer)
            && self.below.iter().any(|row| row.width() == row.cells.len())
    }

    fn names(&self) -> Vec<String> {
        let mut names = self.record.cells.clone();
        if self.separator == ' ' && names.first().is_some_and(|first| first == "#") {
            names.remove(0);
        } else if self.has_row_names() {
            names.insert(0, String::new());
        }
        if let Some(first) = names.first_mut() {
            // NumPy writes the header as a comment, and pandas names an index that it has read back.
            *first = first.strip_prefix("# ").unwrap_or(first).to_owned();
            if first == "Unnamed: 0" {
                first.clear();
            }
        }
        names
    }

    /// Most rows, and not all, so that a bad row is reported as one.
    fn fits_the_rows(&self) -> bool {
        let names = self.names();
        let fitting = self.below.iter().filter(|row| misfit(&names, row).is_none()).count();
        fitting > 0 && 2 * fitting >= self.below.len()
    }

    fn is_wide(&self) -> bool {
        self.names().len() > 1
    }

    fn looks_like_names(&self) -> bool {
        let is_uncut = |cell: &String| !self.is_wide() && cell.contains(&SEPARATORS[..3]);
        !self.record.filled().any(|cell| is_number(cell) || is_uncut(cell))
    }

    /// Any text has spaces, so they part columns only as R and NumPy write them, or between numbers.
    fn has_a_separator(&self) -> bool {
        let has_numbers = |row: &Record| row.cells.iter().any(|cell| is_number(cell));
        let is_marked = self.record.starts_with_quote || self.record.cells[0] == "#";
        self.separator != ' ' || is_marked || (self.hits > 0 && self.below.iter().all(has_numbers))
    }

    fn is_possible(&self) -> bool {
        self.fits_the_rows() && (self.hits > 0 || self.looks_like_names())
    }

    fn rank(&self) -> impl Ord + use<> {
        let is_cut = self.is_wide() && (self.separator != ' ' || self.has_a_separator());
        (self.hits, self.looks_like_names(), is_cut, Reverse(self.record.line))
    }

    /// Whether the lines above are more than a title.
    fn is_below_a_table(&self) -> bool {
        let filled = self.record.filled().count();
        let like_rows = self.above.iter().filter(|it| it.filled().count() >= filled).count();
        let of_numbers =
            self.above.iter().filter(|it| it.filled().all(|cell| is_number(cell))).count();
        like_rows > 2 * usize::from(self.hits > 0) || of_numbers > 1
    }

    /// The row below it, if that has words where all later rows have numbers.
    fn second_header(&self) -> Option<&Record> {
        let (next, later) = self.below.split_first().filter(|(_, later)| !later.is_empty())?;
        let has_number =
            |row: &Record, column| row.cells.get(column).is_some_and(|it: &String| is_number(it));
        let has_numbers = |column| later.iter().all(|row| has_number(row, column));
        let is_all_words = !next.filled().any(|cell| is_number(cell));
        let heads_numbers =
            |(column, cell): (usize, &String)| !cell.is_empty() && has_numbers(column);
        (is_all_words && next.cells.iter().enumerate().any(heads_numbers)).then_some(next)
    }

    fn into_header(self, notes: Vec<String>) -> Header {
        Header {
            separator: self.separator,
            record: self.record.clone(),
            names: self.names(),
            notes,
        }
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

fn candidates<'a>(sample: &'a Sample, wanted: &'a [String]) -> impl Iterator<Item = Candidate<'a>> {
    sample.records.iter().enumerate().map(move |(place, record)| {
        let (above, below) = (&sample.records[..place], &sample.records[place + 1..]);
        let found = Candidate { separator: sample.separator, above, record, below, hits: 0 };
        let names: Vec<String> = found.names().iter().map(|name| params::variable(name)).collect();
        let hits = wanted.iter().filter(|name| names.contains(&params::variable(name))).count();
        Candidate { hits, ..found }
    })
}

/// `wanted`: the names that the job uses, which settle most doubts. `line`: the header's, if given.
pub fn find(samples: &[Sample], wanted: &[String], line: Option<usize>) -> Result<Header, Invalid> {
    let all = samples.iter().flat_map(|sample| candidates(sample, wanted));
    let mut possible: Vec<Candidate> = all
        .filter(|it| match line {
            Some(line) => it.record.line == line && (it.fits_the_rows() || samples.len() == 1),
            None => {
                it.above.len() <= MOST_TITLE_LINES
                    && it.is_possible()
                    && (it.has_a_separator() || samples.len() == 1)
            }
        })
        .collect();
    possible.sort_by_cached_key(|it| Reverse(it.rank()));
    let mut possible = possible.into_iter();
    let best = possible.next().ok_or_else(|| no_header(samples, line))?;
    if let Some(rival) = possible.next().filter(|it| it.rank() == best.rank())
        && best.is_wide()
        && (best.separator, rival.separator) == (';', ',')
    {
        return Err(invalid!("both ; and , could part its columns; set `split.separator`"));
    }
    if line.is_some() {
        return Ok(best.into_header(Vec::new()));
    }

    let (line, earlier) =
        (best.record.line, best.above.first().filter(|_| best.is_below_a_table()));
    if let Some(other) = earlier.or(best.second_header().filter(|_| best.hits == 0)) {
        return Err(invalid!(
            "line {line} or line {} could be the header; set `split.header_line`",
            other.line
        ));
    }
    let skipped = (!best.above.is_empty())
        .then(|| format!("line {line} is taken for the header, and the lines above are left out; `split.header_line` can say otherwise"));
    Ok(best.into_header(Vec::from_iter(skipped)))
}

fn no_header(samples: &[Sample], given: Option<usize>) -> Invalid {
    let is_there =
        |line| samples.iter().any(|it| it.records.first().is_some_and(|first| first.line == line));
    if let Some(line) = given.filter(|&line| !is_there(line)) {
        return invalid!("`split.header_line` is {line}, but there is nothing in that line");
    }
    let tables = samples.iter().filter(|it| it.separator != ' ' || samples.len() == 1);
    let widest = tables.max_by_key(|it| it.records.first().map(|first| first.cells.len()));
    let Some([first, rest @ ..]) = widest.map(|it| &it.records[..]) else {
        return invalid!("it is empty");
    };
    let misfit = rest.iter().find_map(|row| Some((row.line, misfit(&first.cells, row)?)));
    let cause = match misfit {
        _ if rest.is_empty() => return invalid!("it has no rows below its header"),
        Some((line, misfit)) => format!("line {line}: {misfit}"),
        None => format!("line {} does not look like the columns' names", first.line),
    };
    invalid!(
        "{cause}. It needs a header; `split.header_line` and `split.separator` can point to it"
    )
}
