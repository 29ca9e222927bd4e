//! Tokens, login links and sessions, which are kept only as hashes.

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

impl Db {
    /// Gives its id. Those that have expired are removed.
    pub async fn add_token(
        &mut self,
        token: &Token,
        owner: &Account,
        purpose: TokenPurpose,
        label: &str,
        expires_at: Option<i64>,
    ) -> Result<i64> {
        self.execute("DELETE FROM tokens WHERE expires_at <= $1", params![now()]).await?;
        let insert =
            "INSERT INTO tokens (sha256, account_id, purpose, label, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6) RETURNING id";
        self.fetch_one(
            insert,
            params![hash(token), owner.id, word(&purpose)?, label, now(), expires_at],
        )
        .await?
        .integer("id")
    }

    pub async fn token_owner(
        &mut self,
        token: &Token,
        purpose: TokenPurpose,
    ) -> Result<Option<Account>> {
        let select = accounts!(
            "JOIN tokens t ON t.account_id = a.id
             WHERE t.sha256 = $1 AND t.purpose = $2 AND (t.expires_at IS NULL OR t.expires_at > $3)
               AND a.disabled = 0"
        );
        let row = self.fetch_optional(select, params![hash(token), word(&purpose)?, now()]).await?;
        row.as_ref().map(account).transpose()
    }

    /// Those for the API: all, or one account's.
    pub async fn tokens(&mut self, owner: Option<i64>) -> Result<Vec<TokenStatus>> {
        let select =
            "SELECT t.*, a.name, a.role FROM tokens t JOIN accounts a ON a.id = t.account_id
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
            })
        };
        self.fetch_all(select, params![owner, now()]).await?.iter().map(token).collect()
    }

    pub async fn remove_token(&mut self, token: &Token) -> Result<()> {
        self.execute("DELETE FROM tokens WHERE sha256 = $1", params![hash(token)]).await
    }

    /// With it go its owner's sessions and login links, which it may have been used to get.
    pub async fn revoke_token(&mut self, id: i64, but_for: Option<&Token>) -> Result<()> {
        let delete = "DELETE FROM tokens WHERE id = $1 RETURNING account_id";
        let owner = self.fetch_one(delete, params![id]).await?.integer("account_id")?;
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
