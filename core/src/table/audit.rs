//! Checking a table that others have written, and may be writing now.
//!
//! Each rule holds at every instant of a sound table, so neither a concurrent write nor a process
//! that died in the middle of one is taken for damage.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::layout::{Layout, Slot, Tier};
use super::link::Link;
use super::room::SPARE;
use super::{GENERATION, GENERATION_BITS, Table, generation};

/// More slots than all threads together could be holding.
const TOO_MANY_LOST: usize = 1000;

impl Layout {
    /// Everything that two builds must agree on to read one table.
    pub(crate) fn signature(&self) -> impl Iterator<Item = u64> {
        let sizes = [self.full, self.slots, self.heads_offset(), self.slots_offset(), self.bytes()];
        let formats = [size_of::<Slot>() as u64, GENERATION_BITS.into(), Link::to(1, 1).sealed().0];
        let tiers = self.tiers.iter().map(|tier| tier.0);
        sizes.into_iter().map(|size| size as u64).chain(formats).chain(tiers)
    }
}

impl Table {
    /// Names the first damage in the part of the table that has been used. With `alone`, nobody
    /// else may have it mapped: the rest is checked too, and lost slots are put back to use.
    pub(crate) fn audit(
        &self,
        alone: bool,
        is_possible: impl Fn(u128) -> bool,
    ) -> Result<(), &'static str> {
        let (header, open) = (self.header(), self.open_tier());
        let stored_tier = Tier(header.open_tier.load(Relaxed));
        if (stored_tier.0 != 0 && !self.layout.tiers.contains(&stored_tier))
            || header.counters.allocated.load(Relaxed) > self.slots.len() as u64
        {
            return Err("its counters are out of range");
        }
        let heads = if alone { self.heads.len() } else { open.head(0) + open.len() };
        // Acquire: a slot is handed out before the release that links to it.
        if !self.heads[..heads].iter().all(|head| self.is_sound_link(head.load(Acquire))) {
            return Err("its index points at no key");
        }
        let mut lost = Vec::new();
        for (index, slot) in self.slots[..self.len()].iter().enumerate() {
            if self.is_lost(index, slot, &is_possible)? {
                lost.push(index);
            }
        }
        if alone {
            // Every slot that is written gets a fingerprint.
            if self.slots[self.len()..].iter().any(|slot| slot.fingerprint.load(Relaxed) != 0) {
                return Err("its unused part is not blank");
            }
            header.counters.crowded_until.store(0, Relaxed);
            lost.into_iter().for_each(|index| self.reclaim(index));
        } else if lost.len() > TOO_MANY_LOST.max(self.len() / 2) {
            return Err("most of its slots are lost");
        }
        Ok(())
    }

    /// Whether a link ends its chain, or leads to a slot that has held a key.
    fn is_sound_link(&self, link: u64) -> bool {
        let index = Link(link).index();
        index == Link(0).index()
            || (index < self.len() && self.slots[index].fingerprint.load(Relaxed) != 0)
    }

    /// Whether a thread has the slot in hand, or died with it.
    fn is_lost(
        &self,
        index: usize,
        slot: &Slot,
        is_possible: impl Fn(u128) -> bool,
    ) -> Result<bool, &'static str> {
        let word = slot.word.load();
        let state = word & !GENERATION;
        if !self.is_sound_link(slot.next.load(Acquire)) {
            return Err("a chain leads to no key");
        }
        if generation(word).is_multiple_of(2) {
            return if state & !SPARE == 0 {
                Ok(state == 0)
            } else {
                Err("a free slot has a count")
            };
        }
        if !is_possible(state) {
            return Err("a key has an impossible count");
        }
        // Not a glance, which can find a key that eviction and the next growth would not.
        let located = self.locate(slot.fingerprint.load(Acquire));
        if located.is_some_and(|(_, entry)| entry.index == index) {
            return Ok(false);
        }
        // A key is charged only once it is linked, and stays linked until its generation ends.
        if state != 0 && slot.word.load() == word {
            return Err("a key is missing from its index");
        }
        Ok(true)
    }

    fn reclaim(&self, index: usize) {
        let slot = &self.slots[index];
        for tier in &self.layout.tiers {
            self.walk(tier.head(slot.fingerprint.load(Relaxed)), None);
        }
        self.leave_spare(index, generation(slot.word.load()) | 1);
    }

    /// Each key's fingerprint and state. They belong together only while nobody writes.
    pub(crate) fn keys(&self) -> impl Iterator<Item = (u64, u128)> {
        let entries = (0..self.len()).filter_map(|index| self.at(index));
        entries.map(|entry| (entry.slot.fingerprint.load(Relaxed), entry.state()))
    }
}
