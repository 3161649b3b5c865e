//! The fixed and the sliding window.
//!
//! State, from the top: count (32 bits), previous count (32), window number (18), `behind`,
//! unsent (32), refused, full, reserved. Counts stop at 2^32 − 1.
//!
//! One unsent field serves two windows. When a window turns with cost unsent, `behind` is set: the
//! field then belongs to the previous window, and all of the new count is unsent too.
//!
//! With no store to tell, the unsent field holds 32 more bits of the window number. With one, the
//! sync thread clears lapsed keys long before their 18 bits come round again.

use super::{Merge, REFUSED, Receipt, Share, State, UNSENT_SHIFT, Unsent, Usage, unsent_field};
use crate::clock::{COARSE_LAG, Micros};

const BEHIND: State = 1 << (UNSENT_SHIFT + 32);
const NUMBER_SHIFT: u32 = UNSENT_SHIFT + 33;
const NUMBER_BITS: u32 = 18;
const LOW_NUMBER: u64 = (1 << NUMBER_BITS) - 1;

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    number: u64,
    count: u32,
    previous: u32,
    unsent: u32,
    unsent_previous: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    number: u64,
    to_come: Micros,
    length: Micros,
    limit: u32,
    sliding: bool,
    tracks_unsent: bool,
}

impl Window {
    /// A table with a store must be swept at least once in this many windows.
    pub(crate) const SWEEP_WINDOWS: u64 = 1 << (NUMBER_BITS - 3);

    #[inline(always)]
    pub(crate) fn new(
        limit: u32,
        length: Micros,
        sliding: bool,
        unix: Micros,
        tracks_unsent: bool,
    ) -> Self {
        let (number, to_come) = (unix / length, length - unix % length);
        Self { number, to_come, length, limit, sliding, tracks_unsent }
    }

    /// How many windows ago the state was written. Negative if this rule's clock is behind.
    #[inline(always)]
    fn age(&self, state: State) -> i64 {
        let mut written = (state >> NUMBER_SHIFT) as u64 & LOW_NUMBER;
        let mut spare_bits = 64 - NUMBER_BITS;
        if !self.tracks_unsent {
            written |= u64::from(unsent_field(state)) << NUMBER_BITS;
            spare_bits -= 32;
        }
        (self.number.wrapping_sub(written) << spare_bits) as i64 >> spare_bits
    }

    /// The counts as they stand in this rule's window.
    #[inline(always)]
    fn open(&self, state: State) -> Counts {
        let (count, previous) = ((state >> 96) as u32, (state >> 64) as u32);
        let (unsent, unsent_previous) = match (self.tracks_unsent, state & BEHIND != 0) {
            (false, _) => (0, 0),
            (true, false) => (unsent_field(state), 0),
            (true, true) => (count, unsent_field(state)),
        };
        let fresh = Counts { number: self.number, ..Counts::default() };
        match self.age(state) {
            0 => Counts { count, previous, unsent, unsent_previous, ..fresh },
            1 => Counts { previous: count, unsent_previous: unsent, ..fresh },
            // The store's clock moved this node back across an edge; the later window stands.
            -1 if count | previous != 0 => {
                Counts { number: self.number + 1, count, previous, unsent, unsent_previous }
            }
            _ => fresh,
        }
    }

    #[inline(always)]
    fn pack(&self, counts: Counts) -> State {
        let (field, behind) = match (self.tracks_unsent, counts.unsent_previous) {
            (false, _) => ((counts.number >> NUMBER_BITS) as u32, 0),
            (true, 0) => (counts.unsent, 0),
            (true, unsent_previous) => (unsent_previous, BEHIND),
        };
        u128::from(counts.count) << 96
            | u128::from(counts.previous) << 64
            | u128::from(counts.number & LOW_NUMBER) << NUMBER_SHIFT
            | behind
            | u128::from(field) << UNSENT_SHIFT
    }

