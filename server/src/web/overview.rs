//! The front page, the list of jobs, and a project's progress.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::cluster::ByState;
use gleaner_protocol::jobs::{JobFilter, JobStatus, PageQuery};
use gleaner_protocol::outlook::{ClusterState, ClusterStatus};
use gleaner_protocol::projects::ProjectStatus;
use gleaner_workunits::{JobId, Name};

use super::paging::{Listing, all_pages, one_page};
use super::show::{self, Part};
use super::visit::{Visit, page};
use crate::api::{App, Path, Query};
use crate::error::Result;
use crate::model::Progress;
use crate::service::Activity;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    visit: Visit,
    activity: Activity,
    /// In core-hours, also on clusters that are retired.
    harvested: f64,
    clusters: Vec<ClusterStatus>,
    projects: Vec<ProjectStatus>,
}

impl Overview {
    fn nodes_held(&self) -> u32 {
        let heard = self.clusters.iter().filter(|cluster| cluster.state.is_heard());
        heard.fold(0, |sum, cluster| sum.saturating_add(cluster.profile.nodes.placeholder))
    }

    /// The jobs that have not ended, and are not listed.
    fn unlisted(&self) -> usize {
        let listed = self.activity.shown.iter().filter(|job| !job.state.is_over()).count();
        self.activity.jobs.saturating_sub(listed)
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
    jobs: Listing<JobStatus>,
}

#[derive(Template)]
#[template(path = "project.html")]
struct ProjectPage {
    visit: Visit,
    name: Name,
    jobs: Listing<(JobId, Progress, f64)>,
}

pub async fn overview(app: App, visit: Visit) -> Result<Response> {
    let (user, activity) = (visit.user()?, app.activity(visit.user()?).await?);
    let mut clusters = all_pages(async |it| app.clusters(user, &it).await).await?;
    let mut projects = all_pages(async |it| app.projects(user, &it).await).await?;
    let harvested = clusters.iter().map(|cluster| cluster.harvested_core_hours).sum();
    clusters.retain(|cluster| cluster.state != ClusterState::Retired);
    projects.retain(|project| !project.retired);
    page(StatusCode::OK, &Overview { visit, activity, harvested, clusters, projects })
}

pub async fn jobs(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let jobs =
        one_page(query, async |it| app.jobs(visit.user()?, &JobFilter::default(), &it).await)
            .await?;
    page(StatusCode::OK, &JobsPage { visit, jobs })
}

pub async fn project(
    app: App,
    visit: Visit,
    Path(name): Path<Name>,
    Query(query): Query<PageQuery>,
) -> Result<Response> {
    let jobs = one_page(query, async |it| {
        app.progress_of(visit.account.as_ref(), name.clone(), &it).await
    })
    .await?;
    page(StatusCode::OK, &ProjectPage { visit, name, jobs })
}
