//! Reads a splitter's files through. `submit` does so to find mistakes early, and the server to
//! store the units.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use super::table::Table;
use super::{Cubes, FILE, Split, cubes};
use crate::files::InnerPath;
use crate::job::Job;
use crate::{Invalid, bundle, invalid, text};

/// The most units of a job whose units are stored one by one.
pub const MAX_LISTED: i64 = 100_000_000;

#[derive(Debug, Clone)]
pub struct Source {
    /// What messages call it.
    pub name: String,
    pub path: PathBuf,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SplitSummary {
    pub units: i64,
    pub names: Vec<String>,
    /// Those that cubes fix.
    pub variables: Vec<u32>,
    pub warnings: Vec<String>,
}

/// A unit that cannot be computed from its position.
pub enum Listed<'a> {
    /// A value for each name.
    Row(Vec<String>),
    File {
        path: InnerPath,
        executable: bool,
        content: &'a mut dyn Read,
    },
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
    let (mut summary, mut listed) = (SplitSummary::default(), 0);
    let mut keep = |unit: Listed| {
        listed += 1;
        if listed > MAX_LISTED {
            return Err(invalid!("it has over {MAX_LISTED} units; a range or grid may have more"));
        }
        keep(unit)
    };
    match split {
        Split::Open => return Ok(summary),
        Split::Range(range) => summary.units = range.count(),
        Split::Grid(grid) => (summary.units, summary.names) = (grid.count(), grid.names()),
        Split::Table(source, format) => {
            let table = Table::open(&source.path, *format, &job.variables_wanted());
            let mut table = table.map_err(source.blame())?;
            job.check_names(&table.names)?;
            while let Some(row) = table.next_row().map_err(source.blame())? {
                keep(Listed::Row(row)).map_err(source.blame())?;
            }
            summary.names = table.names;
        }
        Split::EachFile(source) => {
            summary.names = vec![FILE.to_owned()];
            let file = File::open(&source.path).map_err(text::unreadable);
            let each = |path, executable, content: &mut dyn Read| {
                keep(Listed::File { path, executable, content })
            };
            file.and_then(|file| bundle::each_file(file, each)).map_err(source.blame())?;
        }
        Split::Cubes(Cubes { cnf, variables, file, partial }) => {
            summary.names = vec![cubes::CUBE.to_owned()];
            if let Some(variables) = variables {
                summary.variables = variables.choose(&cnf.path).map_err(cnf.blame())?;
                summary.units = 1 << summary.variables.len();
            }
            if let Some(file) = file {
                let formula = cubes::Formula::read(&cnf.path).map_err(cnf.blame())?;
                let each = |cube| keep(Listed::Row(vec![cube]));
                cubes::read_file(&file.path, &formula, *partial, each).map_err(file.blame())?;
            }
        }
    }
    summary.units += listed;
    if let Some(source) = split.files().last().filter(|_| summary.units == 0) {
        return Err(invalid!("{}: it gives no units", source.name));
    }
    summary.warnings.extend(job.check_names(&summary.names)?);
    Ok(summary)
}
