//! The budgets for early sends, which a syncer makes before its interval is up.

use super::backlog::{Backlog, Priority};
use super::budget::Budget;
use crate::base::clock::{MILLISECOND, Micros, SECOND};

/// Early sends are budgeted in microseconds of the store's time.
const FLEET_BUDGET_PER_SECOND: f64 = 250_000.0;
const COST_PER_CALL: f64 = 30.0;
const COST_PER_ENTRY: f64 = 4.0;

/// An early send gains little for a *cold* key, one that is seldom checked. So after a burst, such
/// keys share a few calls a second.
const COLD_CALLS_PER_SECOND: f64 = 50.0;
const COLD_BURST: f64 = 64.0;

/// However small the budget, a key near its limit is noticed within this.
const SLOWEST_LOOK: Micros = 5 * MILLISECOND;

#[derive(Default)]
pub(super) struct Pace {
    early: Budget,
    cold: Budget,
    /// A round is earned each interval, and up to a second's worth can be saved. While one is left
    /// the node is under light load, and an admission starts a round at once.
    rounds: Budget,
}

impl Pace {
    pub(super) fn earn(&mut self, now: Micros, nodes: u32, interval: Micros) {
        let per_second = FLEET_BUDGET_PER_SECOND / f64::from(nodes.max(8));
        self.early.earn(now, per_second, (per_second / 10.0).max(4.0 * COST_PER_CALL));
        self.cold.earn(now, COLD_CALLS_PER_SECOND, COLD_BURST);
        let rounds = SECOND as f64 / interval as f64;
        self.rounds.earn(now, rounds, rounds);
    }

    pub(super) fn has_light_load(&self) -> bool {
        self.rounds.left() >= 1.0
    }

    pub(super) fn spend_round(&mut self) {
        self.rounds.spend(self.rounds.left().clamp(0.0, 1.0));
    }

    /// Whether the budget may be too low to send an urgent key, so that waking the node would be in
    /// vain.
    pub(super) fn is_low(&self) -> bool {
        !self.early.has_plenty() || !self.cold.has_any()
    }

    /// How often to look for urgent keys while checks do not wake the node.
    pub(super) fn between_looks(&self) -> Micros {
        self.early.time_to_earn(COST_PER_CALL).clamp(MILLISECOND, SLOWEST_LOOK)
    }

    /// How long a key that the budget has held back waits before the node tries again.
    pub(super) fn until_early_send(&self, is_hot: bool) -> Micros {
        let until_allowed = if is_hot { 0 } else { self.cold.time_until(0.0) };
        until_allowed.max(self.between_looks())
    }

    /// The priorities that an early send for these tags may carry, or `None` if the budget allows
    /// no early send.
    pub(super) fn allows(
        &self,
        backlog: &Backlog,
        tags: u64,
        sends_early: bool,
    ) -> Option<&'static [Priority]> {
        let may_send_early = sends_early && (backlog.has_hot_key(tags) || self.cold.has_any());
        let has = |priority| backlog.tags_with(priority) & tags != 0;
        match (may_send_early && has(Priority::NearLimit), may_send_early && has(Priority::Urgent))
        {
            (true, _) | (_, true) if self.early.has_plenty() => {
                Some(&[Priority::NearLimit, Priority::Urgent])
            }
            (true, _) if self.early.has_any() => Some(&[Priority::NearLimit]),
            _ if has(Priority::Adjustment) && self.early.has_plenty() => Some(&[]),
            _ => None,
        }
    }

    pub(super) fn spend_early_batch(&mut self, entries: usize, is_hot: bool) {
        self.early.spend(COST_PER_CALL + COST_PER_ENTRY * entries as f64);
        if !is_hot && self.cold.has_any() {
            self.cold.spend(1.0);
        }
    }
}
