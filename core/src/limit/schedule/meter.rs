//! What a fleet has spent of one rate, and when more fits. Times are microseconds.
//!
//! Three things can hold a cost back:
//!
//! - **The pace.** A call's cost is paid for in time after it goes, and the next call waits for that.
//! - **The log.** No span of a window's length may hold more than the limit.
//! - **The provider** of the API, once its headers show less left than the log accounts for: see
//!   [`Shortage`].

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::entry::{Allowance, LogPosition, PacedRate};

/// Calls reach the provider after varying delays, so the log keeps them longer by this fraction of
/// a window.
const MARGIN: f64 = 1.0 / 80.0;

/// When someone else spends the allowance too, up to this fraction of the limit is left unspent.
const SPARE: f64 = 1.0 / 60.0;

/// The log merges the calls within this fraction of a window into one slice.
const SLICE: f64 = 1.0 / 512.0;

/// A call may go this early, so that a rate of millions needs no timer.
const TOLERANCE: f64 = 1_000.0;

/// The lowest speed that a shortage sets.
const SLOWEST: f64 = 1.0 / 8.0;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Slice {
    /// When its last call went.
    at: f64,
    amount: f64,
}

/// The provider has less left than the fleet's own calls explain: someone else spends the
/// allowance, or it is lower than the user said.
///
/// A provider does not say how it counts, so both of these hold. `room` suits a sliding log, which
/// gets back what the fleet spent a window ago. `budget` suits a fixed window, which gets nothing
/// back until its reset. Spreading the budget until then also keeps a bucket about half full.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Shortage {
    /// The most that the log may hold.
    room: f64,
    /// When `room` starts to grow again, so that a call goes and its response brings new figures.
    grows_from: f64,
    /// What may still be spent before `budget_ends`.
    budget: f64,
    budget_ends: f64,
    /// The fraction of the usual pace to go at.
    speed: f64,
    ends: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Meter {
    pub rate: PacedRate,
    paid_until: f64,
    log: VecDeque<Slice>,
    slice_started: f64,
    /// The sum of the log.
    logged: f64,
    /// Cost that is reserved for calls which their processes have not claimed yet.
    reserved: f64,
    shortage: Option<Shortage>,
    /// When the latest call that the provider has answered was admitted.
    last_observed: f64,
}

impl Meter {
    pub fn new(rate: PacedRate) -> Self {
        Self {
            rate,
            paid_until: 0.0,
            log: VecDeque::new(),
            slice_started: 0.0,
            logged: 0.0,
            reserved: 0.0,
            shortage: None,
            last_observed: 0.0,
        }
    }

    /// How long a call stays in the log.
    fn span(&self) -> f64 {
        self.rate.window * (1.0 + MARGIN)
    }

    /// The time that one unit of cost takes to pay for.
    fn unit(&self) -> f64 {
        self.span() / self.rate.limit
    }

    fn cap(&self) -> f64 {
        self.rate.limit + self.rate.burst.map_or(0.0, |burst| burst - 1.0)
    }

    /// The fraction of the available limit that the fleet is using.
    pub fn load(&self) -> f64 {
        let room = self.shortage.map_or(self.rate.limit, |it| it.room.min(self.rate.limit));
        (self.logged + self.reserved) / room.max(1.0)
    }

    pub fn is_idle(&self) -> bool {
        self.log.is_empty() && self.shortage.is_none()
    }

    #[inline]
    pub fn expire(&mut self, now: f64) {
        while let Some(oldest) = self.log.front().filter(|it| it.at + self.span() <= now) {
            self.logged -= oldest.amount;
            self.log.pop_front();
        }
        self.shortage.take_if(|shortage| shortage.ends <= now);
    }

