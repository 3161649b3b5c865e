//! A rate table as a sync thread uses it.

use std::sync::Arc;
use std::time::Duration;

use super::exchange::Dirty;
use super::outcome::Intent;
use super::rate_table::{RateTable, Remote, Spec};
use super::signals::{ALL_TAGS, Signals};
use crate::base::clock::{Clock, ManualClock, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::decision::{Decision, Reason};
use crate::limit::options::Algorithm::{self, FixedWindow, SlidingWindow, TokenBucket};
use crate::limit::options::OnOutage;
use crate::limit::period::Period;
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::limit::state::{Merge, Unsent, Usage};
use crate::limit::window::Window;

/// The key that tests bring first, and so the one in slot 0.
const KEY: &[u8] = b"k";

fn table_with(rate: &str, algorithm: Algorithm, on_outage: OnOutage) -> RateTable {
    let rate: Rate = rate.parse().unwrap();
    let (period, clock) =
        (Period::new(rate.window, algorithm, None), Clock::new(Some(ManualClock::new())));
    let spec =
        Spec { algorithm, period, quota: Quota::of(rate, algorithm).unwrap(), clock, seed: 1 };
    let remote = Remote { signals: Arc::new(Signals::new(on_outage)), leases: false, region: None };
    RateTable::private(spec, 2, Some(remote)).unwrap()
}

fn quota(rate: &str, algorithm: Algorithm) -> Quota {
    Quota::of(rate.parse().unwrap(), algorithm).unwrap()
}

fn decide(
    table: &RateTable,
    key: &[u8],
    own: Option<Quota>,
    cost: u64,
    intent: Intent,
) -> Decision {
    let check = table.check(table.fingerprint(key), own, cost);
    let is_direct = intent == Intent::Check;
    is_direct
        .then(|| check.attempt())
        .flatten()
        .unwrap_or_else(|| check.decide(key, intent, false))
        .0
}

fn table(rate: &str, algorithm: Algorithm) -> RateTable {
    table_with(rate, algorithm, OnOutage::Local)
}

fn advance(table: &RateTable, time: Micros) {
    table.clock.manual().unwrap().advance(Duration::from_micros(time));
}

fn check(table: &RateTable, cost: u64) -> Decision {
    decide(table, KEY, None, cost, Intent::Check)
}

fn passes(table: &RateTable, requests: usize) -> usize {
    (0..requests).filter(|_| check(table, 1).allowed).count()
}

fn remaining(table: &RateTable) -> u64 {
    decide(table, KEY, None, 0, Intent::Peek).remaining
}

fn take(table: &RateTable) -> Unsent {
    let taken = table.take(0).unwrap();
    assert_eq!(taken.digest, Digest::of(KEY));
    taken.unsent
}

fn learn(table: &RateTable, at: Micros, count: u64, merge: Merge) -> bool {
    table.at(0).unwrap().learn(Usage { at, count, extra: 0 }, merge)
}

fn is_dirty(table: &RateTable, kind: Dirty) -> bool {
    let mut found = false;
    table.drain(kind, |_| found = true);
    found
}

#[test]
fn cost_is_taken_once_and_stays_in_use() {
    for algorithm in Algorithm::ALL {
        let table = table("10/minute", algorithm);
        assert!(check(&table, 7).allowed && !check(&table, 4).allowed);
        assert!(is_dirty(&table, Dirty::Changed) && is_dirty(&table, Dirty::Refused));
        assert_eq!(take(&table), Unsent { cost: 7, usage: Usage { at: 0, count: 7, extra: 0 } });
        assert_eq!((take(&table).cost, remaining(&table)), (0, 3));
    }
}

#[test]
fn a_bucket_sends_what_has_not_drained() {
    let table = table("10/minute", TokenBucket);
    assert_eq!(passes(&table, 4), 4);
    advance(&table, 9 * SECOND);
    let two_and_a_half = Usage { at: 9 * SECOND, count: 3, extra: 30 * SECOND };
    assert_eq!(take(&table), Unsent { cost: 4, usage: two_and_a_half });
}

#[test]
fn cost_is_sent_to_the_window_that_admitted_it() {
    for algorithm in [FixedWindow, SlidingWindow] {
        let table = table("10/minute", algorithm);
        assert_eq!((passes(&table, 1), take(&table).cost, passes(&table, 3)), (1, 1, 3));
        advance(&table, 60 * SECOND);
        assert_eq!(passes(&table, 2), 2);
        assert_eq!(take(&table).usage, Usage { at: 60 * SECOND, count: 2, extra: 3 });
        assert_eq!(table.unsent_at(0), 0);
    }
}

#[test]
fn a_report_adds_to_what_is_unsent_and_only_a_full_one_lowers() {
    for algorithm in Algorithm::ALL {
        let table = table("100/minute", algorithm);
        assert_eq!(passes(&table, 2), 2);
        assert!(!learn(&table, 0, 50, Merge::Raise));
        learn(&table, 0, 10, Merge::Raise);
        assert_eq!(remaining(&table), 48);
        learn(&table, 0, 10, Merge::Replace);
        assert_eq!(remaining(&table), 88);
        assert!(learn(&table, 0, 90, Merge::Replace), "2 unsent is a quarter of the 8 left");
        learn(&table, 0, u64::MAX, Merge::Replace);
        assert_eq!((remaining(&table), take(&table).cost), (0, 2));
    }
}

#[test]
fn an_old_report_counts_for_what_is_left_of_it() {
    for (algorithm, left) in [(TokenBucket, 90), (FixedWindow, 100), (SlidingWindow, 40)] {
        let table = table("100/minute", algorithm);
        assert!(check(&table, 0).allowed);
        advance(&table, 75 * SECOND);
        learn(&table, 33 * SECOND, 80, Merge::Replace);
        assert_eq!(remaining(&table), left, "{algorithm}");
    }
}

#[test]
fn a_key_heard_of_starts_with_what_others_used() {
    for algorithm in Algorithm::ALL {
        let table = table("10/minute", algorithm);
        table.note_remote_usage(
            Digest::of(KEY),
            Usage { at: 0, count: 8, extra: 0 },
            None,
            Merge::Raise,
            true,
        );
        assert_eq!((remaining(&table), passes(&table, 5), take(&table).cost), (2, 2, 2));
    }
}

#[test]
fn a_key_is_urgent_once_a_step_is_unsent() {
    for algorithm in Algorithm::ALL {
        let table = table("90/minute", algorithm);
        table.signals().set_nodes(2);
        assert!(passes(&table, 9) == 9 && !is_dirty(&table, Dirty::Urgent));
        assert!(passes(&table, 1) == 1 && is_dirty(&table, Dirty::Urgent), "10 is 80 / 8");
    }
}

#[test]
fn a_refund_cancels_unsent_cost_first() {
    for algorithm in Algorithm::ALL {
        let table = table("10/minute", algorithm);
        assert_eq!((passes(&table, 5), take(&table).cost, passes(&table, 2)), (5, 5, 2));
        assert_eq!((table.refund(KEY, 3, None), take(&table).cost, remaining(&table)), (1, 0, 6));
    }
}

#[test]
fn eviction_counts_the_unsent_cost_that_it_drops() {
    let table = table("10/minute", TokenBucket);
    for (key, cost) in [(b"a", 2), (b"b", 5), (b"c", 3), (b"d", 1)] {
        assert!(decide(&table, key, None, cost, Intent::Check).allowed);
    }
    assert_eq!(table.dropped(), 3);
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
            let table = table_with(&format!("{limit}/minute"), algorithm, on_outage);
            table.signals().set_nodes(4);
            table.signals().set_down(ALL_TAGS);
            assert_eq!(passes(&table, 20), admitted, "{algorithm}, {on_outage}, {limit}");
            let refusal = check(&table, 1);
            assert_eq!(refusal.reason == Some(Reason::StoreUnreachable), admitted == 0);
            advance(&table, refusal.retry_after.as_micros() as Micros);
            assert_eq!(check(&table, 1).allowed, admitted > 0, "{algorithm}, {on_outage}, {limit}");
        }
    }
}

