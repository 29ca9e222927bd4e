//! A job's results as a table: each unit's parameters, outcome and fields side by side, and the
//! query that picks and orders its rows.

use std::str::FromStr;
use std::{fmt, io};

use gleaner_workunits::params::as_text;
use gleaner_workunits::results::{INDEX, OUTCOME, PARAMS_PREFIX, as_cell, is_taken};
use gleaner_workunits::{Invalid, Name, invalid, template};

use crate::jobs::{Columns, UnitResult};

const NAMES_LISTED: usize = 40;
const MAX_CONDITIONS: usize = 100;

type Cell = fn(&UnitResult) -> String;

const OUTCOME_CELLS: [Cell; OUTCOME.len()] = [
    |row| row.state.to_string(),
    |row| or_empty(row.reason.as_ref()),
    |row| or_empty(row.exit_code),
    |row| row.stdout.trim_end_matches(['\r', '\n']).to_owned(),
    |row| row.stdout_truncated.to_string(),
    |row| row.attempts.to_string(),
    |row| row.resumes.to_string(),
    |row| Vec::from_iter(row.clusters.iter().map(Name::as_str)).join(" "),
    |row| row.cpu_seconds.to_string(),
];
pub const RUN_TIME: &str = "wall_seconds";
const USAGE: [(&str, Cell); 3] = [
    (RUN_TIME, |row| row.usage.wall_seconds.to_string()),
    ("peak_memory_bytes", |row| or_empty(row.usage.peak_memory_bytes)),
    ("node", |row| or_empty(row.usage.node.as_ref())),
];

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

#[derive(Debug, Clone)]
pub enum Column {
    Param(String),
    Field(String),
    Own(Cell),
}

impl Column {
    pub fn of(&self, row: &UnitResult) -> String {
        match self {
            Self::Param(name) => or_empty(row.params.get(name)),
            Self::Field(name) => row.fields.get(name).map(|it| as_text(it)).unwrap_or_default(),
            Self::Own(cell) => cell(row),
        }
    }
}

/// Its columns, by name.
#[derive(Debug, Clone)]
pub struct Table(Vec<(String, Column)>);

impl Table {
    /// A name that is taken gets its origin in front, as in `params.state`.
    pub fn new(Columns { params, fields, has_versions }: &Columns) -> Self {
        let mut table = Self(vec![(INDEX.to_owned(), Column::Own(|row| row.index.to_string()))]);
        for name in params {
            let prefix = if is_taken(name) { PARAMS_PREFIX } else { "" };
            table.0.push((format!("{prefix}{name}"), Column::Param(name.clone())));
        }
        table.0.extend(OUTCOME.map(String::from).into_iter().zip(OUTCOME_CELLS.map(Column::Own)));
        fields.iter().for_each(|name| table.add(name, "stdout.", Column::Field(name.clone())));
        if *has_versions {
            table.add("job_version", "job.", Column::Own(|row| row.job_version.to_string()));
        }
        table
    }

    #[must_use]
    pub fn with_usage(mut self) -> Self {
        USAGE.into_iter().for_each(|(name, cell)| self.add(name, "usage.", Column::Own(cell)));
        self
    }

    /// With every column that a query may name.
    pub fn whole(columns: &Columns) -> Self {
        Self::new(&Columns { has_versions: true, ..columns.clone() }).with_usage()
    }

    fn add(&mut self, name: &str, origin: &str, column: Column) {
        let mut name = name.to_owned();
        while self.0.iter().any(|(taken, _)| *taken == name) {
            name.insert_str(0, origin);
        }
        self.0.push((name, column));
    }

    pub fn columns(&self) -> &[(String, Column)] {
        &self.0
    }

    pub fn column(&self, name: &str) -> Result<Column, Invalid> {
        if let Some((_, column)) = self.0.iter().find(|(known, _)| known == name) {
            return Ok(column.clone());
        }
        let names = Vec::from_iter(self.0.iter().map(|(name, _)| name.as_str()));
        let more = if names.len() > NAMES_LISTED { " and more" } else { "" };
        Err(invalid!(
            "the results have no column `{name:.100}`; did you mean `{}`? So far they have {}{more}",
            template::nearest(name, &names).unwrap_or_default(),
            names[..names.len().min(NAMES_LISTED)].join(", ")
        ))
    }

    pub fn write_header(&self, to: impl io::Write) -> io::Result<()> {
        write_record(&Vec::from_iter(self.0.iter().map(|(name, _)| name.clone())), to)
    }

    pub fn write_row(&self, row: &UnitResult, to: impl io::Write) -> io::Result<()> {
        write_record(&Vec::from_iter(self.0.iter().map(|(_, column)| column.of(row))), to)
    }
}

pub(crate) fn write_record(cells: &[String], to: impl io::Write) -> io::Result<()> {
    let mut writer = csv::WriterBuilder::new().buffer_capacity(256).from_writer(to);
    cells.iter().try_for_each(|cell| writer.write_field(as_cell(cell).as_bytes()))?;
    writer.write_record(None::<&[u8]>)?;
    writer.flush()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Comparison {
    Equal,
    Unequal,
    Below,
    AtMost,
    Above,
    AtLeast,
}

/// The longer ones first.
const SIGNS: [(&str, Comparison); 7] = [
    ("==", Comparison::Equal),
    ("!=", Comparison::Unequal),
    ("<=", Comparison::AtMost),
    (">=", Comparison::AtLeast),
    ("=", Comparison::Equal),
    ("<", Comparison::Below),
    (">", Comparison::Above),
];

/// Such as `energy < -40`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Condition {
    pub column: String,
    pub comparison: Comparison,
    pub value: String,
}

fn unquoted(text: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|it| text.strip_prefix(it)?.strip_suffix(it))
}

