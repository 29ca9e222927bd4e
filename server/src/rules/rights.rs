//! Who may do what.

use gleaner_protocol::accounts::Role;
use gleaner_workunits::Name;

use crate::error::{Error, Result};
use crate::model::Account;

/// What a caller must be, whatever the project.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rank {
    Cluster,
    User,
    /// May store files and run units.
    Contributor,
    Operator,
    Admin,
}

/// What a user may do with a project's jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Right {
    See,
    /// Pause, resume, cancel and retry.
    Steer,
    /// Submit and delete. Whoever may do this can run programs on the project's clusters.
    Work,
}

impl Account {
    pub fn is(&self, rank: Rank) -> bool {
        match rank {
            Rank::User | Rank::Operator | Rank::Admin if self.only_works => false,
            Rank::Cluster => self.role == Role::Cluster,
            Rank::User => self.role.is_a_users(),
            Rank::Contributor => self.role != Role::ReadOnly,
            Rank::Operator => matches!(self.role, Role::Admin | Role::Operator),
            Rank::Admin => self.role == Role::Admin,
        }
    }

    pub fn may(&self, right: Right, project: &Name) -> bool {
        let is_member = self.projects.contains(project);
        match self.role {
            _ if self.only_works => false,
            Role::Admin => true,
            Role::Operator => is_member || right != Right::Work,
            Role::Member => is_member,
            Role::ReadOnly => is_member && right == Right::See,
            Role::Cluster | Role::Volunteer => false,
        }
    }

    /// The account whose memberships bound what this one sees. Absent if it sees every project.
    pub fn scope(&self) -> Option<i64> {
        (!self.is(Rank::Operator)).then_some(self.id)
    }

    /// Of the projects that its worker offers to run, those that it may. `None` means all.
    pub fn narrow(&self, offered: Option<Vec<Name>>) -> Option<Vec<Name>> {
        if matches!(self.role, Role::Admin | Role::Cluster) {
            return offered;
        }
        let mut projects = offered.unwrap_or_else(|| self.projects.clone());
        projects.retain(|project| self.projects.contains(project));
        Some(projects)
    }

    pub fn require(&self, rank: Rank) -> Result<()> {
        let refusal = match rank {
            _ if self.is(rank) => return Ok(()),
            Rank::Cluster => "a scavenger needs the token that `gleaner cluster add` gives",
            _ if self.is(Rank::Cluster) => {
                "a cluster's token can only run units; log in with a user's token"
            }
            _ if self.only_works && rank != Rank::Contributor => {
                "a worker's token can only run units; log in with another"
            }
            _ if self.role == Role::Volunteer => {
                "a volunteer's token is only for `gleaner worker` and `gleaner volunteer list`"
            }
            Rank::User | Rank::Contributor => "your account is read-only",
            Rank::Operator => "only an operator or an administrator may do this",
            Rank::Admin => "only an administrator may do this",
        };
        Err(Error::Forbidden(refusal.into()))
    }

    pub fn require_in(&self, project: &Name, right: Right) -> Result<()> {
        if self.may(right, project) {
            return Ok(());
        }
        self.require(Rank::User)?;
        if right != Right::See {
            self.require(Rank::Contributor)?;
        }
        let own = Vec::from_iter(self.projects.iter().map(Name::as_str)).join(", ");
        let own = if own.is_empty() { "none".to_owned() } else { own };
        Err(Error::NoMember { project: project.clone(), own })
    }
}
