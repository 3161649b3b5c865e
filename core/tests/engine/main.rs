//! The engine through its public verbs, on `memory://`.

mod cases;
mod eviction;
mod inputs;
mod properties;
mod reference;
mod threads;
mod verbs;
mod waiting;

use std::time::Duration;

use tidegate::{Algorithm, Builder, Key, Limiter, ManualClock};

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

/// Runs `work` on this many threads, released together, and adds up what they return.
fn sum_over_threads(threads: usize, work: impl Fn(usize) -> usize + Sync) -> usize {
    let (start, work) = (&std::sync::Barrier::new(threads), &work);
    std::thread::scope(|scope| {
        let run = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        let running: Vec<_> = (0..threads).map(run).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}
