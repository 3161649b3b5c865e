//! The arguments, and the environment variables of envoyproxy/ratelimit.

mod environment;
mod redis;

use std::path::PathBuf;
use std::time::Duration;

use axum::http::HeaderName;
use clap::Parser;

use self::environment::{flag, text};
use crate::config::Loading;
use crate::response::Extras;
use crate::rules::Common;
use crate::service::Behaviour;
use crate::{Result, tls};

/// A rate limit service for Envoy, Istio and any language.
///
/// It also reads the main environment variables of envoyproxy/ratelimit. An argument comes first.
#[derive(Parser)]
#[command(name = "tidegate-server", version)]
struct Arguments {
    /// A YAML file, or a folder of them
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
    /// The store, such as redis://127.0.0.1 [default: memory://]
    #[arg(long, value_name = "URL", env = "TIDEGATE_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Where to listen for gRPC [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDRESS")]
    grpc: Option<String>,
    /// Where to listen for HTTP [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    http: Option<String>,
    /// Check the configuration, print its rules and exit, without reaching the store
    #[arg(long)]
    check: bool,
    /// The longest wait on the store [default: 250ms]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// How often changed keys are sent to the store [default: 100ms]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    sync_interval: Option<Duration>,
    /// The keys that each rule keeps [default: 1000000]
    #[arg(long, value_name = "NUMBER")]
    max_keys: Option<usize>,
    /// Let `tidegate top` show the text of the most refused keys
    #[arg(long)]
    reveal_keys: bool,
    /// How long to go on answering after SIGTERM has failed the health check
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = humantime::parse_duration)]
    drain: Duration,
}

pub struct Settings {
    pub config: PathBuf,
    pub loading: Loading,
    pub common: Common,
    pub behaviour: Behaviour,
    pub grpc: String,
    pub http: String,
    pub tls: Option<tls::Files>,
    pub drain: Duration,
    pub only_check: bool,
    pub warnings: Vec<String>,
}

impl Settings {
    pub fn read() -> Result<Self> {
        let Arguments {
            config,
            store,
            grpc,
            http,
            check,
            timeout,
            sync_interval,
            max_keys,
            reveal_keys,
            drain,
        } = Arguments::parse();
        let mut warnings = environment::unsupported();
        let store = match store.filter(|url| !url.trim().is_empty()) {
            None => redis::url(&mut warnings)?,
            given => given,
        };
        let extras = Extras {
            response_headers: headers("LIMIT_RESPONSE_HEADERS_ENABLED", "LIMIT")?,
            request_headers: headers("LIMIT_REQUEST_HEADERS_ENABLED", "LIMIT_REQUEST")?,
            metadata: flag("RESPONSE_DYNAMIC_METADATA")?,
        };
        let (is_shadow, is_quota) = (flag("SHADOW_MODE")?, flag("QUOTA_MODE")?);
        let spares_others = flag("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT")?;
        Ok(Self {
            config: config.or_else(runtime_folder).ok_or("give --config, or set RUNTIME_ROOT")?,
            loading: Loading {
                prefix: text("CACHE_KEY_PREFIX").unwrap_or_default(),
                merge_domains: flag("MERGE_DOMAIN_CONFIG")?,
                calendar_month: flag("USE_CALENDAR_MONTH_RATE_LIMIT")?,
            },
            common: Common { store, timeout, sync_interval, max_keys, reveal_keys },
            behaviour: Behaviour { is_shadow, is_quota, spares_others, extras },
            grpc: address(grpc, "GRPC_HOST", "GRPC_PORT", 8081)?,
            http: address(http, "HOST", "PORT", 8080)?,
            tls: tls_files(&mut warnings)?,
            drain,
            only_check: check,
            warnings,
        })
    }
}

fn runtime_folder() -> Option<PathBuf> {
    let (root, subdirectory) = (text("RUNTIME_ROOT"), text("RUNTIME_SUBDIRECTORY"));
    root.as_ref().or(subdirectory.as_ref())?;
    let root = root.unwrap_or("/srv/runtime_data/current".into());
    let last = text("RUNTIME_APPDIRECTORY").unwrap_or("config".into());
    // Joined as text, since a part that starts with a slash is still relative.
    let path = format!("{root}/{}/{last}", subdirectory.unwrap_or_default());
    Some(PathBuf::from(path).components().collect())
}

fn address(given: Option<String>, host: &str, port: &str, default_port: u16) -> Result<String> {
    let port = match given {
        Some(given) => match given.parse() {
            Ok(port) => port,
            Err(_) => return Ok(given),
        },
        None => text(port).map_or(Ok(default_port), |number| {
            number.parse().map_err(|_| format!("{port} must be a port number, not `{number}`"))
        })?,
    };
    Ok(match text(host).unwrap_or("127.0.0.1".into()) {
        host if host.contains(':') && !host.starts_with('[') => format!("[{host}]:{port}"),
        host => format!("{host}:{port}"),
    })
}

fn headers(switch: &str, prefix: &str) -> Result<Option<[String; 3]>> {
    let name = |figure: &str| {
        let variable = format!("{prefix}_{}_HEADER", figure.to_uppercase());
        let name = text(&variable).unwrap_or(format!("RateLimit-{figure}"));
        match HeaderName::try_from(&name) {
            Ok(_) => Ok(name),
            Err(_) => Err(format!("{variable} must be a header's name, not `{name}`")),
        }
    };
    flag(switch)?.then(|| Ok([name("Limit")?, name("Remaining")?, name("Reset")?])).transpose()
}

fn tls_files(warnings: &mut Vec<String>) -> Result<Option<tls::Files>> {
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
