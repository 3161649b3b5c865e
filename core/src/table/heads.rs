//! The chain heads, with this process's note of which tier is open.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::Zeroed;
use super::layout::Tier;
use crate::primitives::AtomicU64;

pub(super) struct Heads {
    all: Zeroed<AtomicU64>,
    /// The start and the mask of a tier, though not always of the same one. Ready-made and
    /// unchecked, they let the processor overlap the cache misses of more checks.
    start: AtomicPtr<AtomicU64>,
    mask: AtomicUsize,
    last: Tier,
}

impl Heads {
    /// `last` is the last tier, which is also the largest.
    pub(super) fn new(all: Zeroed<AtomicU64>, last: Tier) -> Self {
        assert!(last.head(0) + last.len() <= all.len());
        Self { start: all.as_ptr().cast_mut().into(), mask: 0.into(), all, last }
    }

    /// Careful walks call this, and every glance that misses is followed by one.
    pub(super) fn note_open(&self, tier: Tier) {
        // Bounded here, so that `guess` is sound whatever tier is given.
        let (offset, mask) = (tier.head(0).min(self.last.head(0)), tier.len() - 1);
        let start = self.all.as_ptr().wrapping_add(offset).cast_mut();
        let mask = mask & (self.last.len() - 1);
        if (self.start.load(Relaxed), self.mask.load(Relaxed)) != (start, mask) {
            self.start.store(start, Relaxed);
            self.mask.store(mask, Relaxed);
        }
    }

    /// The key's head in the tier last noted, or some other head while that changes.
    #[inline(always)]
    pub(super) fn guess(&self, fingerprint: u64) -> &AtomicU64 {
        let within_tier = fingerprint as usize & self.mask.load(Relaxed);
        // SAFETY: neither the start nor the mask is ever above the last tier's, which is in `all`.
        unsafe { &*self.start.load(Relaxed).add(within_tier) }
    }
}

impl Deref for Heads {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        &self.all
    }
}
