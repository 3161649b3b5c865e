//! A rate limiter for fleets of servers.

mod client;
mod error;

pub use error::Error;
