//! A job's page, and its buttons.

use std::sync::Arc;

use askama::Template;

use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::jobs::{Action, JobStatus, PageQuery, UnitCounts};
use gleaner_protocol::search::{CoreHours, SatVerdict};
use gleaner_protocol::units::{Cause, Tile};
use gleaner_workunits::lifecycle::JobState;
use gleaner_workunits::{JobId, JobSpec, Span, UnitIndex, invalid, random_hex};
use serde::Deserialize;

use super::form::Posted;
use super::paging::{Listing, one_page};
use super::results::Results;
use super::unit::UnitView;
use super::visit::{self, Visit};
use super::{show, submit};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::plots::{self, Target};
use crate::rules::rights::Right;
use crate::service::Author;

const CELL: usize = 80;
const DELETE_QUESTION: &str = "Delete the job with its results and files, for good?";

#[derive(Deserialize)]
pub struct Place {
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
    causes: Listing<Cause>,
    results: Results,
    /// An MPI job's only one.
    unit: Option<UnitView>,
}

/// For a browser whose script has not asked.
#[derive(Template)]
#[template(path = "delete.html")]
struct DeletePage {
    visit: Visit,
    id: JobId,
}

impl JobPage {
    /// What it would make sense for this user to do now, with any question to ask first, and whether
    /// it is only there to keep its place: Resume must not come to lie under a second click on Pause.
    fn actions(&self) -> Vec<(&'static str, &'static str, bool)> {
        let JobStatus { state, units, open, mpi, project, stopped_by, .. } = &self.job;
        let is_cut_short = *state == JobState::Cancelled || stopped_by.is_some();
        let may = |right| self.visit.user().is_ok_and(|user| user.may(right, project));
        let (steers, works, is_paused) =
            (may(Right::Steer), may(Right::Work), *state == JobState::Paused);
        let is_with_a_cluster = mpi.as_ref().is_some_and(|place| place.cluster.is_some());
        let may_pause = steers && !state.is_over() && !is_with_a_cluster;
        let all = [
            ("pause", "", may_pause),
            ("resume", "", may_pause || (steers && (is_paused || stopped_by.is_some()))),
            ("retry", "", steers && units.failed > 0 && !is_cut_short),
            ("close", "Take no more units?", works && *open),
            ("rerun", "Run all of it again, as a new job?", works),
            ("cancel", "Cancel the job? Its results so far are kept.", steers && !state.is_over()),
            ("delete", DELETE_QUESTION, works && state.is_over()),
        ];
        let idle = if is_paused || state.is_over() { "pause" } else { "resume" };
        let offered = all.into_iter().filter(|it| it.2);
        offered.map(|(action, question, _)| (action, question, action == idle)).collect()
    }

    /// The rows were read after the counters.
    fn rows_so_far(&self) -> usize {
        self.results.excerpt.rows.len().max((self.job.units.done + self.job.units.failed) as usize)
    }

    fn link_to(&self, target: &Target) -> Option<String> {
        Some(self.results.link_to(target))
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
    let causes = one_page(failures, async |it| app.causes(user, id, &it).await).await?;
    let results = Results::read(&app, &visit, &job).await?;
    let unit = match job.mpi {
        Some(_) => Some(UnitView::read(&app, user, id, UnitIndex(0), None).await?),
        None => None,
    };
    visit::page(results.form.status(), &JobPage { visit, job, spec, tiles, causes, results, unit })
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
        "delete" if !form.has("confirmed", "on") => {
            visit::page(StatusCode::OK, &DeletePage { visit, id })
        }
        "delete" => app.delete(user, id).await.map(|()| visit.go("")),
        name => {
            let action = Action::ALL.into_iter().find(|action| action.as_str() == name);
            app.act(user, id, action.ok_or_else(|| invalid!("{name:?} cannot be done to a job"))?)
                .await?;
            Ok(visit.go(&visit.here))
        }
    }
}
