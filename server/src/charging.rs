//! What a request is charged, and whether it is admitted.
//!
//! Envoy can check a request with 0 hits and report its cost after the response. The report looks
//! like any other request, and its answer is ignored. So, as in envoyproxy/ratelimit, a cost that a
//! fixed window refuses is still charged, and 0 hits are refused once the count is past the limit.

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;

use tidegate::{Decision, Error, Mode, Pending, Reason};

use crate::config::Rule;
use crate::counter::{Counter, InUse};
use crate::metrics::Outcome;

/// One descriptor that a limit applies to.
pub struct Check<'r> {
    /// Its position in the request.
    pub position: usize,
    /// `None` if the descriptor brought its own limit.
    pub rule: Option<&'r Rule>,
    pub counter: &'r Counter,
    /// `None` if the rule is unlimited.
    pub limiter: Option<InUse<'r>>,
    pub key: Cow<'r, str>,
    pub cost: u64,
    pub role: Role,
    pub progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The request must fit it.
    Enforced,
    /// The request must fit all of some group.
    Quota {
        group: usize,
    },
    Shadow,
    Refund,
    Unlimited,
}

#[derive(Default)]
pub struct Progress {
    /// The calls of all descriptors start before any is awaited, so that round trips overlap.
    pending: Option<Pending<Decision>>,
    decision: Option<Decision>,
    /// Whether the limiter has been asked to charge the cost, and has not been given it back.
    is_checked: bool,
}