#[test]
fn a_key_with_a_share_keeps_to_it_but_is_never_locked_out() {
    for algorithm in Algorithm::ALL {
        for (part, admitted) in [(0.25, 25), (0.0, 1)] {
            let table = table("100/minute", algorithm);
            assert!(check(&table, 0).allowed);
            table.set_share(0, Some((part, 1000 * SECOND)));
            table.signals().set_down(1 << Digest::of(KEY).tag());
            for _ in 0..3 {
                assert_eq!(passes(&table, 200), admitted, "{algorithm}");
                advance(&table, 120 * SECOND);
            }
        }
    }
}

#[test]
fn the_later_window_stands_when_the_store_sets_the_clock_back() {
    for (algorithm, room, wait) in [(FixedWindow, 10, 61 * SECOND), (SlidingWindow, 4, SECOND + 1)]
    {
        let table = table("10/minute", algorithm);
        assert_eq!(passes(&table, 6), 6);
        advance(&table, 60 * SECOND);
        assert_eq!(passes(&table, 1), 1);
        table.clock.align(table.clock.now(), 59 * SECOND);
        assert_eq!(passes(&table, 20), room - 1, "{algorithm}");
        assert_eq!(check(&table, 1).retry_after, Duration::from_micros(wait));
        advance(&table, wait - 1);
        assert_eq!(passes(&table, 1), 0);
        advance(&table, 1);
        assert_eq!(passes(&table, 1), 1);
    }
}

