//! The verbs on a request's path.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

use super::limiter::{Limiter, Shared};
use super::unlimited::without_widest_bucket;
use crate::base::error::Error;
use crate::base::key::{AnyKey, Key};
use crate::limit::decision::{Decision, Reason};
use crate::limit::options::{Algorithm, OnOutage};
use crate::limit::quota::Quota;
use crate::limit::rate::{MAX_LIMIT, MAX_QUOTA};
use crate::limit::state::Receipt;
use crate::local::check::Check;
use crate::local::controls::Ruling;
use crate::local::outcome::{Answer, Intent};
use crate::local::rate_set::Request;
use crate::local::rate_table::RateTable;
use crate::local::sampler::skips_admission;

impl Limiter {
    /// Admits and charges one request, or refuses it and charges nothing.
    #[inline(always)]
    #[must_use = "a check limits nothing unless its answer is read"]
    pub fn allow(&self, key: impl Key) -> bool {
        (self.check_fns.allow)(self, &key, key.fingerprint(&self.first.hasher))
    }

    /// [`allow`](Self::allow) for any cost, with the figures behind the answer.
    #[inline(always)]
    pub fn check(&self, key: impl Key, cost: u64) -> Decision {
        (self.check_fns.check)(self, &key, key.fingerprint(&self.first.hasher), cost)
    }

