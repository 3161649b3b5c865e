//! Spends what `cases.rs` says that each key used. It is compiled only to write fixtures.

use tidegate::{Algorithm, Builder, Limiter};
use tidegate_testkit::PATIENCE;

use crate::cases::*;

pub fn spend_previous_window(limiter: Limiter) {
    keys().for_each(|(key, _)| assert!(key.check(&limiter, PREVIOUS).allowed));
    limiter.close().unwrap();
}

pub fn spend(open: impl Fn(Builder) -> Limiter) {
    for builder in Algorithm::ALL.map(one_rate).into_iter().chain([two_rates(TWO_RATES)]) {
        let limiter = open(builder);
        for (key, used) in keys() {
            assert!(key.check(&limiter, used - 1).allowed && key.allow(&limiter));
        }
        let all = limiter.peek(USED_UP, 1).remaining;
        assert!(limiter.check(USED_UP, all).allowed && !limiter.allow(USED_UP));
        limiter.charge(IN_DEBT, 2 * LIMIT).unwrap();
        assert!(limiter.check(RESET, 500).allowed);
        limiter.flush(PATIENCE).unwrap();
        limiter.reset(RESET).unwrap();
        limiter.close().unwrap();
    }
    let limiter = open(two_rates(RATE));
    for (key, _) in keys().filter(|(_, used)| spent_window_only(*used)) {
        assert!(key.check(&limiter, WINDOW_ONLY).allowed);
    }
    limiter.close().unwrap();
}
