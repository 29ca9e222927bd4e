//! The progress page, the login link and the health check.

use std::sync::Arc;

use askama::Template;
use axum::Router;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::get;
use gleaner_link::Token;
use gleaner_link::jobs::JobStatus;

use crate::api::bearer_token;
use crate::error::{Error, Result};
use crate::model::{Account, Cluster, TokenPurpose};
use crate::service::{SESSION_TIME, Service};

const COOKIE: &str = "gleaner_session";
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";

#[derive(Template)]
#[template(path = "progress.html")]
struct ProgressPage {
    jobs: Vec<JobStatus>,
    clusters: Vec<Cluster>,
}

#[derive(Template)]
#[template(path = "login.html")]
struct LoginPage;

pub fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/", get(progress))
        .route("/login", get(login))
        .route("/healthz", get(async || "ok\n"))
}

async fn progress(State(service): State<Arc<Service>>, headers: HeaderMap) -> Result<Response> {
    let caller = match visitor(&service, &headers).await {
        Err(Error::Unauthorized(_)) => return page(StatusCode::UNAUTHORIZED, &LoginPage),
        caller => caller?,
    };
    let jobs = service.jobs(&caller, None).await?.items;
    page(StatusCode::OK, &ProgressPage { jobs, clusters: service.clusters(&caller).await? })
}

async fn login(State(service): State<Arc<Service>>, RawQuery(query): RawQuery) -> Result<Response> {
    let code = query.and_then(|query| Token::new(query.strip_prefix("code=")?).ok());
    let session = match code {
        Some(code) => service.redeem(code).await,
        None => Err(Error::Unauthorized("there is no code")),
    };
    let session = match session {
        Err(Error::Unauthorized(_)) => return page(StatusCode::UNAUTHORIZED, &LoginPage),
        session => session?,
    };
    let seconds = SESSION_TIME.duration().as_secs();
    let cookie =
        format!("{COOKIE}={}; Max-Age={seconds}; HttpOnly; SameSite=Lax", session.expose());
    // Relative, so that it also works under a proxy's path.
    Ok(([(header::SET_COOKIE, cookie)], Redirect::to("./")).into_response())
}

async fn visitor(service: &Service, headers: &HeaderMap) -> Result<Account> {
    if let Some(token) = bearer_token(headers) {
        return service.authenticate(&token, TokenPurpose::Api).await;
    }
    let cookies = headers.get_all(header::COOKIE).iter().filter_map(|value| value.to_str().ok());
    let session = cookies
        .flat_map(|line| line.split(';'))
        .find_map(|cookie| Token::new(cookie.trim().strip_prefix(COOKIE)?.strip_prefix('=')?).ok());
    let session = session.ok_or(Error::Unauthorized("there is no session"))?;
    service.authenticate(&session, TokenPurpose::Session).await
}

fn page(status: StatusCode, template: &impl Template) -> Result<Response> {
    let html = template.render();
    let html =
        html.map_err(|error| Error::Http(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    let headers = [(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")];
    Ok((status, headers, Html(html)).into_response())
}
