//! Many real threads on tiny tables.

use tidegate::{Algorithm, Limiter, check_all};

use crate::{MINUTE, manual, on_manual_clock, passes, remaining, sum_over_threads};

const THREADS: usize = 8;

#[test]
fn every_key_gets_exactly_its_limit_while_slots_are_reused() {
    for algorithm in Algorithm::ALL {
        for max_keys in [1, 3, 300] {
            let builder = Limiter::builder("20/minute").algorithm(algorithm).max_keys(max_keys);
            let (limiter, clock) = on_manual_clock(builder);
            for round in 0..(300 / max_keys).clamp(5, 40) {
                let keys = round * max_keys..(round + 1) * max_keys;
                let each = |_| keys.clone().map(|key| passes(&limiter, key, 5)).sum();
                assert_eq!(sum_over_threads(THREADS, each), 20 * max_keys, "{algorithm}");
                clock.advance(2 * MINUTE);
            }
            assert_eq!(limiter.stats().evictions, 0);
        }
    }
}

#[test]
fn constant_eviction_mixes_up_no_keys_and_spares_the_refused() {
    for algorithm in Algorithm::ALL {
        let builder = Limiter::builder("3/minute").algorithm(algorithm).max_keys(4);
        let (limiter, _clock) = on_manual_clock(builder);
        assert_eq!(passes(&limiter, "abuser", 4), 3);
        let abused = sum_over_threads(THREADS, |thread| {
            let visit = |number| {
                assert_eq!(limiter.check(number * THREADS + thread, 1).remaining, 2);
                passes(&limiter, "abuser", 1)
            };
            (0..5000).map(visit).sum()
        });
        assert_eq!(abused, 0);
        assert!(limiter.stats().keys <= 4 + 2 * THREADS as u64, "{:?}", limiter.stats());
    }
}

#[test]
fn contended_charges_and_refunds_add_up() {
    for algorithm in Algorithm::ALL {
        let (limiter, _clock) = manual("1000000/minute", algorithm);
        let kept = sum_over_threads(THREADS, |_| {
            let once = |_| {
                limiter.charge("k", 2).unwrap();
                limiter.refund("k", 2).unwrap();
                passes(&limiter, "k", 1)
            };
            (0..5000).map(once).sum()
        });
        assert_eq!((kept, remaining(&limiter, "k")), (40_000, 960_000));
    }
}

#[test]
fn limits_checked_together_keep_only_what_was_admitted() {
    for algorithm in Algorithm::ALL {
        let (group, route) = (manual("9999/minute", algorithm).0, manual("3/minute", algorithm).0);
        let admitted = sum_over_threads(THREADS, |_| {
            let both = |key: &u32| check_all(&[(&group, 0, 1), (&route, *key, 1)]).allowed;
            (0..2000).filter(both).count()
        });
        assert_eq!((admitted, remaining(&group, 0)), (6000, 3999));
    }
}
