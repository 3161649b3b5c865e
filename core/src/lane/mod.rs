//! One rate applied to many keys: a table, an algorithm and a clock put together.

mod check;
mod outbox;
mod quick;
mod signals;
#[cfg(all(test, not(tidegate_loom)))]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

pub(crate) use check::{Intent, Outcome};
pub(crate) use outbox::Outbox;
pub(crate) use signals::{ALL_TAGS, Bell, Signals};

use crate::Error;
use crate::algorithm::{Bucket, Drain, Estimate, REFUSED, Receipt, Rule, State, Window};
use crate::clock::{Clock, Micros, SECOND};
use crate::options::Algorithm;
use crate::rate::Rate;
use crate::table::{Table, Tenant, Worth};

/// A key that has been lapsed this long gives its slot to a new one even while there is room.
const IDLE: Micros = 60 * SECOND;

#[derive(Clone, Copy)]
struct Kind {
    bucket: bool,
    /// Whether a store must be told of admissions.
    shared: bool,
}

pub(crate) struct Lane {
    pub(crate) table: Table,
    pub(crate) clock: Clock,
    pub(crate) algorithm: Algorithm,
    pub(crate) window: Micros,
    /// The limit in the low half and the capacity in the high, so that they change together.
    limits: AtomicU64,
    /// Whether the coarse clock's lag is too small a part of the burst to matter.
    trusts_coarse_clock: AtomicBool,
    /// The bucket's [`Estimate`]. A refusal allows for the coarse clock's lag, but an admission is
    /// stamped with it, so there is none for admitting unless that clock is trusted.
    estimate_for_refusing: AtomicU64,
    estimate_for_admitting: AtomicU64,
    /// [`Estimate::unit`].
    unit: State,
    pub(crate) outbox: Option<Outbox>,
}

impl Lane {
    /// With `signals`, the lane keeps track of what a store must be told.
    pub(crate) fn new(
        rate: Rate,
        algorithm: Algorithm,
        table: Table,
        clock: Clock,
        signals: Option<Arc<Signals>>,
    ) -> Result<Self, Error> {
        let outbox = signals.map(|signals| Outbox::new(&table, signals)).transpose()?;
        let lane = Self {
            table,
            clock,
            algorithm,
            window: rate.window,
            limits: AtomicU64::new(0),
            trusts_coarse_clock: AtomicBool::new(false),
            estimate_for_refusing: AtomicU64::new(0),
            estimate_for_admitting: AtomicU64::new(0),
            unit: Estimate::unit(rate.window, outbox.is_some()),
            outbox,
        };
        lane.set_rate(rate);
        Ok(lane)
    }

    pub(crate) fn rate(&self) -> Rate {
        let (limit, capacity) = self.limits();
        Rate::with_capacity(limit, self.window, capacity)
    }

    /// Buckets drain at the limit set last by anyone who maps the table.
    #[inline(always)]
    pub(crate) fn drain(&self) -> Drain {
        let whole = || Drain(self.table.shared_word().load());
        self.drain_since(self.drain_version()).unwrap_or_else(whole)
    }

    /// A check reads this before its clock, since a newer line says nothing of an older time.
    #[inline(always)]
    fn drain_version(&self) -> u64 {
        self.table.shared_word().load_low()
    }

    /// The drain, unless it has changed since that version.
    #[inline(always)]
    fn drain_since(&self, version: u64) -> Option<Drain> {
        let word = self.table.shared_word();
        let (high, low) = (word.load_high(), word.load_low());
        (low == version).then_some(Drain(u128::from(high) << 64 | u128::from(low)))
    }

    pub(crate) fn set_rate(&self, rate: Rate) {
        let mut limits = u64::from(rate.capacity()) << 32 | u64::from(rate.limit);
        self.limits.swap(limits, AcqRel);
        loop {
            let (limit, capacity) = (limits as u32, limits >> 32);
            self.bend_drain(limit);
            let drains_slowly = u128::from(capacity) * u128::from(self.window)
                >= u128::from(limit) * u128::from(SECOND);
            let trusted = limit > 0 && (drains_slowly || !self.is_bucket());
            let estimate = Estimate::new(capacity as u32, self.window);
            self.estimate_for_refusing.store(estimate.0, Relaxed);
            let estimate = if trusted { estimate } else { Estimate::NEVER_ADMITS };
            self.estimate_for_admitting.store(estimate.0, Relaxed);
            self.trusts_coarse_clock.store(trusted, Relaxed);
            // Of two calls at once, the one that finishes last must leave the rate that was set last.
            match self.limits.compare_exchange(limits, limits, AcqRel, Acquire) {
                Ok(_) => return,
                Err(newer) => limits = newer,
            }
        }
    }

