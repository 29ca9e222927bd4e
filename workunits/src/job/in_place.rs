//! Jobs whose units run in their author's own folder.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Job, Kind};
use crate::{Invalid, Name, invalid};

pub const NOT_FOR_IDLE_NODES: &str = "its units run in place, and on idle nodes they may be stopped \
    and started again from the top, so one that appends to a file would append twice";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Absolute.
    pub folder: String,
    /// Tells the folder from one of the same name on another of a server's clusters.
    pub inode: Option<u64>,
}

impl Place {
    pub fn of(folder: &Path) -> Result<Self, Invalid> {
        let unreadable = |error| invalid!("cannot read {}: {error}", folder.display());
        let real = folder.canonicalize().map_err(unreadable)?;
        let inode = Some(real.metadata().map_err(unreadable)?.ino());
        let folder = real.to_str().ok_or_else(|| invalid!("the path {real:?} is not UTF-8"))?;
        Ok(Self { folder: folder.to_owned(), inode })
    }
}

impl<F> Job<F> {
    /// Whether a unit that was stopped may start again only on its user's word.
    pub fn runs_once(&self) -> bool {
        self.in_place && !self.requeue
    }

    /// Whether only its users' own workers may run it.
    pub fn avoids_clusters(&self) -> bool {
        self.needs.clusters == [Name::no_cluster()]
    }

    /// For work that is bound for idle nodes.
    pub fn check_requeue(&self) -> Result<(), Invalid> {
        let word = match &self.array {
            _ if !self.runs_once() => return Ok(()),
            Some(array) => format!("`{}` to the script", array.requeue_directive()),
            None => "`requeue = true` to the job file".to_owned(),
        };
        Err(invalid!(
            "{NOT_FOR_IDLE_NODES}. If that is safe, add {word}, or give --requeue. If not, use a job \
             file without `in_place`, which gives each attempt a private folder"
        ))
    }

    pub(super) fn check_in_place(&self) -> Result<(), Invalid> {
        let needs_a_private_folder = [
            ("split.cubes", self.split.formula().is_some()),
            ("inputs_from", !self.inputs_from.is_empty()),
            ("kind", self.kind == Kind::BoincApp),
        ];
        match needs_a_private_folder.into_iter().find(|it| it.1) {
            Some((key, _)) if self.in_place => Err(invalid!(
                "`{key}` puts files into a unit's folder, so it does not go with `in_place`"
            )),
            _ if self.runs_once() && (self.checkpoint.is_some() || self.done_when.is_some()) => {
                Err(invalid!(
                    "with [checkpoint] or `done_when`, a unit in place starts again; add `requeue = true`"
                ))
            }
            _ => Ok(()),
        }
    }
}
