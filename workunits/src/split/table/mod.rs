//! The `table` splitter: CSV, TSV or JSON Lines, with a unit for each row.

mod cells;
mod doubts;
mod earlier;
mod header;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::path::Path;

use self::doubts::Doubts;
use self::earlier::Earlier;
use self::header::{Header, SEPARATORS, Sample};
use super::Format;
use crate::params::{self, MAX_ROW, Object};
use crate::text::{Encoding, Lines};
use crate::{Invalid, expression, invalid};

expression!(SPREADSHEET_ERROR = r"^(?:#[\p{Lu}0/]+[!?]|#N/A|#NV|#Н/Д|#{3,}|Err:5\d\d)$");
expression!(
    /// A number that C misreads: with a comma, groups of digits, wide digits or another minus.
    MISREAD = r"^[-+]?(?:\d*,\d+(?:[eE][-+]?\d+)?|\d{1,3}(?:[,'\u{a0}\u{202f}]\d{3})+(?:[.,]\d+)?|\d{1,3}(?:[. ]\d{3})+,\d+)$|^[−–][\d.]|^\(\d+\.\d+\)$|^\d+\.\d+-$|^[-+]?[０-９．]+$"
);

expression!(THOUSANDS = r"^[-+]?[1-9]\d{0,2}(?:\.\d{3})+$");

pub struct Table {
    pub names: Vec<String>,
    /// For each name. A job that names none reads them as variables, so then all are.
    is_used: Vec<bool>,
    rows: Rows,
    format: Format,
}

enum Rows {
    Records(Lines, Header, Doubts),
    Objects(Lines),
    Results(Earlier),
}

fn first_line(lines: &mut Lines) -> Result<Option<String>, Invalid> {
    let mut all = std::iter::from_fn(|| cells::line(lines).transpose());
    all.find(|it| !it.as_ref().is_ok_and(|it| it.trim().is_empty() || it.starts_with('#')))
        .transpose()
}

fn object(line: &str, number: usize) -> Result<Object, Invalid> {
    params::object(line).map_err(|error| {
        invalid!("line {number}, column {}: each line must be one JSON object", error.column())
    })
}

impl Rows {
    /// With the names.
    fn open(
        path: &Path,
        format: Format,
        wanted: &HashSet<String>,
    ) -> Result<(Vec<String>, Self), Invalid> {
        let encoding = format.encoding.unwrap_or(Encoding::UTF8);
        if let Some(results) = Earlier::open(path, encoding, wanted)? {
            return Ok((results.names.clone(), Self::Results(results)));
        }
        let open = || Lines::open(path, encoding, MAX_ROW);
        let mut start = open()?;
        let first = first_line(&mut start)?.unwrap_or_default();
        let (first, mut lines) = (first.trim(), open()?);
        if first.starts_with('{') {
            return Ok((object(first, start.number)?.into_keys().collect(), Self::Objects(lines)));
        } else if first == "[" || first.starts_with("[{") {
            return Err(invalid!(
                "it is a JSON array; write one object a line, with `jq -c '.[]'`"
            ));
        }
        // Excel's way of naming the separator.
        let named = first.strip_prefix("sep=").map(|rest| rest.chars().next().unwrap_or('\t'));
        let from = format.header_line.unwrap_or(named.map_or(0, |_| start.number + 1));
        let separators = format.separator.or(named).map_or(SEPARATORS.to_vec(), |it| vec![it]);
        let samples = separators.into_iter().map(|it| Ok(Sample::read(open()?, it, from)));
        let samples = samples.collect::<Result<Vec<_>, Invalid>>()?;
        let (header, rows) = header::find(&samples, wanted, format.header_line)?;
        while cells::next(&mut lines, header.separator)?
            .is_some_and(|it| it.line < header.record.line)
        {}
        let names = header.names.iter().filter(|name| !name.is_empty()).cloned().collect();
        let doubts = Doubts::new(&header, &rows);
        Ok((names, Self::Records(lines, header, doubts)))
    }
}

