//! Looking into a shared store, and acting on its limiters while they run.

mod acting;
mod client_counts;
mod judging;
mod naming;
mod store;
mod top;

pub use acting::{Control, ControlKind};
pub use naming::{Client, Digest, KeyOrDigest};
pub use store::Admin;
pub use top::{Top, TopKey, TopLimiter};

pub use crate::store::inspect::{Listing, Node, Status};
