//! Core-hours by project, user and cluster.

use std::io;

use chrono::NaiveDate;
use gleaner_workunits::{Name, states};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::table::write_record;

states!(Grouping {
    /// A row for each project, user and cluster together.
    #[default]
    All = "all",
    Project = "project",
    User = "user",
    Cluster = "cluster",
    ProjectAndUser = "project,user",
    ProjectAndCluster = "project,cluster",
    UserAndCluster = "user,cluster",
});

/// Days are in UTC, and both ends count.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
pub struct UsageQuery {
    pub from: Option<NaiveDate>,
    pub to: Option<NaiveDate>,
    #[serde(default)]
    #[param(inline, required = false)]
    pub by: Grouping,
}

/// A name is absent where the row sums over all.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub project: Option<Name>,
    pub user: Option<Name>,
    pub cluster: Option<Name>,
    /// Of units.
    pub core_hours: f64,
    /// The part of that which went into results and checkpoints.
    pub kept_core_hours: f64,
    pub mpi_core_hours: f64,
}

impl Grouping {
    pub fn headings(self) -> Vec<&'static str> {
        match self {
            Self::All => vec!["project", "user", "cluster"],
            some => some.as_str().split(',').collect(),
        }
    }
}

impl Usage {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.project.iter().chain(&self.user).chain(&self.cluster)
    }

    pub fn hours(&self) -> [f64; 3] {
        [self.core_hours, self.kept_core_hours, self.mpi_core_hours]
    }
}

pub fn write_csv(rows: &[Usage], by: Grouping, mut to: impl io::Write) -> io::Result<()> {
    let headings =
        by.headings().into_iter().chain(["core_hours", "kept_core_hours", "mpi_core_hours"]);
    write_record(&Vec::from_iter(headings.map(String::from)), &mut to)?;
    rows.iter().try_for_each(|row| {
        let cells =
            row.names().map(Name::to_string).chain(row.hours().map(|it| format!("{it:.6}")));
        write_record(&Vec::from_iter(cells), &mut to)
    })
}
