//! The page of workers.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::workers::WorkerStatus;

use super::show;
use super::visit::{self, Visit};
use crate::api::{App, Query};
use crate::error::Result;

#[derive(Template)]
#[template(path = "workers.html")]
struct WorkersPage {
    visit: Visit,
    workers: Page<WorkerStatus>,
}

pub async fn page(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let workers = app.workers(visit.user()?, &query).await?;
    visit::page(StatusCode::OK, &WorkersPage { visit, workers })
}
