//! Jobs and their units.

use axum::Json;
use axum::http::StatusCode;
use gleaner_protocol::events::JobEvent;
use gleaner_protocol::jobs::{
    Action, Added, JobFilter, JobStatus, NewUnits, Page, PageQuery, StatusQuery, Submitted,
    UnitsToCancel, UnitsToRetry,
};
use gleaner_protocol::mpi::{Estimate, EstimateRequest};
use gleaner_protocol::search::{SampleQuery, SampleSize};
use gleaner_protocol::units::{Cause, Tile, UnitStatus};
use gleaner_protocol::update::{UpdateRequest, Updated};
use gleaner_workunits::job::Job;
use gleaner_workunits::mpi::MpiRequest;
use gleaner_workunits::{Digest, JobId, JobSpec, UnitIndex};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::extract::{Body, JobBody, Path, Query};
use super::{App, Caller, Created, Routes, created};
use crate::error::Result;
use crate::service::Author;

pub fn routes() -> Routes {
    let all = [
        routes!(list_jobs, submit),
        routes!(submit_mpi),
        routes!(estimate),
        routes!(status, delete_job),
        routes!(pause),
        routes!(resume),
        routes!(cancel),
        routes!(close),
        routes!(retry),
        routes!(rerun),
        routes!(update),
        routes!(enlarge_sample),
        routes!(add_units),
        routes!(cancel_units),
        routes!(retry_units),
        routes!(unit),
        routes!(map),
        routes!(failures),
        routes!(job_events),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it describes the header that `Author` reads")]
struct Idempotency {
    /// A request that is sent again with the same key changes nothing, and gets the same answer.
    #[param(rename = "Idempotency-Key")]
    key: Option<String>,
}

/// List the jobs that you may see, newest first
#[utoipa::path(get, path = "/jobs", params(JobFilter, PageQuery), responses((status = 200, body = Page<JobStatus>)))]
async fn list_jobs(
    app: App,
    caller: Caller,
    Query(filter): Query<JobFilter>,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<JobStatus>>> {
    app.jobs(&caller, &filter, &query).await.map(Json)
}

/// Submit a job of units
///
/// The body is the job file, with the SHA-256 of uploaded blobs in place of paths: tar.gz bundles
/// for `files` and `each_file`, and the plain file for `table` and `cubes`.
#[utoipa::path(post, path = "/jobs", params(Idempotency, SampleQuery), request_body = Job<Digest>,
    responses((status = 201, body = Submitted)))]
async fn submit(
    app: App,
    author: Author,
    Query(SampleQuery { sample }): Query<SampleQuery>,
    Body(spec): JobBody<JobSpec>,
) -> Result<Created<Submitted>> {
    app.submit(author, spec.of_units()?, sample).await.map(created)
}

/// Submit an MPI job
#[utoipa::path(post, path = "/mpi/jobs", params(Idempotency), request_body = MpiRequest<Digest>,
    responses((status = 201, body = Submitted)))]
async fn submit_mpi(
    app: App,
    author: Author,
    Body(request): JobBody<MpiRequest>,
) -> Result<Created<Submitted>> {
    app.submit(author, request.into(), None).await.map(created)
}

/// Say when an MPI job would start on each cluster, the best first
#[utoipa::path(post, path = "/mpi/estimates", request_body = EstimateRequest,
    responses((status = 200, body = [Estimate])))]
async fn estimate(
    app: App,
    caller: Caller,
    Body(question): Body<EstimateRequest>,
) -> Result<Json<Vec<Estimate>>> {
    app.estimate(&caller, question).await.map(Json)
}

/// Show a job's progress, and why its units wait
#[utoipa::path(get, path = "/jobs/{id}", params(StatusQuery), responses((status = 200, body = JobStatus)))]
async fn status(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<StatusQuery>,
) -> Result<Json<JobStatus>> {
    app.status(&caller, id, query.wait.unwrap_or_default()).await.map(Json)
}

/// Remove a job, with its results and files, for good
#[utoipa::path(delete, path = "/jobs/{id}", responses((status = 204)))]
async fn delete_job(app: App, caller: Caller, Path(id): Path<JobId>) -> Result<StatusCode> {
    app.delete(&caller, id).await.map(|()| StatusCode::NO_CONTENT)
}

