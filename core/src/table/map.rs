//! The table, and finding a key in it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rustix::io::Errno;

use super::column::{Column, locate};
use super::header::{Growth, Header, header_offset, index_offset, segment_offset};
use super::index::{Index, IndexHint, LEVELS};
use super::memory::{FIRST, Levels, Memory};
use super::slot::{Entry, LIVE, Slot, Swap};
use crate::base::atomic::{AtomicU32, AtomicU64, AtomicU128};

pub(crate) const MAX_KEYS: usize = 1_000_000_000;

/// The slots to reserve addresses for in a table that is opened, whose `max_keys` is not yet known.
const DEFAULT_SLOTS: usize = 2_000_000;

/// Small indexes are kept emptier than large ones, up to about this level.
const LAST_SMALL_INDEX: u32 = 13;

pub(crate) struct Table {
    hint: IndexHint,
    /// The largest index that this process has searched. Only damage goes back to a smaller one.
    pub(super) level_seen: AtomicU32,
    pub(super) indexes: Levels<AtomicU128>,
    pub(super) slots: Column<Slot>,
    header: Levels<Header>,
    has_run_short: std::sync::atomic::AtomicBool,
    /// Slots below this are known to be protected and mapped, and to call for no larger index.
    pub(super) clear_until: AtomicU64,
}

impl Table {
    /// Makes an empty table in private memory, an empty file or a new region, or finds the one that
    /// another process made in a region.
    pub(crate) fn create(memory: Memory, max_keys: usize) -> Result<Self, Errno> {
        let slots = Levels::new(memory.clone(), segment_offset);
        Self::create_with(Column::flat_over(slots, Self::most_slots(max_keys)), memory, max_keys)
    }

    /// For a table that most checks do not read. It reserves no addresses.
    pub(crate) fn create_aside(memory: Memory, max_keys: usize) -> Result<Self, Errno> {
        let slots = Levels::new(memory.clone(), segment_offset);
        let slots = slots.with_room(locate(Self::most_slots(max_keys)).0);
        Self::create_with(Column::over(slots), memory, max_keys)
    }

    fn create_with(slots: Column<Slot>, memory: Memory, max_keys: usize) -> Result<Self, Errno> {
        let (table, level) = (Self::open_with(slots, memory, max_keys)?, *LEVELS.start());
        table.header.reserve(0, 0..1)?;
        table.indexes.reserve(level, 0..1 << level)?;
        table.slots.segments().reserve(FIRST.ilog2(), 0..FIRST)?;
        // No step undoes another process's work, so each that comes to a region takes them all.
        let growth = Growth { level, is_filling: false, progress: 0 }.pack();
        let _ = table.header().growth.compare_exchange(0, growth, AcqRel, Acquire);
        table.header().reserved.fetch_max(FIRST as u64, AcqRel);
        table.set_max_keys(max_keys);
        Ok(table)
    }

    /// Maps a table that exists. Nothing in a file may be touched until it has passed an audit.
    pub(crate) fn open(memory: Memory) -> Result<Self, Errno> {
        let slots = Levels::new(memory.clone(), segment_offset);
        Self::open_with(Column::flat_over(slots, DEFAULT_SLOTS), memory, 0)
    }

    fn open_with(slots: Column<Slot>, memory: Memory, max_keys: usize) -> Result<Self, Errno> {
        let last_index = locate(Self::most_slots(max_keys)).0.max(LAST_SMALL_INDEX) + 1;
        let header = Levels::new(memory.clone(), header_offset).with_room(0);
        header.get_or_map(0)?;
        Ok(Self {
            hint: IndexHint::new(),
            level_seen: AtomicU32::new(0),
            indexes: Levels::new(memory, index_offset).with_room(last_index),
            slots,
            header,
            has_run_short: false.into(),
            clear_until: AtomicU64::new(0),
        })
    }

