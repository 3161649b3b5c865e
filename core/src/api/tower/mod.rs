//! A [tower](https://docs.rs/tower) layer, for axum, hyper and other servers of `http` requests.
//!
//! ```
//! use tidegate::Limiter;
//! use tidegate::tower::RateLimitLayer;
//!
//! let limiter = Limiter::builder("100/minute").store("memory://").build()?;
//! let layer = RateLimitLayer::new(limiter)?
//!     .trusted_proxies("10.0.0.0/8".parse()?)
//!     .exempt_paths(["/health", "/static/*"])?;
//! # Ok::<(), tidegate::Error>(())
//! ```

mod admission;
#[cfg(feature = "axum")]
mod connections;
mod counted;
mod in_flight;
#[cfg(all(feature = "pacer", not(tidegate_loom)))]
mod pacing;
mod reply;
mod request;
mod route;
mod service;

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{Response, StatusCode};

#[cfg(feature = "axum")]
pub use connections::Connections;
pub use in_flight::{Holding, HoldingBody, HoldingFuture, InFlightLayer};
#[cfg(all(feature = "pacer", not(tidegate_loom)))]
pub use pacing::{PaceLayer, Paced, PacedBody};
pub use route::Route;
use route::{Hook, RefundHook};
pub use service::{RateLimit, ResponseFuture};

use crate::api::http::{
    ClientKey, HeaderStyle, Ipv6Prefix, Methods, Paths, RouteMap, TrustedProxies, require_store,
};
use crate::api::limiter::Limiter;
use crate::base::error::Error;
use crate::base::key::Key;
use crate::limit::decision::Decision;

type RefusalHook = Arc<dyn Fn(&Parts, &Decision) -> Response<String> + Send + Sync>;

/// Checks each request before the inner service sees it, and answers a refusal itself.
///
/// The default key is the peer's address. It is read from a `SocketAddr` in the request's
/// extensions or, with the `axum` feature, from `ConnectInfo<SocketAddr>`. A request that needs
/// one and has none gets a 500 that says so, because all clients would otherwise share a key.
///
/// A check that waits for the store does not block the executor. Where layers are stacked, the
/// headers show the one with the least left, and those with the same counts and key charge a
/// request once, at the highest of their costs. CORS preflights have an allowance of their own.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer(Arc<LayerConfig>);

#[derive(Clone)]
struct LayerConfig {
    /// For the requests that no route matches.
    default_route: Route,
    listed: Vec<Route>,
    /// Maps requests to indexes in `listed`.
    routes: Arc<RouteMap<usize>>,
    proxies: TrustedProxies,
    ipv6_prefix: Ipv6Prefix,
    style: HeaderStyle,
    exempt: Hook<bool>,
    exempt_paths: Option<Arc<Paths>>,
    refusal: Option<RefusalHook>,
    /// Whether to record charges in the request, for inner layers. False if none can share a
    /// limiter.
    records_charges: bool,
    /// Whether the inner service takes a permit, and needs each request's key.
    takes_permits: bool,
    /// Present if this config was copied for one connection.
    peer: Option<ConnectionPeer>,
    /// Whether the checks are made inside the router, and this only hands them the peer.
    only_passes_peer: bool,
}

impl LayerConfig {
    #[inline]
    fn route(&self, listed: Option<usize>) -> &Route {
        listed.map_or(&self.default_route, |index| &self.listed[index])
    }

    #[inline]
    fn refund_if(&self, listed: Option<usize>) -> Option<&RefundHook> {
        self.route(listed).refund_if.as_ref().or(self.default_route.refund_if.as_ref())
    }
}

/// What all the requests of a connection share.
#[derive(Clone)]
struct ConnectionPeer {
    address: IpAddr,
    key: ClientKey,
}

impl RateLimitLayer {
    /// Fails if the limiter's store was never chosen. `memory://` is a valid choice.
    pub fn new(limiter: Limiter) -> Result<Self, Error> {
        require_store(&limiter)?;
        Ok(Self::without_limiter().with(|config| config.default_route = Route::new(limiter)))
    }

    /// A layer for [`routes`](Self::routes) or [`in_flight`](Self::in_flight) alone.
    pub fn without_limiter() -> Self {
        Self(Arc::new(LayerConfig {
            default_route: Route::of(None),
            listed: Vec::new(),
            routes: Arc::default(),
            proxies: TrustedProxies::default(),
            ipv6_prefix: Ipv6Prefix::default(),
            style: HeaderStyle::default(),
            exempt: None,
            exempt_paths: None,
            refusal: None,
            records_charges: true,
            takes_permits: false,
            peer: None,
            only_passes_peer: false,
        }))
    }

