//! Each handler unpacks a request, calls one service and packs its answer.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use gleaner_link::cluster::{ClusterReport, Demand};
use gleaner_link::jobs::{
    Action, Added, AttemptLog, AttemptsQuery, JobEvent, JobStatus, NewUnits, Page, PageQuery,
    ResultsQuery, StatusQuery, Submitted, UnitResult,
};
use gleaner_link::mpi::{Estimate, Order, Question, Round};
use gleaner_link::outlook::{ClusterStatus, LoadsQuery, Outlook, PastLoad};
use gleaner_link::projects::{NewProject, ProjectChange, ProjectStatus};
use gleaner_link::work::{LeaseReply, LeaseRequest, Receipt, Report};
use gleaner_link::{Credentials, Identity, LoginLink, NewAccount, Piece, UploadProgress};
use gleaner_workunits::digest::Digest;
use gleaner_workunits::ids::{JobId, Name};
use gleaner_workunits::job::JobSpec;
use gleaner_workunits::mpi::MpiRequest;
use tower_http::services::ServeFile;

use super::extract::{Body, Path, Query};
use crate::error::Result;
use crate::model::Account;
use crate::service::{Author, Service};

type App = State<Arc<Service>>;
type Caller = Extension<Account>;
type Created<T> = (StatusCode, Json<T>);

fn created<T>(value: T) -> Created<T> {
    (StatusCode::CREATED, Json(value))
}

pub async fn identity(app: App, caller: Caller) -> Json<Identity> {
    Json(app.identity(caller.0))
}

pub async fn login_link(app: App, caller: Caller) -> Result<Created<LoginLink>> {
    app.login_link(caller.0).await.map(created)
}

pub async fn add_cluster(
    app: App,
    caller: Caller,
    Body(new): Body<NewAccount>,
) -> Result<Created<Credentials>> {
    app.add_cluster(&caller, new.name).await.map(created)
}

pub async fn cluster(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
) -> Result<Json<ClusterStatus>> {
    app.cluster_status(&caller, name).await.map(Json)
}

pub async fn loads(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Query(LoadsQuery { after }): Query<LoadsQuery>,
) -> Result<Json<Page<PastLoad>>> {
    let items = app.loads(&caller, name, after).await?;
    Ok(Json(Page { cursor: items.last().map_or(after, |load| load.at).to_string(), items }))
}

pub async fn upload(
    app: App,
    caller: Caller,
    Path(blob): Path<Digest>,
    request: Request,
) -> Result<StatusCode> {
    app.upload(&caller, blob, request.into_body()).await?;
    Ok(StatusCode::CREATED)
}

pub async fn upload_piece(
    app: App,
    caller: Caller,
    Path(blob): Path<Digest>,
    Query(piece): Query<Piece>,
    request: Request,
) -> Result<Json<UploadProgress>> {
    app.upload_piece(&caller, blob, piece, request.into_body()).await.map(Json)
}

pub async fn download(
    app: App,
    caller: Caller,
    Path(blob): Path<Digest>,
    request: Request,
) -> Result<impl IntoResponse> {
    let file = ServeFile::new(app.blob_file(&caller, blob).await?).try_call(request).await?;
    Ok(([(header::CONTENT_DISPOSITION, "attachment")], file.map(axum::body::Body::new)))
}

pub async fn projects(app: App, caller: Caller) -> Result<Json<Vec<ProjectStatus>>> {
    app.projects(&caller).await.map(Json)
}

pub async fn add_project(
    app: App,
    caller: Caller,
    Body(new): Body<NewProject>,
) -> Result<Created<ProjectStatus>> {
    app.add_project(&caller, new).await.map(created)
}

pub async fn change_project(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Body(change): Body<ProjectChange>,
) -> Result<Json<ProjectStatus>> {
    app.change_project(&caller, name, change).await.map(Json)
}

pub async fn submit(
    app: App,
    author: Author,
    Body(spec): Body<JobSpec>,
) -> Result<Created<Submitted>> {
    app.submit(author, spec.of_units()?).await.map(created)
}

pub async fn submit_mpi(
    app: App,
    author: Author,
    Body(request): Body<MpiRequest>,
) -> Result<Created<Submitted>> {
    app.submit(author, request.into()).await.map(created)
}

pub async fn estimate(
    app: App,
    caller: Caller,
    Body(question): Body<Question>,
) -> Result<Json<Vec<Estimate>>> {
    app.estimate(&caller, question).await.map(Json)
}

pub async fn mpi_round(
    app: App,
    caller: Caller,
    Body(round): Body<Round>,
) -> Result<Json<Vec<Order>>> {
    app.mpi_round(caller.0, round).await.map(Json)
}

pub async fn events(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<JobEvent>>> {
    app.events(&caller, id, query.after.as_deref()).await.map(Json)
}

pub async fn rerun(app: App, author: Author, Path(id): Path<JobId>) -> Result<Created<Submitted>> {
    app.rerun(author, id).await.map(created)
}

pub async fn add_units(
    app: App,
    author: Author,
    Path(id): Path<JobId>,
    Body(new): Body<NewUnits>,
) -> Result<Created<Added>> {
    app.add_units(author, id, new).await.map(created)
}

pub async fn jobs(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<JobStatus>>> {
    app.jobs(&caller, query.after.as_deref()).await.map(Json)
}

pub async fn status(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<StatusQuery>,
) -> Result<Json<JobStatus>> {
    app.status(&caller, id, query.wait.unwrap_or_default()).await.map(Json)
}

pub async fn act(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    action: Action,
) -> Result<Json<JobStatus>> {
    app.act(&caller, id, action).await.map(Json)
}

pub async fn delete(app: App, caller: Caller, Path(id): Path<JobId>) -> Result<StatusCode> {
    app.delete(&caller, id).await.map(|()| StatusCode::NO_CONTENT)
}

pub async fn results(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<ResultsQuery>,
) -> Result<Json<Page<UnitResult>>> {
    app.results(&caller, id, &query).await.map(Json)
}

pub async fn attempts(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<AttemptsQuery>,
) -> Result<Json<Page<AttemptLog>>> {
    app.attempts(&caller, id, &query).await.map(Json)
}

pub async fn lease(
    app: App,
    caller: Caller,
    Body(request): Body<LeaseRequest>,
) -> Result<Json<LeaseReply>> {
    app.lease(caller.0, request).await.map(Json)
}

pub async fn report(app: App, caller: Caller, Body(report): Body<Report>) -> Result<Json<Receipt>> {
    app.report(caller.0, report).await.map(Json)
}

pub async fn demand(
    app: App,
    caller: Caller,
    Body(report): Body<ClusterReport>,
) -> Result<Json<Demand>> {
    app.demand(caller.0, report).await.map(Json)
}

pub async fn outlook(app: App, caller: Caller, Body(outlook): Body<Outlook>) -> Result<Json<()>> {
    app.take_outlook(caller.0, outlook).await.map(Json)
}
