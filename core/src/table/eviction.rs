//! Finding a slot for a new key: an idle key's, a fresh one, a lapsed key's, or last of all that of
//! the least valuable key among those that came when the table was full.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::growth::SEARCHED;
use super::map::Table;
use super::slot::{ESTABLISHED, Entry, GENERATION, LIVE, SPARE, Slot};
use crate::base::atomic::yield_now;
use crate::base::clock::{MILLISECOND, Micros, SECOND};

/// How many protected slots to examine for a lapsed key: normally, and for `CROWDED_FOR` after a
/// search has found none.
const SAMPLE: usize = 256;
const CROWDED_SAMPLE: usize = 4;
const CROWDED_FOR: Micros = 10 * MILLISECOND;

/// Competing slots examined for a victim: at least, and at most while all are being refused.
const VICTIMS: Range<usize> = 8..32;

/// A table that has had room for this long counts as filling anew when it is next full.
const LULL: Micros = SECOND;

/// One insert in so many looks for an idle key at the *hand*, a cursor that goes round the slots.
/// If it finds none, it moves the hand on by `HAND_STRIDE`.
const LOOK_EVERY: u64 = if cfg!(tidegate_loom) { 1 } else { 8 };
const HAND_STRIDE: u64 = 2 * LOOK_EVERY + 1;
const FOUND_IDLE: u64 = 1 << 32;

/// Failures before an insert takes an emergency slot, and before it gives up.
const FAILURES_BEFORE_EMERGENCY: u32 = if cfg!(tidegate_loom) { 0 } else { 16 };
const MAX_FAILURES: u32 = 256;

/// What evicting a key would lose, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum EvictionRank {
    /// Lapsed so long ago that its slot is reused even while there is room, to keep memory small.
    Idle,
    Lapsed,
    /// A live key. Evicting it loses less if the store has all its cost.
    Used {
        is_unsent: bool,
        used: u64,
    },
    Refused(u64),
    Established,
    /// It must not be evicted now.
    Pinned,
}

/// What the table needs to know about the states that it holds.
pub(crate) trait EvictionPolicy {
    fn now(&self) -> Micros;

    /// The entry was loaded after `now` was read, and may be newer.
    fn rank(&self, entry: &Entry, now: Micros) -> EvictionRank;

    /// A live key has gone. Its slot is as the entry shows it.
    fn evicted(&self, _entry: &Entry) {}

    /// Finds memory for whatever else is kept for this many slots.
    fn reserve(&self, _slots: usize) -> bool {
        true
    }
}

/// A slot that this thread alone has, and that is in no index.
pub(super) struct Owned<'t> {
    pub slot: &'t Slot,
    pub index: usize,
    pub generation: u128,
    pub is_fresh: bool,
}

pub(super) enum Room<'t> {
    Made(Owned<'t>),
    /// Another thread inserted the key before a live one had to go.
    Needless(Entry<'t>),
    None,
}

#[derive(Clone, Copy)]
struct Candidate<'t> {
    rank: EvictionRank,
    entry: Entry<'t>,
}

impl Candidate<'_> {
    fn is_free(&self) -> bool {
        self.rank <= EvictionRank::Lapsed
    }
}

