//! The part of `leased` that a check runs: spending the credit in hand. It takes no lock.

use super::attempt::Attempt;
use super::check::Check;
use super::credit::{Credits, LIFETIME};
use super::outcome::{Answer, Intent, Outcome};
use super::rate_table::RateTable;
use crate::base::clock::{COARSE_LAG, Micros};
use crate::limit::decision::Decision;
use crate::limit::quota::Quota;
use crate::limit::state::Receipt;
use crate::table::slot::Entry;

impl RateTable {
    /// Only for a table in `leased` mode.
    #[inline(always)]
    pub(crate) fn credits(&self) -> &Credits {
        self.feed().credits.as_ref().expect("a leased table has credits")
    }

    /// The receipt for spending credit. It is as if the key had nothing else in use, since much of
    /// what the store reports may be credit.
    pub(crate) fn credit_receipt(&self, own: Option<Quota>, reading: Micros, cost: u64) -> Receipt {
        let rule = self.rule(own, reading);
        rule.receipt(rule.charge(0, cost))
    }

    /// The store counts this node's credit as used, but the caller can still have it.
    pub(crate) fn with_credit(
        &self,
        own: Option<Quota>,
        decision: Decision,
        credit: u32,
    ) -> Decision {
        let most = self.applied(own).quota.capacity(self.algorithm);
        Decision { remaining: (decision.remaining + u64::from(credit)).min(most), ..decision }
    }

    /// The credit in hand for a key, in any mode.
    pub(crate) fn credit_of(&self, key: &[u8]) -> u64 {
        let slot = self.has_credits().then(|| self.find(key)).flatten().map(|key| key.slot());
        let credit = slot.map(|slot| self.credits().get(slot, self.fingerprint(key)));
        credit.filter(|it| self.clock.now() < it.deadline).map_or(0, |it| it.amount.into())
    }

    #[inline(always)]
    fn is_before(&self, coarse: Micros, deadline: Micros) -> bool {
        coarse + COARSE_LAG < deadline || self.clock.now() < deadline
    }
}

impl Attempt<'_> {
    /// Admits from credit, and returns when that credit ends.
    #[inline(always)]
    pub(crate) fn spend<A: Answer>(&self) -> Option<(A, Micros)> {
        let Check { table, fingerprint, cost, .. } = self.check;
        let now = table.clock.coarse();
        let is_before = |deadline| table.is_before(now, deadline);
        let spent = table.credits().spend(self.slot(), fingerprint, cost, is_before)?;
        Some((A::admission(|| self.check.admitted(self.entry, now, spent.amount)), spent.deadline))
    }
}

impl Check<'_> {
    fn admitted(&self, mut entry: Entry, now: Micros, credit: u32) -> Decision {
        let table = self.table;
        while !entry.is_unchanged() && entry.reload().is_present() {}
        let (rule, state) = table.view_under(&entry, self.applied.quota, now);
        let decision = Outcome::from_store(rule, state, self.cost, true).decision();
        table.with_credit(self.applied.own(), decision, credit)
    }

    /// Decides from credit in hand, or refuses a key known to be used up.
    pub(crate) fn decide_from_credit(
        &self,
        key: &[u8],
        intent: Intent,
    ) -> Option<(Decision, Receipt)> {
        let (table, own, now) = (self.table, self.applied.own(), self.table.clock.coarse());
        // Credit that another rate was granted goes back first, and the store judges by this one.
        let entry = table.table.find_torn(self.fingerprint)?;
        let attempt = self.on(table.shape(), entry)?;
        if intent == Intent::Check
            && let Some((decision, deadline)) = attempt.spend()
        {
            // Well inside the credit's window, which the coarse clock may not have reached.
            let inside = deadline.wrapping_sub(table.window().min(LIFETIME) / 2);
            let spent_at = if table.is_bucket() { now } else { inside };
            return Some((decision, table.credit_receipt(own, spent_at, self.cost)));
        }
        let credit = table.credits().get(entry.index(), self.fingerprint);
        // Credit that is suspended or has lapsed takes an ask, which gives it back.
        let credit = (credit.amount == 0 || table.is_before(now, credit.deadline))
            .then_some(credit.amount)?;
        if intent != Intent::Check && u64::from(credit) >= self.cost.max(1) {
            return Some((self.admitted(entry, now, credit), Receipt::default()));
        }
        if intent == Intent::Peek {
            return None;
        }
        let rest = self.with_cost(self.cost.saturating_sub(credit.into()));
        let (known, receipt): (Decision, _) = rest.decide(key, Intent::Probe, false);
        (!known.allowed).then(|| (table.with_credit(own, known, credit), receipt))
    }
}
