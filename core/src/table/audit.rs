//! Checking a table that others have written, and may be writing now.
//!
//! Each rule holds at every instant of a sound table, so neither a concurrent write nor a process
//! that died in the middle of one is taken for damage.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rustix::io::Errno;

use super::column::locate;
use super::header::Growth;
use super::index::PER_GROUP;
use super::map::{MAX_KEYS, Table};
use super::memory::FIRST;
use super::slot::{Entry, GENERATION, LIVE, PENDING, SPARE, Slot};

/// More slots than all threads together could be holding.
const TOO_MANY_LOST: usize = 1000;

impl Table {
    /// Names the first damage. With `alone`, nobody else may have the table mapped: its unused part
    /// is checked too, and lost slots are put back to use.
    pub(crate) fn audit(
        &self,
        alone: bool,
        is_possible: impl Fn(&Entry) -> bool,
    ) -> Result<(), &'static str> {
        self.audit_extent()?;
        for level in self.growth().levels() {
            let index = self.index(level).ok_or("cannot be mapped")?;
            if !index.slots().all(|slot| slot < self.len()) {
                return Err("is damaged: its index points at no key");
            }
        }
        let mut lost = Vec::new();
        for index in 0..self.len() {
            let slot = self.slot(index).ok_or("cannot be mapped")?;
            if self.is_lost(index, slot, &is_possible)? {
                lost.push((index, slot));
            }
        }
        if !alone {
            let is_sound = lost.len() <= TOO_MANY_LOST.max(self.len() / 2);
            return if is_sound { Ok(()) } else { Err("is damaged: most of its slots are lost") };
        }
        let unused = self.len()..self.reserved();
        let is_written = |slot: &Slot| slot.word.load() != 0 || slot.fingerprint.load(Relaxed) != 0;
        if unused.filter_map(|index| self.slot(index)).any(is_written) {
            return Err("is damaged: its unused part is not blank");
        }
        for (index, slot) in lost {
            self.unpublish(slot.fingerprint.load(Relaxed), index);
            slot.replace(slot.word.load() & GENERATION | SPARE);
        }
        Ok(())
    }

    /// Checks that all the slots and indexes which the header counts are within the file, before
    /// any is touched.
    pub(crate) fn audit_extent(&self) -> Result<(), &'static str> {
        if !self.has_header() {
            return Err("is cut short");
        }
        let header = self.header();
        let [max_keys, allocated, reserved, word] =
            [&header.max_keys, &header.allocated, &header.reserved, &header.growth]
                .map(|word| word.load(Acquire) as usize);
        let growth = Growth::unpack(word as u64);
        if growth.pack() != word as u64
            || !(1..=MAX_KEYS).contains(&max_keys)
            || !(FIRST.max(allocated)..=2 * MAX_KEYS).contains(&reserved)
            || allocated.max(growth.progress) > PER_GROUP << growth.level
        {
            return Err("is damaged: its counters are out of range");
        }
        let (segment, last) = locate(reserved - 1);
        let has_slots = self.slots.segments().is_present(segment, last + 1);
        let has_indexes = growth.levels().all(|level| self.indexes.is_present(level, 1 << level));
        if has_slots && has_indexes { Ok(()) } else { Err("is cut short") }
    }

    /// Maps all that is in use. It follows [`Self::audit_extent`].
    pub(crate) fn map_whole(&self) -> Result<(), Errno> {
        self.growth().levels().try_for_each(|level| self.indexes.get_or_map(level).map(drop))?;
        self.slots.map(self.reserved())
    }

    /// Whether a thread owns the slot now, or died while it did.
    fn is_lost(
        &self,
        index: usize,
        slot: &Slot,
        is_possible: impl Fn(&Entry) -> bool,
    ) -> Result<bool, &'static str> {
        let entry = Entry { slot, index, word: slot.word.load() };
        let fingerprint = slot.fingerprint.load(Acquire);
        let fault = match entry.word & !GENERATION {
            // Zeroed pages look like a slot that was taken and never filled, but for the index.
            0 if fingerprint == 0 && self.is_indexed(index) => "is damaged: a key is blank",
            0 | PENDING => return Ok(true),
            SPARE => return Ok(false),
            word if word & LIVE == 0 => "is damaged: a free slot has a count",
            _ if !is_possible(&entry) => "is damaged: a key has an impossible count",
            _ if self.can_be_found(fingerprint, index) => return Ok(false),
            _ => "is damaged: a key is missing from its index",
        };
        if slot.word.load() == entry.word { Err(fault) } else { Ok(false) }
    }

    /// Whether a search finds the key in this slot, both now and once the index that is being
    /// filled takes over.
    fn can_be_found(&self, fingerprint: u64, slot: usize) -> bool {
        let Growth { level, is_filling, progress } = self.growth();
        let is_in_next = || self.index(level + 1).is_none_or(|it| it.contains(fingerprint, slot));
        self.find(fingerprint).is_some_and(|found| found.index == slot)
            && (!is_filling || slot >= progress || is_in_next())
    }

    fn is_indexed(&self, slot: usize) -> bool {
        let index = self.index(self.growth().level);
        index.is_some_and(|index| index.slots().any(|found| found == slot))
    }
}
