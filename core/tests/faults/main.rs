//! Limiters on a Redis that fails, and in processes that fork, exit and are killed.
#![cfg(all(target_os = "linux", not(tidegate_loom)))]

mod access;
mod clocks;
mod closing;
mod controls;
mod copies;
mod credit;
mod deadlines;
mod exact;
mod failover;
mod flushing;
mod fork;
mod hosted;
mod hosts;
mod links;
mod logs;
mod neighbours;
mod policies;
mod processes;
mod scripts;
mod servers;
mod waiters;
mod workers;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tidegate::{Algorithm, Builder, Limiter, Mode, NodeScope, OnOutage, Reason};
use tidegate_testkit::{Fault, PATIENCE, Proxy, Redis, Rewriter, wait_until};

/// No test reaches this limit, or the end of this window.
const PLENTY: &str = "1000000000/366 days";
const TEN: &str = "10/366 days";

/// A node that syncs often and soon gives up on a call. A busy machine can put it in an outage.
fn hasty(url: &str, rate: &str) -> Builder {
    logs::capture();
    let builder = Limiter::builder(rate).name("api").store(url).max_keys(20_000);
    builder.sync_interval(Duration::from_millis(20)).node(NodeScope::Process)
}

/// A node that no delay puts in an outage. It syncs when it is flushed.
fn patient(url: &str, rate: &str) -> Builder {
    hasty(url, rate).timeout(PATIENCE).sync_interval(Duration::from_secs(3600))
}

/// A node that takes a second of failure for an outage, which a busy machine does not cause.
fn steady(url: &str, rate: &str) -> Builder {
    patient(url, rate).sync_interval(Duration::from_millis(500))
}

fn modes_and_algorithms() -> impl Iterator<Item = (Mode, Algorithm)> {
    Mode::ALL.into_iter().flat_map(|mode| Algorithm::ALL.map(|algorithm| (mode, algorithm)))
}

fn joined(builder: Builder) -> Limiter {
    let limiter = builder.build().unwrap();
    wait_until("the node has joined", || limiter.stats().connected);
    limiter
}

fn admitted(limiter: &Limiter, key: &str, requests: u64) -> u64 {
    (0..requests).filter(|_| limiter.allow(key)).count() as u64
}

#[track_caller]
fn flush(limiter: &Limiter) {
    limiter.flush(PATIENCE).unwrap();
}

#[track_caller]
fn wait_for_error(limiter: &Limiter, cause: &str) {
    wait_until(&format!("stats show {cause}"), || {
        limiter.stats().last_error.is_some_and(|error| error.contains(cause))
    });
}

fn counters(redis: &Redis, name: &str) -> Vec<String> {
    redis.query(&["KEYS", &format!("tidegate:1:*:{name}:f:*")])
}

/// The sum of a limiter's fixed-window counters.
fn stored_by(redis: &Redis, name: &str) -> u64 {
    let mut reads = redis::pipe();
    reads.cmd("DBSIZE").ignore();
    counters(redis, name).iter().for_each(|key| _ = reads.get(key));
    reads.query::<Vec<u64>>(&mut redis.connection()).unwrap().iter().sum()
}

fn stored(redis: &Redis) -> u64 {
    stored_by(redis, "api")
}

fn poll<F: Future>(future: std::pin::Pin<&mut F>) -> Option<F::Output> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

fn finish<F: Future>(future: F) -> F::Output {
    let (mut future, mut output) = (pin!(future), None);
    wait_until("the future is ready", || {
        output = poll(future.as_mut());
        output.is_some()
    });
    output.unwrap()
}

/// A thread that checks 200 keys in turn.
struct Load {
    tally: Arc<Tally>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Tally {
    admitted: AtomicU64,
    refused: AtomicU64,
    stop: AtomicBool,
}

impl Load {
    fn on(limiter: &Limiter) -> Self {
        let (limiter, tally) = (limiter.clone(), Arc::<Tally>::default());
        let shared = tally.clone();
        let thread = std::thread::spawn(move || {
            for key in (0..200).cycle().take_while(|_| !shared.stop.load(SeqCst)) {
                let count = if limiter.allow(key) { &shared.admitted } else { &shared.refused };
                count.fetch_add(1, SeqCst);
                if key % 4 == 0 {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        });
        Self { tally, thread: Some(thread) }
    }

    fn admitted(&self) -> u64 {
        self.tally.admitted.load(SeqCst)
    }

    #[track_caller]
    fn wait_for_more(&self) {
        let target = self.admitted() + 200;
        wait_until("more checks are admitted", || self.admitted() >= target);
    }

    /// Returns how many checks were admitted, and how many refused.
    fn stop(mut self) -> (u64, u64) {
        self.tally.stop.store(true, SeqCst);
        self.thread.take().unwrap().join().unwrap();
        (self.admitted(), self.tally.refused.load(SeqCst))
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.tally.stop.store(true, SeqCst);
    }
}
