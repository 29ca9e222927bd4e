//! Users, their roles and their projects.

use gleaner_protocol::accounts::{Credentials, NewPassword, NewUser, Role, User, UserChange};
use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_workunits::{Name, invalid};

use super::events::SERVER;
use super::{Service, page_of, sessions, tokens};
use crate::ADMIN;
use crate::error::{Error, Result};
use crate::model::Account;
use crate::rules::rights::Rank;
use crate::store::Db;

/// Gives a user, to that user or to an administrator.
pub async fn user_for(db: &mut Db, caller: &Account, name: &Name) -> Result<Account> {
    caller.require(if caller.name == *name { Rank::User } else { Rank::Admin })?;
    tokens::account_named(db, name, Role::Member).await
}

async fn standing(db: &mut Db, name: &Name) -> Result<User> {
    let user = db.users().await?.into_iter().find(|user| user.name == *name);
    user.ok_or_else(|| Error::NotFound(format!("user {name}")))
}

/// Writes the user, and says in words what they now are.
async fn put(db: &mut Db, id: i64, user: &mut User) -> Result<String> {
    if !user.role.is_a_users() {
        return Err(invalid!(Role: "role: `gleaner {0} add` makes a {0}", user.role).into());
    }
    if user.name.as_str() == ADMIN && (user.role != Role::Admin || user.disabled || user.retired) {
        return Err(
            invalid!(Role: "role: {ADMIN} stays an administrator, so that there always is one")
                .into(),
        );
    }
    user.projects.sort();
    user.projects.dedup();
    for project in &user.projects {
        db.project_id(project)
            .await?
            .ok_or_else(|| invalid!(Projects: "projects: there is no project {project}"))?;
    }
    db.put_user(id, user).await?;
    if user.disabled || user.retired {
        db.end_sessions(id, None).await?;
    }
    let projects: String = user.projects.iter().map(|project| format!(", in {project}")).collect();
    Ok(format!(
        "user {}: {}{projects}{}{}",
        user.name,
        user.role,
        if user.disabled { ", disabled" } else { "" },
        if user.retired { ", retired" } else { "" }
    ))
}

impl Service {
    pub async fn users(&self, caller: &Account, query: &PageQuery) -> Result<Page<User>> {
        caller.require(Rank::Admin)?;
        Ok(page_of(self.store.read().await?.users().await?, query, |user| user.name.to_string()))
    }

    pub async fn user(&self, caller: &Account, name: &Name) -> Result<User> {
        caller.require(Rank::Admin)?;
        standing(&mut self.store.read().await?, name).await
    }

    pub async fn add_user(
        &self,
        caller: Account,
        NewUser { name, role, projects }: NewUser,
    ) -> Result<Credentials> {
        caller.require(Rank::Admin)?;
        if name.as_str() == SERVER {
            return Err(
                invalid!(Name: "name: in the event log, {SERVER} stands for the server itself")
                    .into(),
            );
        }
        let added = self.store.write(move |db| {
            Box::pin(async move {
                tokens::check_name(db, &name, Role::Member).await?;
                let account = db.add_account(&name, Role::Member).await?;
                let projects = projects.unwrap_or_else(|| vec![Name::default_project()]);
                let mut user = User {
                    name,
                    role,
                    projects,
                    disabled: false,
                    retired: false,
                    has_password: false,
                };
                let detail = put(db, account.id, &mut user).await?;
                db.log(None, caller.name.as_str(), EventKind::Added, &detail).await?;
                tokens::issue(db, account, "", None).await
            })
        });
        added.await
    }

    /// With a password, either both take effect or neither.
    pub async fn change_user(
        &self,
        caller: Account,
        name: Name,
        change: UserChange,
        password: Option<NewPassword>,
    ) -> Result<User> {
        caller.require(Rank::Admin)?;
        let hash = match password {
            Some(password) => Some(self.hash(password).await?),
            None => None,
        };
        let changed = self.store.write(move |db| {
            Box::pin(async move {
                let account = user_for(db, &caller, &name).await?;
                if let Some(hash) = hash {
                    sessions::put_password(db, &caller.name, &account, &hash, None).await?;
                }
                let old = standing(db, &name).await?;
                let mut user = User {
                    role: change.role.unwrap_or(old.role),
                    projects: change.projects.unwrap_or(old.projects),
                    disabled: change.disabled.unwrap_or(old.disabled),
                    retired: change.retired.unwrap_or(old.retired),
                    ..old
                };
                let detail = put(db, account.id, &mut user).await?;
                db.log(None, caller.name.as_str(), EventKind::Changed, &detail).await.map(|()| user)
            })
        });
        changed.await
    }
}
