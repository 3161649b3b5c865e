//! A rate limiter for fleets of servers.
//!
//! [`Limiter::allow`] is answered in the process, from a lock-free table. With a shared store, a
//! background thread reconciles the counts, and limiting goes on when the store is gone.
//!
//! ```no_run
//! use tidegate::Limiter;
//!
//! let limiter = Limiter::builder("100/minute").name("api").store("redis://127.0.0.1").build()?;
//! if limiter.allow("203.0.113.7") {
//!     // Serve the request.
//! }
//! let decision = limiter.check("tenant-7", 20);
//! println!("{} left, all back in {:?}", decision.remaining, decision.reset_after);
//! # Ok::<(), tidegate::Error>(())
//! ```

#![warn(missing_docs)]
#![cfg_attr(tidegate_loom, allow(dead_code, unused_imports, reason = "the models use no store"))]

#[cfg(not(tidegate_loom))]
pub mod admin;
mod algorithm;
mod background;
mod client;
mod clock;
mod decision;
mod engine;
mod error;
pub mod http;
mod key;
mod lane;
mod limiter;
#[cfg(feature = "metrics")]
pub mod metrics;
#[cfg(all(test, tidegate_loom))]
mod models;
mod options;
mod primitives;
mod process;
mod rate;
mod settings;
#[cfg(all(any(test, feature = "simulation"), not(tidegate_loom)))]
pub mod simulation;
mod stats;
mod store;
mod sync;
mod table;
#[cfg(feature = "tower")]
pub mod tower;

pub use background::Pending;
pub use clock::ManualClock;
pub use decision::{Decision, Reason};
pub use error::Error;
pub use key::Key;
pub use limiter::{Limiter, check_all, check_all_async};
pub use options::{Algorithm, Mode, OnOutage};
pub use rate::Rate;
pub use settings::Builder;
pub use stats::Stats;
