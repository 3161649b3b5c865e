//! A rate limiter for fleets of servers.
//!
//! [`Limiter::allow`] is answered in the process, from a lock-free table. With a shared store, a
//! background thread reconciles the counts, and limiting goes on when the store is gone.
//!
//! ```
//! use tidegate::Limiter;
//!
//! let limiter = Limiter::builder("100/minute").build()?;
//! assert!(limiter.allow("203.0.113.7"));
//! let decision = limiter.check("tenant-7", 20);
//! assert_eq!(decision.remaining, 80);
//! # Ok::<(), tidegate::Error>(())
//! ```

#![warn(missing_docs)]
#![cfg_attr(
    any(tidegate_loom, not(all(feature = "http", feature = "redis", feature = "shm"))),
    allow(dead_code, unused_imports, reason = "the layers below serve parts that are left out")
)]

mod api;
mod base;
mod limit;
mod local;
#[cfg(all(test, tidegate_loom))]
mod models;
#[cfg(all(any(test, feature = "simulation"), feature = "redis", not(tidegate_loom)))]
pub mod simulation;
mod store;
mod table;

#[cfg(all(any(feature = "redis", feature = "shm"), not(tidegate_loom)))]
pub use api::admin;
pub use api::builder::Builder;
#[cfg(feature = "http")]
pub use api::http;
pub use api::in_flight::{builder::InFlightBuilder, handle::InFlight, permit::Permit};
pub use api::limiter::Limiter;
#[cfg(feature = "metrics")]
pub use api::metrics;
#[cfg(all(feature = "pacer", not(tidegate_loom)))]
pub use api::pacer::{self, Pacer};
pub use api::reservation::Reservation;
#[doc(hidden)]
pub use api::sandbox;
pub use api::together::{check_all, check_all_async, check_each_async};
#[cfg(feature = "tower")]
pub use api::tower;
pub use base::clock::ManualClock;
pub use base::error::Error;
pub use base::future::Pending;
pub use base::key::Key;
#[doc(hidden)]
pub use base::{platform::is_linux, thread::without_signals};
pub use limit::decision::{Decision, Reason};
pub use limit::options::{Algorithm, Mode, NodeScope, OnOutage};
pub use limit::rate::{Rate, UNLIMITED};
#[doc(hidden)]
pub use local::paced_rates::note_paced_rate;
pub use store::inspect::Status;
pub use store::stats::Stats;
