//! A lane as a sync thread uses it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{ALL_TAGS, Intent, Lane, Outbox, Signals};
use crate::Algorithm::{self, FixedWindow, SlidingWindow, TokenBucket};
use crate::algorithm::{Merge, Unsent, Usage, Window};
use crate::clock::{Clock, Micros, SECOND};
use crate::key::Digest;
use crate::table::{Marks, Table};
use crate::{Decision, ManualClock, OnOutage, Reason};

/// The key that tests bring first, and so the one in slot 0.
const KEY: &[u8] = b"k";

fn lane_with(rate: &str, algorithm: Algorithm, on_outage: OnOutage) -> Lane {
    let (table, clock) = (Table::private(2, 1).unwrap(), Clock::new(Some(ManualClock::new())));
    let signals = Some(Arc::new(Signals::new(on_outage)));
    Lane::new(rate.parse().unwrap(), algorithm, table, clock, signals).unwrap()
}

fn lane(rate: &str, algorithm: Algorithm) -> Lane {
    lane_with(rate, algorithm, OnOutage::Local)
}

fn advance(lane: &Lane, time: Micros) {
    lane.clock.manual().unwrap().advance(Duration::from_micros(time));
}

fn check(lane: &Lane, cost: u64) -> Decision {
    lane.decide(KEY, cost, Intent::Check, false).decision(lane)
}

fn passes(lane: &Lane, requests: usize) -> usize {
    (0..requests).filter(|_| check(lane, 1).allowed).count()
}

fn remaining(lane: &Lane) -> u64 {
    lane.decide(KEY, 0, Intent::Peek, false).decision(lane).remaining
}

fn take(lane: &Lane) -> Unsent {
    let (digest, unsent) = lane.take(0).unwrap();
    assert_eq!(digest, Digest::of(KEY));
    unsent
}

fn learn(lane: &Lane, at: Micros, count: u64, merge: Merge) -> bool {
    lane.learn(lane.table.at(0).unwrap(), Usage { at, count, extra: 0 }, merge)
}

fn is_marked(marks: &Marks) -> bool {
    let mut marked = false;
    marks.drain(|_| marked = true);
    marked
}

#[test]
fn cost_is_taken_once_and_stays_in_use() {
    for algorithm in Algorithm::ALL {
        let lane = lane("10/minute", algorithm);
        assert!(check(&lane, 7).allowed && !check(&lane, 4).allowed);
        assert!(is_marked(&lane.outbox().changed) && is_marked(&lane.outbox().refused));
        assert_eq!(take(&lane), Unsent { cost: 7, usage: Usage { at: 0, count: 7, extra: 0 } });
        assert_eq!((take(&lane).cost, remaining(&lane)), (0, 3));
    }
}

#[test]
fn a_bucket_sends_what_has_not_drained() {
    let lane = lane("10/minute", TokenBucket);
    assert_eq!(passes(&lane, 4), 4);
    advance(&lane, 9 * SECOND);
    let two_and_a_half = Usage { at: 9 * SECOND, count: 3, extra: 30 * SECOND };
    assert_eq!(take(&lane), Unsent { cost: 4, usage: two_and_a_half });
}

#[test]
fn cost_is_sent_to_the_window_that_admitted_it() {
    for algorithm in [FixedWindow, SlidingWindow] {
        let lane = lane("10/minute", algorithm);
        assert_eq!((passes(&lane, 1), take(&lane).cost, passes(&lane, 3)), (1, 1, 3));
        advance(&lane, 60 * SECOND);
        assert_eq!(passes(&lane, 2), 2);
        assert_eq!(take(&lane).usage, Usage { at: 60 * SECOND, count: 2, extra: 3 });
        assert_eq!(lane.unsent_at(0), 0);
    }
}

#[test]
fn a_report_adds_to_what_is_unsent_and_only_a_full_one_lowers() {
    for algorithm in Algorithm::ALL {
        let lane = lane("100/minute", algorithm);
        assert_eq!(passes(&lane, 2), 2);
        assert!(!learn(&lane, 0, 50, Merge::Raise));
        learn(&lane, 0, 10, Merge::Raise);
        assert_eq!(remaining(&lane), 48);
        learn(&lane, 0, 10, Merge::Replace);
        assert_eq!(remaining(&lane), 88);
        assert!(learn(&lane, 0, 90, Merge::Replace), "2 unsent is a quarter of the 8 left");
        learn(&lane, 0, u64::MAX, Merge::Replace);
        assert_eq!((remaining(&lane), take(&lane).cost), (0, 2));
    }
}

