//! The first attempt at a check: a known key, the rate last applied to it, and one swap. It gives
//! up with nothing changed if anything is unusual.
//!
//! Where its [`Shape`] is a constant, a limiter pays for no branch that it does not use.

use super::check::{Check, Restriction, judge};
use super::outcome::{Answer, Intent, Verdict};
use super::rate_table::{RateTable, Shape};
use crate::base::atomic::{back_off, rarely};
use crate::base::clock::Micros;
use crate::limit::rule::Rule;
use crate::limit::state::{REFUSED, Receipt, State};
use crate::table::slot::{Entry, Swap};

/// How often one of several limits is tried again when other threads keep changing its key.
const RETRIES: u32 = 4;

/// A check whose key is in the table under the check's rate. The entry's word may be torn.
#[derive(Clone, Copy)]
pub(crate) struct Attempt<'c> {
    pub(super) check: Check<'c>,
    pub(super) entry: Entry<'c>,
}

/// What a judged check must write.
#[derive(Clone, Copy)]
pub(super) struct WritePlan {
    next: State,
    pub receipt: Receipt,
    pub admits: bool,
    is_urgent: bool,
}

impl RateTable {
    /// The entry on which to attempt a check. It misses the few keys that are not in their home
    /// group. `shape` must be the table's, here and below.
    #[inline(always)]
    pub(crate) fn guess(&self, shape: Shape, fingerprint: u64) -> Option<Entry<'_>> {
        if self.decides_alone(shape) { self.table.guess(fingerprint) } else { None }
    }
}

impl<'c> Check<'c> {
    #[inline(always)]
    pub(crate) fn on(&self, shape: Shape, entry: Entry<'c>) -> Option<Attempt<'c>> {
        (self.can_fit(shape) && RateTable::is_applied(shape, &entry, self.applied))
            .then_some(Attempt { check: *self, entry })
    }

    /// A whole attempt, for a caller that does not know the table's shape.
    pub(crate) fn attempt<A: Answer>(&self) -> Option<(A, Receipt)> {
        if !self.table.decides_alone(self.table.shape()) {
            return None;
        }
        self.attempt_on(&self.table.table.find_torn(self.fingerprint)?)
    }

    #[inline(never)]
    fn attempt_on<A: Answer>(&self, entry: &Entry<'c>) -> Option<(A, Receipt)> {
        let (table, shape) = (self.table, self.table.shape());
        let attempt = self.on(shape, *entry)?;
        let rule = attempt.coarse_rule(shape, table.clock.coarse());
        // The arms are the same, so that the compiler makes one copy for buckets and one for
        // windows.
        match rule.unwrap_or_else(|| table.rule_as(shape, self.applied.quota, table.clock.now())) {
            rule @ Rule::Bucket(_) => attempt.finish_by(shape, rule),
            rule @ Rule::Window(_) => attempt.finish_by(shape, rule),
        }
    }

    /// Charges a key that another thread has just changed, if the cost still fits.
    #[cold]
    #[inline(never)]
    pub(super) fn admit_again<A: Answer>(self) -> Option<(A::Draft, Receipt)> {
        let (table, shape) = (self.table, self.table.shape());
        for _ in 0..RETRIES {
            let attempt = self.on(shape, table.table.find(self.fingerprint)?)?;
            let (answer, plan) = attempt.plan_admission::<A>(shape, table.clock.coarse())?;
            if attempt.write(shape, &plan) {
                return Some((answer, plan.receipt));
            }
        }
        None
    }

    /// Decides a check whose cost can fit and whose key may be new, outside an outage.
    #[inline]
    pub(crate) fn enter_and_decide<A: Answer>(&self, key: &[u8]) -> A {
        let entry = self.table.enter_new(key, self.fingerprint, self.applied);
        let attempted = entry.and_then(|entry| self.attempt_on(&entry));
        attempted.unwrap_or_else(|| self.decide(key, Intent::Check, false)).0
    }

    /// Adds the cost to the charge with this receipt, or takes it off, if that fits and the store
    /// need hear of nothing but a higher count. Returns whether it did.
    pub(crate) fn attempt_to_settle(&self, receipt: Receipt, adds: bool) -> bool {
        let settle = |shape: Shape| {
            let mut attempt = self.on(shape, self.table.guess(shape, self.fingerprint)?)?;
            let rule = attempt.current_rule(shape, self.table.clock.coarse())?;
            let state = attempt.entry.state();
            if adds {
                let is_same_window =
                    matches!(rule, Rule::Bucket(_)) || rule.receipt(state) == receipt;
                if !is_same_window || !attempt.fits(&rule) {
                    return None;
                }
                return Some(attempt.write(shape, &attempt.plan::<bool>(shape, rule, true)?.1));
            }
            let (next, sent) = rule.refund(state, self.cost, Some(receipt));
            Some((!shape.is_synced || sent == 0) && attempt.entry.swap(next) == Swap::Done)
        };
        settle(self.table.shape()) == Some(true)
    }
}

impl<'c> Attempt<'c> {
    #[inline(always)]
    pub(crate) fn slot(&self) -> usize {
        self.entry.index()
    }

