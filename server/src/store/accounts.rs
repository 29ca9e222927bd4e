//! The installation, its accounts and their tokens.

use gleaner_link::{Role, Token};
use gleaner_workunits::digest::Digest;
use gleaner_workunits::ids::{InstallationId, Name};
use sqlx::query;

use super::columns::{Columns, word};
use super::{Db, Row};
use crate::error::Result;
use crate::model::{Account, TokenPurpose};

fn account(row: &Row) -> Result<Account> {
    Ok(Account { id: row.integer("id")?, name: row.word("name")?, role: row.word("role")? })
}

/// Users and clusters have separate sets of names.
fn kind(role: Role) -> &'static str {
    if role == Role::Cluster { "cluster" } else { "user" }
}

/// Tokens are long and random, so a fast hash is enough.
fn hash(token: &Token) -> String {
    Digest::of(token.expose()).to_string()
}

impl Db {
    pub async fn installation(&mut self) -> Result<Option<InstallationId>> {
        let row =
            query("SELECT id FROM installation").fetch_optional(&mut *self.connection).await?;
        row.map(|row| row.word("id")).transpose()
    }

    pub async fn install(&mut self, id: InstallationId) -> Result<()> {
        query("INSERT INTO installation (id, tick, ticked_at) VALUES ($1, 0, 0)")
            .bind(id.to_string())
            .execute(&mut *self.connection)
            .await?;
        Ok(())
    }

    pub async fn add_account(&mut self, name: &Name, role: Role) -> Result<Account> {
        let row = query("INSERT INTO accounts (kind, name, role) VALUES ($1, $2, $3) RETURNING *")
            .bind(kind(role))
            .bind(name.as_str())
            .bind(word(&role)?)
            .fetch_one(&mut *self.connection)
            .await?;
        account(&row)
    }

    pub async fn account(&mut self, name: &Name, role: Role) -> Result<Option<Account>> {
        let row = query("SELECT * FROM accounts WHERE kind = $1 AND name = $2")
            .bind(kind(role))
            .bind(name.as_str())
            .fetch_optional(&mut *self.connection)
            .await?;
        row.as_ref().map(account).transpose()
    }

    pub async fn add_token(
        &mut self,
        token: &Token,
        owner: &Account,
        purpose: TokenPurpose,
        now: i64,
        expires_at: Option<i64>,
    ) -> Result<()> {
        query(
            "INSERT INTO tokens (sha256, account_id, purpose, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(hash(token))
        .bind(owner.id)
        .bind(word(&purpose)?)
        .bind(now)
        .bind(expires_at)
        .execute(&mut *self.connection)
        .await?;
        Ok(())
    }

    pub async fn token_owner(
        &mut self,
        token: &Token,
        purpose: TokenPurpose,
        now: i64,
    ) -> Result<Option<Account>> {
        let row = query(
            "SELECT a.* FROM tokens t JOIN accounts a ON a.id = t.account_id
             WHERE t.sha256 = $1 AND t.purpose = $2 AND (t.expires_at IS NULL OR t.expires_at > $3)",
        )
        .bind(hash(token))
        .bind(word(&purpose)?)
        .bind(now)
        .fetch_optional(&mut *self.connection)
        .await?;
        row.as_ref().map(account).transpose()
    }

    /// Removes this token, and with it all that have expired.
    pub async fn remove_token(&mut self, token: &Token, now: i64) -> Result<()> {
        query("DELETE FROM tokens WHERE sha256 = $1 OR expires_at <= $2")
            .bind(hash(token))
            .bind(now)
            .execute(&mut *self.connection)
            .await?;
        Ok(())
    }
}
