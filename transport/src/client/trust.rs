//! Which servers a client believes, and what it may say to them.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use gleaner_workunits::Digest;
use reqwest::Url;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use rustls_platform_verifier::Verifier;

pub fn cryptography() -> CryptoProvider {
    #[expect(deprecated, reason = "ring is the provider known to build for glibc 2.17")]
    rustls::crypto::ring::default_provider()
}

/// By the address alone, since a name may come to mean another machine.
pub fn is_loopback(address: &str) -> bool {
    let url = Url::parse(address).ok();
    url.as_ref().and_then(Url::host_str).is_some_and(|host| {
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>().map(|it| it.to_canonical());
        host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    })
}

/// Believes the certificate with this fingerprint under any name, and those that the system trusts.
pub fn config(fingerprint: Option<Digest>) -> Result<ClientConfig, Error> {
    let provider = Arc::new(cryptography());
    let trust = Trust { fingerprint, provider: provider.clone(), system: OnceLock::new() };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(trust)).with_no_client_auth())
}

#[derive(Debug)]
struct Trust {
    fingerprint: Option<Digest>,
    provider: Arc<CryptoProvider>,
    /// Loading the system's certificates is slow, and fails where there are none.
    system: OnceLock<Result<Verifier, Error>>,
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.fingerprint == Some(Digest::of(certificate)) {
            return Ok(ServerCertVerified::assertion());
        }
        let system = self.system.get_or_init(|| Verifier::new(self.provider.clone()));
        system.as_ref().map_err(Error::clone)?.verify_server_cert(
            certificate,
            chain,
            name,
            ocsp,
            now,
        )
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machines_own_addresses_are_loopback() {
        let is_own = |host| is_loopback(&format!("http://{host}:1/a"));
        assert!(["localhost", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]"].into_iter().all(is_own));
        assert!(!["127.0.0.1.example.org", "localhost@a.org", "192.0.2.1"].into_iter().any(is_own));
    }
}
