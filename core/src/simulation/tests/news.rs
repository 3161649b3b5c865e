//! How counts and notices travel: at once under light load, and within a budget above it.

use super::named::{ROUND_TRIP, fleet, limiter};
use crate::api::limiter::Limiter;
use crate::base::clock::{MILLISECOND, SECOND};
use crate::limit::options::{Algorithm, Mode};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::simulation::fleet::{Fleet, key_of};
use crate::simulation::redis::RedisFleet;
use crate::simulation::timeline::EPOCH;

#[test]
fn a_quiet_node_sends_at_once_and_a_busy_one_batches() {
    let mut fleet = fleet(limiter("1000000/day", Algorithm::FixedWindow, Mode::Eventual), 1);
    let mut sent = 0;
    for _ in 0..2 {
        for _ in 0..5 {
            sent += fleet.send_each(0..1, 1, 3 * ROUND_TRIP).len() as i64;
            assert_eq!(fleet.charged(86_400 * SECOND), sent);
        }
        let before = fleet.load().counters;
        sent += fleet.send_each(0..1, 10_000, MILLISECOND).len() as i64;
        assert!((100..=111).contains(&(fleet.load().counters - before)), "{:?}", fleet.load());
        fleet.wait(SECOND);
    }
}

#[test]
fn many_keys_sent_to_each_node_in_turn_get_their_limit_for_few_calls() {
    const KEYS: usize = 10_000;
    let settings = Limiter::builder("5/minute").check().unwrap().1;
    let mut fleet = RedisFleet::new(&settings, 1, MILLISECOND / 2, EPOCH, 1);
    (0..8).for_each(|node| fleet.start(node, 0).unwrap());
    fleet.wait(SECOND);
    // 20,000 requests a second.
    for request in 0..8 * KEYS {
        fleet.check((request + request / KEYS) % 8, request % KEYS, 1);
        fleet.wait(50);
    }
    let admitted = fleet.take_verdicts().iter().filter(|it| it.decision.allowed).count();
    assert_eq!(admitted, 5 * KEYS);
    assert!(fleet.load().messages < KEYS as u64, "{:?}", fleet.load());
}

#[test]
fn a_node_that_falls_off_the_end_of_the_stream_reads_the_records() {
    let settings = Limiter::builder("1/day").check().unwrap().1;
    let mut fleet = RedisFleet::new(&settings, 1, ROUND_TRIP / 2, EPOCH, 1);
    (0..2).for_each(|node| fleet.start(node, 0).unwrap());
    fleet.wait(SECOND);
    fleet.partition(1, EPOCH + 100 * SECOND);
    for client in 0..3000 {
        fleet.check(1, client, 1);
        fleet.wait(3 * ROUND_TRIP);
    }
    fleet.run_until(EPOCH + 105 * SECOND);
    assert!(fleet.take_verdicts().iter().all(|verdict| verdict.decision.allowed));
    (0..3000).for_each(|client| fleet.check(0, client, 1));
    assert_eq!(fleet.take_verdicts().iter().filter(|it| it.decision.allowed).count(), 0);
}

#[test]
fn news_over_the_budget_is_late_and_not_lost_and_used_up_keys_go_first() {
    let settings = Limiter::builder("10/day").max_keys(1000).check().unwrap().1;
    let mut fleet = RedisFleet::new(&settings, 1, ROUND_TRIP / 2, EPOCH, 1);
    (0..100).for_each(|node| fleet.start(node, 0).unwrap());
    fleet.wait(3 * SECOND);
    let cost = |client| if client < 380 { 5 } else { 10 };
    (0..400).for_each(|client| fleet.check(0, client, cost(client)));
    let mut unknown_after = |time| {
        fleet.wait(time);
        let verbs = fleet.host(1).unwrap().verbs(0);
        let left = |client| {
            verbs.try_decide(&mut Request::new(&key_of(client), 1, Intent::Peek)).unwrap().remaining
        };
        (0..400).filter(|client| left(*client) != 10 - u64::from(cost(*client))).collect::<Vec<_>>()
    };
    let at_first = unknown_after(SECOND / 2);
    assert!(!at_first.is_empty() && at_first.iter().all(|client| *client < 380), "{at_first:?}");
    assert_eq!(unknown_after(20 * SECOND).first(), None);
}

#[test]
fn idle_limiters_cost_no_calls_and_no_wakes() {
    let [one, many] = [1, 500].map(|limiters| {
        let settings = Limiter::builder("10/second").check().unwrap().1;
        let mut fleet = RedisFleet::new(&settings, 1, ROUND_TRIP / 2, EPOCH, 1);
        fleet.limiters = limiters;
        fleet.start(0, 0).unwrap();
        (0..limiters).for_each(|client| fleet.check(0, client, 1));
        fleet.wait(10 * SECOND);
        let before = (fleet.load().messages, fleet.wakes);
        fleet.wait(10 * SECOND);
        (fleet.load().messages - before.0, fleet.wakes - before.1)
    });
    assert!(many.0 <= 41 && many.1 <= one.1 + 10 && one.1 <= 50, "{one:?} {many:?}");
}
