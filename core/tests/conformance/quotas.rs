//! Reservations, usage, blocks and bans.

use std::time::Duration;

use tidegate::{Algorithm, Limiter, Reason, check_all};
use tidegate_testkit::{PATIENCE, wait_until};

use crate::stage::Stage;
use crate::{MINUTE, SECOND, passes};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

/// Credit that has been handed out takes a while to go back.
#[track_caller]
fn assert_used(limiter: &Limiter, key: &str, used: u64) {
    let now = || limiter.usage(key).unwrap()[0].used;
    if limiter.mode() == tidegate::Mode::Leased {
        wait_until(&format!("{used} is in use, and not {}", now()), || now() == used);
    } else {
        assert_eq!(now(), used);
    }
}

fn is_blocked(limiter: &Limiter, key: &str) -> bool {
    limiter.peek(key, 1).reason == Some(Reason::Blocked)
}

pub fn usage_has_each_rate(stage: &Stage) {
    for fleet in stage.fleets("100/minute; 1000/day") {
        let node = fleet.node();
        assert!(node.check("k", 60).allowed);
        let usage = |node: &Limiter, key| {
            node.usage(key).unwrap().iter().map(|it| (it.used, it.remaining)).collect::<Vec<_>>()
        };
        assert_eq!(usage(&node, "k"), [(60, 40), (60, 940)]);
        assert_eq!(usage(&node.with_rate("500/minute").unwrap(), "k"), [(60, 440), (60, 940)]);
        assert_eq!(usage(&node, "other"), [(0, 100), (0, 1000)]);
    }
}

pub fn usage_has_what_other_nodes_spent(stage: &Stage) {
    let fleet = stage.fleet("1,000,000/366 days").on_real_clock();
    let [a, b] = fleet.nodes();
    // Under a fifth, of which no node is told.
    assert!(a.check("small", 100_000).allowed && a.check("large", 600_000).allowed);
    a.flush(PATIENCE).unwrap();
    assert_used(&b, "small", 100_000);
    assert_used(&b, "large", 600_000);
}

pub fn every_verb_counts_its_refusals_and_names_its_limiter(stage: &Stage) {
    let (wide, narrow) = (stage.fleet("1000/day"), stage.fleet("1/day"));
    let (group, node) = (wide.node(), narrow.node());
    assert_eq!(node.check("k", 1).name, Some(&*narrow.name));
    for _ in 0..40 {
        for list in [
            &[(&group, "k", 1), (&node, "k", 1)][..],
            &[(&node, "k", 1), (&group, "k", 1), (&group, "j", 1)],
        ] {
            let decision = check_all(list);
            assert_eq!((decision.allowed, decision.name), (false, Some(&*narrow.name)));
        }
    }
    assert_eq!((node.stats().refused, group.stats().refused), (80, 0));
    assert!(
        !node.allow("k") && !node.check("k", 1).allowed && !node.reserve("k", 1).decision.allowed
    );
    assert!(!node.wait("k", 1, SECOND).allowed && !node.peek("k", 1).allowed);
    assert!(!node.check("k", 2).allowed && !node.with_rate("0/day").unwrap().allow("k"));
    assert_eq!(Reason::ALL.map(|reason| node.stats().refused_for(reason)), [84, 2, 0, 0]);
}

pub fn a_reservation_settles_for_less_or_more(stage: &Stage) {
    for fleet in stage.fleets("1000/day") {
        let node = fleet.node();
        for (key, actual) in [("less", 150), ("none", 0), ("same", 900), ("more", 1200)] {
            let reservation = node.reserve(key, 900);
            assert_eq!((reservation.decision.allowed, reservation.decision.remaining), (true, 100));
            reservation.settle(actual).unwrap();
            assert_used(&node, key, actual);
        }
        drop(node.reserve("dropped", 900));
        let refused = node.reserve("dropped", 900);
        assert!(!refused.decision.allowed);
        refused.settle(0).unwrap();
        assert_used(&node, "dropped", 900);
    }
}

