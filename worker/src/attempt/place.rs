//! The user's own folder, for a unit that runs in place. Gleaner only ever looks at it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gleaner_workunits::job::Place;
use gleaner_workunits::params::RowHasher;
use gleaner_workunits::pattern::Pattern;
use gleaner_workunits::{Digest, Invalid, invalid};
use walkdir::WalkDir;

#[derive(Debug, Clone)]
pub struct UsersFolder(PathBuf);

impl UsersFolder {
    /// The error is in words for the job's author.
    pub fn find(Place { folder, inode }: &Place) -> Result<Self, String> {
        let found = Path::new(folder).canonicalize().and_then(|path| Ok((path.metadata()?, path)));
        match found {
            Ok((about, path)) if inode.is_none_or(|inode| inode == about.ino()) => Ok(Self(path)),
            Ok(_) => Err(format!("it runs in place, and {folder} is another folder there")),
            Err(error) => Err(format!("it runs in place, and cannot see {folder} there: {error}")),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn matches(&self, pattern: &Pattern) -> Result<Vec<PathBuf>, Invalid> {
        pattern.matching_paths(&self.0)
    }

    /// One from before counts too, since a program that starts again may well skip what is done.
    pub fn check_outputs(&self, outputs: &[Pattern]) -> Result<(), Invalid> {
        let missing =
            outputs.iter().find(|it| !it.has_wildcard() && !self.0.join(it.as_str()).exists());
        missing.map_or(Ok(()), |it| Err(invalid!("the output {:?} was not written", it.as_str())))
    }

    /// Changes whenever a file that they match does. Absent while there is none.
    pub fn stamp(&self, patterns: &[Pattern]) -> Result<Option<Digest>, Invalid> {
        let mut stamps = Vec::new();
        for pattern in patterns {
            let entries = self.matches(pattern)?.into_iter().flat_map(WalkDir::new).flatten();
            let files =
                entries.filter_map(|it| Some((it.metadata().ok().filter(|it| !it.is_dir())?, it)));
            stamps.extend(files.map(|(about, it)| {
                format!("{:?}", (it.path(), about.len(), about.modified().ok()))
            }));
        }
        stamps.sort();
        let mut hasher = RowHasher::default();
        hasher.add(&stamps);
        Ok((!stamps.is_empty()).then(|| hasher.finish()))
    }
}
