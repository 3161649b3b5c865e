//! A set of slots that any thread adds to and one thread empties, with a bit for each.
//!
//! A thread that inserts a slot only reads the bit if it is already set. That is safe if the thread
//! has just swapped the slot's state, and the collector swaps that state after clearing the bit.
//! Whichever swap is second acquires the first: either the collector sees the new state, or the
//! inserter sees the cleared bit.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::column::Column;
use crate::base::atomic::AtomicU64;
use crate::base::bits::ones;
use crate::base::region::Region;

#[derive(Default)]
pub(crate) struct SlotSet(Column<AtomicU64>);

impl SlotSet {
    /// For a set that checks read, in a table of about this many slots at most.
    pub(crate) fn flat(slots: usize) -> Self {
        Self(Column::flat(slots.div_ceil(64)))
    }

    /// As [`Column::within`].
    pub(crate) fn within(region: Option<&Arc<Region>>, slots: usize) -> Option<Self> {
        Column::within(region, slots.div_ceil(64)).map(Self)
    }

    /// Finds memory for this many slots, before any of them is inserted.
    pub(crate) fn reserve(&self, slots: usize) -> bool {
        self.0.map(slots.div_ceil(64)).is_ok()
    }

    #[inline(always)]
    pub(crate) fn contains(&self, slot: usize) -> bool {
        self.0.get(slot / 64).is_some_and(|word| word.load(Acquire) >> (slot % 64) & 1 == 1)
    }

    /// Returns whether this call had to write.
    #[inline]
    pub(crate) fn insert(&self, slot: usize) -> bool {
        !self.contains(slot) && self.insert_always(slot)
    }

    /// Writes the bit even if it is set, for a caller that has swapped no state. The collector then
    /// acquires the caller's writes through the bit.
    #[inline]
    pub(crate) fn insert_always(&self, slot: usize) -> bool {
        let Some(word) = self.0.get(slot / 64) else { return false };
        word.fetch_or(1 << (slot % 64), AcqRel);
        true
    }

    /// For a set that allocates indexes: inserts the first that is absent, and no two threads get
    /// the same. The bounds are rounded out to multiples of 64.
    pub(crate) fn insert_first_absent(&self, slots: Range<usize>) -> Option<usize> {
        (slots.start / 64..slots.end.div_ceil(64)).find_map(|number| {
            let add = |bits: u64| (bits != u64::MAX).then(|| bits | (bits + 1));
            let bits = self.0.get(number)?.fetch_update(AcqRel, Acquire, add).ok()?;
            Some(number * 64 + bits.trailing_ones() as usize)
        })
    }

    /// Returns whether the slot was in the set.
    pub(crate) fn remove(&self, slot: usize) -> bool {
        let Some(word) = self.0.get(slot / 64).filter(|_| self.contains(slot)) else {
            return false;
        };
        word.fetch_and(!(1 << (slot % 64)), AcqRel);
        true
    }

    /// Removes and visits the set's slots among the first `slots`.
    pub(crate) fn drain(&self, slots: usize, visit: impl FnMut(usize)) {
        self.drain_some(0..slots, usize::MAX, visit);
    }

    /// [`Self::drain`] that stops after about `most` slots, and then returns where to go on from.
    pub(crate) fn drain_some(
        &self,
        slots: Range<usize>,
        mut most: usize,
        mut visit: impl FnMut(usize),
    ) -> Option<usize> {
        for number in slots.start / 64..slots.end.div_ceil(64) {
            let word = self.0.get(number)?;
            if word.load(Relaxed) == 0 {
                continue;
            } else if most == 0 {
                return Some(number * 64);
            }
            let bits = word.swap(0, AcqRel);
            most = most.saturating_sub(bits.count_ones() as usize);
            ones(bits).for_each(|bit| visit(number * 64 + bit));
        }
        None
    }

    /// How many of the first `slots` are in the set.
    pub(crate) fn count(&self, slots: usize) -> usize {
        let words = (0..slots.div_ceil(64)).map_while(|number| self.0.get(number));
        words.map(|word| word.load(Relaxed).count_ones() as usize).sum()
    }

    /// The set's slots among the first `slots`, which stay in it.
    pub(crate) fn iter(&self, slots: usize) -> impl Iterator<Item = usize> {
        let words = (0..slots.div_ceil(64)).map_while(|number| self.0.get(number)).enumerate();
        words.flat_map(|(number, word)| ones(word.load(Acquire)).map(move |bit| number * 64 + bit))
    }
}
