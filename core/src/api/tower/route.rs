//! The options that one route can have of its own.

use std::fmt;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderValue, StatusCode};

use crate::api::http::{RequestKey, chosen_key};
use crate::api::limiter::{Limiter, intern};
use crate::base::key::Key;

pub(super) type Hook<T> = Option<Arc<dyn Fn(&Parts) -> T + Send + Sync>>;
pub(super) type RefundHook = Arc<dyn Fn(StatusCode) -> bool + Send + Sync>;

/// The limit of one of a layer's [`routes`](super::RateLimitLayer::routes). It has the layer's
/// `key`, `cost` and `refund_if` unless it is given its own.
#[derive(Clone)]
#[must_use]
pub struct Route {
    /// `None` only for the unlisted requests of a layer that has none.
    pub(super) limiter: Option<Limiter>,
    /// The first rate's limit, and its header value made in advance. A decision may have another
    /// limit.
    pub(super) limit: (u64, HeaderValue),
    pub(super) limiter_for: Hook<Option<Limiter>>,
    pub(super) key: Hook<Option<RequestKey>>,
    pub(super) cost: Hook<u64>,
    pub(super) refund_if: Option<RefundHook>,
    #[cfg_attr(not(feature = "axum"), expect(dead_code))]
    pub(super) is_per_route: bool,
}

impl Route {
    /// A route that this limiter checks.
    pub fn new(limiter: Limiter) -> Self {
        Self::of(Some(limiter))
    }

    pub(super) fn of(limiter: Option<Limiter>) -> Self {
        let (limiter_for, key, cost, refund_if) = (None, None, None, None);
        let limit = limiter.as_ref().map_or(0, |limiter| limiter.rates()[0].0.limit);
        // A clone of a static value writes no reference count.
        let limit = (limit, HeaderValue::from_static(intern(&limit.to_string())));
        Self { limiter, limit, limiter_for, key, cost, refund_if, is_per_route: false }
    }

    /// As [`RateLimitLayer::key`](super::RateLimitLayer::key).
    pub fn key<K: Key>(self, key: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static) -> Self {
        let owned = move |request: &Parts| {
            key(request)?.with_bytes(|key| chosen_key(key).map(RequestKey::new))
        };
        Self { key: Some(Arc::new(owned)), ..self }
    }

    /// As [`RateLimitLayer::cost`](super::RateLimitLayer::cost).
    pub fn cost(self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        Self { cost: Some(Arc::new(cost)), ..self }
    }

    /// As [`RateLimitLayer::limiter_for`](super::RateLimitLayer::limiter_for).
    pub fn limiter_for(
        self,
        choose: impl Fn(&Parts) -> Option<Limiter> + Send + Sync + 'static,
    ) -> Self {
        Self { limiter_for: Some(Arc::new(choose)), ..self }
    }

    /// As [`RateLimitLayer::refund_if`](super::RateLimitLayer::refund_if).
    pub fn refund_if(self, is_free: impl Fn(StatusCode) -> bool + Send + Sync + 'static) -> Self {
        Self { refund_if: Some(Arc::new(is_free)), ..self }
    }

    /// As [`RateLimitLayer::per_route`](super::RateLimitLayer::per_route).
    #[cfg(feature = "axum")]
    pub fn per_route(self, is_per_route: bool) -> Self {
        Self { is_per_route, ..self }
    }
}

impl From<Limiter> for Route {
    fn from(limiter: Limiter) -> Self {
        Self::new(limiter)
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route").field("limiter", &self.limiter).finish_non_exhaustive()
    }
}
