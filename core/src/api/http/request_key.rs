//! The key that one request is counted under.

use arrayvec::ArrayVec;

use super::ClientKey;
use crate::api::limiter::Limiter;
use crate::base::key::Key;
use crate::base::key_prefix::{PREFLIGHT_PREFIX, on_route};

/// A client's key or one that the application chose. Two are equal if their bytes are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RequestKey {
    /// The default key.
    Client(ClientKey),
    /// One that needs no allocation. [`new`](Self::new) makes it.
    Short(ArrayVec<u8, 44>),
    /// Any other.
    Chosen(Vec<u8>),
}

impl RequestKey {
    /// A copy of a key that the application chose.
    #[inline]
    pub fn new(key: &[u8]) -> Self {
        key.try_into().map_or_else(|_| Self::Chosen(key.into()), Self::Short)
    }

    /// The key under which one route of an application is counted apart from the others. Requests
    /// that match no route share the empty name.
    ///
    /// The client's block and override hold for it, and `reset` and `usage` of the client reach it.
    pub fn for_route(&self, limiter: &Limiter, route: &str) -> Self {
        let key = Self::Chosen(on_route(route, self.as_bytes()));
        key.register_with(limiter);
        key
    }

    /// Lets `reset` of a client reach this key, which is from
    /// [`for_preflight`](Self::for_preflight).
    #[inline]
    pub fn register_with(&self, limiter: &Limiter) {
        limiter.list_prefix_of(self.as_bytes());
    }

    /// The key for a CORS preflight: an `OPTIONS` request with `Origin` and
    /// `Access-Control-Request-Method`.
    ///
    /// A browser sends one before the request that its user meant, so it must not spend that
    /// allowance. Anyone can forge one, so it must not be free.
    #[cold]
    pub fn for_preflight(&self) -> Self {
        Self::Chosen([PREFLIGHT_PREFIX, self.as_bytes()].concat())
    }

    /// The key's bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Client(key) => key.as_str().as_bytes(),
            Self::Short(key) => key,
            Self::Chosen(key) => key,
        }
    }
}

impl PartialEq for RequestKey {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for RequestKey {}

impl Key for RequestKey {
    #[inline(always)]
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
        with(self.as_bytes())
    }
}