    fn bend_drain(&self, limit: u32) {
        let word = self.table.shared_word();
        let (old, bent_at) = loop {
            let (old, now) = (self.drain(), self.clock.now());
            if word.compare_exchange(old.0, old.bend(now, limit).0).is_ok() {
                break (old, now);
            }
        };
        // Checks went by the old line until the swap. Were it left ahead of the new one, they
        // would owe the difference, and repay it at the lower rate.
        let (late, faster) = (self.clock.now() - bent_at, old.limit().saturating_sub(limit));
        let mut drain = self.drain();
        while let Err(newer) = word.compare_exchange(drain.0, drain.lift(late, faster).0) {
            drain = Drain(newer);
        }
    }

    #[inline(always)]
    fn limits(&self) -> (u32, u32) {
        let limits = self.limits.load(Relaxed);
        (limits as u32, (limits >> 32) as u32)
    }

    #[inline(always)]
    pub(crate) fn is_bucket(&self) -> bool {
        self.algorithm == Algorithm::TokenBucket
    }

    /// The rate at a reading of the lane's clock.
    #[inline]
    pub(crate) fn rule(&self, now: Micros) -> Rule {
        self.rule_as(self.kind(), now)
    }

    #[inline(always)]
    fn kind(&self) -> Kind {
        Kind { bucket: self.is_bucket(), shared: self.outbox.is_some() }
    }

    /// [`Self::rule`] for callers that know the lane's kind at compile time.
    #[inline(always)]
    fn rule_as(&self, Kind { bucket, shared }: Kind, now: Micros) -> Rule {
        let (limit, capacity) = self.limits();
        if bucket {
            Rule::Bucket(Bucket::new(self.drain(), capacity, self.window, now, shared))
        } else {
            let sliding = self.algorithm == Algorithm::SlidingWindow;
            Rule::Window(Window::new(limit, self.window, sliding, self.clock.unix(now), shared))
        }
    }

    /// Gives cost back here, and returns the part that the store must give back too.
    pub(crate) fn refund(&self, key: &[u8], cost: u32, receipt: Option<Receipt>) -> u32 {
        let refund = |state| self.rule(self.clock.now()).refund(state, cost, receipt);
        let entry = self.table.find(self.table.fingerprint(key));
        entry.and_then(|mut entry| entry.update(refund)).unwrap_or(cost)
    }

    /// Forgets the key's use here, including what is unsent.
    pub(crate) fn reset(&self, key: &[u8]) {
        if let Some(mut entry) = self.table.find(self.table.fingerprint(key)) {
            entry.update(|_| (0, ()));
        }
        if let Some(outbox) = &self.outbox {
            outbox.forget_heard(crate::key::Digest::of(key));
        }
    }

    /// A Unix time in the window that a refund with this receipt belongs to.
    pub(crate) fn refund_time(&self, receipt: Option<Receipt>) -> Micros {
        let now = self.clock.now();
        match (self.rule(now), receipt) {
            (Rule::Window(window), Some(receipt)) => window.time_of(receipt),
            _ => self.clock.unix(now),
        }
    }
}

impl Tenant for Lane {
    fn now(&self) -> Micros {
        self.clock.now()
    }

    fn worth(&self, state: State, now: Micros) -> Worth {
        let rule = self.rule(now);
        match rule.lapsed_for(state) {
            Some(IDLE..) => Worth::Idle,
            Some(_) => Worth::Lapsed,
            None if state & REFUSED != 0 => Worth::Refused(rule.used(state)),
            None => Worth::Used(rule.used(state)),
        }
    }

    fn evicted(&self, state: State) {
        if let Some(outbox) = &self.outbox {
            outbox.dropped.fetch_add(self.rule(self.clock.now()).unsent(state), Relaxed);
        }
    }
}
