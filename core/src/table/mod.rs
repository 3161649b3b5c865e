//! A lock-free map from keyed fingerprints to 128-bit states, in bounded memory.
//!
//! Keys are sharded by fingerprint over many short chains of slots. Slots come from one array, in
//! order, so a table touches only as many pages as it has keys.
//!
//! # States of a slot
//! The low bits of a slot's word are its generation.
//! - *Owned* (even): one thread has it, fresh from the array or evicted, and only that thread
//!   writes the fingerprint. It stays in its chain until someone unlinks it.
//! - *Live* (odd): it holds a key. Once a link with that generation points to it, anyone may swap
//!   its state, or evict it by swapping in the next generation.
//! - *Spare* (even, with a flag): an insert lost its race and left it for the next.
//!
//! # Races
//! - *A check against slot reuse.* A reader loads a link, the fingerprint, then the word. The
//!   fingerprint changes only after the generation does, so a word with the link's generation
//!   belongs to that fingerprint. A swap compares the generation too. It would take a thread that
//!   stops while its one slot is reused a multiple of 1,024 times to defeat that.
//! - *Two inserts of one key.* An insert walks the chain, then swaps the head that it started
//!   from. Heads have versions, so the later insert fails and walks again.
//! - *Unlinking.* An evicted slot's `next` is sealed, then the link to it is swapped. Any walker
//!   does both, so nobody waits for the evicting thread. A walker rereads the link that it came by
//!   before it trusts what it read from a slot.
//! - *Growth.* Heads come in tiers, and keys never move. An insert seals the key's head in each
//!   earlier tier, after which the key cannot appear there.
//! - *Shortcuts.* The link that ends a chain may point at a key of an earlier tier, so that a
//!   glance at the open tier finds it. Careful walks stop there, so it decides nothing.
//!
//! A thread or process that dies at any instruction loses at most the one slot that it owns.

#[cfg(not(tidegate_loom))]
mod audit;
mod chain;
mod heads;
mod layout;
mod link;
mod marks;
mod memory;
mod room;

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rapidhash::v3::{RapidSecrets, rapidhash_v3_inline, rapidhash_v3_seeded};

pub(crate) use layout::{Layout, MAX_KEYS};
pub(crate) use marks::Marks;
pub(crate) use memory::{Memory, Zeroed};
pub(crate) use room::{Tenant, Worth};

use crate::Error;
use crate::primitives::AtomicU128;
use heads::Heads;
use layout::{Header, Slot, Tier};
use link::Link;

pub(crate) const GENERATION_BITS: u32 = 11;
const GENERATION: u128 = (1 << GENERATION_BITS) - 1;

/// Few chains are longer, and the careful walk finds what this misses.
const QUICK_STEPS: usize = 3;

/// Keys up to this long are hashed in a few instructions, with no call.
pub(crate) const SHORT_KEY: usize = 16;

#[inline(always)]
fn generation(word: u128) -> u32 {
    (word & GENERATION) as u32
}

pub(crate) struct Table {
    secrets: RapidSecrets,
    header: Zeroed<Header>,
    heads: Heads,
    slots: Zeroed<Slot>,
    layout: Layout,
}

/// A key's slot, and the state last seen in it.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'t> {
    slot: &'t Slot,
    index: usize,
    word: u128,
}

pub(crate) enum Swap {
    Done,
    /// The entry now holds the newer state.
    Changed,
    Evicted,
}

impl<'t> Entry<'t> {
    #[inline(always)]
    fn through(link: Link, slot: &'t Slot, word: u128) -> Option<Self> {
        (generation(word) == link.generation()).then_some(Self { slot, index: link.index(), word })
    }

    #[inline(always)]
    pub(crate) fn index(&self) -> usize {
        self.index
    }

    /// The low [`GENERATION_BITS`] are zero.
    #[inline(always)]
    pub(crate) fn state(&self) -> u128 {
        self.word & !GENERATION
    }

    /// The state with the slot's generation.
    #[inline(always)]
    pub(crate) fn word(&self) -> u128 {
        self.word
    }

    #[inline(always)]
    pub(crate) fn swap(&mut self, state: u128) -> Swap {
        self.swap_word(state | self.word & GENERATION)
    }

    #[inline(always)]
    pub(crate) fn swap_word(&mut self, new: u128) -> Swap {
        debug_assert_eq!(generation(new), generation(self.word));
        match self.slot.word.compare_exchange(self.word, new) {
            Ok(_) => {
                self.word = new;
                Swap::Done
            }
            Err(word) => self.follow(word),
        }
    }

    pub(crate) fn reload(&mut self) -> Swap {
        self.follow(self.slot.word.load())
    }

    #[inline(always)]
    fn follow(&mut self, word: u128) -> Swap {
        if generation(word) != generation(self.word) {
            return Swap::Evicted;
        }
        self.word = word;
        Swap::Changed
    }

    /// Applies `change` until its result is stored. `None` if the key is evicted first.
    pub(crate) fn update<T>(&mut self, mut change: impl FnMut(u128) -> (u128, T)) -> Option<T> {
        loop {
            let (state, output) = change(self.state());
            match self.swap(state) {
                Swap::Done => return Some(output),
                Swap::Changed => {}
                Swap::Evicted => return None,
            }
        }
    }
}

impl Table {
    /// Comes before any use of a table.
    pub(crate) fn require_lock_free_words() -> Result<(), Error> {
        let why = "Tidegate needs a 128-bit compare-and-swap, which this processor lacks";
        AtomicU128::is_lock_free().then_some(()).ok_or_else(|| Error::Invalid(why.into()))
    }

