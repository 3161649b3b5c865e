//! Pacing the calls that a fleet makes to someone else's API.
//!
//! ```
//! use tidegate::pacer::{Call, Pacer, Priority};
//!
//! let limits = [("requests", "600/minute"), ("tokens", "240,000/minute")];
//! let pacer = Pacer::builder(limits).build()?;
//! let mut ticket = pacer.acquire(&Call::new().cost("tokens", 1200).priority(Priority::High))?;
//! ticket.observe(200, [("x-ratelimit-remaining-tokens", "238800")]);
//! ticket.settle([("tokens", 850)])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod builder;
mod call;
mod config;
mod driver;
mod handle;
mod headers;
mod llm;
mod queue;
mod ticket;

pub use builder::PacerBuilder;
pub use call::{AcquireError, Call, Priority};
pub use handle::Pacer;
pub use ticket::Ticket;
