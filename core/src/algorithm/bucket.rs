//! The token bucket.
//!
//! One [`Drain`] per rate says how much has drained from every bucket since the clock began. A
//! key stores the *level* that the drain must reach for it to be empty, so its use is
//! `level − drained`. Both count in parts of a cost: a cost of 1 is as many parts as the window
//! has microseconds, and `limit` parts drain each microsecond. Nothing is rounded.
//!
//! State, from the top: level (83 bits), unsent (32), refused, full, reserved. Levels are kept
//! shifted into that position. 83 bits last 60 years at the largest limit.

use super::{
    FULL, Merge, REFUSED, Receipt, Share, State, UNSENT_SHIFT, Unsent, Usage, unsent_field,
};
use crate::clock::{COARSE_LAG, Micros};

pub(super) const LEVEL_SHIFT: u32 = UNSENT_SHIFT + 32;
pub(super) const LEVEL: u128 = !0 << LEVEL_SHIFT;

/// The bits of a [`Drain`] between its base and its limit.
const VERSION: u128 = !LEVEL & !0 << 32;

/// Debt stops growing here, at eight of the largest bursts. `counters.lua` has the same figure.
const MAX_USED: u64 = 1 << 35;

#[inline(always)]
pub(super) fn parts(count: u64, each: u64) -> u128 {
    (u128::from(count) * u128::from(each)) << LEVEL_SHIFT
}

#[inline(always)]
fn pack(level: u128, unsent: u32) -> State {
    level & LEVEL | u128::from(unsent) << UNSENT_SHIFT
}

/// The line `drained = base + limit × time`, in one word so that a new limit is one swap. Every
/// change alters the low half, so a reader who sees that half twice has a whole line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Drain(pub(crate) u128);