impl FromStr for Condition {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_quoted = text.trim_start().starts_with('"');
        let split = |(at, _)| {
            let (column, rest): (&str, &str) = text.split_at(at);
            let mut signs = SIGNS.into_iter();
            // A name in quotes may have signs of its own.
            let column = if is_quoted { unquoted(column.trim())? } else { column.trim() };
            signs.find_map(|(sign, it)| Some((column, it, rest.strip_prefix(sign)?.trim())))
        };
        let is_whole = |&(column, comparison, value): &(&str, _, &str)| {
            let may_be_empty = matches!(comparison, Comparison::Equal | Comparison::Unequal);
            !column.is_empty()
                && !value.starts_with(['<', '>'])
                && (may_be_empty || !value.is_empty())
        };
        let (column, comparison, value) =
            text.char_indices().find_map(split).filter(is_whole).ok_or_else(|| {
                invalid!(
                    "{text:?} is no condition; write a column, one of = != < <= > >=, and a value, \
                     in quotes for the shell, as in 'energy<-40'"
                )
            })?;
        let quoted = unquoted(value);
        // Such as `3 and v<20` or `1MiB`, which would be compared as text.
        let is_ordered = !matches!(comparison, Comparison::Equal | Comparison::Unequal);
        let is_nearly_a_number =
            value.trim_start_matches(['-', '+', '.']).starts_with(char::is_numeric)
                && value.parse::<f64>().is_err();
        if quoted.is_none()
            && (value.contains(['<', '>'])
                || value.contains(" and ")
                || (is_ordered && is_nearly_a_number))
        {
            return Err(invalid!(
                "{value:?} is no plain number; give each condition by itself, and numbers with no unit. \
                 To compare it as text, put it in quotes of its own"
            ));
        }
        Ok(Self { column: column.into(), comparison, value: quoted.unwrap_or(value).into() })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { column, comparison, value } = self;
        let sign = SIGNS.iter().rfind(|it| it.1 == *comparison).map_or("", |it| it.0);
        let is_plain = column.trim() == column && !column.contains(['<', '>', '=', '!', '"']);
        let [left, right] =
            [is_plain, value.parse::<f64>().is_ok()].map(|it| if it { "" } else { "\"" });
        write!(f, "{left}{column}{left}{sign}{right}{value}{right}")
    }
}

/// Which rows, and in which order. By default all, by index.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct TableQuery {
    pub sort: Option<String>,
    pub reverse: bool,
    pub conditions: Vec<Condition>,
    pub limit: Option<u64>,
}

impl TableQuery {
    /// From an address's query, which may have other keys too.
    pub fn from_pairs(pairs: &[(String, String)]) -> Result<Self, Invalid> {
        let mut query = Self::default();
        for (key, value) in pairs.iter().filter(|(_, value)| !value.is_empty()) {
            let wrong = |kind| invalid!("`{key}` must be {kind}, not {value:?}");
            match key.as_str() {
                "sort" => query.sort = Some(value.clone()),
                "reverse" => query.reverse = value.parse().map_err(|_| wrong("true or false"))?,
                "where" => query.conditions.push(value.parse()?),
                "limit" => query.limit = Some(value.parse().map_err(|_| wrong("a whole number"))?),
                _ => {}
            }
        }
        match query.conditions.len() > MAX_CONDITIONS {
            true => Err(invalid!("a query may have at most {MAX_CONDITIONS} conditions")),
            false => Ok(query),
        }
    }

    pub fn pairs(&self) -> Vec<(&'static str, String)> {
        let mut pairs = Vec::from_iter(self.sort.clone().map(|column| ("sort", column)));
        pairs.extend(self.reverse.then(|| ("reverse", true.to_string())));
        pairs.extend(self.conditions.iter().map(|it| ("where", it.to_string())));
        pairs.extend(self.limit.map(|limit| ("limit", limit.to_string())));
        pairs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_columns_share_a_name_and_usage_moves_none() {
        let params = ["state", "x"].map(String::from).into();
        let fields = ["x", "=y", "node"].map(String::from).into();
        let mut header = Vec::new();
        let columns = Columns { params, fields, has_versions: false };
        Table::new(&columns).with_usage().write_header(&mut header).unwrap();
        let expected = format!(
            "index,params.state,x,{},stdout.x,'=y,node,wall_seconds,peak_memory_bytes,usage.node\n",
            OUTCOME.join(",")
        );
        assert_eq!(String::from_utf8(header).unwrap(), expected);
    }

    #[test]
    fn a_condition_is_read_as_people_type_it_and_survives_an_address() {
        let cases = [
            ("energy<-40", ("energy", Comparison::Below, "-40")),
            (" T (K) >= 3e2 ", ("T (K)", Comparison::AtLeast, "3e2")),
            ("name == 'a b '", ("name", Comparison::Equal, "a b ")),
            ("stdout=a=b", ("stdout", Comparison::Equal, "a=b")),
            ("\"p<0.05\" = 1", ("p<0.05", Comparison::Equal, "1")),
            ("reason!=", ("reason", Comparison::Unequal, "")),
            ("é='>\"'", ("é", Comparison::Equal, ">\"")),
        ];
        for (text, expected) in cases {
            let condition: Condition = text.parse().unwrap();
            assert_eq!((&*condition.column, condition.comparison, &*condition.value), expected);
            assert_eq!(condition.to_string().parse(), Ok(condition));
        }
        for wrong in ["energy", "<3", "x<", "x=>3", "x<>3", "", "e>3 and v=2", "e=3,v<2", "m>1MiB"]
        {
            assert!(wrong.parse::<Condition>().is_err(), "{wrong}");
        }
    }
}