impl Table {
    #[inline(always)]
    pub(super) fn make_room(&self, fingerprint: u64, policy: &impl EvictionPolicy) -> Room<'_> {
        let hand = self.header().hand.load(Relaxed);
        let looks = hand & FOUND_IDLE != 0 || fingerprint.is_multiple_of(LOOK_EVERY);
        let idle = if looks { self.reuse_idle(hand as u32 as usize, policy) } else { None };
        match idle.or_else(|| self.fresh(self.allocate_quickly()?)) {
            Some(owned) => Room::Made(owned),
            None => self.make_room_slowly(fingerprint, policy),
        }
    }

    /// The hand moves faster than slots are added, so it keeps coming round. Where it finds an idle
    /// key, every insert looks until the run of them ends.
    #[inline(never)]
    fn reuse_idle(&self, hand: usize, policy: &impl EvictionPolicy) -> Option<Owned<'_>> {
        let len = self.len().min(self.bounds().protected);
        let index = hand.checked_rem(len)?;
        let idle = self
            .candidate_at(index, policy, policy.now())
            .filter(|it| it.rank == EvictionRank::Idle);
        let next = if idle.is_some() {
            (index as u64 + 1) | FOUND_IDLE
        } else {
            index as u64 + HAND_STRIDE
        };
        self.header().hand.store(next, Relaxed);
        self.evict(idle?, policy)
    }

    #[inline(never)]
    fn make_room_slowly(&self, fingerprint: u64, policy: &impl EvictionPolicy) -> Room<'_> {
        let reserve = |slots| !self.is_crowded(policy.now()) && policy.reserve(slots);
        let fresh =
            self.allocate(|bounds| bounds.protected, reserve).and_then(|index| self.fresh(index));
        fresh.map_or_else(|| self.make_room_when_full(fingerprint, policy), Room::Made)
    }

    #[inline(always)]
    fn fresh(&self, index: usize) -> Option<Owned<'_>> {
        Some(Owned { slot: self.slot(index)?, index, generation: 0, is_fresh: true })
    }

    fn is_crowded(&self, now: Micros) -> bool {
        (now + 1..=now + 2 * CROWDED_FOR).contains(&self.header().crowded_until.load(Relaxed))
    }

    #[cold]
    fn make_room_when_full(&self, fingerprint: u64, policy: &impl EvictionPolicy) -> Room<'_> {
        let mut rng = fastrand::Rng::with_seed(fingerprint);
        for failures in 0..MAX_FAILURES {
            let (now, bounds) = (policy.now(), self.bounds());
            let reserve = |slots| !self.is_crowded(now) && policy.reserve(slots);
            let protected = 0..bounds.protected.min(self.len());
            if let Some(lapsed) = self.find_lapsed(protected.clone(), &mut rng, policy, now) {
                match self.evict(lapsed, policy) {
                    Some(owned) => return Room::Made(owned),
                    None => continue,
                }
            }
            let victim = self
                .review_competing_slots(protected.end..bounds.full, policy, now)
                .or_else(|| self.find_victim(protected.end..self.len(), &mut rng, policy, now));
            // Search after choosing the victim, which could otherwise be this very key.
            if let Some(entry) = self.find(fingerprint) {
                return Room::Needless(entry);
            }
            let fresh = self.allocate(|bounds| bounds.full, reserve);
            let owned = fresh.and_then(|index| self.fresh(index)).or_else(|| {
                let may_go = |it: &Candidate| it.is_free() || self.is_full_of_keys(policy, now);
                self.evict(victim.filter(may_go)?, policy)
            });
            // The slots that would make room may be in the hands of stopped threads.
            let is_stuck = failures >= FAILURES_BEFORE_EMERGENCY;
            let emergency = || self.allocate(|bounds| bounds.end, |slots| policy.reserve(slots));
            if let Some(owned) = owned.or_else(|| self.fresh(is_stuck.then(emergency)??)) {
                return Room::Made(owned);
            }
            if is_stuck {
                yield_now();
            }
        }
        Room::None
    }

    fn find_lapsed(
        &self,
        slots: Range<usize>,
        rng: &mut fastrand::Rng,
        policy: &impl EvictionPolicy,
        now: Micros,
    ) -> Option<Candidate<'_>> {
        let lapsed = |index| self.candidate_at(index, policy, now).filter(Candidate::is_free);
        if slots.len() <= SEARCHED {
            return slots.into_iter().find_map(lapsed);
        }
        let is_crowded = self.is_crowded(now);
        let sample = if is_crowded { CROWDED_SAMPLE } else { SAMPLE };
        let found = (0..sample).find_map(|_| lapsed(rng.usize(slots.clone())));
        if found.is_none() && !is_crowded {
            self.header().crowded_until.store(now + CROWDED_FOR, Relaxed);
        }
        found
    }

    /// A key that came in one flood keeps its competing slot, and the next flood must not take it.
    /// So when the table fills anew, inserts go through those slots in order: they take the free
    /// ones and establish the rest. If most are live that would leave new keys too little room.
    fn review_competing_slots(
        &self,
        slots: Range<usize>,
        policy: &impl EvictionPolicy,
        now: Micros,
    ) -> Option<Candidate<'_>> {
        let (header, len) = (self.header(), self.len());
        let is_live = |index: &usize| {
            *index < len && self.candidate_at(*index, policy, now).is_some_and(|it| !it.is_free())
        };
        let has_room = || {
            let sample = slots.clone().step_by(1 + slots.len() / SAMPLE);
            4 * sample.clone().filter(is_live).count() < 3 * sample.len()
        };
        let last_full = header.last_full.load(Relaxed);
        if last_full != now {
            header.last_full.store(now, Relaxed);
            if now.abs_diff(last_full) >= LULL && has_room() {
                header.unreviewed.store(len as u64, Relaxed);
            }
        }
        let next =
            |end: u64| end.min(len as u64).checked_sub(1).filter(|it| *it >= slots.start as u64);
        for _ in 0..SAMPLE {
            let index = next(header.unreviewed.fetch_update(Relaxed, Relaxed, next).ok()?)?;
            match self.candidate_at(index as usize, policy, now) {
                Some(found) if found.is_free() => return Some(found),
                Some(mut found) => found.entry.establish(),
                None => {}
            }
        }
        None
    }

    fn find_victim(
        &self,
        slots: Range<usize>,
        rng: &mut fastrand::Rng,
        policy: &impl EvictionPolicy,
        now: Micros,
    ) -> Option<Candidate<'_>> {
        // Neighbours, which share cache lines. A few slots are all examined.
        let start = rng.usize(slots.start..=slots.end.max(slots.start));
        let least = if slots.len() <= VICTIMS.end { VICTIMS.end } else { VICTIMS.start };
        let mut best: Option<Candidate> = None;
        for (examined, index) in (1..=VICTIMS.end).zip((start..slots.end).chain(slots.start..start))
        {
            let found = self.candidate_at(index, policy, now);
            best = best.into_iter().chain(found).min_by_key(|candidate| candidate.rank);
            match best.map(|best| best.rank) {
                Some(EvictionRank::Idle | EvictionRank::Lapsed) => break,
                Some(EvictionRank::Used { .. }) if examined >= least => break,
                _ => {}
            }
        }
        best.filter(|best| best.rank != EvictionRank::Pinned)
    }

    /// In a small table, slots that other inserts hold could pass for a lack of room.
    fn is_full_of_keys(&self, policy: &impl EvictionPolicy, now: Micros) -> bool {
        let bounds = self.bounds();
        let found = (0..self.len()).filter_map(|index| self.candidate_at(index, policy, now));
        bounds.protected > SEARCHED
            || found.filter(|it| !it.is_free()).nth(bounds.full - 1).is_some()
    }

    #[inline]
    fn candidate_at(
        &self,
        index: usize,
        policy: &impl EvictionPolicy,
        now: Micros,
    ) -> Option<Candidate<'_>> {
        let slot = self.slot(index)?;
        let entry = Entry { slot, index, word: slot.word.load_halves() };
        let rank = match entry.word {
            word if word & LIVE != 0 => match policy.rank(&entry, now) {
                rank if word & ESTABLISHED != 0 && rank > EvictionRank::Lapsed => {
                    rank.max(EvictionRank::Established)
                }
                rank => rank,
            },
            word if word & SPARE != 0 => EvictionRank::Idle,
            _ => return None,
        };
        Some(Candidate { rank, entry })
    }

    fn evict<'t>(
        &'t self,
        victim: Candidate<'t>,
        policy: &impl EvictionPolicy,
    ) -> Option<Owned<'t>> {
        let Entry { slot, index, word } = victim.entry;
        let is_live = word & LIVE != 0;
        // If this thread was held up, a key written since then can look lapsed by the old time.
        let worst = victim.rank.max(EvictionRank::Lapsed);
        if is_live && policy.rank(&victim.entry, policy.now()) > worst {
            return None;
        }
        let generation = word.wrapping_add(word & LIVE) & GENERATION;
        slot.word.compare_exchange(word, generation).ok()?;
        if !victim.is_free() {
            self.header().evictions.fetch_add(1, Relaxed);
            policy.evicted(&victim.entry);
        }
        if is_live {
            self.unpublish(slot.fingerprint.load(Acquire), index);
        }
        Some(Owned { slot, index, generation, is_fresh: false })
    }

    /// Takes an owned slot out of the indexes.
    pub(super) fn unpublish(&self, fingerprint: u64, slot: usize) {
        let indexes = self.growth().levels().filter_map(|level| self.index(level));
        indexes.for_each(|index| index.remove(fingerprint, slot));
    }
}
