//! How a limiter speaks HTTP, for any server or framework.
//!
//! [`TrustedProxies::client_key`] says whom a request is counted against. [`status`], [`message`]
//! and [`HeaderStyle::write`] turn the decision into a response. None of them allocates.
//! [`message_for`] names the limit in a refusal.
//!
//! ```
//! use tidegate::http::{self, HeaderStyle, TrustedProxies};
//!
//! let limiter = tidegate::Limiter::new("100/minute")?;
//! let proxies: TrustedProxies = "10.0.0.0/8".parse()?;
//!
//! let key = proxies.client_key(http::parse_address(b"10.0.0.5:4711"), ["203.0.113.7"]);
//! assert_eq!(key.as_str(), "203.0.113.7");
//! let decision = limiter.check(key, 1);
//! assert_eq!(http::status(&decision), 200);
//! HeaderStyle::default().write(&limiter, &decision, |name, value| println!("{name}: {value}"));
//! # Ok::<(), tidegate::Error>(())
//! ```

mod address;
mod in_flight;
mod matcher;
mod methods;
mod paths;
mod pattern;
mod proxies;
mod readings;
mod request_key;
mod response;
mod route_map;
#[cfg(test)]
mod route_tests;
mod stacking;
mod stores;
#[cfg(test)]
mod tests;

pub use address::{ClientKey, Ipv6Prefix, parse_address};
#[doc(hidden)]
pub use in_flight::refusal_of;
#[doc(hidden)]
pub use methods::Methods;
#[doc(hidden)]
pub use paths::Paths;
pub use proxies::TrustedProxies;
pub use request_key::RequestKey;
#[cfg(feature = "tower")]
pub(crate) use response::Value;
#[doc(hidden)]
pub use response::is_tighter_than_shown;
pub use response::{Header, HeaderStyle, message, message_for, retry_after, status};
#[doc(hidden)]
pub use route_map::{RouteMap, Routed};
#[doc(hidden)]
pub use stacking::{Bill, Charge};
#[doc(hidden)]
pub use stores::{require_in_flight_store, require_store};

#[doc(hidden)]
pub use crate::base::key_prefix::PREFLIGHT_PREFIX;

/// The key that the application chose, or `None` if it is empty or blank. Such a request is
/// counted against its [client key](TrustedProxies::client_key), so that it is neither unlimited
/// nor pooled with every other anonymous request.
#[inline]
pub fn chosen_key(key: &[u8]) -> Option<&[u8]> {
    (!key.trim_ascii().is_empty()).then_some(key)
}
