//! First attempts at the commonest check: a cost of 1, a known key, the coarse clock, one swap.
//!
//! Each answers as [`Lane::decide`] would, or returns `None` with nothing changed. With `SHARED`,
//! the caller has seen that the store is healthy.

use std::sync::atomic::Ordering::Relaxed;

use super::{Kind, Lane};
use crate::algorithm::{Bucket, Estimate, REFUSED, Rule, State};
use crate::clock::{Micros, coarse_monotonic};
use crate::primitives::back_off;
use crate::table::{Entry, SHORT_KEY, Swap};

impl Lane {
    /// Whether [`Self::quickest`] may be used. It never changes.
    pub(crate) fn suits_quickest(&self) -> bool {
        self.is_bucket() && self.clock.manual().is_none() && self.clock.now() < Estimate::HORIZON
    }

    /// [`Self::quick`] for a bucket, a short key and the system's clock, with no other call.
    #[inline(always)]
    pub(crate) fn quickest<const SHARED: bool>(&self, key: &[u8]) -> Option<bool> {
        if key.len() > SHORT_KEY {
            return None;
        }
        let version = self.drain_version();
        // The clock is cheapest first, with little to keep across the call. The longer check of a
        // shared lane gains more by reading it while the chain's head is fetched.
        let early = (!SHARED).then(coarse_monotonic);
        let fingerprint = self.table.fingerprint(key);
        let head = self.table.begin_glimpse(fingerprint)?;
        let now = early.unwrap_or_else(coarse_monotonic);
        self.estimate::<SHARED>(self.table.glimpse_from(head, fingerprint)?, version, now)
    }

    #[inline(always)]
    pub(crate) fn quick<const BUCKET: bool, const SHARED: bool>(&self, key: &[u8]) -> Option<bool> {
        if !self.trusts_coarse_clock.load(Relaxed) {
            return None;
        }
        let version = self.drain_version();
        let (now, fingerprint) = (self.clock.coarse(), self.table.fingerprint(key));
        let entry = self.table.glimpse(fingerprint).or_else(|| self.table.glance(fingerprint))?;
        if !BUCKET {
            return self.count::<SHARED>(entry, now);
        }
        self.estimate::<SHARED>(Some(entry).filter(|_| now < Estimate::HORIZON)?, version, now)
    }

    #[inline(always)]
    fn count<const SHARED: bool>(&self, mut entry: Entry, now: Micros) -> Option<bool> {
        let Rule::Window(window) = self.rule_as(Kind { bucket: false, shared: SHARED }, now) else {
            return None;
        };
        let steps = if SHARED { self.outbox().signals.steps() } else { 0 };
        if let Some((charged, is_urgent)) = window.admit_in_place(entry.state(), steps) {
            swap_once(&mut entry, charged)?;
            if SHARED {
                self.tell_store(entry.index(), is_urgent);
            }
            return Some(true);
        }
        // No swap will vouch for a refusal, so it needs both halves from one moment.
        if entry.state() & REFUSED == 0 || matches!(entry.reload(), Swap::Evicted) {
            return None;
        }
        let state = entry.state();
        if state & REFUSED == 0 || window.fits(state, 1) || !window.is_settled(state, 1, false) {
            return None;
        }
        if SHARED {
            self.note_refusal(entry.index());
        }
        Some(false)
    }

    /// A refusal goes by the state's high half alone, so the halves need not be from one moment.
    #[inline(always)]
    fn estimate<const SHARED: bool>(
        &self,
        mut entry: Entry,
        version: u64,
        now: Micros,
    ) -> Option<bool> {
        let (state, drain) = (entry.state(), self.drain_since(version)?);
        let estimate = Estimate(self.estimate.load(Relaxed));
        if state & REFUSED != 0 {
            estimate.surely_refuses(state, drain, now).then_some(())?;
            if SHARED {
                self.note_refusal(entry.index());
            }
            return Some(false);
        }
        // A refusal has allowed for the clock's lag, but an admission is stamped with it.
        self.trusts_coarse_clock.load(Relaxed).then_some(())?;
        let room = estimate.room_after(state, drain, now)?;
        // The estimate has judged the cost, so the burst plays no part.
        let charged = Bucket::new(drain, 0, self.window, now, SHARED).charge(state, 1);
        swap_once(&mut entry, charged)?;
        if SHARED {
            self.tell_store_of_bucket(entry.index(), charged, room);
        }
        Some(true)
    }

    /// Apart, so that nothing it needs is kept in memory across the swap.
    #[inline(never)]
    fn tell_store_of_bucket(&self, index: usize, state: State, room: u64) {
        let Some(outbox) = &self.outbox else { return };
        outbox.changed.mark(index);
        if !Estimate::is_short_of_step(state, room, outbox.signals.steps(), self.window) {
            self.hurry_if_due(index, state);
        }
    }

    #[cold]
    #[inline(never)]
    fn hurry_if_due(&self, index: usize, state: State) {
        let steps = self.outbox().signals.steps();
        self.tell_store(index, self.rule(self.clock.coarse()).unsent_reaches_step(state, steps));
    }
}

#[inline(always)]
fn swap_once(entry: &mut Entry, state: State) -> Option<()> {
    let Swap::Done = entry.swap(state) else {
        back_off(3);
        return None;
    };
    Some(())
}
