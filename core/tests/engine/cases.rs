//! Mistakes that rate limiters are known to make.

use std::time::Duration;

use tidegate::{Algorithm, Limiter, Reason};

use crate::{MINUTE, manual, on_manual_clock, passes, remaining, sum_over_threads};

#[test]
fn a_hundred_threads_at_once_get_exactly_the_limit() {
    for algorithm in Algorithm::ALL {
        let (limiter, _clock) = manual("5/minute", algorithm);
        assert_eq!(sum_over_threads(100, |_| passes(&limiter, "k", 1)), 5, "{algorithm}");
    }
    let on_the_real_clock = Limiter::new("5/366 days burst 5").unwrap();
    assert_eq!(sum_over_threads(100, |_| passes(&on_the_real_clock, "k", 1)), 5);
}

#[test]
fn a_cost_over_the_limit_never_fits_and_is_not_charged() {
    for algorithm in Algorithm::ALL {
        let (limiter, _clock) = manual("10/minute", algorithm);
        for cost in [11, 100, 1 << 32, (1 << 32) + 1, u64::MAX] {
            let decision = limiter.check("k", cost);
            assert_eq!((decision.allowed, decision.reason), (false, Some(Reason::NeverFits)));
        }
        assert_eq!(passes(&limiter, "k", 11), 10);
    }
}

#[test]
fn a_limit_of_zero_refuses_the_first_call() {
    for algorithm in Algorithm::ALL {
        let limiter = Limiter::builder("0/minute").algorithm(algorithm).build().unwrap();
        assert!(!limiter.allow("k") && !limiter.check("k", 0).allowed);
    }
    assert!(!Limiter::new("0/s burst 5").unwrap().allow("k"));
    assert!(!Limiter::new("5/s; 0/day").unwrap().allow("k"));
}

#[test]
fn a_mistyped_second_rate_is_quoted_and_not_dropped() {
    let error = Limiter::new("5/s; 9 pr day").unwrap_err().to_string();
    assert!(error.contains("`9 pr day`"), "{error}");
}

#[test]
fn a_sliding_window_does_not_double_at_its_edge() {
    let (limiter, clock) = manual("100/minute", Algorithm::SlidingWindow);
    clock.advance(Duration::from_millis(59_900));
    assert_eq!(passes(&limiter, "k", 100), 100);
    clock.advance(Duration::from_millis(200));
    assert_eq!(passes(&limiter, "k", 100), 1);
}

#[test]
fn a_daily_quota_beside_a_rate_admits_exactly_the_quota() {
    let (limiter, clock) = on_manual_clock(Limiter::builder("60/minute; 1000/day"));
    let each_minute = |_| {
        let passed = passes(&limiter, "k", 50);
        clock.advance(MINUTE);
        passed
    };
    assert_eq!((0..24 * 60).map(each_minute).sum::<usize>(), 1000);
}

/// The coarse clock trails the fine one, which refunds and new rates go by.
#[test]
fn remaining_is_exact_on_the_real_clock() {
    let limiter = Limiter::new("10/366 days burst 1000").unwrap();
    for key in 0..100 {
        assert_eq!(limiter.check(key, 500).remaining, 500);
        limiter.refund(key, 380).unwrap();
        assert_eq!(remaining(&limiter, key), 880);
        limiter.refund(key, 5000).unwrap();
        assert_eq!(remaining(&limiter, key), 1000);
        assert_eq!(limiter.check(key, 3).remaining, 997);
        limiter.set_rate(&format!("{}/366 days burst 1000", 11 + key)).unwrap();
        assert_eq!(remaining(&limiter, key), 997);
    }
}
