//! Tokens, login links and sessions, which are kept only as hashes. A token that has expired keeps
//! its row, so that its owner can be named when it is refused. So does a revoked one, which has
//! expired at time 0.

use gleaner_protocol::Token;
use gleaner_protocol::accounts::TokenStatus;
use gleaner_workunits::Digest;

use super::accounts::{account, accounts};
use super::columns::{Columns, word};
use super::{Db, Row, params};
use crate::error::Result;
use crate::model::{Account, TokenPurpose, now};

/// Tokens are long and random, so a fast hash is enough.
fn hash(token: &Token) -> String {
    Digest::of(token.expose()).to_string()
}

/// A token of the API, whether or not it still works.
pub struct Bearer {
    pub id: i64,
    pub label: String,
    pub owner: Account,
    pub used_at: Option<i64>,
    pub is_unconfirmed: bool,
    /// Why it no longer works.
    pub flaw: Option<&'static str>,
}

impl Db {
    /// Gives its id. Sessions and links that have expired are removed.
    pub async fn add_token(
        &mut self,
        token: &Token,
        owner: &Account,
        purpose: TokenPurpose,
        label: &str,
        expires_at: Option<i64>,
    ) -> Result<i64> {
        let delete = "DELETE FROM tokens WHERE expires_at <= $1 AND purpose <> 'api'";
        self.execute(delete, params![now()]).await?;
        let insert =
            "INSERT INTO tokens (sha256, account_id, purpose, label, created_at, expires_at, worker)
             VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING id";
        self.fetch_one(
            insert,
            params![
                hash(token),
                owner.id,
                word(&purpose)?,
                label,
                now(),
                expires_at,
                owner.only_works
            ],
        )
        .await?
        .integer("id")
    }

    pub async fn bearer(&mut self, token: &Token) -> Result<Option<Bearer>> {
        let select = accounts!(
            "t.id AS token_id, t.label, t.expires_at, t.worker, t.used_at,
             (SELECT confirmed_from FROM installation) AS confirmed_from,",
            "JOIN tokens t ON t.account_id = a.id WHERE t.sha256 = $1 AND t.purpose = 'api'"
        );
        let Some(row) = self.fetch_optional(select, params![hash(token)]).await? else {
            return Ok(None);
        };
        let flaw = match row.optional_integer("expires_at")? {
            Some(0) => Some("it has been revoked"),
            Some(time) if time <= now() => Some("it has expired"),
            _ if row.flag("retired")? => Some("its owner is retired"),
            _ => row.flag("disabled")?.then_some("its owner is disabled"),
        };
        let id = row.integer("token_id")?;
        Ok(Some(Bearer {
            id,
            label: row.word("label")?,
            owner: Account { only_works: row.flag("worker")?, ..account(&row)? },
            used_at: row.optional_integer("used_at")?,
            is_unconfirmed: id < row.integer("confirmed_from")?,
            flaw,
        }))
    }

    pub async fn note_use(&mut self, id: i64) -> Result<()> {
        self.execute("UPDATE tokens SET used_at = $2 WHERE id = $1", params![id, now()]).await
    }

    /// For a session or a login link.
    pub async fn token_owner(
        &mut self,
        token: &Token,
        purpose: TokenPurpose,
    ) -> Result<Option<Account>> {
        let select = accounts!(
            "JOIN tokens t ON t.account_id = a.id
             WHERE t.sha256 = $1 AND t.purpose = $2 AND (t.expires_at IS NULL OR t.expires_at > $3)
               AND a.disabled + a.retired = 0"
        );
        let row = self.fetch_optional(select, params![hash(token), word(&purpose)?, now()]).await?;
        row.as_ref().map(account).transpose()
    }

    /// Those for the API: all, or one account's.
    pub async fn tokens(&mut self, owner: Option<i64>) -> Result<Vec<TokenStatus>> {
        let select =
            "SELECT t.*, a.name, a.role, a.disabled + a.retired AS suspended, i.confirmed_from
             FROM installation i, tokens t JOIN accounts a ON a.id = t.account_id
             WHERE t.purpose = 'api' AND ($1 IS NULL OR a.id = $1)
               AND (t.expires_at IS NULL OR t.expires_at > $2)";
        let token = |row: &Row| {
            Ok(TokenStatus {
                id: row.integer("id")?,
                owner: row.word("name")?,
                role: row.word("role")?,
                label: row.word("label")?,
                created_at: row.integer("created_at")? / 1000,
                expires_at: row.optional_integer("expires_at")?.map(|at| at / 1000),
                last_used_at: row.optional_integer("used_at")?.map(|at| at / 1000),
                worker: row.flag("worker")?,
                suspended: row.flag("suspended")?,
                unconfirmed: row.integer("id")? < row.integer("confirmed_from")?,
            })
        };
        self.fetch_all(select, params![owner, now()]).await?.iter().map(token).collect()
    }

    pub async fn remove_token(&mut self, token: &Token) -> Result<()> {
        self.execute("DELETE FROM tokens WHERE sha256 = $1", params![hash(token)]).await
    }

    /// With it go its owner's sessions and login links, which it may have been used to get.
    pub async fn revoke_token(&mut self, id: i64, but_for: Option<&Token>) -> Result<()> {
        let update = "UPDATE tokens SET expires_at = 0 WHERE id = $1 RETURNING account_id";
        let owner = self.fetch_one(update, params![id]).await?.integer("account_id")?;
        self.end_sessions(owner, but_for).await
    }

    pub async fn end_sessions(&mut self, owner: i64, but_for: Option<&Token>) -> Result<()> {
        let delete =
            "DELETE FROM tokens WHERE account_id = $1 AND purpose <> 'api' AND sha256 <> $2";
        self.execute(delete, params![owner, but_for.map(hash).unwrap_or_default()]).await
    }

    /// Ends all but an account's newest sessions and login links.
    pub async fn trim_sessions(&mut self, owner: i64, kept: i64) -> Result<()> {
        let delete = "DELETE FROM tokens WHERE account_id = $1 AND purpose <> 'api' AND id NOT IN
               (SELECT id FROM tokens WHERE account_id = $1 AND purpose <> 'api' ORDER BY id DESC LIMIT $2)";
        self.execute(delete, params![owner, kept]).await
    }
}
