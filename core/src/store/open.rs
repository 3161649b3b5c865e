//! Opening the store that a URL names.

use std::sync::Arc;

#[cfg(feature = "gossip")]
use super::gossip;
use super::interface::Store;
use super::memory;
#[cfg(all(feature = "redis", not(tidegate_loom)))]
use super::redis;
use super::settings::Settings;
#[cfg(all(feature = "shm", not(tidegate_loom)))]
use super::shm;
use crate::base::error::Error;
use crate::base::url::Kind;

pub(crate) fn open(kind: Kind, settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    match kind {
        Kind::Memory => memory::open(settings),
        #[cfg(all(feature = "shm", not(tidegate_loom)))]
        Kind::SharedMemory => shm::open(settings),
        #[cfg(all(feature = "redis", not(tidegate_loom)))]
        Kind::Redis => redis::driver::open(settings),
        #[cfg(feature = "gossip")]
        Kind::Gossip => gossip::open(settings),
        #[allow(unreachable_patterns, reason = "with every feature")]
        _ => Err(left_out(kind)),
    }
}

/// The error for a store that this build does not have.
pub(crate) fn left_out(kind: Kind) -> Error {
    let (store, feature) = match kind {
        Kind::Redis => ("Redis", "redis"),
        Kind::Gossip => ("gossip://", "gossip"),
        Kind::Memory | Kind::SharedMemory => ("shm://", "shm"),
    };
    Error::Invalid(format!("{store} needs the cargo feature `{feature}`"))
}
