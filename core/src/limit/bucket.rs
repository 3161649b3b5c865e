//! The token bucket.
//!
//! A key stores the *level* that `limit × time` must reach for its bucket to be empty, so its use
//! is the difference. Both count in parts of a cost: a cost of 1 is as many parts as the window has
//! microseconds, and `limit` parts drain each microsecond. Nothing is rounded. A level means
//! nothing without its limit. With no store to tell, the unsent field holds that; otherwise it is
//! kept beside the state.
//!
//! State, from the top: level (83 bits), unsent (32), refused, reserved. Levels are kept shifted
//! into that position. 83 bits last 60 years at the largest limit.

use std::hint::select_unpredictable;

use super::quota::Quota;
use super::state::{Merge, REFUSED, Receipt, Share, State, Unsent, Usage};
use crate::base::clock::{COARSE_LAG, Micros, SECOND};

const UNSENT_SHIFT: u32 = 13;
const UNSENT: u64 = (u32::MAX as u64) << UNSENT_SHIFT;
const LEVEL_SHIFT: u32 = UNSENT_SHIFT + 32;
const LEVEL: u128 = !0 << LEVEL_SHIFT;

/// Debt stops growing here, at eight of the largest bursts. `arithmetic.lua` has the same figure.
const MAX_USED: u64 = 1 << 35;

#[inline(always)]
fn field(state: State) -> u64 {
    (state as u64 & UNSENT) >> UNSENT_SHIFT
}

