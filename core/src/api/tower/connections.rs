//! One limit around a whole axum router.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::Router;
use axum::serve::{IncomingStream, Listener};
use tower_service::Service;

use super::{ConnectionPeer, InFlightLayer, LayerConfig, RateLimit, RateLimitLayer, Route};
use crate::api::http::ClientKey;
use crate::api::limiter::Limiter;

/// A limited router, to pass to `axum::serve`. [`RateLimitLayer::around`] makes it.
#[derive(Clone, Debug)]
pub struct Connections {
    router: Router,
    layer: RateLimitLayer,
}

impl RateLimitLayer {
    /// Limits every request to a router: `axum::serve(listener, layer.around(router))`.
    ///
    /// This is faster than `Router::layer`, which boxes the layer and needs the peer's address put
    /// in every request. So the routes get no `ConnectInfo`, and a layer on one of them cannot
    /// count by address.
    pub fn around(mut self, router: Router) -> Connections {
        // If the layer has the only handles to its limiters, no inner layer can ever share them.
        if let Some(config) = Arc::get_mut(&mut self.0) {
            let is_shared = |limit: &Route| {
                let has_other_handle = |limiter: &Limiter| Arc::strong_count(&limiter.as_built) > 1;
                limit.limiter_for.is_some() || limit.limiter.as_ref().is_some_and(has_other_handle)
            };
            let records_charges = config.limits().any(is_shared);
            config.records_charges = records_charges;
        }
        // Only a layer inside the router is told the route.
        if self.0.limits().any(|limit| limit.is_per_route) {
            return self.clone().passing_peer_to(router.layer(self));
        }
        Connections { router, layer: self }
    }

    fn passing_peer_to(self, router: Router) -> Connections {
        Connections { router, layer: self.with(|config| config.only_passes_peer = true) }
    }
}

impl InFlightLayer {
    /// As [`RateLimitLayer::around`].
    pub fn around(self, router: Router) -> Connections {
        self.rates.clone().passing_peer_to(router.layer(self))
    }
}

impl LayerConfig {
    fn limits(&self) -> impl Iterator<Item = &Route> {
        self.listed.iter().chain([&self.default_route])
    }
}

impl<L: Listener<Addr = SocketAddr>> Service<IncomingStream<'_, L>> for Connections {
    type Response = RateLimit<Router>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, connection: IncomingStream<'_, L>) -> Self::Future {
        // The service is cloned for each request. Each connection gets its own copy of the config,
        // so that cores do not contend for one reference count.
        let (config, address) = (&*self.layer.0, connection.remote_addr().ip());
        let key = ClientKey::with_prefix(Some(address), config.ipv6_prefix);
        let peer = ConnectionPeer { address, key };
        let layer = RateLimitLayer(Arc::new(LayerConfig { peer: Some(peer), ..config.clone() }));
        // As in axum's own `serve`: this builds the routes now, and not on each request.
        let inner = self.router.clone().with_state(());
        ready(Ok(RateLimit { inner, layer }))
    }
}
