//! The page of workers.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use gleaner_protocol::jobs::PageQuery;
use gleaner_protocol::workers::WorkerStatus;

use super::paging::{Listing, one_page};
use super::show;
use super::visit::{self, Visit};
use crate::api::{App, Query};
use crate::error::Result;

#[derive(Template)]
#[template(path = "workers.html")]
struct WorkersPage {
    visit: Visit,
    workers: Listing<WorkerStatus>,
}

pub async fn page(app: App, visit: Visit, Query(query): Query<PageQuery>) -> Result<Response> {
    let workers = one_page(query, async |it| app.workers(visit.user()?, &it).await).await?;
    visit::page(StatusCode::OK, &WorkersPage { visit, workers })
}
