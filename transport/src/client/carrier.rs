//! The way to a server that has no address, since it is one person's folder. The calls are those of
//! the HTTP API.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::{fmt, io};

use bytes::Bytes;
use gleaner_protocol::IDEMPOTENCY_HEADER;
use gleaner_workunits::{Digest, digest};
use reqwest::{RequestBuilder, Response};
use serde::{Deserialize, Serialize};

use super::Error;
use crate::blocking;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    /// It is the scavenger's, and not the user's.
    pub is_the_clusters: bool,
    pub method: String,
    /// With its query.
    pub route: String,
    pub key: Option<String>,
    #[serde(skip)]
    pub body: Bytes,
}

#[derive(Debug, Clone)]
pub struct Answer {
    pub status: u16,
    pub body: Bytes,
}

pub trait Carrier: fmt::Debug + Send + Sync {
    /// A call whose server dies is made again, at the next.
    fn carry(&self, call: Call) -> Pin<Box<dyn Future<Output = io::Result<Answer>> + Send>>;
    /// Where a blob would lie, unless it is in the database.
    fn blob(&self, digest: Digest) -> PathBuf;
    /// Whether a call may wait for news, which keeps the server busy in this process or another.
    fn may_wait(&self) -> bool;
}

pub(super) async fn send(
    carrier: &dyn Carrier,
    is_the_clusters: bool,
    request: RequestBuilder,
) -> io::Result<Response> {
    let mut request = request.build().map_err(io::Error::other)?;
    let body = request.body_mut().take();
    let (url, key) = (request.url(), request.headers().get(IDEMPOTENCY_HEADER));
    let call = Call {
        is_the_clusters,
        method: request.method().to_string(),
        route: format!("{}?{}", url.path(), url.query().unwrap_or_default()),
        key: key.and_then(|key| key.to_str().ok()).map(str::to_owned),
        body: Bytes::copy_from_slice(
            body.as_ref().and_then(|it| it.as_bytes()).unwrap_or_default(),
        ),
    };
    let Answer { status, body } = carrier.carry(call).await?;
    Ok(http::Response::builder().status(status).body(body).map_err(io::Error::other)?.into())
}

pub(super) async fn copy(source: File, blob: Digest, path: &Path) -> Result<(), Error> {
    let target = path.to_owned();
    if blocking(move || digest::copy(source, File::create(target)?, || false)).await?.0 == blob {
        return Ok(());
    }
    tokio::fs::remove_file(path).await?;
    Err(Error::Damaged(format!("the blob {blob} is damaged")))
}
