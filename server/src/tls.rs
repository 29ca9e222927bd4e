//! The listening socket, with TLS if the server has a certificate.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::serve::Listener;
use gleaner_link::client::cryptography;
use gleaner_workunits::{Invalid, invalid};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const MOST_HANDSHAKES: usize = 1024;

/// Both are PEM.
#[derive(Debug, Clone)]
pub struct TlsFiles {
    /// With its chain.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl TlsFiles {
    fn changed_at(&self) -> [Option<SystemTime>; 2] {
        [&self.certificate, &self.key].map(|file| file.metadata().ok()?.modified().ok())
    }

    fn read(&self) -> Result<TlsAcceptor, Invalid> {
        let (certificate, key) = (self.certificate.display(), self.key.display());
        let chain: Vec<_> = CertificateDer::pem_file_iter(&self.certificate)
            .and_then(Iterator::collect)
            .map_err(|error| invalid!("cannot read {certificate}: {error}"))?;
        if chain.is_empty() {
            return Err(invalid!("{certificate} holds no certificate in PEM form"));
        }
        let secret = PrivateKeyDer::from_pem_file(&self.key)
            .map_err(|error| invalid!("cannot read an unencrypted PEM key from {key}: {error}"))?;
        let config = ServerConfig::builder_with_provider(cryptography().into())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, secret));
        Ok(Arc::new(
            config.map_err(|error| invalid!("{key} does not go with {certificate}: {error}"))?,
        )
        .into())
    }
}

struct Tls {
    files: TlsFiles,
    read_at: [Option<SystemTime>; 2],
    acceptor: TlsAcceptor,
}

impl Tls {
    /// A renewed certificate is taken up with no restart.
    fn acceptor(&mut self) -> TlsAcceptor {
        let changed_at = self.files.changed_at();
        if std::mem::replace(&mut self.read_at, changed_at) != changed_at {
            match self.files.read() {
                Ok(renewed) => self.acceptor = renewed,
                Err(error) => tracing::warn!("the earlier certificate stays in use: {error}"),
            }
        }
        self.acceptor.clone()
    }
}

pub struct Door {
    socket: TcpListener,
    tls: Option<Tls>,
    /// They go on side by side, so that a slow client holds up no other.
    handshakes: JoinSet<io::Result<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Door {
    pub async fn open(address: &str, files: Option<TlsFiles>) -> Result<Self, Invalid> {
        let read = |files: TlsFiles| {
            Ok::<_, Invalid>(Tls { read_at: files.changed_at(), acceptor: files.read()?, files })
        };
        let tls = files.map(read).transpose()?;
        let socket = TcpListener::bind(address)
            .await
            .map_err(|error| invalid!("cannot listen on {address}: {error}"))?;
        Ok(Self { socket, tls, handshakes: JoinSet::new() })
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }
}

impl Listener for Door {
    type Io = Either<TcpStream, TlsStream<TcpStream>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let has_room = self.handshakes.len() < MOST_HANDSHAKES;
            let (stream, peer) = tokio::select! {
                caller = Listener::accept(&mut self.socket), if has_room => caller,
                Some(handshake) = self.handshakes.join_next() => match handshake {
                    Ok(Ok((stream, peer))) => return (Either::Right(stream), peer),
                    _ => continue,
                },
            };
            let _ = stream.set_nodelay(true);
            let Some(acceptor) = self.tls.as_mut().map(Tls::acceptor) else {
                return (Either::Left(stream), peer);
            };
            self.handshakes.spawn(async move {
                Ok((timeout(HANDSHAKE_TIME, acceptor.accept(stream)).await??, peer))
            });
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}
