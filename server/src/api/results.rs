//! What a job's units have made, and are making.

use axum::Json;
use gleaner_protocol::jobs::{
    AttemptLog, AttemptsQuery, Page, PageQuery, ResultsQuery, UnitResult,
};
use gleaner_protocol::peek::{Peek, PeekRequest};
use gleaner_protocol::table::TableQuery;
use gleaner_workunits::{JobId, UnitIndex};
use utoipa_axum::routes;

use super::extract::{Body, Path, Query};
use super::{App, Caller, Routes};
use crate::error::Result;

pub fn routes() -> Routes {
    let all = [routes!(results), routes!(table), routes!(attempts), routes!(peek)];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

/// List the units that are done or failed
///
/// By default in the order they were committed, skipping none. A unit appears again if it gets
/// another result, as after a retry.
#[utoipa::path(get, path = "/jobs/{id}/results", params(ResultsQuery),
    responses((status = 200, body = Page<UnitResult>)))]
async fn results(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<ResultsQuery>,
) -> Result<Json<Page<UnitResult>>> {
    app.results(&caller, id, &query).await.map(Json)
}

/// Pick and sort the units that are done or failed
///
/// Columns have the names of the CSV. All pages show the results as they were at the first.
#[utoipa::path(get, path = "/jobs/{id}/table", responses((status = 200, body = Page<UnitResult>)), params(
    ("sort" = Option<String>, Query, description = "A column; by default `index`"),
    ("reverse" = Option<bool>, Query),
    ("where" = Option<Vec<String>>, Query, description = "A column, one of = != < <= > >=, and a value"),
    ("limit" = Option<u64>, Query, description = "The most rows, over all pages"),
    PageQuery))]
async fn table(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(pairs): Query<Vec<(String, String)>>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<UnitResult>>> {
    app.table(&caller, id, TableQuery::from_pairs(&pairs)?, &page).await.map(Json)
}

/// List attempts, with their standard output and error
#[utoipa::path(get, path = "/jobs/{id}/attempts", params(AttemptsQuery),
    responses((status = 200, body = Page<AttemptLog>)))]
async fn attempts(
    app: App,
    caller: Caller,
    Path(id): Path<JobId>,
    Query(query): Query<AttemptsQuery>,
) -> Result<Json<Page<AttemptLog>>> {
    app.attempts(&caller, id, &query).await.map(Json)
}

/// Read the end of a file in a running unit's folder
///
/// Send the request again, with the `ticket` of the answer, until that has `content`.
#[utoipa::path(post, path = "/jobs/{id}/units/{index}/peek", request_body = PeekRequest,
    responses((status = 200, body = Peek)))]
async fn peek(
    app: App,
    caller: Caller,
    Path(unit): Path<(JobId, UnitIndex)>,
    Body(request): Body<PeekRequest>,
) -> Result<Json<Peek>> {
    app.peek(&caller, unit, request).await.map(Json)
}
