//! On one node, every store and mode applies the algorithms' formulas exactly.

use std::time::Duration;

use tidegate::{Algorithm, Reason};

use crate::stage::Stage;
use crate::{MINUTE, SECOND, passes, remaining, sum_over_threads};

pub fn a_hundred_threads_get_exactly_the_limit(stage: &Stage) {
    for fleet in stage.fleets("5/minute") {
        let node = fleet.node();
        assert_eq!(sum_over_threads(100, |_| passes(&node, "k", 1)), 5);
    }
}

pub fn a_cost_over_the_limit_never_fits_and_is_not_charged(stage: &Stage) {
    for fleet in stage.fleets("10/minute") {
        let node = fleet.node();
        for cost in [11, 100, u64::MAX] {
            let decision = node.check("k", cost);
            assert_eq!((decision.allowed, decision.reason), (false, Some(Reason::NeverFits)));
        }
        assert_eq!(passes(&node, "k", 11), 10);
    }
}

pub fn a_limit_of_zero_refuses_the_first_call(stage: &Stage) {
    for fleet in stage.fleets("0/minute") {
        let node = fleet.node();
        assert!(!node.allow("k"));
        assert_eq!(node.check("other", 1).reason, Some(Reason::NeverFits));
    }
}

pub fn a_sliding_window_does_not_double_at_its_edge(stage: &Stage) {
    let fleet = stage.fleet("100/minute").using(Algorithm::SlidingWindow);
    let node = fleet.node();
    fleet.clock().advance(Duration::from_millis(59_900));
    assert_eq!(passes(&node, "k", 100), 100);
    fleet.clock().advance(Duration::from_millis(200));
    assert_eq!(passes(&node, "k", 100), 1);
}

pub fn each_algorithm_gives_back_by_its_formula(stage: &Stage) {
    for fleet in stage.fleets("12/minute") {
        let node = fleet.node();
        let admitted = [0, 30, 45, 180].map(|seconds_later| {
            fleet.clock().advance(SECOND * seconds_later);
            passes(&node, "k", 20)
        });
        let expected = match fleet.algorithm.unwrap() {
            Algorithm::TokenBucket => [12, 6, 9, 12],
            Algorithm::FixedWindow => [12, 0, 12, 12],
            Algorithm::SlidingWindow => [12, 0, 3, 12],
            _ => unreachable!(),
        };
        assert_eq!(admitted, expected);
    }
}

pub fn a_burst_is_admitted_at_once_and_refills_at_the_rate(stage: &Stage) {
    let fleet = stage.fleet("6/minute burst 20");
    let node = fleet.node();
    assert_eq!(passes(&node, "k", 30), 20);
    fleet.clock().advance(MINUTE);
    assert_eq!(passes(&node, "k", 30), 6);
}

pub fn what_has_drained_does_not_come_back_with_a_flush(stage: &Stage) {
    let fleet = stage.fleet("1000/minute");
    let node = fleet.node();
    for _ in 0..20 {
        fleet.clock().advance(MINUTE);
        assert!(node.check("k", 10).allowed);
    }
    node.flush(MINUTE).unwrap();
    assert_eq!(remaining(&node, "k"), 990);
}

pub fn a_daily_quota_beside_a_rate_admits_exactly_the_quota(stage: &Stage) {
    let fleet = stage.fleet("60/minute; 1000/day");
    let node = fleet.node();
    let one_minute = || {
        let admitted = passes(&node, "k", 50);
        fleet.clock().advance(MINUTE);
        admitted
    };
    let mut admitted: usize = (0..30).map(|_| one_minute()).sum();
    // The rest of the day by the hour, since strict mode takes a round trip for each call.
    for _ in 0..23 {
        fleet.clock().advance(MINUTE * 59);
        admitted += one_minute();
    }
    fleet.clock().advance(MINUTE * 29);
    assert_eq!(admitted + one_minute(), 1000);
    assert_eq!(one_minute(), 50);
}

pub fn the_largest_limit_and_window_are_exact(stage: &Stage) {
    for fleet in stage.fleets(&format!("{}/366 days", u32::MAX)) {
        let node = fleet.node();
        assert!(node.check("k", u64::from(u32::MAX) - 2).allowed);
        node.flush(MINUTE).unwrap();
        assert_eq!(passes(&node, "k", 3), 2);
    }
}

pub fn keys_are_any_bytes(stage: &Stage) {
    let node = stage.fleet("1/hour").node();
    let long = vec![b'x'; 1 << 16];
    let keys: [&[u8]; 8] =
        [b"", b"\0", b"\0\0", b"\xff\xfe", b"{a}", b"a b\r\n", &long, &long[1..]];
    assert!(keys.iter().all(|key| node.allow(key)));
    node.flush(MINUTE).unwrap();
    assert!(keys.iter().all(|key| !node.allow(key)));
    assert!(node.allow(7) && !node.allow("7"));
}

pub fn the_real_clock_is_exact_too(stage: &Stage) {
    for fleet in stage.fleets("10/366 days") {
        let node = fleet.on_real_clock().node();
        assert_eq!(passes(&node, "k", 4), 4);
        node.flush(MINUTE).unwrap();
        assert_eq!(passes(&node, "k", 20), 6);
        assert_eq!(remaining(&node, "k"), 0);
    }
}
