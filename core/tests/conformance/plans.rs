//! What an application needs to sell plans: `unlimited`, `known_usage` and growing bans.

use std::time::Duration;

use tidegate::admin::Admin;
use tidegate::http::HeaderStyle;
use tidegate::{Decision, Limiter, Reason, Status};
use tidegate_testkit::{PATIENCE, wait_until};

use crate::stage::Stage;
use crate::{MINUTE, SECOND, passes};

fn used(statuses: &[Status]) -> Vec<u64> {
    statuses.iter().map(|status| status.used).collect()
}

fn headers(limiter: &Limiter, decision: &Decision) -> usize {
    let mut count = 0;
    HeaderStyle::XRateLimit.write(limiter, decision, |_, _| count += 1);
    count
}

pub fn an_unlimited_window_counts_and_never_refuses(stage: &Stage) {
    for fleet in stage.fleets("Unlimited per minute, 50/day") {
        let node = fleet.node();
        assert_eq!(node.rate(), "unlimited/minute; 50/day");
        let first = node.check("k", 1);
        assert_eq!((first.limit, first.remaining, headers(&node, &first)), (50, 49, 3));
        assert_eq!(passes(&node, "k", 60), 49);
        assert_eq!(node.check("k", 1).limit, 50);
        let plan = node.with_rate("5/minute").unwrap();
        assert_eq!(passes(&plan, "small", 9), 5);

        let free = node.with_rate("unlimited/day").unwrap();
        let decision = free.check("k", 5_000_000_000);
        assert!(decision.allowed && decision.is_unlimited() && headers(&free, &decision) == 0);
        assert!(free.allow("k") && free.peek("k", u64::from(u32::MAX)).allowed);
        assert!(
            free.usage("k")
                .unwrap()
                .iter()
                .all(|it| it.rate.is_unlimited() && it.retry_after.is_zero())
        );
        assert_eq!(node.stats().last_error, None);
    }
    let fleet = stage.fleet("unlimited/month");
    let node = fleet.node();
    assert_eq!(passes(&node, "k", 100), 100);
    assert_eq!(used(&node.usage("k").unwrap()), [100]);
    assert!(!node.with_rate("100/month").unwrap().peek("k", 1).allowed);
}

pub fn a_plan_that_lifts_a_bucket_fills_it_no_further_than_its_burst(stage: &Stage) {
    for rate in ["60/minute", "60/minute; 1000/day"] {
        let fleet = stage.fleet(rate);
        let node = fleet.node();
        assert_eq!(passes(&node.with_rate("unlimited/minute").unwrap(), "k", 200), 200);
        node.flush(PATIENCE).unwrap();
        fleet.clock().advance(SECOND);
        assert!(node.allow("k"), "{rate}");
        if rate == "60/minute" {
            assert!(!node.allow("k"));
        } else {
            assert_eq!(node.usage("k").unwrap()[1].used, 201);
        }
    }
}

pub fn known_usage_has_what_the_node_admitted(stage: &Stage) {
    let fleet = stage.fleet("100/hour; 1000/day");
    let node = fleet.node();
    assert_eq!(used(&node.known_usage("k")), [0, 0]);
    assert_eq!(passes(&node, "k", 80), 80);
    node.flush(PATIENCE).unwrap();
    assert_eq!(node.known_usage("k"), node.usage("k").unwrap());
    let plan = node.with_rate("200/hour").unwrap().known_usage("k");
    assert_eq!((used(&plan), plan[0].remaining), (vec![80, 80], 120));
}

pub fn an_admin_shows_and_imposes_unlimited_rates(stage: &Stage) {
    let fleet = stage.fleet("unlimited/minute; 3/366 days").on_real_clock();
    let (node, admin) = (fleet.node(), Admin::open(&fleet.url(), PATIENCE).unwrap());
    admin.override_rate(&fleet.name, "vip", "unlimited/366 days", 60 * MINUTE).unwrap();
    wait_until("the node has it", || node.peek("vip", 4).allowed);
    assert_eq!(["vip", "k"].map(|key| passes(&node, key, 9)), [9, 3]);
    node.flush(PATIENCE).unwrap();
    for (key, rate, count) in [("vip", "unlimited/366 days", 9), ("k", "3/366 days", 3)] {
        let statuses = admin.status(&fleet.name, key).unwrap();
        let rates = Vec::from_iter(statuses.iter().map(|it| it.rate.to_string()));
        assert_eq!(
            (rates, statuses[1].used),
            (vec!["unlimited/minute".into(), rate.into()], count)
        );
        admin.reset(&fleet.name, key).unwrap();
    }
}

const STEPS: [Duration; 3] = [MINUTE, Duration::from_secs(600), Duration::from_secs(3600)];

/// Goes over the limit, and returns the seconds of the ban that follows.
fn offend(node: &Limiter) -> u64 {
    wait_until("it is banned", || node.check("k", 1).reason == Some(Reason::Blocked));
    node.flush(PATIENCE).unwrap();
    node.known_usage("k")[0].blocked_for.as_secs()
}

pub fn each_further_ban_is_longer_until_a_day_has_passed(stage: &Stage) {
    let fleet = stage.fleet("2/10 seconds");
    let node = fleet.builder().bans(STEPS).build().unwrap();
    let day = 24 * 60 * MINUTE;
    for (seconds, pause) in
        [(60, SECOND), (600, day - SECOND), (3600, SECOND), (3600, day), (60, SECOND)]
    {
        assert_eq!(offend(&node), seconds);
        fleet.clock().advance(Duration::from_secs(seconds) + pause);
    }
    node.reset("k").unwrap();
    assert_eq!(offend(&node), 60);
}

pub fn bans_grow_across_nodes_and_for_one_that_starts_later(stage: &Stage) {
    let fleet = stage.fleet("2/10 seconds");
    let node = || fleet.builder().bans(STEPS).build().unwrap();
    let (first, second) = (node(), node());
    assert_eq!(offend(&first), 60);
    wait_until("the other has it", || !second.known_usage("k")[0].blocked_for.is_zero());
    // The key's history follows its ban in one reply, and a flush waits until that is all applied.
    second.flush(PATIENCE).unwrap();
    fleet.clock().advance(5 * MINUTE);
    assert_eq!(offend(&second), 600);
    fleet.clock().advance(60 * MINUTE);
    assert_eq!(offend(&node()), 3600);
}
