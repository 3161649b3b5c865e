//! The control plane that the `CONFIG_GRPC_XDS_` variables describe.

use std::time::Duration;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName};
use envoy_types::pb::envoy::config::core::v3::Node;
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{Struct, Value};

use super::environment::{duration, flag, text};
use crate::Result;
use crate::tls::ClientFiles;
use crate::xds::Client;

const URL: &str = "CONFIG_GRPC_XDS_SERVER_URL";
const USE_TLS: &str = "CONFIG_GRPC_XDS_SERVER_USE_TLS";
const AUTHORITIES: &str = "CONFIG_GRPC_XDS_SERVER_TLS_CACERT";
const SERVER_NAME: &str = "CONFIG_GRPC_XDS_SERVER_TLS_SAN";
const CERTIFICATE: &str = "CONFIG_GRPC_XDS_CLIENT_TLS_CERT";
const KEY: &str = "CONFIG_GRPC_XDS_CLIENT_TLS_KEY";
const HEADERS: &str = "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS";
const MAX_MESSAGE: &str = "XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES";

/// Shorter pauses would spin against a control plane that is down.
const SHORTEST_BACKOFF: Duration = Duration::from_millis(10);

pub fn client(warnings: &mut Vec<String>) -> Result<Client> {
    let url = text(URL).unwrap_or("localhost:18000".into());
    let address = url.strip_prefix("dns:///").unwrap_or(&url).parse::<Authority>().ok();
    let address = address.filter(|it| it.port().is_some() && !it.as_str().contains('@'));
    let address = address.ok_or(format!("{URL} must be `host:port`, not `{url}`"))?;
    let max_message = text(MAX_MESSAGE).map_or(Ok(0), |size| {
        size.parse().map_err(|_| format!("{MAX_MESSAGE} must be a number, not `{size}`"))
    })?;
    let backoff = |name, default| Ok::<_, String>(duration(name, default)?.max(SHORTEST_BACKOFF));
    Ok(Client {
        address: address.to_string(),
        node: node(),
        headers: headers()?,
        tls: tls_files(address.host().trim_matches(['[', ']']), warnings)?,
        max_message: if max_message == 0 { 64 << 20 } else { max_message },
        first_backoff: backoff("XDS_CLIENT_BACKOFF_INITIAL_INTERVAL", Duration::from_millis(250))?,
        longest_backoff: backoff("XDS_CLIENT_BACKOFF_MAX_INTERVAL", Duration::from_secs(5))?,
        may_start_without_rules: flag("FORCE_START_WITHOUT_INITIAL_CONFIG")?,
    })
}

fn node() -> Node {
    let metadata = text("CONFIG_GRPC_XDS_NODE_METADATA").unwrap_or_default();
    let field = |(name, value): (&str, &str)| {
        (name.trim().into(), Value { kind: Some(Kind::StringValue(value.trim().into())) })
    };
    let fields = metadata.split(',').filter_map(|it| it.split_once('=')).map(field).collect();
    Node {
        id: text("CONFIG_GRPC_XDS_NODE_ID").unwrap_or("default".into()),
        metadata: Some(Struct { fields }),
        ..Node::default()
    }
}

/// The error shows no value, which may be a token.
fn headers() -> Result<HeaderMap> {
    let header = |pair: &str| {
        let (name, value) = pair.split_once(':')?;
        Some((name.trim().parse::<HeaderName>().ok()?, value.trim().parse().ok()?))
    };
    let headers = text(HEADERS).iter().flat_map(|it| it.split(',')).map(header).collect();
    Option::ok_or(headers, format!("{HEADERS} must be `name:value` pairs, with commas"))
}

fn tls_files(host: &str, warnings: &mut Vec<String>) -> Result<Option<ClientFiles>> {
    if !flag(USE_TLS)? {
        let unused = [CERTIFICATE, AUTHORITIES].into_iter().find(|name| text(name).is_some());
        let warning = |it| format!("{it} is ignored, and xDS is in clear: {USE_TLS} is not true");
        warnings.extend(unused.map(warning));
        return Ok(None);
    }
    if text(CERTIFICATE).is_some() != text(KEY).is_some() {
        return Err(format!("set both {CERTIFICATE} and {KEY}, or neither"));
    }
    let name = text(SERVER_NAME).unwrap_or(host.into());
    let not_a_name = |_| format!("{SERVER_NAME} must be a DNS name or an address, not `{name}`");
    let files = ClientFiles {
        name: name.clone().try_into().map_err(not_a_name)?,
        authorities: text(AUTHORITIES),
        certificate_and_key: text(CERTIFICATE).zip(text(KEY)),
    };
    files.load()?;
    Ok(Some(files))
}
