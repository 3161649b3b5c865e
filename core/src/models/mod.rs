//! loom models of the shipped code, one for each race. `tests/loom` runs them.
//!
//! The manual clock is not one of loom's atomics, so a reading is always the latest, as that of a
//! monotonic clock is.

mod blocking;
mod checking;
mod electing;
mod flushing;
mod handing_over;
mod holding;
mod indexing;
mod inserting;
mod spending;
mod switching;
mod together;

use std::sync::Arc;

use loom::thread::JoinHandle;

use crate::base::clock::{Clock, ManualClock};
use crate::limit::decision::Decision;
use crate::limit::options::{Algorithm, OnOutage};
use crate::limit::period::Period;
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::local::check::Check;
use crate::local::outcome::Intent;
use crate::local::rate_table::{RateTable, Remote, Spec};
use crate::local::signals::Signals;

/// Runs `model` under every schedule with at most this many preemptions.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 100_000;
    let model = Arc::new(model);
    builder.check(move || {
        let model = model.clone();
        start(move || model()).join().unwrap();
    });
}

/// loom's default stack is too small for unoptimised code.
fn start<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 17).spawn(work).unwrap()
}

/// A rate table on a manual clock, with a fixed seed so that every run takes the same path.
#[derive(Clone)]
struct Node {
    table: Arc<RateTable>,
    clock: ManualClock,
    /// What its checks bring, as from `with_rate`.
    own: Option<Quota>,
}

impl Node {
    fn alone(rate: &str, algorithm: Algorithm, max_keys: usize) -> Self {
        Self::new(rate, algorithm, max_keys, None)
    }

    fn synced(rate: &str, algorithm: Algorithm, max_keys: usize) -> Self {
        Self::new(rate, algorithm, max_keys, Some(false))
    }

    fn new(rate: &str, algorithm: Algorithm, max_keys: usize, leases: Option<bool>) -> Self {
        let (rate, manual): (Rate, _) = (rate.parse().unwrap(), ManualClock::new());
        let (period, clock) =
            (Period::new(rate.window, algorithm, None), Clock::new(Some(manual.clone())));
        let spec =
            Spec { algorithm, period, quota: Quota::of(rate, algorithm).unwrap(), clock, seed: 1 };
        let remote = |leases| Remote {
            signals: Arc::new(Signals::new(OnOutage::Local)),
            leases,
            region: None,
        };
        let table = RateTable::private(spec, max_keys, leases.map(remote)).unwrap();
        Self { table: Arc::new(table), clock: manual, own: None }
    }

    fn quota(&self, rate: &str) -> Quota {
        Quota::of(rate.parse().unwrap(), self.table.algorithm).unwrap()
    }

    fn with_rate(&self, rate: &str) -> Self {
        Self { own: Some(self.quota(rate)), ..self.clone() }
    }

    fn request<'c>(&'c self, key: &'c str, cost: u64) -> Check<'c> {
        self.table.check(self.table.fingerprint(key.as_bytes()), self.own, cost)
    }

    fn attempt(&self, key: &str) -> Option<bool> {
        self.request(key, 1).attempt().map(|(answer, _)| answer)
    }

    /// The first attempt and then the loop, as in `Limiter::allow`.
    fn allow(&self, key: &str) -> bool {
        self.attempt(key).unwrap_or_else(|| self.check(key))
    }

    fn decide(&self, key: &str, cost: u64, intent: Intent) -> Decision {
        self.request(key, cost).decide(key.as_bytes(), intent, false).0
    }

    fn check(&self, key: &str) -> bool {
        self.decide(key, 1, Intent::Check).allowed
    }

    fn remaining(&self, key: &str) -> u64 {
        self.decide(key, 1, Intent::Peek).remaining
    }

    fn advance(&self, seconds: u64) {
        self.clock.advance(std::time::Duration::from_secs(seconds));
    }

    fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let node = self.clone();
        start(move || work(&node))
    }
}
