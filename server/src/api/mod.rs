//! The routes under `/api/v1`.

mod extract;
mod handlers;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, patch, post};
use gleaner_link::jobs::Action;
use gleaner_link::{PROTOCOL, PROTOCOL_HEADER};

pub use self::extract::bearer_token;
use crate::error::{Error, Result};
use crate::model::TokenPurpose;
use crate::service::Service;

const MAX_REQUEST: usize = 16 << 20;
const MAX_WORK_REQUEST: usize = 64 << 20;

pub fn routes(service: &Arc<Service>) -> Router<Arc<Service>> {
    let work = Router::new()
        .route("/lease", post(handlers::lease))
        .route("/report", post(handlers::report))
        .route("/demand", post(handlers::demand))
        .route("/mpi", post(handlers::mpi_round))
        .route("/outlook", post(handlers::outlook))
        .layer(DefaultBodyLimit::max(MAX_WORK_REQUEST))
        .layer(middleware::from_fn(check_protocol));
    let blob = get(handlers::download).put(handlers::upload).patch(handlers::upload_piece);
    let actions = Action::ALL.into_iter().fold(Router::new(), |router, action| {
        let act = move |app, caller, id| handlers::act(app, caller, id, action);
        router.route(&format!("/jobs/{{id}}/{}", action.as_str()), post(act))
    });
    actions
        .route("/identity", get(handlers::identity))
        .route("/login-links", post(handlers::login_link))
        .route("/clusters", post(handlers::add_cluster))
        .route("/clusters/{name}", get(handlers::cluster))
        .route("/clusters/{name}/loads", get(handlers::loads))
        .route("/projects", get(handlers::projects).post(handlers::add_project))
        .route("/projects/{name}", patch(handlers::change_project))
        .route("/blobs/{sha256}", blob)
        .route("/jobs", get(handlers::jobs).post(handlers::submit))
        .route("/jobs/{id}", get(handlers::status).delete(handlers::delete))
        .route("/jobs/{id}/rerun", post(handlers::rerun))
        .route("/jobs/{id}/units", post(handlers::add_units))
        .route("/jobs/{id}/results", get(handlers::results))
        .route("/jobs/{id}/attempts", get(handlers::attempts))
        .route("/jobs/{id}/events", get(handlers::events))
        .route("/mpi/jobs", post(handlers::submit_mpi))
        .route("/mpi/estimates", post(handlers::estimate))
        .nest("/work", work)
        .fallback(async || Error::NotFound("such route".into()))
        .method_not_allowed_fallback(async || {
            Error::Http(
                StatusCode::METHOD_NOT_ALLOWED,
                "the route does not take this method".into(),
            )
        })
        .layer(DefaultBodyLimit::max(MAX_REQUEST))
        .layer(middleware::from_fn_with_state(service.clone(), authenticate))
}

/// Runs before every route, so that none can forget it.
async fn authenticate(
    State(service): State<Arc<Service>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let token = bearer_token(request.headers());
    let token = token.ok_or(Error::Unauthorized("send one as `Authorization: Bearer TOKEN`"))?;
    let caller = service.authenticate(&token, TokenPurpose::Api).await?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

async fn check_protocol(request: Request, next: Next) -> Result<Response> {
    let spoken = request.headers().get(PROTOCOL_HEADER).and_then(|value| value.to_str().ok());
    if spoken.and_then(|version| version.parse().ok()) == Some(PROTOCOL) {
        return Ok(next.run(request).await);
    }
    Err(Error::Conflict(format!(
        "the server speaks protocol {PROTOCOL} (Gleaner {}), not {}; upgrade the older side",
        env!("CARGO_PKG_VERSION"),
        spoken.unwrap_or("none")
    )))
}
