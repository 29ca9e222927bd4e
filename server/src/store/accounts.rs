//! The installation, and its accounts.

use gleaner_protocol::accounts::{Role, User};
use gleaner_workunits::{InstallationId, Name};

use super::columns::Columns;
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::Account;
use crate::tls::OwnCertificate;

macro_rules! accounts {
    ($rest:literal) => {
        accounts!("", $rest)
    };
    ($columns:literal, $rest:literal) => {
        concat!(
            "SELECT ",
            $columns,
            " a.*, CASE a.kind
                 WHEN 'volunteer' THEN
                     (SELECT string_agg(name, ' ' ORDER BY name) FROM projects WHERE volunteers = 1)
                 ELSE (SELECT string_agg(p.name, ' ' ORDER BY p.name) FROM memberships m
                       JOIN projects p ON p.id = m.project_id WHERE m.account_id = a.id)
             END AS projects FROM accounts a ",
            $rest
        )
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
        only_works: false,
    })
}

impl Db {
    pub async fn installation(&mut self) -> Result<Option<InstallationId>> {
        let row = self.fetch_optional("SELECT id FROM installation", params![]).await?;
        row.map(|row| row.word("id")).transpose()
    }

    pub async fn install(&mut self, id: InstallationId) -> Result<()> {
        let insert = "INSERT INTO installation (id, tick, ticked_at) VALUES ($1, 0, 0)";
        self.execute(insert, params![id]).await
    }

    /// It is made at the first call.
    pub async fn certificate(&mut self) -> Result<OwnCertificate> {
        if let Some(row) = self.fetch_optional("SELECT * FROM certificate", params![]).await? {
            return Ok(OwnCertificate {
                pem: row.word("pem")?,
                fingerprint: row.word("fingerprint")?,
            });
        }
        let new = OwnCertificate::new()?;
        let insert = "INSERT INTO certificate (pem, fingerprint) VALUES ($1, $2)";
        self.execute(insert, params![new.pem.as_str(), new.fingerprint]).await.map(|()| new)
    }

    pub async fn add_account(&mut self, name: &Name, role: Role) -> Result<Account> {
        let insert = "INSERT INTO accounts (kind, name, role) VALUES ($1, $2, $3) RETURNING id";
        let row =
            self.fetch_one(insert, params![role.kind(), name.as_str(), role.as_str()]).await?;
        let (id, name) = (row.integer("id")?, name.clone());
        Ok(Account { id, name, role, projects: Vec::new(), only_works: false })
    }

    /// Of the same kind as `role`.
    pub async fn account(&mut self, name: &Name, role: Role) -> Result<Option<Account>> {
        let select = accounts!("WHERE kind = $1 AND name = $2");
        let row = self.fetch_optional(select, params![role.kind(), name.as_str()]).await?;
        row.as_ref().map(account).transpose()
    }

    pub async fn users(&mut self) -> Result<Vec<User>> {
        let user = |row: &Row| {
            let Account { name, role, projects, .. } = account(row)?;
            let has_password = row.optional_text("password")?.is_some();
            let (disabled, retired) = (row.flag("disabled")?, row.flag("retired")?);
            Ok(User { name, role, projects, disabled, retired, has_password })
        };
        let select = accounts!("WHERE kind = 'user'");
        self.fetch_all(select, params![]).await?.iter().map(user).collect()
    }

    pub async fn put_user(&mut self, id: i64, user: &User) -> Result<()> {
        let update = "UPDATE accounts SET role = $2, disabled = $3 WHERE id = $1";
        self.execute(update, params![id, user.role.as_str(), user.disabled]).await?;
        self.retire(id, user.retired).await?;
        self.execute("DELETE FROM memberships WHERE account_id = $1", params![id]).await?;
        for project in &user.projects {
            let insert = "INSERT INTO memberships (account_id, project_id) SELECT $1, id FROM projects WHERE name = $2";
            self.execute(insert, params![id, project.as_str()]).await?;
        }
        Ok(())
    }

    pub async fn retire(&mut self, id: i64, retired: bool) -> Result<()> {
        self.execute("UPDATE accounts SET retired = $2 WHERE id = $1", params![id, retired]).await
    }

    /// Of the same kind as `role`, and with this name in any letter case.
    pub async fn namesake(&mut self, name: &Name, role: Role) -> Result<Option<Name>> {
        let select = "SELECT name FROM accounts WHERE kind = $1 AND LOWER(name) = LOWER($2)";
        let rows = self.fetch_all(select, params![role.kind(), name.as_str()]).await?;
        rows.first().map(|row| row.word("name")).transpose()
    }

    /// A user who may log in, with the hash of their password.
    pub async fn password_of(&mut self, name: &Name) -> Result<Option<(Account, String)>> {
        let select = accounts!(
            "WHERE kind = 'user' AND name = $1 AND disabled + retired = 0 AND password IS NOT NULL"
        );
        let row = self.fetch_optional(select, params![name.as_str()]).await?;
        row.map(|row| Ok((account(&row)?, row.word("password")?))).transpose()
    }

    pub async fn put_password(&mut self, id: i64, hash: &str) -> Result<()> {
        let update = "UPDATE accounts SET password = $2 WHERE id = $1";
        self.execute(update, params![id, hash]).await
    }
}
