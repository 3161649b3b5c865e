//! Where the server listens, and for whom.

use std::fmt;
use std::time::Duration;

use super::environment::{duration, flag, is_set, secret, text};
use crate::connections::MaxAge;
use crate::http::Json;
use crate::{Result, tls};

const HOUR: Duration = Duration::from_secs(3600);
const NEVER: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

pub enum Address {
    /// `host:port`.
    One(String),
    /// Every interface.
    Every { port: u16 },
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(address) => f.write_str(address),
            Self::Every { port } => write!(f, ":{port}"),
        }
    }
}

/// `given` is an argument. With no host anywhere, it is loopback unless `is_public`.
pub fn address(
    given: Option<String>,
    [host, port]: [&str; 2],
    default_port: u16,
    is_public: bool,
) -> Result<Address> {
    let port = match given {
        Some(given) => match given.parse() {
            Ok(port) => port,
            Err(_) => return Ok(Address::One(given)),
        },
        None => text(port).map_or(Ok(default_port), |number| {
            number.parse().map_err(|_| format!("{port} must be a port number, not `{number}`"))
        })?,
    };
    Ok(on_host(text(host), port, is_public))
}

fn on_host(host: Option<String>, port: u16, is_public: bool) -> Address {
    Address::One(match host {
        None if is_public => return Address::Every { port },
        None => format!("127.0.0.1:{port}"),
        Some(host) if host.contains(':') && !host.starts_with('[') => format!("[{host}]:{port}"),
        Some(host) => format!("{host}:{port}"),
    })
}

/// The address and the path.
pub fn prometheus(is_public: bool) -> Result<Option<(Address, String)>> {
    let (given, path) = (text("PROMETHEUS_ADDR"), text("PROMETHEUS_PATH"));
    if !flag("USE_PROMETHEUS")? {
        return Ok(None);
    }
    let address = match given {
        None => on_host(None, 9090, is_public),
        Some(given) => {
            let (host, port) = given.rsplit_once(':').unwrap_or(("", &given));
            let not_one =
                |_| format!("PROMETHEUS_ADDR must be `host:port` or `:port`, not `{given}`");
            // As in Go, `:port` asks for every interface.
            on_host((!host.is_empty()).then(|| host.into()), port.parse().map_err(not_one)?, true)
        }
    };
    let path = path.unwrap_or("metrics".into());
    Ok(Some((address, format!("/{}", path.trim_start_matches('/')))))
}

pub fn max_age() -> Result<MaxAge> {
    // As in Go's gRPC, 0 means never.
    let read = |name, default| {
        duration(name, default).map(|time| if time.is_zero() { NEVER } else { time.min(NEVER) })
    };
    let age = read("GRPC_MAX_CONNECTION_AGE", 24 * HOUR)?;
    Ok(MaxAge { age, grace: read("GRPC_MAX_CONNECTION_AGE_GRACE", HOUR)? })
}

pub fn json() -> Result<Json> {
    const SWITCH: &str = "TIDEGATE_JSON";
    const TOKEN: &str = "TIDEGATE_JSON_TOKEN";
    match secret(TOKEN) {
        _ if text(SWITCH).is_some() && !flag(SWITCH)? => Ok(Json::Off),
        Some(token) => Ok(Json::WithToken(token)),
        // A secret that was never filled in must not leave the port open.
        None if is_set(TOKEN) => Err(format!("{TOKEN} is empty")),
        None => Ok(Json::Open),
    }
}

pub fn tls_files(warnings: &mut Vec<String>) -> Result<Option<tls::Files>> {
    const SWITCH: &str = "GRPC_SERVER_USE_TLS";
    const CERTIFICATE: &str = "GRPC_SERVER_TLS_CERT";
    const AUTHORITIES: &str = "GRPC_CLIENT_TLS_CACERT";
    const NAME: &str = "GRPC_CLIENT_TLS_SAN";
    if !flag(SWITCH)? {
        let unused = [CERTIFICATE, AUTHORITIES].into_iter().find(|name| text(name).is_some());
        let warning =
            |name| format!("{name} is ignored, and gRPC is in clear: {SWITCH} is not true");
        warnings.extend(unused.map(warning));
        return Ok(None);
    }
    let needed = |name, by| text(name).ok_or(format!("{by} needs {name}"));
    let client_name = text(NAME).map(|name| {
        needed(AUTHORITIES, NAME)?;
        name.clone().try_into().map_err(|_| format!("{NAME} must be a DNS name, not `{name}`"))
    });
    Ok(Some(tls::Files {
        certificate: needed(CERTIFICATE, SWITCH)?,
        key: needed("GRPC_SERVER_TLS_KEY", SWITCH)?,
        client_authorities: text(AUTHORITIES),
        client_name: client_name.transpose()?,
    }))
}