#[test]
fn an_old_report_counts_for_what_is_left_of_it() {
    for (algorithm, left) in [(TokenBucket, 90), (FixedWindow, 100), (SlidingWindow, 40)] {
        let lane = lane("100/minute", algorithm);
        assert!(check(&lane, 0).allowed);
        advance(&lane, 75 * SECOND);
        learn(&lane, 33 * SECOND, 80, Merge::Replace);
        assert_eq!(remaining(&lane), left, "{algorithm}");
    }
}

#[test]
fn a_key_heard_of_starts_with_what_others_used() {
    for algorithm in Algorithm::ALL {
        let lane = lane("10/minute", algorithm);
        lane.hear(Digest::of(KEY), Usage { at: 0, count: 8, extra: 0 }, Merge::Raise, true);
        assert_eq!((remaining(&lane), passes(&lane, 5), take(&lane).cost), (2, 2, 2));
    }
}

#[test]
fn a_key_is_urgent_once_a_step_is_unsent() {
    for algorithm in Algorithm::ALL {
        let lane = lane("90/minute", algorithm);
        lane.outbox().signals.set_nodes(2);
        assert!(passes(&lane, 9) == 9 && !is_marked(&lane.outbox().urgent));
        assert!(passes(&lane, 1) == 1 && is_marked(&lane.outbox().urgent), "10 is 80 / 8");
    }
}

#[test]
fn a_refund_cancels_unsent_cost_first() {
    for algorithm in Algorithm::ALL {
        let lane = lane("10/minute", algorithm);
        assert_eq!((passes(&lane, 5), take(&lane).cost, passes(&lane, 2)), (5, 5, 2));
        assert_eq!((lane.refund(KEY, 3, None), take(&lane).cost, remaining(&lane)), (1, 0, 6));
    }
}

#[test]
fn eviction_counts_the_unsent_cost_that_it_drops() {
    let lane = lane("10/minute", TokenBucket);
    for (key, cost) in [(b"a", 3), (b"b", 5), (b"c", 1)] {
        assert!(lane.decide(key, cost, Intent::Check, false).admitted());
    }
    assert_eq!(lane.outbox().dropped.load(Relaxed), 3);
}

#[test]
fn an_outage_divides_or_denies() {
    for algorithm in Algorithm::ALL {
        for (on_outage, limit, admitted) in [
            (OnOutage::Divide, 12, 3),
            (OnOutage::Divide, 10, 3),
            (OnOutage::Divide, 2, 1),
            (OnOutage::Local, 10, 10),
            (OnOutage::Deny, 10, 0),
        ] {
            let lane = lane_with(&format!("{limit}/minute"), algorithm, on_outage);
            lane.outbox().signals.set_nodes(4);
            lane.outbox().signals.set_down(ALL_TAGS);
            assert_eq!(passes(&lane, 20), admitted, "{algorithm}, {on_outage}, {limit}");
            let refusal = check(&lane, 1);
            assert_eq!(refusal.reason == Some(Reason::StoreUnreachable), admitted == 0);
            advance(&lane, refusal.retry_after.as_micros() as Micros);
            assert_eq!(check(&lane, 1).allowed, admitted > 0, "{algorithm}, {on_outage}, {limit}");
        }
    }
}

#[test]
fn a_key_with_a_share_keeps_to_it_but_is_never_locked_out() {
    for algorithm in Algorithm::ALL {
        for (part, admitted) in [(Outbox::SHARE_PARTS / 4, 25), (0, 1)] {
            let lane = lane("100/minute", algorithm);
            assert!(check(&lane, 0).allowed);
            lane.set_share(0, Digest::of(KEY), Some(part));
            lane.outbox().signals.set_down(1 << Digest::of(KEY).tag());
            for _ in 0..3 {
                assert_eq!(passes(&lane, 200), admitted, "{algorithm}");
                advance(&lane, 120 * SECOND);
            }
        }
    }
}

