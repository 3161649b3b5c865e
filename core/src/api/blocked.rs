//! The answer for a key that is blocked. Its `retry_after` must also allow for the rates, which may
//! go on refusing after the block has ended.

use std::time::Duration;

use super::limiter::Limiter;
use crate::limit::decision::{Decision, Reason};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;

impl Limiter {
    /// Judges a blocked request by its rates alone, and charges nothing. `None` if the store must
    /// be asked.
    #[cold]
    pub(super) fn try_rates_alone(&self, request: &Request) -> Option<Decision> {
        let store = &self.shared().store;
        let mut peek =
            Request { is_waiting: false, bans: false, ..request.with_intent(Intent::Peek) };
        // This call also makes a forked child join its store. Otherwise the child would never learn
        // that the block was lifted.
        let peeked = store.try_decide(&mut peek);
        if request.intent == Intent::Peek {
            return peeked;
        }
        if peeked.is_none() && !self.shared().asked_blocks.contains(self.block_id(request)) {
            return None;
        }
        // A refusal applies its rate to the key, so that a bucket drains as the answer says.
        if !self.may_wait() && self.first_table().find(request.key).is_some() {
            return store.try_decide(&mut peek.with_intent(Intent::Probe));
        }
        peeked.or_else(|| Some(store.rate_set().decide(&mut peek, false)))
    }

    /// Records that the store has answered for a blocked key. No node admits the key during the
    /// block, so its use cannot grow, and the store need not be asked again.
    pub(super) fn note_asked(&self, request: &Request, decision: &Decision) {
        let is_answered = decision.reason != Some(Reason::StoreUnreachable);
        if request.is_blocked() && request.intent != Intent::Peek && is_answered {
            self.shared().asked_blocks.insert(self.block_id(request));
        }
    }

    /// Identifies one block of one key under one set of rates.
    fn block_id(&self, request: &Request) -> u64 {
        let rates = request.quotas.iter().fold(0, |all: u64, quota| all.rotate_left(7) ^ quota.0);
        self.first.fingerprint(request.key) ^ request.blocked_until ^ rates
    }

    /// The refusal of a blocked request, given what the rates alone say of it.
    #[cold]
    pub(super) fn blocked(&self, request: &Request, by_rates: Decision) -> Decision {
        let left = Duration::from_micros(request.blocked_for);
        let by_rates = match by_rates.reason {
            Some(Reason::OverLimit | Reason::NeverFits) => by_rates,
            _ => {
                let first = self.first_table();
                let rule = first.rule(request.own(0), first.clock.coarse());
                let window = Duration::from_micros(rule.length());
                Decision { limit: rule.limit(), window, ..Decision::UNLIMITED }
            }
        };
        Decision {
            allowed: false,
            remaining: 0,
            retry_after: by_rates.retry_after.max(left),
            reset_after: by_rates.reset_after.max(left),
            reason: Some(Reason::Blocked),
            ..by_rates
        }
    }
}
