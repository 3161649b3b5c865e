//! Whole limiters: limits that are charged all or not at all, and a check against a new block.

use std::time::Duration;

use super::{explore, start};
use crate::{Algorithm, Limiter, ManualClock, check_all};

/// The key is put in beforehand: the table's seed is random, and would steer an insert.
fn limiter(rate: &str, algorithm: Algorithm) -> Limiter {
    let builder = Limiter::builder(rate).algorithm(algorithm).max_keys(1);
    let limiter = builder.clock(&ManualClock::new()).build().unwrap();
    assert!(limiter.allow("k"));
    limiter
}

#[test]
fn a_refusal_by_one_rate_charges_no_other() {
    for algorithm in Algorithm::ALL {
        explore(2, move || {
            let limiter = limiter("5/minute; 2/hour", algorithm);
            let theirs = limiter.clone();
            let other = start(move || theirs.allow("k"));
            assert!(limiter.allow("k") != other.join().unwrap(), "exactly one is admitted");
            limiter.set_rate("5/minute; 100/hour").unwrap();
            assert_eq!(limiter.peek("k", 1).remaining, 3);
        });
    }
}

#[test]
fn a_refusal_by_one_limiter_charges_no_other() {
    for algorithm in Algorithm::ALL {
        explore(2, move || {
            let (group, route) = (limiter("5/minute", algorithm), limiter("2/minute", algorithm));
            let check = {
                let (group, route) = (group.clone(), route.clone());
                move || check_all(&[(&group, "k", 1), (&route, "k", 1)]).allowed
            };
            let other = start(check.clone());
            assert!(check() != other.join().unwrap(), "exactly one is admitted");
            assert_eq!((group.peek("k", 1).remaining, route.peek("k", 1).remaining), (3, 0));
        });
    }
}

/// A check that finds no control stamps its key, and a block that races with it must outdate that.
#[test]
fn a_block_holds_against_a_check_that_found_none() {
    explore(2, || {
        let (clock, millisecond) = (ManualClock::new(), Duration::from_millis(1));
        let limiter = Limiter::builder("5/minute").max_keys(1).clock(&clock).build().unwrap();
        assert!(limiter.allow("k"));
        // It has lapsed, but checks still look for it.
        limiter.block("k", millisecond).unwrap();
        clock.advance(2 * millisecond);
        let theirs = limiter.clone();
        let other = start(move || theirs.allow("k"));
        limiter.block("k", 5000 * millisecond).unwrap();
        other.join().unwrap();
        assert!(!limiter.allow("k"));
    });
}