#[test]
fn the_later_window_stands_when_the_store_sets_the_clock_back() {
    for (algorithm, room, wait) in [(FixedWindow, 10, 61 * SECOND), (SlidingWindow, 4, SECOND + 1)]
    {
        let lane = lane("10/minute", algorithm);
        assert_eq!(passes(&lane, 6), 6);
        advance(&lane, 60 * SECOND);
        assert_eq!(passes(&lane, 1), 1);
        lane.clock.align(lane.clock.now(), 59 * SECOND);
        assert_eq!(passes(&lane, 20), room - 1, "{algorithm}");
        assert_eq!(check(&lane, 1).retry_after, Duration::from_micros(wait));
        advance(&lane, wait - 1);
        assert_eq!(passes(&lane, 1), 0);
        advance(&lane, 1);
        assert_eq!(passes(&lane, 1), 1);
    }
}

#[test]
fn a_check_held_up_across_a_new_rate_does_not_judge_by_its_old_time() {
    let lane = lane("10/minute", TokenBucket);
    assert_eq!(passes(&lane, 11), 10);
    advance(&lane, 30 * SECOND);
    let held_up = || {
        let reading = lane.clock.now();
        advance(&lane, SECOND);
        lane.set_rate("60000/minute burst 10".parse().unwrap());
        Some(reading)
    };
    assert_ne!(lane.quick_bucket::<true>(KEY, held_up), Some(false), "half of it had drained");
}

#[test]
fn a_check_held_up_while_its_key_fills_does_not_refuse_what_fits() {
    let refused_more: fn(&Lane) =
        |lane| assert!(check(lane, 90).allowed && !check(lane, 90).allowed);
    let told_more: fn(&Lane) = |lane| _ = learn(lane, lane.clock.now(), 90, Merge::Replace);
    for fill in [refused_more, told_more] {
        let lane = lane("100/second", TokenBucket);
        assert_eq!((passes(&lane, 101), take(&lane).cost, passes(&lane, 1)), (100, 100, 0));
        advance(&lane, SECOND);
        let held_up = || {
            let reading = lane.clock.now();
            advance(&lane, SECOND);
            fill(&lane);
            Some(reading)
        };
        assert_ne!(lane.quick_bucket::<true>(KEY, held_up), Some(false));
        assert_eq!(remaining(&lane), 10);
    }
}

#[test]
fn unsent_cost_stops_at_its_maximum() {
    let lane = lane("10/minute", TokenBucket);
    assert!(lane.decide(KEY, u32::MAX.into(), Intent::Charge, false).admitted());
    lane.set_rate("4000000000/minute".parse().unwrap());
    advance(&lane, 600 * SECOND);
    assert!(lane.quick::<true, true>(KEY).unwrap_or_else(|| check(&lane, 1).allowed));
    assert_eq!(take(&lane).cost, u32::MAX);
}

#[test]
fn keys_from_before_the_table_grew_come_back_to_the_quick_check() {
    let (table, clock) =
        (Table::private(200_000, 1).unwrap(), Clock::new(Some(ManualClock::new())));
    let lane = Lane::new("9/minute".parse().unwrap(), TokenBucket, table, clock, None).unwrap();
    let keys: Vec<_> = (0..150_000_u32).map(u32::to_le_bytes).collect();
    for key in keys.iter().chain(&keys) {
        assert!(lane.decide(key, 1, Intent::Check, false).admitted());
    }
    let quick = keys[..10_000].iter().filter(|key| lane.quick::<true, false>(*key).is_some());
    assert!(quick.count() > 9_000);
    for key in &keys[10_000..] {
        assert_eq!(lane.decide(key, 1, Intent::Peek, false).decision(&lane).remaining, 7);
    }
}

#[test]
fn sweeping_keeps_an_old_count_from_coming_round_again() {
    let lane = lane("1/second", FixedWindow);
    assert_eq!(passes(&lane, 2), 1);
    for _ in 0..8 {
        advance(&lane, Window::SWEEP_WINDOWS * SECOND);
        lane.sweep(0, 1);
    }
    assert_eq!(passes(&lane, 2), 1);
}