macro_rules! action {
    ($name:ident, $action:ident, $path:tt, $summary:tt) => {
        #[utoipa::path(post, path = $path, summary = $summary, responses((status = 200, body = JobStatus)))]
        async fn $name(app: App, caller: Caller, Path(id): Path<JobId>) -> Result<Json<JobStatus>> {
            app.act(&caller, id, Action::$action).await.map(Json)
        }
    };
}

action!(pause, Pause, "/jobs/{id}/pause", "Start no more of a job's units");
action!(
    resume,
    Resume,
    "/jobs/{id}/resume",
    "Go on with a job that is paused, or that `stop_when` ended"
);
action!(cancel, Cancel, "/jobs/{id}/cancel", "End a job, and keep the results so far");
action!(close, Close, "/jobs/{id}/close", "Say that an open job gets no more units");
action!(retry, Retry, "/jobs/{id}/retry", "Run a job's failed units again");

/// Run all of a job's units again, as a new job
#[utoipa::path(post, path = "/jobs/{id}/rerun", params(Idempotency), responses((status = 201, body = Submitted)))]
async fn rerun(app: App, author: Author, Path(id): Path<JobId>) -> Result<Created<Submitted>> {
    app.rerun(author, id).await.map(created)
}

/// Replace a job by a changed one, which keeps the results that still belong to it
#[utoipa::path(post, path = "/jobs/{id}/update", params(Idempotency), request_body = UpdateRequest,
    responses((status = 200, body = Updated)))]
async fn update(
    app: App,
    author: Author,
    Path(id): Path<JobId>,
    Body(request): JobBody<UpdateRequest>,
) -> Result<Json<Updated>> {
    app.update(author, id, request).await.map(Json)
}

/// Go on with a job's sample, and make it this large
#[utoipa::path(post, path = "/jobs/{id}/sample", request_body = SampleSize, responses((status = 200, body = JobStatus)))]
async fn enlarge_sample(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Body(SampleSize { units }): Body<SampleSize>,
) -> Result<Json<JobStatus>> {
    app.enlarge_sample(&caller, id, units).await.map(Json)
}

/// Drop units that are not done; the job goes on without them
#[utoipa::path(post, path = "/jobs/{id}/units/cancel", request_body = UnitsToCancel,
    responses((status = 200, body = JobStatus)))]
async fn cancel_units(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Body(which): Body<UnitsToCancel>,
) -> Result<Json<JobStatus>> {
    app.cancel_units(&caller, id, which).await.map(Json)
}

/// Run units again, even if they are done
#[utoipa::path(post, path = "/jobs/{id}/units/retry", request_body = UnitsToRetry,
    responses((status = 200, body = JobStatus)))]
async fn retry_units(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Body(which): Body<UnitsToRetry>,
) -> Result<Json<JobStatus>> {
    app.retry_units(&caller, id, which).await.map(Json)
}

/// Add units to an open job, all or none
#[utoipa::path(post, path = "/jobs/{id}/units", params(Idempotency), request_body = NewUnits,
    responses((status = 201, body = Added)))]
async fn add_units(
    app: App,
    author: Author,
    Path(id): Path<JobId>,
    Body(new): Body<NewUnits>,
) -> Result<Created<Added>> {
    app.add_units(author, id, new).await.map(created)
}

/// Show a unit, with its checkpoints and output files
#[utoipa::path(get, path = "/jobs/{id}/units/{index}", responses((status = 200, body = UnitStatus)))]
async fn unit(
    app: App,
    caller: Caller,
    Path((id, index)): Path<(JobId, UnitIndex)>,
) -> Result<Json<UnitStatus>> {
    app.unit(&caller, id, index).await.map(Json)
}

/// Count a job's units by state, in at most 1200 runs
#[utoipa::path(get, path = "/jobs/{id}/map", responses((status = 200, body = [Tile])))]
async fn map(app: App, caller: Caller, Path(id): Path<JobId>) -> Result<Json<Vec<Tile>>> {
    app.map(&caller, id).await.map(Json)
}

/// Group failed units by cause, 500 units to a page
#[utoipa::path(get, path = "/jobs/{id}/failures", params(PageQuery), responses((status = 200, body = Page<Cause>)))]
async fn failures(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<Cause>>> {
    app.causes(&caller, id, &query).await.map(Json)
}

/// List a job's events, oldest first
#[utoipa::path(get, path = "/jobs/{id}/events", params(PageQuery), responses((status = 200, body = Page<JobEvent>)))]
async fn job_events(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<JobEvent>>> {
    app.events(&caller, id, &query).await.map(Json)
}
