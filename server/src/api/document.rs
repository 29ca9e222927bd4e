//! The API's description of itself.

use axum::Json;
use axum::http::{Method, StatusCode};
use gleaner_protocol::Problem;
use utoipa::openapi::path::{Operation, Parameter, ParameterBuilder, ParameterIn, PathItem};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Object, OpenApi, Ref, RefOr, Required, ResponseBuilder, Type};
use utoipa_axum::routes;

use super::{ROOT, Routes, described};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "Gleaner",
        description = "Lists come in pages: pass `cursor` as `after` until a page is empty. \
                       Objects and lists of states may grow."
    ),
    servers((url = ".", description = "Beside this document")),
    security(("token" = [])),
    components(schemas(Problem))
)]
struct Outline;

pub fn routes() -> Routes {
    Routes::with_openapi(<Outline as utoipa::OpenApi>::openapi()).routes(routes!(openapi))
}

/// This document
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, body = Object)))]
async fn openapi() -> Json<OpenApi> {
    let mut document = described().into_openapi();
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", token);
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let refusal = ResponseBuilder::new()
        .description("A refusal or a failure")
        .content("application/problem+json", problem)
        .build();
    for (_, operation) in document.paths.paths.values_mut().flat_map(methods) {
        for (status, response) in &mut operation.responses.responses {
            if let RefOr::T(response) = response
                && response.description.is_empty()
            {
                let status = StatusCode::from_bytes(status.as_bytes()).unwrap_or_default();
                response.description = status.canonical_reason().unwrap_or_default().into();
            }
        }
        operation.responses.responses.insert("default".into(), refusal.clone().into());
    }
    for (path, item) in &mut document.paths.paths {
        item.parameters = Some(path.split('/').filter_map(parameter).map(Into::into).collect());
    }
    Json(document)
}

/// What a part of a path such as `{id}` stands for.
fn parameter(part: &str) -> Option<Parameter> {
    let name = part.strip_prefix('{')?.strip_suffix('}')?;
    let kind = if matches!(name, "id" | "index") { Type::Integer } else { Type::String };
    let builder = ParameterBuilder::new().name(name).parameter_in(ParameterIn::Path);
    Some(builder.required(Required::True).schema(Some(Object::with_type(kind))).build())
}

fn methods(item: &mut PathItem) -> impl Iterator<Item = (Method, &mut Operation)> {
    let PathItem { get, put, post, delete, patch, .. } = item;
    let all = [
        (Method::GET, get),
        (Method::PUT, put),
        (Method::POST, post),
        (Method::DELETE, delete),
        (Method::PATCH, patch),
    ];
    all.into_iter().filter_map(|(method, operation)| Some((method, operation.as_mut()?)))
}

/// Such as `GET /api/v1/jobs/{id}`.
pub fn operations() -> Vec<String> {
    let mut paths = described().into_openapi().paths.paths;
    let named = paths.iter_mut().flat_map(|(path, item)| {
        methods(item).map(move |(method, _)| format!("{method} {ROOT}{path}"))
    });
    named.collect()
}
