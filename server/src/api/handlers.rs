//! Each handler unpacks a request, calls one service and packs its answer.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use gleaner_link::cluster::{ClusterReport, Demand};
use gleaner_link::jobs::{
    AttemptLog, AttemptsQuery, JobStatus, Page, PageQuery, ResultsQuery, StatusQuery, Submitted,
    UnitResult,
};
use gleaner_link::outlook::{ClusterStatus, LoadsQuery, Outlook, PastLoad};
use gleaner_link::work::{LeaseReply, LeaseRequest, Receipt, Report};
use gleaner_link::{Credentials, Identity, LoginLink, NewAccount, Piece, UploadProgress};
use gleaner_workunits::digest::Digest;
use gleaner_workunits::ids::{JobId, Name};
use gleaner_workunits::invalid;
use gleaner_workunits::job::JobSpec;
use tower_http::services::ServeFile;

use super::extract::{Body, Path, Query};
use crate::error::Result;
use crate::model::Account;
use crate::service::Service;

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

pub async fn submit(
    app: App,
    caller: Caller,
    headers: HeaderMap,
    Body(spec): Body<JobSpec>,
) -> Result<Created<Submitted>> {
    let key = headers.get("idempotency-key").map(|key| {
        let usable = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
        usable
            .map(str::to_owned)
            .ok_or_else(|| invalid!("Idempotency-Key must be 1 to 255 ASCII characters"))
    });
    Ok(created(Submitted { id: app.submit(caller.0, spec, key.transpose()?).await? }))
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

pub async fn cancel(app: App, caller: Caller, Path(id): Path<JobId>) -> Result<Json<JobStatus>> {
    app.cancel(&caller, id).await.map(Json)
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