pub fn a_reservation_settles_in_the_window_that_it_charged(stage: &Stage) {
    let windows = [Algorithm::FixedWindow, Algorithm::SlidingWindow];
    let daily = windows.map(|algorithm| (stage.fleet("1000/day").using(algorithm), DAY));
    for (fleet, length) in daily.into_iter().chain([(stage.fleet("1000/month"), 30 * DAY)]) {
        let fleet = fleet.later_by(length - SECOND);
        let node = fleet.node();
        let [less, more, late] = ["less", "more", "late"].map(|key| node.reserve(key, 400));
        // A sliding window still has half of the day before.
        fleet.clock().advance(SECOND + DAY / 2);
        let weight = |cost: u64| if fleet.algorithm == Some(windows[1]) { cost / 2 } else { 0 };
        assert!(node.check("less", 700).allowed && node.check("more", 100).allowed);
        less.settle(0).unwrap();
        more.settle(1000).unwrap();
        assert_used(&node, "less", 700);
        assert_used(&node, "more", 100 + weight(1000));
        assert_eq!(passes(&node, "less", 400), 300);
        fleet.clock().advance(2 * length);
        assert!(node.check("late", 1000).allowed);
        late.settle(0).unwrap();
        assert!(!node.allow("late"));
    }
}

pub fn a_bucket_gets_back_only_what_has_not_drained(stage: &Stage) {
    let fleet = stage.fleet("1000/1000 seconds burst 1000; 5000/day");
    let node = fleet.node();
    let reservation = node.reserve("k", 900);
    fleet.clock().advance(600 * SECOND);
    assert!(node.check("k", 700).allowed);
    reservation.settle(0).unwrap();
    assert_used(&node, "k", 700);
    assert_eq!(node.usage("k").unwrap()[1].used, 700);
}

pub fn a_block_refuses_every_verb_until_its_end(stage: &Stage) {
    let (fleet, other) = (stage.fleet("100/day"), stage.fleet("100/day"));
    let (node, other) = (fleet.node(), other.node());
    assert!(node.allow("k"));
    // Each of a partner's refusals asks for the same two seconds.
    (0..11).for_each(|_| node.block("k", 2 * SECOND).unwrap());
    node.block("k", SECOND).unwrap();
    assert!(node.block("free", Duration::ZERO).unwrap_err().to_string().contains("1 millisecond"));
    let decision = node.check("k", 1);
    assert_eq!((decision.reason, decision.retry_after), (Some(Reason::Blocked), 2 * SECOND));
    assert!(
        !node.allow("k") && !node.with_rate("900/day").unwrap().allow("k") && node.allow("free")
    );
    assert!(!node.reserve("k", 1).decision.allowed && !node.wait("k", 1, SECOND).allowed);
    assert!(!check_all(&[(&other, "k", 1), (&node, "k", 1)]).allowed);
    assert_eq!(node.usage("k").unwrap()[0].blocked_for, 2 * SECOND);
    assert_eq!(node.stats().refused_for(Reason::Blocked), 6);
    assert_used(&other, "k", 0);
    let before = fleet.clock().now();
    assert!(node.wait("k", 1, MINUTE).allowed);
    assert_eq!(fleet.clock().now() - before, 2 * SECOND);
    assert_used(&node, "k", 2);
    assert!(node.block("k", 400 * DAY).unwrap_err().to_string().contains("366 days"));
}

pub fn a_ban_lasts_its_time_whatever_the_window_does(stage: &Stage) {
    for fleet in stage.fleets("5/minute") {
        let fleet = fleet.later_by(MINUTE - SECOND);
        let node = fleet.builder().ban(HOUR).build().unwrap();
        assert_eq!(passes(&node, "k", 5), 5);
        assert!(!node.check("j", 6).allowed && !node.peek("k", 1).allowed);
        assert!(!is_blocked(&node, "j") && !is_blocked(&node, "k"));
        let first = node.check("k", 1);
        assert_eq!((first.reason, first.retry_after), (Some(Reason::OverLimit), HOUR));
        for minutes in 1..60 {
            fleet.clock().advance(MINUTE);
            let refusal = node.check("k", 1);
            assert_eq!(refusal.reason, Some(Reason::Blocked));
            assert_eq!(refusal.retry_after, HOUR - minutes * MINUTE);
        }
        fleet.clock().advance(MINUTE);
        assert_eq!(passes(&node, "k", 6), 5);
        assert!(is_blocked(&node, "k"));
        node.reset("k").unwrap();
        assert_eq!(passes(&node, "k", 5), 5);
    }
}

