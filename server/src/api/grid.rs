//! Projects, clusters, workers, volunteers, reports and the event log.

use axum::Json;
use gleaner_protocol::accounts::{ClusterChange, Credentials, NewCluster};
use gleaner_protocol::cluster::Restraint;
use gleaner_protocol::events::{EventsQuery, JobEvent};
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::outlook::{ClusterStatus, LoadsQuery, PastLoad};
use gleaner_protocol::projects::{NewProject, ProjectChange, ProjectStatus};
use gleaner_protocol::usage::{Usage, UsageQuery};
use gleaner_protocol::volunteers::{NewVolunteer, VolunteerChange, VolunteerStatus};
use gleaner_protocol::workers::WorkerStatus;
use gleaner_workunits::Name;
use utoipa_axum::routes;

use super::extract::{Body, Path, Query};
use super::{App, Caller, Created, Routes, created};
use crate::error::Result;

pub fn routes() -> Routes {
    let all = [
        routes!(projects, add_project),
        routes!(change_project),
        routes!(clusters, add_cluster),
        routes!(cluster, change_cluster),
        routes!(restrain),
        routes!(loads),
        routes!(volunteers, add_volunteer),
        routes!(change_volunteer),
        routes!(workers),
        routes!(usage),
        routes!(events),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

/// List the projects
#[utoipa::path(get, path = "/projects", params(PageQuery), responses((status = 200, body = Page<ProjectStatus>)))]
async fn projects(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<ProjectStatus>>> {
    app.projects(&caller, &query).await.map(Json)
}

/// Add a project (administrators)
#[utoipa::path(post, path = "/projects", request_body = NewProject,
    responses((status = 201, body = ProjectStatus)))]
async fn add_project(
    app: App,
    caller: Caller,
    Body(new): Body<NewProject>,
) -> Result<Created<ProjectStatus>> {
    app.add_project(caller.0, new).await.map(created)
}

/// Change a project (administrators)
#[utoipa::path(patch, path = "/projects/{name}", request_body = ProjectChange,
    responses((status = 200, body = ProjectStatus)))]
async fn change_project(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Body(change): Body<ProjectChange>,
) -> Result<Json<ProjectStatus>> {
    app.change_project(caller.0, name, change).await.map(Json)
}

/// List the clusters
#[utoipa::path(get, path = "/clusters", params(PageQuery), responses((status = 200, body = Page<ClusterStatus>)))]
async fn clusters(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<ClusterStatus>>> {
    app.clusters(&caller, &query).await.map(Json)
}

/// Add a cluster, and get the token for its scavenger (administrators)
#[utoipa::path(post, path = "/clusters", request_body = NewCluster,
    responses((status = 201, body = Credentials)))]
async fn add_cluster(
    app: App,
    caller: Caller,
    Body(new): Body<NewCluster>,
) -> Result<Created<Credentials>> {
    app.add_cluster(caller.0, new.name).await.map(created)
}

/// Show a cluster as its scavenger last saw it
#[utoipa::path(get, path = "/clusters/{name}", responses((status = 200, body = ClusterStatus)))]
async fn cluster(app: App, caller: Caller, Path(name): Path<Name>) -> Result<Json<ClusterStatus>> {
    app.cluster_status(&caller, &name).await.map(Json)
}

/// Retire a cluster, or take it back into use (administrators)
#[utoipa::path(patch, path = "/clusters/{name}", request_body = ClusterChange,
    responses((status = 200, body = ClusterStatus)))]
async fn change_cluster(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Body(change): Body<ClusterChange>,
) -> Result<Json<ClusterStatus>> {
    app.change_cluster(&caller, &name, change).await.map(Json)
}

/// Pause a cluster or limit its nodes; an empty object lifts both (operators)
#[utoipa::path(put, path = "/clusters/{name}/restraint", request_body = Restraint,
    responses((status = 200, body = ClusterStatus)))]
async fn restrain(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Body(restraint): Body<Restraint>,
) -> Result<Json<ClusterStatus>> {
    app.restrain(&caller, &name, restraint).await.map(Json)
}

/// List a cluster's past load, oldest first; in a gap its scavenger was silent
#[utoipa::path(get, path = "/clusters/{name}/loads", params(LoadsQuery), responses((status = 200, body = Page<PastLoad>)))]
async fn loads(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Query(query): Query<LoadsQuery>,
) -> Result<Json<Page<PastLoad>>> {
    app.loads(&caller, &name, query.after).await.map(Json)
}

/// List the volunteers, the most credit first; a volunteer gets only their own
#[utoipa::path(get, path = "/volunteers", params(PageQuery), responses((status = 200, body = Page<VolunteerStatus>)))]
async fn volunteers(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<VolunteerStatus>>> {
    app.volunteers(&caller, &query).await.map(Json)
}

/// Add a volunteer, and get the token for their workers (administrators)
#[utoipa::path(post, path = "/volunteers", request_body = NewVolunteer,
    responses((status = 201, body = Credentials)))]
async fn add_volunteer(
    app: App,
    caller: Caller,
    Body(new): Body<NewVolunteer>,
) -> Result<Created<Credentials>> {
    app.add_volunteer(caller.0, new.name).await.map(created)
}

/// Disable or enable a volunteer (administrators)
#[utoipa::path(patch, path = "/volunteers/{name}", request_body = VolunteerChange,
    responses((status = 200, body = VolunteerStatus)))]
async fn change_volunteer(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Body(change): Body<VolunteerChange>,
) -> Result<Json<VolunteerStatus>> {
    app.change_volunteer(caller.0, name, change).await.map(Json)
}

/// List the workers that have not said farewell
#[utoipa::path(get, path = "/workers", params(PageQuery), responses((status = 200, body = Page<WorkerStatus>)))]
async fn workers(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<WorkerStatus>>> {
    app.workers(&caller, &query).await.map(Json)
}

/// Sum the core-hours of the projects that you may see
#[utoipa::path(get, path = "/usage", params(UsageQuery, PageQuery), responses((status = 200, body = Page<Usage>)))]
async fn usage(
    app: App,
    caller: Caller,
    Query(period): Query<UsageQuery>,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<Usage>>> {
    app.usage(&caller, period, &query).await.map(Json)
}

/// List the events of every job and of the grid itself, newest first (operators)
#[utoipa::path(get, path = "/events", params(EventsQuery, PageQuery), responses((status = 200, body = Page<JobEvent>)))]
async fn events(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
    Query(since): Query<EventsQuery>,
) -> Result<Json<Page<JobEvent>>> {
    app.all_events(&caller, since, &query).await.map(Json)
}