    /// `now` is a coarse reading. It must be from after the entry was loaded, or the rule may
    /// refuse what fits. `None` if the check needs a finer clock.
    #[inline(always)]
    fn coarse_rule(&self, shape: Shape, now: Micros) -> Option<Rule<'c>> {
        let (Check { table, applied, cost, .. }, state) = (self.check, self.entry.state());
        let rule = table.rule_as(shape, applied.quota, now);
        if !table.applied_trusts_coarse_clock(shape.algorithm, applied) {
            rarely();
            let stays_light = matches!(rule, Rule::Bucket(it) if it.stays_light(state, cost));
            // A refusal stamps nothing, so a key that is being refused needs no finer clock either.
            let is_refused_again = state & REFUSED != 0 && !rule.fits(state, cost);
            if !stays_light && !is_refused_again {
                return None;
            }
        }
        Some(rule)
    }

    /// [`Self::coarse_rule`], but also `None` if the key's window has turned, so that what follows
    /// need not allow for that.
    #[inline(always)]
    pub(super) fn current_rule(&self, shape: Shape, now: Micros) -> Option<Rule<'c>> {
        match self.coarse_rule(shape, now)? {
            Rule::Window(window) if !window.is_current(self.entry.state()) => None,
            rule => Some(rule),
        }
    }

    /// `None` unless the cost fits.
    #[inline(always)]
    pub(super) fn plan_admission<A: Answer>(
        &self,
        shape: Shape,
        now: Micros,
    ) -> Option<(A::Draft, WritePlan)> {
        let rule = self.current_rule(shape, now)?;
        if self.fits(&rule) { self.plan::<A>(shape, rule, true) } else { None }
    }

    /// Charges both, or returns `None` with neither charged. `undo` must take back the first's
    /// charge.
    #[inline(always)]
    pub(crate) fn admit_both<A: Answer>(
        [first, second]: [Self; 2],
        shapes: [Shape; 2],
        now: Micros,
        undo: impl FnOnce(Receipt),
    ) -> Option<A::Draft> {
        let (answer, plan) = first.plan_admission::<A>(shapes[0], now)?;
        let (mut second_answer, second_plan) = second.plan_admission::<A>(shapes[1], now)?;
        if !first.write(shapes[0], &plan) {
            return None;
        }
        if !second.write(shapes[1], &second_plan) {
            let Some((again, _)) = second.check.admit_again::<A>() else {
                undo(plan.receipt);
                return None;
            };
            second_answer = again;
        }
        Some(answer.tighter(A::numbered(second_answer, 1)))
    }

    #[inline(always)]
    pub(super) fn fits(&self, rule: &Rule) -> bool {
        rule.fits(self.entry.state(), self.check.cost)
    }

    #[inline(always)]
    pub(super) fn plan<A: Answer>(
        &self,
        shape: Shape,
        rule: Rule<'c>,
        fits: bool,
    ) -> Option<(A::Draft, WritePlan)> {
        let (intent, restriction) = (Intent::Check, Restriction::None);
        let outcome =
            judge::<A>(rule, self.entry.state(), fits, self.check.cost, intent, restriction, true)?;
        let is_urgent = self.check.is_urgent(shape, &outcome);
        let plan =
            WritePlan { next: outcome.state, receipt: outcome.receipt(), admits: fits, is_urgent };
        Some((A::draft(&outcome), plan))
    }

    /// False if the key has changed since it was read.
    #[inline(always)]
    pub(super) fn write(&self, shape: Shape, plan: &WritePlan) -> bool {
        let is_written =
            self.check.commit(shape, self.entry, plan.next, plan.admits, plan.is_urgent);
        if !is_written {
            back_off(3);
        }
        is_written
    }

    #[inline(always)]
    pub(crate) fn finish<A: Answer>(&self, shape: Shape, now: Micros) -> Option<A> {
        Some(self.finish_by(shape, self.current_rule(shape, now)?)?.0)
    }

    #[inline(always)]
    fn finish_by<A: Answer>(&self, shape: Shape, rule: Rule<'c>) -> Option<(A, Receipt)> {
        // A copy for each answer, so that neither works out what only the other needs.
        match self.fits(&rule) {
            true => self.finish_as(shape, rule, true),
            false => self.finish_as(shape, rule, false),
        }
    }

    #[inline(always)]
    fn finish_as<A: Answer>(
        &self,
        shape: Shape,
        rule: Rule<'c>,
        fits: bool,
    ) -> Option<(A, Receipt)> {
        let (answer, plan) = self.plan::<A>(shape, rule, fits)?;
        self.write(shape, &plan).then(|| (A::finish(answer), plan.receipt))
    }
}
