//! One key under the formulas of the manual, in exact arithmetic and with no shortcuts. Times are
//! microseconds, and waits are found by search and not by formula.

use std::time::Duration;

use tidegate::{Algorithm, Decision, Reason};

/// Where debt from unconditional charges stops growing.
const MOST_IN_A_BUCKET: u128 = 1 << 35;
const MOST_IN_A_WINDOW: u128 = u32::MAX as u128;

#[derive(Clone, Copy, Debug)]
pub struct Reference {
    pub algorithm: Algorithm,
    pub limit: u128,
    pub burst: u128,
    pub window: u128,
    pub now: u128,
    /// A bucket's use times `window`, or this window's count.
    pub current: u128,
    pub previous: u128,
}

impl Reference {
    fn is_bucket(&self) -> bool {
        self.algorithm == Algorithm::TokenBucket
    }

    pub fn after(mut self, time: u128) -> Self {
        let turns = (self.now + time) / self.window - self.now / self.window;
        (self.current, self.previous) = match turns {
            _ if self.is_bucket() => (self.current.saturating_sub(time * self.limit), 0),
            0 => (self.current, self.previous),
            1 => (0, self.current),
            _ => (0, 0),
        };
        self.now += time;
        self
    }

    /// Rounded up, which for whole costs and bursts admits the same.
    fn used(&self) -> u128 {
        let to_come = self.window - self.now % self.window;
        match self.algorithm {
            Algorithm::TokenBucket => self.current.div_ceil(self.window),
            Algorithm::FixedWindow => self.current,
            Algorithm::SlidingWindow => self.previous * to_come / self.window + self.current,
        }
    }

    pub fn remaining(&self) -> u128 {
        self.burst.saturating_sub(self.used())
    }

    /// The first moment with at most `room` in use, or `None` if there is none.
    fn time_until(&self, room: u128) -> Option<Duration> {
        let (mut early, mut late) =
            (0, (self.current / self.limit.max(1)).max(self.window) * 2 + 1);
        if self.after(late).used() > room {
            return None;
        }
        while early < late {
            let middle = (early + late) / 2;
            if self.after(middle).used() <= room {
                late = middle;
            } else {
                early = middle + 1;
            }
        }
        Some(Duration::from_micros(late.min(1 << 62) as u64))
    }

    pub fn charge(&mut self, cost: u128) {
        self.current = match self.is_bucket() {
            true => (self.current + cost * self.window).min(MOST_IN_A_BUCKET * self.window),
            false => (self.current + cost).min(MOST_IN_A_WINDOW),
        };
    }

    pub fn refund(&mut self, cost: u128) {
        let each = if self.is_bucket() { self.window } else { 1 };
        self.current = self.current.saturating_sub(cost * each);
    }

    pub fn reset(&mut self) {
        (self.current, self.previous) = (0, 0);
    }

    /// `frozen` stands for `reset_after` where a limit of 0 means that a bucket never drains.
    pub fn decide(&mut self, cost: u128, charges: bool, frozen: Duration) -> Decision {
        let window = Duration::from_micros(self.window as u64);
        let (reason, retry_after) = if cost > self.burst || self.limit == 0 {
            (Some(Reason::NeverFits), window)
        } else if self.used() + cost > self.burst {
            (Some(Reason::OverLimit), self.time_until(self.burst - cost).unwrap())
        } else {
            (None, Duration::ZERO)
        };
        if charges && reason.is_none() {
            self.charge(cost);
        }
        Decision {
            allowed: reason.is_none(),
            limit: self.limit as u64,
            window,
            remaining: self.remaining() as u64,
            retry_after,
            reset_after: self.time_until(0).unwrap_or(frozen),
            reason,
        }
    }
}