    /// When `cost` will fit. Infinity means not before some reserved cost has been claimed.
    #[inline]
    pub fn ready_at(&self, cost: f64) -> f64 {
        if cost == 0.0 {
            return 0.0;
        }
        let paced = self.rate.burst.map_or(0.0, |burst| {
            self.paid_until - (burst - cost).max(0.0) * self.unit() - TOLERANCE
        });
        let total = self.logged + self.reserved + cost.min(self.cap());
        let ready = paced.max(self.expiry_of(total - self.cap()));
        let Some(shortage) = self.shortage else { return ready };
        let excess = total - shortage.room;
        let has_room = self.expiry_of(excess).min(shortage.grows_from + excess * self.unit());
        let has_budget = if cost > shortage.budget { shortage.budget_ends } else { 0.0 };
        ready.max(has_room.min(shortage.ends)).max(has_budget)
    }

    /// When this much will have left the log.
    #[inline]
    fn expiry_of(&self, mut amount: f64) -> f64 {
        if amount <= 0.0 {
            return 0.0;
        }
        let last = self.log.iter().find(|slice| {
            amount -= slice.amount;
            amount <= 0.0
        });
        last.map_or(f64::INFINITY, |slice| slice.at + self.span())
    }

    #[inline]
    pub fn reserve(&mut self, cost: f64, now: f64) {
        self.reserved += cost;
        self.pay(cost, now);
    }

    #[inline]
    fn pay(&mut self, cost: f64, now: f64) {
        let time = cost * self.unit();
        self.paid_until += time;
        if let Some(shortage) = &mut self.shortage {
            shortage.budget -= cost;
            let longest = (self.rate.window * SLOWEST).min(shortage.ends - now);
            self.paid_until += (time / shortage.speed - time).min(longest).max(0.0);
        }
    }

    /// Moves from `now` to `later`. Idle time earns no credit, but the credit from refunds is kept.
    #[inline]
    pub fn advance(&mut self, now: f64, later: f64) {
        self.paid_until = self.paid_until.max(later + (self.paid_until - now).min(0.0));
        self.expire(later);
    }

    pub fn unreserve(&mut self, cost: f64, now: f64) {
        self.reserved -= cost;
        self.refund(cost, now);
    }

    /// Refunds can add up to a little credit, which lets calls go sooner than the pace.
    fn refund(&mut self, cost: f64, now: f64) {
        let time = cost * self.unit();
        let lowest = self.paid_until.min(now - time.max(self.rate.window * 2.0 * MARGIN));
        self.paid_until = (self.paid_until - time).max(lowest);
        if let Some(shortage) = &mut self.shortage {
            shortage.budget += cost;
        }
    }

    #[inline]
    pub fn forget_credit(&mut self, now: f64) {
        self.paid_until = self.paid_until.max(now);
    }

    /// Moves reserved cost into the log, as its call goes.
    #[inline]
    pub fn claim(&mut self, cost: f64, now: f64) -> LogPosition {
        self.reserved -= cost;
        self.record(cost, now);
        let in_margin = self.log.iter().take_while(|it| it.at <= now - self.rate.window);
        LogPosition {
            in_window: self.logged - in_margin.map(|slice| slice.amount).sum::<f64>(),
            in_slice: self.log.back().filter(|last| last.at == now).map_or(0.0, |last| last.amount),
        }
    }

    #[inline]
    fn record(&mut self, amount: f64, now: f64) {
        self.logged += amount;
        match self.log.back_mut() {
            _ if amount == 0.0 => {}
            Some(last) if now < self.slice_started + self.rate.window * SLICE => {
                *last = Slice { at: now.max(last.at), amount: last.amount + amount };
            }
            _ => {
                self.slice_started = now;
                self.log.push_back(Slice { at: now, amount });
            }
        }
    }

    /// Logs cost that went at an earlier time.
    pub fn record_late(&mut self, amount: f64, at: f64) {
        let (index, slice) = (self.log.partition_point(|it| it.at < at), self.rate.window * SLICE);
        self.logged += amount;
        match self.log.get_mut(index) {
            _ if amount == 0.0 => {}
            Some(next) if next.at < at + slice => next.amount += amount,
            _ => self.log.insert(index, Slice { at, amount }),
        }
    }

