//! A look at a unit's file. Text is escaped into a page, and only what is a PNG or a JPEG by its
//! own bytes is ever served as anything but a download.

use askama::Template;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use gleaner_workunits::{Digest, JobId, StoredFile, UnitIndex};
use serde::Deserialize;

use super::show;
use super::visit::{self, Visit};
use crate::api::{App, Path, Query};
use crate::error::{Error, Result};

const TEXT_SHOWN: usize = 256 << 10;
const PICTURES: [(&[u8], &str); 2] =
    [(b"\x89PNG\r\n\x1a\n", "image/png"), (b"\xff\xd8\xff", "image/jpeg")];
const THUMBNAILS: usize = 12;
const LARGEST_THUMBNAIL: u64 = 8 << 20;

fn picture_type(start: &[u8]) -> Option<&'static str> {
    PICTURES.into_iter().find(|(signature, _)| start.starts_with(signature)).map(|it| it.1)
}

/// Those that a unit's page shows unasked.
pub fn thumbnails(files: &[StoredFile]) -> impl Iterator<Item = &StoredFile> {
    let is_small_picture = |file: &&StoredFile| {
        let name = file.path.as_str().to_lowercase();
        file.size <= LARGEST_THUMBNAIL
            && [".png", ".jpg", ".jpeg"].iter().any(|it| name.ends_with(it))
    };
    files.iter().filter(is_small_picture).take(THUMBNAILS)
}

enum Content {
    Picture,
    Text(String),
    Other,
}

#[derive(Template)]
#[template(path = "file.html")]
struct FilePage {
    visit: Visit,
    job: JobId,
    unit: UnitIndex,
    file: StoredFile,
    content: Content,
}

#[derive(Deserialize)]
pub struct Naming {
    name: String,
}

pub async fn page(
    app: App,
    visit: Visit,
    Path((job, unit)): Path<(JobId, UnitIndex)>,
    Query(Naming { name }): Query<Naming>,
) -> Result<Response> {
    let status = app.unit(visit.user()?, job, unit).await?;
    let file =
        status.outputs.into_iter().chain(status.failure_files).find(|it| it.path.as_str() == name);
    let file = file.ok_or_else(|| Error::NotFound(format!("such file of unit {unit}")))?;
    let mut start = app.start_of_blob(visit.user()?, file.sha256, TEXT_SHOWN).await?;
    start.truncate(TEXT_SHOWN);
    let content = match picture_type(&start) {
        Some(_) => Content::Picture,
        None if start.contains(&0) => Content::Other,
        None => Content::Text(show::plain(&String::from_utf8_lossy(&start))),
    };
    visit::page(StatusCode::OK, &FilePage { visit, job, unit, file, content })
}

pub async fn picture(app: App, visit: Visit, Path(blob): Path<Digest>) -> Result<Response> {
    let kind = picture_type(&app.start_of_blob(visit.user()?, blob, PICTURES[0].0.len()).await?);
    let other = || Error::Http(StatusCode::UNSUPPORTED_MEDIA_TYPE, "it is no PNG or JPEG".into());
    let headers = [(header::CONTENT_TYPE, kind.ok_or_else(other)?)];
    Ok((headers, app.checked_blob(visit.user()?, blob).await?).into_response())
}