    #[inline(always)]
    pub(super) fn first_check(&self, fingerprint: u64, cost: u64) -> Check<'_> {
        self.first.check(fingerprint, self.own(0), cost)
    }

    /// Whether the key in this slot of the first table is known to have no control.
    #[inline(always)]
    pub(super) fn is_uncontrolled(&self, slot: usize, fingerprint: u64) -> bool {
        self.as_built.uncontrolled.has(slot, fingerprint, self.as_built.controls.version())
    }

    /// [`Self::is_uncontrolled`] for a caller that has not found the key's slot.
    pub(super) fn is_key_uncontrolled(&self, fingerprint: u64) -> bool {
        self.first.slot_of(fingerprint).is_some_and(|slot| self.is_uncontrolled(slot, fingerprint))
    }

    /// Whether a control may bear on a check of this key, or an operator wants it sampled.
    #[inline]
    pub(super) fn needs_request(&self, fingerprint: u64) -> bool {
        let controls = &self.as_built.controls;
        controls.may_apply()
            && (controls.samples_admissions() || !self.is_key_uncontrolled(fingerprint))
    }

    /// What is imposed on a key. If nothing is, its next checks need not ask.
    fn ruling(shared: &Shared, key: &[u8], fingerprint: u64) -> Option<Ruling> {
        let Shared { controls, uncontrolled, tables, .. } = shared;
        let version = controls.version();
        let ruling = controls.ruling(&tables[0], key, fingerprint);
        if ruling.is_none()
            && let Some(slot) = tables[0].slot_of(fingerprint)
        {
            uncontrolled.add(slot, fingerprint, version);
        }
        ruling
    }

    /// For what a first attempt could not settle: most often a new key, or one with a control.
    #[cold]
    #[inline(never)]
    pub(super) fn answer_in_full<A: Answer>(
        &self,
        key: &dyn AnyKey,
        fingerprint: u64,
        cost: u64,
    ) -> A {
        key.with_bytes(|key| match self.answer_from_table(key, fingerprint, cost) {
            Some(answer) => self.conclude(answer, key, fingerprint),
            None => self.answer_through_store(key, cost),
        })
    }

    /// Decides for a limiter of one rate without building a [`Request`]. `None` if a control
    /// changes more than the key's rate, or the store is needed.
    #[inline]
    fn answer_from_table<A: Answer>(&self, key: &[u8], fingerprint: u64, cost: u64) -> Option<A> {
        let (table, shape) = (&*self.first, self.first.shape());
        let shared = &*self.as_built;
        if !shared.is_one_local_rate || !table.decides_alone(shape) {
            return None;
        }
        let own = match shared.controls.may_apply().then(|| Self::ruling(shared, key, fingerprint))
        {
            Some(Some(ruling))
                if ruling.blocked_for() > 0 || ruling.dry_run().is_some() || ruling.is_exempt =>
            {
                return None;
            }
            Some(Some(ruling)) => {
                let own = self.ruled_quota(&ruling, 0, table);
                // A control has brought the check here, so the key is most likely known.
                if let Some((answer, _)) = table.check(fingerprint, own, cost).attempt() {
                    return Some(answer);
                }
                own
            }
            _ => self.own(0),
        };
        let check = table.check(fingerprint, own, cost);
        check.can_fit(shape).then(|| check.enter_and_decide(key))
    }

    #[inline(never)]
    fn answer_through_store<A: Answer>(&self, key: &[u8], cost: u64) -> A {
        if let Some(successor) = self.as_built.successor.get() {
            return A::from_decision(match self.own_rates {
                None => successor.check(key, cost),
                Some(_) => successor.with_rates_of(self).check(key, cost),
            });
        }
        let mut request = self.request(key, cost, Intent::Check);
        // With no `retry_after` to work out, a block is the whole answer.
        if !A::HAS_FIGURES && request.is_blocked() && self.first.decides_alone(self.first.shape()) {
            return A::from_decision(self.report(&request, Decision::UNLIMITED));
        }
        A::from_decision(self.decide(&mut request, None))
    }

    /// What [`check`](Self::check) would answer, with nothing charged.
    pub fn peek(&self, key: impl Key, cost: u64) -> Decision {
        key.with_bytes(|key| self.decide(&mut self.request(key, cost, Intent::Peek), None))
    }

    /// [`check`](Self::check) if that needs no wait on the store, as always in eventual mode.
    /// `None` means that nothing was charged.
    #[inline]
    pub fn try_check(&self, key: impl Key, cost: u64) -> Option<Decision> {
        key.with_bytes(|key| self.try_check_bytes(key, cost))
    }

    pub(super) fn try_check_bytes(&self, key: &[u8], cost: u64) -> Option<Decision> {
        match self.may_wait() {
            false => Some(self.check(key, cost)),
            true => self.try_decide(&mut self.request(key, cost, Intent::Check)),
        }
    }

    /// A request with this limiter's rates, and whatever is imposed on the key.
    #[inline]
    pub(super) fn request<'k>(&'k self, key: &'k [u8], cost: u64, intent: Intent) -> Request<'k> {
        let mut request = Request::new(key, cost, intent);
        request.is_dry_run = self.shared().settings.dry_run;
        request.bans = self.shared().ban.is_some() && intent != Intent::Peek;
        if self.own_rates.is_some() {
            request.quotas = std::array::from_fn(|table| self.own(table).unwrap_or(Quota::NONE));
        }
        if self.shared().controls.may_apply() {
            self.impose_controls(&mut request);
        }
        self.note_unlimited(&mut request);
        request
    }

    #[inline(never)]
    fn impose_controls(&self, request: &mut Request) {
        let (shared, key) = (self.shared(), request.key);
        request.is_sampled = shared.controls.samples_admissions();
        let Some(ruling) = Self::ruling(shared, key, shared.tables[0].fingerprint(key)) else {
            return;
        };
        for (number, table) in self.tables().iter().enumerate() {
            request.quotas[number] =
                self.ruled_quota(&ruling, number, table).unwrap_or(Quota::NONE);
        }
        (request.blocked_for, request.blocked_until) =
            (ruling.blocked_for(), ruling.blocked_until());
        request.is_exempt = ruling.is_exempt;
        request.is_dry_run = ruling.dry_run().unwrap_or(request.is_dry_run);
        // A ban from an operator's dry run would outlast it.
        request.bans &= !request.is_dry_run || self.shared().settings.dry_run;
    }

    #[inline]
    pub(super) fn ruled_quota(
        &self,
        ruling: &Ruling,
        number: usize,
        table: &RateTable,
    ) -> Option<Quota> {
        self.shared().controls.quota(ruling, number, table, self.own(number))
    }

    pub(super) fn try_decide(&self, request: &mut Request) -> Option<Decision> {
        let decision = match request.is_blocked() {
            true => self.try_rates_alone(request)?,
            false if request.is_exempt => self.admit_exempt(request),
            false => self.shared().store.try_decide(request)?,
        };
        Some(self.report(request, decision))
    }

    /// Waits for the timeout at most, and not past `deadline`.
    pub(super) fn decide(&self, request: &mut Request, deadline: Option<Instant>) -> Decision {
        self.try_decide(request).unwrap_or_else(|| {
            let deadline = deadline.map_or(self.deadline(), |given| given.min(self.deadline()));
            let decision = self.shared().store.decide(request, deadline);
            self.note_asked(request, &decision);
            self.report(request, decision)
        })
    }

    pub(super) fn report(&self, request: &Request, decision: Decision) -> Decision {
        let Request { key, is_dry_run, .. } = *request;
        let decision =
            if request.is_blocked() { self.blocked(request, decision) } else { decision };
        let decision =
            Decision { name: self.shared().name, ..without_widest_bucket(request, decision) };
        if request.is_sampled && request.intent == Intent::Check && decision.allowed {
            self.shared().refusals.sample_admission(&self.first, key, self.first.fingerprint(key));
        }
        // A dry run's probe is followed by its check.
        let is_final = request.intent == Intent::Check && (is_dry_run || !request.is_waiting)
            || request.intent == Intent::Probe && !is_dry_run;
        match decision.allowed {
            false if is_final => {
                self.refuse(decision, key, self.first.fingerprint(key), is_dry_run, request.bans)
            }
            false if is_dry_run => decision.admitted_anyway(),
            _ => decision,
        }
    }

    /// Finishes an answer from the tables, on which no block or dry run of an operator bears.
    #[inline]
    pub(super) fn conclude<A: Answer>(&self, answer: A, key: &[u8], fingerprint: u64) -> A {
        let Shared { name, controls, refusals, settings, .. } = self.shared();
        let answer = match answer.is_allowed() {
            true => answer,
            false => self.refuse(answer, key, fingerprint, settings.dry_run, true),
        };
        if answer.is_allowed() && controls.may_apply() && controls.samples_admissions() {
            refusals.sample_admission(&self.first, key, fingerprint);
        }
        answer.named(*name)
    }

    /// [`Self::conclude`], which for most answers needs no bytes of the key. `is_sampled` is
    /// whether an operator has admissions sampled.
    #[inline(always)]
    pub(super) fn conclude_quickly<A: Answer>(
        &self,
        answer: A,
        is_sampled: bool,
        key: &dyn AnyKey,
        fingerprint: u64,
    ) -> A {
        #[cold]
        #[inline(never)]
        fn with_bytes<A: Answer>(
            limiter: &Limiter,
            answer: A,
            key: &dyn AnyKey,
            fingerprint: u64,
        ) -> A {
            key.with_bytes(|key| limiter.conclude(answer, key, fingerprint))
        }
        let Shared { name, only_counts_refusals, refusals, .. } = &*self.as_built;
        let is_done = match answer.is_allowed() {
            true => !is_sampled || skips_admission(),
            false => *only_counts_refusals && refusals.count_quickly(answer.reason()),
        };
        if is_done { answer.named(*name) } else { with_bytes(self, answer, key, fingerprint) }
    }

    /// Counts a refusal and starts any ban. A dry run turns it into an admission that keeps its
    /// reason.
    #[inline(never)]
    fn refuse<A: Answer>(
        &self,
        answer: A,
        key: &[u8],
        fingerprint: u64,
        is_dry_run: bool,
        bans: bool,
    ) -> A {
        let reason = answer.reason();
        self.shared().refusals.count(
            (!is_dry_run).then_some(reason),
            &self.first,
            key,
            fingerprint,
        );
        let answer = match &self.shared().ban {
            Some(lengths) if bans && reason == Reason::OverLimit && !self.is_dividing() => answer
                .banned_for(self.shared().controls.ban_in_steps(
                    &self.first,
                    key,
                    fingerprint,
                    lengths,
                )),
            _ => answer,
        };
        if is_dry_run { answer.admitted_anyway() } else { answer }
    }

    /// In an outage, `divide` refuses keys that are within their limit.
    #[cold]
    fn is_dividing(&self) -> bool {
        self.on_outage() == OnOutage::Divide
            && !self.first_table().decides_alone(self.first.shape())
    }

    /// Counts a refusal that starts no ban.
    pub(super) fn count_refusal(&self, key: &[u8], reason: Reason) {
        self.shared().refusals.count(Some(reason), &self.first, key, self.first.fingerprint(key));
    }

    /// A store that cannot lower a count keeps the charge, which only admits less.
    #[cold]
    pub(super) fn undo(&self, key: &[u8], cost: u64, receipts: &[Receipt]) {
        let _ = self.shared().store.refund(key, cost, Some(receipts));
    }

    /// Charges a cost whether or not it fits, to settle an estimate that was too low. It never
    /// waits: the store is told in the background. It fails once the limiter has left its store.
    pub fn charge(&self, key: impl Key, cost: u64) -> Result<(), Error> {
        self.adjust(cost, || {
            let _ = key
                .with_bytes(|key| self.decide(&mut self.request(key, cost, Intent::Charge), None));
            Ok(())
        })
    }

    /// Gives back cost, but never more than is in use. It never waits: the store is told in the
    /// background.
    pub fn refund(&self, key: impl Key, cost: u64) -> Result<(), Error> {
        self.adjust(cost, || key.with_bytes(|key| self.shared().store.refund(key, cost, None)))
    }

    /// Makes a change that the store is told of later, and fails unless it will be.
    pub(super) fn adjust(
        &self,
        cost: u64,
        change: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let are_quotas = || self.tables().iter().all(|it| it.algorithm == Algorithm::FixedWindow);
        let most = if cost > MAX_LIMIT && are_quotas() { MAX_QUOTA } else { MAX_LIMIT };
        if cost > most {
            return Err(Error::Invalid(format!("cost {cost} is over the maximum, {most}")));
        }
        self.shared().store.require_open()?;
        change()?;
        // Either a concurrent `close` finds the change to flush, or this finds the store closed.
        if self.first.is_synced() {
            fence(SeqCst);
        }
        self.shared().store.require_open()
    }
}
