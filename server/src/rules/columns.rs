//! The columns of a job's results, which grow as units are added and as results come.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use gleaner_protocol::jobs::{Columns, NewUnit};
use gleaner_workunits::output::Output;
use gleaner_workunits::params::{self, Object};
use gleaner_workunits::{Invalid, JobSpec, StoredFile, invalid};
use serde_json::value::RawValue;

use crate::model::{Cells, ListedUnit};

const MAX_FIELDS: usize = 500;
const MAX_FIELD_NAME: usize = 100;

/// Empty unless the output is one JSON object.
pub fn fields(stdout: &Output) -> Object {
    if stdout.skipped > 0 || !stdout.head.trim_ascii_start().starts_with(b"{") {
        return Object::new();
    }
    let mut object = params::object(&stdout.text()).unwrap_or_default();
    // JSON Lines cannot hold a value that was printed over several lines.
    for value in object.values_mut().filter(|value| value.get().contains(['\n', '\r'])) {
        let line = value.get().split(['\n', '\r']).map(str::trim).collect();
        *value = RawValue::from_string(line).unwrap_or_default();
    }
    object
}

pub fn note_fields(Columns { fields: known, .. }: &mut Columns, stdout: &Output) {
    for name in fields(stdout).into_keys().filter(|name| name.len() <= MAX_FIELD_NAME) {
        if known.len() < MAX_FIELDS && !known.contains(&name) {
            known.push(name);
        }
    }
}

fn check_files(spec: &JobSpec, files: &[StoredFile]) -> Result<(), Invalid> {
    if spec.in_place && !files.is_empty() {
        return Err(invalid!("the job runs in place, so its units get no files"));
    }
    let mut paths = Vec::from_iter(files.iter().map(|file| Path::new(file.path.as_str())));
    paths.sort_unstable();
    match paths.windows(2).find(|pair| pair[1].starts_with(pair[0])) {
        Some(pair) => Err(invalid!("two of its files collide at {:?}", pair[0])),
        None => Ok(()),
    }
}

/// The rows for an open job's new units, and warnings about names that are new.
pub fn rows(
    spec: &JobSpec,
    Columns { params: names, .. }: &mut Columns,
    units: &[NewUnit],
) -> Result<(Vec<ListedUnit>, Vec<String>), Invalid> {
    let (in_use, mut rows, mut warnings) = (spec.names_in_use(), Vec::new(), Vec::new());
    let mut places: HashMap<String, usize> = names.iter().cloned().zip(0..).collect();
    for (place, NewUnit { params, files }) in units.iter().enumerate() {
        let at = |error: Invalid| error.within(format!("units[{place}]"));
        let (known, mut values) = (names.len(), BTreeMap::new());
        for (name, value) in params {
            let place = places.entry(name.clone()).or_insert_with(|| {
                names.push(name.clone());
                names.len() - 1
            });
            values.insert(*place, params::as_text(value));
        }
        if names.len() > known || known == 0 {
            warnings = spec.check_names(names).map_err(at)?;
        }
        // Otherwise it would get the braces in place of a value.
        let lacks = |name: &&String| places.contains_key(*name) && !params.contains_key(*name);
        if let Some(name) = in_use.iter().find(lacks) {
            return Err(at(invalid!("the job uses {{{name}}}, so all its units must have it")));
        }
        params::check_values(values.values()).map_err(at)?;
        check_files(spec, files).map_err(at)?;
        rows.push(ListedUnit { values: Cells::at_places(values), file: None });
    }
    Ok((rows, warnings))
}
