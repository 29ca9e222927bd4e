//! The front page, the list of jobs, and a project's progress.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::cluster::ByState;
use gleaner_protocol::jobs::{JobFilter, JobStatus, Page, PageQuery};
use gleaner_protocol::outlook::ClusterStatus;
use gleaner_protocol::projects::ProjectStatus;
use gleaner_workunits::{JobId, Name};

use super::show::{self, Part};
use super::visit::{Visit, page};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::model::Progress;

const ENDED_SHOWN: usize = 8;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    visit: Visit,
    jobs: Vec<JobStatus>,
    clusters: Vec<ClusterStatus>,
    projects: Vec<ProjectStatus>,
}

impl Overview {
    fn harvested(&self) -> f64 {
        self.clusters.iter().map(|cluster| cluster.harvested_core_hours).sum()
    }

    fn nodes_held(&self) -> u32 {
        let heard = self.clusters.iter().filter(|cluster| cluster.state.is_heard());
        heard.fold(0, |sum, cluster| sum.saturating_add(cluster.profile.nodes.placeholder))
    }

    fn units(&self) -> (i64, i64) {
        self.jobs
            .iter()
            .fold((0, 0), |sums, job| (sums.0 + job.units.running, sums.1 + job.units.waiting))
    }

    /// Of the core time that all have had lately.
    fn share_of(&self, project: &ProjectStatus) -> f64 {
        let all: f64 = self.projects.iter().map(|project| project.recent_core_hours).sum();
        if all > 0.0 { project.recent_core_hours / all } else { 0.0 }
    }
}

pub fn node_parts(&ByState { owner, placeholder, idle, unavailable }: &ByState) -> Vec<Part> {
    let counts = [
        ("owner", owner),
        ("placeholder", placeholder),
        ("idle", idle),
        ("unavailable", unavailable),
    ];
    show::parts(&counts.map(|(state, count)| (state, count.into())))
}

#[derive(Template)]
#[template(path = "jobs.html")]
struct JobsPage {
    visit: Visit,
    jobs: Page<JobStatus>,
}

#[derive(Template)]
#[template(path = "project.html")]
struct ProjectPage {
    visit: Visit,
    name: Name,
    jobs: Vec<(JobId, Progress, f64)>,
}

pub async fn overview(app: App, visit: Visit) -> Result<Response> {
    let (user, first) = (visit.user()?, PageQuery::default());
    let that_have_ended = |ended| JobFilter { project: None, ended: Some(ended) };
    let mut jobs = app.jobs(user, &that_have_ended(false), &first).await?.items;
    jobs.extend(
        app.jobs(user, &that_have_ended(true), &first).await?.items.into_iter().take(ENDED_SHOWN),
    );
    let (clusters, projects) =
        (app.clusters(user, &first).await?.items, app.projects(user, &first).await?.items);
    page(StatusCode::OK, &Overview { visit, jobs, clusters, projects })
}

pub async fn jobs(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let jobs = app.jobs(visit.user()?, &JobFilter::default(), &query).await?;
    page(StatusCode::OK, &JobsPage { visit, jobs })
}

pub async fn project(app: App, visit: Visit, Path(name): Path<Name>) -> Result<Response> {
    let jobs = app.progress_of(visit.account.as_ref(), name.clone()).await?;
    page(StatusCode::OK, &ProjectPage { visit, name, jobs })
}
