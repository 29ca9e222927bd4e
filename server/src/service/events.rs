//! Jobs' event logs and webhooks.

use std::time::Duration;

use futures_util::future::join_all;
use gleaner_protocol::jobs::{EventKind, JobEvent, Notification, Page, PageQuery};
use gleaner_workunits::JobId;
use tokio::time::timeout;

use super::{Service, job_for, parse_cursor};
use crate::error::Result;
use crate::model::{Account, Job, now};
use crate::rules::milestones;
use crate::rules::rights::{Rank, Right};
use crate::store::{Db, Delivery};
use crate::webhook;

/// The actor of what nobody asked for.
pub const SERVER: &str = "server";
const EVENTS_PER_PAGE: i64 = 100;
const CALLS_AT_ONCE: i64 = 16;
/// In milliseconds: longer than a call can take.
const CALL_TIME: i64 = 30_000;
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// The pause doubles from 2 s, so the last try is after some four hours.
const MOST_TRIES: u32 = 14;

/// Writes a job that has changed. Its log and its webhook's call are in the same commit.
pub async fn save(db: &mut Db, job: &mut Job, actor: &str) -> Result<()> {
    for (event, detail) in milestones::take(&mut job.progress) {
        let actor = if event == EventKind::Paused { SERVER } else { actor };
        db.log(job.id, actor, event, &detail).await?;
        if let Some(url) =
            job.spec.webhook.as_ref().filter(|_| milestones::calls_the_webhook(event))
        {
            let (id, name, state) = (job.id, job.spec.title().to_owned(), job.progress.state());
            let text = format!("job {id} ({name}): {event}");
            db.add_delivery(url, &Notification { id, name, state, event, at: now() / 1000, text })
                .await?;
        }
    }
    let (work, is_going) = (
        job.progress.work(),
        job.progress.has_begun && job.progress.pause.is_none() && job.progress.halt.is_none(),
    );
    job.progress.pace.note(is_going.then_some(work), now());
    db.put_job(job).await
}

fn page(events: Vec<(i64, JobEvent)>, start: i64) -> Page<JobEvent> {
    let (places, items): (Vec<i64>, _) = events.into_iter().unzip();
    Page { items, cursor: places.last().unwrap_or(&start).to_string() }
}

impl Service {
    pub async fn events(
        &self,
        caller: &Account,
        job: JobId,
        query: &PageQuery,
    ) -> Result<Page<JobEvent>> {
        let mut db = self.store.read().await?;
        job_for(&mut db, caller, Right::See, job).await?;
        let after = query.cursor().map_or(Ok(0), parse_cursor)?;
        Ok(page(db.events_after(job, after, EVENTS_PER_PAGE).await?, after))
    }

    /// Of every job and of the grid itself, newest first.
    pub async fn all_events(&self, caller: &Account, query: &PageQuery) -> Result<Page<JobEvent>> {
        caller.require(Rank::Operator)?;
        let before = query.cursor().map_or(Ok(i64::MAX), parse_cursor)?;
        Ok(page(self.store.read().await?.events_before(before, EVENTS_PER_PAGE).await?, before))
    }

    /// Never returns.
    pub async fn keep_calling_webhooks(&self) {
        let mut endings = self.wakeups.job_ended.subscribe();
        loop {
            if let Err(error) = self.call_webhooks().await {
                tracing::error!("cannot call webhooks: {error}");
            }
            let _ = timeout(LOOK_EVERY, endings.changed()).await;
        }
    }

    async fn call_webhooks(&self) -> Result<()> {
        if !self.store.read().await?.has_due_deliveries(now()).await? {
            return Ok(());
        }
        let due = self
            .store
            .write(|db| Box::pin(db.claim_deliveries(now(), now() + CALL_TIME, CALLS_AT_ONCE)))
            .await?;
        join_all(due.into_iter().map(|delivery| self.deliver(delivery))).await.into_iter().collect()
    }

    async fn deliver(&self, Delivery { id, url, body, tries }: Delivery) -> Result<()> {
        // The list may have changed since the job was submitted.
        let (outcome, is_last) = match webhook::check(&url, &self.webhook_hosts) {
            Ok(url) => (webhook::call(url, &body).await, tries + 1 >= MOST_TRIES),
            Err(error) => (Err(error.0), true),
        };
        let noted = self.store.write(move |db| {
            Box::pin(async move {
                let detail = match outcome {
                    Ok(()) => "called".to_owned(),
                    Err(cause) if is_last => format!("given up: {cause}"),
                    Err(_) => return db.postpone_delivery(id, now() + (2000 << tries)).await,
                };
                match db.remove_delivery(id).await? {
                    true => db.log(body.id, SERVER, EventKind::Webhook, &detail).await,
                    false => Ok(()),
                }
            })
        });
        noted.await
    }
}
