//! What users call.

#[cfg(all(any(feature = "redis", feature = "shm"), not(tidegate_loom)))]
pub mod admin;
mod blocked;
pub(crate) mod builder;
mod checking;
mod client_counts;
mod describing;
#[cfg(feature = "http")]
pub mod http;
pub(crate) mod in_flight;
pub(crate) mod limiter;
#[cfg(feature = "metrics")]
pub mod metrics;
#[cfg(all(feature = "pacer", not(tidegate_loom)))]
pub mod pacer;
mod pacing;
mod queue;
mod quota;
mod rates;
pub(crate) mod reservation;
mod route;
pub mod sandbox;
pub(crate) mod together;
#[cfg(feature = "tower")]
pub mod tower;
mod unlimited;
mod waiting;
