//! What a table's memory holds, and where. It has offsets and no pointers, so that processes can
//! map it at different addresses. All zeros is an empty table.

use std::ops::Range;

use super::memory::Atomics;
use crate::primitives::{AtomicU64, AtomicU128};

pub(crate) const MAX_KEYS: usize = 1_000_000_000;

/// The most slots that one insert examines for a key to evict.
pub(super) const SAMPLE: usize = 256;

/// Slots kept for when every other is in the hands of a stopped thread.
const RESERVE: usize = if cfg!(tidegate_loom) { 3 } else { 1024 };

const FIRST_TIER: usize = if cfg!(tidegate_loom) { 1 } else { 1 << 15 };
const TIER_GROWTH: usize = if cfg!(tidegate_loom) { 2 } else { 8 };

const HUGE_PAGE: usize = 2 << 20;

#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Header {
    /// A word for the table's owner, read by every check and so kept away from the counters.
    pub shared_word: AtomicU128,
    /// The [`Tier`] that takes inserts, or zero for the first.
    pub open_tier: AtomicU64,
    pub counters: Counters,
}

#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Counters {
    /// Slots below this have been handed out.
    pub allocated: AtomicU64,
    pub evictions: AtomicU64,
    /// Until this time, a long search for a lapsed key is known to be in vain.
    pub crowded_until: AtomicU64,
}

#[derive(Default)]
#[repr(C, align(32))]
pub(super) struct Slot {
    /// The key's state, with the slot's generation in the reserved bits.
    pub word: AtomicU128,
    pub fingerprint: AtomicU64,
    pub next: AtomicU64,
}

impl Slot {
    /// For the slot's owner. A swap and not a store, to acquire from [`super::Table::at_marked`].
    pub(super) fn replace(&self, new: u128) {
        let mut word = self.word.load();
        while let Err(newer) = self.word.compare_exchange(word, new) {
            word = newer;
        }
    }
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Header {}
// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Slot {}

/// A run of chain heads: its offset in the high half and its mask in the low. Later tiers compare
/// greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tier(pub u64);

impl Tier {
    #[inline(always)]
    pub(super) fn head(self, fingerprint: u64) -> usize {
        (self.0 >> 32) as usize + (fingerprint as u32 & self.0 as u32) as usize
    }

    pub(super) fn len(self) -> usize {
        self.0 as u32 as usize + 1
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// Live keys are evicted only once this many slots are in use.
    pub(super) full: usize,
    pub(super) slots: usize,
    pub(super) heads: usize,
    pub(super) tiers: Vec<Tier>,
}

impl Layout {
    pub(crate) fn new(max_keys: usize) -> Self {
        // A large table is sampled, not searched. With an eighth to spare, a sample misses every
        // lapsed key with a chance of 10^-13 while at most `max_keys` are live.
        let full = if max_keys <= SAMPLE { max_keys } else { max_keys + max_keys.div_ceil(8) };
        let largest = (full + full / 2).next_power_of_two();
        let (mut tiers, mut heads, mut len) = (Vec::new(), 0, FIRST_TIER.min(largest));
        loop {
            tiers.push(Tier((heads as u64) << 32 | (len as u64 - 1)));
            heads += len;
            if len == largest {
                return Self { full, slots: full + RESERVE, heads, tiers };
            }
            len = (len * TIER_GROWTH).min(largest);
        }
    }

    pub(super) fn heads_offset(&self) -> usize {
        size_of::<Header>()
    }

    pub(super) fn slots_offset(&self) -> usize {
        (self.heads_offset() + self.heads * size_of::<AtomicU64>()).next_multiple_of(4096)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.slots_offset() + self.slots * size_of::<Slot>()
    }

    /// Byte ranges, and whether each is reached only by a table with many keys.
    pub(super) fn regions(&self) -> [(Range<usize>, bool); 4] {
        let late_heads = self.heads_offset() + self.tiers[0].len() * size_of::<AtomicU64>();
        let late_heads = late_heads.next_multiple_of(4096);
        let (slots, end) = (self.slots_offset(), self.bytes());
        let late_slots = (slots + HUGE_PAGE).min(end);
        [
            (0..late_heads, false),
            (late_heads..slots, true),
            (slots..late_slots, false),
            (late_slots..end, true),
        ]
    }
}
