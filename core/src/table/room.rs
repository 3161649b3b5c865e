//! Finding a slot for a new key: a fresh one, a lapsed key's, or the least valuable live key's.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::layout::SAMPLE;
use super::{Entry, GENERATION, GENERATION_BITS, Table, generation};
use crate::clock::{MILLISECOND, Micros};
use crate::primitives::yield_now;

pub(super) const SPARE: u128 = 1 << GENERATION_BITS;

/// Slots examined when a full sample has just found no lapsed key.
const CROWDED_SAMPLE: usize = 8;
const CROWDED_FOR: Micros = 10 * MILLISECOND;

/// Failed evictions before an insert takes a slot from the reserve.
const PATIENCE: u32 = if cfg!(tidegate_loom) { 0 } else { 16 };

/// What evicting a key would lose, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Worth {
    /// Lapsed so long ago that its slot is reused even while there is room, to keep memory small.
    Idle,
    Lapsed,
    Used(u64),
    Refused(u64),
}

/// What the table needs to know about the states that it holds.
pub(crate) trait Tenant {
    fn now(&self) -> Micros;

    /// `state` was loaded after `now` was read, and may be newer.
    fn worth(&self, state: u128, now: Micros) -> Worth;

    fn evicted(&self, _state: u128) {}
}

/// A slot that no chain leads to, with its even generation.
pub(super) struct Owned {
    pub index: usize,
    pub generation: u32,
}

#[derive(Clone, Copy)]
struct Candidate {
    worth: Worth,
    index: usize,
    word: u128,
}

impl Table {
    /// Returns the key's entry instead if another thread inserts it before a live key must go.
    pub(super) fn make_room(
        &self,
        fingerprint: u64,
        tenant: &impl Tenant,
    ) -> Result<Owned, Entry<'_>> {
        let mut dice = fastrand::Rng::with_seed(fingerprint);
        let mut failures = 0;
        loop {
            let (len, now) = (self.len(), tenant.now());
            let victim = if len < self.layout.full {
                let sampled = (len > 0).then(|| self.appraise(dice.usize(..len), tenant, now));
                sampled.flatten().filter(|victim| victim.worth == Worth::Idle)
            } else if self.layout.full <= SAMPLE {
                self.search(len, dice.usize(..len), tenant, now)
            } else {
                self.sample(len, &mut dice, tenant, now)
            };
            if victim.is_some_and(|victim| victim.worth > Worth::Lapsed)
                && let Some((_, entry)) = self.locate(fingerprint)
            {
                return Err(entry);
            }
            if let Some(owned) = victim.and_then(|victim| self.evict(victim, tenant)) {
                return Ok(owned);
            }
            // The slots that would make room may be in the hands of stopped threads.
            failures += 1;
            let stuck = len >= self.layout.full && failures > PATIENCE;
            if let Some(owned) =
                self.allocate(if stuck { self.slots.len() } else { self.layout.full })
            {
                return Ok(owned);
            }
            if stuck {
                yield_now();
            }
        }
    }

    fn allocate(&self, up_to: usize) -> Option<Owned> {
        let header = self.header();
        let next = |taken: u64| (taken < up_to as u64).then(|| taken + 1);
        let index = header.counters.allocated.fetch_update(Relaxed, Relaxed, next).ok()? as usize;
        let open = self.open_tier();
        if index > open.len() / 2
            && let Some(larger) = self.layout.tiers.iter().find(|tier| **tier > open)
        {
            header.open_tier.fetch_max(larger.0, Relaxed);
        }
        Some(Owned { index, generation: 0 })
    }

    /// Examines every slot of a small table. Slots that other inserts hold are not keys yet, so
    /// they are neither victims nor a reason to evict one.
    fn search(
        &self,
        len: usize,
        start: usize,
        tenant: &impl Tenant,
        now: Micros,
    ) -> Option<Candidate> {
        let (mut best, mut live) = (None::<Candidate>, 0);
        for index in (start..len).chain(0..start) {
            let Some(found) = self.appraise(index, tenant, now) else { continue };
            let is_linked = || {
                let entry = self.find(self.slots[index].fingerprint.load(Acquire));
                entry.is_some_and(|entry| entry.index == index)
            };
            if generation(found.word) % 2 == 1 && !is_linked() {
                continue;
            }
            if found.worth <= Worth::Lapsed {
                return Some(found);
            }
            live += 1;
            best = best.into_iter().chain([found]).min_by_key(|candidate| candidate.worth);
        }
        best.filter(|_| live >= self.layout.full)
    }

    fn sample(
        &self,
        len: usize,
        dice: &mut fastrand::Rng,
        tenant: &impl Tenant,
        now: Micros,
    ) -> Option<Candidate> {
        let crowded_until = &self.header().counters.crowded_until;
        let crowded = now < crowded_until.load(Relaxed);
        let mut best: Option<Candidate> = None;
        for examined in 1..=SAMPLE {
            let found = self.appraise(dice.usize(..len), tenant, now);
            best = best.into_iter().chain(found).min_by_key(|candidate| candidate.worth);
            match best.map(|best| best.worth) {
                Some(Worth::Idle | Worth::Lapsed) => return best,
                Some(Worth::Used(_)) if crowded && examined >= CROWDED_SAMPLE => return best,
                _ => {}
            }
        }
        crowded_until.store(now + CROWDED_FOR, Relaxed);
        best
    }

    fn appraise(&self, index: usize, tenant: &impl Tenant, now: Micros) -> Option<Candidate> {
        let word = self.slots[index].word.load();
        let worth = match generation(word) % 2 {
            1 => tenant.worth(word & !GENERATION, now),
            _ if word & SPARE != 0 => Worth::Idle,
            _ => return None,
        };
        Some(Candidate { worth, index, word })
    }

    fn evict(&self, victim: Candidate, tenant: &impl Tenant) -> Option<Owned> {
        let Candidate { worth, index, word } = victim;
        let slot = &self.slots[index];
        if generation(word).is_multiple_of(2) {
            slot.word.compare_exchange(word, word & GENERATION).ok()?;
            return Some(Owned { index, generation: generation(word) });
        }
        // A live slot that is in no chain yet still belongs to the thread that is inserting it.
        let fingerprint = slot.fingerprint.load(Acquire);
        let (tier, linked) = self.locate(fingerprint)?;
        // If this thread was held up, a key written since then can look lapsed by the old time.
        let unchanged = linked.index == index && linked.word == word;
        let state = word & !GENERATION;
        if !unchanged || tenant.worth(state, tenant.now()) > worth.max(Worth::Lapsed) {
            return None;
        }
        let ended = word.wrapping_add(1) & GENERATION;
        slot.word.compare_exchange(word, ended).ok()?;
        if worth > Worth::Lapsed {
            self.header().counters.evictions.fetch_add(1, Relaxed);
            tenant.evicted(state);
        }
        self.walk(tier.head(fingerprint), None);
        Some(Owned { index, generation: generation(ended) })
    }

    pub(super) fn leave_spare(&self, index: usize, live_generation: u32) {
        self.slots[index].replace(u128::from(live_generation + 1) & GENERATION | SPARE);
    }
}
