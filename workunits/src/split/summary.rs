//! Reads a splitter's files through. `submit` does so to find mistakes early, and the server to
//! store the units.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use super::table::Table;
use super::{Cubes, FILE, LINE, REPEAT, Split, cubes};
use crate::files::InnerPath;
use crate::job::Job;
use crate::params::{self, MAX_ROW, Params};
use crate::results::INDEX;
use crate::text::{Encoding, Lines};
use crate::{Invalid, UnitIndex, bundle, invalid, text};

/// The most units of a job whose units are stored one by one.
pub const MAX_LISTED: i64 = 100_000_000;

#[derive(Debug, Clone)]
pub struct Source {
    /// What messages call it.
    pub name: String,
    pub path: PathBuf,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SplitSummary {
    pub units: i64,
    pub names: Vec<String>,
    /// Those that cubes fix.
    pub variables: Vec<u32>,
    pub space: Option<cubes::Space>,
    pub warnings: Vec<String>,
}

/// A unit that cannot be computed from its position.
pub struct Listed<'a> {
    /// One for each name.
    pub values: Vec<String>,
    pub file: OwnFile<'a>,
}

/// What `each_file` gives a unit.
pub enum OwnFile<'a> {
    None,
    New {
        path: InnerPath,
        executable: bool,
        content: &'a mut dyn Read,
    },
    /// That of the unit before.
    Same,
}

fn row<'a>(values: Vec<String>) -> Listed<'a> {
    Listed { values, file: OwnFile::None }
}

impl Source {
    fn blame(&self) -> impl Fn(Invalid) -> Invalid {
        |error| error.within(&self.name)
    }
}

/// `split` is the job's, with its files found.
pub fn summarise<F>(
    job: &Job<F>,
    split: &Split<Source>,
    mut keep: impl FnMut(Listed) -> Result<(), Invalid>,
) -> Result<SplitSummary, Invalid> {
    let mut listed = 0;
    let keep = &mut |unit: Listed| {
        listed += 1;
        check_count(listed).and_then(|()| keep(unit))
    };
    let (mut summary, are_results) = read(job, split, keep)?;
    summary.units += listed;
    if let Some(source) = split.files().last().filter(|_| summary.units == 0) {
        return Err(invalid!("{}: it gives no units", source.name));
    } else if !matches!(split, Split::Open) {
        summary.warnings.extend(job.check_columns(&summary.names, are_results)?);
    }
    Ok(summary)
}

/// Reads the files once more, now that their `summary` is known.
pub fn each_unit<F>(
    job: &Job<F>,
    (split, summary): (&Split<Source>, &SplitSummary),
    most_computed: usize,
    mut visit: impl FnMut(UnitIndex, Params) -> Result<(), Invalid>,
) -> Result<(), Invalid> {
    let mut indices = split.indices(0, summary.units);
    if !split.is_listed() {
        return indices
            .take(most_computed)
            .try_for_each(|it| visit(it, split.computed(&summary.variables, it)));
    }
    let mut fault = None;
    let each = &mut |Listed { values, .. }: Listed| {
        let params = summary.names.iter().cloned().zip(values).collect();
        visit(indices.next().unwrap_or(UnitIndex(0)), params)
            .inspect_err(|it| fault = Some(it.clone()))
    };
    // Such a fault is the job's, and not that of the file which the reader would name.
    read(job, split, each).map(drop).map_err(|error| fault.unwrap_or(error))
}

fn check_count(units: i64) -> Result<(), Invalid> {
    match units > MAX_LISTED {
        true => Err(invalid!(
            "it has over {MAX_LISTED} units; only a plain range or grid may have more"
        )),
        false => Ok(()),
    }
}

type Keep<'a> = &'a mut dyn FnMut(Listed) -> Result<(), Invalid>;

