//! loom models of the shipped code, one for each race. `tests/loom` runs them.
//!
//! The manual clock is not one of loom's atomics, so a reading is always the latest, as that of a
//! monotonic clock is.

mod chains;
mod checking;
mod flushing;
mod inserting;
mod spending;
mod together;

use std::sync::Arc;

use loom::thread::JoinHandle;

use crate::clock::Clock;
use crate::lane::{Intent, Lane, Signals};
use crate::table::Table;
use crate::{Algorithm, ManualClock, OnOutage};

/// Runs `model` under every schedule with at most this many preemptions.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 10_000;
    let model = Arc::new(model);
    builder.check(move || {
        let model = model.clone();
        start(move || model()).join().unwrap();
    });
}

/// loom's default stack is too small for unoptimised code.
fn start<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 14).spawn(work).unwrap()
}

/// A lane on a manual clock, with a fixed seed so that every run takes the same path.
#[derive(Clone)]
struct Node {
    lane: Arc<Lane>,
    clock: ManualClock,
}

impl Node {
    fn alone(rate: &str, algorithm: Algorithm, max_keys: usize) -> Self {
        Self::new(rate, algorithm, max_keys, None)
    }

    fn synced(rate: &str, algorithm: Algorithm, max_keys: usize) -> Self {
        Self::new(rate, algorithm, max_keys, Some(Arc::new(Signals::new(OnOutage::Local))))
    }

    fn new(
        rate: &str,
        algorithm: Algorithm,
        max_keys: usize,
        signals: Option<Arc<Signals>>,
    ) -> Self {
        let (clock, table) = (ManualClock::new(), Table::private(max_keys, 1).unwrap());
        let own = Clock::new(Some(clock.clone()));
        let lane = Lane::new(rate.parse().unwrap(), algorithm, table, own, signals).unwrap();
        Self { lane: Arc::new(lane), clock }
    }

    /// The quick attempt and then the loop, as in `Limiter::allow`.
    fn allow(&self, key: &str) -> bool {
        let (lane, bytes) = (&self.lane, key.as_bytes());
        let quick = match (lane.is_bucket(), lane.outbox.is_some()) {
            (true, true) => lane.quick::<true, true>(bytes),
            (true, false) => lane.quick::<true, false>(bytes),
            (false, true) => lane.quick::<false, true>(bytes),
            (false, false) => lane.quick::<false, false>(bytes),
        };
        quick.unwrap_or_else(|| self.check(key))
    }

    fn check(&self, key: &str) -> bool {
        self.lane.decide(key.as_bytes(), 1, Intent::Check, false).admitted()
    }

    fn remaining(&self, key: &str) -> u64 {
        self.lane.decide(key.as_bytes(), 1, Intent::Peek, false).decision(&self.lane).remaining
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
