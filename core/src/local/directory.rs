//! Finds a key's slot from its digest, which is all that other nodes know it by.

use hashbrown::HashTable;

use super::exchange::KnownKey;
use super::rate_table::RateTable;
use crate::base::digest::{Digest, TAGS};

/// The slots of a table's keys, for the thread that syncs it. An entry is only a slot to look at,
/// so one that an eviction leaves behind is harmless, and goes when its part is next rebuilt.
#[derive(Default)]
pub(crate) struct Directory {
    /// One part for each tag, so that rebuilding a part is quick. Empty until there is a key.
    parts: Vec<HashTable<u32>>,
}

impl Directory {
    /// Adds the slot if it has got a new key since it was last added, and returns whether it has.
    pub(crate) fn add_if_new(&mut self, table: &RateTable, slot: usize) -> bool {
        let is_new = table.feed().arrived.remove(slot);
        if is_new {
            self.add(table, slot);
        }
        is_new
    }

    pub(crate) fn add(&mut self, table: &RateTable, slot: usize) {
        let (feed, digest) = (table.feed(), table.digest(slot));
        let hash_of = |slot: &u32| feed.alias(feed.digest(*slot as usize));
        self.parts.resize_with(TAGS, HashTable::new);
        let part = &mut self.parts[digest.tag()];
        if part.len() == part.capacity() {
            let mut slots: Vec<_> = part.drain().collect();
            slots.sort_unstable();
            slots.dedup();
            slots.retain(|slot| feed.digest(*slot as usize).tag() == digest.tag());
            part.reserve(slots.len() + slots.len() / 2, hash_of);
            for slot in slots {
                part.insert_unique(hash_of(&slot), slot, hash_of);
            }
        }
        part.insert_unique(feed.alias(digest), slot as u32, hash_of);
    }

    pub(crate) fn contains(&self, table: &RateTable, slot: usize) -> bool {
        self.find(table, table.digest(slot)).is_some_and(|key| key.slot() == slot)
    }

    /// The key's entry, if it was added and has not been evicted since.
    pub(crate) fn find<'t>(&self, table: &'t RateTable, digest: Digest) -> Option<KnownKey<'t>> {
        let mut slots = self.parts.get(digest.tag())?.iter_hash(table.feed().alias(digest));
        slots.find_map(|slot| table.still_at(*slot as usize, digest))
    }
}