    /// The log since `start`, as the age and amount of each slice.
    pub fn spent_since(&self, start: f64, now: f64) -> impl Iterator<Item = (f64, f64)> {
        self.log.iter().filter(move |it| it.at > start).map(move |it| (now - it.at, it.amount))
    }

    /// Corrects the cost of the call that went `at`.
    pub fn settle(&mut self, change: f64, at: f64, now: f64) {
        if change > 0.0 {
            let more = change.min(self.rate.limit);
            self.pay(more, now);
            self.record(more, now);
        } else {
            let less = self.unrecord(-change, at, now);
            self.refund(less, now);
        }
    }

    /// Takes up to `amount` of the call that went `at` out of the log. Returns how much it took.
    pub fn unrecord(&mut self, amount: f64, at: f64, now: f64) -> f64 {
        let index = self.log.partition_point(|it| it.at < at);
        let has_lapsed = at + self.span() <= now;
        let Some(slice) = self.log.get_mut(index).filter(|_| !has_lapsed) else { return 0.0 };
        let taken = slice.amount.min(amount);
        slice.amount -= taken;
        self.logged -= taken;
        taken
    }

    fn logged_between(&self, start: f64, end: f64) -> f64 {
        self.log.iter().filter(|it| (start..end).contains(&it.at)).map(|it| it.amount).sum()
    }

    /// Applies the provider's figures from its response to the call that went `at`.
    pub fn observe(&mut self, allowance: Allowance, at: f64, position: LogPosition, now: f64) {
        let Allowance { remaining, reset, rounding } = allowance;
        let LogPosition { in_window, in_slice } = position;
        let PacedRate { limit, window, .. } = self.rate;
        if at < self.last_observed || at > now {
            return;
        }
        (self.last_observed, self.shortage) = (at, None);
        let margin = window * MARGIN;
        // A reset that is a window away says only when the latest call will be forgotten.
        let is_rolling = |reset: &f64| (0.9 * window..=1.1 * window + rounding).contains(reset);
        let deadline = reset.filter(|reset| !is_rolling(reset));
        // A fixed window that ends at the deadline does not count the calls before its start.
        let earlier = deadline.map_or(0.0, |deadline| {
            self.logged_between(at - window, at - window + deadline - rounding - margin)
        });
        let by_others = limit - remaining - (in_window - earlier).max(0.0);
        if by_others <= limit * SPARE {
            return;
        }
        // The limit that the user gave may be far above the provider's.
        let spare = limit.min((in_window + remaining) * 1.2) * SPARE;
        let room = in_window + remaining - spare;
        let budget = remaining - spare - (self.logged_between(at, f64::MAX) - in_slice).max(0.0);
        // The provider's reset may count from when it answered.
        let late = (now - at).min(margin.max(250_000.0));
        let budget_ends = deadline.map_or(0.0, |deadline| at + deadline + late);
        let mut speed = room / limit + 2.0 * SPARE;
        if let Some(left) = deadline.map(|it| at + it - rounding - now).filter(|it| *it > margin) {
            speed = speed.min(budget * self.unit() / left - by_others / limit);
        }
        self.shortage = Some(Shortage {
            room,
            // With a full log, the fleet's own calls will soon expire and make room.
            grows_from: now + (window * (in_window / limit / 4.0).max(1.0 / 16.0)).max(rounding),
            budget: budget - self.reserved,
            budget_ends,
            speed: speed.clamp(SLOWEST, 1.0),
            ends: match reset {
                // If the next response would come after the reset, the shortage lasts until then.
                Some(reset) if reset > margin => (at + reset + late).max(now + 2.0 * (now - at)),
                _ => budget_ends.max(now + window),
            },
        });
    }
}
