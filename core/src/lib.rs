//! A rate limiter for fleets of servers.

mod error;

pub use error::Error;
