//! The index: groups of four entries, each group one atomic word, probed in order from a key's
//! home.
//!
//! An entry is 32 bits. From the top: as much of the fingerprint as there is room for, the slot's
//! position, and one bit of the group's overflow count. That count is the number of entries that
//! found the group full and went on, so a search ends where it is zero and a removal leaves no
//! tombstone.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::memory::FIRST;
use crate::base::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicU128};

pub(super) const PER_GROUP: usize = 4;

/// The level of the smallest index, and of the largest whose positions fit an entry.
pub(super) const LEVELS: std::ops::RangeInclusive<u32> =
    if cfg!(tidegate_loom) { 0..=29 } else { 8..=29 };

const OVERFLOW_BITS: u128 = 1 | 1 << 32 | 1 << 64 | 1 << 96;

/// A count that reaches this stays there.
const MOST_OVERFLOW: u32 = 15;

const NEAR: usize = 8;

#[derive(Clone, Copy)]
struct Group(u128);

impl Group {
    #[inline(always)]
    fn entries(self) -> [u32; PER_GROUP] {
        [self.0 as u32, (self.0 >> 32) as u32, (self.0 >> 64) as u32, (self.0 >> 96) as u32]
    }

    #[inline]
    fn place_of(self, entry: u32) -> Option<u32> {
        let places = (0..).zip(self.entries());
        let matches = places.fold(0, |set, (at, found)| set | u32::from(found & !1 == entry) << at);
        (matches != 0).then(|| matches.trailing_zeros())
    }

    #[inline(always)]
    fn toggled(self, place: u32, entry: u32) -> Self {
        Self(self.0 ^ u128::from(entry) << (32 * place))
    }

    /// Whether any entry may have this tag. `low_bits` are those below it.
    #[inline(always)]
    fn may_have(self, tag: u32, low_bits: u32) -> bool {
        let [a, b, c, d] = self.entries().map(|entry| entry ^ tag);
        a.min(b).min(c.min(d)) <= low_bits
    }

    #[inline(always)]
    fn has_overflowed(self) -> bool {
        self.0 & OVERFLOW_BITS != 0
    }

    #[cold]
    fn with_overflow_changed(self, by: i32) -> Self {
        let count = (0..).zip(self.entries()).fold(0, |sum, (bit, entry)| sum | (entry & 1) << bit);
        let count = if count == MOST_OVERFLOW { count } else { count.saturating_add_signed(by) };
        let bits = (0..4).fold(0, |sum, bit| sum | u128::from(count >> bit & 1) << (32 * bit));
        Self(self.0 & !OVERFLOW_BITS | bits)
    }
}

/// One size of the index. Its length is a power of two.
#[derive(Clone, Copy)]
pub(super) struct Index<'t> {
    pub groups: &'t [AtomicU128],
    /// The farthest from its home that any entry has been put, where that is [`NEAR`] or more.
    pub farthest: &'t AtomicU64,
}

