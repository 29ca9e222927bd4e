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
    pub partitions: Option<Vec<String>>,
    /// These go before the user's.
    pub commands: BTreeMap<String, PathBuf>,
}

impl Site {
    pub fn load() -> Result<Self, Invalid> {
        let file = Path::new(SITE_FILE);
        if file.exists() { toml_file::read(file) } else { Ok(Self::default()) }
    }
}
