//! Reads requests. Unlike axum's own extractors, these refuse with `application/problem+json`.

use std::net::{IpAddr, SocketAddr};

use axum::body::Bytes;
use axum::extract::{self, ConnectInfo, FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use gleaner_protocol::{IDEMPOTENCY_HEADER, Token};
use gleaner_workunits::{Size, invalid, toml_file};
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::model::Account;
use crate::service::Author;

pub fn bearer_token(headers: &HeaderMap) -> Option<Token> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    Token::new(token).ok().filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}

/// A proxy on this machine is believed about who called it.
pub fn address_of(request: &Request) -> IpAddr {
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let peer = peer.map_or([0, 0, 0, 0].into(), |peer| peer.ip().to_canonical());
    let forwarded = request.headers().get_all("x-forwarded-for").iter().next_back();
    let hops = forwarded.filter(|_| peer.is_loopback()).and_then(|it| it.to_str().ok());
    hops.and_then(|hops| hops.rsplit(',').next()?.trim().parse().ok()).unwrap_or(peer)
}

/// A JSON body, whatever content type it claims: `curl --data` claims another.
pub struct Body<T, const MOST_VALUES: usize = { usize::MAX }>(pub T);

/// A value takes some twenty times its shortest text in memory, and a job is kept and copied whole.
pub type JobBody<T> = Body<T, 500_000>;

/// Counts the commas outside strings.
fn values_in(json: &[u8]) -> usize {
    let (mut count, mut is_quoted, mut is_escaped) = (1, false, false);
    for byte in json {
        match byte {
            _ if std::mem::take(&mut is_escaped) => {}
            b'\\' => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            b',' if !is_quoted => count += 1,
            _ => {}
        }
    }
    count
}

impl<T: DeserializeOwned, S: Send + Sync, const MOST_VALUES: usize> FromRequest<S>
    for Body<T, MOST_VALUES>
{
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|refusal| match refusal.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                let limit = Size(super::MAX_REQUEST as u64);
                Error::Http(
                    status,
                    format!("the request is over {limit}; send large data as a blob"),
                )
            }
            status => Error::Http(status, refusal.body_text()),
        })?;
        if bytes.len() > MOST_VALUES && values_in(&bytes) > MOST_VALUES {
            return Err(invalid!(
                "the job has over {MOST_VALUES} values; put long lists into a table"
            )
            .into());
        }
        let value = serde_json::from_slice(&bytes).map_err(|error| {
            invalid!("the request cannot be read: {}", toml_file::reword(&error.to_string()))
        });
        Ok(Self(value?))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Author {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let key = parts.headers.get(IDEMPOTENCY_HEADER).map(|key| {
            let usable = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
            usable.ok_or_else(|| invalid!("Idempotency-Key must be 1 to 255 ASCII characters"))
        });
        let account =
            parts.extensions.get::<Account>().ok_or(Error::Unauthorized("there is none"))?;
        Ok(Self { account: account.clone(), key: key.transpose()?.map(str::to_owned) })
    }
}

macro_rules! wrap_extractor {
    ($name:ident) => {
        pub struct $name<T>(pub T);

        impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for $name<T> {
            type Rejection = Error;

            async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
                match extract::$name::from_request_parts(parts, state).await {
                    Ok(extract::$name(value)) => Ok(Self(value)),
                    Err(refusal) => Err(Error::Http(refusal.status(), refusal.body_text())),
                }
            }
        }
    };
}

wrap_extractor!(Path);
wrap_extractor!(Query);