impl Index<'_> {
    /// The bits of an entry below its part of the fingerprint.
    #[inline(always)]
    fn low_bits(self) -> u32 {
        (self.groups.len() * PER_GROUP * 2 - 1) as u32
    }

    #[inline(always)]
    fn tag(self, fingerprint: u64) -> u32 {
        fingerprint as u32 & !self.low_bits()
    }

    #[inline(always)]
    fn group(&self, fingerprint: u64, distance: usize) -> &AtomicU128 {
        // The fingerprint's top bits, as many as number the groups.
        let home = ((u128::from(fingerprint) * self.groups.len() as u128) >> 64) as usize;
        &self.groups[(home + distance) & (self.groups.len() - 1)]
    }

    #[inline(always)]
    fn entry(self, fingerprint: u64, slot: usize) -> u32 {
        self.tag(fingerprint) | ((slot + FIRST) << 1) as u32
    }

    /// The slot of an entry from which the right tag has been taken out.
    #[inline(always)]
    fn slot_of(self, untagged: u32) -> Option<usize> {
        let is_match = (2 * FIRST as u32..=self.low_bits()).contains(&untagged);
        is_match.then(|| (untagged >> 1) as usize - FIRST)
    }

    /// Visits each slot that may hold the key. An entry that is there throughout is not missed.
    #[inline(always)]
    pub(super) fn search<T>(
        self,
        fingerprint: u64,
        visit: impl FnMut(usize) -> Option<T>,
    ) -> Option<T> {
        self.search_by(AtomicU128::load, fingerprint, visit)
    }

    #[inline(always)]
    pub(super) fn search_by<T>(
        self,
        load: impl Fn(&AtomicU128) -> u128,
        fingerprint: u64,
        mut visit: impl FnMut(usize) -> Option<T>,
    ) -> Option<T> {
        let tag = self.tag(fingerprint);
        for distance in 0..self.groups.len() {
            let group = Group(load(self.group(fingerprint, distance)));
            if group.may_have(tag, self.low_bits()) {
                for untagged in group.entries().map(|entry| entry ^ tag) {
                    if let Some(found) = self.slot_of(untagged).and_then(&mut visit) {
                        return Some(found);
                    }
                }
            }
            // Stuck counts would otherwise make a miss longer and longer.
            let is_last = || distance + 1 >= NEAR && distance as u64 >= self.farthest.load(Acquire);
            if !group.has_overflowed() || is_last() {
                break;
            }
        }
        None
    }

    /// Swaps the groups from the key's home on, as `change` says, until it breaks. Returns the
    /// distance of that group.
    #[inline(always)]
    fn rewrite(
        self,
        fingerprint: u64,
        groups: usize,
        change: impl Fn(Group, usize) -> ControlFlow<Group, Group>,
    ) -> Option<usize> {
        (0..groups).find(|distance| {
            let cell = self.group(fingerprint, *distance);
            let mut seen = cell.load_halves();
            loop {
                let step = change(Group(seen), *distance);
                let (ControlFlow::Break(new) | ControlFlow::Continue(new)) = step;
                match cell.compare_exchange(seen, new.0) {
                    Ok(_) => return step.is_break(),
                    Err(newer) => seen = newer,
                }
            }
        })
    }

    /// [`Self::add`] for most keys: those whose home has room at its end, and who surely have no
    /// entry yet. The swap confirms that, so no search need follow. False if it added nothing.
    #[inline(always)]
    pub(super) fn add_only_entry(self, fingerprint: u64, slot: usize) -> bool {
        let home = self.group(fingerprint, 0);
        let seen = Group(home.load_halves());
        let has_room = seen.0 >> 96 == 0 && !seen.has_overflowed();
        has_room
            && !seen.may_have(self.tag(fingerprint), self.low_bits())
            && home
                .compare_exchange(seen.0, seen.0 << 32 | u128::from(self.entry(fingerprint, slot)))
                .is_ok()
    }

    /// False if there is no room, as only a damaged index has none.
    #[inline(never)]
    pub(super) fn add(self, fingerprint: u64, slot: usize) -> bool {
        let entry = self.entry(fingerprint, slot);
        let change = |group: Group, distance| match group.place_of(0) {
            Some(place) => {
                if distance >= NEAR {
                    self.farthest.fetch_max(distance as u64, AcqRel);
                }
                ControlFlow::Break(group.toggled(place, entry))
            }
            None => ControlFlow::Continue(group.with_overflow_changed(1)),
        };
        self.rewrite(fingerprint, self.groups.len(), change).is_some()
    }

    #[inline(never)]
    pub(super) fn contains(self, fingerprint: u64, slot: usize) -> bool {
        self.search(fingerprint, |found| (found == slot).then_some(())).is_some()
    }

    /// Removes each entry for this key and slot. Only the slot's owner may.
    pub(super) fn remove(self, fingerprint: u64, slot: usize) {
        let entry = self.entry(fingerprint, slot);
        let change = |group: Group, _| match group.place_of(entry) {
            Some(place) => ControlFlow::Break(group.toggled(place, entry)),
            None => ControlFlow::Continue(group),
        };
        while self.contains(fingerprint, slot)
            && let Some(distance) = self.rewrite(fingerprint, self.groups.len(), change)
        {
            let lower = |group: Group, _| ControlFlow::Continue(group.with_overflow_changed(-1));
            self.rewrite(fingerprint, distance, lower);
        }
    }

    /// The slot of every entry. One that is out of range wraps to a large number.
    #[cfg(not(tidegate_loom))]
    pub(super) fn slots(self) -> impl Iterator<Item = usize> {
        let entries = self.groups.iter().flat_map(|group| Group(group.load()).entries());
        let position = move |entry: u32| ((entry & self.low_bits()) >> 1) as usize;
        entries.filter(|entry| *entry > 1).map(move |entry| position(entry).wrapping_sub(FIRST))
    }
}

