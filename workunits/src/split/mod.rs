//! The rules that split a job into units.

mod branching;
mod cover;
pub mod cubes;
mod grid;
mod summary;
mod table;
#[cfg(test)]
mod tests;
mod weights;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::branching::Branching;
pub use self::cubes::Cubes;
pub use self::grid::Grid;
pub use self::summary::{Listed, MAX_LISTED, OwnFile, Source, SplitSummary, each_unit, summarise};
use crate::params::Params;
use crate::range::Range;
use crate::text::Encoding;
use crate::{Invalid, UnitIndex, invalid, is_default};

/// The parameter that `each_file` gives.
pub const FILE: &str = "file";
const LINE: &str = "line";
const REPEAT: &str = "repeat";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Keys<F>", into = "Keys<F>", bound(serialize = "F: Clone + Serialize"))]
pub enum Split<F> {
    Range(Range),
    Table(F, Format),
    Grid(Grid),
    EachFile(F),
    Lines(F, Option<Encoding>),
    Cubes(Cubes<F>),
    /// Units are added through the API.
    Open,
    /// Each unit of another rule, so many times in a row.
    Repeated(Box<Self>, u32),
}

/// The keys that settle what a table leaves in doubt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Format {
    pub encoding: Option<Encoding>,
    pub separator: Option<char>,
    pub header_line: Option<usize>,
    pub decimal_comma: Option<bool>,
    pub every_row: bool,
}

/// Whether a splitter's key names one file, or many that travel as a bundle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    OneFile,
    Bundle,
}

impl<F> Split<F> {
    /// Less any `repeat`.
    pub fn rule(&self) -> &Self {
        if let Self::Repeated(rule, _) = self { rule } else { self }
    }

    /// The same rule, with each file replaced. `change` also gets the file's key.
    pub fn with_files<G, E>(
        &self,
        mut change: impl FnMut(&'static str, Holds, &F) -> Result<G, E>,
    ) -> Result<Split<G>, E> {
        let rule = match self.rule() {
            Self::Range(range) => Split::Range(range.clone()),
            Self::Grid(grid) => Split::Grid(grid.clone()),
            Self::Open | Self::Repeated(..) => Split::Open,
            Self::Lines(file, encoding) => {
                Split::Lines(change("split.lines", Holds::OneFile, file)?, *encoding)
            }
            Self::Table(file, format) => {
                Split::Table(change("split.table", Holds::OneFile, file)?, *format)
            }
            Self::EachFile(files) => {
                Split::EachFile(change("split.each_file", Holds::Bundle, files)?)
            }
            Self::Cubes(cubes) => Split::Cubes(Cubes {
                cnf: change("split.cubes.cnf", Holds::OneFile, &cubes.cnf)?,
                variables: cubes.variables.clone(),
                file: (cubes.file.as_ref())
                    .map(|file| change("split.cubes.file", Holds::OneFile, file))
                    .transpose()?,
                partial: cubes.partial,
                resplit_after: cubes.resplit_after,
                resplit_depth: cubes.resplit_depth,
            }),
        };
        Ok(if let Self::Repeated(_, times) = self {
            Split::Repeated(rule.into(), *times)
        } else {
            rule
        })
    }

    pub fn files(&self) -> Vec<&F> {
        match self {
            Self::Range(_) | Self::Grid(_) | Self::Open => Vec::new(),
            Self::Table(file, _) | Self::EachFile(file) | Self::Lines(file, _) => vec![file],
            Self::Repeated(rule, _) => rule.files(),
            Self::Cubes(Cubes { cnf, file, .. }) => [cnf].into_iter().chain(file).collect(),
        }
    }

    /// The file that has a line for each unit.
    pub fn list(&self) -> Option<&F> {
        match self.rule() {
            Self::Table(file, _) | Self::Lines(file, _) => Some(file),
            _ => self.cubes()?.file.as_ref(),
        }
    }

    pub fn cubes(&self) -> Option<&Cubes<F>> {
        if let Self::Cubes(cubes) = self.rule() { Some(cubes) } else { None }
    }

    pub fn each_file(&self) -> Option<&F> {
        if let Self::EachFile(files) = self.rule() { Some(files) } else { None }
    }

    pub fn formula(&self) -> Option<&F> {
        self.cubes().map(|cubes| &cubes.cnf)
    }

    /// Whether its units must be stored one by one, since they cannot be [`Self::computed`].
    pub fn is_listed(&self) -> bool {
        !matches!(self, Self::Range(_) | Self::Grid(_) | Self::Cubes(Cubes { file: None, .. }))
    }

    /// A unit's parameters. `variables` are those that the [`SplitSummary`] chose.
    pub fn computed(&self, variables: &[u32], UnitIndex(position): UnitIndex) -> Params {
        match self {
            Self::Grid(grid) => grid.at(position),
            Self::Cubes(_) => {
                [(cubes::CUBE.to_owned(), cubes::cube_at(variables, position))].into()
            }
            _ => Params::new(),
        }
    }

    /// The units from `position` on, of `total`.
    pub fn indices(&self, position: i64, total: i64) -> Box<dyn Iterator<Item = UnitIndex> + '_> {
        match self {
            Self::Range(range) => Box::new(range.starting_at(position)),
            _ => Box::new((position..total).map(UnitIndex)),
        }
    }

