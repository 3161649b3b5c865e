//! The fixed and the sliding window.
//!
//! State, from the top:
//! - fixed: count (44 bits), unsent (44), billing day (8)
//! - sliding: count (32), previous count (32), unsent (32)
//!
//! and then for both: window number (18), `behind`, refused, reserved. Counts stop when full.
//!
//! One unsent field serves two windows. When a window turns with cost unsent, `behind` is set: the
//! field then belongs to the previous window, and all of the new count is unsent too.
//!
//! With no store to tell, the unsent field holds 32 more bits of the window number. With one, the
//! sync thread clears lapsed keys long before their 18 bits come round again.

use super::period::{Period, Span};
use super::quota::Quota;
use super::state::{Merge, REFUSED, Receipt, Share, State, Unsent, Usage};
use crate::base::clock::{COARSE_LAG, Micros};

const BEHIND: State = REFUSED << 1;
const NUMBER_SHIFT: u32 = 14;
const NUMBER_BITS: u32 = 18;
const LOW_NUMBER: u64 = (1 << NUMBER_BITS) - 1;
const DAY_SHIFT: u32 = 32;

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    number: u64,
    count: u64,
    previous: u64,
    unsent: u64,
    unsent_previous: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Window<'p> {
    period: &'p Period,
    number: u64,
    to_come: Micros,
    length: Micros,
    limit: u64,
    billing_day: u8,
    sliding: bool,
    tracks_unsent: bool,
}

impl<'p> Window<'p> {
    /// A table with a store must be swept at least once in this many windows.
    pub(crate) const SWEEP_WINDOWS: u64 = 1 << (NUMBER_BITS - 3);

    #[inline(always)]
    pub(crate) fn new(
        quota: Quota,
        period: &'p Period,
        sliding: bool,
        unix: Micros,
        tracks_unsent: bool,
    ) -> Self {
        let billing_day = if sliding { 0 } else { quota.billing_day() };
        let Span { number, start, end } = period.span(unix, billing_day);
        let (to_come, length, limit) = (end.wrapping_sub(unix), end - start, quota.window_limit());
        Self { period, number, to_come, length, limit, billing_day, sliding, tracks_unsent }
    }

    /// The billing day by which a fixed window's state is read, or 0 if it has none.
    #[inline(always)]
    pub(crate) fn billing_day_of(state: State) -> u8 {
        (state >> DAY_SHIFT) as u8
    }

    /// The width of the count and of the unsent field, and where each starts.
    #[inline(always)]
    fn fields(&self) -> (u32, u32, u32) {
        if self.sliding { (32, 96, 32) } else { (44, 84, 40) }
    }

    #[inline(always)]
    fn most(&self) -> u64 {
        (1 << self.fields().0) - 1
    }

    #[inline(always)]
    fn unsent_field(&self, state: State) -> u64 {
        (state >> self.fields().2) as u64 & self.most()
    }

    /// Whether the state is simply this window's, as after any charge in it with nothing owed for
    /// the one before.
    #[inline(always)]
    pub(crate) fn is_current(&self, state: State) -> bool {
        let stamp = (self.number as u32) << NUMBER_SHIFT;
        state as u32 & !(BEHIND as u32 - 1) == stamp
            && (self.sliding || Self::billing_day_of(state) == self.billing_day)
            && (self.tracks_unsent
                || (state >> self.fields().2) as u32 == (self.number >> NUMBER_BITS) as u32)
    }

    /// How many windows ago the state was written. Negative if this rule's clock is behind.
    #[inline(always)]
    fn age(&self, state: State) -> i64 {
        let mut written = (state >> NUMBER_SHIFT) as u64 & LOW_NUMBER;
        let mut spare_bits = 64 - NUMBER_BITS;
        if !self.tracks_unsent {
            written |= self.unsent_field(state) << NUMBER_BITS;
            spare_bits -= 32;
        }
        (self.number.wrapping_sub(written) << spare_bits) as i64 >> spare_bits
    }

