//! A certificate that the server is given. A renewed one is taken up with no restart.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use gleaner_transport::client::cryptography;
use gleaner_workunits::{Invalid, invalid};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

type ChangedAt = [Option<SystemTime>; 2];

/// Both are PEM.
#[derive(Debug, Clone)]
pub struct TlsFiles {
    /// With its chain.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl TlsFiles {
    fn changed_at(&self) -> ChangedAt {
        [&self.certificate, &self.key].map(|file| file.metadata().ok()?.modified().ok())
    }

    fn read(&self) -> Result<Arc<CertifiedKey>, Invalid> {
        let (certificate, key) = (self.certificate.display(), self.key.display());
        let chain: Vec<_> = CertificateDer::pem_file_iter(&self.certificate)
            .and_then(Iterator::collect)
            .map_err(|error| invalid!("cannot read {certificate}: {error}"))?;
        if chain.is_empty() {
            return Err(invalid!("{certificate} holds no certificate in PEM form"));
        }
        let secret = PrivateKeyDer::from_pem_file(&self.key)
            .map_err(|error| invalid!("cannot read an unencrypted PEM key from {key}: {error}"))?;
        let both = CertifiedKey::from_der(chain, secret, &cryptography());
        both.map(Arc::new)
            .map_err(|error| invalid!("{key} does not go with {certificate}: {error}"))
    }

    pub(super) fn resolver(self) -> Result<Arc<dyn ResolvesServerCert>, Invalid> {
        let latest = Mutex::new((self.changed_at(), self.read()?));
        Ok(Arc::new(Certificate { files: self, latest }))
    }
}

#[derive(Debug)]
struct Certificate {
    files: TlsFiles,
    latest: Mutex<(ChangedAt, Arc<CertifiedKey>)>,
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let (read_at, key) = &mut *self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let changed_at = self.files.changed_at();
        if std::mem::replace(read_at, changed_at) != changed_at {
            match self.files.read() {
                Ok(renewed) => *key = renewed,
                Err(error) => tracing::warn!("the earlier certificate stays in use: {error}"),
            }
        }
        Some(key.clone())
    }
}
