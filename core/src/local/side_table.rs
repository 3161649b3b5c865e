//! A table that a limiter keeps beside its counts, of subjects and not of keys.
//!
//! A subject is what an operator and a store know a key by. With a remote store that is its digest.
//! Otherwise it is its fingerprint, which a check has at hand, in the high half.

use std::sync::Arc;

use super::rate_table::RateTable;
use crate::base::clock::Clock;
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::fingerprint::Hasher;
use crate::base::region::Region;
use crate::limit::state::State;
use crate::table::eviction::EvictionPolicy;
use crate::table::map::Table;
use crate::table::memory::Memory;
use crate::table::slot::{Contents, Entry};

/// An entry that only adds to its subject's head.
const PART: u128 = 0x100;

/// A part whose number can be told from its state, so that a scan can read its subject.
const LISTED: u128 = 0x200;

/// The numbers of such parts have this bit.
pub(super) const LISTED_PARTS: u64 = 1 << 63;

/// Names a subject's first entry. Any other number names a further part.
pub(super) const HEAD: u64 = 0;

/// Their product is one, so [`scatter`] by one undoes it by the other.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
const GATHER: u64 = 0xf1de_83e1_9937_733d;

/// A listed part's subject can be a network's address. Those differ in few bits, and would crowd
/// into one run of the index.
#[inline(always)]
fn scatter(word: u64, by: u64) -> u64 {
    let fold = |word: u64| word ^ word >> 32;
    fold(fold(fold(word).wrapping_mul(by)).wrapping_mul(by))
}

pub(crate) struct SideTable {
    pub(super) table: Table,
    pub(crate) clock: Clock,
    hasher: Hasher,
    seed: u64,
    has_digests: bool,
}

impl SideTable {
    pub(super) fn private(
        beside: &RateTable,
        entries: usize,
        region: Option<&Arc<Region>>,
    ) -> Result<Self, Error> {
        let table = Table::create_aside(Memory::within(region), entries)
            .map_err(|_| Error::Invalid("cannot map memory for a limiter's table".into()))?;
        let has_digests = beside.is_synced();
        let this = Self::over(table, beside.seed, beside.clock.clone());
        Ok(Self { has_digests, hasher: beside.hasher, ..this })
    }

    pub(super) fn over(table: Table, seed: u64, clock: Clock) -> Self {
        Self { table, clock, hasher: Hasher::new(seed), seed, has_digests: false }
    }

    pub(crate) fn subject(&self, key: &[u8]) -> Digest {
        match self.has_digests {
            true => Digest::of(key),
            false => Digest(u128::from(self.hasher.fingerprint(key)) << 64),
        }
    }

    /// [`Self::subject`] from what a check of `table` has worked out already.
    #[inline(always)]
    pub(super) fn subject_in(&self, table: &RateTable, key: &[u8], fingerprint: u64) -> Digest {
        #[cold]
        fn afresh(side: &SideTable, key: &[u8]) -> Digest {
            side.subject(key)
        }
        let known = match &table.feed {
            None => (self.seed == table.seed).then_some(Digest(u128::from(fingerprint) << 64)),
            Some(feed) => table.table.guess(fingerprint).and_then(|entry| {
                Some(feed.digest(entry.index())).filter(|_| entry.is_unchanged())
            }),
        };
        known.unwrap_or_else(|| afresh(self, key))
    }

    /// Keyed, since clients can choose their digests' bits. A slot's extra word has `high`, so this
    /// can be undone.
    #[inline(always)]
    fn mask(&self, high: u64, part: u64) -> u64 {
        self.hasher.of_words(16, |at| if at == 0 { high } else { part })
    }

    #[inline(always)]
    fn place(&self, subject: Digest, part: u64) -> u64 {
        let masked = subject.0 as u64 ^ self.mask((subject.0 >> 64) as u64, part);
        if part < LISTED_PARTS { masked } else { scatter(masked, SCATTER) }
    }

    /// The entry's state, or zero if there is none.
    #[inline(always)]
    pub(super) fn get(&self, subject: Digest, part: u64) -> State {
        self.table.state_of(self.place(subject, part)).unwrap_or(0)
    }

    /// Changes an entry, and returns its slot and the state before. One that is missing has state
    /// zero, and is made unless it would keep that. `None` if there is no room.
    pub(super) fn update(
        &self,
        subject: Digest,
        part: u64,
        policy: &impl EvictionPolicy,
        change: impl Fn(State) -> State,
    ) -> Option<(usize, State)> {
        let place = self.place(subject, part);
        let word = match part {
            HEAD => 0,
            LISTED_PARTS.. => PART | LISTED,
            _ => PART,
        };
        // It starts empty, so another insert can take its slot before the change is in.
        loop {
            let mut entry = match self.table.find(place) {
                Some(entry) => entry,
                None if change(0) == 0 => return Some((0, 0)),
                None => {
                    let contents = Contents { word, extra: (subject.0 >> 64) as u64 };
                    self.table.insert(place, policy, |_| contents)?
                }
            };
            if let Some(former) = entry.update(|entry| (change(entry.state()), entry.state())) {
                return Some((entry.index(), former));
            }
        }
    }

    /// Empties every entry.
    pub(super) fn clear(&self) {
        // Only those that are not: a write would copy a page that a forked child still shares.
        for mut entry in self.table.entries().filter(|entry| entry.state() != 0) {
            entry.update(|_| (0, ()));
        }
    }

    pub(super) fn is_head(entry: &Entry) -> bool {
        entry.flags() & PART == 0
    }

    pub(super) fn is_listed(entry: &Entry) -> bool {
        entry.flags() & LISTED != 0
    }

    /// The subject and the state of the head in this slot, if it holds one.
    pub(super) fn head_at(&self, slot: usize) -> Option<(Digest, State)> {
        self.read(self.table.at(slot).filter(Self::is_head)?, |_| HEAD)
    }

    /// The same for a listed part that has been written, given how its state tells its number.
    pub(super) fn listed_at(
        &self,
        slot: usize,
        part_of: impl Fn(State) -> u64,
    ) -> Option<(Digest, State)> {
        self.read(self.table.at(slot).filter(Self::is_listed)?, part_of).filter(|it| it.1 != 0)
    }

    fn read(&self, mut entry: Entry, part_of: impl Fn(State) -> u64) -> Option<(Digest, State)> {
        let (high, place) = (entry.extra(), entry.fingerprint());
        entry.reload().is_present().then(|| {
            let part = part_of(entry.state());
            let masked = if part < LISTED_PARTS { place } else { scatter(place, GATHER) };
            let low = masked ^ self.mask(high, part);
            (Digest(u128::from(high) << 64 | u128::from(low)), entry.state())
        })
    }

    pub(super) fn heads(&self) -> impl Iterator<Item = (Digest, State)> {
        (0..self.table.len()).filter_map(|slot| self.head_at(slot))
    }
}

#[cfg(all(test, not(tidegate_loom)))]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::Limiter;

    #[test]
    fn neighbouring_networks_are_placed_far_apart() {
        let (_, settings) = Limiter::builder("1/day").check().unwrap();
        let side = SideTable::private(&settings.private_tables(None).unwrap().tables[0], 16, None);
        let side = side.unwrap();
        let place = |network: u128| side.place(Digest(0xffff << 32 | network << 8), LISTED_PARTS);
        for shift in [0, 16, 32, 48] {
            let bits: HashSet<_> = (0..1000).map(|it| (place(it) >> shift) as u16).collect();
            assert!(bits.len() > 900, "{} differ from bit {shift}", bits.len());
        }
    }
}
