//! A token bucket that paces a node's own calls.

use crate::base::clock::{Micros, SECOND};

/// Units earned at a steady rate up to a cap. Spending can leave it in debt.
#[derive(Debug, Default)]
pub(super) struct Budget {
    per_second: f64,
    cap: f64,
    /// How far below the cap it is, so that it starts full whatever the cap.
    spent: f64,
    at: Micros,
}

impl Budget {
    pub(super) fn earn(&mut self, now: Micros, per_second: f64, cap: f64) {
        let earned = now.saturating_sub(self.at) as f64 / SECOND as f64 * per_second;
        *self = Self { per_second, cap, spent: (self.spent - earned).max(0.0), at: now };
    }

    pub(super) fn spend(&mut self, units: f64) {
        self.spent += units;
    }

    /// Spends units even if none are left. The debt is capped, so that a long overload does not
    /// take as long again to make up.
    pub(super) fn spend_within_debt(&mut self, units: f64) {
        self.spent = (self.spent + units).min(2.0 * self.cap);
    }

    pub(super) fn left(&self) -> f64 {
        self.cap - self.spent
    }

    pub(super) fn has_any(&self) -> bool {
        self.spent < self.cap
    }

    /// Whether half of the cap is left. The rest is kept for the most important calls.
    pub(super) fn has_plenty(&self) -> bool {
        self.spent <= self.cap / 2.0
    }

    pub(super) fn time_to_earn(&self, units: f64) -> Micros {
        (units / self.per_second * SECOND as f64) as Micros
    }

    /// The time until more than this part of the cap is left.
    pub(super) fn time_until(&self, part: f64) -> Micros {
        self.time_to_earn(self.cap * part - self.left()) + 1
    }
}
