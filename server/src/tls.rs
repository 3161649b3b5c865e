//! TLS for gRPC and xDS, with certificates that can be renewed in place.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Result;
use crate::log::log;

/// A new connection has the files read again if they were read this long ago.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Files {
    pub certificate: String,
    pub key: String,
    /// With it, a client must have a certificate from one of these authorities.
    pub client_authorities: Option<String>,
    /// A name that the client's certificate must list.
    pub client_name: Option<ServerName<'static>>,
}

fn blame<E: Display>(path: &str) -> impl Fn(E) -> String {
    move |error| format!("cannot use {path} for TLS: {error}")
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let found: Vec<_> = found.map_err(blame(path))?;
    if found.is_empty() { Err(blame(path)("it has no PEM certificate")) } else { Ok(found) }
}

fn authorities(path: &str) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    certificates(path)?.into_iter().try_for_each(|it| roots.add(it)).map_err(blame(path))?;
    Ok(roots)
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring is the provider that the library links")]
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Files {
    pub fn load(&self) -> Result<TlsAcceptor> {
        let mut verifier = WebPkiClientVerifier::no_client_auth();
        if let Some(path) = &self.client_authorities {
            let roots = authorities(path)?.into();
            let builder = WebPkiClientVerifier::builder_with_provider(roots, provider());
            verifier = builder.build().map_err(blame(path))?;
        }
        let chain = certificates(&self.certificate)?;
        let key = PrivateKeyDer::from_pem_file(&self.key).map_err(blame(&self.key))?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, key))
            .map_err(blame(&format!("{} with {}", self.certificate, self.key)))?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Arc::new(config).into())
    }

    fn admits(&self, stream: &TlsStream<TcpStream>) -> bool {
        let Some(name) = &self.client_name else { return true };
        let Some([own, ..]) = stream.get_ref().1.peer_certificates() else { return false };
        let parsed = ParsedCertificate::try_from(own);
        parsed.and_then(|it| rustls::client::verify_server_name(&it, name)).is_ok()
    }
}

pub struct Acceptor {
    files: Files,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    acceptor: TlsAcceptor,
    read_at: Instant,
    /// What was wrong with the files then.
    problem: Option<String>,
}

impl Acceptor {
    pub fn new(files: Files) -> Result<Self> {
        let loaded = Loaded { acceptor: files.load()?, read_at: Instant::now(), problem: None };
        Ok(Self { files, loaded: Mutex::new(loaded) })
    }

    /// `None` if the handshake fails, or the client is not admitted.
    pub async fn accept(&self, socket: TcpStream) -> Option<TlsStream<TcpStream>> {
        let stream = self.current().await.accept(socket).await.ok()?;
        self.files.admits(&stream).then_some(stream)
    }

    async fn current(&self) -> TlsAcceptor {
        let mut loaded = self.loaded.lock().await;
        if loaded.read_at.elapsed() >= FRESH_FOR {
            let renewed = tokio::task::block_in_place(|| self.files.load());
            let problem = renewed.map(|renewed| loaded.acceptor = renewed).err();
            if let Some(problem) = problem.as_ref().filter(|_| problem != loaded.problem) {
                log(format!("keeping the old certificates: {problem}"));
            }
            (loaded.read_at, loaded.problem) = (Instant::now(), problem);
        }
        loaded.acceptor.clone()
    }
}

/// How to trust a server, and to be trusted by it.
#[derive(Clone)]
pub struct ClientFiles {
    /// A name that the server's certificate must list.
    pub name: ServerName<'static>,
    /// Without it, the system's authorities.
    pub authorities: Option<String>,
    pub certificate_and_key: Option<(String, String)>,
}

impl ClientFiles {
    pub fn load(&self) -> Result<TlsConnector> {
        let roots =
            self.authorities.as_deref().map(authorities).transpose()?.unwrap_or_else(|| {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                roots
            });
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_root_certificates(roots);
        let mut config = match &self.certificate_and_key {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let (chain, both) =
                    (certificates(certificate)?, format!("{certificate} with {key}"));
                let key = PrivateKeyDer::from_pem_file(key).map_err(blame(key))?;
                builder.with_client_auth_cert(chain, key).map_err(blame(&both))?
            }
        };
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Arc::new(config).into())
    }
}
