//! Sends webhook calls, mails and alerts, until they arrive.

use std::time::Duration;

use futures_util::future::join_all;
use gleaner_protocol::events::{Alert, EventKind};
use serde::Deserialize;
use tokio::time::timeout;

use super::Service;
use super::events::SERVER;
use crate::error::Result;
use crate::model::now;
use crate::store::Message;
use crate::{Recipient, webhook};

const SENT_AT_ONCE: i64 = 16;
/// In milliseconds: longer than sending one can take.
const SENDING_TIME: i64 = 30_000;
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// The pause doubles from 2 s, so the last try is after some four hours.
const MOST_TRIES: u32 = 14;

fn is_a_mail(address: &str) -> bool {
    matches!(address.parse(), Ok(Recipient::Mail(_)))
}

impl Service {
    /// Returns when the server closes, after a last look.
    pub async fn keep_sending_messages(&self) {
        let mut endings = self.wakeups.job_ended.subscribe();
        loop {
            let is_the_last = self.closing.is_cancelled();
            if let Err(error) = self.send_messages().await {
                tracing::error!("cannot call webhooks or send mails: {error}");
            }
            if is_the_last {
                return;
            }
            self.closing.run_until_cancelled(timeout(LOOK_EVERY, endings.changed())).await;
        }
    }

    async fn send_messages(&self) -> Result<()> {
        if !self.store.read().await?.has_due_messages(now()).await? {
            return Ok(());
        }
        let due = self
            .store
            .write(|db| Box::pin(db.claim_messages(now(), now() + SENDING_TIME, SENT_AT_ONCE)))
            .await?;
        join_all(due.into_iter().map(|message| self.send(message))).await.into_iter().collect()
    }

    /// The outer error is one that no later try would mend.
    async fn try_to_send(&self, message: &Message) -> Result<Result<(), String>, String> {
        let Message { job, address, body, .. } = message;
        if job.is_some() && !is_a_mail(address) {
            // The list may have changed since the job was submitted.
            let url = webhook::check(address, &self.webhook_hosts).map_err(|error| error.0)?;
            return Ok(webhook::call(url, body).await);
        }
        let recipient = address.parse::<Recipient>().map_err(|error| error.0)?;
        let alert = Alert::deserialize(body).map_err(|error| error.to_string())?;
        Ok(recipient.send(&alert, *job).await)
    }

    async fn send(&self, message: Message) -> Result<()> {
        let outcome = self.try_to_send(&message).await;
        let Message { id, job, tries, address, .. } = message;
        let (kind, done) = if is_a_mail(&address) {
            (EventKind::Mail, "sent")
        } else {
            (EventKind::Webhook, "called")
        };
        let noted = self.store.write(move |db| {
            Box::pin(async move {
                let detail = match outcome {
                    Ok(Ok(())) => job.map(|_| done.to_owned()),
                    Ok(Err(cause)) if tries + 1 < MOST_TRIES => {
                        if job.is_none() || kind == EventKind::Mail {
                            tracing::warn!("cannot send an alert or a mail: {cause}; trying again");
                        }
                        return db.postpone_message(id, now() + (2000 << tries)).await;
                    }
                    Ok(Err(cause)) | Err(cause) => Some(format!("given up: {cause}")),
                };
                match (db.remove_message(id).await?, detail) {
                    (true, Some(detail)) => db.log(job, SERVER, kind, &detail).await,
                    _ => Ok(()),
                }
            })
        });
        noted.await
    }
}
