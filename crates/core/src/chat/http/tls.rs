//! Additional root certificates, for networks that intercept TLS.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};

use reqwest::Certificate;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{CertificateError, RootCertStore};

use crate::state::env::Env;
use crate::state::expand_home;

const SSL_CERT_FILE: &str = "SSL_CERT_FILE";
const CERTIFICATE_VARIABLES: [&str; 2] = ["NODE_EXTRA_CA_CERTS", SSL_CERT_FILE];
/// The system's roots on Debian, Fedora, openSUSE and Alpine.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub const UNKNOWN_ISSUER_ADVICE: &str = "If your network intercepts TLS, set NODE_EXTRA_CA_CERTS in the environment or \
                                         in .env to the path of its root certificate, in PEM format";

/// Returns the files whose certificates are trusted in addition to the system's.
pub fn list_certificate_files(env: &Env) -> Vec<PathBuf> {
    let values = CERTIFICATE_VARIABLES.iter().flat_map(|name| [Env::get_exported(name), env.get_saved(name)]);
    let mut paths: Vec<_> = values.flatten().map(|path| expand_home(path.into())).collect();
    // On Linux, the TLS library loads an exported `SSL_CERT_FILE` instead of the system's roots.
    if cfg!(target_os = "linux") && std::env::var_os(SSL_CERT_FILE).is_some() {
        paths.extend(SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|path| path.exists()));
    }
    paths
}

/// An unusable file only causes a warning, as in Node.js, because the system's roots may suffice.
pub fn load_certificates(path: &Path) -> Vec<Certificate> {
    let certificates: Vec<_> = (CertificateDer::pem_file_iter(path).into_iter().flatten().map_while(Result::ok))
        .filter(|der| RootCertStore::empty().add(der.clone()).is_ok())
        .filter_map(|der| Certificate::from_der(&der).ok())
        .collect();
    if certificates.is_empty() {
        tracing::warn!("Ignoring {}: it is not a readable file of PEM certificates", path.display());
    }
    certificates
}

pub fn is_unknown_issuer(error: &(dyn Error + 'static)) -> bool {
    // `io::Error::source` skips the error that it wraps.
    let cause = match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|cause| cause as &(dyn Error + 'static)),
        None => error.source(),
    };
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)))
        || cause.is_some_and(is_unknown_issuer)
}
