//! Where counts are shared: memory, `shm://`, Redis and `gossip://`, behind one interface.

#[cfg(feature = "gossip")]
pub(crate) mod gossip;
pub(crate) mod inspect;
pub(crate) mod interface;
mod lifecycle;
pub(crate) mod memory;
pub(crate) mod open;
#[cfg(all(feature = "pacer", not(tidegate_loom)))]
pub(crate) mod pacer;
pub(crate) mod permits;
#[cfg(feature = "redis")]
pub(crate) mod redis;
pub(crate) mod sandbox;
pub(crate) mod settings;
#[cfg(all(feature = "shm", not(tidegate_loom)))]
pub(crate) mod shm;
pub(crate) mod stats;
pub(crate) mod task;