impl Table {
    /// `wanted`: the variables of the names that the job uses.
    pub fn open(path: &Path, format: Format, wanted: &HashSet<String>) -> Result<Self, Invalid> {
        let (names, rows) = Rows::open(path, format, wanted)?;
        let named = Vec::from_iter(names.iter().map(|it| wanted.contains(&params::variable(it))));
        let is_used = named.iter().map(|&it| it || !named.contains(&true)).collect();
        Ok(Self { names, is_used, rows, format })
    }

    pub fn is_of_results(&self) -> bool {
        matches!(self.rows, Rows::Results(_))
    }

    /// A value for each name.
    pub fn next_row(&mut self) -> Result<Option<Vec<String>>, Invalid> {
        let row = match &mut self.rows {
            Rows::Records(lines, header, doubts) => {
                next_record(lines, header, doubts, self.format.every_row)?
            }
            Rows::Objects(lines) => next_object(lines, &self.names)?,
            Rows::Results(results) => results.next_row()?,
        };
        let Some((line, mut values)) = row else { return Ok(None) };
        params::check_values(&values).map_err(|error| error.within(format!("line {line}")))?;
        for (value, &is_used) in values.iter_mut().zip(&self.is_used) {
            let comma = self.format.decimal_comma;
            let is_misread =
                || MISREAD.is_match(value) || (comma.is_some() && THOUSANDS.is_match(value));
            if comma == Some(true) && value.contains(',') && cells::number(value).is_some() {
                *value = value.replace(',', ".");
            } else if is_used && comma != Some(false) && is_misread() {
                return Err(invalid!(
                    "line {line}: most programs would misread {value:?}; write plain numbers, with no \
                     separator of thousands. Or set `split.decimal_comma`: true if commas stand for \
                     decimal points, or false to pass all on as typed"
                ));
            } else if is_used && !self.format.every_row && SPREADSHEET_ERROR.is_match(value) {
                return Err(doubts::refusal(line, &format!("has the spreadsheet's error {value}")));
            }
        }
        Ok(Some(values))
    }
}

/// With the line that it starts in.
type Row = (usize, Vec<String>);

fn next_record(
    lines: &mut Lines,
    header: &Header,
    doubts: &mut Doubts,
    every_row: bool,
) -> Result<Option<Row>, Invalid> {
    let is_wide = header.names.iter().filter(|name| !name.is_empty()).nth(1).is_some();
    while let Some(row) = cells::next(lines, header.separator)? {
        let is_comment = row.is_comment || (row.is_marked && !doubts.is_all_marked && !every_row);
        match header::misfit(&header.names, &row) {
            // Files that were joined repeat their header.
            _ if row.cells == header.record.cells && is_wide => continue,
            Some(_) if is_comment => continue,
            Some(misfit) => return Err(invalid!("line {}: {misfit}", row.line)),
            None if row.is_comment => continue,
            None if every_row => {}
            None => doubts.check(&row, header)?,
        }
        let named = header.names.iter().zip(row.cells).filter(|(name, _)| !name.is_empty());
        return Ok(Some((row.line, named.map(|(_, cell)| cell).collect())));
    }
    doubts.if_last.take().map_or(Ok(None), Err)
}

fn next_object(lines: &mut Lines, names: &[String]) -> Result<Option<Row>, Invalid> {
    let Some(text) = first_line(lines)? else { return Ok(None) };
    let (line, object) = (lines.number, object(&text, lines.number)?);
    let values = names.iter().map(|name| Some(params::as_text(object.get(name)?)));
    match values.collect::<Option<Vec<_>>>().filter(|values| values.len() == object.len()) {
        Some(values) => Ok(Some((line, values))),
        None => Err(invalid!("line {line}: its keys must be {}", names.join(", "))),
    }
}
