//! Giving a key a slot, so that no two slots ever hold one key.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::eviction::{EvictionPolicy, Owned, Room};
use super::map::Table;
use super::slot::{Contents, Entry, LIVE, PENDING, SPARE};
use crate::base::atomic::{back_off, fence_after_swap};

impl<'t> Owned<'t> {
    /// Makes the slot pending for a key, and returns the word that it will have when it is live.
    #[inline(always)]
    fn begin(&self, fingerprint: u64, contents: Contents) -> u128 {
        // Release: a reader who sees these also sees that the old generation has ended.
        self.slot.fingerprint.store(fingerprint, Release);
        self.slot.extra.store(contents.extra, Release);
        match self.is_fresh {
            true => self.slot.word.store(self.generation | PENDING),
            false => self.slot.replace(self.generation | PENDING),
        }
        self.generation | LIVE | contents.word
    }

    /// `None` if a rival has cancelled it.
    #[inline(always)]
    fn go_live(&self, word: u128) -> Option<Entry<'t>> {
        self.slot.word.compare_exchange(self.generation | PENDING, word).ok()?;
        Some(Entry { slot: self.slot, index: self.index, word })
    }
}

impl Table {
    /// Gives a slot to a key that was not found, or returns its entry if it has one by now.
    /// `prepare` fills in whatever else is kept for a slot of that number; no other thread can see
    /// the key until it returns. `None` if memory is short and no slot can be freed.
    #[inline(always)]
    pub(crate) fn insert(
        &self,
        fingerprint: u64,
        policy: &impl EvictionPolicy,
        prepare: impl FnOnce(usize) -> Contents,
    ) -> Option<Entry<'_>> {
        // Nothing may be taken by a process that could not then put it in the index.
        let growth = self.growth();
        let index = self.index(growth.level)?;
        if growth.is_filling {
            self.index(growth.level + 1)?;
        }
        let entry = match self.make_room(fingerprint, policy) {
            Room::Made(owned) => {
                let live = owned.begin(fingerprint, prepare(owned.index));
                // The usual case of `publish`: one index, which has nothing like this key.
                let is_alone =
                    !growth.is_filling && index.add_only_entry(fingerprint, owned.index) && {
                        fence_after_swap();
                        self.header().growth.load(Acquire) == growth.pack()
                    };
                is_alone
                    .then(|| owned.go_live(live))
                    .flatten()
                    .or_else(|| self.contend(&owned, fingerprint, live))
            }
            Room::Needless(entry) => Some(entry),
            Room::None => None,
        };
        if entry.is_none() {
            self.header().evictions.fetch_add(1, Relaxed);
        }
        entry
    }

    /// Makes a slot that has been pending live with this word, or returns the rival that wins.
    #[inline(never)]
    fn contend<'t>(&'t self, owned: &Owned<'t>, fingerprint: u64, live: u128) -> Option<Entry<'t>> {
        let Owned { slot, index, generation, .. } = *owned;
        let mut failures = 0;
        loop {
            let rival = self.publish(fingerprint, index);
            if let Some(None) = rival
                && let Some(entry) = owned.go_live(live)
            {
                return Some(entry);
            }
            slot.replace(generation);
            self.unpublish(fingerprint, index);
            // Two inserts can cancel each other, so they pause for different times.
            back_off(failures + index as u32 % 2);
            failures += 1;
            let winner = rival.map(|rival| rival.or_else(|| self.find(fingerprint)));
            if !matches!(winner, Some(None)) {
                slot.replace(generation | SPARE);
                return winner.flatten();
            }
            slot.replace(generation | PENDING);
        }
    }

    /// Puts a pending slot in the indexes, cancels any other that is pending for the key, and
    /// returns the one that is live if there is one. `None` if an index is out of reach.
    fn publish(&self, fingerprint: u64, own: usize) -> Option<Option<Entry<'_>>> {
        let mut levels = self.growth().levels();
        let mut next = levels.start;
        while next < levels.end {
            if !self.index(next)?.add(fingerprint, own) {
                return None;
            }
            // Of two inserts, and of an insert and the filler of an index, one sees the other.
            fence_after_swap();
            levels = self.growth().levels();
            next = levels.start.max(next + 1);
        }
        for level in levels {
            let settle = |other| (other != own).then(|| self.settle_rival(other, fingerprint))?;
            if let Some(live) = self.index(level)?.search(fingerprint, settle) {
                return Some(Some(live));
            }
        }
        Some(None)
    }

    #[cold]
    fn settle_rival(&self, index: usize, fingerprint: u64) -> Option<Entry<'_>> {
        let slot = self.slot(index)?;
        let word = slot.word.load();
        if word & (LIVE | PENDING) == PENDING && slot.fingerprint.load(Acquire) == fingerprint {
            // If this fails, it has gone live or been cancelled by another.
            let _ = slot.word.compare_exchange(word, word & !PENDING);
        }
        self.entry_of(index, fingerprint)
    }
}
