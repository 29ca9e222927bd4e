//! A backup brings back the tokens and users that were revoked after it. So a restored server
//! admits only new tokens, until an administrator has looked through the others.

use std::sync::Arc;

use axum::http::StatusCode;
use gleaner_protocol::Token;
use gleaner_protocol::events::EventKind;

use super::{Service, alarms};
use crate::error::{Error, Result};
use crate::model::Account;
use crate::rules::alarms::Alarm;
use crate::rules::rights::Rank;

const ADVICE: &str = "the server was restored from a backup, and admits only its new admin.token; \
                      revoke what should not come back, replace the tokens that are newer than \
                      the backup, and then run `gleaner token confirm`";

/// Workers and scavengers take this for an outage, and so keep their work.
pub fn wait() -> Error {
    let wait = "the server was restored from a backup; wait until its administrator has run \
                `gleaner token confirm` with the new admin.token";
    Error::Http(StatusCode::SERVICE_UNAVAILABLE, wait.into())
}

impl Service {
    /// `is_a_backup`: the data folder says so, whatever the database does.
    pub async fn notice_a_restore(&self, is_a_backup: bool) -> Result<()> {
        let recipients = Arc::clone(&self.alerts);
        let noticed = self.store.write(move |db| {
            Box::pin(async move {
                if db.take_origin().await? || is_a_backup {
                    db.begin_restore().await?;
                    let alarm = Alarm::new(EventKind::Restored, "", ADVICE.into());
                    alarms::tell(db, &recipients, &alarm).await?;
                } else if db.awaits_confirmation().await? {
                    tracing::warn!("{ADVICE}");
                }
                Ok(())
            })
        });
        noticed.await
    }

    /// Whether the token would be told to wait.
    pub async fn is_held(&self, token: &Token) -> Result<bool> {
        let mut db = self.store.read().await?;
        let is_new = db.bearer(token).await?.is_some_and(|bearer| !bearer.is_unconfirmed);
        Ok(!is_new && db.awaits_confirmation().await?)
    }

    pub async fn confirm_tokens(&self, caller: Account) -> Result<()> {
        caller.require(Rank::Admin)?;
        let confirmed = self.store.write(move |db| {
            Box::pin(async move {
                if db.confirm_restore().await? {
                    let detail = "the backup's tokens and users: confirmed";
                    db.log(None, caller.name.as_str(), EventKind::Changed, detail).await?;
                }
                Ok(())
            })
        });
        confirmed.await
    }
}
