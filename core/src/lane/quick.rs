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
    #[inline(always)]
    pub(crate) fn suits_quickest(&self, key: &[u8]) -> bool {
        key.len() < self.quickest_below.load(Relaxed) && key.len() <= SHORT_KEY
    }

    /// [`Self::quick`] for a bucket, a short key and the system's clock, with no other call.
    #[inline(always)]
    pub(crate) fn quickest<const SHARED: bool>(&self, key: &[u8]) -> Option<bool> {
        if !self.suits_quickest(key) {
            return None;
        }
        // The clock comes first, while there is little to keep across the call.
        let now = coarse_monotonic();
        self.estimate::<SHARED>(self.table.glimpse(self.table.fingerprint(key))?, now)
    }

    #[inline(always)]
    pub(crate) fn quick<const BUCKET: bool, const SHARED: bool>(&self, key: &[u8]) -> Option<bool> {
        if !self.trusts_coarse_clock.load(Relaxed) {
            return None;
        }
        let (now, fingerprint) = (self.clock.coarse(), self.table.fingerprint(key));
        let entry = self.table.glimpse(fingerprint).or_else(|| self.table.glance(fingerprint))?;
        if !BUCKET {
            return self.count::<SHARED>(entry, now);
        }
        self.estimate::<SHARED>(Some(entry).filter(|_| now < Estimate::HORIZON)?, now)
    }

    #[inline(always)]
    fn count<const SHARED: bool>(&self, mut entry: Entry, now: Micros) -> Option<bool> {
        let Rule::Window(window) = self.rule_as(Kind { bucket: false, shared: SHARED }, now) else {
            return None;
        };
        if let Some((charged, is_urgent)) =
            window.admit_in_place(entry.state(), self.steps::<SHARED>())
        {
            return self.admit::<SHARED>(entry, charged, is_urgent);
        }
        // No swap will vouch for a refusal, so it needs both halves from one moment.
        if entry.state() & REFUSED == 0 || matches!(entry.reload(), Swap::Evicted) {
            return None;
        }
        let state = entry.state();
        let refuses = !window.fits(state, 1) && window.is_settled(state, 1, false);
        (refuses && state & REFUSED != 0).then(|| self.refuse::<SHARED>(&entry))
    }

    #[inline(always)]
    fn steps<const SHARED: bool>(&self) -> u32 {
        self.outbox.as_ref().filter(|_| SHARED).map_or(0, |outbox| outbox.signals.steps())
    }

    /// A refusal goes by the state's high half alone, so the halves need not be from one moment.
    #[inline(always)]
    fn estimate<const SHARED: bool>(&self, entry: Entry, now: Micros) -> Option<bool> {
        let (state, drain) = (entry.state(), self.glimpse_drain()?);
        let estimate = Estimate(self.estimate.load(Relaxed));
        if state & REFUSED != 0 {
            return estimate
                .surely_refuses(state, drain, now)
                .then(|| self.refuse::<SHARED>(&entry));
        }
        if !estimate.surely_fits(state, drain, now) {
            return None;
        }
        let bucket = Bucket::new(drain, self.limits().1, self.window, now, SHARED);
        let charged = bucket.charge(state, 1);
        self.admit::<SHARED>(
            entry,
            charged,
            SHARED && bucket.unsent_reaches_step(charged, self.steps::<SHARED>()),
        )
    }

    #[inline(always)]
    fn admit<const SHARED: bool>(
        &self,
        mut entry: Entry,
        charged: State,
        is_urgent: bool,
    ) -> Option<bool> {
        let Swap::Done = entry.swap(charged) else {
            back_off(3);
            return None;
        };
        if SHARED {
            self.tell_store(&entry, is_urgent);
        }
        Some(true)
    }

    #[inline(always)]
    fn refuse<const SHARED: bool>(&self, entry: &Entry) -> bool {
        if SHARED {
            self.note_refusal(entry);
        }
        false
    }
}
