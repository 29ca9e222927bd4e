//! Tokens, login links and sessions.

use gleaner_link::{Credentials, Identity, LoginLink, PROTOCOL, Role, Token};
use gleaner_workunits::ids::Name;
use gleaner_workunits::invalid;
use gleaner_workunits::quantity::Span;

use super::{Service, require_user};
use crate::error::{Error, Result};
use crate::model::{Account, TokenPurpose, millis, now};
use crate::store::Db;

const LINK_TIME: Span = Span::from_secs(600);
pub const SESSION_TIME: Span = Span::from_secs(14 * 24 * 3600);

async fn issue(db: &mut Db, owner: &Account, purpose: TokenPurpose) -> Result<Token> {
    let life = match purpose {
        TokenPurpose::Api => None,
        TokenPurpose::LoginLink => Some(LINK_TIME),
        TokenPurpose::Session => Some(SESSION_TIME),
    };
    let (token, now) = (Token::random(), now());
    db.add_token(&token, owner, purpose, now, life.map(|life| now + millis(life))).await?;
    Ok(token)
}

impl Service {
    pub async fn authenticate(&self, token: &Token, purpose: TokenPurpose) -> Result<Account> {
        let owner = self.store.read().await?.token_owner(token, purpose, now()).await?;
        owner.ok_or(Error::Unauthorized("it is wrong, or belongs to another server"))
    }

    pub fn identity(&self, caller: Account) -> Identity {
        Identity {
            installation: self.installation,
            version: env!("CARGO_PKG_VERSION").into(),
            protocol: PROTOCOL,
            name: caller.name,
            role: caller.role,
        }
    }

    /// Makes the account if it is new.
    pub async fn issue_token(&self, name: Name, role: Role) -> Result<Token> {
        let issued = self.store.write(move |db| {
            Box::pin(async move {
                let account = match db.account(&name, role).await? {
                    Some(account) => account,
                    None => db.add_account(&name, role).await?,
                };
                issue(db, &account, TokenPurpose::Api).await
            })
        });
        issued.await
    }

    pub async fn add_cluster(&self, caller: &Account, name: Name) -> Result<Credentials> {
        require_user(caller)?;
        if name == Name::no_cluster() {
            return Err(invalid!("the name {name} stands for workers outside any cluster").into());
        }
        let added = self.store.write(move |db| {
            Box::pin(async move {
                if db.account(&name, Role::Cluster).await?.is_some() {
                    return Err(Error::Conflict(format!("the cluster {name} exists already")));
                }
                let cluster = db.add_account(&name, Role::Cluster).await?;
                Ok(Credentials { name, token: issue(db, &cluster, TokenPurpose::Api).await? })
            })
        });
        added.await
    }

    pub async fn login_link(&self, caller: Account) -> Result<LoginLink> {
        require_user(&caller)?;
        let code = self.store.write(move |db| {
            Box::pin(async move { issue(db, &caller, TokenPurpose::LoginLink).await })
        });
        Ok(LoginLink { path: format!("/login?code={}", code.await?.expose()) })
    }

    /// Trades a login link's code for a session.
    pub async fn redeem(&self, code: Token) -> Result<Token> {
        // Checked first, so that strangers cannot queue writes.
        self.authenticate(&code, TokenPurpose::LoginLink).await?;
        let session = self.store.write(move |db| {
            Box::pin(async move {
                let owner = db.token_owner(&code, TokenPurpose::LoginLink, now()).await?;
                let owner = owner.ok_or(Error::Unauthorized("the link has been used"))?;
                db.remove_token(&code, now()).await?;
                issue(db, &owner, TokenPurpose::Session).await
            })
        });
        session.await
    }
}
