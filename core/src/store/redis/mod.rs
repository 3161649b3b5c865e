//! The Redis store. The driver runs the protocol, which has no I/O, over the client's connections.

pub(crate) mod client;
#[cfg(not(tidegate_loom))]
pub(crate) mod driver;
pub(crate) mod election;
#[cfg(not(tidegate_loom))]
pub(crate) mod host;
pub(crate) mod protocol;
