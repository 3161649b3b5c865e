//! Looking into a shared store, and acting on its limiters while they run.

mod acting;
mod client_counts;
mod control;
mod judging;
mod lifting;
mod log;
mod looking;
mod naming;
mod store;
mod top;

pub use acting::Setting;
pub use control::{Control, ControlKind};
pub use log::LogEntry;
pub use naming::{Client, Digest, KeyOrDigest, Scope};
pub use store::Admin;
pub use top::{Top, TopKey, TopLimiter, TopNetwork, TopOptions};

pub use crate::store::inspect::{Listing, Node, Status};