#[test]
fn unsent_cost_stops_at_its_maximum() {
    let table = table("10/minute", TokenBucket);
    assert!(decide(&table, KEY, None, u32::MAX.into(), Intent::Charge).allowed);
    table.set_quota(quota("4000000000/minute", TokenBucket));
    advance(&table, 600 * SECOND);
    assert!(check(&table, 1).allowed);
    assert_eq!(take(&table).cost, u64::from(u32::MAX));
}

#[test]
fn nearly_every_key_of_a_grown_table_is_found_at_the_first_look() {
    let grown = table("9/minute", TokenBucket);
    grown.table.set_max_keys(200_000);
    let keys: Vec<_> = (0..150_000_u32).map(u32::to_le_bytes).collect();
    assert!(keys.iter().all(|key| decide(&grown, key, None, 2, Intent::Check).allowed));
    let found = keys.iter().filter(|key| grown.table.guess(grown.fingerprint(*key)).is_some());
    assert!(found.count() > 145_000);
    assert!(keys.iter().all(|key| decide(&grown, key, None, 1, Intent::Peek).remaining == 7));
}

#[test]
fn the_store_is_told_the_rate_last_applied_to_a_key() {
    for (algorithm, own) in [(TokenBucket, "50/minute burst 70"), (FixedWindow, "50/minute")] {
        let (table, own) = (table("10/minute", algorithm), Some(quota(own, algorithm)));
        for applied in [None, own, None] {
            assert!(decide(&table, KEY, applied, 1, Intent::Check).allowed);
            let taken = table.take(0).unwrap();
            assert_eq!((taken.unsent.cost, taken.own), (1, applied));
        }
    }
}

#[test]
fn a_key_heard_of_drains_at_the_rate_that_judged_it() {
    let (table, own) = (table("10/minute", TokenBucket), Some(quota("600/minute", TokenBucket)));
    let usage = Usage { at: 0, count: 600, extra: 0 };
    table.note_remote_usage(Digest::of(KEY), usage, own, Merge::Raise, true);
    advance(&table, 30 * SECOND);
    assert_eq!(decide(&table, KEY, own, 1, Intent::Check).remaining, 299);
}

#[test]
fn sweeping_keeps_an_old_count_from_coming_round_again() {
    let table = table("1/second", FixedWindow);
    assert_eq!(passes(&table, 2), 1);
    for _ in 0..8 {
        advance(&table, Window::SWEEP_WINDOWS * SECOND);
        table.sweep(0, 1);
    }
    assert_eq!(passes(&table, 2), 1);
}

#[test]
fn a_slot_that_a_dead_inserter_held_is_no_damage_and_is_used_again() {
    let policy = table("1/day", FixedWindow);
    let table = &policy.table;
    let died = crate::base::thread::catch_panic(|| {
        table.insert(7, &policy, |_| panic!("killed")).is_some()
    });
    assert!(died.is_err());
    assert_eq!((table.audit(false, |_| true), table.audit(true, |_| true)), (Ok(()), Ok(())));
    assert_eq!(table.insert(8, &policy, |_| Default::default()).unwrap().index(), 0);
}

#[test]
fn undoing_a_charge_that_has_partly_drained_leaves_later_cost_to_be_sent() {
    let table = table("1000/1000 seconds", TokenBucket);
    let check = table.check(table.fingerprint(KEY), None, 900);
    let (_, receipt) = check.decide::<bool>(KEY, Intent::Check, false);
    table.take(0).unwrap();
    advance(&table, 600 * SECOND);
    assert!(decide(&table, KEY, None, 700, Intent::Check).allowed);
    // The store has 300 left of the first, and must come to 700.
    let given_back = table.refund(KEY, 900, Some(receipt));
    assert_eq!(300 + table.take(0).unwrap().unsent.cost - given_back, 700);
}