    /// The counts as they stand in this rule's window.
    #[inline(always)]
    fn open(&self, state: State) -> Counts {
        let count = (state >> self.fields().1) as u64;
        let previous = if self.sliding { u64::from((state >> 64) as u32) } else { 0 };
        let field = if self.tracks_unsent { self.unsent_field(state) } else { 0 };
        let fresh = Counts { number: self.number, ..Counts::default() };
        if self.is_current(state) {
            return Counts { count, previous, unsent: field, ..fresh };
        }
        let (unsent, unsent_previous) =
            if state & BEHIND == 0 { (field, 0) } else { (count, field) };
        let counts = Counts { count, previous, unsent, unsent_previous, ..fresh };
        match self.age(state) {
            0 => counts,
            1 if self.sliding => Counts { previous: count, unsent_previous: unsent, ..fresh },
            1 => Counts { unsent_previous: unsent, ..fresh },
            // The store's clock moved this node back across an edge; the later window stands.
            -1 if count | previous | unsent_previous != 0 => {
                Counts { number: self.number + 1, ..counts }
            }
            _ => fresh,
        }
    }

    #[inline(always)]
    fn pack(&self, counts: Counts) -> State {
        let (field, behind) = match (self.tracks_unsent, counts.unsent_previous) {
            (false, _) => (u64::from((counts.number >> NUMBER_BITS) as u32), 0),
            (true, 0) => (counts.unsent, 0),
            (true, unsent_previous) => (unsent_previous, BEHIND),
        };
        let (_, count_shift, unsent_shift) = self.fields();
        let middle = match self.sliding {
            true => u128::from(counts.previous) << 64,
            false => u128::from(self.billing_day) << DAY_SHIFT,
        };
        u128::from(counts.count) << count_shift
            | middle
            | u128::from(field) << unsent_shift
            | u128::from(counts.number & LOW_NUMBER) << NUMBER_SHIFT
            | behind
    }

    /// What a previous count still weighs with this much of the window to come.
    #[inline(always)]
    fn weigh(&self, previous: u64, to_come: Micros) -> u64 {
        if !self.sliding || previous == 0 {
            return 0;
        }
        let to_come = to_come.min(self.length);
        match previous.checked_mul(to_come) {
            Some(product) => product / self.length,
            None => (u128::from(previous) * u128::from(to_come) / u128::from(self.length)) as u64,
        }
    }

    /// The most of a window of this length that can be to come with `previous` weighing at most
    /// `room`.
    #[inline(always)]
    fn most_to_come(previous: u64, room: u64, length: Micros) -> Micros {
        if previous <= room {
            return length;
        }
        match (room + 1).checked_mul(length) {
            Some(product) => (product - 1) / previous,
            None => ((u128::from(room + 1) * u128::from(length) - 1) / u128::from(previous)) as u64,
        }
    }

    #[inline(always)]
    fn length_of(&self, number: u64) -> Micros {
        match self.period.zone() {
            None => self.length,
            Some(_) => self.start_of(number + 1) - self.start_of(number),
        }
    }

    fn start_of(&self, number: u64) -> Micros {
        self.period.start_of(number, self.billing_day)
    }

    /// The time to the end of the counts' window, which is the next one if the clock went back.
    #[inline(always)]
    fn time_left(&self, counts: Counts) -> Micros {
        self.to_come + if counts.number == self.number { 0 } else { self.length_of(counts.number) }
    }

    /// The time until at most `room` is in use.
    #[inline(always)]
    fn time_until(&self, counts: Counts, room: u64) -> Micros {
        let time_left = self.time_left(counts);
        match room.checked_sub(counts.count) {
            Some(room) if self.weigh(counts.previous, time_left) <= room => 0,
            Some(room) => time_left - Self::most_to_come(counts.previous, room, self.length),
            None if self.sliding => {
                let next = self.length_of(counts.number + 1);
                time_left + next - Self::most_to_come(counts.count, room, next)
            }
            None => time_left,
        }
    }

