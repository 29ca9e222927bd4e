//! The site's own file, with which a cluster's administrator limits every scavenger.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gleaner_workunits::{Invalid, Span, toml_file};
use serde::Deserialize;

pub const SITE_FILE: &str = "/etc/gleaner/site.toml";

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    pub enabled: Option<bool>,
    pub min_poll: Span,
    pub max_nodes: Option<u32>,
    pub share_nodes: Option<bool>,
    pub partitions: Option<Vec<String>>,
    /// These go before the user's.
    pub commands: BTreeMap<String, PathBuf>,
    /// Why the file cannot be read. It may have been meant to turn Gleaner off, so that does.
    #[serde(skip)]
    pub fault: Option<String>,
}

impl Site {
    pub fn load() -> Self {
        Self::read(Path::new(SITE_FILE))
    }

    fn read(file: &Path) -> Self {
        let site = match file.try_exists() {
            Ok(false) => Ok(Self::default()),
            _ => toml_file::read(file),
        };
        site.unwrap_or_else(|Invalid(fault, _)| Self { fault: Some(fault), ..Self::default() })
    }

    /// Why no scavenger may take nodes, if that is so.
    pub fn off(&self) -> Option<String> {
        match (&self.fault, self.enabled) {
            (Some(fault), _) => {
                Some(format!("the site's file cannot be read, which means off: {fault}"))
            }
            (_, Some(false)) => {
                Some(format!("the cluster's administrator has turned Gleaner off in {SITE_FILE}"))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_be_read_means_off_and_one_that_is_absent_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let (file, circle) = (folder.path().join("site.toml"), folder.path().join("circle"));
        assert_eq!(Site::read(&file).off(), None);
        std::fs::write(&file, "enabld = false").unwrap();
        assert!(Site::read(&file).off().unwrap().contains("`enabled`"));
        std::os::unix::fs::symlink(&circle, &circle).unwrap();
        assert!(Site::read(&circle.join("site.toml")).off().is_some());
    }
}
