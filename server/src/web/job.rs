//! A job's page, and its buttons.

use std::num::NonZero;
use std::sync::Arc;

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::jobs::{
    Action, JobStatus, Page, PageQuery, ResultOrder, ResultsQuery, UnitCounts, UnitResult,
};
use gleaner_protocol::search::{CoreHours, SatVerdict};
use gleaner_protocol::units::{Cause, Tile};
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::{JobId, JobSpec, Span, UnitIndex, invalid, params, random_hex};
use serde::Deserialize;

use super::form::Posted;
use super::unit::UnitView;
use super::visit::{self, Visit};
use super::{show, submit};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::rules::rights::Right;
use crate::service::Author;

const ROWS: usize = 15;
/// Of parameters, and of fields. The downloads have them all.
const COLUMNS: usize = 10;
const CELL: usize = 80;

#[derive(Deserialize)]
pub struct Place {
    /// The first unit of the results.
    from: Option<i64>,
    /// The failures after this unit.
    failed_after: Option<String>,
    /// Goes to this unit's page.
    unit: Option<UnitIndex>,
}

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage {
    visit: Visit,
    job: JobStatus,
    spec: Arc<JobSpec>,
    tiles: Vec<Tile>,
    causes: Page<Cause>,
    rows: Vec<UnitResult>,
    /// The first unit of the next page of results.
    next: Option<UnitIndex>,
    place: Place,
    /// An MPI job's only one.
    unit: Option<UnitView>,
}

impl JobPage {
    fn command(&self) -> String {
        shlex::try_join(self.spec.command.iter().map(String::as_str)).unwrap_or_default()
    }

    /// What it would make sense for this user to do now, with any question to ask first.
    fn actions(&self) -> Vec<(&'static str, &'static str)> {
        let JobStatus { state, units, open, mpi, project, stopped_by, .. } = &self.job;
        let is_cut_short = *state == JobState::Cancelled || stopped_by.is_some();
        let may = |right| self.visit.user().is_ok_and(|user| user.may(right, project));
        let (steers, works, is_paused) =
            (may(Right::Steer), may(Right::Work), *state == JobState::Paused);
        let is_with_a_cluster = mpi.as_ref().is_some_and(|place| place.cluster.is_some());
        let all = [
            ("pause", "", steers && !state.is_over() && !is_paused && !is_with_a_cluster),
            ("resume", "", steers && (is_paused || stopped_by.is_some())),
            ("retry", "", steers && units.failed > 0 && !is_cut_short),
            ("close", "Take no more units?", works && *open),
            ("rerun", "Run all of it again, as a new job?", works),
            ("cancel", "Cancel the job? Its results so far are kept.", steers && !state.is_over()),
            (
                "delete",
                "Delete the job with its results and files, for good?",
                works && state.is_over(),
            ),
        ];
        all.into_iter().filter(|it| it.2).map(|(action, question, _)| (action, question)).collect()
    }

    fn params(&self) -> impl Iterator<Item = &String> {
        self.job.columns.params.iter().take(COLUMNS)
    }

    fn fields(&self) -> impl Iterator<Item = &String> {
        self.job.columns.fields.iter().take(COLUMNS)
    }

    fn param_cells(&self, row: &UnitResult) -> Vec<String> {
        self.params()
            .map(|name| show::cut(row.params.get(name).map_or("", String::as_str), CELL))
            .collect()
    }

    /// Its fields where the job has any, and else its standard output.
    fn answer_cells(&self, row: &UnitResult) -> Vec<String> {
        let field =
            |name| row.fields.get(name).map(|value| params::as_text(value)).unwrap_or_default();
        let mut cells: Vec<String> = self.fields().map(field).collect();
        cells.extend(cells.is_empty().then(|| row.stdout.clone()));
        cells.iter().map(|cell| show::cut(cell, CELL)).collect()
    }

    fn failures_grouped(&self) -> i64 {
        self.causes.items.iter().map(|cause| cause.count).sum()
    }
}

/// A few failures among many units mark a tile, and do not colour it.
fn tile_look(
    &UnitCounts { total, waiting, running, done, failed, cancelled }: &UnitCounts,
) -> String {
    let colour = match () {
        () if total == 0 => "split",
        () if 2 * failed > total => return "failed".to_owned(),
        () if running > 0 => "running",
        () if done > 0 && waiting + cancelled > 0 => "begun",
        () if cancelled > 0 => "cancelled",
        () if waiting > 0 => "waiting",
        () => "done",
    };
    format!("{colour}{}", if failed > 0 { " marked" } else { "" })
}

fn tile_title(Tile { first, units, split }: &Tile) -> String {
    let states = show::by_state(units).into_iter().chain([("split", *split)]);
    let states = states.filter(|(_, count)| *count > 0);
    match units.total + split {
        1 => format!("unit {first}: {}", show::list(states.map(|(state, _)| state))),
        _ => format!(
            "from unit {first}: {}",
            show::list(states.map(|(state, count)| format!("{count} {state}")))
        ),
    }
}

pub async fn page(
    app: App,
    visit: Visit,
    Path(id): Path<JobId>,
    Query(place): Query<Place>,
) -> Result<Response> {
    let user = visit.user()?;
    let (job, spec) = (app.status(user, id, Span::ZERO).await?, app.spec(user, id).await?);
    if let Some(unit) = place.unit {
        return Ok(visit.go(&format!("jobs/{id}/units/{unit}")));
    }
    let (tiles, failures) =
        (app.map(user, id).await?, PageQuery { after: place.failed_after.clone() });
    let causes = app.causes(user, id, &failures).await?;
    let after = place.from.map(|from| from.saturating_sub(1).to_string());
    let query = ResultsQuery {
        after,
        order: ResultOrder::Index,
        wait: None,
        limit: NonZero::new(ROWS as u32 + 1),
    };
    let mut rows = app.results(user, id, &query).await?.items;
    // Large rows make a page end early, so its last row always waits for the next page.
    let is_last =
        rows.len() <= ROWS && rows.iter().map(|row| row.stdout.len()).sum::<usize>() < 4 << 20;
    let next = rows.pop_if(|_| !is_last).map(|row| row.index);
    let unit = match job.mpi {
        Some(_) => Some(UnitView::read(&app, user, id, UnitIndex(0), None).await?),
        None => None,
    };
    visit::page(
        StatusCode::OK,
        &JobPage { visit, job, spec, tiles, causes, rows, next, place, unit },
    )
}

pub async fn act(
    app: App,
    visit: Visit,
    Path(id): Path<JobId>,
    Posted(mut form): Posted,
) -> Result<Response> {
    let (user, key) = (visit.user()?, form.optional("key"));
    match form.raw("do") {
        "rerun" => {
            let new = app.rerun(Author { account: user.clone(), key }, id).await?;
            submit::announce(visit, new)
        }
        "delete" => app.delete(user, id).await.map(|()| visit.go("")),
        name => {
            let action = Action::ALL.into_iter().find(|action| action.as_str() == name);
            app.act(user, id, action.ok_or_else(|| invalid!("{name:?} cannot be done to a job"))?)
                .await?;
            Ok(visit.go(&format!("jobs/{id}")))
        }
    }
}