    #[inline(always)]
    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> u64 {
        self.limit
    }

    #[inline(always)]
    pub(crate) fn length(&self) -> Micros {
        self.length
    }

    #[inline(always)]
    pub(crate) fn used(&self, state: State) -> u64 {
        let counts = self.open(state);
        counts.count + self.weigh(counts.previous, self.time_left(counts))
    }

    #[inline(always)]
    pub(crate) fn fits(&self, state: State, cost: u64) -> bool {
        cost <= self.limit && self.used(state) <= self.limit - cost
    }

    #[inline(always)]
    pub(crate) fn charge(&self, state: State, cost: u64) -> State {
        let mut counts = self.open(state);
        // What is unsent is part of the count, so neither field can overflow into the next.
        if self.is_current(state) && counts.count + cost <= self.most() {
            let (_, count_shift, unsent_shift) = self.fields();
            let unsent = if self.tracks_unsent { cost } else { 0 };
            let added = u128::from(cost) << count_shift | u128::from(unsent) << unsent_shift;
            return (state & !REFUSED).wrapping_add(added);
        }
        counts.count = (counts.count + cost).min(self.most());
        counts.unsent = (counts.unsent + cost).min(self.most());
        self.pack(counts)
    }

    /// The same count, from now on lasting until this rule's month ends.
    pub(crate) fn adopt(&self, state: State, from: &Self) -> State {
        let counts = Counts { number: self.number, unsent_previous: 0, ..from.open(state) };
        if self.billing_day == from.billing_day {
            state
        } else {
            self.pack(counts) | state & REFUSED
        }
    }

    #[inline(always)]
    pub(crate) fn is_settled(&self, state: State, cost: u64, fits: bool) -> bool {
        self.to_come > COARSE_LAG
            && (self.is_current(state) || state == 0 || self.age(state) >= 0)
            && (fits || !Self { to_come: self.to_come - COARSE_LAG, ..*self }.fits(state, cost))
    }

    #[inline(always)]
    pub(crate) fn wait(&self, state: State, cost: u64) -> Micros {
        self.time_until(self.open(state), self.limit.saturating_sub(cost))
    }

    #[inline(always)]
    pub(crate) fn standing(&self, state: State, charged: u64) -> (u64, Micros) {
        let counts = self.open(state);
        let counts = Counts { count: counts.count + charged, ..counts };
        (
            counts.count + self.weigh(counts.previous, self.time_left(counts)),
            self.time_until(counts, 0),
        )
    }

    #[inline]
    pub(crate) fn lapsed_for(&self, state: State) -> Option<Micros> {
        let windows = self.age(state).unsigned_abs().saturating_sub(2);
        let lapsed = self.used(state) == 0 && self.unsent(state) == 0;
        lapsed.then(|| windows.saturating_mul(self.length))
    }

    #[inline(always)]
    pub(crate) fn receipt(&self, state: State) -> Receipt {
        Receipt::new(u128::from(self.open(state).number) << 64, self.billing_day.into())
    }

    /// A Unix time in the window of the receipt.
    pub(crate) fn time_of(&self, receipt: Receipt) -> Micros {
        self.period.start_of((receipt.place() >> 64) as u64, receipt.basis() as u8)
    }

    /// How many windows have ended since that of the receipt.
    pub(crate) fn windows_since(&self, receipt: Receipt) -> u64 {
        self.number.saturating_sub(self.period.span(self.time_of(receipt), self.billing_day).number)
    }

    /// Adds to the previous count, as cost that the store has been told of, if the receipt is of
    /// that window.
    pub(crate) fn charge_previous(&self, state: State, cost: u64, receipt: Receipt) -> State {
        let mut counts = self.open(state);
        if counts.number.wrapping_sub((receipt.place() >> 64) as u64) == 1 {
            counts.previous = (counts.previous + cost).min(self.most());
        }
        self.pack(counts) | state & REFUSED
    }