    /// A table for this process alone. `seed` keys the fingerprints and must be secret.
    pub(crate) fn private(max_keys: usize, seed: u64) -> Result<Self, Error> {
        Self::require_lock_free_words()?;
        let layout = Layout::new(max_keys);
        let memory = Memory::private(layout.bytes())?;
        Ok(Self::over(&memory, 0, layout, seed))
    }

    /// The table in `layout.bytes()` of `memory`, from a page-aligned `offset`.
    pub(crate) fn over(memory: &Memory, offset: usize, layout: Layout, seed: u64) -> Self {
        for (bytes, huge) in layout.regions() {
            memory.prefer_huge_pages(offset + bytes.start..offset + bytes.end, huge);
        }
        let heads = memory.array(offset + layout.heads_offset(), layout.heads);
        Self {
            secrets: RapidSecrets::seed(seed),
            header: memory.array(offset, 1),
            heads: Heads::new(heads, layout.tiers[layout.tiers.len() - 1]),
            slots: memory.array(offset + layout.slots_offset(), layout.slots),
            layout,
        }
    }

    /// The same in every build, given the seed.
    #[inline(always)]
    pub(crate) fn fingerprint(&self, key: &[u8]) -> u64 {
        // Marked, so that the lengths of IPv4 addresses run straight through with no jump.
        #[cold]
        fn is_rarer() {}
        if key.len() > SHORT_KEY {
            return self.fingerprint_long(key);
        }
        if key.len() < 8 {
            is_rarer();
            return rapidhash_v3_inline::<true, false, false>(key, &self.secrets);
        }
        rapidhash_v3_inline::<true, false, false>(key, &self.secrets)
    }

    #[inline(never)]
    fn fingerprint_long(&self, key: &[u8]) -> u64 {
        rapidhash_v3_seeded(key, &self.secrets)
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        self.header.first()
    }

    /// A word that everyone who maps the table sees.
    #[inline(always)]
    pub(crate) fn shared_word(&self) -> &AtomicU128 {
        &self.header().shared_word
    }

    /// One of the layout's tiers, whatever shared memory holds.
    fn open_tier(&self) -> Tier {
        // Relaxed: sealed heads, not this word, decide where a key may be.
        let (stored, tiers) = (Tier(self.header().open_tier.load(Relaxed)), &self.layout.tiers);
        *tiers.iter().rfind(|tier| **tier <= stored).unwrap_or(&tiers[0])
    }

    /// Finds most keys with no write and no retry. It can miss a key, but never mistakes one.
    #[inline(always)]
    pub(crate) fn glance(&self, fingerprint: u64) -> Option<Entry<'_>> {
        let (slot, link) = self.follow(self.begin_glimpse(fingerprint), fingerprint)?;
        Entry::through(link, slot, slot.word.load())
    }

    /// A cheaper [`Self::glance`]. Each half of the state is the key's, but they may be from
    /// different moments; if so, a swap fails.
    #[inline(always)]
    pub(crate) fn glimpse(&self, fingerprint: u64) -> Option<Entry<'_>> {
        self.glimpse_from(self.begin_glimpse(fingerprint), fingerprint)
    }

    /// The first of a glimpse's two cache misses, so that other work can go between them.
    #[inline(always)]
    pub(crate) fn begin_glimpse(&self, fingerprint: u64) -> Link {
        // Acquire, on links and the fingerprint: pairs with the releases in `insert`.
        Link(self.heads.guess(fingerprint).load(Acquire))
    }

    #[inline(always)]
    pub(crate) fn glimpse_from(&self, head: Link, fingerprint: u64) -> Option<Entry<'_>> {
        let (slot, link) = self.follow(head, fingerprint)?;
        // The generation is in the low half, and vouches only for what was read before it.
        let high = slot.word.load_high();
        Entry::through(link, slot, u128::from(high) << 64 | u128::from(slot.word.load_low()))
    }

    #[inline(always)]
    fn follow(&self, mut link: Link, fingerprint: u64) -> Option<(&Slot, Link)> {
        // Slot reuse can lead an unchecked walk in circles, so it is bounded.
        for _ in 0..QUICK_STEPS {
            let slot = self.slots.get(link.index())?;
            if slot.fingerprint.load(Acquire) == fingerprint {
                return Some((slot, link));
            }
            link = Link(slot.next.load(Acquire));
        }
        None
    }

    /// The key in this slot, if it holds one.
    pub(crate) fn at(&self, index: usize) -> Option<Entry<'_>> {
        let slot = self.slots.get(index)?;
        let word = slot.word.load();
        (generation(word) % 2 == 1).then_some(Entry { slot, index, word })
    }

    /// [`Self::at`] for the collector of [`Marks`]. It swaps a slot that holds no key, so that
    /// whoever puts one there sees the cleared mark.
    pub(crate) fn at_marked(&self, index: usize) -> Option<Entry<'_>> {
        let slot = self.slots.get(index)?;
        let mut word = slot.word.load();
        while generation(word).is_multiple_of(2) {
            word = slot.word.compare_exchange(word, word).err()?;
        }
        Some(Entry { slot, index, word })
    }

    /// The number of slots handed out. All keys are in the slots below it.
    pub(crate) fn len(&self) -> usize {
        (self.header().counters.allocated.load(Relaxed) as usize).min(self.slots.len())
    }

    /// The number of slots that could ever be handed out.
    pub(crate) fn slot_count(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.header().counters.evictions.load(Relaxed)
    }
}
