//! Counting a cost that nothing may refuse: an exempt key's, or one in an `unlimited` window.

use super::outcome::Intent;
use super::rate_table::RateTable;
use crate::base::digest::Digest;
use crate::limit::decision::Decision;
use crate::limit::quota::Quota;
use crate::limit::rate::MAX_QUOTA;
use crate::limit::rule::Rule;
use crate::limit::state::{Receipt, State};

/// A bucket's room can be taken by another thread between a look and a charge.
const ATTEMPTS: usize = 4;

impl RateTable {
    /// Whether a check with this quota is never refused here.
    #[inline]
    pub(crate) fn is_unlimited(&self, own: Option<Quota>) -> bool {
        self.applied(own).quota.is_unlimited(self.algorithm)
    }

    /// Counts a cost whatever is in use. A bucket takes only what it has room for, or the key would
    /// be in debt when its limit returns. An unlimited one is filled by the table's own rate.
    #[cold]
    pub(super) fn count(
        &self,
        key: &[u8],
        own: Option<Quota>,
        cost: u64,
        intent: Intent,
    ) -> (Decision, Receipt) {
        let (fingerprint, cost) = (self.fingerprint(key), cost.min(MAX_QUOTA));
        let fill = |own| {
            let (rule, state) = self.view(fingerprint, own);
            let check = self.check(fingerprint, own, cost.min(rule.remaining(state)));
            let decided = (check.cost > 0).then(|| check.decide(key, Intent::Check, false));
            decided.unwrap_or((true, Receipt::default()))
        };
        let receipt = match intent {
            Intent::Peek | Intent::Probe => None,
            _ if !self.is_bucket() => Some(
                self.check(fingerprint, own, cost).decide::<bool>(key, Intent::Charge, false).1,
            ),
            _ => {
                let own = if self.is_unlimited(own) {
                    self.is_unlimited(None).then_some(Quota::WIDEST_BUCKET)
                } else {
                    own
                };
                (0..ATTEMPTS).map(|_| fill(own)).find(|(is_done, _)| *is_done).map(|it| it.1)
            }
        };
        (Decision::UNLIMITED, receipt.unwrap_or_default())
    }

    /// As [`Self::view`], with what other nodes have reported, and without the credit in hand.
    pub(crate) fn view_known(&self, key: &[u8], own: Option<Quota>) -> (Rule<'_>, State) {
        let fingerprint = self.fingerprint(key);
        let (rule, state) = self.view(fingerprint, own);
        let state = match &self.feed {
            None => state,
            Some(feed) if self.table.find(fingerprint).is_none() => {
                self.remote_state(feed, Digest::of(key), self.applied(own).quota, || {
                    self.clock.now()
                })
            }
            Some(_) => rule.refund(state, self.credit_of(key), None).0,
        };
        (rule, state)
    }
}
