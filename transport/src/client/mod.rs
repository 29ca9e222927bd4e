//! The HTTP client of commands, workers and scavengers.

mod administration;
mod carrier;
mod credential;
mod downloads;
mod jobs;
mod reports;
mod results;
mod transfer;
mod trust;

use std::fmt;
use std::future::Future;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use gleaner_protocol::cluster::{ClusterReport, Demand};
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_protocol::mpi::{Estimate, EstimateRequest, Round, RoundReply};
use gleaner_protocol::outlook::Outlook;
use gleaner_protocol::work::{LeaseReply, LeaseRequest};
use gleaner_protocol::{PROTOCOL, PROTOCOL_HEADER, Problem, Token};
use gleaner_workunits::{Digest, Invalid, invalid, serde_as_text};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

pub use self::carrier::{Answer, Call, Carrier};
pub use self::credential::{Credential, read_token};
pub use self::downloads::Downloads;
pub use self::jobs::UpdateOptions;
pub use self::reports::give_up_as_too_large;
pub use self::transfer::BlobSource;
pub use self::trust::cryptography;

/// How long a transfer that has begun waits for a server that has gone away.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The same for a caller who follows a job.
pub const DOWNTIME: Duration = Duration::from_secs(3600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Below the time after which the server closes a connection that is not used.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// For requests with large bodies, and for the longest pause in a download.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_REPLY: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the server at {url}: {cause}")]
    Unreachable { url: ServerUrl, cause: String },
    #[error("{detail}")]
    Refused { status: u16, detail: String },
    #[error("the answer from {url} is not that of a Gleaner server: {cause}")]
    Garbled { url: ServerUrl, cause: String },
    #[error("the spool is not working: {0}")]
    Spool(String),
    #[error("{0}")]
    Damaged(String),
    #[error("cannot download {0}: {1}")]
    Download(PathBuf, Box<Self>),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Local(#[from] std::io::Error),
}

impl Error {
    /// Whether the same request may well work later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::Garbled { .. } | Self::Spool(_) => true,
            Self::Refused { status, .. } => matches!(status, 408 | 429 | 500..),
            Self::Damaged(_) | Self::Download(..) | Self::Invalid(_) | Self::Local(_) => false,
        }
    }

    /// The server, or a proxy before it, will never take so much.
    pub fn is_too_large(&self) -> bool {
        matches!(self, Self::Refused { status: 413, .. })
    }

    /// Whether a blob is missing from the server, or is not what its name says.
    pub fn is_bad_blob(&self) -> bool {
        matches!(self, Self::Refused { status: 404, .. } | Self::Damaged(_))
    }
}

/// A server's address, which may have a path when it is behind a proxy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerUrl(String);

impl FromStr for ServerUrl {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        Url::parse(text.trim())
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()) && url.query().is_none())
            .filter(|url| url.fragment().is_none() && url.password().is_none())
            .map(|url| Self(url.as_str().trim_end_matches('/').to_owned()))
            .ok_or_else(|| {
                invalid!("{text:?} is not an address such as \"https://grid.example.org\"")
            })
    }
}

