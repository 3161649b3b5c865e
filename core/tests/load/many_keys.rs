//! What must not depend on how many keys a node has.

use rustix::time::{ClockId, clock_gettime};

use super::*;

#[test]
fn a_flood_keeps_to_its_share_in_an_outage_after_many_keys_were_refused() {
    let (redis, clock) = (Redis::start(), ManualClock::at(Duration::from_secs(3599)));
    let nodes: [_; 4] = fleet(&unhurried(&redis.url(), "100/hour").name("flooded").clock(&clock));
    // Each is refused far from its limit, which is no news to the other nodes.
    let is_refused = |key| nodes[0].check(key, 2).allowed && !nodes[0].check(key, 99).allowed;
    assert!((0..105_000).all(is_refused));
    for node in nodes.iter().cycle().take(140) {
        let _ = node.allow("flood");
        node.usage("flood").unwrap();
    }
    wait_until("every node refuses it", || nodes.iter().all(|node| !node.allow("flood")));
    redis.kill();
    wait_until("the nodes are in an outage", || logged("`flooded`: outage, limiting") == 4);
    clock.advance(Duration::from_secs(5));
    let admitted = nodes.each_ref().map(|node| (0..200).filter(|_| node.allow("flood")).count());
    assert!(admitted.iter().all(|count| (20..=30).contains(count)), "{admitted:?}");
}

/// The least CPU time that this thread took for the work, in a few tries.
fn cpu_time(work: impl Fn()) -> Duration {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let time = |_| {
        let before = now();
        work();
        now() - before
    };
    (0..5).map(time).min().unwrap()
}

#[test]
fn stats_do_not_look_at_every_unsent_key() {
    let redis = Redis::start();
    let limiter = node(&redis.url(), "1000/366 days").build().unwrap();
    // The node's first round comes at a random time in its interval, and must store nothing.
    redis.freeze();
    let [few, many] = [0..4000, 4000..160_000].map(|keys| {
        admit(&limiter, keys.clone(), 1);
        cpu_time(|| assert_eq!(limiter.stats().unsent, keys.end))
    });
    assert!(many < 8 * few, "{few:?}, and with 40 times the keys {many:?}");
    limiter.refund(0, 1).unwrap();
    assert_eq!(limiter.stats().unsent, 159_999);
    // Closing need not store them.
    redis.kill();
}

#[test]
fn news_reaches_a_key_among_more_new_ones_than_a_node_looks_at_in_one_go() {
    const LAST: u64 = 39_999;
    let redis = Redis::start();
    let [busy, other] = fleet(&node(&redis.url(), "1000/366 days"));
    admit(&busy, 0..LAST + 1, 1);
    admit(&other, LAST..LAST + 1, 900);
    wait_until("the node hears", || busy.peek(LAST, 1).remaining == 99);
    redis.kill();
}

#[test]
fn a_flush_returns_the_credit_of_more_keys_than_one_review_looks_at() {
    const KEYS: u64 = 1500;
    let (redis, clock) = (Redis::start(), ManualClock::at(Duration::from_secs(86_400)));
    let builder = node(&redis.url(), "100000/366 days").mode(Mode::Leased).clock(&clock);
    let limiter = builder.build().unwrap();
    // A key's second check brings credit.
    (0..2).for_each(|_| admit(&limiter, 0..KEYS, 1));
    assert!(stored(&redis) > 3 * KEYS);
    flush(&limiter);
    assert_eq!(stored(&redis), 2 * KEYS);
}
