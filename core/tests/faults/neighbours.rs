//! One limiter's history, or damage to what the fleet shares, must not harm the others of a node.

use super::*;

#[test]
fn a_run_of_closes_that_gave_up_ends_when_redis_answers() {
    let redis = Redis::start();
    let job = |name: &str, keys: u64| {
        let limiter = hasty(&redis.url(), TEN).name(name).build().unwrap();
        assert!((0..keys).all(|key| limiter.allow(key)));
        limiter
    };
    let (lasting, began) = (job("lasting", 0), Instant::now());
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    // Until the run is older than the longest that a close waits.
    while began.elapsed() < Duration::from_secs(11) {
        assert!(job("lost", 1).close().is_err());
        std::thread::sleep(Duration::from_millis(100));
    }
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    assert!(lasting.allow("k"));
    wait_until("the node syncs again", || {
        let _ = job("lost", 1).close();
        lasting.stats().connected && lasting.stats().unsent == 0
    });
    let last = patient(&redis.url(), TEN).build().unwrap();
    assert!((0..3000).all(|key| last.allow(key)));
    last.close().unwrap();
    assert_eq!(stored(&redis), 3000);
}

#[test]
fn a_limiter_that_is_built_again_takes_over_the_lease_that_it_left() {
    let redis = Redis::start();
    let builder = patient(&redis.url(), "1000000/hour").algorithm(Algorithm::TokenBucket);
    let _lasting = joined(builder.clone().name("lasting"));
    let first = joined(builder.clone().mode(Mode::Leased));
    assert!((0..100).all(|key| first.allow(key)));
    assert_eq!(admitted(&first, "k", 200), 200);
    // A replica of itself takes no write, so the credit stays out.
    redis.query::<()>(&["REPLICAOF", "127.0.0.1", &redis.port().to_string()]);
    drop(first);
    redis.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    let second = joined(builder.mode(Mode::Leased));
    flush(&second);
    assert_eq!(admitted(&second, "k", 200), 200);
}

#[test]
fn one_limiters_long_timeout_does_not_deafen_the_others() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let hour = Duration::from_secs(3600);
    let limiter = joined(hasty(&proxy.url(), TEN));
    let _slow = joined(hasty(&proxy.url(), TEN).name("slow").timeout(hour));
    let commands = || redis.info("cmdstat_xread");
    let before = commands();
    wait_until("the stream is read again", || commands() != before);
    proxy.black_hole();
    let other = joined(patient(&redis.url(), TEN));
    assert!(other.check("k", 10).allowed);
    flush(&other);
    wait_until("the outage is noticed", || !limiter.stats().connected);
    proxy.heal();
    wait_until("the news arrives", || limiter.stats().nodes == 2 && !limiter.peek("k", 1).allowed);
}

#[test]
fn a_damaged_seat_or_record_hides_no_other() {
    let redis = Redis::start();
    let first = joined(patient(&redis.url(), TEN));
    assert!((0..1000).all(|key| first.check(key, 10).allowed));
    flush(&first);
    redis.query::<()>(&["HSET", "tidegate:1:{14}:!seats", "dead:0", "junk"]);
    redis.query::<()>(&["HSET", "tidegate:1:{14}:!nodes", "dead", "1 1 1 1 1 host"]);
    for page in redis.query::<Vec<String>>(&["KEYS", "tidegate:1:*:near-f:*"]) {
        redis.query::<()>(&["HSET", &page, "junk", "junk"]);
    }
    let has_dead = || redis.query::<bool>(&["HEXISTS", "tidegate:1:{14}:!nodes", "dead"]);
    wait_until("the dead node is struck off", || !has_dead());
    drop(first);
    let second = joined(patient(&redis.url(), TEN));
    assert!(!(0..1000).any(|key| second.allow(key)));
}