impl Drain {
    #[inline(always)]
    pub(crate) fn limit(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn at(self, now: Micros) -> u128 {
        (self.0 & LEVEL).wrapping_add(parts(now, self.limit().into()))
    }

    /// Whether some history of limits could have led to this line by now.
    pub(crate) fn is_possible(self, now: Micros) -> bool {
        let since_start = self.at(now).wrapping_sub(Self(0).bend(now, 0).at(now));
        since_start <= parts(now.min(1 << 50), u32::MAX.into())
    }

    /// The line that meets this one now and goes on at another rate, so no key's use changes.
    pub(crate) fn bend(self, now: Micros, limit: u32) -> Self {
        // A new line starts well above zero, since readings from before `now` are still in use.
        let drained = if self.0 == 0 { parts(1 << 40, 1 << 32) } else { self.at(now) };
        Self(
            drained.wrapping_sub(parts(now, limit.into()))
                | self.next_version()
                | u128::from(limit),
        )
    }

    /// The line after `faster` more parts have drained in each microsecond of `time`.
    pub(crate) fn lift(self, time: Micros, faster: u32) -> Self {
        Self(self.0.wrapping_add(parts(time, faster.into())) & !VERSION | self.next_version())
    }

    fn next_version(self) -> u128 {
        ((self.0 & VERSION) + (1 << 32)) & VERSION
    }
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
    pub(crate) fn new(
        drain: Drain,
        burst: u32,
        window: Micros,
        now: Micros,
        tracks_unsent: bool,
    ) -> Self {
        Self { drained: drain.at(now), window, limit: drain.limit(), burst, tracks_unsent }
    }

    #[inline(always)]
    fn parts(&self, cost: impl Into<u64>) -> u128 {
        // Costs are below 2^38 and windows below 2^45, so the shift is done before widening.
        u128::from(cost.into() << 26) * u128::from(self.window << (LEVEL_SHIFT - 26))
    }

    #[inline(always)]
    fn in_use(&self, state: State) -> u128 {
        (state & LEVEL).saturating_sub(self.drained)
    }

    #[inline(always)]
    fn highest_level_for(&self, cost: u32) -> u128 {
        self.drained.wrapping_add(self.parts(self.burst.wrapping_sub(cost)))
    }

    /// What must drain before `more` fits.
    #[inline(always)]
    fn excess(&self, state: State, more: u128) -> u128 {
        self.in_use(state).saturating_add(more).saturating_sub(self.parts(self.burst))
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
    fn add(&self, state: State, amount: u128, cost: u32) -> State {
        let level = (state & LEVEL).max(self.drained).wrapping_add(amount);
        pack(level, if self.tracks_unsent { unsent_field(state).saturating_add(cost) } else { 0 })
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.burst.into()
    }

    #[inline(always)]
    pub(crate) fn used(&self, state: State) -> u64 {
        self.whole(self.in_use(state))
    }

    #[inline(always)]
    pub(crate) fn fits(&self, state: State, cost: u32) -> bool {
        cost <= self.burst && state & LEVEL <= self.highest_level_for(cost)
    }

    #[inline(always)]
    pub(crate) fn charge(&self, state: State, cost: u32) -> State {
        self.add(state, self.parts(cost), cost)
    }

    /// Forgives the debt past [`MAX_USED`], which repeated unconditional charges could reach.
    pub(crate) fn cap_debt(&self, state: State) -> State {
        state - self.in_use(state).saturating_sub(self.parts(MAX_USED))
    }

    #[inline(always)]
    pub(crate) fn is_settled(&self, state: State, cost: u32, fits: bool) -> bool {
        let lag = parts(COARSE_LAG, self.limit.into());
        fits || state & LEVEL > self.highest_level_for(cost).wrapping_add(lag)
    }

    /// Whether the use may be just over a whole number only because this rule's moment is behind
    /// that of the last write, which would take one off `remaining`.
    #[inline(always)]
    pub(crate) fn rounds_on_lag(&self, state: State) -> bool {
        match u64::try_from(self.in_use(state) >> LEVEL_SHIFT) {
            Ok(0) => false,
            Ok(in_use) => {
                (1..=COARSE_LAG * u64::from(self.limit)).contains(&(in_use % self.window))
            }
            Err(_) => true,
        }
    }

    #[inline(always)]
    pub(crate) fn wait(&self, state: State, cost: u32) -> Micros {
        self.time_to_drain(self.excess(state, self.parts(cost)))
    }

    #[inline(always)]
    pub(crate) fn reset_after(&self, state: State) -> Micros {
        self.time_to_drain(self.in_use(state))
    }

    pub(crate) fn lapsed_for(&self, state: State) -> Option<Micros> {
        let since = self.drained.checked_sub(state & LEVEL)?;
        (unsent_field(state) == 0).then(|| self.time_to_drain(since))
    }

    pub(crate) fn receipt(&self, state: State) -> Receipt {
        Receipt(state & LEVEL)
    }

    /// What is left of the level that a charge reached. `unix` is this rule's moment.
    pub(crate) fn left_of(&self, Receipt(level): Receipt, unix: Micros) -> Usage {
        self.usage(self.in_use(level), unix)
    }

    pub(crate) fn refund(&self, state: State, cost: u32, receipt: Option<Receipt>) -> (State, u32) {
        // What has drained of an undone charge is gone; taking it again would erase another's.
        let undrained = receipt.map_or(u128::MAX, |Receipt(level)| self.in_use(level));
        let amount = self.parts(cost).min(undrained);
        let cancelled = cost.min(unsent_field(state));
        let level = (state & LEVEL) - amount.min(self.in_use(state));
        let sent = (cost - cancelled).min(self.whole(amount) as u32);
        (pack(level, unsent_field(state) - cancelled), sent)
    }

    pub(crate) fn unsent(&self, state: State) -> u64 {
        unsent_field(state).into()
    }

    #[inline(always)]
    pub(crate) fn unsent_reaches_step(&self, state: State, steps: u32) -> bool {
        let reach = u64::from(unsent_field(state)) * u64::from(steps);
        self.in_use(state) >= self.parts(u64::from(self.burst).saturating_sub(reach))
    }

    pub(crate) fn take(&self, state: State, unix: Micros) -> (State, Unsent) {
        let cost = unsent_field(state);
        let usage = self.usage(self.in_use(state).min(self.parts(cost)), unix);
        (state & (LEVEL | REFUSED), Unsent { cost, usage })
    }

    pub(crate) fn sent_usage(&self, state: State, unix: Micros) -> Usage {
        self.usage(self.in_use(state).saturating_sub(self.parts(unsent_field(state))), unix)
    }

    fn usage(&self, amount: u128, at: Micros) -> Usage {
        let count = self.whole(amount);
        Usage { at, count, extra: ((self.parts(count) - amount) >> LEVEL_SHIFT) as u64 }
    }

    pub(crate) fn learn(&self, state: State, usage: Usage, merge: Merge, unix: Micros) -> State {
        let drained_since = u128::from(unix.saturating_sub(usage.at)) * u128::from(self.limit);
        let in_store = self.parts(usage.count.min(MAX_USED)).saturating_sub(parts(usage.extra, 1));
        // Signed and relative to now, because the report may be older than this node's clock.
        let in_store = (in_store >> LEVEL_SHIFT) as i128 - drained_since as i128;
        let here = (state >> LEVEL_SHIFT) as i128 - (self.drained >> LEVEL_SHIFT) as i128;
        let unsent = (self.parts(unsent_field(state)) >> LEVEL_SHIFT) as i128;
        let pending = unsent.min(here + drained_since as i128).max(0);
        // The unsent cost arrived between the report and now, and each end gives a bound. Inside
        // them the node's own figure stands, which keeps a lone node exact.
        let mut used = here.max(in_store + pending);
        if merge == Merge::Replace {
            used = used.min(in_store.max(0) + pending);
        }
        let level = self.drained.wrapping_add((used << LEVEL_SHIFT) as u128);
        level | state & !LEVEL & !FULL
    }

    /// The room that a cost takes when the node has only a share of the bucket. It is at most the
    /// whole bucket, so that any share admits one request in the time that takes to drain.
    fn weigh(&self, cost: u32, share: Share) -> u128 {
        let scaled = |whole: u32| {
            let mine = share.of(whole.into()).max(1);
            (self.parts(cost) >> LEVEL_SHIFT) * u128::from(whole) / u128::from(mine)
        };
        let most = self.parts(self.burst.min(self.limit).max(cost)) >> LEVEL_SHIFT;
        scaled(self.limit).min(scaled(self.burst)).min(most) << LEVEL_SHIFT
    }

    pub(crate) fn charge_share(
        &self,
        state: State,
        cost: u32,
        share: Share,
    ) -> Result<State, Micros> {
        let weight = self.weigh(cost, share);
        match self.excess(state, weight) {
            0 => Ok(self.add(state, weight, cost)),
            excess => Err(self.time_to_drain(excess)),
        }
    }

    /// Counts what was admitted before an outage was noticed as if the share had applied.
    pub(crate) fn reweigh(&self, state: State, share: Share) -> State {
        let cost = unsent_field(state);
        let more = self.weigh(cost, share).saturating_sub(self.parts(cost));
        self.add(state, more.min(self.parts(self.burst)), 0) | state & REFUSED
    }
}

/// A 128-bit division costs several checks, and most amounts do not need one. The result stops at
/// a figure that can be added to any time.
#[inline(always)]
fn divide_up(amount: u128, by: u64) -> u64 {
    match u64::try_from(amount) {
        Ok(amount) => amount.div_ceil(by).min(1 << 62),
        Err(_) => amount.div_ceil(by.into()).min(1 << 62) as u64,
    }
}