/// Leaves the listed units uncounted. Also says whether `{index}` is one of its parameters.
fn read<F>(
    job: &Job<F>,
    split: &Split<Source>,
    keep: Keep,
) -> Result<(SplitSummary, bool), Invalid> {
    let (mut summary, mut are_results) = (SplitSummary::default(), false);
    match split {
        Split::Open => {}
        Split::Repeated(rule, times) => return read_repeated(job, rule, *times, keep),
        Split::Lines(source, encoding) => {
            summary.names = vec![LINE.to_owned()];
            read_lines(source, encoding.unwrap_or(Encoding::UTF8), keep).map_err(source.blame())?;
        }
        Split::Range(range) => summary.units = range.count(),
        Split::Grid(grid) => (summary.units, summary.names) = (grid.count(), grid.names()),
        Split::Table(source, format) => {
            let table = Table::open(&source.path, *format, &job.variables_wanted());
            let mut table = table.map_err(source.blame())?;
            are_results = table.is_of_results();
            let repeat = matches!(job.split, Split::Repeated(..)).then(|| REPEAT.to_owned());
            let names = Vec::from_iter(table.names.iter().cloned().chain(repeat));
            job.check_columns(&names, are_results)?;
            while let Some(values) = table.next_row().map_err(source.blame())? {
                keep(row(values)).map_err(source.blame())?;
            }
            summary.names = table.names;
        }
        Split::EachFile(source) => {
            summary.names = vec![FILE.to_owned()];
            let file = File::open(&source.path).map_err(text::unreadable);
            let each = |path: InnerPath, executable, content: &mut dyn Read| {
                let values = vec![path.to_string()];
                keep(Listed { values, file: OwnFile::New { path, executable, content } })
            };
            file.and_then(|file| bundle::each_file(file, each)).map_err(source.blame())?;
        }
        Split::Cubes(Cubes { cnf, variables, file, partial, .. }) => {
            summary.names = vec![cubes::CUBE.to_owned()];
            if let Some(variables) = variables {
                let (variables, space) = variables.choose(&cnf.path).map_err(cnf.blame())?;
                (summary.variables, summary.space) = (variables, Some(space));
                summary.units = 1 << summary.variables.len();
            }
            if let Some(file) = file {
                let formula = cubes::Formula::read(&cnf.path).map_err(cnf.blame())?;
                let each = |cube| keep(row(vec![cube]));
                let space = cubes::read_file(&file.path, &formula, *partial, each);
                summary.space = Some(space.map_err(file.blame())?);
            }
        }
    }
    Ok((summary, are_results))
}

fn read_lines(source: &Source, encoding: Encoding, keep: Keep) -> Result<(), Invalid> {
    let mut lines = Lines::open(&source.path, encoding, MAX_ROW)?;
    while let Some(line) = lines.read_strictly("save it as UTF-8, or set `split.encoding`")? {
        if !line.trim().is_empty() {
            keep(row(vec![line.trim().to_owned()]))?;
        }
    }
    Ok(())
}

fn read_repeated<F>(
    job: &Job<F>,
    rule: &Split<Source>,
    times: u32,
    keep: Keep,
) -> Result<(SplitSummary, bool), Invalid> {
    check_count(times.into())?;
    let repeat = &mut |Listed { values, mut file }: Listed| {
        params::check_values(&values)?;
        (1..=times).try_for_each(|number| {
            let next = if matches!(file, OwnFile::None) { OwnFile::None } else { OwnFile::Same };
            let values = [&values[..], &[number.to_string()]].concat();
            keep(Listed { values, file: std::mem::replace(&mut file, next) })
        })
    };
    let (mut summary, are_results) = read(job, rule, repeat)?;
    check_count(summary.units.saturating_mul(times.into()))?;
    let is_a_range = matches!(rule, Split::Range(_));
    for index in rule.indices(0, std::mem::take(&mut summary.units)) {
        let values = rule.computed(&summary.variables, index).into_values();
        repeat(row(values.chain(is_a_range.then(|| index.to_string())).collect()))?;
    }
    summary.names.extend(is_a_range.then_some(INDEX).into_iter().chain([REPEAT]).map(String::from));
    // Its cubes would cover that several times over.
    Ok((SplitSummary { space: None, ..summary }, are_results || is_a_range))
}