/// Charges a request's checks, gives each its decision, and returns whether it is admitted.
///
/// `groups` is the number of quota groups. With `spares_others`, a refused request is charged only
/// to the descriptors that it does not fit.
pub async fn charge(
    checks: &mut [Check<'_>],
    groups: usize,
    spares_others: bool,
) -> Result<bool, Error> {
    for check in checks.iter() {
        check.prepare()?;
    }
    let must_spare = |checks: &[Check]| {
        let may_be_a_report = || checks.iter().any(|it| it.is_over() && it.is_charged_anyway());
        !is_admitted(checks, groups) && (spares_others || !may_be_a_report())
    };
    // Looking first keeps a flood of refusals from holding the others' room, even for a moment.
    if checks.len() > 1 && (spares_others || checks.iter().any(|it| !it.counter.is_fixed_window)) {
        ask(checks, Check::start_peek).await;
        if must_spare(checks) {
            ask(checks, |it| if it.is_over() { it.start_check() } else { None }).await;
        }
    }
    if !must_spare(checks) {
        ask(checks, Check::start_check).await;
    }
    for check in checks.iter_mut().filter(|it| it.progress.is_checked && it.is_charged_anyway()) {
        Box::pin(check.overdraw()).await;
    }
    if must_spare(checks) {
        checks.iter_mut().for_each(Check::give_back);
    }
    Ok(is_admitted(checks, groups))
}

fn is_admitted(checks: &[Check], groups: usize) -> bool {
    let has_room = |role| !checks.iter().any(|check| check.role == role && check.is_over());
    has_room(Role::Enforced)
        && (groups == 0 || (0..groups).any(|group| has_room(Role::Quota { group })))
}

async fn ask<'r>(
    checks: &mut [Check<'r>],
    start: impl Fn(&mut Check<'r>) -> Option<Pending<Decision>>,
) {
    for check in checks.iter_mut() {
        check.progress.pending = start(check);
    }
    for Check { progress, role, .. } in checks {
        if let Some(pending) = progress.pending.take() {
            let mut decision = pending.await;
            if *role == Role::Refund {
                (decision.allowed, decision.reason) = (true, None);
            }
            progress.decision = Some(decision);
        }
    }
}

impl Check<'_> {
    /// `None` for an unlimited rule.
    pub fn decision(&self) -> Option<Decision> {
        self.progress.decision
    }

    pub fn is_over(&self) -> bool {
        matches!(self.role, Role::Enforced | Role::Quota { .. })
            && self.decision().is_some_and(|decision| !decision.allowed)
    }

    /// Whether it was within its limit, as was the rest of its quota group.
    pub fn has_passed(&self, all: &[Self]) -> bool {
        let is_quota = matches!(self.role, Role::Quota { .. });
        !(self.is_over() || is_quota && all.iter().any(|it| it.role == self.role && it.is_over()))
    }

    pub fn outcome(&self) -> Outcome {
        let Some(decision) = self.decision() else { return Outcome::Ok };
        match self.role {
            Role::Refund => Outcome::Refunded,
            _ if self.is_over() => Outcome::OverLimit,
            _ if decision.reason.is_some() => Outcome::Shadow,
            _ if !self.progress.is_checked => Outcome::Uncharged,
            _ if decision.remaining.saturating_mul(5) < decision.limit => Outcome::NearLimit,
            _ => Outcome::Ok,
        }
    }

    /// Whether its cost did not fit, and counts all the same.
    ///
    /// Any rate but one fixed window carries cost into later windows, where refusals that were
    /// charged would lock out a client that keeps trying. So there only what looks like a report
    /// counts.
    fn is_charged_anyway(&self) -> bool {
        let reason = self.decision().and_then(|decision| decision.reason);
        matches!(reason, Some(Reason::OverLimit | Reason::NeverFits))
            && (self.counter.is_fixed_window
                || self.cost > 1 && self.counter.is_postpaid.load(Relaxed))
    }

    fn prepare(&self) -> Result<(), Error> {
        match &self.limiter {
            Some(limiter) if self.role == Role::Refund => {
                return limiter.refund(&*self.key, self.cost);
            }
            Some(_) if self.asks_for_room() => self.counter.is_postpaid.store(true, Relaxed),
            _ => {}
        }
        Ok(())
    }

    /// Where refusals of 1 are not charged, the count may never pass the limit. So there 0 hits ask
    /// whether any room is left.
    fn asks_for_room(&self) -> bool {
        self.cost == 0 && !self.counter.is_fixed_window
    }

    fn start_peek(&mut self) -> Option<Pending<Decision>> {
        let cost = match self.role {
            Role::Refund => 0,
            _ if self.asks_for_room() => 1,
            _ => self.cost,
        };
        Some(self.limiter.as_ref()?.peek_async(&*self.key, cost))
    }

    fn start_check(&mut self) -> Option<Pending<Decision>> {
        // A lease always has credit for a cost of 0.
        let is_free_on_lease = self.cost == 0 && self.limiter.as_ref()?.mode() == Mode::Leased;
        if self.role == Role::Refund || self.asks_for_room() || is_free_on_lease {
            return self.start_peek();
        }
        if std::mem::replace(&mut self.progress.is_checked, true) {
            return None;
        }
        Some(self.limiter.as_ref()?.check_async(&*self.key, self.cost))
    }

    /// Undoes a charge that fitted. A store that cannot lower a count keeps it, and admits less.
    fn give_back(&mut self) {
        if let (Some(limiter), Some(decision)) = (&self.limiter, &mut self.progress.decision)
            && self.progress.is_checked
            && decision.reason.is_none()
            && limiter.refund(&*self.key, self.cost).is_ok()
        {
            decision.remaining = decision.remaining.saturating_add(self.cost);
            self.progress.is_checked = false;
        }
    }

    /// Charges a cost that did not fit.
    async fn overdraw(&mut self) {
        let (Some(limiter), Some(refusal)) = (&self.limiter, &mut self.progress.decision) else {
            return;
        };
        // One hit past the limit is enough to refuse all else. More would send a flood to the store.
        if self.cost <= 1 {
            let is_at_limit = |it: Decision| it.reason.is_none() && it.remaining == 0;
            if self.cost == 0 || !is_at_limit(limiter.peek_async(&*self.key, 0).await) {
                return;
            }
        }
        let mut cost = self.cost;
        // Credit that stayed in hand would go on admitting, so the part that fits is checked first.
        if cost > 1 && limiter.mode() == Mode::Leased {
            let fitting = limiter.peek_async(&*self.key, 0).await.remaining.min(cost);
            if limiter.check_async(&*self.key, fitting).await.reason.is_none() {
                cost -= fitting;
            }
        }
        // A cost has a maximum, and `charge` fails otherwise only while the server stops.
        let _ = limiter.charge(&*self.key, cost.min(refusal.limit.max(u32::MAX.into())));
        if self.cost > 1 {
            let after = limiter.peek_async(&*self.key, 1).await;
            (refusal.remaining, refusal.retry_after) = (after.remaining, after.retry_after);
        }
    }
}
