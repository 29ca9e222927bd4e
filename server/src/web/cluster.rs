//! A cluster's page, which shows its administrator that Gleaner takes only what is idle.

use askama::Template;
use axum::response::Response;
use gleaner_protocol::cluster::{ByState, NodeState, Restraint};
use gleaner_protocol::outlook::{Booking, ClusterState, ClusterStatus, Outlook};
use gleaner_workunits::Name;
use serde::Deserialize;

use super::chart::Chart;
use super::form::{Form, Posted};
use super::show;
use super::visit::{self, Visit};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::model::{millis, now};
use crate::rules::loads::LONGEST_GAP;
use crate::rules::rights::Rank;

const HOUR: i64 = 3600;
const PERIODS: [(&str, i64); 5] = [
    ("hour", HOUR),
    ("day", 24 * HOUR),
    ("week", 7 * 24 * HOUR),
    ("month", 30 * 24 * HOUR),
    ("year", 365 * 24 * HOUR),
];
const USUAL_PERIOD: (&str, i64) = PERIODS[1];
const NODES_DRAWN: usize = 5000;
const BOOKINGS_LISTED: usize = 8;

#[derive(Deserialize)]
pub struct Choice {
    period: Option<String>,
}

#[derive(Template)]
#[template(path = "cluster.html")]
struct ClusterPage {
    visit: Visit,
    cluster: ClusterStatus,
    outlook: Outlook,
    /// Unix time.
    polled_at: i64,
    /// Whether some of the owners' cores are those of Gleaner's MPI jobs.
    has_mpi_jobs: bool,
    period: &'static str,
    load: Option<Chart>,
    forecast: Option<Chart>,
    form: Form,
}

impl ClusterPage {
    /// In the order of their names, with `n9` before `n10`.
    fn nodes(&self) -> Vec<(&str, &'static str)> {
        let look = |state| match state {
            NodeState::Owner => "owner",
            NodeState::Placeholder => "placeholder",
            NodeState::Idle => "idle",
            NodeState::Unavailable => "unavailable",
        };
        let groups = self.outlook.nodes.iter();
        let mut nodes = Vec::from_iter(
            groups.flat_map(|it| it.names.iter().map(|name| (name.as_str(), look(it.state)))),
        );
        nodes.sort_by_key(|&(name, _)| (name.trim_end_matches(char::is_numeric), name.len(), name));

        nodes
    }

    /// From the same poll as the map of nodes.
    fn counts(&self) -> ByState {
        self.outlook.nodes.iter().map(|group| (group.state, group.names.len() as u32)).collect()
    }

    /// When an operator's word takes effect.
    fn when(&self) -> &'static str {
        match self.cluster.state.is_heard() {
            true => "At its next poll",
            false => "It has not heard of this yet. Once it does",
        }
    }

    fn next_jobs(&self) -> Vec<&Booking> {
        let mut waiting =
            Vec::from_iter(self.outlook.schedule.iter().flatten().filter(|it| it.job.is_some()));
        waiting.sort_by_key(|booking| booking.starts_in);
        waiting.into_iter().take(BOOKINGS_LISTED).collect()
    }
}

fn limit(restraint: Restraint) -> Form {
    Form::with(restraint.max_nodes.map(|most| ("max_nodes", most)))
}

async fn render(
    app: App,
    visit: Visit,
    name: Name,
    choice: Choice,
    typed: Option<Form>,
) -> Result<Response> {
    let (user, now) = (visit.user()?, now());
    let mut cluster = app.cluster_status(user, &name).await?;
    let outlook = cluster.outlook.take().unwrap_or_default();
    let chosen = PERIODS.into_iter().find(|(name, _)| choice.period.as_deref() == Some(name));
    let ((period, length), until) = (chosen.unwrap_or(USUAL_PERIOD), now / 1000 + 1);

    let mut loads = app.loads(user, &name, until - length).await?.items;
    while let Some(after) = loads.last().map(|load| load.until) {
        match app.loads(user, &name, after).await?.items {
            more if more.is_empty() => break,
            more => loads.extend(more),
        }
    }
    // The latest load lasts for as long as its scavenger would have sent another.
    if let Some(last) = loads
        .last_mut()
        .filter(|last| cluster.state.is_heard() && until - last.until <= LONGEST_GAP)
    {
        last.until = until;
    }
    let (polled_at, cores) = ((now - millis(outlook.age)) / 1000, outlook.load.cores);
    let usable = [cores.owner, cores.placeholder, cores.idle].map(f64::from).iter().sum();
    let forecast = outlook
        .schedule
        .as_ref()
        .and_then(|bookings| Chart::of_schedule(bookings, usable, polled_at));
    let load = Chart::of_loads(&loads, until - length, until);
    let has_mpi_jobs = loads.last().is_some_and(|load| load.mpi > 0.0);
    let form = typed.unwrap_or_else(|| limit(cluster.restraint).editing());
    visit::page(
        form.status(),
        &ClusterPage {
            visit,
            cluster,
            outlook,
            polled_at,
            has_mpi_jobs,
            period,
            load,
            forecast,
            form,
        },
    )
}

pub async fn page(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Query(choice): Query<Choice>,
) -> Result<Response> {
    render(app, visit, name, choice, None).await
}

pub async fn restrain(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Query(choice): Query<Choice>,
    Posted(mut form): Posted,
) -> Result<Response> {
    visit.user()?.require(Rank::Operator)?;
    let old = app.cluster_status(visit.user()?, &name).await?.restraint;
    // Every button also sets the limit that stands beside it.
    form.catch_up(&limit(old), &["max_nodes"]);
    let paused = (old.paused || form.has("do", "pause")) && !form.has("do", "resume");
    let new = Restraint { paused, max_nodes: form.count("max_nodes", 0) };
    if !form.is_sound() {
        return render(app, visit, name, choice, Some(form)).await;
    }
    app.restrain(visit.user()?, &name, new).await?;
    Ok(visit.go(&visit.here))
}
