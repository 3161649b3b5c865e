//! Charging an estimate now, and the true cost later.

use std::fmt;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::async_verbs::unanswered;
use super::limiter::{Limiter, Shared};
use crate::base::error::Error;
use crate::base::future::Pending;
use crate::base::key::Key;
use crate::limit::decision::Decision;
use crate::limit::options::Algorithm;
use crate::limit::state::Receipt;
use crate::local::outcome::Intent;
use crate::local::rate_set::{OwnRates, Request};
use crate::store::task;

/// A check whose cost can be corrected once. If it is dropped unsettled, the estimate stands.
///
/// ```
/// let tokens = tidegate::Limiter::new("1000/day")?;
/// let reservation = tokens.reserve("acme", 900);
/// assert!(reservation.decision.allowed);
/// reservation.settle(150)?;
/// assert_eq!(tokens.peek("acme", 1).remaining, 850);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[must_use = "a check limits nothing unless its `decision` is read"]
pub struct Reservation {
    /// The answer to the check.
    pub decision: Decision,
    /// `None` if nothing was charged.
    charge: Option<ReservedCost>,
}

struct ReservedCost {
    /// Only the needed parts of the limiter, since each `Arc` costs two atomic operations.
    shared: Arc<Shared>,
    own_rates: Option<Arc<OwnRates>>,
    key: SmallVec<[u8; 64]>,
    cost: u64,
    /// For each table.
    receipts: SmallVec<[Receipt; 1]>,
}

impl Limiter {
    /// [`check`](Self::check) for an estimate, which [`Reservation::settle`] corrects.
    #[inline]
    pub fn reserve(&self, key: impl Key, cost: u64) -> Reservation {
        key.with_bytes(|key| self.reserve_bytes(key, cost))
    }

    fn reserve_bytes(&self, key: &[u8], cost: u64) -> Reservation {
        let (shared, fingerprint) = (&*self.as_built, self.first.fingerprint(key));
        if shared.is_one_local_rate
            && !self.needs_request(fingerprint)
            && let Some((decision, receipt)) = self.first_check(fingerprint, cost).attempt()
        {
            let decision = self.conclude(decision, key, fingerprint);
            return self.reservation(decision, key, cost, smallvec![receipt]);
        }
        self.reserve_in_full(key, cost)
    }

    #[inline(never)]
    fn reserve_in_full(&self, key: &[u8], cost: u64) -> Reservation {
        let mut request = self.request(key, cost, Intent::Check);
        let decision = self.decide(&mut request, None);
        self.reservation_of(&request, decision)
    }

    /// [`reserve`](Self::reserve) for any executor. The check starts at once.
    pub fn reserve_async(&self, key: impl Key, cost: u64) -> Pending<Reservation> {
        if !self.may_wait() {
            return Pending::ready(self.reserve(key, cost));
        }
        let (limiter, deadline) = (self.clone(), self.deadline());
        let key = key.with_bytes(<[u8]>::to_vec);
        let reserve = async move {
            let mut request = limiter.request(&key, cost, Intent::Check);
            let decision = match limiter.try_decide(&mut request) {
                Some(decision) => decision,
                None => limiter.ask(&mut request, deadline).await,
            };
            limiter.reservation_of(&request, decision)
        };
        task::start(reserve, || Reservation { decision: unanswered(), charge: None })
    }

    fn reservation_of(&self, request: &Request, decision: Decision) -> Reservation {
        let receipts = &request.receipts[..self.tables().len()];
        self.reservation(decision, request.key, request.cost, SmallVec::from_slice(receipts))
    }

    #[inline(always)]
    fn reservation(
        &self,
        decision: Decision,
        key: &[u8],
        cost: u64,
        receipts: SmallVec<[Receipt; 1]>,
    ) -> Reservation {
        // A dry run that would have refused has charged nothing.
        let charge = decision.reason.is_none().then(|| ReservedCost {
            shared: self.as_built.clone(),
            own_rates: self.own_rates.clone(),
            key: SmallVec::from_slice(key),
            cost,
            receipts,
        });
        Reservation { decision, charge }
    }
}

impl Reservation {
    /// Makes `actual` the cost, in the windows that were charged, whether or not it fits. It never
    /// waits: the store is told in the background. After a refusal it does nothing.
    #[inline]
    pub fn settle(self, actual: u64) -> Result<(), Error> {
        match &self.charge {
            Some(charge) if charge.cost != actual => charge.settle(actual),
            _ => Ok(()),
        }
    }
}

impl ReservedCost {
    fn settle(&self, actual: u64) -> Result<(), Error> {
        let Self { shared, own_rates, key, cost, receipts } = self;
        let (table, adds, difference) = (&shared.tables[0], actual > *cost, actual.abs_diff(*cost));
        if !adds && table.is_synced() {
            shared.store.require_lowering("settling for less")?;
        }
        let own = own_rates.as_ref().and_then(|own_rates| own_rates.get(0));
        let check = table.check(table.fingerprint(key), own, difference);
        if shared.is_one_local_rate && check.attempt_to_settle(receipts[0], adds) {
            return Ok(());
        }
        let limiter = Limiter {
            check_fns: shared.own_check_fns,
            first: table.clone(),
            as_built: shared.clone(),
            own_rates: own_rates.clone(),
        };
        if adds {
            limiter.adjust(actual, || self.add(&limiter, difference))
        } else {
            let store = &limiter.shared().store;
            limiter.adjust(difference, || store.refund(key, difference, Some(receipts)))
        }
    }

    /// Charges more cost. Windows that have ended since the reservation are skipped, except that a
    /// sliding window just ended still counts towards the current one.
    fn add(&self, limiter: &Limiter, more: u64) -> Result<(), Error> {
        let Self { key, receipts, .. } = self;
        let mut request = limiter.request(key, more, Intent::Charge);
        for (number, (table, receipt)) in limiter.tables().iter().zip(receipts).enumerate() {
            let ended = table.windows_since(request.own(number), *receipt);
            request.spared |= u8::from(ended > 0) << number;
            if ended == 1 && table.algorithm == Algorithm::SlidingWindow {
                limiter.shared().store.charge_previous(number, key, more, *receipt)?;
            }
        }
        let _ = limiter.decide(&mut request, None);
        Ok(())
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("decision", &self.decision).finish_non_exhaustive()
    }
}
