//! What the API says about projects.

use gleaner_workunits::{Invalid, Name, Size, serde_as_text};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The most that a project's jobs may store: a size, or `unlimited`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ToSchema)]
#[schema(value_type = String)]
pub struct Quota(pub Option<Size>);

impl std::str::FromStr for Quota {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        (text.trim() != "unlimited").then(|| text.parse()).transpose().map(Self)
    }
}

impl std::fmt::Display for Quota {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.0 {
            Some(size) => size.fmt(f),
            None => f.write_str("unlimited"),
        }
    }
}

serde_as_text!(Quota, "a size in quotes, such as \"500GiB\", or \"unlimited\"");

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewProject {
    pub name: Name,
    pub weight: Option<f64>,
    pub quota: Option<Quota>,
    pub public: Option<bool>,
    pub volunteers: Option<bool>,
}

/// What is absent stays as it is.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProjectChange {
    pub weight: Option<f64>,
    pub quota: Option<Quota>,
    pub public: Option<bool>,
    pub volunteers: Option<bool>,
    /// A retired project's jobs can be read and deleted, but it runs no more.
    pub retired: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ProjectStatus {
    pub name: Name,
    pub weight: f64,
    /// With decay, as the shares count it.
    pub recent_core_hours: f64,
    pub quota: Quota,
    pub stored_bytes: u64,
    /// Its progress is shown without login.
    pub public: bool,
    /// Volunteers may run its units, and so read their files.
    pub volunteers: bool,
    pub retired: bool,
}
