//! A set of slots that any thread adds to and one thread empties, with a bit for each.
//!
//! A marker only reads if the bit is set, which is safe if it has just swapped the slot's state and
//! the collector swaps that state after clearing the mark. Whichever swap is second acquires the
//! first: either the collector sees the new state, or the marker sees the cleared bit.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::column::Column;
use crate::base::atomic::AtomicU64;

#[derive(Default)]
pub(crate) struct Marks(Column<AtomicU64>);

impl Marks {
    /// For marks that checks read, in a table of about this many slots at most.
    pub(crate) fn flat(slots: usize) -> Self {
        Self(Column::flat(slots.div_ceil(64)))
    }

    /// Finds memory for this many slots, before any of them is marked.
    pub(crate) fn reserve(&self, slots: usize) -> bool {
        self.0.map(slots.div_ceil(64)).is_ok()
    }

    #[inline(always)]
    pub(crate) fn is_marked(&self, slot: usize) -> bool {
        self.0.get(slot / 64).is_some_and(|word| word.load(Acquire) >> (slot % 64) & 1 == 1)
    }

    /// Returns whether this call had to write.
    #[inline]
    pub(crate) fn mark(&self, slot: usize) -> bool {
        !self.is_marked(slot) && self.mark_always(slot)
    }

    /// For a marker that has swapped no state: the collector acquires what it wrote through this.
    #[inline]
    pub(crate) fn mark_always(&self, slot: usize) -> bool {
        self.0.get(slot / 64).inspect(|word| _ = word.fetch_or(1 << (slot % 64), AcqRel)).is_some()
    }

    /// Unmarks and visits the marked slots among the first `slots`.
    pub(crate) fn drain(&self, slots: usize, mut visit: impl FnMut(usize)) {
        for (number, word) in self.0.iter(slots.div_ceil(64)).enumerate() {
            let mut bits = if word.load(Relaxed) == 0 { 0 } else { word.swap(0, AcqRel) };
            while bits != 0 {
                visit(number * 64 + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
        }
    }
}