    #[inline(always)]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: `open` mapped it.
        unsafe { self.header.get_unchecked(0, 0) }
    }

    #[cfg(not(tidegate_loom))]
    pub(super) fn has_header(&self) -> bool {
        self.header.is_present(0, 1)
    }

    #[inline(always)]
    pub(super) fn growth(&self) -> Growth {
        let least = self.level_seen.load(Acquire);
        Growth::unpack(self.header().growth.load(Acquire)).at_least(least)
    }

    /// `None` if another process has made it and this one cannot map it.
    #[inline(always)]
    pub(super) fn index(&self, level: u32) -> Option<Index<'_>> {
        let groups = self.indexes.get(level).or_else(|| self.map_index(level))?;
        Some(Index { groups, farthest: &self.header().farthest })
    }

    #[cold]
    fn map_index(&self, level: u32) -> Option<&[AtomicU128]> {
        // Damage can name a level that is past the end of the file.
        let is_there = self.indexes.is_present(level, 1 << level);
        self.note_shortage(is_there.then(|| self.indexes.get_or_map(level).ok()).flatten())
    }

    pub(super) fn note_shortage<T>(&self, memory: Option<T>) -> Option<T> {
        if memory.is_none() {
            self.has_run_short.store(true, Relaxed);
        }
        memory
    }

    /// Whether this process has wanted memory or space for it that could not be had.
    pub(crate) fn has_run_short(&self) -> bool {
        self.has_run_short.load(Relaxed)
    }

    /// [`Self::find`], but quicker. The two halves of the word may be from different moments, so
    /// the caller must swap it or see that it is unchanged.
    #[inline(always)]
    pub(crate) fn find_torn(&self, fingerprint: u64) -> Option<Entry<'_>> {
        #[cold]
        fn locate(table: &Table, fingerprint: u64) -> Option<(&Slot, usize)> {
            table.find(fingerprint).map(|entry| (entry.slot, entry.index))
        }
        if let Some(entry) = self.guess(fingerprint) {
            return Some(entry);
        }
        // Two words come back in registers, where a whole entry would go through memory.
        let (slot, index) = locate(self, fingerprint)?;
        Entry::of(slot, index, slot.word.load_halves(), fingerprint)
    }

    /// Finds most keys, with no loop.
    #[inline(always)]
    pub(crate) fn guess(&self, fingerprint: u64) -> Option<Entry<'_>> {
        let index = self.hint.guess(fingerprint);
        let slot = self.slots.get(index)?;
        Entry::of(slot, index, slot.word.load_halves(), fingerprint)
    }

    /// True for most keys that are not in the table, and seldom for one that is. An insert is safe
    /// either way, and quicker than a search first.
    #[inline(always)]
    pub(crate) fn seems_to_lack(&self, fingerprint: u64) -> bool {
        // A search brings the hint up to date.
        let is_hint_current =
            self.header().growth.load(Relaxed) as u32 >> 1 == self.level_seen.load(Relaxed);
        is_hint_current && self.hint.seems_to_lack(fingerprint)
    }

    /// Finds any key that is in the table throughout the call.
    #[inline(never)]
    pub(crate) fn find(&self, fingerprint: u64) -> Option<Entry<'_>> {
        // An older index still has the keys that it had, for a process that cannot map the newest.
        let level = self.growth().level;
        let older = || self.index((0..level).rfind(|level| self.indexes.get(*level).is_some())?);
        let index = self.index(level).or_else(older)?;
        // SAFETY: an index is aligned to 64 bytes, and is unmapped only when the table is dropped.
        if unsafe { self.hint.point_at(index) } {
            self.level_seen.fetch_max(index.groups.len().ilog2(), AcqRel);
        }
        index.search(fingerprint, |index| self.entry_of(index, fingerprint))
    }

    /// The state of the key that [`Self::find`] finds, with no call, for a table that seldom
    /// changes.
    #[inline(always)]
    pub(crate) fn state_of(&self, fingerprint: u64) -> Option<u128> {
        // The high half was read while the word had this low one.
        #[inline(always)]
        fn load(word: &AtomicU128) -> u128 {
            Some(word.load_halves())
                .filter(|it| word.load_low() == *it as u64)
                .unwrap_or_else(|| word.load())
        }
        let Some(index) = self.index(self.growth().level) else {
            return self.find(fingerprint).map(|entry| entry.state());
        };
        index.search_by(load, fingerprint, |index| {
            let slot = self.slot(index)?;
            let entry = Entry::of(slot, index, slot.word.load_halves(), fingerprint)?;
            let entry =
                if entry.is_unchanged() { entry } else { self.entry_of(index, fingerprint)? };
            Some(entry.state())
        })
    }

    #[inline(never)]
    pub(super) fn entry_of(&self, index: usize, fingerprint: u64) -> Option<Entry<'_>> {
        let slot = self.slot(index)?;
        let mut entry = Entry::of(slot, index, slot.word.load(), fingerprint)?;
        (entry.reload() != Swap::Evicted).then_some(entry)
    }

    /// A slot that has its memory.
    #[inline(always)]
    pub(super) fn slot(&self, index: usize) -> Option<&Slot> {
        self.slots.get(index).or_else(|| self.map_slot(index))
    }

    #[cold]
    fn map_slot(&self, index: usize) -> Option<&Slot> {
        let reserved = Some(self.reserved()).filter(|len| index < *len && *len <= 2 * MAX_KEYS)?;
        let (level, last) = locate(reserved - 1);
        let is_there = self.slots.segments().is_present(level, last + 1);
        self.note_shortage(is_there.then(|| self.slots.map(reserved).ok()).flatten())?;
        self.slots.get(index)
    }

    /// The key in this slot, if it holds one.
    #[inline]
    pub(crate) fn at(&self, index: usize) -> Option<Entry<'_>> {
        let slot = self.slot(index)?;
        let word = slot.word.load();
        (word & LIVE != 0).then_some(Entry { slot, index, word })
    }

    /// Reads a slot, only to bring it into the cache.
    #[inline]
    pub(crate) fn prefetch(&self, index: usize) {
        std::hint::black_box(self.slots.get(index).map(|slot| slot.word.load_low()));
    }

    /// [`Self::at`] for a collector that has just cleared the slot's dirty bit. It swaps a slot
    /// that holds no key, so that whoever puts a key there sees the cleared bit.
    pub(crate) fn at_dirty(&self, index: usize) -> Option<Entry<'_>> {
        let slot = self.slot(index)?;
        let mut word = slot.word.load();
        while word & LIVE == 0 {
            word = slot.word.compare_exchange(word, word).err()?;
        }
        Some(Entry { slot, index, word })
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (0..self.len()).filter_map(|index| self.at(index))
    }

    /// The number of slots handed out. All keys are in the slots below it.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        // Acquire, and in this order: whoever sees a slot also sees the memory and index for it.
        let header = self.header();
        header.allocated.load(Acquire).min(header.reserved.load(Acquire)) as usize
    }

    /// The number of slots that have their memory.
    pub(crate) fn reserved(&self) -> usize {
        self.header().reserved.load(Acquire) as usize
    }

    pub(crate) fn max_keys(&self) -> usize {
        (self.header().max_keys.load(Relaxed) as usize).clamp(1, MAX_KEYS)
    }

    pub(crate) fn set_max_keys(&self, max_keys: usize) {
        self.header().max_keys.store(max_keys as u64, Relaxed);
        self.clear_until.store(0, Relaxed);
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.header().evictions.load(Relaxed)
    }

    /// A word that everyone who maps the table sees.
    pub(crate) fn extra(&self) -> &AtomicU64 {
        &self.header().extra
    }
}
