//! Reads an earlier job's results as a table. Their form is known, so nothing is guessed, and the
//! output in them may be of any size and kind.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use crate::params::{self, Object, Params};
use crate::results::{INDEX, OUTCOME, PARAMS_PREFIX, from_cell, is_taken};
use crate::text::{self, Encoding, UNDECODED};
use crate::{Invalid, Size, invalid};

/// A header must lie within this.
const START: Size = Size::mebibytes(1);
/// A spreadsheet may have saved it with another.
const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];
/// Its user may have removed the others.
const LEAST_OUTCOME_COLUMNS: usize = 5;
const JSON_START: &str = r#"{"index":"#;

/// With the line that it starts in, and under the names of the CSV.
struct Row {
    line: usize,
    params: Params,
    others: Params,
}

type Rows = Box<dyn Iterator<Item = Result<Row, Invalid>>>;

pub struct Earlier {
    pub names: Vec<String>,
    rows: Rows,
}

impl Earlier {
    /// Absent for any other table. The names are the index, the parameters, the fields that some
    /// row has, and whatever else is `wanted`.
    pub fn open(
        path: &Path,
        encoding: Encoding,
        wanted: &HashSet<String>,
    ) -> Result<Option<Self>, Invalid> {
        let (Some(rows), Some(all)) = (rows(path, encoding)?, rows(path, encoding)?) else {
            return Ok(None);
        };
        let (mut names, mut all) = (IndexSet::from([INDEX.to_owned()]), all.peekable());
        all.peek().ok_or_else(|| invalid!("it has no rows below its header"))?;
        for row in all {
            let Row { params, others, .. } = row?;
            let is_kept = |(name, value): &(String, String)| {
                wanted.contains(&params::variable(name)) || !(is_taken(name) || value.is_empty())
            };
            names.extend(params.into_keys());
            names.extend(others.into_iter().filter(is_kept).map(|(name, _)| name));
            params::check_count(names.len())?;
        }
        Ok(Some(Self { names: names.into_iter().collect(), rows }))
    }

    pub fn next_row(&mut self) -> Result<Option<(usize, Vec<String>)>, Invalid> {
        let Some(Row { line, params, others }) = self.rows.next().transpose()? else {
            return Ok(None);
        };
        if params.values().any(|value| value.contains(UNDECODED)) {
            return Err(invalid!("line {line} is damaged, or needs `split.encoding`"));
        }
        let value = |name| params.get(name).or(others.get(name)).cloned().unwrap_or_default();
        Ok(Some((line, self.names.iter().map(value).collect())))
    }
}

fn rows(path: &Path, encoding: Encoding) -> Result<Option<Rows>, Invalid> {
    let open = || Ok::<_, Invalid>(BufReader::new(encoding.decode(text::bytes_of(path)?)));
    let mut start = Vec::new();
    open()?.take(START.0).read_until(b'\n', &mut start).map_err(text::unreadable)?;
    let start = String::from_utf8_lossy(&start);
    if start.starts_with(JSON_START)
        && start.contains(r#","params":{"#)
        && start.contains(r#","stdout":""#)
    {
        let lines = (1..).zip(open()?.lines());
        let filled = lines.filter(|(_, text)| !text.as_ref().is_ok_and(|it| it.trim().is_empty()));
        let row = |(line, text): (_, Result<String, _>)| {
            json_row(line, &text.map_err(text::unreadable)?)
                .ok_or_else(|| invalid!("line {line} is no whole row of a job's results"))
        };
        return Ok(Some(Box::new(filled.map(row))));
    }
    for separator in SEPARATORS {
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(separator);
        let header = reader.from_reader(start.as_bytes()).headers().cloned();
        let header = Vec::from_iter(header.iter().flatten().map(|it| from_cell(it).to_owned()));
        let outcome = Vec::from_iter(header.iter().positions(|it| OUTCOME.contains(&it.as_str())));
        if outcome.len() >= LEAST_OUTCOME_COLUMNS && header.iter().any(|name| name == INDEX) {
            let outcome = outcome[0];
            let records = reader.from_reader(open()?).into_records();
            let row = move |record| csv_row(&header, outcome, record).transpose();
            return Ok(Some(Box::new(records.filter_map(row))));
        }
    }
    Ok(None)
}

/// `outcome` is the first column after the parameters. Absent for an empty row or a second header.
fn csv_row(
    header: &[String],
    outcome: usize,
    record: csv::Result<csv::StringRecord>,
) -> Result<Option<Row>, Invalid> {
    let line = |place: Option<&csv::Position>| place.map_or(0, |it| it.line() as usize);
    let record = record.map_err(|error| match error.kind() {
        csv::ErrorKind::UnequalLengths { pos, len, expected_len } => {
            invalid!(
                "line {}: it has {len} cells, but the header has {expected_len}",
                line(pos.as_ref())
            )
        }
        _ => invalid!("cannot read it: {error}"),
    })?;
    let cells = Vec::from_iter(record.iter().map(from_cell));
    if cells == header || cells.iter().all(|cell| cell.is_empty()) {
        return Ok(None);
    }
    let line = line(record.position());
    let (mut params, mut others) = (Params::new(), Params::new());
    for (column, (name, cell)) in
        header.iter().zip(cells).enumerate().filter(|it| !it.1.0.is_empty())
    {
        let own = name.strip_prefix(PARAMS_PREFIX).filter(|it| is_taken(it)).unwrap_or(name);
        let side = if column < outcome && name != INDEX { &mut params } else { &mut others };
        side.insert(own.to_owned(), cell.to_owned());
    }
    if others.get(INDEX).is_none_or(|index| index.parse::<i64>().is_err()) {
        return Err(invalid!("line {line} has no unit's index, so it is none of a job's results"));
    }
    Ok(Some(Row { line, params, others }))
}

fn json_row(line: usize, text: &str) -> Option<Row> {
    let texts = |object: Object| -> Params {
        IndexMap::from_iter(object.into_iter().map(|(name, it)| (name, params::as_text(&it))))
    };
    let mut others = texts(params::object(text).ok()?);
    let [params, fields] =
        ["params", "fields"].map(|key| params::object(others.get(key)?).ok().map(texts));
    let stdout = others.get_mut("stdout")?;
    stdout.truncate(stdout.trim_end_matches(['\r', '\n']).len());
    others.retain(|name, _| is_taken(name));
    for (name, value) in fields? {
        others.entry(name).or_insert(value);
    }
    Some(Row { line, params: params?, others })
}
