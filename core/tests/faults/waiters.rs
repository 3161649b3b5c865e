//! `wait` on Redis, and across a fork.

use std::pin::Pin;

use tidegate::{Decision, Pending};
use tidegate_testkit::Distant;

use super::processes::{alone, fork};
use super::*;

fn queued(limiter: &Limiter, cost: u64) -> Pending<Decision> {
    let mut waiting = limiter.wait_async("k", cost, Duration::MAX);
    assert!(poll(Pin::new(&mut waiting)).is_none());
    waiting
}

/// Polls all until they end, the last first, and returns their numbers in the order of admission.
fn serve(waiters: Vec<Pending<Decision>>) -> Vec<usize> {
    let (mut waiters, mut served) = (Vec::from_iter(waiters.into_iter().enumerate()), Vec::new());
    let began = Instant::now();
    while !waiters.is_empty() {
        waiters.reverse();
        waiters.retain_mut(|(number, waiting)| {
            let decision = poll(Pin::new(waiting));
            served.extend(decision.filter(|it| it.allowed).map(|_| *number));
            decision.is_none()
        });
        assert!(began.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(1));
    }
    served
}

fn scripts_run(redis: &Redis) -> u64 {
    let statistics: String = redis.query(&["INFO", "commandstats"]);
    let calls = statistics.split_once("cmdstat_evalsha:calls=").unwrap().1;
    calls.split(',').next().unwrap().parse().unwrap()
}

#[test]
fn paced_waiters_cost_about_one_call_each() {
    for mode in Mode::ALL {
        let redis = Redis::start();
        let limiter = joined(patient(&redis.url(), "20/second burst 1").mode(mode));
        redis.freeze();
        let waiters = (0..20).map(|_| queued(&limiter, 1)).collect();
        redis.thaw();
        let before = scripts_run(&redis);
        assert_eq!(serve(waiters), Vec::from_iter(0..20));
        let calls = scripts_run(&redis) - before;
        assert!(calls < 35, "{mode}: {calls}");
    }
}

#[test]
fn waiters_with_plenty_of_room_share_round_trips_and_pay_for_themselves() {
    for mode in Mode::ALL {
        let redis = Redis::start();
        let distant = Distant::start(&redis, Duration::from_millis(50));
        let limiter = joined(patient(&distant.url(), PLENTY).mode(mode));
        redis.freeze();
        let mut waiters: Vec<_> = (0..2000).map(|_| queued(&limiter, 2)).collect();
        redis.thaw();
        assert!(finish(waiters.remove(0)).allowed && finish(waiters.remove(0)).allowed);
        // These have been paid for by now.
        waiters.truncate(1498);
        assert_eq!(serve(waiters), Vec::from_iter(0..1498));
        limiter.close().unwrap();
        assert_eq!(stored(&redis), 3000, "{mode}");
    }
}

#[test]
fn a_waiter_dropped_while_it_asks_is_charged_nothing() {
    for mode in Mode::ALL {
        let redis = Redis::start();
        let limiter = joined(patient(&redis.url(), TEN).mode(mode));
        redis.freeze();
        let [first, second] = [10, 7].map(|cost| queued(&limiter, cost));
        drop(first);
        redis.thaw();
        assert_eq!(finish(second).remaining, 3, "{mode}");
        limiter.close().unwrap();
        assert_eq!(stored(&redis), 7, "{mode}");
    }
}

#[test]
fn a_waiter_that_redis_answers_too_late_is_charged_nothing() {
    for mode in Mode::ALL {
        let redis = Redis::start();
        let builder = patient(&redis.url(), TEN).mode(mode).on_outage(OnOutage::Deny);
        let limiter = joined(builder.timeout(Duration::from_millis(500)));
        wait_until("Redis has the script", || limiter.wait("other", 0, Duration::ZERO).allowed);
        redis.freeze();
        assert_eq!(limiter.wait("k", 10, Duration::ZERO).reason, Some(Reason::StoreUnreachable));
        redis.thaw();
        wait_until("all ten are free again", || limiter.wait("k", 10, Duration::ZERO).allowed);
    }
}

#[test]
fn a_child_waits_behind_none_of_its_parents_waiters() {
    alone(|| {
        let limiter = Limiter::new("10/366 days burst 10").unwrap();
        assert!(limiter.check("k", 7).allowed);
        let [_large, mut small] = [5, 1].map(|cost| queued(&limiter, cost));
        fork(|| {
            assert!(limiter.wait("k", 1, Duration::ZERO).allowed);
            assert_eq!(poll(Pin::new(&mut small)).map(|it| it.remaining), Some(1));
        })
        .finish();
    });
}

#[test]
fn a_child_does_not_refund_its_parents_ask() {
    alone(|| {
        let redis = Redis::start();
        let limiter = joined(patient(&redis.url(), TEN).mode(Mode::Strict));
        redis.freeze();
        let mut waiting = Some(queued(&limiter, 4));
        redis.thaw();
        wait_until("Redis has charged it", || stored(&redis) == 4);
        assert!(limiter.peek("k", 1).allowed);
        fork(|| waiting = None).finish();
        assert!(finish(waiting.unwrap()).allowed);
        flush(&limiter);
        assert_eq!(stored(&redis), 4);
    });
}

#[test]
fn waiters_on_several_nodes_never_overshoot() {
    for mode in Mode::ALL {
        let redis = Redis::start();
        let nodes = [(); 4].map(|()| joined(patient(&redis.url(), "100/366 days").mode(mode)));
        let admitted = tidegate_testkit::sum_over_threads(8, |thread| {
            (0..50).filter(|_| nodes[thread % 4].wait("k", 1, Duration::ZERO).allowed).count()
        });
        nodes.iter().for_each(|node| node.close().unwrap());
        assert!(admitted <= 100 && stored(&redis) == admitted as u64, "{mode}: {admitted}");
    }
}
