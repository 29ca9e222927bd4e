//! The routes under `/api/v1`. Each handler unpacks a request, calls one service and packs its
//! answer. Its doc comment goes into `openapi.json`.

mod accounts;
mod blobs;
mod document;
mod extract;
mod grid;
mod jobs;
mod results;
mod work;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::{Extension, Json, Router};
use utoipa_axum::router::OpenApiRouter;

pub use self::document::operations;
pub use self::extract::{Path, Query, address_of, bearer_token};
use crate::error::{Error, Result};
use crate::model::Account;
use crate::service::Service;

pub const ROOT: &str = "/api/v1";
const MAX_REQUEST: usize = 16 << 20;

pub type App = State<Arc<Service>>;
type Caller = Extension<Account>;
type Created<T> = (StatusCode, Json<T>);
type Routes = OpenApiRouter<Arc<Service>>;

fn created<T>(value: T) -> Created<T> {
    (StatusCode::CREATED, Json(value))
}

/// A route cannot be added here without its description.
fn described() -> Routes {
    let parts = [
        jobs::routes,
        results::routes,
        blobs::routes,
        grid::routes,
        accounts::routes,
        work::routes,
    ];
    parts.into_iter().fold(document::routes(), |all, part| all.merge(part()))
}

pub fn routes(service: &Arc<Service>) -> Router<Arc<Service>> {
    for_known_callers().layer(middleware::from_fn_with_state(service.clone(), authenticate))
}

/// Each request must have its caller's account among its extensions.
pub fn for_known_callers() -> Router<Arc<Service>> {
    Router::from(described())
        .fallback(async || Error::NotFound("such route".into()))
        .method_not_allowed_fallback(async || Error::WrongMethod)
        .layer(DefaultBodyLimit::max(MAX_REQUEST))
}

/// Runs before every route, so that none can forget it. Cookies do not count here.
async fn authenticate(service: App, mut request: Request, next: Next) -> Result<Response> {
    let token = bearer_token(request.headers());
    let token =
        token.ok_or(Error::Unauthorized("send a token as `Authorization: Bearer TOKEN`"))?;
    let from = address_of(&request);
    let caller = service.authenticate(&token, from).await?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}
