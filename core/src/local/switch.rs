//! Moving a key to another rate, with what it has used.
//!
//! That is one swap, except for a bucket with a store. Its level and its limit must change
//! together, and do not fit one word beside its unsent cost. So a thread first claims the slot with
//! a flag, then writes the new limit to the half of the extra word that is not in use, then swaps
//! in the new level and flips the halves. Meanwhile other threads go on checking at the old limit,
//! so one that stops with the claim holds nobody up. A claimed slot is not evicted, or the write
//! could land on the next key's limit. A forked child drops the claims that it inherits. In a
//! host's table, the leader drops those that outlast a process's death by a second.
//!
//! A reader's swap or second load shows that the limit it read belongs to the word, unless the key
//! went through three limits and back to the same word in one tick while the reader stopped twice.

use super::rate_table::{Applied, HIGH_HALF, OWN, RateTable, SWITCHING};
use crate::limit::quota::Quota;
use crate::limit::state::State;
use crate::table::slot::{Entry, Swap};

impl RateTable {
    /// `None` if another thread is moving the key.
    #[cold]
    pub(super) fn switch(&self, entry: &mut Entry, applied: Applied) -> Option<Swap> {
        let (quota, flags) = (applied.quota, entry.flags() & !OWN | applied.flag());
        let moved = |entry: &Entry| self.moved(entry, quota);
        if !(self.is_bucket() && self.is_synced()) {
            let state = moved(entry);
            entry.set_extra(quota.0);
            return Some(entry.swap_with_flags(state, flags));
        }
        if Self::refill_of(entry, true) == quota.refill() {
            return Some(entry.swap_with_flags(entry.state(), flags));
        }
        if entry.flags() & SWITCHING != 0 {
            return None;
        }
        let claim = entry.swap_with_flags(entry.state(), entry.flags() | SWITCHING);
        if claim != Swap::Done {
            return Some(claim);
        }
        let (old, new) = (u64::from(Self::refill_of(entry, true)), u64::from(quota.refill()));
        entry.set_extra(if flags & HIGH_HALF == 0 { new << 32 | old } else { old << 32 | new });
        loop {
            let flags = (entry.flags() & !(OWN | SWITCHING) | applied.flag()) ^ HIGH_HALF;
            match entry.swap_with_flags(moved(entry), flags) {
                Swap::Changed => {}
                outcome => return Some(outcome),
            }
        }
    }

    /// The state that a key has once it is under `quota`.
    fn moved(&self, entry: &Entry, quota: Quota) -> State {
        let (former, stamp) = (self.quota_of(entry), self.stamp(quota));
        // What a fast rate drains while the coarse clock trails, a slow one can take minutes over.
        let slows = self.is_bucket() && quota.refill() < former.refill();
        let now = stamp.max(if slows { self.clock.now() } else { self.stamp(former) });
        let from = self.rule_as(self.shape(), former, now);
        let at = if self.is_bucket() && from.used(entry.state()) == 0 { stamp } else { now };
        self.rule_as(self.shape(), quota, at).adopt(entry.state(), &from)
    }

    /// Tries [`Self::switch`] until the key is under this rate, gone, or in another's hands.
    pub(super) fn settle_under(&self, entry: &mut Entry, applied: Applied) {
        while !Self::is_applied(self.shape(), entry, applied)
            && self.switch(entry, applied) == Some(Swap::Changed)
        {}
    }

    /// Changes the rate of checks that bring none. Keys under that rate move now, so that a bucket
    /// which is not checked for a while drains at the new one.
    pub(crate) fn set_quota(&self, quota: Quota) {
        let former = self.replace_base(quota);
        let basis = |quota: Quota| match self.is_bucket() {
            true => quota.refill(),
            false => quota.billing_day().into(),
        };
        if basis(former) == basis(quota) {
            return;
        }
        let remote = self.feed.as_ref().map(|feed| &feed.remote_usage);
        for mut entry in remote.into_iter().chain([&self.table]).flat_map(|it| it.entries()) {
            // Read first: a write would copy a page that a forked child still shares.
            let is_in_use = || self.rule_of(&entry, self.clock.coarse()).used(entry.state()) > 0;
            let mut is_due = is_in_use();
            while is_due && entry.flags() & OWN == 0 {
                is_due = self.switch(&mut entry, self.applied(None)) == Some(Swap::Changed);
            }
        }
    }

    /// Drops a claim whose thread is gone.
    pub(super) fn release_claim(entry: &mut Entry) {
        if entry.flags() & SWITCHING != 0 {
            entry.swap_with_flags(entry.state(), entry.flags() & !SWITCHING);
        }
    }
}
