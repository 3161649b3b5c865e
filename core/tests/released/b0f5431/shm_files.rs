//! `shm://` files of format 2, opened by the first process of a new build.

use std::time::Duration;

use tidegate::admin::Admin;
use tidegate::{Algorithm, Builder, Limiter};
use tidegate_testkit::{PATIENCE, wait_until};

use super::cases::*;
use super::restamp::{month_number, restamp};
use crate::cases::*;
use crate::restamp::unix_time;
use crate::shm_files::{MAX_KEYS, Store, assert_each_algorithm_goes_on};

/// Enough for several segments.
pub const MANY_KEYS: u64 = 3000;
pub const FULL_KEYS: u64 = 500;

/// A table that holds as many keys as it may.
pub fn full() -> Builder {
    Limiter::builder(RATE).name("full").max_keys(FULL_KEYS as usize)
}

/// The files of the limiters with these names, as if written `age` ago.
fn released(names: &[&str], age: Duration) -> Store {
    Store::unpack(&std::env::temp_dir(), "b0f5431/shm", names, |path| restamp(path, age))
}

fn admin(store: &Store) -> Admin {
    Admin::open(&store.url(), PATIENCE).unwrap()
}

#[test]
fn each_algorithm_goes_on_from_its_counts() {
    assert_each_algorithm_goes_on(|name| released(&[name], Duration::ZERO));
}

#[test]
fn time_passed_while_no_process_ran() {
    let store = released(&["token_bucket"], WINDOW / 100);
    let limiter = store.open(one_rate(Algorithm::TokenBucket).max_keys(MAX_KEYS));
    for (key, used) in keys() {
        assert_goes_on(&limiter, &key, LIMIT - used.saturating_sub(LIMIT / 100));
    }
    assert!(!limiter.allow(IN_DEBT));
    drop((limiter, store));

    let store = released(&["fixed_window", "month"], WINDOW);
    for builder in [one_rate(Algorithm::FixedWindow), month()] {
        let limiter = store.open(builder);
        keys().for_each(|(key, _)| assert_goes_on(&limiter, &key, LIMIT));
    }
}

#[test]
fn two_rates_go_on_each_from_its_own_counts() {
    let store = released(&["two_rates"], Duration::ZERO);
    let limiter = store.open(two_rates(TWO_RATES).max_keys(MAX_KEYS));
    keys().for_each(|(key, used)| assert_goes_on(&limiter, &key, left_of_two_rates(used)));
}

#[test]
fn tables_that_had_grown_or_filled_keep_every_key_through_another_restart() {
    let store = released(&["grown", "full"], Duration::ZERO);
    for spent_since in [0, 1] {
        for (builder, keys) in [(grown(), MANY_KEYS), (full(), FULL_KEYS)] {
            let limiter = store.open(builder);
            for key in 0..keys {
                let left = LIMIT - grown_use(key) - spent_since;
                assert_eq!(limiter.check(key, 1).remaining, left - 1, "key {key} of {limiter:?}");
            }
            assert_eq!(limiter.stats().keys, keys);
        }
    }
}

#[test]
fn a_month_in_a_time_zone_goes_on() {
    wait_until("no month is about to end", || {
        let (now, soon) = (unix_time(), unix_time() + PATIENCE / 2);
        let month = |time: Duration, day| month_number(time.as_micros() as u64, day);
        [1, 17].into_iter().all(|day| month(now, day) == month(soon, day))
    });
    let store = released(&["month"], Duration::ZERO);
    assert_the_month_goes_on(&store.open(month()));
}

#[test]
fn a_bucket_drains_at_the_rate_that_with_rate_gave_it() {
    let store = released(&["plans"], PLAN_AGE);
    assert_the_bucket_drained_at_its_plans_rate(&store.open(plans()), &admin(&store));
}

const CONTROLLED: [&str; 3] = ["controls", "lowered", "relaxed"];

/// The admin is the first to open the files, and then the limiters are.
#[test]
fn blocks_bans_and_overrides_hold() {
    let age = Duration::from_secs(3600);
    for limiters_first in [false, true] {
        let store = released(&CONTROLLED, age);
        let _open = limiters_first.then(|| CONTROLLED.map(|name| store.open(controlled(name))));
        assert_the_controls_hold(|builder| store.open(builder), &admin(&store), age);
    }
}

#[test]
fn controls_end_when_they_were_to() {
    let store = released(&CONTROLLED, CONTROL_LENGTH + Duration::from_secs(30));
    assert_the_controls_have_ended(|builder| store.open(builder));
}

/// A limiter that is new to the folder clears away files that hold nothing.
#[test]
fn another_limiter_leaves_the_files_alone() {
    let store = released(&["fixed_window", "controls"], Duration::ZERO);
    assert!(store.open(Limiter::builder(RATE).name("new")).allow(USED_UP));
    assert_refusals_and_resets_stand(&store.open(one_rate(Algorithm::FixedWindow)));
    assert!(!store.open(controlled("controls")).allow(BLOCKED_BY_OPERATOR));
}
