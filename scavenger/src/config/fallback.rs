//! The last settings that worked, kept so that a mistake in the file cannot keep nodes from going back.

use std::path::{Path, PathBuf};

use gleaner_workunits::{Invalid, durable};

use super::{Config, Site};

/// Beside the file, so that relative paths mean the same.
fn copy_of(file: &Path) -> PathBuf {
    let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    file.with_file_name(format!(".{}.last", file.file_name().unwrap_or_default().display()))
}

impl Config {
    /// For settings that are about to be used to take nodes.
    pub fn remember(&self) {
        let (copy, text) = (copy_of(&self.file), std::fs::read(&self.file).ok());
        let is_news = |text: &Vec<u8>| std::fs::read(&copy).ok().as_ref() != Some(text);
        let works = |_: &Vec<u8>| Self::load_within(&self.file, Site::default()).is_ok();
        if let Some(Err(error)) =
            text.filter(is_news).filter(works).map(|it| durable::write(&copy, it))
        {
            tracing::debug!("cannot keep a copy of the settings in {}: {error}", copy.display());
        }
    }

    /// For a command that may have nodes to give back. If `load` fails, gives the last settings that
    /// worked, turned off.
    pub fn or_last(file: &Path, load: fn(&Path) -> Result<Self, Invalid>) -> Result<Self, Invalid> {
        load(file).or_else(|error| match Self::load_within(&copy_of(file), Site::load()) {
            Ok(last) => Ok(Self { file: file.to_owned(), fault: Some(error.0), ..last }),
            Err(_) => Err(error),
        })
    }
}