    /// Absent if the job has no such unit.
    pub fn position(&self, index: UnitIndex, total: i64) -> Option<i64> {
        match self {
            Self::Range(range) => range.position(index),
            _ => (0..total).contains(&index.0).then_some(index.0),
        }
    }
}

/// The `[split]` table as it is written.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Split)]
pub struct Keys<F> {
    range: Option<Range>,
    table: Option<F>,
    /// For each parameter, a list of values or a range.
    #[schema(value_type = Option<Object>)]
    grid: Option<Grid>,
    each_file: Option<F>,
    #[serde(default = "Option::default", skip_serializing_if = "Option::is_none")]
    lines: Option<F>,
    cubes: Option<Cubes<F>>,
    open: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    repeat: Option<u32>,
    encoding: Option<Encoding>,
    separator: Option<char>,
    header_line: Option<usize>,
    decimal_comma: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    every_row: bool,
}

impl<F> TryFrom<Keys<F>> for Split<F> {
    type Error = Invalid;
    fn try_from(keys: Keys<F>) -> Result<Self, Invalid> {
        let Keys { encoding, separator, header_line, decimal_comma, every_row, .. } = keys;
        let format = Format { encoding, separator, header_line, decimal_comma, every_row };
        let rules = [
            keys.range.map(Self::Range),
            keys.table.map(|file| Self::Table(file, format)),
            keys.grid.map(Self::Grid),
            keys.each_file.map(Self::EachFile),
            keys.lines.map(|file| Self::Lines(file, encoding)),
            keys.cubes.map(Self::Cubes),
            keys.open.filter(|&open| open).map(|_| Self::Open),
        ];
        let Ok([rule]) = <[Self; 1]>::try_from(Vec::from_iter(rules.into_iter().flatten())) else {
            return Err(invalid!(
                "[split] needs exactly one of `range`, `table`, `grid`, `each_file`, `lines`, `cubes` and `open`"
            ));
        };
        match &rule {
            Self::Table(..) => {}
            Self::Lines(..) if format == (Format { encoding, ..Format::default() }) => {}
            _ if format != Format::default() => {
                return Err(invalid!("[split] has a key that only goes with `table`"));
            }
            Self::Grid(grid) => grid.check().map_err(|error| error.within("split.grid"))?,
            Self::Cubes(cubes) => cubes.check()?,
            _ => {}
        }
        match (keys.repeat, &rule) {
            (None, _) => Ok(rule),
            (Some(0), _) => Err(invalid!("`split.repeat` must be at least 1")),
            (_, Self::Open) => {
                Err(invalid!("`repeat` does not go with `open`; add each unit again"))
            }
            (_, Self::Cubes(Cubes { resplit_after: Some(_), .. })) => {
                Err(invalid!("`repeat` does not go with `resplit_after`"))
            }
            (Some(times), _) => Ok(Self::Repeated(rule.into(), times)),
        }
    }
}

impl<F> From<Split<F>> for Keys<F> {
    fn from(split: Split<F>) -> Self {
        let format = if let Split::Table(_, format) = split { format } else { Format::default() };
        let Format { encoding, separator, header_line, decimal_comma, every_row } = format;
        let (range, table, grid, each_file, lines, cubes, open, repeat) = Default::default();
        let none = Self {
            range,
            table,
            grid,
            each_file,
            lines,
            cubes,
            open,
            repeat,
            encoding,
            separator,
            header_line,
            decimal_comma,
            every_row,
        };
        match split {
            Split::Range(range) => Self { range: Some(range), ..none },
            Split::Table(file, _) => Self { table: Some(file), ..none },
            Split::Grid(grid) => Self { grid: Some(grid), ..none },
            Split::EachFile(files) => Self { each_file: Some(files), ..none },
            Split::Cubes(cubes) => Self { cubes: Some(cubes), ..none },
            Split::Lines(file, encoding) => Self { lines: Some(file), encoding, ..none },
            Split::Open => Self { open: Some(true), ..none },
            Split::Repeated(rule, times) => Self { repeat: Some(times), ..(*rule).into() },
        }
    }
}