impl ServerUrl {
    /// Refuses an address to which a token would travel in clear, unless that is allowed.
    pub fn check_secrecy(&self, plain_http: bool) -> Result<(), Invalid> {
        match self.0.strip_prefix("http:").filter(|_| !plain_http && !trust::is_loopback(&self.0)) {
            Some(rest) => Err(invalid!(
                "the token would travel to {self} unencrypted; use https:{rest}, or allow that with \
                 --plain-http, or `plain_http = true` in a scavenger's file"
            )),
            None => Ok(()),
        }
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(ServerUrl, "the server's address");

/// `fingerprint` is that of a certificate to believe beside the system's.
pub fn http_for(address: &str, fingerprint: Option<Digest>) -> std::io::Result<reqwest::Client> {
    let builder = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
        .tls_backend_preconfigured(trust::config(fingerprint).map_err(std::io::Error::other)?);
    let builder = if trust::is_loopback(address) { builder.no_proxy() } else { builder };
    builder.build().map_err(std::io::Error::other)
}

#[derive(Debug, Clone)]
pub struct Client {
    http: reqwest::Client,
    url: ServerUrl,
    route: Route,
}

#[derive(Debug, Clone)]
enum Route {
    Http(Credential),
    Carried { carrier: Arc<dyn Carrier>, is_the_clusters: bool },
}

impl Client {
    pub fn new(url: ServerUrl, token: Token) -> Result<Self, Error> {
        Self::allowing(url, token, false)
    }

    /// `plain_http`: the token may travel unencrypted beyond this machine.
    pub fn allowing(
        url: ServerUrl,
        token: impl Into<Credential>,
        plain_http: bool,
    ) -> Result<Self, Error> {
        url.check_secrecy(plain_http)?;
        let credential = token.into();
        let http = http_for(&url.0, credential.token().fingerprint())?;
        Ok(Self { http, url, route: Route::Http(credential) })
    }

    /// For a server that is a folder of its user's.
    pub fn through(carrier: Arc<dyn Carrier>, is_the_clusters: bool) -> Result<Self, Error> {
        // It only builds requests.
        let url = ServerUrl("http://localhost".into());
        Ok(Self {
            http: http_for(&url.0, None)?,
            url,
            route: Route::Carried { carrier, is_the_clusters },
        })
    }

    fn carrier(&self) -> Option<&dyn Carrier> {
        if let Route::Carried { carrier, .. } = &self.route { Some(&**carrier) } else { None }
    }

    pub fn url(&self) -> &ServerUrl {
        &self.url
    }

    pub fn token(&self) -> Option<Token> {
        if let Route::Http(credential) = &self.route { Some(credential.token()) } else { None }
    }

    pub async fn lease(&self, request: &LeaseRequest) -> Result<LeaseReply, Error> {
        let limit = CALL_TIMEOUT + request.wait.duration();
        self.json(self.request(Method::POST, "work/lease").timeout(limit).json(request)).await
    }

    pub async fn demand(&self, report: &ClusterReport) -> Result<Demand, Error> {
        self.json(self.call(Method::POST, "work/demand").json(report)).await
    }

    pub async fn mpi_round(&self, round: &Round) -> Result<RoundReply, Error> {
        self.json(self.long_call(Method::POST, "work/mpi").json(round)).await
    }

    pub async fn estimate(&self, question: &EstimateRequest) -> Result<Vec<Estimate>, Error> {
        self.json(self.call(Method::POST, "mpi/estimates").json(question)).await
    }

    pub async fn send_outlook(&self, outlook: &Outlook) -> Result<(), Error> {
        self.json(self.call(Method::POST, "work/outlook").json(outlook)).await
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.http
            .request(method, format!("{}/api/v1/{route}", self.url))
            .header(PROTOCOL_HEADER, PROTOCOL)
    }

    fn call(&self, method: Method, route: &str) -> RequestBuilder {
        self.request(method, route).timeout(CALL_TIMEOUT)
    }

    fn long_call(&self, method: Method, route: &str) -> RequestBuilder {
        self.request(method, route).timeout(TRANSFER_TIMEOUT)
    }

    async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Error> {
        let body = self.body(self.send(request).await?).await?;
        serde_json::from_slice(&body).map_err(|error| self.garbled(error))
    }

    /// All the pages of a list.
    async fn every<T: DeserializeOwned>(
        &self,
        route: &str,
        query: &impl Serialize,
    ) -> Result<Vec<T>, Error> {
        let (mut all, mut next) = (Vec::new(), PageQuery::default());
        loop {
            let call = self.call(Method::GET, route).query(query).query(&next);
            let Page { mut items, cursor } = self.json(call).await?;
            if items.is_empty() {
                return Ok(all);
            }
            all.append(&mut items);
            next.after = Some(cursor);
        }
    }

    /// A request whose token is refused has done nothing, so it can be sent again with another.
    async fn authorised(&self, mut request: RequestBuilder) -> Result<Response, Error> {
        let credential = match &self.route {
            Route::Http(credential) => credential,
            Route::Carried { carrier, is_the_clusters } => {
                return Ok(carrier::send(&**carrier, *is_the_clusters, request).await?);
            }
        };
        let (mut token, mut refused) = (credential.first(), Vec::new());
        loop {
            let (spare, sent) = (request.try_clone(), request.bearer_auth(token.expose()).send());
            let response = sent.await.map_err(|error| unreachable(&self.url, &error))?;
            if response.status() != StatusCode::UNAUTHORIZED {
                return Ok(response);
            }
            refused.push(token);
            match spare.zip(credential.instead_of(&refused).await) {
                Some(next) => (request, token) = next,
                None => return Ok(response),
            }
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = self.authorised(request).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let detail = match serde_json::from_slice::<Problem>(&self.body(response).await?) {
            Ok(problem) if status == StatusCode::UNAUTHORIZED => {
                format!("the server at {} refused the token: {}", self.url, problem.detail)
            }
            Ok(problem) => problem.detail,
            Err(_) if status == StatusCode::PAYLOAD_TOO_LARGE => {
                format!("a proxy in front of {} refused the request as too large", self.url)
            }
            // Otherwise a proxy's own error page says nothing of the request.
            Err(_) => return Err(self.garbled(status)),
        };
        Err(Error::Refused { status: status.as_u16(), detail })
    }

    async fn body(&self, mut response: Response) -> Result<Vec<u8>, Error> {
        let mut body = Vec::new();
        while let Some(chunk) = self.in_time(response.chunk()).await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_REPLY {
                return Err(self.garbled("it is too long"));
            }
        }
        Ok(body)
    }

    async fn in_time<T>(&self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, Error> {
        let outcome = timeout(TRANSFER_TIMEOUT, step).await;
        outcome
            .map_err(|late| unreachable(&self.url, &late))?
            .map_err(|e| unreachable(&self.url, &e))
    }

    fn garbled(&self, cause: impl fmt::Display) -> Error {
        Error::Garbled { url: self.url.clone(), cause: cause.to_string() }
    }
}

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

fn unreachable(url: &ServerUrl, error: &(dyn std::error::Error + 'static)) -> Error {
    let mut cause = root_cause(error);
    if cause.contains("InvalidContentType") {
        cause = "it does not speak TLS; its address may begin with http://".into();
    } else if cause.contains("invalid HTTP version") {
        cause = "it seems to speak TLS; its address may begin with https://".into();
    } else if cause.contains("certificate") {
        cause += "; its certificate is neither the one that the token names, nor trusted by this \
                  machine. Get a new token from that server, or name the issuer's in SSL_CERT_FILE";
    }
    Error::Unreachable { url: url.clone(), cause }
}

/// Repeats a call while it fails for a passing reason, for at most `patience`.
pub async fn retry<T, F>(patience: Duration, mut call: impl FnMut() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    const FIRST_PAUSE: Duration = Duration::from_millis(100);
    let (mut pause, mut failing_since) = (FIRST_PAUSE, None);
    loop {
        match call().await {
            Err(error) if error.is_transient() => {
                if failing_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                    return Err(error);
                }
                if pause == FIRST_PAUSE {
                    tracing::warn!("{error}; trying again");
                }
            }
            outcome => return outcome,
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(3));
    }
}