    /// Limits by [route](RouteMap::new). The most specific match applies in place of the layer's
    /// limiter, and `None` exempts.
    ///
    /// ```
    /// # use tidegate::{Limiter, tower::RateLimitLayer};
    /// # let limiter = |rate| Limiter::builder(rate).store("memory://").build();
    /// let layer = RateLimitLayer::new(limiter("100/minute")?)?
    ///     .routes([("POST /login", Some(limiter("5/minute")?)), ("/static/*", None)])?;
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn routes(
        self,
        routes: impl IntoIterator<Item = (impl AsRef<str>, Option<impl Into<Route>>)>,
    ) -> Result<Self, Error> {
        let mut listed: Vec<Route> = Vec::new();
        let mut index = |route| {
            listed.push(route);
            listed.len() - 1
        };
        let indexes = routes.into_iter().map(|(text, it)| (text, it.map(|it| index(it.into()))));
        let mut routes = RouteMap::new(indexes)?;
        routes.set_methods(self.0.routes.methods());
        listed.iter().flat_map(|route| &route.limiter).try_for_each(require_store)?;
        Ok(self.with(|config| (config.listed, config.routes) = (listed, Arc::new(routes))))
    }

    /// Counts each of the router's routes apart under the layer's limiter. Paths that match none
    /// share one count. Add the layer with `Router::layer` or [`around`](Self::around), since a
    /// layer outside the router sees no route.
    #[cfg(feature = "axum")]
    pub fn per_route(self, is_per_route: bool) -> Self {
        self.with_default_route(|default_route| default_route.per_route(is_per_route))
    }

    /// Checks only requests of these [methods](Methods), and those that a route names.
    pub fn methods(
        self,
        methods: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let methods = Methods::new(methods)?;
        Ok(self.with(|config| Arc::make_mut(&mut config.routes).set_methods(methods)))
    }

    /// Gives a request's cost back if this is true of its response's status. An error of the inner
    /// service stands for 500.
    pub fn refund_if(self, is_free: impl Fn(StatusCode) -> bool + Send + Sync + 'static) -> Self {
        self.with_default_route(|default_route| default_route.refund_if(is_free))
    }

    /// How many leading bits of an IPv6 address name one client, from 1 to 128. The default is 64.
    pub fn ipv6_prefix(self, bits: u8) -> Result<Self, Error> {
        let prefix = Ipv6Prefix::new(bits.into())?;
        Ok(self.with(|config| config.ipv6_prefix = prefix))
    }

    /// The proxies whose `X-Forwarded-For` gives the client's address.
    pub fn trusted_proxies(self, proxies: TrustedProxies) -> Self {
        self.with(|config| config.proxies = proxies)
    }

    /// Which headers describe the limit.
    pub fn headers(self, style: HeaderStyle) -> Self {
        self.with(|config| config.style = style)
    }

    /// Counts a request against this key. With `None` or a blank key it is counted against the
    /// client's address.
    pub fn key<K: Key>(self, key: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static) -> Self {
        self.with_default_route(|default_route| default_route.key(key))
    }

    /// What a request costs. The default is 1.
    pub fn cost(self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.with_default_route(|default_route| default_route.cost(cost))
    }

    /// Requests for which this is true are not checked and get no headers.
    pub fn exempt(self, exempt: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.with(|config| config.exempt = Some(Arc::new(exempt)))
    }

    /// Exempts requests by [pattern](Paths::new), besides those that [`exempt`](Self::exempt) does.
    pub fn exempt_paths(
        self,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, Error> {
        let paths = Arc::new(Paths::new(patterns)?);
        Ok(self.with(|config| config.exempt_paths = Some(paths)))
    }

    /// Chooses another limiter for a request, such as a customer's own from
    /// [`with_rate`](Limiter::with_rate). `None` keeps the layer's.
    pub fn limiter_for(
        self,
        choose: impl Fn(&Parts) -> Option<Limiter> + Send + Sync + 'static,
    ) -> Self {
        self.with_default_route(|default_route| default_route.limiter_for(choose))
    }

    /// Builds the response to a refused request. The layer adds its headers and, if the status was
    /// left at 200, sets it to 429 or 503.
    pub fn refusal(
        self,
        refusal: impl Fn(&Parts, &Decision) -> Response<String> + Send + Sync + 'static,
    ) -> Self {
        self.with(|config| config.refusal = Some(Arc::new(refusal)))
    }

    fn with_default_route(self, change: impl FnOnce(Route) -> Route) -> Self {
        self.with(|config| config.default_route = change(config.default_route.clone()))
    }

    fn with(mut self, change: impl FnOnce(&mut LayerConfig)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl<S> tower_layer::Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, layer: self.clone() }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer")
            .field("limiter", &self.0.default_route.limiter)
            .field("trusted_proxies", &self.0.proxies)
            .field("headers", &self.0.style)
            .finish_non_exhaustive()
    }
}
