//! The engine through its public verbs, on `memory://`.

#[cfg(target_os = "linux")]
#[path = "../shm/apart.rs"]
mod apart;
mod calendar;
mod cases;
mod dates;
mod eviction;
mod growth;
mod inputs;
#[cfg(target_os = "linux")]
mod memory;
mod properties;
mod rates;
mod real_clock;
mod reference;
mod routes;
mod threads;
mod verbs;
mod waiting;

use std::time::Duration;

use tidegate::{Algorithm, Builder, Key, Limiter, ManualClock};
use tidegate_testkit::sum_over_threads;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

fn on_manual_clock(builder: Builder) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (builder.clock(&clock).build().unwrap(), clock)
}

fn manual(rate: &str, algorithm: Algorithm) -> (Limiter, ManualClock) {
    on_manual_clock(Limiter::builder(rate).algorithm(algorithm))
}

/// How many of this many requests are admitted.
fn passes(limiter: &Limiter, key: impl Key, requests: usize) -> usize {
    (0..requests).filter(|_| limiter.allow(&key)).count()
}

fn remaining(limiter: &Limiter, key: impl Key) -> u64 {
    limiter.peek(key, 0).remaining
}
