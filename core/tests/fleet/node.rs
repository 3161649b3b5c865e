//! A process is one node of a store, however many limiters it has.

use tidegate::admin::Admin;
use tidegate::{Mode, NodeScope};
use tidegate_testkit::{Distant, Sharded};

use super::*;

fn on(url: &str, name: impl ToString) -> Builder {
    Limiter::builder("100/366 days").name(name.to_string()).store(url).timeout(PATIENCE)
}

fn calls(redis: &Redis, command: &str) -> u64 {
    let stats = redis.info(&format!("cmdstat_{command}"));
    stats.split(',').find_map(|pair| pair.strip_prefix("calls=")?.parse().ok()).unwrap_or(0)
}

#[test]
fn idle_limiters_cost_redis_nothing_of_their_own() {
    let redis = Redis::start();
    let build = |number: usize| on(&redis.url(), number).mode(Mode::ALL[number % 3]).build();
    let limiters: Vec<_> = (0..1000).map(|number| build(number).unwrap()).collect();
    assert_eq!(
        redis.query::<usize>(&["HLEN", "tidegate:1:{14}:!nodes"]),
        2,
        "a heading and a node"
    );

    // The test's own looks are INFO commands, and a node reads the time with each heartbeat.
    let read = || {
        let all: u64 = redis.info("total_commands_processed").parse().unwrap();
        (calls(&redis, "time"), all.saturating_sub(calls(&redis, "info")))
    };
    let before = read();
    wait_until("five heartbeats have passed", || calls(&redis, "time") >= before.0 + 5);
    let after = read();
    assert!(after.1 - before.1 <= 30 * (after.0 - before.0 + 1), "{before:?} {after:?}");
    for limiter in &limiters {
        // At the default interval, a short stall is an outage until the next reply.
        wait_until("it is connected", || limiter.stats().connected);
        assert!(limiter.allow("k"));
    }
}

#[test]
fn two_hundred_strict_limiters_far_from_redis_refuse_nothing() {
    let redis = Redis::start();
    let distant = Distant::start(&redis, Duration::from_millis(20));
    let build = |number| on(&distant.url(), number).mode(Mode::Strict).build().unwrap();
    let limiters: Vec<_> = (0..200).map(build).collect();
    assert!(limiters.iter().all(|limiter| limiter.allow("k")));
    assert!(limiters.iter().all(|limiter| limiter.stats().last_error.is_none()));
    assert!(distant.accepted() <= 8, "{} connections", distant.accepted());
}

#[test]
fn nodes_are_counted_by_name() {
    let redis = Redis::start();
    // Another spelling of the URL stands for another process.
    let (here, there) = (redis.url(), redis.url().replace("127.0.0.1", "localhost"));
    let [shared, own] = ["shared", "own"].map(|name| on(&here, name).build().unwrap());
    let [theirs, _others] = ["shared", "other"].map(|name| on(&there, name).build().unwrap());
    wait_until("the limiters are counted", || shared.stats().nodes == 2);
    assert_eq!([&own, &theirs].map(|limiter| limiter.stats().nodes), [1, 2]);

    drop(theirs);
    wait_until("the one that closed is not", || shared.stats().nodes == 1);
    let listed = Admin::open(&here, PATIENCE).unwrap().list().unwrap();
    let listed: Vec<_> = listed.iter().map(|it| (it.name.as_str(), it.nodes.len())).collect();
    assert_eq!(listed, [("other", 1), ("own", 1), ("shared", 1)]);
}

#[test]
fn limiters_take_their_seats_again_when_redis_loses_part_of_the_roll() {
    let redis = Redis::start();
    let _limiters: Vec<_> = (0..300).map(|name| on(&redis.url(), name).build().unwrap()).collect();
    let admin = Admin::open(&redis.url(), PATIENCE).unwrap();
    for key in ["nodes", "seats"] {
        redis.query::<()>(&["DEL", &format!("tidegate:1:{{14}}:!{key}")]);
        wait_until("each has one node", || {
            admin.list().unwrap().iter().filter(|it| it.nodes.len() == 1).count() == 300
        });
        let another = on(&redis.url(), 7).node(NodeScope::Process).build().unwrap();
        assert_eq!(another.stats().nodes, 2, "{key}");
    }
}

#[test]
fn shards_behind_one_address_share_a_limit_and_lose_no_count() {
    let sharded = Sharded::start();
    let builder = on(&sharded.url(), "api").sync_interval(PATIENCE).node(NodeScope::Process);
    let build = |mode| builder.clone().mode(mode).build().unwrap();
    let nodes = [Mode::Eventual; 3].map(build);
    let mut passed = 0;
    for node in nodes.iter().cycle().take(300) {
        passed += u64::from(node.allow("k"));
        flush(node);
    }
    assert!((100..=102).contains(&passed), "{passed}");
    assert!((0..1000).all(|key| nodes[0].allow(key)));
    flush(&nodes[0]);
    assert_eq!(stored(sharded.server()), passed + 1000);
    for node in &nodes {
        assert_eq!((node.stats().last_error, node.stats().dropped), (None, 0));
    }
    assert!(Mode::ALL.into_iter().all(|mode| !build(mode).allow("k")));
    Admin::open(&sharded.url(), PATIENCE).unwrap().reset("api", "k").unwrap();
    wait_for_remaining(&nodes[1], "k", 100);
}

#[test]
fn counts_from_before_a_node_learns_of_the_shards_all_land() {
    let sharded = Sharded::start();
    sharded.server().freeze();
    let limiter = on(&sharded.url(), "api").timeout(Duration::from_millis(250)).build().unwrap();
    assert!((0..1000).all(|key| limiter.check(key, 3).allowed));
    limiter.refund(7, 1).unwrap();
    sharded.server().thaw();
    flush(&limiter);
    assert_eq!((stored(sharded.server()), limiter.stats().dropped), (2999, 0));
}