    /// What a previous count still weighs with this much of the window to come.
    #[inline(always)]
    fn weigh(&self, previous: u32, to_come: Micros) -> u64 {
        if !self.sliding || previous == 0 {
            return 0;
        }
        let to_come = to_come.min(self.length);
        match u64::from(previous).checked_mul(to_come) {
            Some(product) => product / self.length,
            None => (u128::from(previous) * u128::from(to_come) / u128::from(self.length)) as u64,
        }
    }

    /// The most of a window that can be still to come with `previous` weighing at most `room`.
    fn most_to_come(&self, previous: u32, room: u64) -> Micros {
        if !self.sliding || u64::from(previous) <= room {
            return self.length;
        }
        ((u128::from(room + 1) * u128::from(self.length) - 1) / u128::from(previous)) as Micros
    }

    /// The time to the end of the counts' window, which is the next one if the clock went back.
    #[inline(always)]
    fn time_left(&self, counts: Counts) -> Micros {
        self.to_come + if counts.number == self.number { 0 } else { self.length }
    }

    /// The time until at most `room` is in use.
    fn time_until(&self, counts: Counts, room: u64) -> Micros {
        let time_left = self.time_left(counts);
        match room.checked_sub(counts.count.into()) {
            Some(room) if self.weigh(counts.previous, time_left) <= room => 0,
            Some(room) => time_left - self.most_to_come(counts.previous, room),
            None => time_left + self.length - self.most_to_come(counts.count, room),
        }
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.limit.into()
    }

    #[inline(always)]
    pub(crate) fn used(&self, state: State) -> u64 {
        let counts = self.open(state);
        u64::from(counts.count) + self.weigh(counts.previous, self.time_left(counts))
    }

    #[inline(always)]
    pub(crate) fn fits(&self, state: State, cost: u32) -> bool {
        self.used(state) + u64::from(cost) <= self.limit.into()
    }

    #[inline(always)]
    pub(crate) fn charge(&self, state: State, cost: u32) -> State {
        let mut counts = self.open(state);
        counts.count = counts.count.saturating_add(cost);
        counts.unsent = counts.unsent.saturating_add(cost);
        self.pack(counts)
    }

    /// Charges 1 by two additions, if it fits and the state is simply this window's. Also returns
    /// [`Self::unsent_reaches_step`] of the new state.
    #[inline(always)]
    pub(crate) fn admit_in_place(&self, state: State, steps: u32) -> Option<(State, bool)> {
        if self.age(state) != 0 || state & (BEHIND | REFUSED) != 0 || self.to_come <= COARSE_LAG {
            return None;
        }
        let used = (state >> 96) as u64 + self.weigh((state >> 64) as u32, self.to_come) + 1;
        let (limit, unsent) = (u64::from(self.limit), u64::from(unsent_field(state)) + 1);
        let charged = state.wrapping_add(1 << 96 | u128::from(self.tracks_unsent) << UNSENT_SHIFT);
        (used <= limit).then_some((charged, unsent * u64::from(steps) + used >= limit))
    }

    #[inline(always)]
    pub(crate) fn is_settled(&self, state: State, cost: u32, fits: bool) -> bool {
        self.to_come > COARSE_LAG
            && self.age(state) >= 0
            && (fits || !Self { to_come: self.to_come - COARSE_LAG, ..*self }.fits(state, cost))
    }

    pub(crate) fn wait(&self, state: State, cost: u32) -> Micros {
        self.time_until(self.open(state), self.limit.saturating_sub(cost).into())
    }

    pub(crate) fn reset_after(&self, state: State) -> Micros {
        self.time_until(self.open(state), 0)
    }

    pub(crate) fn lapsed_for(&self, state: State) -> Option<Micros> {
        let windows = self.age(state).unsigned_abs().saturating_sub(2);
        let lapsed = self.used(state) == 0 && self.unsent(state) == 0;
        lapsed.then(|| windows.saturating_mul(self.length))
    }

