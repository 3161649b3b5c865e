//! A table of how many permits each key has out. A key that has any is never evicted.
//!
//! A state, from the top: the count (32 bits), a tally for [`shares`](super::shares) (32), the
//! millisecond at which the key came (32), and part of its fingerprint, so that two keys that use
//! one slot in turn do not pass through the same states.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::rate_table::require_lock_free_words;
use crate::base::clock::{Clock, MILLISECOND, Micros};
use crate::base::error::Error;
use crate::table::eviction::{EvictionPolicy, EvictionRank};
use crate::table::map::Table;
use crate::table::memory::Memory;
use crate::table::slot::{Contents, Entry, Swap};

pub(super) const ONE: u128 = 1 << 96;

/// A key with no permit out gives its slot to a new one once it has had it for this long.
const IDLE_AFTER_MS: u32 = 60_000;

/// A search for room that fails is long, so for this time new keys are refused without one.
const FULL_FOR: Micros = 100 * MILLISECOND;

pub(crate) struct Holders {
    pub(super) table: Table,
    pub(super) clock: Clock,
    full_until: AtomicU64,
}

/// A permit that has been counted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TakenPermit {
    pub slot: usize,
    /// With this one.
    pub held: u32,
}

#[inline(always)]
pub(super) fn count(state: u128) -> u32 {
    (state >> 96) as u32
}

pub(super) fn stamp(state: u128) -> u32 {
    (state >> 32) as u32
}

pub(super) fn milliseconds(time: Micros) -> u32 {
    (time / MILLISECOND) as u32
}

impl Holders {
    pub(crate) fn private(max_keys: usize, clock: Clock) -> Result<Self, Error> {
        require_lock_free_words()?;
        let table = Table::create(Memory::Private, max_keys)
            .map_err(|cause| Error::Store(format!("no memory for a table: {cause}")))?;
        Ok(Self::over(table, clock))
    }

    pub(super) fn over(table: Table, clock: Clock) -> Self {
        Self { table, clock, full_until: AtomicU64::new(0) }
    }

    /// `None` if the key has `limit` out, or is new and every slot has a key with permits out.
    #[inline(always)]
    pub(crate) fn take(&self, fingerprint: u64, limit: u32) -> Option<TakenPermit> {
        if let Some(mut entry) = self.table.guess(fingerprint)
            && count(entry.state()) < limit
            && entry.swap(entry.state() + ONE) == Swap::Done
        {
            return Some(TakenPermit { slot: entry.index(), held: count(entry.state()) });
        }
        self.take_slowly(fingerprint, limit)
    }

    #[inline(never)]
    fn take_slowly(&self, fingerprint: u64, limit: u32) -> Option<TakenPermit> {
        let take = |entry: &Entry| {
            (count(entry.state()) < limit).then(|| (entry.state() + ONE, entry.flags()))
        };
        let entry = self.change(fingerprint, Contents::default(), take)?;
        Some(TakenPermit { slot: entry.index(), held: count(entry.state()) })
    }

    /// Swaps in the state and flags that `change` gives, unless it gives none. A key that is not
    /// there starts with the flags and the extra word of `fresh`.
    pub(super) fn change(
        &self,
        fingerprint: u64,
        fresh: Contents,
        change: impl Fn(&Entry) -> Option<(u128, u128)>,
    ) -> Option<Entry<'_>> {
        loop {
            let mut entry =
                self.table.find(fingerprint).or_else(|| self.insert(fingerprint, fresh))?;
            loop {
                let (state, flags) = change(&entry)?;
                match entry.swap_with_flags(state, flags) {
                    Swap::Done => return Some(entry),
                    Swap::Changed => {}
                    Swap::Evicted => break,
                }
            }
        }
    }

    fn insert(&self, fingerprint: u64, fresh: Contents) -> Option<Entry<'_>> {
        let now = Some(self.now()).filter(|now| *now >= self.full_until.load(Relaxed))?;
        let came = u128::from(milliseconds(now)) << 32;
        let word = fresh.word | came | u128::from(fingerprint as u32 >> 12 << 12);
        let entry = self.table.insert(fingerprint, self, |_| Contents { word, ..fresh });
        if entry.is_none() {
            self.full_until.store(self.now() + FULL_FOR, Relaxed);
        }
        entry
    }

    #[inline(always)]
    pub(crate) fn give_back(&self, slot: usize) {
        if let Some(mut entry) = self.table.at_pinned(slot) {
            // Only a file that was written over has a count of zero here.
            entry.update(|entry| (entry.state().checked_sub(ONE).unwrap_or(entry.state()), ()));
        }
    }
}

impl EvictionPolicy for Holders {
    fn now(&self) -> Micros {
        self.clock.coarse()
    }

    fn rank(&self, entry: &Entry, now: Micros) -> EvictionRank {
        match entry.state() {
            state if count(state) > 0 => EvictionRank::Pinned,
            state if milliseconds(now).wrapping_sub(stamp(state)) > IDLE_AFTER_MS => {
                EvictionRank::Idle
            }
            _ => EvictionRank::Lapsed,
        }
    }
}
