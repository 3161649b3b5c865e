//! Reading environment variables.

use std::env;
use std::time::Duration;

use crate::Result;

/// Variables of envoyproxy/ratelimit that have no effect here, by how their names start.
const UNSUPPORTED: &[&str] = &[
    "BACKEND_TYPE",
    "CONFIG_GRPC_XDS_SERVER_CONNECT_RETRY_INTERVAL",
    "DEBUG_HOST",
    "DEBUG_PORT",
    "DISABLE_STATS",
    "DOG_STATSD_",
    "EXPIRATION_JITTER_MAX_SECONDS",
    "EXTRA_TAGS",
    "GRPC_MAX_CONCURRENT_STREAMS",
    "GRPC_SERVER_TLS_CA_CERT",
    "GRPC_UDS",
    "HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED",
    "LIMIT_PER_UNIT_HEADERS_ENABLED",
    "LOCAL_CACHE_SIZE_IN_BYTES",
    "LOG_FORMAT",
    "LOG_LEVEL",
    "MEMCACHE_",
    "NEAR_LIMIT_RATIO",
    "OTEL_",
    "PROMETHEUS_MAPPER_YAML",
    "PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS",
    "REDIS_",
    "SANITIZE_DESCRIPTOR_METRIC_DOTS",
    "STATSD_",
    "STATS_FLUSH_INTERVAL",
    "TRACING_",
    "USE_CALENDAR_YEAR_RATE_LIMIT",
    "USE_DOG_STATSD",
    "USE_STATSD",
    "WEEK_RATE_LIMIT_RESET_DAY",
    "XDS_CLIENT_BACKOFF_JITTER",
    "XDS_CLIENT_BACKOFF_RANDOM_FACTOR",
    "YEAR_RATE_LIMIT_START_MONTH",
];

/// Settings that ask for what happens anyway.
const HARMLESS: [(&str, &str); 2] = [("BACKEND_TYPE", "redis"), ("LOG_FORMAT", "text")];

pub fn is_set(name: &str) -> bool {
    env::var_os(name).is_some()
}

/// Without the white space around it. An empty value is no value.
pub fn secret(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

/// Also without the quotes that `docker --env-file` leaves on.
pub fn text(name: &str) -> Option<String> {
    let value = secret(name)?.trim_matches(['"', '\'']).to_owned();
    Some(value).filter(|value| !value.is_empty())
}

pub fn flag(name: &str) -> Result<bool> {
    let Some(value) = text(name) else { return Ok(false) };
    match value.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "on" => Ok(true),
        "false" | "f" | "0" | "no" | "off" => Ok(false),
        _ => Err(format!("{name} must be true or false, not `{value}`")),
    }
}

pub fn duration(name: &str, default: Duration) -> Result<Duration> {
    let Some(value) = text(name) else { return Ok(default) };
    humantime::parse_duration(&value)
        .map_err(|_| format!("{name} must be a time such as 30s or 1h30m, not `{value}`"))
}

/// A warning for each. It never shows a value, which may be a password.
pub fn unsupported() -> Vec<String> {
    let mut names: Vec<_> =
        env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect();
    names.retain(|name| {
        let value = text(name).unwrap_or_default().to_ascii_lowercase();
        // Kubernetes sets these for each Service, and one is often called `redis`.
        let is_service_link = name.contains("_SERVICE_HOST")
            || name.contains("_SERVICE_PORT")
            || (name.starts_with("REDIS_") && name.contains("_PORT"));
        UNSUPPORTED.iter().any(|start| name.starts_with(start))
            && !super::redis::VARIABLES.contains(&&**name)
            && !HARMLESS.contains(&(name, &value))
            && !is_service_link
            && flag(name) != Ok(false)
    });
    names.sort();
    names.iter().map(|name| format!("{name} is not supported, and is ignored")).collect()
}
