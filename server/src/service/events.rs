//! The log of each job, and of the whole grid.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use gleaner_protocol::events::{Alert, EventKind, EventsQuery, JobEvent, Notification};
use gleaner_protocol::jobs::{Page, PageQuery, UnitCounts};
use gleaner_workunits::JobId;

use super::{Service, job_for, parse_cursor, samples};
use crate::error::{Error, Result};
use crate::model::{Account, Job, now};
use crate::rules::rights::{Rank, Right};
use crate::rules::{milestones, search};
use crate::store::Db;

/// The actor of what nobody asked for.
pub const SERVER: &str = "server";
const EVENTS_PER_PAGE: i64 = 100;

/// Writes a job that has changed. Its log and the messages about it are in the same commit.
pub async fn save(db: &mut Db, job: &mut Job, actor: &str) -> Result<()> {
    samples::follow(db, job).await?;
    for (event, detail) in milestones::take(&mut job.progress) {
        let actor = if event == EventKind::Paused { SERVER } else { actor };
        db.log(job.id, actor, event, &detail).await?;
        if !milestones::is_sent_out(event) {
            continue;
        }
        let news = notification(job, event);
        if let Some(url) = &job.spec.webhook {
            db.add_message(Some(job.id), url, &news).await?;
        }
        if job.progress.successor.is_none() {
            let UnitCounts { total, done, failed, .. } = job.progress.counts();
            let counts = format!("{done} of {total} units are done, and {failed} have failed.");
            let lines =
                [news.text, detail, if job.spec.mpi.is_none() { counts } else { String::new() }];
            notify(
                db,
                job,
                event,
                Vec::from_iter(lines.into_iter().filter(|it| !it.is_empty())).join("\n"),
            )
            .await?;
        }
    }
    let (kept, progress) = (job.kept_work().map(|(kept, _)| kept), &mut job.progress);
    let is_going = progress.has_begun && !progress.is_paused() && progress.halt.is_none();
    progress.pace.note(is_going.then_some(progress.work()), now());
    progress.kept_pace.note(kept.filter(|_| is_going), now());
    let is_at_work = progress.counts().running > 0 && progress.mpi.is_none();
    let is_expected = progress.wants_workers() || (is_at_work && !progress.is_paused());
    progress.quiet_since = is_expected.then(|| progress.quiet_since.unwrap_or_else(now));
    db.put_job(job).await
}

/// Sends the mail that a job asks for.
pub async fn notify(db: &mut Db, job: &Job, event: EventKind, text: String) -> Result<()> {
    let Some(address) = &job.spec.notify else { return Ok(()) };

    db.add_message(Some(job.id), &address.to_string(), &Alert { event, at: now() / 1000, text })
        .await
}

fn notification(job: &Job, event: EventKind) -> Notification {
    let (id, name, state) = (job.id, job.spec.title().to_owned(), job.progress.state());
    let verdict = search::verdict(job).map(|(verdict, _)| verdict);
    let remark = match (job.progress.sample.and(job.progress.estimate.as_ref()), verdict) {
        (Some(estimate), _) if event == EventKind::Paused => format!(", at {estimate}"),
        (_, Some(verdict)) => format!(", {verdict}"),
        _ => String::new(),
    };
    let text = format!("job {id} ({name}): {event}{remark}");
    Notification { id, name, state, event, verdict, at: now() / 1000, text }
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

    /// Of every job and of the grid itself.
    pub async fn all_events(
        &self,
        caller: &Account,
        EventsQuery { since }: EventsQuery,
        query: &PageQuery,
    ) -> Result<Page<JobEvent>> {
        caller.require(Rank::Operator)?;
        let start = query.cursor().map_or(Ok(since.map_or(i64::MAX, |_| 0)), parse_cursor)?;
        let (mut db, mut names) = (self.store.read().await?, HashMap::new());
        let mut events = match since {
            Some(time) => {
                db.events_since(time.saturating_mul(1000), start, EVENTS_PER_PAGE).await?
            }
            None => db.events_before(start, EVENTS_PER_PAGE).await?,
        };
        for (id, event) in events.iter_mut().filter_map(|(_, it)| Some((it.job?, it))) {
            if let Entry::Vacant(name) = names.entry(id) {
                name.insert(match db.job(id).await {
                    Err(Error::NotFound(_)) => None,
                    job => Some(job?.spec.title().to_owned()),
                });
            }
            event.job_name = names[&id].clone();
        }
        Ok(page(events, start))
    }
}