/// The parts that drain in a time below 2^51, in one multiplication.
#[inline(always)]
fn drained_in(time: Micros, limit: u32) -> u128 {
    u128::from(time << (LEVEL_SHIFT - 32)) * u128::from(u64::from(limit) << 32)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket {
    drained: u128,
    window: Micros,
    limit: u32,
    burst: u32,
    tracks_unsent: bool,
}

impl Bucket {
    #[inline(always)]
    pub(crate) fn new(quota: Quota, window: Micros, now: Micros, tracks_unsent: bool) -> Self {
        let (limit, burst) = (quota.refill(), quota.burst());
        Self { drained: drained_in(now, limit), window, limit, burst, tracks_unsent }
    }

    /// Whether a burst takes at least a second to drain, so that a tick of the coarse clock is too
    /// small a part of it to matter.
    #[inline(always)]
    pub(crate) fn drains_slowly(quota: Quota, window: Micros) -> bool {
        u128::from(quota.burst()) * u128::from(window)
            >= u128::from(u64::from(quota.refill()) * SECOND)
    }

    /// Whether a charge leaves so little in use that, if it all drained a tick early, the burst
    /// would grow by under 1%.
    #[inline(always)]
    pub(crate) fn stays_light(&self, state: State, cost: u64) -> bool {
        Self { burst: self.burst / 128, ..*self }.fits(state, cost)
    }

    /// The limit of a state that has no unsent cost to track.
    #[inline(always)]
    pub(crate) fn limit_of(state: State) -> u32 {
        field(state) as u32
    }

    /// A state with nothing in use and no unsent cost to track, which holds this limit.
    pub(crate) fn empty_at(limit: u32) -> State {
        u128::from(limit) << UNSENT_SHIFT
    }

    #[inline(always)]
    fn pack(&self, level: u128, unsent: u64) -> State {
        level | u128::from(if self.tracks_unsent { unsent } else { self.limit() } << UNSENT_SHIFT)
    }

    #[inline(always)]
    fn parts(&self, cost: u64) -> u128 {
        // Costs are below 2^38 and windows below 2^45, so the shift is done before widening.
        u128::from(cost << 26) * u128::from(self.window << (LEVEL_SHIFT - 26))
    }

    #[inline(always)]
    fn in_use(&self, state: State) -> u128 {
        self.level(state) - self.drained
    }

    /// The key's level, which for an empty bucket is what has drained. It does not branch, since no
    /// processor can predict which keys are empty.
    #[inline(always)]
    fn level(&self, state: State) -> u128 {
        select_unpredictable(state & LEVEL < self.drained, self.drained, state & LEVEL)
    }

    /// What must drain before `more` fits.
    #[inline(always)]
    fn excess(&self, state: State, more: u128) -> u128 {
        self.in_use(state).saturating_add(more).saturating_sub(self.parts(self.capacity()))
    }

    #[inline(always)]
    fn whole(&self, amount: u128) -> u64 {
        divide_up(amount >> LEVEL_SHIFT, self.window)
    }

    #[inline(always)]
    fn time_to_drain(&self, amount: u128) -> Micros {
        divide_up(amount >> LEVEL_SHIFT, self.limit.max(1).into())
    }

    #[inline(always)]
    fn add(&self, state: State, amount: u128, cost: u64) -> State {
        let field = state as u64 & UNSENT;
        let field =
            if self.tracks_unsent { (field + (cost << UNSENT_SHIFT)).min(UNSENT) } else { field };
        self.level(state).wrapping_add(amount) | u128::from(field)
    }

    #[inline(always)]
    pub(crate) fn limit(&self) -> u64 {
        self.limit.into()
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> u64 {
        self.burst.into()
    }

    #[inline(always)]
    pub(crate) fn length(&self) -> Micros {
        self.window
    }

    #[inline(always)]
    pub(crate) fn used(&self, state: State) -> u64 {
        self.whole(self.in_use(state))
    }

    #[inline(always)]
    fn highest_level_for(&self, cost: u64) -> u128 {
        self.drained.wrapping_add(self.parts(self.capacity().wrapping_sub(cost)))
    }

    #[inline(always)]
    pub(crate) fn fits(&self, state: State, cost: u64) -> bool {
        cost <= self.capacity() && state & LEVEL <= self.highest_level_for(cost)
    }

    #[inline(always)]
    pub(crate) fn charge(&self, state: State, cost: u64) -> State {
        self.add(state, self.parts(cost), cost)
    }

    /// Forgives the debt past [`MAX_USED`], which repeated unconditional charges could reach.
    pub(crate) fn cap_debt(&self, state: State) -> State {
        state - self.in_use(state).saturating_sub(self.parts(MAX_USED))
    }

    /// The same use, from now on draining at this rule's limit.
    pub(crate) fn adopt(&self, state: State, from: &Self) -> State {
        self.pack(self.drained.wrapping_add(from.in_use(state)), self.unsent(state))
            | state & REFUSED
    }

    #[inline(always)]
    pub(crate) fn is_settled(&self, state: State, cost: u64, fits: bool) -> bool {
        let lag = drained_in(COARSE_LAG, self.limit);
        fits || state & LEVEL > self.highest_level_for(cost).wrapping_add(lag)
    }

    /// Whether the use may be just over a whole number only because this rule's moment is behind
    /// that of the last write, which would take one off `remaining`. At faster rates `remaining`
    /// moves on within the lag anyway.
    #[inline(always)]
    pub(crate) fn rounds_on_lag(&self, state: State) -> bool {
        let lag = COARSE_LAG * self.limit();
        lag <= self.window / 32
            && u64::try_from(self.in_use(state) >> LEVEL_SHIFT)
                .ok()
                .is_none_or(|in_use| (1..=lag).contains(&(in_use % self.window)))
    }

    #[inline(always)]
    pub(crate) fn wait(&self, state: State, cost: u64) -> Micros {
        self.time_to_drain(self.excess(state, self.parts(cost)))
    }

    #[inline(always)]
    pub(crate) fn standing(&self, state: State, charged: u64) -> (u64, Micros) {
        let in_use = self.in_use(state) >> LEVEL_SHIFT;
        let used = divide_up(in_use, self.window);
        let in_use = in_use + u128::from(charged) * u128::from(self.window);
        (used + charged, divide_up(in_use, self.limit.max(1).into()))
    }

    #[inline]
    pub(crate) fn lapsed_for(&self, state: State) -> Option<Micros> {
        let since = self.drained.checked_sub(state & LEVEL)?;
        (self.unsent(state) == 0).then(|| self.time_to_drain(since))
    }

    #[inline(always)]
    pub(crate) fn receipt(&self, state: State) -> Receipt {
        Receipt::new(state & LEVEL, self.limit)
    }

    /// What is left of the level that a charge reached. `unix` is this rule's moment.
    pub(crate) fn left_of(&self, receipt: Receipt, unix: Micros) -> Usage {
        self.usage(self.in_use(receipt.place()), unix)
    }

    pub(crate) fn refund(&self, state: State, cost: u64, receipt: Option<Receipt>) -> (State, u64) {
        // What has drained of an undone charge is gone; taking it again would erase another's.
        let receipt = receipt.filter(|receipt| receipt.basis() == self.limit);
        let undrained = receipt.map_or(u128::MAX, |receipt| self.in_use(receipt.place()));
        let amount = self.parts(cost).min(undrained);
        // Nor may that part cancel another's cost that has yet to be sent.
        let cost = cost.min(self.whole(amount));
        let cancelled = cost.min(self.unsent(state));
        let level = (state & LEVEL) - amount.min(self.in_use(state));
        (self.pack(level, self.unsent(state) - cancelled), cost - cancelled)
    }

    #[inline(always)]
    pub(crate) fn unsent(&self, state: State) -> u64 {
        if self.tracks_unsent { field(state) } else { 0 }
    }

    #[inline(always)]
    pub(crate) fn unsent_reaches_step(&self, state: State, steps: u32) -> bool {
        let room = self.capacity().saturating_sub(self.unsent(state) * u64::from(steps));
        state & LEVEL >= self.drained.wrapping_add(self.parts(room)) || room == 0
    }

    pub(crate) fn take(&self, state: State, unix: Micros) -> (State, Unsent) {
        let cost = self.unsent(state);
        let usage = self.usage(self.in_use(state).min(self.parts(cost)), unix);
        (self.pack(state & LEVEL, 0) | state & REFUSED, Unsent { cost, usage })
    }

    pub(crate) fn take_part(&self, state: State, part: Unsent) -> Option<State> {
        Some(self.pack(state & LEVEL, self.unsent(state).checked_sub(part.cost)?) | state & REFUSED)
    }

    pub(crate) fn drop_lapsed(&self, state: State) -> State {
        self.pack(state & LEVEL, self.unsent(state).min(self.used(state))) | state & REFUSED
    }

    pub(crate) fn sent_usage(&self, state: State, unix: Micros) -> Usage {
        self.usage(self.in_use(state).saturating_sub(self.parts(self.unsent(state))), unix)
    }

    fn usage(&self, amount: u128, at: Micros) -> Usage {
        let count = self.whole(amount);
        Usage { at, count, extra: ((self.parts(count) - amount) >> LEVEL_SHIFT) as u64 }
    }

    pub(crate) fn learn(&self, state: State, usage: Usage, merge: Merge, unix: Micros) -> State {
        let parts = |amount: u128| (amount >> LEVEL_SHIFT) as i128;
        let drained_since = i128::from(unix.saturating_sub(usage.at)) * i128::from(self.limit);
        let in_store =
            (parts(self.parts(usage.count.min(MAX_USED))) - i128::from(usage.extra)).max(0);
        // Signed and relative to now, because the report may be older than this node's clock.
        let (in_store, here) = (in_store - drained_since, parts(state) - parts(self.drained));
        let pending = parts(self.parts(self.unsent(state))).min(here + drained_since).max(0);
        // The unsent cost arrived between the report and now, and each end gives a bound. Inside
        // them the node's own figure stands, which keeps a lone node exact.
        let mut used = here.max(in_store + pending);
        if merge == Merge::Replace {
            used = used.min(in_store.max(0) + pending);
        }
        self.drained.wrapping_add((used << LEVEL_SHIFT) as u128) | state & !LEVEL
    }

    /// The room that a cost takes when the node has only a share of the bucket. It is at most the
    /// whole bucket, so that any share admits one request in the time that takes to drain.
    fn weigh(&self, cost: u64, share: Share) -> u128 {
        let scaled = |whole: u32| {
            let mine = share.of(whole.into()).max(1);
            (self.parts(cost) >> LEVEL_SHIFT) * u128::from(whole) / u128::from(mine)
        };
        let most = self.parts(cost.max(self.burst.min(self.limit).into())) >> LEVEL_SHIFT;
        scaled(self.limit).min(scaled(self.burst)).min(most) << LEVEL_SHIFT
    }

    pub(crate) fn charge_share(
        &self,
        state: State,
        cost: u64,
        share: Share,
    ) -> Result<State, Micros> {
        let weight = self.weigh(cost, share);
        match self.excess(state, weight) {
            0 => Ok(self.add(state, weight, cost)),
            excess => Err(self.time_to_drain(excess)),
        }
    }

    /// Counts what was admitted before an outage was noticed as if the share had applied.
    pub(crate) fn reweigh(&self, state: State, cost: u64, share: Share) -> State {
        let cost = cost.min(self.unsent(state));
        let more = self.weigh(cost, share).saturating_sub(self.parts(cost));
        self.add(state, more.min(self.parts(self.capacity())), 0) | state & REFUSED
    }
}

/// A 128-bit division costs several checks, and most amounts do not need one. The result stops at
/// a figure that can be added to any time.
#[inline(always)]
fn divide_up(amount: u128, by: u64) -> u64 {
    #[cold]
    fn divide_large(amount: u128, by: u64) -> u64 {
        amount.div_ceil(by.into()).min(1 << 62) as u64
    }
    if amount >> 62 == 0 { (amount as u64).div_ceil(by) } else { divide_large(amount, by) }
}
