//! Who has a token, when it was last used, and the alarm when one is refused.

use std::net::IpAddr;

use gleaner_protocol::Token;
use gleaner_protocol::events::EventKind;
use gleaner_workunits::Span;

use super::{Service, restores, tokens};
use crate::error::{Error, Result};
use crate::model::{Account, TokenPurpose, now};
use crate::rules::alarms::Alarm;
use crate::store::Bearer;

/// In milliseconds. A write for each call would double the writes.
const USE_IS_NOTED_EVERY: i64 = 60_000;
const DAY: Span = Span::from_secs(24 * 3600);
const MONTH: Span = Span::from_secs(30 * 24 * 3600);
/// Anybody can send a wrong token, so only this many addresses a day are told of.
const MOST_STRANGERS: usize = 5;
const UNKNOWN: &str = "it is wrong, or not from this server";
const STRANGER: &str = "from ";

fn refusal(bearer: Option<&Bearer>, why: &str, from: IpAddr) -> Alarm {
    let (subject, which, kept_for) = match bearer {
        Some(Bearer { id, label, owner, .. }) => {
            let owner = format!("{} {}", owner.role.kind(), owner.name);
            (id.to_string(), tokens::in_words(*id, label, owner), MONTH)
        }
        None => (format!("{STRANGER}{from}"), "a token".to_owned(), DAY),
    };
    let detail = format!("{which}, sent from {from}, was refused: {why}");
    Alarm { kept_for, ..Alarm::new(EventKind::TokenRefused, subject, detail) }
}

impl Service {
    pub async fn authenticate(&self, token: &Token, from: IpAddr) -> Result<Account> {
        let bearer = self.store.read().await?.bearer(token).await?;
        let (why, error) = match &bearer {
            Some(Bearer { flaw: Some(why), .. }) => (*why, Error::Unauthorized(why)),
            Some(Bearer { is_unconfirmed: true, .. }) => return Err(restores::wait()),
            Some(bearer) => return Ok(self.admit(bearer).await),
            None if self.store.read().await?.awaits_confirmation().await? => (
                "it is not in the backup; replace it before `gleaner token confirm`",
                restores::wait(),
            ),
            None => (UNKNOWN, Error::Unauthorized(UNKNOWN)),
        };
        // A full disk must not change the answer.
        let _ = self.tell_of(refusal(bearer.as_ref(), why, from)).await;
        Err(error)
    }

    async fn admit(&self, bearer: &Bearer) -> Account {
        let is_noted = bearer.used_at.is_some_and(|at| now() - at < USE_IS_NOTED_EVERY);
        if !is_noted && !self.store.is_failing() {
            let id = bearer.id;
            let _ = self.store.write(move |db| Box::pin(db.note_use(id))).await;
        }
        bearer.owner.clone()
    }

    async fn tell_of(&self, refusal: Alarm) -> Result<()> {
        let standing = self.store.read().await?.alarms().await?;
        let strangers = standing.iter().filter(|it| it.subject.starts_with(STRANGER)).count();
        let is_one_too_many = refusal.subject.starts_with(STRANGER) && strangers >= MOST_STRANGERS;
        if is_one_too_many || standing.iter().any(|it| refusal.is(it)) {
            return Ok(());
        }
        self.change_alarms(vec![refusal], Vec::new()).await
    }

    pub async fn owner_of_session(&self, session: &Token) -> Result<Account> {
        let owner = self.store.read().await?.token_owner(session, TokenPurpose::Session).await?;
        owner.ok_or(Error::Unauthorized("the session has ended"))
    }
}
