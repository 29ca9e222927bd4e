//! Volunteers' accounts and their credit.

use gleaner_protocol::accounts::{Credentials, Role};
use gleaner_protocol::events::EventKind;
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::volunteers::{VolunteerChange, VolunteerState, VolunteerStatus};
use gleaner_workunits::{Name, VolunteerId};

use super::{Service, page_of, tokens};
use crate::error::{Error, Result};
use crate::model::{Account, hours};
use crate::rules::quorum::Volunteer;
use crate::rules::rights::Rank;
use crate::store::Db;

fn describe(volunteer: Volunteer) -> VolunteerStatus {
    let (state, Volunteer { name, credit, agreed, disagreed, .. }) = (volunteer.state(), volunteer);
    VolunteerStatus { name, state, credit_core_hours: hours(credit), agreed, disagreed }
}

/// The projects whose units a volunteer may be given now.
pub async fn projects_for(db: &mut Db, volunteer: VolunteerId) -> Result<Vec<Name>> {
    let refusal = match db.volunteer(volunteer).await?.state() {
        VolunteerState::Active => return db.projects_for_volunteers().await,
        VolunteerState::Barred => {
            "your results have disagreed with others' too often; ask the server's administrator"
        }
        VolunteerState::Disabled => "your account is disabled",
    };
    Err(Error::Forbidden(refusal.into()))
}

impl Service {
    pub async fn add_volunteer(&self, caller: Account, name: Name) -> Result<Credentials> {
        caller.require(Rank::Admin)?;
        let added = self.store.write(move |db| {
            Box::pin(async move {
                let volunteer = tokens::new_account(db, &caller, &name, Role::Volunteer).await?;
                db.add_volunteer(volunteer.id).await?;
                tokens::issue(db, volunteer, "", None).await
            })
        });
        added.await
    }

    /// The most credit first. A volunteer sees only their own.
    pub async fn volunteers(
        &self,
        caller: &Account,
        query: &PageQuery,
    ) -> Result<Page<VolunteerStatus>> {
        let mut db = self.store.read().await?;
        let volunteers = match caller.volunteer() {
            Some(own) => vec![db.volunteer(own).await?],
            None => {
                caller.require(Rank::User)?;
                db.volunteers().await?
            }
        };
        let rank = |it: &Volunteer| format!("{:019}.{}", i64::MAX - it.credit, it.name);
        let Page { items, cursor } = page_of(volunteers, query, rank);
        Ok(Page { items: items.into_iter().map(describe).collect(), cursor })
    }

    pub async fn change_volunteer(
        &self,
        caller: Account,
        name: Name,
        change: VolunteerChange,
    ) -> Result<VolunteerStatus> {
        caller.require(Rank::Admin)?;
        let changed = self.store.write(move |db| {
            Box::pin(async move {
                let account = tokens::account_named(db, &name, Role::Volunteer).await?;
                let mut volunteer = db.volunteer(VolunteerId(account.id)).await?;
                if let Some(disabled) = change.disabled {
                    (volunteer.disabled, volunteer.doubt) = (disabled, 0);
                    db.put_volunteer(&volunteer).await?;
                    db.review_votes_of(volunteer.id).await?;
                    let detail = format!("volunteer {name}: {}", volunteer.state());
                    db.log(None, caller.name.as_str(), EventKind::Changed, &detail).await?;
                }
                Ok(describe(volunteer))
            })
        });
        changed.await.inspect(|_| self.wakeups.wake_all())
    }
}
