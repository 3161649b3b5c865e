//! The options of an `InFlight`, and opening its store.

use std::time::Duration;

use super::handle::{InFlight, check_limit};
use crate::api::builder::Builder;

use crate::base::error::Error;
use crate::base::process::random;
use crate::base::url::StoreKind;
use crate::limit::options::{Mode, OnOutage};
use crate::store::open::missing_feature;
#[cfg(all(feature = "redis", not(tidegate_loom)))]
use crate::store::redis;
#[cfg(all(feature = "shm", not(tidegate_loom)))]
use crate::store::shm;

impl InFlight {
    /// At most `limit` holders for each key, in this process alone.
    pub fn new(limit: u64) -> Result<Self, Error> {
        Self::builder(limit).build()
    }

    /// Starts an `InFlight` with options.
    pub fn builder(limit: u64) -> InFlightBuilder {
        let options = Builder::for_store_options(OnOutage::Local).mode(Mode::Strict);
        InFlightBuilder { limit, options }
    }
}

/// The options of an [`InFlight`]. Nothing is checked until [`InFlightBuilder::build`].
#[derive(Clone)]
#[must_use]
pub struct InFlightBuilder {
    limit: u64,
    options: Builder,
}

impl InFlightBuilder {
    /// `InFlight`s with the same name share their holders. Required with any store but `memory://`.
    pub fn name(self, name: impl AsRef<str>) -> Self {
        Self { options: self.options.name(name), ..self }
    }

    /// A `memory://`, `shm://` or Redis URL. The default is `memory://`, this process alone.
    pub fn store(self, url: impl AsRef<str>) -> Self {
        Self { options: self.options.store(url), ..self }
    }

    /// The default is [`OnOutage::Local`].
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { options: self.options.on_outage(on_outage), ..self }
    }

    /// The longest of any one wait on the store. The default is 250 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { options: self.options.timeout(timeout), ..self }
    }

    /// How many keys can have holders at once on `memory://` and `shm://`. The default is 1,000,000.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { options: self.options.max_keys(max_keys), ..self }
    }

    /// Checks the options, and waits up to the timeout to join the store.
    ///
    /// A bad option or rejected credentials are an error. A store that is only down is not.
    pub fn build(self) -> Result<InFlight, Error> {
        let (limit, (kind, settings)) = (check_limit(self.limit)?, self.options.check()?);
        let (store, seed) = match kind {
            StoreKind::Memory => (None, random()?),
            StoreKind::Gossip => {
                return Err(Error::Invalid(
                    "gossip:// cannot limit what is in flight, because its counts only grow; use \
                     Redis, or shm:// on one host"
                        .into(),
                ));
            }
            #[cfg(all(feature = "shm", not(tidegate_loom)))]
            StoreKind::SharedMemory => {
                shm::permits::open(&settings).map(|(store, seed)| (Some(store), seed))?
            }
            #[cfg(all(feature = "redis", not(tidegate_loom)))]
            StoreKind::Redis => (Some(redis::driver::permits::open(&settings)?), random()?),
            #[allow(unreachable_patterns, reason = "with every feature")]
            _ => return Err(missing_feature(kind)),
        };
        InFlight::over(store, seed, kind, settings, limit)
    }
}
