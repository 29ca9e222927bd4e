//! The scripts and the data that people already have.

mod fence;
mod in_place;
mod inputs;
mod recipes;
mod scripts;
mod small_outputs;
mod spares;

use std::collections::BTreeMap;
use std::path::Path;

use crate::support::files_in;

/// Each file's path and text, less what Gleaner keeps for itself.
pub fn tree(folder: &Path) -> BTreeMap<String, String> {
    let entry = |file: &Path| {
        let path = file.strip_prefix(folder).unwrap().display().to_string();
        (path, std::fs::read_to_string(file).unwrap_or_default())
    };
    let files = files_in(folder);
    files.iter().map(|it| entry(it)).filter(|(path, _)| !path.contains("results/")).collect()
}
