//! One key under the formulas of the manual, in exact arithmetic and with no shortcuts. Times are
//! microseconds, and waits are found by search and not by formula.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use tidegate::{Algorithm, Decision, Reason};

/// Where debt from unconditional charges stops growing.
const MOST_IN_A_BUCKET: u128 = 1 << 35;
const MOST_IN_A_FIXED_WINDOW: u128 = (1 << 44) - 1;
const MOST_IN_A_SLIDING_WINDOW: u128 = u32::MAX as u128;

#[derive(Clone, Copy)]
pub struct Rate<'e> {
    pub limit: u128,
    pub burst: u128,
    /// For a calendar's windows, their usual length.
    pub window: u128,
    /// The times at which a calendar's windows start. Without any, at multiples of `window`.
    pub edges: &'e [u128],
}

impl Rate<'_> {
    fn edges_until(&self, time: u128) -> u128 {
        match self.edges {
            [] => time / self.window,
            edges => edges.partition_point(|edge| *edge <= time) as u128,
        }
    }

    /// The window that holds this time.
    pub fn span(&self, time: u128) -> Range<u128> {
        let passed = self.edges_until(time);
        match self.edges {
            [] => passed * self.window..(passed + 1) * self.window,
            edges => edges[passed as usize - 1]..edges[passed as usize],
        }
    }
}

impl fmt::Debug for Rate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { limit, burst, window, edges } = self;
        write!(f, "{limit}/{window} burst {burst} from {:?}", edges.first())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Reference<'e> {
    pub algorithm: Algorithm,
    /// The one last applied. A bucket drains at it, and a window ends by it.
    pub rate: Rate<'e>,
    pub now: u128,
    /// A bucket's use times `window`, or this window's count.
    pub current: u128,
    pub previous: u128,
}

impl<'e> Reference<'e> {
    pub fn new(algorithm: Algorithm, rate: Rate<'e>, now: u128) -> Self {
        Self { algorithm, rate, now, current: 0, previous: 0 }
    }

    fn is_bucket(&self) -> bool {
        self.algorithm == Algorithm::TokenBucket
    }

    /// What has been used stays.
    pub fn under(self, rate: Rate<'e>) -> Self {
        Self { rate, ..self }
    }

    pub fn after(mut self, time: u128) -> Self {
        let turns = self.rate.edges_until(self.now + time) - self.rate.edges_until(self.now);
        (self.current, self.previous) = match turns {
            _ if self.is_bucket() => (self.current.saturating_sub(time * self.rate.limit), 0),
            0 => (self.current, self.previous),
            1 => (0, self.current),
            _ => (0, 0),
        };
        self.now += time;
        self
    }

    /// Rounded up, which for whole costs and bursts admits the same.
    fn used(&self) -> u128 {
        match self.algorithm {
            Algorithm::TokenBucket => self.current.div_ceil(self.rate.window),
            Algorithm::FixedWindow => self.current,
            Algorithm::SlidingWindow => {
                let Range { start, end } = self.rate.span(self.now);
                self.previous * (end - self.now) / (end - start) + self.current
            }
            _ => unreachable!(),
        }
    }

    pub fn remaining(&self) -> u128 {
        self.rate.burst.saturating_sub(self.used())
    }

    /// The first moment with at most `room` in use, or `None` if there is none.
    fn time_until(&self, room: u128) -> Option<Duration> {
        let (mut early, mut late) = match self.is_bucket() {
            true => (0, self.current / self.rate.limit.max(1) + 1),
            false => (0, 3 * self.rate.window),
        };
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
        let window = self.rate.window;
        self.current = match self.algorithm {
            Algorithm::TokenBucket => (self.current + cost * window).min(MOST_IN_A_BUCKET * window),
            Algorithm::FixedWindow => (self.current + cost).min(MOST_IN_A_FIXED_WINDOW),
            Algorithm::SlidingWindow => (self.current + cost).min(MOST_IN_A_SLIDING_WINDOW),
            _ => unreachable!(),
        };
    }

    pub fn refund(&mut self, cost: u128) {
        let each = if self.is_bucket() { self.rate.window } else { 1 };
        self.current = self.current.saturating_sub(cost * each);
    }

    pub fn reset(&mut self) {
        (self.current, self.previous) = (0, 0);
    }

    /// `frozen` stands for `reset_after` where a limit of 0 means that a bucket never drains.
    pub fn decide(&mut self, cost: u128, charges: bool, frozen: Duration) -> Decision {
        let (Rate { limit, burst, .. }, span) = (self.rate, self.rate.span(self.now));
        let window = Duration::from_micros((span.end - span.start) as u64);
        let (reason, retry_after) = if cost > burst || limit == 0 {
            (Some(Reason::NeverFits), window)
        } else if self.used() + cost > burst {
            (Some(Reason::OverLimit), self.time_until(burst - cost).unwrap())
        } else {
            (None, Duration::ZERO)
        };
        if charges && reason.is_none() {
            self.charge(cost);
        }
        Decision {
            allowed: reason.is_none(),
            limit: limit as u64,
            window,
            remaining: self.remaining() as u64,
            retry_after,
            reset_after: self.time_until(0).unwrap_or(frozen),
            reason,
            name: None,
        }
    }
}
