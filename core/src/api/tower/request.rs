//! What the layer reads from a request.

use std::net::{IpAddr, SocketAddr};

use http::header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN};
use http::request::Parts;
use http::{HeaderName, Method};

use super::LayerConfig;
use crate::api::http::{ClientKey, Routed};

static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

impl LayerConfig {
    #[inline]
    pub(super) fn route_of(&self, request: &Parts) -> Routed<&usize> {
        let path = request.uri.path();
        if self.exempt_paths.as_ref().is_some_and(|paths| paths.contains(path))
            || self.exempt.as_ref().is_some_and(|exempt| exempt(request))
        {
            return Routed::Exempt;
        }
        self.routes.find_encoded(request.method.as_str().as_bytes(), path)
    }

    /// `None` if the server has not said who the peer is.
    #[inline]
    pub(super) fn client_key(&self, request: &Parts) -> Option<ClientKey> {
        let peer = self.peer.as_ref().map(|peer| peer.address).or_else(|| peer_of(request));
        if peer.is_none() && !self.proxies.trusts(None) {
            return None;
        }
        // Comparing a request's few names is cheaper than hashing this one.
        let is_forwarded = || request.headers.keys().any(|name| name == FORWARDED_FOR);
        let client = match &self.peer {
            Some(peer) if !is_forwarded() => return Some(peer.key),
            _ if self.proxies.reads_header_from(peer) => {
                self.proxies.client(peer, request.headers.get_all(&FORWARDED_FOR))
            }
            _ => peer,
        };
        Some(ClientKey::with_prefix(client, self.ipv6_prefix))
    }
}

fn peer_of(request: &Parts) -> Option<IpAddr> {
    #[cfg(feature = "axum")]
    {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        let real = request.extensions.get::<ConnectInfo<SocketAddr>>().map(|info| info.0);
        let mock = || request.extensions.get::<MockConnectInfo<SocketAddr>>().map(|info| info.0);
        if let Some(peer) = real.or_else(mock) {
            return Some(peer.ip());
        }
    }
    request.extensions.get::<SocketAddr>().map(SocketAddr::ip)
}

#[inline]
pub(super) fn is_preflight(request: &Parts) -> bool {
    request.method == Method::OPTIONS
        && request.headers.contains_key(ORIGIN)
        && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// The pattern of the application's route, which is empty if none matched.
#[cfg(feature = "axum")]
pub(super) fn matched_route(request: &Parts) -> &str {
    request.extensions.get().map_or("", axum::extract::MatchedPath::as_str)
}
