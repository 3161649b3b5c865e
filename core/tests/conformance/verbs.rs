//! Each verb, on one node.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tidegate::{Algorithm, Pending, Reason, check_all, check_all_async};
use tidegate_testkit::wait_until;

use crate::stage::Stage;
use crate::{MINUTE, SECOND, passes, remaining};

pub fn check_reports_what_is_left_and_a_refusal_costs_nothing(stage: &Stage) {
    for fleet in stage.fleets("10/minute") {
        let node = fleet.node();
        let admitted = node.check("k", 7);
        assert_eq!((admitted.allowed, admitted.reason), (true, None));
        assert_eq!((admitted.limit, admitted.window, admitted.remaining), (10, MINUTE, 3));
        assert!(admitted.retry_after.is_zero() && admitted.reset_after >= SECOND * 42);

        let refused = node.check("k", 4);
        assert_eq!((refused.allowed, refused.reason), (false, Some(Reason::OverLimit)));
        assert_eq!(refused.remaining, 3);
        assert!(node.check("k", 3).allowed);

        let retry_after = node.check("k", 4).retry_after;
        fleet.clock().advance(retry_after - SECOND / 10);
        assert!(!node.check("k", 4).allowed);
        fleet.clock().advance(SECOND / 10);
        assert!(node.check("k", 4).allowed);
    }
}

pub fn peek_charges_nothing(stage: &Stage) {
    for fleet in stage.fleets("10/minute") {
        let node = fleet.node();
        assert!((0..20).all(|_| node.peek("k", 10).allowed));
        assert_eq!(passes(&node, "k", 4), 4);
        assert!(node.peek("k", 6).allowed && !node.peek("k", 7).allowed);
        assert_eq!((remaining(&node, "k"), passes(&node, "k", 10)), (6, 6));
    }
}

pub fn wait_sleeps_as_long_as_it_must_or_not_at_all(stage: &Stage) {
    for fleet in stage.fleets("2/minute") {
        let (node, start) = (fleet.node(), fleet.clock().now());
        assert!(node.wait("k", 2, Duration::ZERO).allowed);
        assert!(!node.wait("k", 1, SECOND).allowed);
        assert_eq!(fleet.clock().now(), start);
        assert!(node.wait("k", 1, MINUTE * 2).allowed);
        let is_bucket = fleet.algorithm == Some(Algorithm::TokenBucket);
        assert_eq!((fleet.clock().now() - start).as_secs(), if is_bucket { 30 } else { 60 });
    }
}

pub fn charge_goes_over_the_limit(stage: &Stage) {
    for fleet in stage.fleets("10/minute") {
        let node = fleet.node();
        node.charge("k", 6).unwrap();
        assert_eq!(remaining(&node, "k"), 4);
        node.charge("k", 9).unwrap();
        assert!(!node.allow("k"));
        node.flush(MINUTE).unwrap();
        fleet.clock().advance(MINUTE);
        let left = match fleet.algorithm.unwrap() {
            Algorithm::TokenBucket => 5,
            Algorithm::FixedWindow => 10,
            Algorithm::SlidingWindow => 0,
            _ => unreachable!(),
        };
        assert_eq!(passes(&node, "k", 20), left);
    }
}

pub fn set_rate_keeps_what_is_used(stage: &Stage) {
    for fleet in stage.fleets("10/minute") {
        let node = fleet.node();
        assert_eq!(passes(&node, "k", 20), 10);
        node.set_rate("15/minute").unwrap();
        assert_eq!(passes(&node, "k", 20), 5);
        node.set_rate("3/minute").unwrap();
        assert_eq!((passes(&node, "k", 20), passes(&node, "new", 20)), (0, 3));
        assert!(node.set_rate("3/hour").unwrap_err().to_string().contains("window"));
        assert_eq!(node.rate(), "3/minute");
    }
}

pub fn a_refused_route_takes_nothing_from_its_group(stage: &Stage) {
    for (group, route) in stage.fleets("10/minute").zip(stage.fleets("3/minute")) {
        let (group, route) = (group.node(), route.node());
        let both = [(&group, "k", 1), (&route, "k /export", 1)];
        assert_eq!((0..5).filter(|_| check_all(&both).allowed).count(), 3);
        assert_eq!((remaining(&group, "k"), passes(&group, "k", 10)), (7, 7));
    }
}

