//! Limits on how often a node does something.

use crate::base::clock::{MILLISECOND, Micros, SECOND};

/// A token bucket measured in time: each use costs some, and up to `burst` can be spent ahead.
pub(super) struct TimeBudget {
    spent_until: Micros,
    burst: Micros,
}

impl TimeBudget {
    pub fn new(burst: Micros) -> Self {
        Self { spent_until: 0, burst }
    }

    pub fn ready_at(&self) -> Micros {
        self.spent_until.saturating_sub(self.burst)
    }

    pub fn is_half_full(&self, now: Micros) -> bool {
        self.ready_at() + self.burst / 2 <= now
    }

    pub fn spend(&mut self, now: Micros, cost: Micros) {
        self.spent_until = self.spent_until.max(now) + cost;
    }

    pub fn try_spend(&mut self, now: Micros, cost: Micros) -> bool {
        let ready = self.ready_at() <= now;
        if ready {
            self.spend(now, cost);
        }
        ready
    }
}

/// A timer whose period doubles, up to a second.
pub(super) struct Backoff {
    pub due: Micros,
    period: Micros,
}

impl Backoff {
    pub const SHORTEST: Micros = 30 * MILLISECOND;

    pub fn starting(now: Micros, period: Micros) -> Self {
        Self { due: now + period, period }
    }

    /// Goes back to the shortest period, and never puts off what is due sooner.
    pub fn hurry(&mut self, now: Micros) {
        *self = Self { due: self.due.min(now + Self::SHORTEST), period: Self::SHORTEST };
    }

    pub fn fires(&mut self, now: Micros) -> bool {
        let fires = self.due <= now;
        if fires {
            *self = Self::starting(now, (2 * self.period).clamp(Self::SHORTEST, SECOND));
        }
        fires
    }
}
