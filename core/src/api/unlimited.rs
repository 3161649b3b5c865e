//! Checks that cannot be refused: an exempt key's, and those of `unlimited` windows.

use super::limiter::Limiter;
use crate::limit::decision::Decision;
use crate::limit::quota::Quota;
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;

impl Limiter {
    /// Records which of a request's rates are unlimited. If all are, the request counts as exempt.
    #[inline]
    pub(super) fn note_unlimited(&self, request: &mut Request) {
        let mut are_all = true;
        for (number, table) in self.tables().iter().enumerate() {
            let is_unlimited = table.is_unlimited(request.own(number));
            if is_unlimited && table.is_bucket() {
                request.quotas[number] = Quota::WIDEST_BUCKET;
                request.unlimited_buckets |= 1 << number;
            }
            are_all &= is_unlimited;
        }
        request.is_exempt |= are_all;
    }

    /// Admits an exempt request and counts its cost. It never waits: the store is told in the
    /// background.
    #[cold]
    pub(super) fn admit_exempt(&self, request: &mut Request) -> Decision {
        if matches!(request.intent, Intent::Check | Intent::Charge) {
            let mut charge = Request { is_waiting: false, ..request.with_intent(Intent::Charge) };
            let _ = self.shared().store.try_decide(&mut charge);
            request.receipts = charge.receipts;
        }
        Decision::UNLIMITED
    }
}

/// A store judges an unlimited bucket as [`Quota::WIDEST_BUCKET`]. This replaces that bucket's
/// figures, which would mean nothing to a client.
#[inline]
pub(super) fn without_widest_bucket(request: &Request, decision: Decision) -> Decision {
    if request.unlimited_buckets == 0 || decision.limit != u64::from(Quota::WIDEST_BUCKET.refill())
    {
        return decision;
    }
    let Decision { limit, remaining, .. } = Decision::UNLIMITED;
    Decision { limit, remaining: if decision.allowed { remaining } else { 0 }, ..decision }
}
