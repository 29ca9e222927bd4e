//! The project server: `api` and `web` over `service`, over `store` and `blobs`.
//! Its decisions are the pure functions of `rules`.
//!
//! This crate is internal. The product's interface is its commands, files and HTTP API.

mod alerts;
mod api;
mod backup;
mod blobs;
mod error;
mod migration;
mod model;
mod personal;
mod plots;
mod room;
mod rules;
mod service;
mod store;
mod tls;
mod web;
mod webhook;

use std::fs::{File, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use gleaner_protocol::accounts::Role;
use gleaner_transport::client::read_token;
use gleaner_workunits::{Digest, Span, durable, invalid};
use hyper_util::rt::TokioTimer;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::TcpUserTimeout;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tower_http::timeout::RequestBodyTimeoutLayer;

pub use crate::alerts::Recipient;
pub use crate::backup::{Backup, back_up};
use crate::blobs::Blobs;
pub use crate::error::Error;
pub use crate::migration::{Migration, migrate};
pub use crate::personal::{LockCheck, PersonalServer};
use crate::service::Service;
use crate::store::Store;
use crate::tls::Acceptor;
pub use crate::tls::{Encryption, TlsFiles};
pub use crate::web::ResultsFile;

pub const DEFAULT_LEASE_TIME: Span = Span::from_secs(60);
/// The user that the first start makes.
const ADMIN: &str = "admin";
pub const DATABASE: &str = "gleaner.db";
const LOCK: &str = "server.lock";
const BLOBS: &str = "blobs";
/// A copy of the public part, for clients other than Gleaner.
const CERTIFICATE: &str = "certificate.pem";
/// How long a connection may take to send a request's headers, and how long it may stall later.
const HEADER_TIME: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(90);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// It has no `Debug`, since the database's address may hold a password.
#[derive(Clone)]
pub struct Options {
    pub data: PathBuf,
    /// PostgreSQL's address, in place of SQLite in the data folder.
    pub database: Option<String>,
    /// An S3 address, in place of a folder there.
    pub blobs: Option<String>,
    pub listen: String,
    pub encryption: Encryption,
    /// How long a silent worker keeps its leases.
    pub lease_time: Span,

    /// All that webhooks may reach, each as `HOST` or `HOST:PORT`.
    pub webhook_hosts: Vec<String>,
    /// Who is told of the grid's troubles.
    pub alerts: Vec<Recipient>,
}

impl Options {
    /// One process on loopback, with all its data in one folder.
    pub fn local(data: PathBuf) -> Self {
        let (listen, lease_time) = ("127.0.0.1:0".to_owned(), DEFAULT_LEASE_TIME);
        let (database, blobs, encryption, webhook_hosts, alerts) = Default::default();
        Self { data, database, blobs, listen, encryption, lease_time, webhook_hosts, alerts }
    }
}

pub fn admin_token_file(data: &Path) -> PathBuf {
    data.join("admin.token")
}

/// Every route, such as `GET /jobs/{id}`.
pub fn routes() -> Vec<String> {
    [web::operations(), api::operations()].concat()
}

/// A server that has its port and its data, and does not yet answer.
pub struct Server {
    service: Arc<Service>,
    listener: TcpListener,
    acceptor: Acceptor,
    _folder_lock: File,
}

impl Server {
    pub async fn open(options: &Options) -> Result<Self, Error> {
        let Options { data, listen, lease_time, .. } = options;
        if *lease_time < Span::from_secs(1) {
            return Err(invalid!("the lease time must be at least 1s").into());
        }
        options.alerts.iter().try_for_each(Recipient::check)?;
        let mut acceptor = match &options.encryption {
            Encryption::Given(files) => Acceptor::given(files.clone())?,
            Encryption::Own | Encryption::Plain => Acceptor::default(),
        };
        let listener = TcpListener::bind(listen).await;
        let listener = listener.map_err(|error| invalid!("cannot listen on {listen}: {error}"))?;
        // Connections inherit it. It ends one whose client has stopped reading.
        setsockopt(&listener, TcpUserTimeout, &(LONGEST_PAUSE.as_millis() as u32))
            .map_err(io::Error::from)?;
        let folder_lock = lock_folder(data, false)
            .map_err(|error| invalid!("cannot use the data folder {}: {error}", data.display()))?;
        let blobs = Blobs::at(&data.join(BLOBS), options.blobs.as_deref())?;
        migration::check_stores(options)?;
        let is_a_backup = data.join(backup::MARK).exists();
        if is_a_backup && (options.blobs.is_some() || options.database.is_some()) {
            return Err(invalid!("{} is a backup with its own database and blobs; start without --database and --blobs", data.display()).into());
        }

        let store = match &options.database {
            Some(url) => Store::postgres(url).await?,
            None => {
                // SQLite gives its journals the same mode.
                durable::private_file(&data.join(DATABASE))?;
                Store::sqlite(&data.join(DATABASE)).await?
            }
        };
        let service = Arc::new(Service::open(store, blobs, options, false).await?);
        service.notice_a_restore(is_a_backup).await?;
        durable::remove(&data.join(backup::MARK))?;
        let is_exposed = !listener.local_addr()?.ip().to_canonical().is_loopback();
        if is_exposed && matches!(options.encryption, Encryption::Own) {
            // Tokens from before the certificate do not name it.
            if read_token(&admin_token_file(data)).is_ok_and(|it| it.fingerprint().is_none()) {
                durable::remove(&admin_token_file(data))?;
            }
            acceptor = Acceptor::own(service.certificate())?;
            durable::write(&data.join(CERTIFICATE), service.certificate().public_part())?;
        }
        let server = Self { service, listener, acceptor, _folder_lock: folder_lock };
        server.keep_admin_token(&admin_token_file(data)).await?;
        Ok(server)
    }

    async fn keep_admin_token(&self, file: &Path) -> Result<(), Error> {
        let is_held = match read_token(file) {
            Ok(token) => self.service.is_held(&token).await?,
            Err(_) => false,
        };
        if is_held || !file.try_exists()? {
            let label = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let token = self.service.issue_token(ADMIN.parse()?, Role::Admin, label).await?;
            durable::write(file, format!("{}\n", token.expose()))?;
        }
        Ok(())
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub fn url(&self) -> io::Result<String> {
        Ok(format!(
            "{}://{}",
            if self.acceptor.has_tls() { "https" } else { "http" },
            self.address()?
        ))
    }

    /// The SHA-256 of its own certificate.
    pub fn fingerprint(&self) -> Digest {
        self.service.certificate().fingerprint
    }

    pub async fn sweep_thoroughly(&self) -> Result<(), Error> {
        self.service.sweep_thoroughly().await
    }

    pub async fn serve(self, shutdown: CancellationToken) -> Result<(), Error> {
        let Self { service, listener, acceptor, _folder_lock } = self;
        let routes = web::routes(&service).nest(api::ROOT, api::routes(&service));
        let routes =
            routes.layer(axum::middleware::map_response(web::harden)).with_state(service.clone());
        let routes = routes.layer(RequestBodyTimeoutLayer::new(LONGEST_PAUSE));
        let routes = routes.into_make_service_with_connect_info::<SocketAddr>();
        let handle = axum_server::Handle::<SocketAddr>::new();
        let mut http =
            axum_server::Server::from_listener(listener).http1_only().handle(handle.clone());
        http.http_builder().http1().timer(TokioTimer::new()).header_read_timeout(HEADER_TIME);
        let serving = http.acceptor(acceptor).serve(routes);
        let closing = async {
            shutdown.cancelled().await;
            handle.graceful_shutdown(None);
            service.begin_closing();
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            outcome = async { tokio::try_join!(serving, service.do_chores().map(Ok)) } => drop(outcome?),
            () = closing => {}
        }
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, service.close()).await;
        Ok(())
    }
}

/// Personal servers have a lock of their own, so among them this one is shared, and may be missing.
fn lock_folder(data: &Path, is_personal: bool) -> io::Result<File> {
    durable::private_folder(data)?;
    // The folder itself may be there already, and hold other things.
    let database =
        ["", "-wal", "-shm", "-journal"].map(|end| data.join(format!("{DATABASE}{end}")));
    let others = [data.join(BLOBS), admin_token_file(data)];
    database.iter().chain(&others).try_for_each(|path| durable::make_private(path))?;
    let file = File::options().create(true).read(true).append(true).open(data.join(LOCK))?;
    match if is_personal { file.try_lock_shared() } else { file.try_lock() } {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another Gleaner has it open")),
        Err(TryLockError::Error(_)) if is_personal => Ok(file),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
