//! Each compiled form of the check. Most of them run only on the system's clock.

use std::time::Duration;

use tidegate::{Algorithm, Limiter, Reason, check_all};

use crate::{passes, remaining};

const HOUR: Duration = Duration::from_secs(3600);

/// One, two and three rates, of which the last is the tightest. Nothing refills during a test.
fn limiters() -> impl Iterator<Item = Limiter> {
    let rates = ["5/366 days", "9/365 days; 5/366 days", "9/364 days; 7/365 days; 5/366 days"];
    let each = rates.into_iter().flat_map(|rate| Algorithm::ALL.map(|by| (rate, by)));
    let alike = each.map(|(rate, algorithm)| Limiter::builder(rate).algorithm(algorithm));
    let mixed = Limiter::builder("9/365 days burst 9; 5/366 days");
    alike.chain([mixed]).map(|builder| builder.name("api").build().unwrap())
}

#[test]
fn every_form_counts_down_and_refuses_alike() {
    for limiter in limiters() {
        let plan = limiter.with_rate("3/366 days").unwrap();
        for (limiter, key, limit) in [(&limiter, "a", 5), (&plan, "b", 3)] {
            for left in (0..limit).rev() {
                let decision = limiter.check(key, 1);
                let figures = (decision.reason, decision.limit, decision.remaining, decision.name);
                assert_eq!(figures, (None, limit, left, Some("api")), "{limiter:?}");
            }
            for _ in 0..3 {
                let (refusal, is_allowed) = (limiter.check(key, 1), limiter.allow(key));
                let figures = (refusal.reason, refusal.name, is_allowed);
                assert_eq!(figures, (Some(Reason::OverLimit), Some("api"), false), "{limiter:?}");
            }
            assert_eq!(limiter.check(key, 6).reason, Some(Reason::NeverFits));
            let used = limiter.usage(key).unwrap();
            assert!(used.iter().all(|status| status.used == limit), "{limiter:?}: {used:?}");
        }
        assert_eq!(limiter.stats().refused, 14, "{limiter:?}");
    }
}

#[test]
fn racing_threads_are_charged_all_rates_or_none() {
    for limiter in limiters() {
        let admitted = || (0..300).map(|key| passes(&limiter, key, 4)).sum::<usize>();
        let total: usize = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(admitted)).into_iter().map(|it| it.join().unwrap()).sum()
        });
        assert_eq!(total, 1500, "{limiter:?}");
        let is_exact = |key| limiter.usage(key).unwrap().iter().all(|status| status.used == 5);
        assert!((0..300).all(is_exact), "{limiter:?}");
    }
}

#[test]
fn a_key_that_had_no_control_meets_a_new_one() {
    for limiter in limiters() {
        let other = Limiter::new("100/366 days").unwrap();
        limiter.block("someone else", HOUR).unwrap();
        assert_eq!(passes(&limiter, "k", 3), 3);
        limiter.block("k", HOUR).unwrap();
        assert!(!limiter.allow("k") && !limiter.reserve("k", 1).decision.allowed, "{limiter:?}");
        assert_eq!(limiter.check("k", 1).reason, Some(Reason::Blocked));
        assert!(!check_all(&[(&other, "k", 1), (&limiter, "k", 1)]).allowed);
        assert_eq!(remaining(&other, "k"), 100);
    }
}

#[test]
fn a_blocked_key_gains_nothing_from_the_slot_of_one_that_was_not() {
    let limiter = Limiter::builder("1000/366 days").max_keys(1).build().unwrap();
    assert!(limiter.allow("first"));
    limiter.block("blocked", HOUR).unwrap();
    for key in 0..20 {
        assert_eq!(passes(&limiter, key, 3), 3);
        limiter.charge("blocked", 1).unwrap();
        assert!(!limiter.allow("blocked"));
    }
}
