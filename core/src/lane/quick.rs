//! First attempts at the commonest check: a cost of 1, a known key, the coarse clock, one swap.
//!
//! Each answers as [`Lane::decide`] would, or returns `None` with nothing changed. With `SHARED`,
//! the caller has seen that the store is healthy.
//!
//! The clock is read before the state, which is faster, so a thread that is held up can pair a
//! newer state with an older time. It refuses only a [`FULL`] state: if that is newer, a cost of 1
//! was rightly refused while this check was under way.

use std::sync::atomic::Ordering::Relaxed;

use super::{Kind, Lane};
use crate::algorithm::{Estimate, FULL, REFUSED, Rule, State, unsent_field};
use crate::clock::Micros;
use crate::primitives::back_off;
use crate::table::{Entry, Swap};

impl Lane {
    /// Whether [`Self::quick_bucket`] may be given the system's clock. It never changes.
    pub(crate) fn is_plain_bucket(&self) -> bool {
        self.is_bucket() && self.clock.manual().is_none() && self.clock.now() < Estimate::HORIZON
    }

    #[inline(always)]
    pub(crate) fn quick<const BUCKET: bool, const SHARED: bool>(&self, key: &[u8]) -> Option<bool> {
        if !BUCKET {
            return self.quick_window::<SHARED>(key);
        }
        let clock = || Some(self.clock.coarse()).filter(|now| *now < Estimate::HORIZON);
        self.quick_bucket::<SHARED>(key, clock)
    }

    #[inline(always)]
    pub(crate) fn quick_bucket<const SHARED: bool>(
        &self,
        key: &[u8],
        clock: impl Fn() -> Option<Micros>,
    ) -> Option<bool> {
        let version = self.drain_version();
        // The clock is cheapest first, with little to keep across the call. The longer check of a
        // shared lane gains more by reading it while the chain's head is fetched.
        let early = if SHARED { 0 } else { clock()? };
        let fingerprint = self.table.fingerprint(key);
        let head = self.table.begin_glimpse(fingerprint);
        let now = if SHARED { clock()? } else { early };
        self.estimate::<SHARED>(self.table.glimpse_from(head, fingerprint)?, version, now)
    }

    #[inline(always)]
    fn quick_window<const SHARED: bool>(&self, key: &[u8]) -> Option<bool> {
        self.trusts_coarse_clock.load(Relaxed).then_some(())?;
        let now = self.clock.coarse();
        let mut entry = self.table.glimpse(self.table.fingerprint(key))?;
        let Rule::Window(window) = self.rule_as(Kind { bucket: false, shared: SHARED }, now) else {
            return None;
        };
        let steps = if SHARED { self.outbox().signals.steps() } else { 0 };
        if let Some((charged, is_urgent)) = window.admit_in_place(entry.state(), steps) {
            won(entry.swap(charged))?;
            if SHARED {
                self.tell_store(entry.index(), is_urgent);
            }
            return Some(true);
        }
        // No swap will vouch for a refusal, so it needs both halves from one moment.
        if entry.state() & FULL == 0 || matches!(entry.reload(), Swap::Evicted) {
            return None;
        }
        let state = entry.state();
        if state & FULL == 0 || window.fits(state, 1) || !window.is_settled(state, 1, false) {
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
        if state & FULL != 0 {
            let estimate = Estimate(self.estimate_for_refusing.load(Relaxed));
            estimate.surely_refuses(state, drain, now).then_some(())?;
            if SHARED {
                self.note_refusal(entry.index());
            }
            return Some(false);
        }
        if SHARED && unsent_field(state) == u32::MAX {
            return None;
        }
        let estimate = Estimate(self.estimate_for_admitting.load(Relaxed));
        // The table's own bits ride along, which saves taking them out and putting them back.
        let (charged, room) = estimate.admit(entry.word() & !REFUSED, self.unit, drain, now)?;
        won(entry.swap_word(charged))?;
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
fn won(swap: Swap) -> Option<()> {
    let Swap::Done = swap else {
        back_off(3);
        return None;
    };
    Some(())
}
