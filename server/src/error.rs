//! What can go wrong, and how it looks over HTTP.

use std::borrow::Cow;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use gleaner_protocol::Problem;
use gleaner_workunits::{Digest, Invalid, Name, bundle};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    Unauthorized(&'static str),
    #[error("{0}")]
    Forbidden(Cow<'static, str>),
    #[error("there is no {0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("the {0} {1} exists already")]
    Exists(&'static str, Name),
    #[error("you are no member of the project {project}; yours are: {own}")]
    NoMember { project: Name, own: String },
    #[error("{0}")]
    OverQuota(String),
    #[error("the route does not take this method")]
    WrongMethod,
    #[error("{1}")]
    Http(StatusCode, String),
    #[error("the database failed: {0}")]
    Database(String),
    #[error("the server's storage failed: {0}")]
    Disk(#[from] std::io::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error.to_string())
    }
}

impl From<bundle::Error> for Error {
    fn from(error: bundle::Error) -> Self {
        match error {
            bundle::Error::Refused(invalid) => invalid.into(),
            bundle::Error::Io(error) => error.into(),
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Disk(error.into())
    }
}

impl From<askama::Error> for Error {
    fn from(error: askama::Error) -> Self {
        Self::Http(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl Error {
    pub fn removed(blob: Digest) -> Self {
        Self::Http(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("the blob {blob} was removed as it came; send it again"),
        )
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Unauthorized(_) => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) | Self::NoMember { .. } => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) | Self::Exists(..) | Self::OverQuota(_) => StatusCode::CONFLICT,
            Self::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Self::Http(status, _) => *status,
            Self::Database(_) | Self::Disk(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = self.status();
        // Whoever is told to wait will ask again and again.
        if status.is_server_error() && status != StatusCode::SERVICE_UNAVAILABLE {
            tracing::error!("{self}");
        }
        let title = status.canonical_reason().unwrap_or("Error").to_owned();
        let problem = Problem { title, status: status.as_u16(), detail: self.to_string() };
        let kind = [(header::CONTENT_TYPE, "application/problem+json")];
        // The pages show the extension as a page.
        let mut response =
            (status, kind, Extension(problem.clone()), Json(problem)).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
