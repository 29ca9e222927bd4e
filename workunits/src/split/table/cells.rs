//! Cuts lines into cells. The `csv` crate cannot do this job: it takes a quote that is never closed
//! without a word, bounds no row, and trims inside quotes but not around them.

use crate::params::MAX_ROW;
use crate::text::Lines;
use crate::{Invalid, invalid};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    /// Where it starts.
    pub line: usize,
    pub cells: Vec<String>,
    pub starts_with_quote: bool,
}

impl Record {
    /// Less the empty cells at its end.
    pub fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    pub fn filled(&self) -> impl Iterator<Item = &String> {
        self.cells.iter().filter(|cell| !cell.is_empty())
    }
}

/// The next record that has anything in it. With a space as the separator, several count as one.
pub fn next(lines: &mut Lines, separator: char) -> Result<Option<Record>, Invalid> {
    while let Some(mut text) = lines.read()? {
        let line = lines.number;
        let cells = loop {
            match cut(&text, separator) {
                Some(cells) => break cells,
                None => match lines.read()?.filter(|_| text.len() as u64 <= MAX_ROW.0) {
                    Some(more) => text += &format!("\n{more}"),
                    None => return Err(invalid!("line {line}: a quote is never closed")),
                },
            }
        };
        let record = Record { line, cells, starts_with_quote: text.starts_with('"') };
        if record.width() > 0 {
            return Ok(Some(record));
        }
    }
    Ok(None)
}

/// `None` if the text ends inside quotes.
fn cut(text: &str, separator: char) -> Option<Vec<String>> {
    let is_padding = |c: char| c.is_whitespace() && c != separator;
    let (mut cells, mut rest) = (Vec::new(), if separator == ' ' { text.trim() } else { text });
    loop {
        rest = rest.trim_start_matches(|c| is_padding(c) || (c == ' ' && separator == ' '));
        let quoted = if rest.starts_with('"') { closing_quote(rest)? + 1 } else { 0 };
        let end = rest[quoted..].find(separator).map_or(rest.len(), |length| quoted + length);
        let cell = rest[..end].trim_end_matches(is_padding);
        cells.push(match quoted {
            1.. if quoted == cell.len() => cell[1..quoted - 1].replace("\"\"", "\""),
            // A stray quote has swallowed rows, up to the next one.
            _ if cell.contains('\n') => return None,
            _ => cell.to_owned(),
        });
        match rest[end..].strip_prefix(separator) {
            Some(more) => rest = more,
            None => return Some(cells),
        }
    }
}

fn closing_quote(text: &str) -> Option<usize> {
    let mut from = 1;
    loop {
        let at = from + text[from..].find('"')?;
        if !text[at + 1..].starts_with('"') {
            return Some(at);
        }
        from = at + 2;
    }
}
