//! A table's counters, and where its parts lie in a file. It has no pointers, so that processes
//! can map it at different addresses.

use super::index::LEVELS;
use super::memory::{Atomics, FIRST};
use super::slot::Slot;
use crate::base::atomic::{AtomicU64, AtomicU128};

/// A word on which no guarantee rests, so the loom models leave it out.
type Hint = std::sync::atomic::AtomicU64;

#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Header {
    pub max_keys: AtomicU64,
    /// A [`Growth`].
    pub growth: AtomicU64,
    /// Slots below this have their memory.
    pub reserved: AtomicU64,
    /// Slots below this have been handed out.
    pub allocated: AtomicU64,
    pub evictions: AtomicU64,
    /// The slot that the next insert examines for an idle key.
    pub hand: Hint,
    /// Until this time, a long search for a lapsed key or for more memory is known to be in vain.
    pub crowded_until: Hint,
    /// A word for the table's user.
    pub extra: AtomicU64,
    /// The farthest from its home group that any index entry has been put.
    pub farthest: AtomicU64,
    /// When a key last found no protected slot.
    pub last_full: Hint,
    /// The competing slots below this may hold keys from before the table last filled.
    pub unreviewed: Hint,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Header {}

/// Which index is complete, and how far the next has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Growth {
    pub level: u32,
    /// Whether the next index has its memory and is being filled.
    pub is_filling: bool,
    /// The groups reserved for it so far or, once it is being filled, the slots added.
    pub progress: usize,
}

impl Growth {
    /// The level is one of [`LEVELS`], whatever shared memory holds.
    #[inline(always)]
    pub(super) fn unpack(word: u64) -> Self {
        Self {
            level: (word as u32 >> 1).clamp(*LEVELS.start(), *LEVELS.end()),
            is_filling: word & 1 == 1,
            progress: (word >> 32) as usize,
        }
    }

    #[inline(always)]
    pub(super) fn at_least(self, level: u32) -> Self {
        if self.level >= level { self } else { Self { level, is_filling: false, progress: 0 } }
    }

    pub(super) fn pack(self) -> u64 {
        (self.progress as u64) << 32 | u64::from(self.level) << 1 | u64::from(self.is_filling)
    }

    /// The levels of the indexes that a new key must be put in.
    #[inline(always)]
    pub(super) fn levels(self) -> std::ops::Range<u32> {
        self.level..self.level + 1 + u32::from(self.is_filling)
    }
}

fn pages(bytes: usize) -> u64 {
    bytes.next_multiple_of(rustix::param::page_size()) as u64
}

/// A file's first page belongs to the store that owns the file.
pub(super) fn header_offset(_level: u32) -> u64 {
    pages(1)
}

/// Segments and indexes alternate, smallest first, so that the file is short while it has few keys.
pub(super) fn segment_offset(level: u32) -> u64 {
    let both = |level| pages(size_of::<Slot>() << level) + pages(size_of::<AtomicU128>() << level);
    2 * pages(1) + (FIRST.ilog2()..level).map(both).sum::<u64>()
}

pub(super) fn index_offset(level: u32) -> u64 {
    segment_offset(level) + pages(size_of::<Slot>() << level)
}
