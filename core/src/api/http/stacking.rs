//! Several limits on one request, of which some share their counts.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::api::limiter::Limiter;
use crate::base::log::warn;
use crate::limit::decision::{Decision, Reason};

/// The result of one limit's check of a request. It identifies its limiter by address, so keep the
/// limiter alive for as long as this is used.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    limiter_id: usize,
    has_own_rates: bool,
    /// All that the request has cost under this limiter and key, if it was admitted.
    cost: u64,
    /// The part of `cost` that this limit charged.
    charged: u64,
    /// The answer to give.
    pub decision: Decision,
}

impl Charge {
    /// Whether the charge went to this limiter's counts, which limiters from `with_rate` share.
    #[inline]
    pub fn is_to(&self, limiter: &Limiter) -> bool {
        self.limiter_id == limiter.id()
    }

    /// The decision after a refund of what was [`due`](Bill::due). `outcome` is the refund's
    /// result.
    pub fn after_refund(&self, outcome: Result<(), impl Display>) -> Decision {
        static WARNED: AtomicBool = AtomicBool::new(false);
        // The response is on its way, and must not fail for this.
        if let Err(error) = outcome {
            if !WARNED.swap(true, Relaxed) {
                warn(&format!("a request could not be refunded: {error}"));
            }
            return self.decision;
        }
        let remaining = self.decision.remaining.saturating_add(self.charged);
        Decision { remaining, ..self.decision }
    }
}

/// What a request owes one limit. Limits that share their counts and key charge a request once, at
/// the highest of their costs, and each judges it by its own rate.
#[derive(Clone, Copy, Debug)]
pub struct Bill {
    paid: u64,
    due: u64,
}

impl Bill {
    /// `earlier` is the request's latest admission to these counts under the same key.
    #[inline]
    pub fn new(cost: u64, earlier: Option<&Charge>) -> Self {
        let paid = earlier.map_or(0, |earlier| earlier.cost);
        Self { paid, due: cost.saturating_sub(paid) }
    }

    /// The cost to check. A check of 0 tests whether what was paid fits this limit's rate.
    #[inline]
    pub fn due(&self) -> u64 {
        self.due
    }

    /// The earlier decision, if nothing is due and the rates are the same, so that no check is
    /// needed.
    #[inline]
    pub fn standing(&self, limiter: &Limiter, earlier: Option<&Charge>) -> Option<Decision> {
        let has_same_rates =
            |earlier: &&Charge| !earlier.has_own_rates && limiter.own_rates.is_none();
        earlier.filter(|_| self.due == 0).filter(has_same_rates).map(|earlier| earlier.decision)
    }

    /// Takes the answer to the check of what was [`due`](Self::due).
    #[inline]
    pub fn settle(&self, limiter: &Limiter, mut decision: Decision) -> Charge {
        // What was paid stays, since a handler may have run. A retry pays it again, so a client
        // that waited only for the rest to fit would be refused for ever.
        if self.paid > 0 && !decision.allowed && decision.reason == Some(Reason::OverLimit) {
            decision.retry_after = decision.retry_after.max(decision.reset_after);
        }
        let (limiter_id, has_own_rates) = (limiter.id(), limiter.own_rates.is_some());
        // A dry run admits with a reason, and charges nothing then.
        let charged = if decision.reason.is_none() { self.due } else { 0 };
        Charge { limiter_id, has_own_rates, cost: self.paid + self.due, charged, decision }
    }
}
