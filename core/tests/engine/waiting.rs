//! `wait`, the async forms, and `retry_after` on the real clock.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use tidegate::{Algorithm, Limiter, Reason, check_all_async};
use tidegate_testkit::PATIENCE;

use crate::{MINUTE, SECOND, manual, remaining};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let (mut future, started) = (pin!(future), Instant::now());
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        std::thread::park_timeout(PATIENCE);
        assert!(started.elapsed() < PATIENCE, "the future was never woken");
    }
}

#[test]
fn a_caller_that_sleeps_retry_after_gets_through() {
    for algorithm in Algorithm::ALL {
        // On either side of where the coarse clock is trusted.
        for (rate, limit) in [("200/second", 200), ("2/5 ms", 2), ("2/50 ms", 2)] {
            let limiter = Limiter::builder(rate).algorithm(algorithm).build().unwrap();
            let slow = algorithm != Algorithm::TokenBucket && limit == 200;
            for round in 0..if slow { 1 } else { 10 } {
                let checks = std::iter::repeat_with(|| limiter.check("k", 1));
                let refusal = checks.into_iter().find(|decision| !decision.allowed).unwrap();
                std::thread::sleep(refusal.retry_after);
                let through =
                    if round % 2 == 0 { limiter.allow("k") } else { limiter.check("k", 1).allowed };
                assert!(through, "{algorithm} at {rate} after {refusal:?}");
            }
        }
    }
}

#[test]
fn wait_advances_a_manual_clock_by_just_enough() {
    let (limiter, clock) = manual("2/minute", Algorithm::TokenBucket);
    assert!((0..4).all(|_| limiter.wait("k", 1, Duration::MAX).allowed));
    assert!(block_on(limiter.wait_async("k", 1, MINUTE / 2)).allowed);
    assert_eq!(clock.now(), 90 * SECOND);
}

#[test]
fn wait_refuses_at_once_what_it_cannot_get_in_time() {
    let limiter = Limiter::new("1/366 days burst 1").unwrap();
    assert!(limiter.wait("k", 1, Duration::ZERO).allowed);
    assert_eq!(limiter.wait("k", 1, 60 * MINUTE).reason, Some(Reason::OverLimit));
    assert_eq!(limiter.wait("k", 2, Duration::MAX).reason, Some(Reason::NeverFits));
}

#[test]
fn wait_paces_calls_on_the_real_clock() {
    let (limiter, started) = (Limiter::new("50/s burst 1").unwrap(), Instant::now());
    for _ in 0..3 {
        assert!(limiter.wait("k", 1, PATIENCE).allowed);
        assert!(block_on(limiter.wait_async("k", 1, PATIENCE)).allowed);
    }
    assert!(started.elapsed() >= SECOND / 10);
}

#[test]
fn a_reset_ends_a_long_wait() {
    let limiter = Limiter::new("1/366 days burst 1").unwrap();
    assert!(limiter.allow("k"));
    let mut waiting = limiter.wait_async("k", 1, Duration::MAX);
    assert!(pin!(&mut waiting).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    limiter.reset("k").unwrap();
    assert!(block_on(waiting).allowed);
}

#[test]
fn a_waker_that_panics_stops_no_other_wait() {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("this executor is gone");
        }
    }
    let limiter = Limiter::new("20/s burst 1").unwrap();
    let broken = Waker::from(Arc::new(Broken));
    let mut context = Context::from_waker(&broken);
    while pin!(limiter.wait_async("k", 1, PATIENCE)).poll(&mut context).is_ready() {}
    assert!((0..3).all(|_| block_on(limiter.wait_async("k", 1, PATIENCE)).allowed));
}

#[test]
fn the_async_forms_answer_as_the_plain_ones() {
    let (limiter, _clock) = manual("5/minute", Algorithm::FixedWindow);
    drop(limiter.wait_async("k", 1, MINUTE));
    drop(limiter.check_async("k", 1));
    assert_eq!(remaining(&limiter, "k"), 4, "a check starts at once, and a wait when polled");
    assert_eq!(block_on(limiter.check_async("k", 2)).remaining, 2);
    assert_eq!(block_on(limiter.peek_async("k", 3)), limiter.peek("k", 3));
    assert!(!block_on(check_all_async(&[(&limiter, "other", 1), (&limiter, "k", 3)])).allowed);
    block_on(limiter.reset_async("k")).unwrap();
    assert_eq!([remaining(&limiter, "k"), remaining(&limiter, "other")], [5, 5]);
    let flushes: Vec<_> = (0..200).map(|_| limiter.flush_async(SECOND)).collect();
    assert!(flushes.into_iter().all(|flush| block_on(flush).is_ok()));
}
