//! How connections are encrypted: with the server's own certificate, or with one that it is given.

mod files;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::middleware::AddExtension;
use axum_server::accept::Accept;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use futures_util::future::BoxFuture;
use gleaner_transport::client::cryptography;
use gleaner_workunits::platform::host;
use gleaner_workunits::{Digest, Invalid, invalid};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ResolvesServerCert;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::either::Either;
use tower_layer::Layer;

pub use self::files::TlsFiles;

/// The first byte of every TLS connection.
const HANDSHAKE: u8 = 0x16;
const FIRST_BYTE_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Default)]
pub enum Encryption {
    /// With the server's own certificate, where it listens beyond loopback.
    #[default]
    Own,
    Given(TlsFiles),
    /// As behind a proxy.
    Plain,
}

/// It has no `Debug`, since it holds the key.
#[derive(Clone)]
pub struct OwnCertificate {
    /// The certificate, and then its key.
    pub pem: String,
    pub fingerprint: Digest,
}

fn unusable(error: impl std::fmt::Display) -> Invalid {
    invalid!("cannot set up TLS: {error}")
}

impl OwnCertificate {
    /// It never expires. Gleaner's clients go by its fingerprint, and the names are for others.
    pub fn new() -> Result<Self, Invalid> {
        let names = [host(), "localhost".into(), "127.0.0.1".into()];
        let names = Vec::from_iter(names.into_iter().filter(|name| name.is_ascii()));
        let mut params = rcgen::CertificateParams::new(names).map_err(unusable)?;
        params.distinguished_name.push(rcgen::DnType::CommonName, "Gleaner");
        let key = rcgen::KeyPair::generate().map_err(unusable)?;
        let certificate = params.self_signed(&key).map_err(unusable)?;
        Ok(Self {
            pem: certificate.pem() + &key.serialize_pem(),
            fingerprint: Digest::of(certificate.der()),
        })
    }

    pub fn public_part(&self) -> &str {
        self.pem.split_inclusive("-----END CERTIFICATE-----\n").next().unwrap_or_default()
    }

    fn resolver(&self) -> Result<Arc<dyn ResolvesServerCert>, Invalid> {
        let certificate = CertificateDer::from_pem_slice(self.pem.as_bytes()).map_err(unusable)?;
        let key = PrivateKeyDer::from_pem_slice(self.pem.as_bytes()).map_err(unusable)?;
        let both =
            CertifiedKey::from_der(vec![certificate], key, &cryptography()).map_err(unusable)?;
        Ok(Arc::new(SingleCertAndKey::from(both)))
    }
}

/// Each request has it.
#[derive(Debug, Clone, Copy)]
pub struct IsEncrypted(pub bool);

#[derive(Clone, Default)]
pub struct Acceptor {
    tls: Option<RustlsAcceptor>,
    /// What never leaves the machine needs no encryption, so curl and a proxy there need no certificate.
    spares_loopback: bool,
}

impl Acceptor {
    pub fn given(files: TlsFiles) -> Result<Self, Invalid> {
        Self::new(files.resolver()?, false)
    }

    pub fn own(certificate: &OwnCertificate) -> Result<Self, Invalid> {
        Self::new(certificate.resolver()?, true)
    }

    fn new(resolver: Arc<dyn ResolvesServerCert>, spares_loopback: bool) -> Result<Self, Invalid> {
        let config = ServerConfig::builder_with_provider(cryptography().into())
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_no_client_auth()
            .with_cert_resolver(resolver);
        let tls = Some(RustlsAcceptor::new(RustlsConfig::from_config(config.into())));
        Ok(Self { tls, spares_loopback })
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    async fn spares(&self, stream: &TcpStream) -> io::Result<bool> {
        if !self.spares_loopback || !stream.peer_addr()?.ip().to_canonical().is_loopback() {
            return Ok(false);
        }
        let mut first = [0];
        timeout(FIRST_BYTE_TIME, stream.peek(&mut first)).await??;
        Ok(first != [HANDSHAKE])
    }
}

impl<S: Send + 'static> Accept<TcpStream, S> for Acceptor {
    type Stream = Either<TcpStream, <RustlsAcceptor as Accept<TcpStream, ()>>::Stream>;
    type Service = AddExtension<S, IsEncrypted>;
    type Future = BoxFuture<'static, io::Result<(Self::Stream, Self::Service)>>;

    fn accept(&self, stream: TcpStream, service: S) -> Self::Future {
        let acceptor = self.clone();
        Box::pin(async move {
            stream.set_nodelay(true)?;
            let stream = match &acceptor.tls {
                Some(tls) if !acceptor.spares(&stream).await? => {
                    Either::Right(tls.accept(stream, ()).await?.0)
                }
                _ => Either::Left(stream),
            };
            let is_encrypted = IsEncrypted(matches!(stream, Either::Right(_)));
            Ok((stream, Extension(is_encrypted).layer(service)))
        })
    }
}
