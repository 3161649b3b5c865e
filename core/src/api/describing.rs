//! What an adapter needs to know of a limiter's store, without reading its URL.

use super::limiter::Limiter;
use crate::base::url::StoreKind;

impl Limiter {
    /// Whether other processes can share the counts, as on any store but `memory://`.
    #[doc(hidden)]
    pub fn is_shared(&self) -> bool {
        self.shared
            .settings
            .url
            .as_deref()
            .is_some_and(|url| !matches!(StoreKind::of(url), Ok(StoreKind::Memory)))
    }

    /// Whether the store is across a network, so that joining, flushing and leaving it take time.
    #[inline]
    #[doc(hidden)]
    pub fn is_remote(&self) -> bool {
        self.first_table().is_synced()
    }
}
