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
use crate::base::url::StoreKind;

pub(crate) fn open(kind: StoreKind, settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    match kind {
        StoreKind::Memory => memory::open(settings),
        #[cfg(all(feature = "shm", not(tidegate_loom)))]
        StoreKind::SharedMemory => shm::open(settings),
        #[cfg(all(feature = "redis", not(tidegate_loom)))]
        StoreKind::Redis => redis::driver::open(settings),
        #[cfg(feature = "gossip")]
        StoreKind::Gossip => gossip::open(settings),
        #[allow(unreachable_patterns, reason = "with every feature")]
        _ => Err(missing_feature(kind)),
    }
}

/// The error for a store that this build does not have.
pub(crate) fn missing_feature(kind: StoreKind) -> Error {
    let (store, feature) = match kind {
        StoreKind::Redis => ("Redis", "redis"),
        StoreKind::Gossip => ("gossip://", "gossip"),
        StoreKind::Memory | StoreKind::SharedMemory => ("shm://", "shm"),
    };
    Error::Invalid(format!("{store} needs the cargo feature `{feature}`"))
}
