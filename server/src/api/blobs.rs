//! Files, by their SHA-256.

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use gleaner_link::{Piece, UploadProgress};
use gleaner_workunits::digest::Digest;
use tower_http::services::ServeFile;
use utoipa_axum::routes;

use super::extract::{Path, Query};
use super::{App, Caller, Routes};
use crate::error::Result;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(download, upload, upload_piece))
}

/// Fetch a file that you uploaded, or that a job of your projects has
#[utoipa::path(get, path = "/blobs/{sha256}", responses(
    (status = 200, content_type = "application/octet-stream"),
    (status = 206, content_type = "application/octet-stream", description = "With `Range`")))]
async fn download(
    app: App,
    caller: Caller,
    Path(sha256): Path<Digest>,
    request: Request,
) -> Result<impl IntoResponse> {
    let file = ServeFile::new(app.blob_file(&caller, sha256).await?).try_call(request).await?;
    Ok(([(header::CONTENT_DISPOSITION, "attachment")], file.map(axum::body::Body::new)))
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
