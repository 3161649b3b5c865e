//! What users call.

#[cfg(all(any(feature = "redis", feature = "shm"), not(tidegate_loom)))]
pub mod admin;
mod async_verbs;
mod blocked;
pub(crate) mod builder;
mod checking;
mod client_counts;

mod dispatch;
#[cfg(feature = "http")]
pub mod http;
pub(crate) mod in_flight;
mod key_verbs;
pub(crate) mod limiter;
#[cfg(feature = "metrics")]
pub mod metrics;
#[cfg(all(feature = "pacer", not(tidegate_loom)))]
pub mod pacer;
mod rates;
pub(crate) mod reservation;
pub mod sandbox;
pub(crate) mod together;
#[cfg(feature = "tower")]
pub mod tower;
mod unlimited;
mod wait;
pub(crate) mod wait_queue;
