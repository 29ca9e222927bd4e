//! Passwords, login links and browsers' sessions.

use std::net::IpAddr;
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use argon2::Argon2;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use axum::http::StatusCode;
use gleaner_protocol::Token;
use gleaner_protocol::accounts::{LoginLink, NewPassword};
use gleaner_protocol::events::EventKind;
use gleaner_workunits::{Name, Span, invalid};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::users::user_for;
use super::{Service, restores};
use crate::error::{Error, Result};
use crate::model::{Account, TokenPurpose, millis, now};
use crate::rules::rights::Rank;
use crate::rules::throttle::{Subject, Throttle};
use crate::store::Db;

const LINK_TIME: Span = Span::from_secs(600);
pub const SESSION_TIME: Span = Span::from_secs(14 * 24 * 3600);
const MOST_SESSIONS: i64 = 100;
const PASSWORD_LENGTH: std::ops::RangeInclusive<usize> = 10..=1000;
const HASHING_PATIENCE: Duration = Duration::from_secs(10);

async fn issue(
    db: &mut Db,
    owner: &Account,
    purpose: TokenPurpose,
    lifecycle: Span,
) -> Result<Token> {
    let token = Token::random();
    db.add_token(&token, owner, purpose, "", Some(now() + millis(lifecycle))).await?;
    db.trim_sessions(owner.id, MOST_SESSIONS).await.map(|()| token)
}

async fn begin_session(db: &mut Db, owner: &Account, how: &str) -> Result<Token> {
    db.log(None, owner.name.as_str(), EventKind::LoggedIn, how).await?;
    issue(db, owner, TokenPurpose::Session, SESSION_TIME).await
}

/// Ends the user's sessions, but for the one that asks.
pub async fn put_password(
    db: &mut Db,
    actor: &Name,
    user: &Account,
    hash: &str,
    session: Option<&Token>,
) -> Result<()> {
    db.put_password(user.id, hash).await?;
    db.end_sessions(user.id, session).await?;
    let detail = format!("the password of {}", user.name);
    db.log(None, actor.as_str(), EventKind::Changed, &detail).await
}

fn hash(password: &str) -> Result<String> {
    let hash = Argon2::default().hash_password(password.as_bytes());
    Ok(hash.map_err(|error| invalid!("the password cannot be hashed: {error}"))?.to_string())
}

/// A name with no password takes as long as any other, so that the time tells nothing.
fn verify(password: &str, known: Option<&str>) -> bool {
    match known {
        Some(known) => Argon2::default().verify_password(password.as_bytes(), known).is_ok(),
        None => std::hint::black_box(hash(password)).is_ok_and(|_| false),
    }
}

impl Service {
    fn throttle(&self) -> MutexGuard<'_, Throttle> {
        self.throttle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn hashing<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let busy = || {
            Error::Http(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many logins at once; try again".into(),
            )
        };
        let next_claim = timeout(HASHING_PATIENCE, self.hashing.clone().acquire_owned())
            .await
            .map_err(|_| busy())?;
        Ok(spawn_blocking(move || (work(), next_claim).0).await?)
    }

    pub(super) async fn hash(&self, NewPassword { password }: NewPassword) -> Result<String> {
        if !PASSWORD_LENGTH.contains(&password.chars().count()) {
            let (least, most) = PASSWORD_LENGTH.into_inner();
            return Err(
                invalid!(Password: "password: it must have from {least} to {most} characters")
                    .into(),
            );
        }
        self.hashing(move || hash(&password)).await?
    }

    /// Gives the user, if the password is theirs. Wrong guesses are slowed.
    async fn try_password(
        &self,
        name: Option<Name>,
        password: String,
        from: IpAddr,
    ) -> Result<Option<Account>> {
        let subjects = [
            Subject::Name(name.as_ref().map(Name::to_string).unwrap_or_default()),
            Subject::address(from),
        ];
        self.throttle().take(&subjects, self.began.elapsed()).map_err(|wait| {
            let wait = Span::from_secs(wait.as_secs() + 1);
            Error::Http(
                StatusCode::TOO_MANY_REQUESTS,
                format!("too many wrong passwords; try again in {wait}"),
            )
        })?;
        let (user, known) = match &name {
            Some(name) => self.store.read().await?.password_of(name).await?.unzip(),
            None => (None, None),
        };
        let is_right = self.hashing(move || verify(&password, known.as_deref())).await?;
        if is_right {
            self.throttle().give_back(&subjects);
        }
        Ok(user.filter(|_| is_right))
    }

    /// Gives a session.
    pub async fn log_in(&self, name: &str, password: String, from: IpAddr) -> Result<Token> {
        if self.store.read().await?.awaits_confirmation().await? {
            return Err(restores::wait());
        }
        let Some(user) = self.try_password(name.trim().parse().ok(), password, from).await? else {
            tracing::warn!("a login from {from} failed");
            return Err(Error::Unauthorized("the name or the password is wrong"));
        };
        self.store
            .write(move |db| {
                Box::pin(async move { begin_session(db, &user, &format!("from {from}")).await })
            })
            .await
    }

    pub async fn log_out(&self, session: Token) -> Result<()> {
        self.store.write(move |db| Box::pin(async move { db.remove_token(&session).await })).await
    }

    pub async fn has_password(&self, caller: &Account) -> Result<bool> {
        Ok(self.store.read().await?.password_of(&caller.name).await?.is_some())
    }

    /// A browser may have been left logged in, so it must show the password before it sets another.
    pub async fn confirm_password(
        &self,
        caller: &Account,
        password: &str,
        from: IpAddr,
    ) -> Result<()> {
        let name = Some(caller.name.clone());
        if self.has_password(caller).await?
            && self.try_password(name, password.into(), from).await?.is_none()
        {
            return Err(invalid!(Current: "this is not your password").into());
        }
        Ok(())
    }

    pub async fn set_password(
        &self,
        caller: &Account,
        name: &Name,
        password: NewPassword,
        session: Option<Token>,
    ) -> Result<()> {
        let user = user_for(&mut self.store.read().await?, caller, name).await?;
        let (hash, actor) = (self.hash(password).await?, caller.name.clone());
        let set = self.store.write(move |db| {
            Box::pin(async move { put_password(db, &actor, &user, &hash, session.as_ref()).await })
        });
        set.await
    }

    pub async fn login_link(&self, caller: Account) -> Result<LoginLink> {
        caller.require(Rank::User)?;
        let code = self.store.write(move |db| {
            Box::pin(async move { issue(db, &caller, TokenPurpose::LoginLink, LINK_TIME).await })
        });
        Ok(LoginLink { path: format!("/login?code={}", code.await?.expose()) })
    }

    /// Trades a login link's code for a session.
    pub async fn redeem(&self, code: Token) -> Result<Token> {
        let used = || Error::Unauthorized("the link has been used, or is over ten minutes old");
        // Checked first, so that strangers cannot queue writes.
        self.store
            .read()
            .await?
            .token_owner(&code, TokenPurpose::LoginLink)
            .await?
            .ok_or_else(used)?;
        let session = self.store.write(move |db| {
            Box::pin(async move {
                let owner =
                    db.token_owner(&code, TokenPurpose::LoginLink).await?.ok_or_else(used)?;
                db.remove_token(&code).await?;
                begin_session(db, &owner, "with a link").await
            })
        });
        session.await
    }
}
