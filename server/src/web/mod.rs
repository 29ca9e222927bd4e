//! The pages. They call the same services as the API, and work without their script, which keeps
//! them fresh and spares people a second typing.

mod admin;
mod chart;
mod cluster;
mod downloads;
mod files;
mod form;
mod job;
mod job_forms;
mod overview;
mod paging;
mod report;
mod results;
mod results_file;
mod session;
mod show;
mod submit;
mod tokens;
mod unit;
mod upload;
mod visit;
mod volunteers;
mod workers;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::handler::Handler;
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderValue, Method};
use axum::response::{IntoResponse, Response};
use axum::routing::{self, MethodRouter};
use axum::{Router, middleware};

pub use self::results_file::ResultsFile;
use self::visit::Visit;
use crate::api::App;
use crate::error::{Error, Result};
use crate::service::Service;

const STYLE: &str = include_str!("../../assets/gleaner.css");
const MAX_FORM: usize = 64 << 10;
const SAFEGUARDS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

struct Route(Method, &'static str, MethodRouter<Arc<Service>>);

fn get<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Service>>) -> Route {
    Route(Method::GET, path, routing::get(handler))
}

fn post<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Service>>) -> Route {
    Route(Method::POST, path, routing::post(handler))
}

fn asset(path: &'static str, kind: &'static str, text: &'static str) -> Route {
    get(path, async move || {
        ([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=600")], text)
    })
}

fn table() -> Vec<Route> {
    let uploads = DefaultBodyLimit::max(upload::MAX_UPLOAD);
    vec![
        get("/", overview::overview),
        get("/jobs", overview::jobs),
        get("/projects/{name}", overview::project),
        get("/jobs/{id}", job::page),
        post("/jobs/{id}", job::act),
        get("/jobs/{id}/units/{index}", unit::page),
        get("/jobs/{id}/units/{index}/attempts/{number}/{stream}", downloads::log),
        get("/jobs/{id}/units/{index}/checkpoints/{number}/{sequence}", downloads::saved_file),
        get("/jobs/{id}/units/{index}/file", files::page),
        get("/pictures/{sha256}", files::picture),
        get("/jobs/{id}/downloads/{name}", downloads::export),
        get("/blobs/{sha256}", downloads::blob),
        get("/clusters/{name}", cluster::page),
        post("/clusters/{name}", cluster::restrain),
        get("/submit/{kind}", submit::page),
        post("/submit/{kind}", submit::submit.layer(uploads)),
        get("/workers", workers::page),
        get("/report", report::page),
        get("/report.csv", report::csv),
        get("/volunteers", volunteers::page),
        post("/volunteers", volunteers::add),
        post("/volunteers/{name}", volunteers::change),
        get("/admin/users", admin::users::list),
        post("/admin/users", admin::users::add),
        get("/admin/users/{name}", admin::users::one),
        post("/admin/users/{name}", admin::users::change),
        get("/admin/projects", admin::projects::list),
        post("/admin/projects", admin::projects::add),
        get("/admin/projects/{name}", admin::projects::one),
        post("/admin/projects/{name}", admin::projects::change),
        get("/admin/clusters", admin::clusters::list),
        post("/admin/clusters", admin::clusters::add),
        post("/admin/clusters/{name}", admin::clusters::change),
        get("/admin/events", admin::events::list),
        get("/tokens", tokens::page),
        post("/tokens", tokens::add),
        post("/tokens/{id}/revoke", tokens::revoke),
        get("/account", session::account),
        post("/account", session::set_password),
        get("/login", session::login),
        post("/login", session::log_in),
        post("/logout", session::log_out),
        get("/healthz", async |app: App| app.check_health().await.map(|()| "ok\n")),
        get("/metrics", metrics),
        asset("/assets/gleaner.css", "text/css; charset=utf-8", STYLE),
        asset(
            "/assets/gleaner.js",
            "text/javascript; charset=utf-8",
            include_str!("../../assets/gleaner.js"),
        ),
        asset("/assets/gleaner.svg", "image/svg+xml", include_str!("../../assets/gleaner.svg")),
    ]
}

pub fn operations() -> Vec<String> {
    table().iter().map(|Route(method, path, _)| format!("{method} {path}")).collect()
}

pub fn routes(service: &Arc<Service>) -> Router<Arc<Service>> {
    let add = |router: Router<_>, Route(_, path, handler)| router.route(path, handler);
    let receive = move |State(service), request, next| visit::receive(service, request, next);
    table()
        .into_iter()
        .fold(Router::new(), add)
        .fallback(async || Error::NotFound("such page".into()))
        .method_not_allowed_fallback(async || Error::WrongMethod)
        .layer(DefaultBodyLimit::max(MAX_FORM))
        .layer(middleware::from_fn_with_state(service.clone(), receive))
}

/// For every answer, also the API's, so that no browser runs or keeps what users wrote.
pub async fn harden(mut response: Response) -> Response {
    for (name, value) in SAFEGUARDS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

async fn metrics(app: App, visit: Visit) -> Result<impl IntoResponse> {
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], app.metrics(visit.user()?).await?))
}