pub fn a_refund_gives_back_no_more_than_is_used(stage: &Stage) {
    let fleets = |flushed| stage.fleets("1000/hour").map(move |fleet| (fleet, flushed));
    for (fleet, flushed) in fleets(false).chain(fleets(true)) {
        let (node, key) = (fleet.node(), "k");
        let settle = || flushed.then(|| node.flush(MINUTE).unwrap());
        assert!(node.check(key, 500).allowed);
        settle();
        node.refund(key, 380).unwrap();
        settle();
        assert_eq!(remaining(&node, key), 880);
        node.refund(key, 5000).unwrap();
        settle();
        assert_eq!(remaining(&node, key), 1000);
        assert!(node.check(key, 1000).allowed && !node.allow(key));
    }
}

pub fn reset_frees_one_key(stage: &Stage) {
    for fleet in stage.fleets("5/minute; 8/hour") {
        let node = fleet.node();
        assert_eq!((passes(&node, "k", 9), passes(&node, "other", 9)), (5, 5));
        node.reset("k").unwrap();
        node.reset("never seen").unwrap();
        node.flush(MINUTE).unwrap();
        assert_eq!((passes(&node, "k", 9), passes(&node, "other", 9)), (5, 0));
    }
}

#[cfg(feature = "gossip")]
pub fn what_would_lower_a_count_is_a_clear_error(stage: &Stage) {
    let fleet = stage.fleet("10/minute");
    let node = fleet.node();
    assert_eq!(passes(&node, "k", 4), 4);
    let errors = [
        ("refund", node.refund("k", 1).err()),
        ("reset", node.reset("k").err()),
        ("token_bucket", fleet.builder().algorithm(Algorithm::TokenBucket).build().err()),
        ("leased", fleet.builder().mode(tidegate::Mode::Leased).build().err()),
        ("strict", fleet.builder().mode(tidegate::Mode::Strict).build().err()),
    ];
    for (cause, error) in errors {
        assert!(error.expect(cause).to_string().contains(cause), "{cause}");
    }
    assert_eq!(remaining(&node, "k"), 6);
}

pub fn a_dry_run_admits_all_and_counts_what_it_would_refuse(stage: &Stage) {
    for fleet in stage.fleets("3/minute") {
        let node = fleet.builder().dry_run(true).build().unwrap();
        assert_eq!((passes(&node, "k", 10), node.stats().would_refuse), (10, 7));
        assert_eq!(node.check("k", 1).reason, Some(Reason::OverLimit));
    }
}

fn finish<T>(pending: Pending<T>) -> T
where
    Pending<T>: Future<Output = T>,
{
    let (mut pending, mut poll) = (pin!(pending), Poll::Pending);
    wait_until("the future is ready", || {
        poll = pending.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        poll.is_ready()
    });
    let Poll::Ready(output) = poll else { unreachable!() };
    output
}

pub fn async_verbs_answer_like_the_others(stage: &Stage) {
    let node = stage.fleet("10/hour").node();
    assert_eq!(finish(node.check_async("k", 3)).remaining, 7);
    assert_eq!(finish(node.peek_async("k", 1)).remaining, 7);
    assert_eq!(finish(node.wait_async("k", 3, MINUTE)).remaining, 4);
    assert_eq!(finish(check_all_async(&[(&node, "k", 3), (&node, "other", 1)])).remaining, 1);
    finish(node.flush_async(MINUTE)).unwrap();
    assert!(node.try_check("k", 1).unwrap_or_else(|| node.check("k", 1)).allowed);
    assert!(!finish(node.check_async("k", 1)).allowed);
}

pub fn flush_after_fork_and_close_can_be_repeated(stage: &Stage) {
    let node = stage.fleet("10/hour").node();
    for key in ["a", "b"] {
        assert_eq!(passes(&node, key, 4), 4);
        node.after_fork();
        node.flush(MINUTE).unwrap();
    }
    let stats = node.stats();
    assert_eq!((stats.keys, stats.unsent, stats.dropped, stats.evictions), (2, 0, 0, 0));
    assert_eq!((stats.nodes, stats.overshoot, remaining(&node, "a")), (1, 0, 6));
    assert_eq!((node.close(), node.close()), (Ok(()), Ok(())));
    assert!(passes(&node, "a", 10) <= 6);
}
