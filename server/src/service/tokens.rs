//! The tokens of the API.

use gleaner_protocol::accounts::{Credentials, Identity, NewToken, Role, TokenStatus};
use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::{PROTOCOL, Token};
use gleaner_workunits::{Name, invalid};

use super::users::user_for;
use super::{Service, page_of};
use crate::error::{Error, Result};
use crate::model::{Account, TokenPurpose, millis, now};
use crate::rules::rights::Rank;
use crate::store::Db;

const MOST_TOKENS: usize = 100;
const LONGEST_LABEL: usize = 100;

pub async fn issue(
    db: &mut Db,
    owner: Account,
    label: &str,
    expires_at: Option<i64>,
) -> Result<Credentials> {
    let token = Token::for_server(db.certificate().await?.fingerprint);
    let id = db.add_token(&token, &owner, TokenPurpose::Api, label, expires_at).await?;
    Ok(Credentials { name: owner.name, token, id })
}

pub fn in_words(id: i64, label: &str, owner: impl std::fmt::Display) -> String {
    match label {
        "" => format!("token {id} of {owner}"),
        label => format!("token {id} of {owner} ({label})"),
    }
}

/// The account whose tokens the caller manages. Absent for all.
fn own(caller: &Account) -> Result<Option<i64>> {
    caller.require(Rank::User).map(|()| (!caller.is(Rank::Admin)).then_some(caller.id))
}

async fn owner_of(db: &mut Db, caller: &Account, new: &NewToken) -> Result<Account> {
    let (name, role) = match (&new.user, &new.cluster, &new.volunteer) {
        (user, None, None) => {
            let user = user_for(db, caller, user.as_ref().unwrap_or(&caller.name)).await?;
            if new.worker && !user.is(Rank::Contributor) {
                return Err(invalid!("{} is read-only, and may run no units", user.name).into());
            }
            return Ok(Account { only_works: new.worker, ..user });
        }
        (None, Some(name), None) => (name, Role::Cluster),
        (None, None, Some(name)) => (name, Role::Volunteer),
        _ => return Err(invalid!("a token is for one user, cluster or volunteer").into()),
    };
    caller.require(Rank::Admin)?;
    account_named(db, name, role).await
}

/// Of the same kind as `role`.
pub async fn account_named(db: &mut Db, name: &Name, role: Role) -> Result<Account> {
    let missing = || Error::NotFound(format!("{} {name}", role.kind()));
    db.account(name, role).await?.ok_or_else(missing)
}

/// Names that differ only in letter case would be taken for each other.
pub async fn check_name(db: &mut Db, name: &Name, role: Role) -> Result<()> {
    db.namesake(name, role).await?.map_or(Ok(()), |taken| Err(Error::Exists(role.kind(), taken)))
}

/// Adds a cluster or a volunteer.
pub async fn new_account(
    db: &mut Db,
    caller: &Account,
    name: &Name,
    role: Role,
) -> Result<Account> {
    check_name(db, name, role).await?;
    db.log(None, caller.name.as_str(), EventKind::Added, &format!("{role} {name}")).await?;
    db.add_account(name, role).await
}

impl Service {
    pub fn identity(&self, Account { name, role, projects, only_works, .. }: Account) -> Identity {
        let version = env!("CARGO_PKG_VERSION").into();
        Identity {
            installation: self.installation,
            version,
            protocol: PROTOCOL,
            name,
            role,
            projects,
            worker: only_works,
        }
    }

    /// For whoever owns the data folder, as is the next. Makes the account if it is new.
    pub async fn owners_account(&self, name: Name, role: Role) -> Result<Account> {
        let account = self.store.write(move |db| {
            Box::pin(async move {
                match db.account(&name, role).await? {
                    Some(account) => Ok(account),
                    None => db.add_account(&name, role).await,
                }
            })
        });
        account.await
    }

    pub async fn issue_token(&self, name: Name, role: Role, label: String) -> Result<Token> {
        let account = self.owners_account(name, role).await?;
        let issued = self
            .store
            .write(move |db| Box::pin(async move { issue(db, account, &label, None).await }));
        Ok(issued.await?.token)
    }

    pub async fn add_token(&self, caller: Account, new: NewToken) -> Result<Credentials> {
        caller.require(Rank::User)?;
        if new.label.chars().count() > LONGEST_LABEL || new.label.contains(char::is_control) {
            return Err(
                invalid!(Label: "label: it must be one line of at most {LONGEST_LABEL} characters"
                )
                .into(),
            );
        }
        let added = self.store.write(move |db| {
            Box::pin(async move {
                let owner = owner_of(db, &caller, &new).await?;
                if db.tokens(Some(owner.id)).await?.len() >= MOST_TOKENS {
                    return Err(Error::Conflict(format!(
                        "{} has {MOST_TOKENS} tokens; revoke some",
                        owner.name
                    )));
                }
                let added = issue(
                    db,
                    owner,
                    &new.label,
                    new.expires_in.map(|lifecycle| now() + millis(lifecycle)),
                )
                .await?;
                let detail = in_words(added.id, &new.label, &added.name);
                db.log(None, caller.name.as_str(), EventKind::Added, &detail).await.map(|()| added)
            })
        });
        added.await
    }

    pub async fn tokens(&self, caller: &Account, query: &PageQuery) -> Result<Page<TokenStatus>> {
        let tokens = self.store.read().await?.tokens(own(caller)?).await?;
        Ok(page_of(tokens, query, |token| format!("{:019}", token.id)))
    }

    /// Also ends its owner's sessions, but for the one that asks.
    pub async fn revoke_token(
        &self,
        caller: Account,
        id: i64,
        session: Option<Token>,
    ) -> Result<()> {
        let owner = own(&caller)?;
        let revoked = self.store.write(move |db| {
            Box::pin(async move {
                let token = db.tokens(owner).await?.into_iter().find(|token| token.id == id);
                let token = token.ok_or_else(|| match owner {
                    Some(_) => Error::Forbidden(format!("token {id} is none of yours").into()),
                    None => Error::NotFound(format!("token {id}")),
                })?;
                db.revoke_token(id, session.as_ref()).await?;
                db.log(
                    None,
                    caller.name.as_str(),
                    EventKind::Revoked,
                    &in_words(id, &token.label, &token.owner),
                )
                .await
            })
        });
        revoked.await
    }
}
