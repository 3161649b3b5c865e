//! Faults, outages, and what an `InFlight` costs Redis.

use tidegate::Limiter;
use tidegate::admin::Admin;

use super::*;

const CALL: &str = ":permits:";

#[test]
fn a_lost_reply_takes_one_permit_and_a_lost_release_frees_it() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let (here, there) = (node(&proxy.url(), 3), node(&redis.url(), 3));
    assert_eq!(free(&here, "k"), 3);
    for fault in [Fault::CutBeforeReply, Fault::HalfReply, Fault::CutMidRequest] {
        let fired = proxy.fired();
        proxy.arm(fault, CALL);
        let permit = granted(here.acquire("k", NOW));
        here.flush(PATIENCE).unwrap();
        assert_eq!(free(&there, "k"), 2, "{fault:?}");
        proxy.arm(fault, CALL);
        drop(permit);
        here.flush(PATIENCE).unwrap();
        assert_eq!((free(&there, "k"), proxy.fired()), (3, fired + 2), "{fault:?}");
    }
}

#[test]
fn an_ask_that_is_cancelled_on_its_way_leaves_nothing_taken() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let (here, there) = (node(&proxy.url(), 1), node(&redis.url(), 1));
    assert_eq!(free(&here, "k"), 1);
    let delay = Duration::from_millis(300);
    for fault in [Fault::LoseReply, Fault::DelayRequest(delay), Fault::DelayReply(delay)] {
        let fired = proxy.fired();
        proxy.arm(fault, CALL);
        let mut pending = here.acquire_async("k", NOW);
        let answer = poll(&mut pending);
        wait_until("the ask is on its way", || proxy.fired() > fired);
        drop((answer, pending));
        here.flush(PATIENCE).unwrap();
        assert_eq!(free(&there, "k"), 1, "{fault:?}");
    }
}

#[test]
fn an_outage_follows_the_policy_and_its_permits_count_afterwards() {
    for (policy, expected) in [(OnOutage::Local, 3), (OnOutage::Divide, 1), (OnOutage::Deny, 0)] {
        let redis = Redis::start();
        let there = node(&redis.url(), 4);
        let here = options(&redis.url(), 4).on_outage(policy).build().unwrap();
        let _before = granted(here.acquire("k", NOW));
        redis.kill();
        let during = all_of(&here, "k");
        let reason = if expected == 0 { Reason::StoreUnreachable } else { Reason::OverLimit };
        assert_eq!((during.len(), here.acquire("k", NOW).reason()), (expected, Some(reason)));
        redis.restart_empty();
        wait_until("the store has them again", || {
            let permit = there.with_limit(100).unwrap().acquire("k", NOW);
            permit.remaining() == 98 - expected as u64
        });
    }
}

#[test]
fn the_default_goes_on_alone_while_redis_is_frozen_and_a_release_does_not_wait() {
    let redis = Redis::start();
    let here = InFlight::builder(2).name("streams").store(redis.url()).build().unwrap();
    let before = granted(here.acquire("k", NOW));
    redis.freeze();
    assert_eq!(all_of(&here, "k").len(), 1);
    drop(before);
    assert!(here.flush(Duration::from_millis(10)).is_err());
    wait_until("no call waits", || here.acquire_at_once("k", NOW).is_some());
    redis.thaw();
    here.flush(PATIENCE).unwrap();
    let there = node(&redis.url(), 2);
    wait_until("both are free", || free(&there, "k") == 2);
}

#[test]
fn permits_outlast_a_failover() {
    let sentinel = Sentinel::start();
    let [here, there] = [(); 2].map(|()| node(&sentinel.url(), 2));
    let held = granted(here.acquire("k", NOW));
    let old = sentinel.primary();
    sentinel.failover();
    old.kill();
    wait_until("one is free", || all_of(&there, "k").len() == 1);
    drop(held);
    wait_until("both are free", || all_of(&there, "k").len() == 2);
}

#[test]
fn the_smallest_acl_is_enough_and_a_wrong_password_fails_the_build() {
    let (redis, page) = (Redis::start(), include_str!("../../../docs/reference/redis.md"));
    let rule = page.lines().find(|line| line.starts_with("ACL SETUSER tidegate on")).unwrap();
    redis.query::<()>(&rule.split(' ').collect::<Vec<_>>());
    let url = |password| format!("redis://tidegate:{password}@127.0.0.1:{}", redis.port());
    let [here, there] = [(); 2].map(|()| node(&url("PASSWORD"), 2));
    let held = all_of(&here, "k");
    assert!(!there.acquire("k", Duration::from_millis(20)).is_granted());
    drop((held, here));
    assert_eq!(free(&there, "k"), 2);
    assert_eq!(redis.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
    let error = options(&url("wrong"), 2).build().unwrap_err().to_string();
    assert!(error.contains("WRONGPASS"), "{error}");
}

#[test]
fn it_is_part_of_its_processs_one_node_and_no_limiter() {
    let redis = Redis::start();
    let limiter = Limiter::builder("5/minute").name("streams").store(redis.url());
    let _limiter = limiter.timeout(PATIENCE).build().unwrap();
    let streams = node(&redis.url(), 1);
    let _held = granted(streams.acquire("secret", NOW));
    let nodes: Vec<String> = redis.query(&["HKEYS", "tidegate:1:{14}:!nodes"]);
    assert_eq!(nodes.iter().filter(|field| *field != "!").count(), 1);
    assert_eq!(Admin::open(&redis.url(), PATIENCE).unwrap().list().unwrap().len(), 1);
    let [key] = &redis.query::<Vec<String>>(&["KEYS", "*:streams:permits:*"])[..] else { panic!() };
    assert!(!key.contains("secret") && (1..=9000).contains(&redis.query::<i64>(&["PTTL", key])));
}

#[test]
fn only_the_first_of_many_waiters_asks_and_seldom() {
    let redis = Redis::start();
    let [here, there] = [(); 2].map(|()| node(&redis.url(), 1));
    let _held = granted(there.acquire("k", NOW));
    let mut waiters: Vec<_> = (0..1000).map(|_| here.acquire_async("k", PATIENCE)).collect();
    redis.query::<()>(&["CONFIG", "RESETSTAT"]);
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(1) {
        assert!(waiters.iter_mut().all(|waiter| poll(waiter).is_none()));
    }
    let stats = redis.info("cmdstat_set");
    let calls: u64 = stats.split(['=', ',']).nth(1).unwrap().parse().unwrap();
    assert!((1..=30 + 20 * started.elapsed().as_secs()).contains(&calls), "{calls}");
}
