//! A slot, and the handle through which its key's state is read and swapped.
//!
//! The word, from the bottom: live (1 bit), generation (6), established (1), flags for the table's
//! user (4), state.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::memory::Atomics;
use crate::base::atomic::{AtomicU64, AtomicU128};

pub(super) const LIVE: u128 = 1;
pub(super) const GENERATION: u128 = 0x7e;
const IDENTITY: u128 = LIVE | GENERATION;

/// The key is in a competing slot, but was there before the table last filled.
pub(super) const ESTABLISHED: u128 = 0x80;

/// The bits that are the user's to set, and that a change of state leaves alone.
pub(crate) const FLAGS: u128 = 0xf00;
const STATE: u128 = !(IDENTITY | ESTABLISHED | FLAGS);

/// The states of a slot that is not live. With neither, it is owned.
pub(super) const PENDING: u128 = 1 << 12;
pub(super) const SPARE: u128 = 1 << 13;

#[derive(Default)]
#[repr(C, align(32))]
pub(super) struct Slot {
    pub word: AtomicU128,
    pub fingerprint: AtomicU64,
    /// A word for the table's user.
    pub extra: AtomicU64,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Slot {}

impl Slot {
    /// For the slot's owner. It swaps where a store would do, to acquire from a collector of dirty
    /// bits.
    pub(super) fn replace(&self, new: u128) {
        let mut word = self.word.load_halves();
        while let Err(newer) = self.word.compare_exchange(word, new) {
            word = newer;
        }
    }
}

/// What a new key starts with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Contents {
    /// The state and the flags.
    pub word: u128,
    pub extra: u64,
}

/// A key's slot, and the word last seen in it.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'t> {
    pub(super) slot: &'t Slot,
    pub(super) index: usize,
    pub(super) word: u128,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Swap {
    Done,
    /// The entry now holds the newer word.
    Changed,
    Evicted,
}

impl Swap {
    pub(crate) fn is_present(self) -> bool {
        self != Self::Evicted
    }
}

impl<'t> Entry<'t> {
    /// The entry, if `word` was loaded from the slot just now and the slot holds this key.
    #[inline(always)]
    pub(super) fn of(slot: &'t Slot, index: usize, word: u128, fingerprint: u64) -> Option<Self> {
        let is_the_key = word & LIVE != 0 && slot.fingerprint.load(Acquire) == fingerprint;
        is_the_key.then_some(Self { slot, index, word })
    }

    #[inline(always)]
    pub(crate) fn index(&self) -> usize {
        self.index
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> u128 {
        self.word & STATE
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> u128 {
        self.word & FLAGS
    }

    /// The slot's extra word. It belongs to the entry's word if a swap then succeeds, or
    /// [`Self::is_unchanged`] holds.
    #[inline(always)]
    pub(crate) fn extra(&self) -> u64 {
        self.slot.extra.load(Acquire)
    }

    /// The slot's fingerprint. It is this entry's if a later [`Self::reload`] finds that the key
    /// has not been evicted.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.slot.fingerprint.load(Acquire)
    }

    pub(crate) fn set_extra(&self, extra: u64) {
        self.slot.extra.store(extra, Release);
    }

    /// Confirms what was read from the slot, for a caller that will not swap it.
    #[inline(always)]
    pub(crate) fn is_unchanged(&self) -> bool {
        self.slot.word.load_low() == self.word as u64
    }

    #[inline(always)]
    pub(crate) fn swap(&mut self, state: u128) -> Swap {
        self.swap_word(state | self.word & !STATE)
    }

    pub(crate) fn swap_with_flags(&mut self, state: u128, flags: u128) -> Swap {
        self.swap_word(state | flags | self.word & !(STATE | FLAGS))
    }

    pub(super) fn establish(&mut self) {
        while self.swap_word(self.word | ESTABLISHED) == Swap::Changed {}
    }

    #[inline(always)]
    fn swap_word(&mut self, new: u128) -> Swap {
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
        if word & IDENTITY != self.word & IDENTITY {
            return Swap::Evicted;
        }
        self.word = word;
        Swap::Changed
    }

    /// Applies `change` until the state that it returns is stored. `None` if the key is evicted.
    pub(crate) fn update<T>(&mut self, mut change: impl FnMut(&Self) -> (u128, T)) -> Option<T> {
        loop {
            let (state, output) = change(self);
            match self.swap(state) {
                Swap::Done => return Some(output),
                Swap::Changed => {}
                Swap::Evicted => return None,
            }
        }
    }
}
