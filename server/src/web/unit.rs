//! A unit's page: its attempts with their logs, its checkpoints and its output files.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::jobs::{AttemptLog, AttemptsQuery, JobStatus};
use gleaner_protocol::units::UnitStatus;
use gleaner_workunits::output::Output;
use gleaner_workunits::{JobId, Span, UnitIndex};
use serde::Deserialize;

use super::show;
use super::visit::{self, Visit};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::model::Account;
use crate::service::Service;

const ATTEMPTS: u32 = 10;
/// How much of the end of each log is shown.
const LOG_BYTES: u64 = 16 << 10;

pub struct UnitView {
    pub status: UnitStatus,
    /// Newest first.
    pub attempts: Vec<AttemptLog>,
    /// The number of the newest attempt that is left for another page, or 0.
    pub earlier: u32,
}

/// At most one page of a unit's attempts, from after a number on.
pub async fn attempts_after(
    service: &Service,
    user: &Account,
    job: JobId,
    unit: UnitIndex,
    number: u32,
) -> Result<Vec<AttemptLog>> {
    let query = AttemptsQuery {
        after: Some(format!("{unit}.{number}")),
        unit: Some(unit),
        ..AttemptsQuery::default()
    };
    Ok(service.attempts(user, job, &query).await?.items)
}

impl UnitView {
    pub async fn read(
        service: &Service,
        user: &Account,
        job: JobId,
        unit: UnitIndex,
        up_to: Option<u32>,
    ) -> Result<Self> {
        let status = service.unit(user, job, unit).await?;
        let last = up_to.unwrap_or(u32::MAX).min(status.latest_attempt);
        let (earlier, mut attempts) = (last.saturating_sub(ATTEMPTS), Vec::<AttemptLog>::new());
        loop {
            let after = attempts.last().map_or(earlier, |attempt| attempt.number);
            let mut more = attempts_after(service, user, job, unit, after).await?;
            more.retain(|attempt| attempt.number <= last);
            if more.is_empty() {
                attempts.reverse();
                return Ok(Self { status, attempts, earlier });
            }
            attempts.append(&mut more);
        }
    }
}

pub fn end_of(log: &Output) -> String {
    let skipped = log.written().saturating_sub(LOG_BYTES);
    format!(
        "{}{}",
        if skipped > 0 { "…" } else { "" },
        show::plain(&String::from_utf8_lossy(&log.after(skipped)))
    )
}

#[derive(Template)]
#[template(path = "unit.html")]
struct UnitPage {
    visit: Visit,
    job: JobStatus,
    unit: UnitView,
}

#[derive(Deserialize)]
pub struct Place {
    up_to: Option<u32>,
}

pub async fn page(
    app: App,
    visit: Visit,
    Path((id, index)): Path<(JobId, UnitIndex)>,
    Query(Place { up_to }): Query<Place>,
) -> Result<Response> {
    let job = app.status(visit.user()?, id, Span::ZERO).await?;
    let unit = UnitView::read(&app, visit.user()?, id, index, up_to).await?;
    visit::page(StatusCode::OK, &UnitPage { visit, job, unit })
}
