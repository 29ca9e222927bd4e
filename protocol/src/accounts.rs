//! What the API says about users and tokens.

use gleaner_workunits::{InstallationId, Name, Span, states};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Token;

states!(Role {
    /// May do everything.
    Admin = "admin",
    /// A member who may also see, pause and cancel every job, and restrain clusters.
    Operator = "operator",
    /// Works in their own projects.
    #[default]
    Member = "member",
    /// Sees their own projects, and changes nothing.
    ReadOnly = "read-only",
    /// A scavenger and its workers: may lease and report, and nothing else.
    Cluster = "cluster",
    /// The same with no trust, and only for the projects that allow it.
    Volunteer = "volunteer",
});

impl Role {
    /// Each kind of account has its own set of names.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Cluster | Self::Volunteer => self.as_str(),
            _ => "user",
        }
    }

    pub fn is_a_users(self) -> bool {
        !matches!(self, Self::Cluster | Self::Volunteer)
    }
}

/// Who the server is, and who it takes the caller for.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Identity {
    pub installation: InstallationId,
    pub version: String,
    pub protocol: u32,
    pub name: Name,
    pub role: Role,
    #[serde(default)]
    pub projects: Vec<Name>,
    /// The token can only run units.
    #[serde(default)]
    pub worker: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCluster {
    pub name: Name,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterChange {
    /// A retired cluster's tokens do not work, and nobody is told that it is silent.
    pub retired: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUser {
    pub name: Name,
    #[serde(default)]
    pub role: Role,
    /// Without it, `default` alone.
    pub projects: Option<Vec<Name>>,
}

/// What is absent stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UserChange {
    pub role: Option<Role>,
    pub projects: Option<Vec<Name>>,
    /// A disabled user's password and tokens do not work.
    pub disabled: Option<bool>,
    /// Nor do a retired user's, who is also set apart in lists.
    pub retired: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct User {
    pub name: Name,
    pub role: Role,
    pub projects: Vec<Name>,
    pub disabled: bool,
    pub retired: bool,
    pub has_password: bool,
}

/// It has no `Debug`, so that it stays out of logs.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPassword {
    pub password: String,
}

/// The token is shown only this once.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Credentials {
    pub name: Name,
    pub token: Token,
    /// Names the token where it is listed or revoked.
    pub id: i64,
}

/// With no `user`, `cluster` or `volunteer`, it is the caller's own.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewToken {
    pub user: Option<Name>,
    pub cluster: Option<Name>,
    pub volunteer: Option<Name>,
    pub label: String,
    pub expires_in: Option<Span>,
    /// It can only run units, of its user's projects.
    pub worker: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TokenStatus {
    pub id: i64,
    pub owner: Name,
    pub role: Role,
    pub label: String,
    /// Unix time.
    pub created_at: i64,
    pub expires_at: Option<i64>,
    /// To within a minute.
    pub last_used_at: Option<i64>,
    /// It can only run units.
    pub worker: bool,
    /// It came back with a backup, and works only once the restore is confirmed.
    pub unconfirmed: bool,
    /// It does not work while its owner is disabled or retired.
    pub suspended: bool,
}

/// A path on the server that logs a browser in, once.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LoginLink {
    pub path: String,
}
