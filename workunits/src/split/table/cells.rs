//! Cuts lines into cells. The `csv` crate cannot do this job: it takes a quote that is never closed
//! without a word, bounds no row, and trims inside quotes but not around them.

use crate::params::MAX_ROW;
use crate::text::Lines;
use crate::{Invalid, invalid};

#[derive(Clone)]
pub struct Record {
    /// Where it starts.
    pub line: usize,
    pub cells: Vec<String>,
    pub starts_with_quote: bool,
    /// It starts with `#`. A comment has a space after that.
    pub is_marked: bool,
    pub is_comment: bool,
}

pub fn number(cell: &str) -> Option<f64> {
    cell.contains(|c: char| c.is_ascii_digit()).then(|| cell.replace(',', ".").parse().ok())?
}

pub fn line(lines: &mut Lines) -> Result<Option<String>, Invalid> {
    lines.read_strictly("set `split.encoding`, to \"cp1252\" or \"utf-16\" for example")
}

impl Record {
    /// Less the empty cells at its end.
    pub fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    pub fn filled(&self) -> impl Iterator<Item = &String> {
        self.cells.iter().filter(|cell| !cell.is_empty())
    }

    pub fn has_a_number(&self) -> bool {
        self.cells.iter().any(|cell| number(cell).is_some())
    }
}

/// The next record that has anything in it. With a space as the separator, several count as one.
pub fn next(lines: &mut Lines, separator: char) -> Result<Option<Record>, Invalid> {
    while let Some(mut text) = line(lines)? {
        let (first, is_marked) = (lines.number, text.starts_with('#'));
        let is_comment = is_marked && text.trim_start_matches('#').starts_with(' ');
        let cells = loop {
            match cut(&text, separator) {
                Some(cells)
                    if cells.iter().any(|it| it.starts_with('"') && it.contains("\\\"")) =>
                {
                    return Err(invalid!(
                        "line {first}: write a quote inside quotes as \"\", not \\\""
                    ));
                }
                Some(cells) => break cells,
                None if is_comment => break vec![text.clone()],
                None => loop {
                    let more = line(lines)?.filter(|_| text.len() as u64 <= MAX_ROW.0);
                    let more =
                        more.ok_or_else(|| invalid!("line {first}: a quote is never closed"))?;
                    text += &format!("\n{more}");
                    if more.replace("\"\"", "").contains('"') {
                        break;
                    }
                },
            }
        };
        let starts_with_quote = text.starts_with('"');
        let record = Record { line: first, cells, starts_with_quote, is_marked, is_comment };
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
