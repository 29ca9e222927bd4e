//! The installation, and its accounts.

use gleaner_protocol::accounts::{Role, User};
use gleaner_workunits::ids::{InstallationId, Name};

use super::columns::Columns;
use super::{Db, Row, query};
use crate::error::Result;
use crate::model::Account;

macro_rules! accounts {
    ($rest:literal) => {
        super::query(concat!(
            "SELECT a.*, (SELECT string_agg(p.name, ' ' ORDER BY p.name) FROM projects p
                          WHERE p.id IN (SELECT project_id FROM memberships WHERE account_id = a.id)
                             OR (a.kind = 'volunteer' AND p.volunteers = 1)) AS projects
             FROM accounts a ",
            $rest
        ))
    };
}
pub(super) use accounts;

pub(super) fn account(row: &Row) -> Result<Account> {
    let projects = row.optional_text("projects")?.unwrap_or_default().split_whitespace();
    Ok(Account {
        id: row.integer("id")?,
        name: row.word("name")?,
        role: row.word("role")?,
        projects: projects.map(str::parse).collect::<Result<_, _>>()?,
    })
}

impl Db {
    pub async fn installation(&mut self) -> Result<Option<InstallationId>> {
        let row = query("SELECT id FROM installation").fetch_optional(self).await?;
        row.map(|row| row.word("id")).transpose()
    }

    pub async fn install(&mut self, id: InstallationId) -> Result<()> {
        query("INSERT INTO installation (id, tick, ticked_at) VALUES ($1, 0, 0)")
            .bind(id.to_string())
            .execute(self)
            .await?;
        Ok(())
    }

    pub async fn add_account(&mut self, name: &Name, role: Role) -> Result<Account> {
        let row = query("INSERT INTO accounts (kind, name, role) VALUES ($1, $2, $3) RETURNING id")
            .bind(role.kind())
            .bind(name.as_str())
            .bind(role.as_str())
            .fetch_one(self)
            .await?;
        Ok(Account { id: row.integer("id")?, name: name.clone(), role, projects: Vec::new() })
    }

    /// Of the same kind as `role`.
    pub async fn account(&mut self, name: &Name, role: Role) -> Result<Option<Account>> {
        let row = accounts!("WHERE kind = $1 AND name = $2")
            .bind(role.kind())
            .bind(name.as_str())
            .fetch_optional(self)
            .await?;
        row.as_ref().map(account).transpose()
    }

    pub async fn users(&mut self) -> Result<Vec<User>> {
        let user = |row: &Row| {
            let Account { name, role, projects, .. } = account(row)?;
            let has_password = row.optional_text("password")?.is_some();
            Ok(User { name, role, projects, disabled: row.flag("disabled")?, has_password })
        };
        accounts!("WHERE kind = 'user'").fetch_all(self).await?.iter().map(user).collect()
    }

    pub async fn put_user(&mut self, id: i64, user: &User) -> Result<()> {
        query("UPDATE accounts SET role = $2, disabled = $3 WHERE id = $1")
            .bind(id)
            .bind(user.role.as_str())
            .bind(i64::from(user.disabled))
            .execute(self)
            .await?;
        query("DELETE FROM memberships WHERE account_id = $1").bind(id).execute(self).await?;
        for project in &user.projects {
            query("INSERT INTO memberships (account_id, project_id) SELECT $1, id FROM projects WHERE name = $2")
                .bind(id)
                .bind(project.as_str())
                .execute(self)
                .await?;
        }
        Ok(())
    }

    /// A user who may log in, with the hash of their password.
    pub async fn password_of(&mut self, name: &Name) -> Result<Option<(Account, String)>> {
        let row = accounts!(
            "WHERE kind = 'user' AND name = $1 AND disabled = 0 AND password IS NOT NULL"
        )
        .bind(name.as_str())
        .fetch_optional(self)
        .await?;
        row.map(|row| Ok((account(&row)?, row.word("password")?))).transpose()
    }

    pub async fn put_password(&mut self, id: i64, hash: &str) -> Result<()> {
        let update = query("UPDATE accounts SET password = $2 WHERE id = $1").bind(id).bind(hash);
        update.execute(self).await?;
        Ok(())
    }
}
