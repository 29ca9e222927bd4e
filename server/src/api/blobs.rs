//! Files, by their SHA-256.

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use gleaner_protocol::{Piece, UploadProgress};
use gleaner_workunits::Digest;
use gleaner_workunits::files::SmallFile;
use utoipa_axum::routes;

use super::extract::{self, Path, Query};
use super::{App, Caller, Routes};
use crate::error::Result;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(download, upload, upload_piece)).routes(routes!(download_small))
}

/// Fetch up to 1,000 small outputs at once
///
/// The answer has, in base64, the contents of those that came inside their reports. Fetch the others one by one.
#[utoipa::path(post, path = "/small-blobs", request_body = Vec<Digest>,
    responses((status = 200, body = Vec<SmallFile>)))]
async fn download_small(
    app: App,
    caller: Caller,
    extract::Body(blobs): extract::Body<Vec<Digest>>,
) -> Result<Json<Vec<SmallFile>>> {
    app.small_blobs(&caller, blobs).await.map(Json)
}

/// Fetch a file that you uploaded, or that a job of your projects has
#[utoipa::path(get, path = "/blobs/{sha256}", responses(
    (status = 200, content_type = "application/octet-stream"),
    (status = 206, content_type = "application/octet-stream", description = "With `Range: bytes=N-`")))]
async fn download(
    app: App,
    caller: Caller,
    Path(sha256): Path<Digest>,
    request: Request,
) -> Result<impl IntoResponse> {
    let range = request.headers().get(header::RANGE).and_then(|range| range.to_str().ok());
    let from = range
        .and_then(|it| it.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok())
        .unwrap_or(0);
    let (size, chunks) = app.download(&caller, sha256, from).await?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_DISPOSITION, "attachment".to_owned()),
        (header::CONTENT_LENGTH, (size - from).to_string()),
    ];
    let part =
        (from > 0).then(|| [(header::CONTENT_RANGE, format!("bytes {from}-{}/{size}", size - 1))]);
    let status = if from > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    Ok((status, headers, part, Body::from_stream(chunks)))
}

/// Store a file or bundle
#[utoipa::path(put, path = "/blobs/{sha256}", request_body(content_type = "application/octet-stream"),
    responses((status = 201)))]
async fn upload(
    app: App,
    caller: Caller,
    Path(sha256): Path<Digest>,
    request: Request,
) -> Result<StatusCode> {
    app.upload(&caller, sha256, request.into_body()).await.map(|()| StatusCode::CREATED)
}

/// Store a piece of a large file; the answer says where to go on
#[utoipa::path(patch, path = "/blobs/{sha256}", params(Piece),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, body = UploadProgress)))]
async fn upload_piece(
    app: App,
    caller: Caller,
    Path(sha256): Path<Digest>,
    Query(piece): Query<Piece>,
    request: Request,
) -> Result<Json<UploadProgress>> {
    app.upload_piece(&caller, sha256, piece, request.into_body()).await.map(Json)
}