pub fn blocks_outlive_a_flood_of_keys_and_bans(stage: &Stage) {
    let node = stage.fleet("1/day").builder().max_keys(10).ban(HOUR).build().unwrap();
    node.block("blocked", DAY).unwrap();
    assert_eq!(passes(&node, "banned", 2), 1);
    (0..500).for_each(|key| _ = passes(&node, &key.to_string(), 2));
    assert!(node.stats().evictions > 400);
    assert!(is_blocked(&node, "blocked") && is_blocked(&node, "banned"));
}

pub fn reset_all_frees_everyone_or_is_a_clear_error(stage: &Stage) {
    let node = stage.fleet("1/minute; 1/day").node();
    assert!(node.allow("used"));
    node.block("blocked", HOUR).unwrap();
    match node.reset_all() {
        Ok(()) => assert!(!node.is_remote() && node.allow("used") && node.allow("blocked")),
        Err(error) => assert!(node.is_remote() && error.to_string().contains("only on memory://")),
    }
}

pub fn a_block_reaches_every_node_and_a_reset_lifts_it(stage: &Stage) {
    let fleet = stage.fleet("100/day");
    let [a, b] = fleet.nodes();
    a.block("k", HOUR).unwrap();
    wait_until("the other node has the block", || is_blocked(&b, "k"));
    b.block("k", MINUTE).unwrap();
    drop(a);
    let late = fleet.node();
    assert_eq!([&b, &late].map(|node| node.check("k", 1).retry_after), [HOUR; 2]);
    late.reset("k").unwrap();
    assert!(late.allow("k") && fleet.node().allow("k"));
    wait_until("the other node has lifted it", || !is_blocked(&b, "k"));
}

pub fn a_ban_starts_once_whichever_nodes_refuse(stage: &Stage) {
    let fleet = stage.fleet("1/day");
    let nodes = [(); 4].map(|()| fleet.builder().ban(HOUR).build().unwrap());
    assert!(nodes[0].allow("k"));
    nodes[0].flush(PATIENCE).unwrap();
    nodes.iter().for_each(|it| wait_until("it is used up", || !it.peek("k", 1).allowed));
    assert!(!nodes[0].allow("k"));
    nodes[0].flush(PATIENCE).unwrap();
    for node in &nodes {
        fleet.clock().advance(MINUTE);
        assert!(!node.allow("k"));
        node.flush(PATIENCE).unwrap();
    }
    for node in nodes.iter().chain([&fleet.node()]) {
        assert_eq!(node.usage("k").unwrap()[0].blocked_for, 56 * MINUTE);
    }
}

pub fn what_a_growing_count_cannot_do_is_a_clear_error(stage: &Stage) {
    let fleet = stage.fleet("100/day");
    let node = fleet.node();
    node.reserve("k", 10).settle(20).unwrap();
    let errors = [
        node.reserve("k", 10).settle(5).unwrap_err(),
        node.block("k", HOUR).unwrap_err(),
        fleet.builder().ban(HOUR).build().unwrap_err(),
    ];
    assert!(errors.iter().all(|it| it.to_string().contains("only grow")), "{errors:?}");
    assert_used(&node, "k", 30);
}

pub fn settling_for_more_reaches_the_windows_that_go_on(stage: &Stage) {
    let fleet = stage.fleet("1000/hour; 100,000/day");
    let node = fleet.node();
    let reservation = node.reserve("k", 100);
    fleet.clock().advance(HOUR);
    reservation.settle(5000).unwrap();
    assert_eq!(node.usage("k").unwrap().iter().map(|it| it.used).collect::<Vec<_>>(), [0, 5000]);
}

/// A known key on the system's clock takes a shorter way.
pub fn reservations_on_the_real_clock_add_up(stage: &Stage) {
    for fleet in stage.fleets("10,000/366 days") {
        let node = fleet.on_real_clock().node();
        for (limiter, key) in [(&node, "k"), (&node.with_rate("9000/366 days").unwrap(), "own")] {
            for actual in 0..100 {
                limiter.reserve(key, 50).settle(actual).unwrap();
            }
            assert_used(limiter, key, 4950);
            limiter.reserve(key, 50).settle(6000).unwrap();
            assert_used(limiter, key, 10_950);
        }
    }
}
