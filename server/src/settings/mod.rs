//! The arguments, and the environment variables of envoyproxy/ratelimit.

mod environment;
mod listening;
mod redis;
mod xds;

use std::path::PathBuf;
use std::time::Duration;

use axum::http::HeaderName;
use clap::Parser;
use tidegate::NodeScope;

use self::environment::{flag, text};
pub use self::listening::Address;
use self::listening::address;
use crate::config::Loading;
use crate::connections::MaxAge;
use crate::counter::Common;
use crate::http::Json;
use crate::reload::Source;
use crate::response::Extras;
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
    /// What counts as one node on Redis: host or process [default: host]
    #[arg(long, value_name = "SCOPE")]
    node: Option<NodeScope>,
    /// How long to go on answering after SIGTERM has failed the health check
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = humantime::parse_duration)]
    drain: Duration,
}

pub struct Settings {
    pub source: Source,
    pub loading: Loading,
    pub common: Common,
    pub behaviour: Behaviour,
    pub grpc: Address,
    pub http: Address,
    pub json: Json,
    /// The address and the path.
    pub prometheus: Option<(Address, String)>,
    pub max_age: MaxAge,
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
            node,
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
        // Configured as envoyproxy/ratelimit is, it listens where that does.
        let is_public = config.is_none();
        let prometheus = listening::prometheus(is_public)?;
        let uses_prometheus = prometheus.is_some();
        Ok(Self {
            source: source(config, &mut warnings)?,
            loading: Loading {
                prefix: text("CACHE_KEY_PREFIX").unwrap_or_default(),
                merge_domains: flag("MERGE_DOMAIN_CONFIG")?,
                calendar_month: flag("USE_CALENDAR_MONTH_RATE_LIMIT")?,
            },
            common: Common { store, timeout, sync_interval, max_keys, reveal_keys, node },
            behaviour: Behaviour { is_shadow, is_quota, spares_others, uses_prometheus, extras },
            grpc: address(grpc, ["GRPC_HOST", "GRPC_PORT"], 8081, is_public)?,
            http: address(http, ["HOST", "PORT"], 8080, is_public)?,
            json: listening::json()?,
            prometheus,
            max_age: listening::max_age()?,
            tls: listening::tls_files(&mut warnings)?,
            drain,
            only_check: check,
            warnings,
        })
    }
}

fn source(config: Option<PathBuf>, warnings: &mut Vec<String>) -> Result<Source> {
    let kind = text("CONFIG_TYPE").unwrap_or("FILE".into());
    match kind.to_ascii_uppercase().as_str() {
        "FILE" => {}
        "GRPC_XDS_SOTW" if config.is_none() => {
            return Ok(Source::Xds(xds::client(warnings)?.into()));
        }
        "GRPC_XDS_SOTW" => warnings.push("CONFIG_TYPE is ignored, since --config is given".into()),
        _ => return Err(format!("CONFIG_TYPE must be FILE or GRPC_XDS_SOTW, not `{kind}`")),
    }
    let path = config.or_else(runtime_folder).ok_or("give --config, or set RUNTIME_ROOT")?;
    Ok(Source::Files(path))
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