    pub(crate) fn refund(&self, state: State, cost: u64, receipt: Option<Receipt>) -> (State, u64) {
        let mut counts = self.open(state);
        let receipt = receipt.filter(|receipt| receipt.basis() == u32::from(self.billing_day));
        let charged_in = receipt.map_or(counts.number, |receipt| (receipt.place() >> 64) as u64);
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
        counts.unsent + counts.unsent_previous
    }

    #[inline(always)]
    pub(crate) fn unsent_reaches_step(&self, state: State, steps: u32) -> bool {
        let remaining = self.limit.saturating_sub(self.used(state));
        u128::from(self.unsent(state)) * u128::from(steps) >= remaining.into()
    }

    /// A time in the counts' window, which is the next one if the clock went back.
    fn moment(&self, counts: Counts, unix: Micros) -> Micros {
        unix + if counts.number == self.number { 0 } else { self.to_come }
    }

    pub(crate) fn take(&self, state: State, unix: Micros) -> (State, Unsent) {
        let counts = self.open(state);
        let at = self.moment(counts, unix);
        let usage = Usage { at, count: counts.unsent, extra: counts.unsent_previous };
        let sent = self.pack(Counts { unsent: 0, unsent_previous: 0, ..counts });
        (sent | state & REFUSED, Unsent { cost: counts.unsent, usage })
    }

    pub(crate) fn take_part(&self, state: State, part: Unsent) -> Option<State> {
        let counts = self.open(state);
        let is_same = counts.number == self.number && counts.unsent_previous == part.usage.extra;
        let unsent = counts.unsent.checked_sub(part.cost).filter(|_| is_same)?;
        Some(self.pack(Counts { unsent, unsent_previous: 0, ..counts }) | state & REFUSED)
    }

    pub(crate) fn drop_lapsed(&self, state: State) -> State {
        let counts = self.open(state);
        match self.sliding || counts.unsent_previous == 0 {
            true => state,
            false => self.pack(Counts { unsent_previous: 0, ..counts }) | state & REFUSED,
        }
    }

    pub(crate) fn sent_usage(&self, state: State, unix: Micros) -> Usage {
        let counts = self.open(state);
        Usage {
            at: self.moment(counts, unix),
            count: counts.count.saturating_sub(counts.unsent),
            extra: counts.previous.saturating_sub(counts.unsent_previous),
        }
    }

    pub(crate) fn learn(&self, state: State, usage: Usage, merge: Merge, _unix: Micros) -> State {
        let mut counts = self.open(state);
        let merged = |here: u64, in_store: u64, unsent: u64| {
            let total = in_store.saturating_add(unsent).min(self.most());
            if merge == Merge::Replace { total } else { total.max(here) }
        };
        let age = counts.number.wrapping_sub(self.period.span(usage.at, self.billing_day).number);
        let previous = match age {
            0 => usage.extra,
            1 => usage.count,
            _ => return state,
        };
        counts.previous = merged(counts.previous, previous, counts.unsent_previous);
        // While `behind`, the count has no room for others' cost. The sync that is due brings it.
        if age == 0 && counts.unsent_previous == 0 {
            counts.count = merged(counts.count, usage.count, counts.unsent);
        }
        self.pack(counts) | state & REFUSED
    }

    /// What the store never heard of is this node's own use. It may reach the node's share of what
    /// the rest leaves free, and the first request of a window always may.
    pub(crate) fn charge_share(
        &self,
        state: State,
        cost: u64,
        share: Share,
    ) -> Result<State, Micros> {
        let counts = self.open(state);
        let own = counts.unsent + self.weigh(counts.unsent_previous, self.time_left(counts));
        let free = self.limit.saturating_sub(self.used(state).saturating_sub(own));
        let within_share = own + cost <= share.of(free) || counts.unsent == 0;
        if !self.fits(state, cost) {
            Err(self.wait(state, cost))
        } else if within_share {
            Ok(self.charge(state, cost))
        } else {
            Err(self.time_left(counts))
        }
    }
}
