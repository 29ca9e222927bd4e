//! The `table` splitter: CSV, TSV or JSON Lines, with a unit for each row.

mod cells;
mod header;
mod oddities;
#[cfg(test)]
mod tests;

use std::path::Path;

use self::header::{Header, SEPARATORS, Sample};
use self::oddities::Oddities;
use crate::params::{self, MAX_ROW, Object};
use crate::text::{self, Encoding, Guess, Lines};
use crate::{Invalid, invalid};

const SAMPLE_RECORDS: usize = 200;

/// The keys that settle what a file leaves in doubt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Format {
    pub encoding: Option<Encoding>,
    pub separator: Option<char>,
    pub header_line: Option<usize>,
    pub decimal_comma: Option<bool>,
}

pub struct Table {
    pub names: Vec<String>,
    notes: Vec<String>,
    oddities: Oddities,
    has_long_cell: bool,
    lines: Lines,
    /// Absent for JSON Lines.
    header: Option<Header>,
    encoding: Encoding,
    decimal_comma: Option<bool>,
}

fn first_line(lines: &mut Lines) -> Result<Option<String>, Invalid> {
    while let Some(line) = lines.read()? {
        if !line.trim().is_empty() {
            return Ok(Some(line));
        }
    }
    Ok(None)
}

fn encoding_of(path: &Path) -> Result<Encoding, Invalid> {
    match text::guess(text::bytes_of(path)?).map_err(text::unreadable)? {
        Guess::Known(encoding) => Ok(encoding),
        Guess::Doubtful(line) => Err(invalid!(
            "line {line} is not UTF-8, and its encoding cannot be told; \
             set `split.encoding`, to \"cp1251\" or \"cp1252\" for example"
        )),
    }
}

fn object(line: &str, number: usize) -> Result<Object, Invalid> {
    serde_json::from_str(line).map_err(|error| {
        invalid!("line {number}, column {}: each line must be one JSON object", error.column())
    })
}

/// Also gives the error that ended it early, which may be the real reason for finding no header.
fn sample(mut lines: Lines, separator: char, from: usize) -> (Sample, Option<Invalid>) {
    let mut sample = Sample { separator, records: Vec::new() };
    while sample.records.len() < SAMPLE_RECORDS {
        match cells::next(&mut lines, separator) {
            Ok(Some(record)) => sample.records.extend((record.line >= from).then_some(record)),
            Ok(None) => break,
            Err(error) => return (sample, Some(error)),
        }
    }
    (sample, None)
}

impl Table {
    /// `wanted`: the names that the job uses.
    pub fn open(path: &Path, format: Format, wanted: &[String]) -> Result<Self, Invalid> {
        let encoding = format.encoding.map_or_else(|| encoding_of(path), Ok)?;
        let open = || Lines::open(path, encoding, MAX_ROW);
        let mut notes =
            Vec::from_iter((format.encoding.is_none() && encoding.is_single_byte()).then(|| {
                format!("it is read as {encoding}; if that is wrong, set `split.encoding`")
            }));
        let mut start = open()?;
        let first = first_line(&mut start)?.ok_or_else(|| invalid!("it is empty"))?;
        let (first, mut lines) = (first.trim(), open()?);
        let (names, header) = if first.starts_with('{') {
            (object(first, start.number)?.into_keys().collect(), None)
        } else if first == "[" || first.starts_with("[{") {
            return Err(invalid!(
                "it is a JSON array; write one object a line, as `jq -c '.[]'` does"
            ));
        } else {
            // Excel's way of naming the separator.
            let named = first.strip_prefix("sep=").map(|rest| rest.chars().next().unwrap_or('\t'));
            let from = format.header_line.unwrap_or(named.map_or(0, |_| start.number + 1));
            let (mut samples, mut fault) = (Vec::new(), None);
            for separator in format.separator.or(named).map_or(SEPARATORS.to_vec(), |it| vec![it]) {
                let (sample, error) = sample(open()?, separator, from);
                samples.push(sample);
                fault = fault.or(error);
            }
            let header = header::find(&samples, wanted, format.header_line);
            let mut header = header.map_err(|error| fault.unwrap_or(error))?;
            while cells::next(&mut lines, header.separator)?
                .is_some_and(|record| record.line < header.record.line)
            {}
            notes.append(&mut header.notes);
            (header.names.iter().filter(|name| !name.is_empty()).cloned().collect(), Some(header))
        };
        let (oddities, decimal_comma) = (Oddities::default(), format.decimal_comma);
        Ok(Self {
            names,
            notes,
            oddities,
            has_long_cell: false,
            lines,
            header,
            encoding,
            decimal_comma,
        })
    }

    /// What was guessed or looks wrong in the rows so far, in words for the user.
    pub fn notes(&self) -> Vec<String> {
        [self.notes.clone(), self.oddities.notes(&self.names)].concat()
    }

    /// A value for each name.
    pub fn next_row(&mut self) -> Result<Option<Vec<String>>, Invalid> {
        let row = if self.header.is_some() { self.next_record()? } else { self.next_object()? };
        let Some((line, mut values)) = row else { return Ok(None) };
        params::check_values(&values).map_err(|error| error.within(format!("line {line}")))?;
        if values.iter().any(|value| value.contains('\u{fffd}')) {
            return Err(invalid!("line {line} is damaged, or is not {}", self.encoding));
        }
        self.oddities.observe(line, &values);
        let has_comma = |value: &&mut String| value.contains(',') && header::is_number(value);
        for value in values.iter_mut().filter(has_comma) {
            match self.decimal_comma {
                Some(true) => *value = value.replace(',', "."),
                Some(false) => {}
                None => {
                    self.decimal_comma = Some(false);
                    self.notes.push(format!(
                        "line {line}: {value} is passed on as typed; set `split.decimal_comma` to \
                         true if the program needs {}, or else to false",
                        value.replace(',', ".")
                    ));
                }
            }
        }
        Ok(Some(values))
    }

    fn next_record(&mut self) -> Result<Option<(usize, Vec<String>)>, Invalid> {
        while let Some(header) = &self.header
            && let Some(row) = cells::next(&mut self.lines, header.separator)?
        {
            // Files that were joined repeat their header.
            if row.cells == header.record.cells {
                continue;
            }
            if let Some(misfit) = header::misfit(&header.names, &row) {
                return Err(invalid!("line {}: {misfit}", row.line));
            }
            let is_rows = |cell: &String| cell.contains('\n') && cell.contains(header.separator);
            if row.cells.iter().any(is_rows) && !std::mem::replace(&mut self.has_long_cell, true) {
                self.notes
                    .push(format!("line {}: a value in quotes runs over several lines", row.line));
            }
            let named = header.names.iter().zip(row.cells).filter(|(name, _)| !name.is_empty());
            return Ok(Some((row.line, named.map(|(_, cell)| cell).collect())));
        }
        Ok(None)
    }

    fn next_object(&mut self) -> Result<Option<(usize, Vec<String>)>, Invalid> {
        let Some(text) = first_line(&mut self.lines)? else { return Ok(None) };
        let line = self.lines.number;
        let object = object(&text, line)?;
        let values = self.names.iter().map(|name| Some(params::as_text(object.get(name)?)));
        match values.collect::<Option<Vec<_>>>().filter(|values| values.len() == object.len()) {
            Some(values) => Ok(Some((line, values))),
            None => Err(invalid!("line {line}: its keys must be {}", self.names.join(", "))),
        }
    }
}