/// The index that this process last saw to be complete, in the form that is quickest to read. It
/// may be behind, which only makes a guess wrong.
pub(super) struct IndexHint {
    /// The first group. The low bits of the address are the shift that leaves of a fingerprint the
    /// number of its home.
    groups: AtomicPtr<AtomicU128>,
    tag_mask: AtomicU32,
}

const SHIFT_BITS: usize = 63;

#[repr(align(64))]
struct EmptyIndex([AtomicU128; 2]);

fn empty_index() -> &'static [AtomicU128; 2] {
    #[cfg(tidegate_loom)]
    return &Box::leak(Box::new(EmptyIndex(Default::default()))).0;
    #[cfg(not(tidegate_loom))]
    {
        static EMPTY: EmptyIndex = EmptyIndex([const { AtomicU128::zero() }; 2]);
        &EMPTY.0
    }
}

impl IndexHint {
    /// It starts at an empty index, so that a guess need not ask whether there is one.
    pub(super) fn new() -> Self {
        let groups = empty_index().as_ptr().cast_mut().map_addr(|address| address | SHIFT_BITS);
        Self { groups: AtomicPtr::new(groups), tag_mask: AtomicU32::new(0) }
    }

    /// Returns whether it pointed elsewhere.
    ///
    /// # Safety
    /// The index must be aligned to 64 bytes, and stay mapped for as long as this is used.
    #[inline]
    pub(super) unsafe fn point_at(&self, index: Index) -> bool {
        let shift = 64 - index.groups.len().ilog2() as usize;
        // Only a model has an index of one group, whose shift would not fit.
        if shift > SHIFT_BITS {
            return false;
        }
        let groups = index.groups.as_ptr().cast_mut().map_addr(|address| address | shift);
        if self.groups.load(Relaxed) != groups || self.tag_mask.load(Relaxed) != !index.low_bits() {
            self.groups.store(groups, Release);
            self.tag_mask.store(!index.low_bits(), Relaxed);
            return true;
        }
        false
    }

    /// The key's home group, and the mask of a tag.
    #[inline(always)]
    fn home(&self, fingerprint: u64) -> (&AtomicU128, u32) {
        let groups = self.groups.load(Acquire);
        let home = fingerprint.wrapping_shr(groups.addr() as u32) as usize;
        let groups = groups.map_addr(|address| address & !SHIFT_BITS);
        // SAFETY: the start of an index is stored together with a shift that keeps any fingerprint
        // within it.
        (unsafe { &*groups.add(home) }, self.tag_mask.load(Relaxed))
    }

    /// The likeliest slot in the key's home group, with no branch. If no entry has the key's tag,
    /// the number is past every slot.
    #[inline(always)]
    pub(super) fn guess(&self, fingerprint: u64) -> usize {
        let (home, tag_mask) = self.home(fingerprint);
        // With the right tag taken out, the matching entry is the least.
        let least = home.least_quarter(fingerprint as u32 & tag_mask);
        ((least >> 1) as usize).wrapping_sub(FIRST)
    }

    #[inline(always)]
    pub(super) fn seems_to_lack(&self, fingerprint: u64) -> bool {
        let (home, tag_mask) = self.home(fingerprint);
        let group = Group(home.load_halves());
        !group.has_overflowed() && !group.may_have(fingerprint as u32 & tag_mask, !tag_mask)
    }
}
