//! A bucket as the scripts keep it, but in exact parts of a cost where they split off a fraction.

use std::collections::BTreeMap;

use super::clock::Reading;
use crate::base::clock::Micros;
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::limit::state::Usage;

pub(super) const MAX_USED: u64 = 1 << 35;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lease {
    pub amount: u32,
    pub ends: Micros,
    pub number: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Bucket {
    /// A cost of 1 is as many parts as the window has microseconds.
    parts: u128,
    at: Micros,
    /// The running sum of cost.
    pub total: i64,
    /// By holder.
    pub leases: BTreeMap<u64, Lease>,
    /// When the key was last set to expire, on its writer's clock.
    pub expires: Micros,
    /// The limit at which it drains, if that came from `with_rate`.
    pub own_limit: Option<u64>,
}

pub(super) fn parts_of(usage: Usage, rate: Rate) -> u128 {
    (u128::from(usage.count) * u128::from(rate.window)).saturating_sub(usage.extra.into())
}

impl Bucket {
    pub(super) fn parts(&self) -> u128 {
        self.parts
    }

    pub(super) fn used(&self, rate: Rate) -> u64 {
        self.parts.div_ceil(rate.window.into()) as u64
    }

    pub(super) fn held(&self) -> u64 {
        self.leases.values().map(|lease| u64::from(lease.amount)).sum()
    }

    pub(super) fn usage(&self, rate: Rate) -> Usage {
        let used = self.used(rate);
        let extra = (u128::from(used) * u128::from(rate.window) - self.parts) as u64;
        Usage { at: self.at, count: used + self.held(), extra }
    }

    /// Here and below, `rate` is the caller's base rate.
    pub(super) fn limit(&self, rate: Rate) -> u64 {
        self.own_limit.unwrap_or(rate.limit)
    }

    /// Puts the bucket under a rate, and returns whether that changed its limit.
    pub(super) fn switch(&mut self, own: Option<Quota>) -> bool {
        let limit = own.map(|quota| quota.refill().into());
        std::mem::replace(&mut self.own_limit, limit) != limit
    }

    pub(super) fn drain(&mut self, to: Micros, rate: Rate) {
        let drained = u128::from(to.saturating_sub(self.at)) * u128::from(self.limit(rate));
        (self.parts, self.at) = (self.parts.saturating_sub(drained), self.at.max(to));
    }

    pub(super) fn add(&mut self, cost: u64, rate: Rate) {
        self.total += cost as i64;
        self.parts += u128::from(cost.min(MAX_USED - self.used(rate))) * u128::from(rate.window);
    }

    pub(super) fn take(&mut self, parts: u128, rate: Rate) {
        let before = self.used(rate);
        self.parts = self.parts.saturating_sub(parts);
        self.total -= (before - self.used(rate)) as i64;
    }

    pub(super) fn raise(&mut self, parts: u128) {
        self.parts = self.parts.max(parts);
    }

    pub(super) fn rewind(&mut self, clock: Reading) {
        if let Some(by) = clock.rewinding(self.at) {
            (self.at, self.expires) = (self.at - by, 1);
            self.leases.values_mut().for_each(|lease| lease.ends = lease.ends.saturating_sub(by));
        }
    }

    /// A lease that ended by `now` counts as spent at its end.
    pub(super) fn end_leases(&mut self, now: Micros, rate: Rate) {
        let mut ended = Vec::new();
        for lease in self.leases.values_mut().filter(|lease| lease.ends <= now) {
            ended.push((lease.ends, std::mem::take(&mut lease.amount)));
        }
        ended.sort_unstable();
        for (ends, amount) in ended {
            self.drain(ends, rate);
            self.add(amount.into(), rate);
        }
    }

    /// Prepares the bucket to be saved, and returns its new time to live if it needs one.
    pub(super) fn close(&mut self, now: Micros, rate: Rate, slack: Micros) -> Option<Micros> {
        self.leases.retain(|_, lease| lease.amount > 0);
        let quiet_from =
            self.leases.values().map(|lease| lease.ends).fold(self.at.max(now), u64::max);
        let draining = u128::from(self.usage(rate).count) * u128::from(rate.window);
        let empty_at =
            quiet_from + draining.div_ceil(self.limit(rate).max(1).into()).min(1 << 48) as u64;
        if self.expires >= empty_at + slack / 2 {
            return None;
        }
        self.expires = empty_at + slack;
        Some(self.expires - now)
    }
}
