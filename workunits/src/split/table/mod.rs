//! The `table` splitter: CSV, TSV or JSON Lines, with a unit for each row.

mod cells;
mod doubts;
mod header;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::path::Path;

use self::doubts::Doubts;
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
    lines: Lines,
    /// Absent for JSON Lines.
    header: Option<(Header, Doubts)>,
    format: Format,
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

impl Table {
    /// `wanted`: the variables of the names that the job uses.
    pub fn open(path: &Path, format: Format, wanted: &HashSet<String>) -> Result<Self, Invalid> {
        let open = || Lines::open(path, format.encoding.unwrap_or(Encoding::UTF8), MAX_ROW);
        let mut start = open()?;
        let first = first_line(&mut start)?.unwrap_or_default();
        let (first, mut lines) = (first.trim(), open()?);
        let (names, header): (Vec<_>, _) = if first.starts_with('{') {
            (object(first, start.number)?.into_keys().collect(), None)
        } else if first == "[" || first.starts_with("[{") {
            return Err(invalid!(
                "it is a JSON array; write one object a line, with `jq -c '.[]'`"
            ));
        } else {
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
            let (names, doubts) = (header.names.clone(), Doubts::new(&header, &rows));
            (names.into_iter().filter(|name| !name.is_empty()).collect(), Some((header, doubts)))
        };
        let named = Vec::from_iter(names.iter().map(|it| wanted.contains(&params::variable(it))));
        let is_used = named.iter().map(|&it| it || !named.contains(&true)).collect();
        Ok(Self { names, is_used, lines, header, format })
    }

    /// A value for each name.
    pub fn next_row(&mut self) -> Result<Option<Vec<String>>, Invalid> {
        let row = if self.header.is_some() { self.next_record()? } else { self.next_object()? };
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

    fn next_record(&mut self) -> Result<Option<(usize, Vec<String>)>, Invalid> {
        let Some((header, doubts)) = &mut self.header else { return Ok(None) };
        while let Some(row) = cells::next(&mut self.lines, header.separator)? {
            let is_comment = row.is_comment
                || (row.is_marked && !doubts.is_all_marked && !self.format.every_row);
            match header::misfit(&header.names, &row) {
                // Files that were joined repeat their header.
                _ if row.cells == header.record.cells && self.names.len() > 1 => continue,
                Some(_) if is_comment => continue,
                Some(misfit) => return Err(invalid!("line {}: {misfit}", row.line)),
                None if row.is_comment => continue,
                None if self.format.every_row => {}
                None => doubts.check(&row, header)?,
            }
            let named = header.names.iter().zip(row.cells).filter(|(name, _)| !name.is_empty());
            return Ok(Some((row.line, named.map(|(_, cell)| cell).collect())));
        }
        doubts.if_last.take().map_or(Ok(None), Err)
    }

    fn next_object(&mut self) -> Result<Option<(usize, Vec<String>)>, Invalid> {
        let Some(text) = first_line(&mut self.lines)? else { return Ok(None) };
        let (line, object) = (self.lines.number, object(&text, self.lines.number)?);
        let values = self.names.iter().map(|name| Some(params::as_text(object.get(name)?)));
        match values.collect::<Option<Vec<_>>>().filter(|values| values.len() == object.len()) {
            Some(values) => Ok(Some((line, values))),
            None => Err(invalid!("line {line}: its keys must be {}", self.names.join(", "))),
        }
    }
}
