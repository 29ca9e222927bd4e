//! What users' programs wrote, as downloads, so that none of it can act as a page.

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use gleaner_protocol::table::TableQuery;
use gleaner_workunits::lifecycle::SaveOrder;
use gleaner_workunits::{Digest, JobId, UnitIndex};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::unit;
use super::visit::Visit;
use crate::api::{App, Path, Query};
use crate::error::{Error, Result};
use crate::service::Export;

pub fn attachment(path: &str, body: impl Into<Body>) -> Response {
    let name = path.rsplit('/').next().unwrap_or_default().replace(char::is_control, "_");
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c), "_");
    let exact = utf8_percent_encode(&name, NON_ALPHANUMERIC);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (
            header::CONTENT_DISPOSITION,
            format!("attachment; filename=\"{plain}\"; filename*=UTF-8''{exact}"),
        ),
    ];
    (headers, body.into()).into_response()
}

pub async fn export(
    app: App,
    visit: Visit,
    Path((id, name)): Path<(JobId, String)>,
) -> Result<Response> {
    let export = match name.as_str() {
        "results.csv" => Export::Csv,
        "results-excel.csv" => Export::CsvForExcel,
        "results.jsonl" => Export::JsonLines,
        "files.tar" => Export::Tar,
        _ => return Err(Error::NotFound("such download".into())),
    };
    let query = TableQuery::from_pairs(visit.query().pairs())?;
    Ok(attachment(
        &format!("job-{id}-{name}"),
        app.0.export(visit.user()?, id, query, export).await?,
    ))
}

#[derive(Deserialize)]
pub struct Naming {
    name: Option<String>,
}

pub async fn blob(
    app: App,
    visit: Visit,
    Path(blob): Path<Digest>,
    Query(Naming { name }): Query<Naming>,
) -> Result<Response> {
    let name = name.unwrap_or_else(|| blob.to_string());
    Ok(attachment(&name, app.checked_blob(visit.user()?, blob).await?))
}

pub async fn saved_file(
    app: App,
    visit: Visit,
    Path((id, index, attempt, sequence)): Path<(JobId, UnitIndex, u32, u32)>,
    Query(Naming { name }): Query<Naming>,
) -> Result<Response> {
    let (name, order) = (name.unwrap_or_default(), SaveOrder { attempt, sequence });
    Ok(attachment(&name, app.0.saved_file(visit.user()?, (id, index), order, &name).await?))
}

pub async fn log(
    app: App,
    visit: Visit,
    Path((id, index, number, stream)): Path<(JobId, UnitIndex, u32, String)>,
) -> Result<Response> {
    let attempts =
        unit::attempts_after(&app, visit.user()?, id, index, number.saturating_sub(1)).await?;
    let log = match (attempts.into_iter().find(|attempt| attempt.number == number), stream.as_str())
    {
        (Some(attempt), "stdout") => attempt.streams.stdout,
        (Some(attempt), "stderr") => attempt.streams.stderr,
        _ => return Err(Error::NotFound("such log".into())),
    };
    Ok(attachment(&format!("job-{id}-unit-{index}-attempt-{number}-{stream}.txt"), log.after(0)))
}
