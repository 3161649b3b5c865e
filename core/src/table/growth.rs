//! Taking more memory and a larger index as keys arrive, a little with each insert.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use rustix::io::Errno;

use super::column::locate;
use super::header::Growth;
use super::index::{LEVELS, PER_GROUP};
use super::map::Table;
use super::slot::{LIVE, PENDING};
use crate::base::atomic::fence;

/// A table of up to this many keys is searched for a slot to reuse, and a larger one sampled.
pub(super) const SEARCHED: usize = 256;

/// Slots kept for when every other is in the hands of a stopped thread.
const EMERGENCY: usize = if cfg!(tidegate_loom) { 3 } else { 1024 };

/// The most work that one insert does. The first two are 64 KB each.
const SLOTS_RESERVED: usize = 2048;
const GROUPS_RESERVED: usize = 4096;
const SLOTS_INDEXED: usize = if cfg!(tidegate_loom) { 2 } else { 64 };

const SMALL_INDEX: usize = if cfg!(tidegate_loom) { 0 } else { 1 << 14 };

/// How the slots are divided, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bounds {
    /// A live key in a slot below this is never evicted.
    pub protected: usize,
    /// Keys that find no protected slot compete for the rest, up to this.
    pub full: usize,
    /// No slot from here on is ever handed out.
    pub end: usize,
}

impl Bounds {
    /// While at most `max_keys` are live, the sixteenth to spare lets a sample find a lapsed key.
    fn of(max_keys: usize) -> Self {
        let protected = max_keys + if max_keys <= SEARCHED { 0 } else { max_keys / 16 };
        let full = max_keys + (max_keys / 8).max(1);
        Self { protected, full, end: full + EMERGENCY }
    }

    /// Where memory runs out early, the last sixteenth of it is for the keys that compete.
    fn within(self, room: usize) -> Self {
        let protected = self.protected.min(room - room / 16);
        Self { protected, full: self.full.min(room), end: self.end.min(room) }
    }
}

fn entries(level: u32) -> usize {
    PER_GROUP << level
}

impl Table {
    pub(crate) fn most_slots(max_keys: usize) -> usize {
        Bounds::of(max_keys).end
    }

    pub(super) fn wanted_bounds(&self) -> Bounds {
        Bounds::of(self.max_keys())
    }

    /// The bounds that there is memory and an index for now.
    pub(super) fn bounds(&self) -> Bounds {
        let reserved = self.reserved();
        self.wanted_bounds().within(reserved.min(entries(self.growth().level) / 4 * 3))
    }

    /// Hands out the next slot, if that takes no more than a swap.
    #[inline(always)]
    pub(super) fn allocate_quickly(&self) -> Option<usize> {
        let (allocated, clear_until) = (&self.header().allocated, self.clear_until.load(Acquire));
        let next = |taken: u64| (taken < clear_until).then_some(taken + 1);
        allocated.fetch_update(AcqRel, Acquire, next).ok().map(|slot| slot as usize)
    }

    /// Hands out the next slot, if it is within this bound or the table can grow until it is.
    /// `reserve` must find memory for whatever else is kept for that many slots, or refuse.
    pub(super) fn allocate(
        &self,
        bound: impl Fn(Bounds) -> usize,
        mut reserve: impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        let allocated = &self.header().allocated;
        loop {
            let next = allocated.load(Acquire);
            if (next as usize) < bound(self.bounds()) {
                self.slot(next as usize)?;
                if allocated.compare_exchange(next, next + 1, AcqRel, Acquire).is_ok() {
                    self.grow_index_if_due(next as usize);
                    return Some(next as usize);
                }
            } else if next as usize >= bound(self.wanted_bounds())
                || self.grow(&mut reserve).is_none()
            {
                return None;
            }
        }
    }

    /// One step toward more room. `None` if no more can be had.
    #[cold]
    fn grow(&self, reserve: &mut dyn FnMut(usize) -> bool) -> Option<()> {
        let (growth, reserved) = (self.growth(), self.reserved());
        if reserved >= entries(growth.level) / 4 * 3 {
            return self.grow_index(growth);
        }
        let (level, start) = locate(reserved);
        let end = (start + SLOTS_RESERVED).min(1 << level);
        let reserved = reserved + end - start;
        if !reserve(reserved) {
            return None;
        }
        self.take_space(|| self.slots.segments().reserve(level, start..end))?;
        self.header().reserved.fetch_max(reserved as u64, AcqRel);
        Some(())
    }

    fn take_space(&self, reserve: impl FnOnce() -> Result<(), Errno>) -> Option<()> {
        let is_spare = self.indexes.memory().has_spare_space();
        self.note_shortage(if is_spare { reserve().ok() } else { None })
    }

    /// An index is replaced when half full, unless it will never be much fuller. A small one is
    /// kept emptier, so that hardly any key is outside its own group.
    fn grow_index_if_due(&self, slots: usize) {
        let (protected, growth) = (self.bounds().protected, self.growth());
        let due_at = match entries(growth.level) {
            entries if self.wanted_bounds().full <= entries / 16 * 9 => usize::MAX,
            entries if entries <= SMALL_INDEX => entries / 4,
            entries => entries / 2,
        };
        if slots >= due_at {
            self.grow_index(growth);
        } else if protected > 0 && self.slot(protected - 1).is_some() {
            self.clear_until.store(protected.min(due_at) as u64, Release);
        }
    }

    #[inline(never)]
    fn grow_index(&self, growth: Growth) -> Option<()> {
        let (level, start) = (growth.level + 1, growth.progress);
        if !LEVELS.contains(&level) {
            return None;
        }
        let next = if growth.is_filling {
            // Pairs with the fence in `publish`: either its slot is seen here, or it sees `growth`.
            fence(SeqCst);
            let (index, len) = (self.index(level)?, self.len());
            let end = (start + SLOTS_INDEXED).min(len);
            for number in start..end {
                let slot = self.slot(number)?;
                if slot.word.load_low() & (LIVE | PENDING) as u64 != 0 {
                    let fingerprint = slot.fingerprint.load(Acquire);
                    if !index.add_only_entry(fingerprint, number)
                        && !index.contains(fingerprint, number)
                    {
                        index.add(fingerprint, number);
                    }
                }
            }
            let done = Growth { level, is_filling: false, progress: 0 };
            if end == len { done } else { Growth { progress: end, ..growth } }
        } else {
            let end = (start + GROUPS_RESERVED).min(1 << level);
            self.take_space(|| self.indexes.reserve(level, start..end))?;
            let done = Growth { is_filling: true, progress: 0, ..growth };
            if end == 1 << level { done } else { Growth { progress: end, ..growth } }
        };
        // Only damage makes the word differ from its own unpacking, and it is mended here.
        let least = self.level_seen.load(Acquire).min(growth.level);
        let is_same =
            |word| (Growth::unpack(word).at_least(least) == growth).then_some(next.pack());
        let _ = self.header().growth.fetch_update(AcqRel, Acquire, is_same);
        Some(())
    }
}