    pub(crate) fn receipt(&self, state: State) -> Receipt {
        Receipt(self.open(state).number.into())
    }

    /// A Unix time in the window of the receipt.
    pub(crate) fn time_of(&self, Receipt(number): Receipt) -> Micros {
        number as u64 * self.length
    }

    pub(crate) fn refund(&self, state: State, cost: u32, receipt: Option<Receipt>) -> (State, u32) {
        let mut counts = self.open(state);
        let charged_in = receipt.map_or(counts.number, |Receipt(number)| number as u64);
        let (count, unsent) = match counts.number.wrapping_sub(charged_in) {
            0 => (&mut counts.count, &mut counts.unsent),
            1 => (&mut counts.previous, &mut counts.unsent_previous),
            _ => return (state, 0),
        };
        let cancelled = cost.min(*unsent);
        *count = count.saturating_sub(cost);
        *unsent -= cancelled;
        (self.pack(counts), cost - cancelled)
    }

    #[inline(always)]
    pub(crate) fn unsent(&self, state: State) -> u64 {
        let counts = self.open(state);
        u64::from(counts.unsent) + u64::from(counts.unsent_previous)
    }

    #[inline(always)]
    pub(crate) fn unsent_reaches_step(&self, state: State, steps: u32) -> bool {
        self.unsent(state) * u64::from(steps) + self.used(state) >= self.limit.into()
    }

    pub(crate) fn take(&self, state: State, unix: Micros) -> (State, Unsent) {
        let counts = self.open(state);
        let at = unix.max(counts.number * self.length);
        let usage = Usage { at, count: counts.unsent.into(), extra: counts.unsent_previous.into() };
        let sent = self.pack(Counts { unsent: 0, unsent_previous: 0, ..counts });
        (sent | state & REFUSED, Unsent { cost: counts.unsent, usage })
    }

    pub(crate) fn sent_usage(&self, state: State, unix: Micros) -> Usage {
        let counts = self.open(state);
        let previous = counts.previous.saturating_sub(counts.unsent_previous);
        Usage {
            at: unix.max(counts.number * self.length),
            count: counts.count.saturating_sub(counts.unsent).into(),
            extra: if self.sliding { previous.into() } else { 0 },
        }
    }

    pub(crate) fn learn(&self, state: State, usage: Usage, merge: Merge, _unix: Micros) -> State {
        let mut counts = self.open(state);
        let merged = |here: u32, in_store: u64, unsent: u32| {
            let total = u32::try_from(in_store.saturating_add(unsent.into())).unwrap_or(u32::MAX);
            if merge == Merge::Replace { total } else { total.max(here) }
        };
        let previous = match counts.number.wrapping_sub(usage.at / self.length) {
            0 => usage.extra,
            1 => usage.count,
            _ => return state,
        };
        counts.previous = merged(counts.previous, previous, counts.unsent_previous);
        // While `behind`, the count has no room for others' cost. The flush that is due brings it.
        if counts.number == usage.at / self.length && counts.unsent_previous == 0 {
            counts.count = merged(counts.count, usage.count, counts.unsent);
        }
        self.pack(counts) | state & REFUSED
    }

    /// What the store never heard of is this node's own use. It may reach the node's share of what
    /// the rest leaves free, and the first request of a window always may.
    pub(crate) fn charge_share(
        &self,
        state: State,
        cost: u32,
        share: Share,
    ) -> Result<State, Micros> {
        let counts = self.open(state);
        let own =
            u64::from(counts.unsent) + self.weigh(counts.unsent_previous, self.time_left(counts));
        let free = self.capacity().saturating_sub(self.used(state).saturating_sub(own));
        let within_share = own + u64::from(cost) <= share.of(free) || counts.unsent == 0;
        if !self.fits(state, cost) {
            Err(self.wait(state, cost))
        } else if within_share {
            Ok(self.charge(state, cost))
        } else {
            Err(self.time_left(counts))
        }
    }
}
