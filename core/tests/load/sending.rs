//! More updates than one batch at a time could carry.

use tidegate_testkit::{Distant, Fault, Proxy};

use super::*;

const ROUND_TRIP: Duration = Duration::from_millis(20);

/// More keys than a slow link carries in a test.
const BACKLOG: u64 = 20_000;

/// Makes the link carry one batch, of at most 256 keys, in each tenth of a second.
fn slow_down(proxy: &Proxy, limiter: &Limiter) {
    // A node that has seen no quick round trip takes the link for a long one, and adds lanes.
    for key in 0..10 {
        assert!(limiter.allow(format!("earlier {key}")));
        flush(limiter);
    }
    proxy.set(Fault::DelayRequest(Duration::from_millis(100)));
}

/// Leaves an [`unhurried`] node with a backlog that is older than its interval. Only such cost
/// counts as dropped when it lapses. Redis's count of commands starts afresh.
fn fall_behind(redis: &Redis, proxy: &Proxy, limiter: &Limiter) {
    slow_down(proxy, limiter);
    redis.query::<()>(&["CONFIG", "RESETSTAT"]);
    // A cost of 1 may wait, and one of 2 may not.
    admit(limiter, 0..BACKLOG, 2);
    assert!(limiter.flush(Duration::ZERO).is_err());
    let before = calls(redis, "incrby");
    wait_until("the node is behind", || limiter.stats().behind);
    // That takes the link at least 2.5 s.
    wait_until("a third more is stored", || calls(redis, "incrby") >= before + BACKLOG / 3);
}

#[test]
fn small_limits_hold_among_many_new_keys_with_redis_far_away() {
    const CLIENTS: Range<u64> = 0..50;
    let redis = Redis::start();
    let link = Distant::start(&redis, 5 * ROUND_TRIP);
    let nodes: [_; 4] = fleet(&steady(&link.url(), "5/366 days"));
    let mut admitted = 0;
    for (round, node) in (0..7).zip(nodes.iter().cycle()) {
        let left = 5_u64.saturating_sub(round);
        // Only a use past a fifth is news.
        let has_heard = |key| round < 2 || node.peek(key, 1).remaining == left;
        wait_until("the node has heard of the last round", || CLIENTS.into_iter().all(has_heard));
        admit(node, 10_000 * (round + 1)..10_000 * (round + 1) + 2000, 1);
        admitted += CLIENTS.filter(|key| node.allow(key)).count();
    }
    nodes.iter().for_each(flush);
    assert_eq!((admitted, stored(&redis)), (5 * 50, 5 * 50 + 7 * 2000));
    // Each batch that a node has out at once has a sequence of its own.
    let sequences: Vec<String> = redis.query(&["KEYS", "*:!sequence:*"]);
    assert!(sequences.len() > nodes.len(), "{sequences:?}");
}

#[test]
fn a_node_that_is_behind_says_so_and_counts_what_lapses() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let proxy = Proxy::start(&redis);
    let builder = unhurried(&proxy.url(), "10/second").name("slow").clock(&clock);
    let limiter = builder.algorithm(Algorithm::FixedWindow).build().unwrap();
    fall_behind(&redis, &proxy, &limiter);
    wait_until("it logs that", || logged("`slow`: this node is behind") == 1);
    clock.advance(Duration::from_secs(2));
    wait_until("cost has lapsed", || limiter.stats().dropped > 0);
    proxy.heal();
    flush(&limiter);
    let stats = limiter.stats();
    assert_eq!((2 * calls(&redis, "incrby") + stats.dropped, stats.unsent), (2 * BACKLOG, 0));
    wait_until("the node has caught up", || !limiter.stats().behind);
}

#[test]
fn cost_that_lapses_less_than_a_window_after_the_node_saw_it_is_counted() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let proxy = Proxy::start(&redis);
    let builder =
        unhurried(&proxy.url(), "10/hour").algorithm(Algorithm::FixedWindow).clock(&clock);
    let limiter = builder.build().unwrap();
    fall_behind(&redis, &proxy, &limiter);
    clock.advance(Duration::from_secs(2 * 3600));
    wait_until("cost has lapsed", || limiter.stats().dropped > 0);
    proxy.heal();
}

#[test]
fn past_its_share_a_node_lets_only_cost_that_may_wait_lapse() {
    const KEYS: u64 = 40_000;
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let link = Distant::start(&redis, ROUND_TRIP);
    let builder = steady(&link.url(), "10/second").algorithm(Algorithm::FixedWindow).clock(&clock);
    // The others only make this node's share small.
    let _others = [(); 15].map(|()| node(&redis.url(), THREE).name("other").build().unwrap());
    let limiter = builder.build().unwrap();
    admit(&limiter, 0..KEYS, 1);
    admit(&limiter, KEYS..KEYS + 500, 2);
    let twos = "local twos = 0
        for _, key in ipairs(redis.call('KEYS', '*:api:f:*')) do
          if redis.call('GET', key) == '2' then twos = twos + 1 end
        end
        return twos";
    wait_until("what may not wait is stored", || redis.query::<u64>(&["EVAL", twos, "0"]) == 500);
    clock.advance(Duration::from_secs(2));
    wait_until("the rest has lapsed", || limiter.stats().unsent == 0);
    assert!((1000..KEYS).contains(&stored(&redis)));
    // Only what the share had room for, and a stall then held in the backlog, counts as dropped.
    assert!(limiter.stats().dropped < KEYS / 10, "{:?}", limiter.stats());
}

#[test]
fn usage_queues_behind_no_other_key() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let limiter = node(&proxy.url(), THREE).build().unwrap();
    slow_down(&proxy, &limiter);
    admit(&limiter, 0..BACKLOG, 1);
    assert!(limiter.flush(Duration::ZERO).is_err());
    assert_eq!(limiter.usage(BACKLOG - 1).unwrap()[0].used, 1);
    assert!(stored(&redis) < BACKLOG / 2);
    proxy.heal();
}

#[test]
fn a_close_loses_nothing_of_a_long_window_with_redis_far_away() {
    const KEYS: u64 = 15_000;
    let redis = Redis::start();
    let link = Distant::start(&redis, ROUND_TRIP);
    let limiter = steady(&link.url(), "1000/366 days").build().unwrap();
    admit(&limiter, 0..KEYS, 1);
    limiter.close().unwrap();
    assert_eq!((stored(&redis), limiter.stats().dropped), (KEYS, 0));
}
