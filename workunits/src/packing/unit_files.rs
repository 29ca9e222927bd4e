//! Finds the files that travel only with the units that name them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use super::Result;
use super::inputs::Inputs;
use crate::files::InnerPath;
use crate::job::JobFile;
use crate::params::Params;
use crate::pattern::{Found, Pattern};
use crate::split::{self, Source, Split, SplitSummary};
use crate::{Field, UnitIndex, invalid, template};

/// Each unit's files are looked for before the job starts.
const MAX_UNITS: i64 = 10_000_000;

/// A wildcard before a parameter has each unit, here and at each lease, try every name in the folder.
const MAX_NAMES_TRIED: usize = 25_000_000;

/// Takes the paths that hold a parameter out of `files`. A file of just that name goes first.
pub fn set_apart(job: &mut JobFile, folder: &Path) {
    let is_a_units = |pattern: &mut Pattern| {
        template::names(pattern.as_str()).any(|name| !name.contains(','))
            && pattern.matching_paths(folder).is_ok_and(|paths| paths.is_empty())
    };
    let is_of_units = job.mpi.is_none();
    job.unit_files.extend(job.files.extract_if(.., |it| is_of_units && is_a_units(it)));
}

pub struct UnitFiles<'a> {
    inputs: &'a Inputs<'a>,
    /// By a wildcard for all that is in them, so that a large folder is read once and not for each unit.
    folders: HashMap<String, BTreeSet<String>>,
    names_tried: usize,
}

impl<'a> UnitFiles<'a> {
    pub fn new(inputs: &'a Inputs<'a>) -> Self {
        Self { inputs, folders: HashMap::new(), names_tried: 0 }
    }

    fn candidates(&mut self, pattern: &Pattern) -> Result<Vec<InnerPath>> {
        let (start, folder) = (pattern.fixed_start(), self.inputs.folder);
        let (above, rest) = pattern.as_str().split_at(start.rfind('/').map_or(0, |at| at + 1));
        let depth = rest.split('/').map(|part| if part == "**" { part } else { "*" });
        let all = format!("{above}{}", Vec::from_iter(depth).join("/"));
        if !self.folders.contains_key(&all) {
            let paths = all.parse::<Pattern>()?.matching_paths(folder)?;
            let names = paths.iter().filter_map(|it| it.strip_prefix(folder).ok()?.to_str());
            self.folders.insert(all.clone(), names.map(String::from).collect());
        }
        let near =
            self.folders[&all].range(start.to_owned()..).take_while(|it| it.starts_with(start));
        self.names_tried += near.clone().count();
        if self.names_tried > MAX_NAMES_TRIED {
            return Err(invalid!(
                "with so many files, put the wildcard after the parameter, or the paths into a table"
            ));
        }
        Ok(near.flat_map(|name| name.parse()).filter(pattern.selector()).collect())
    }

    fn find(&mut self, pattern: &Pattern) -> Result<Found> {
        let Inputs { folder, skip, .. } = *self.inputs;
        let paths = match pattern.has_wildcard() {
            true => self.candidates(pattern)?.into_iter().map(Pattern::literal).collect(),
            false => vec![pattern.clone()],
        };
        let mut found = Found::new();
        for path in paths {
            found.append(&mut path.find(folder, skip)?);
        }
        if found.is_empty() { Err(self.inputs.missing(pattern)) } else { Ok(found) }
    }

    fn patterns(&self, index: UnitIndex, params: &Params) -> Result<Vec<Pattern>> {
        self.inputs.job.paths(&self.inputs.job.unit_files, index, params)
    }

    pub fn of(&mut self, index: UnitIndex, params: &Params) -> Result<Found> {
        let mut found = Found::new();
        for pattern in self.patterns(index, params).map_err(blame)? {
            found.append(&mut self.find(&pattern).map_err(blame)?);
        }
        Ok(found)
    }

    pub fn of_all(&mut self, split: (&Split<Source>, &SplitSummary)) -> Result<Found> {
        if split.1.units > MAX_UNITS {
            return Err(blame(invalid!(
                "with a parameter here, a job may have at most {MAX_UNITS} units"
            )));
        }
        let (mut all, mut seen) = (Found::new(), HashSet::new());
        split::each_unit(self.inputs.job, split, usize::MAX, |index, params| {
            let at = |error| blame(error).within(format!("unit {index}"));
            for pattern in self.patterns(index, &params).map_err(at)? {
                if seen.insert(pattern.to_string()) {
                    all.extend(self.find(&pattern).map_err(at)?);
                }
            }
            Ok(())
        })?;
        Ok(all)
    }
}

fn blame(error: crate::Invalid) -> crate::Invalid {
    error.within("files").about(Field::Files)
}
