//! TLS through rustls. The provider is named outright, so the host program's choice is no matter.

use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::version::{TLS12, TLS13};
use rustls::{AlertDescription, ClientConfig, ClientConnection, RootCertStore};

use super::options::TlsOptions;
use super::server::Server;
use super::socket::Socket;
use super::trust::{Trusted, Verifier};

pub(super) struct Connector {
    options: TlsOptions,
    /// The host names in a Cluster's URL. A node that is announced by its IP address may have a
    /// certificate for one of them.
    cluster_names: Vec<ServerName<'static>>,
    system: OnceLock<Arc<Trusted>>,
}

impl Connector {
    pub fn new(options: TlsOptions, seeds: &[Server]) -> Self {
        let host_name = |seed: &Server| match seed {
            Server::Tcp { host, .. } => {
                ServerName::try_from(host.clone()).ok().filter(is_host_name)
            }
            Server::Unix(_) => None,
        };
        let cluster_names = seeds.iter().filter_map(host_name).collect();
        Self { options, cluster_names, system: OnceLock::new() }
    }

    /// Reads the files each time, so that renewed certificates need no restart.
    pub fn session(&self, host: &str) -> Result<TlsSession, String> {
        let trusted = match read_trusted(&self.options)? {
            _ if !self.options.checks_certificate => None,
            Some(given) => Some(Arc::new(given)),
            None => Some(Arc::clone(self.system.get_or_init(trusted_by_system))),
        };
        let name = ServerName::try_from(host.to_owned()).map_err(|error| error.to_string())?;
        let mut names = if is_host_name(&name) { Vec::new() } else { self.cluster_names.clone() };
        names.push(name);
        // The server may choose its certificate by this name.
        let asked_for = names[0].clone();
        names.retain(|_| self.options.checks_name);
        let config = configure(&self.options, trusted, names)?;
        let session = ClientConnection::new(Arc::new(config), asked_for);
        session.map(TlsSession).map_err(|error| error.to_string())
    }
}

fn is_host_name(name: &ServerName<'_>) -> bool {
    matches!(name, ServerName::DnsName(_))
}

pub(super) struct TlsSession(ClientConnection);

impl TlsSession {
    pub fn handshake(&mut self, socket: &mut Socket) -> io::Result<()> {
        while self.0.is_handshaking() {
            self.flush(socket)?;
            self.fill(socket)?;
        }
        Ok(())
    }

    /// The bytes may stay buffered in the session until [`Self::flush`].
    pub fn write(&mut self, socket: &mut Socket, bytes: &[u8]) -> io::Result<usize> {
        self.flush(socket)?;
        io::Write::write(&mut self.0.writer(), bytes)
    }

    /// Never writes, so it can still collect the alert of a server that has hung up.
    pub fn read(&mut self, socket: &mut Socket, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.fill(socket)?,
                result => return result,
            }
        }
    }

    pub fn flush(&mut self, socket: &mut Socket) -> io::Result<()> {
        while self.0.wants_write() {
            self.0.write_tls(socket)?;
        }
        Ok(())
    }

    fn fill(&mut self, socket: &mut Socket) -> io::Result<()> {
        if self.0.read_tls(socket)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.0.process_new_packets().map(drop).map_err(io::Error::other)
    }
}

/// Checks that the files hold usable certificates, and a key that matches.
pub(super) fn check(options: &TlsOptions) -> Result<(), String> {
    read_trusted(options)?;
    configure(options, None, Vec::new()).map(drop)
}

/// Explains `error` if one side refused the other, which no retry will mend.
pub(super) fn rejection(error: &io::Error) -> Option<String> {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

    let error = error.get_ref()?.downcast_ref::<rustls::Error>()?;
    let advice = match error {
        InvalidCertificate(_) => {
            "its certificate is not trusted; check `ca_file` and the host name"
        }
        AlertReceived(AlertDescription::InternalError) => return None,
        AlertReceived(AlertDescription::ProtocolVersion) => "it has no TLS version that is allowed",
        AlertReceived(_) => "it refused the TLS handshake; check `cert_file` and `key_file`",
        InvalidMessage(_) => "it does not speak TLS on this port",
        _ => return None,
    };
    Some(format!("{advice} ({error})"))
}

fn configure(
    options: &TlsOptions,
    trusted: Option<Arc<Trusted>>,
    names: Vec<ServerName<'static>>,
) -> Result<ClientConfig, String> {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is far lighter to build"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let algorithms = provider.signature_verification_algorithms;
    let versions: &[_] = if options.needs_tls13 { &[&TLS13] } else { &[&TLS13, &TLS12] };
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { trusted, names, algorithms }));
    let Some((certificate, key)) = &options.identity else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = read_certificates("cert_file", certificate)?;
    let key = PrivateKeyDer::from_pem_file(key)
        .map_err(|error| unreadable("key_file", key, "unencrypted private key", error))?;
    builder
        .with_client_auth_cert(chain, key)
        .map_err(|error| format!("`cert_file` and `key_file` are not a usable pair: {error}"))
}

fn trusted_by_system() -> Arc<Trusted> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(Trusted { roots, given: Vec::new() })
}

/// `None` if the URL gives no certificates to trust.
fn read_trusted(options: &TlsOptions) -> Result<Option<Trusted>, String> {
    let in_file = |file: &Path| {
        Ok::<_, String>((
            format!("`ca_file` {}", file.display()),
            read_certificates("ca_file", file)?,
        ))
    };
    let in_folder = |folder: &Path| {
        let found = rustls_native_certs::load_certs_from_paths(None, Some(folder)).certs;
        (format!("`ssl_ca_path` {}", folder.display()), found)
    };
    let in_text =
        |text| ("`ssl_ca_data`".into(), CertificateDer::pem_slice_iter(text).flatten().collect());
    let sources = [
        options.ca_file.as_deref().map(in_file).transpose()?,
        options.ca_folder.as_deref().map(in_folder),
        options.ca_text.as_deref().map(in_text),
    ];
    let mut trusted = Trusted { roots: RootCertStore::empty(), given: Vec::new() };
    for (source, certificates) in sources.into_iter().flatten() {
        if trusted.roots.add_parsable_certificates(certificates.iter().cloned()).0 == 0 {
            return Err(format!("{source} holds no valid certificate"));
        }
        trusted.given.extend(certificates);
    }
    Ok((!trusted.given.is_empty()).then_some(trusted))
}

fn read_certificates(option: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .and_then(
            |chain: Vec<_>| {
                if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) }
            },
        )
        .map_err(|error| unreadable(option, file, "certificate", error))
}

fn unreadable(option: &str, file: &Path, expected: &str, error: pem::Error) -> String {
    match error {
        pem::Error::Io(error) => format!("cannot read `{option}` {}: {error}", file.display()),
        _ => format!("`{option}` {} holds no {expected} in PEM form", file.display()),
    }
}
