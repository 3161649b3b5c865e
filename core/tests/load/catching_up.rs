//! New nodes on a Redis that holds many used-up keys.

use std::time::Instant;

use tidegate_testkit::sum_over_threads;

use super::*;

const KEYS: u64 = 10_000;

/// Leaves these keys used up, with no notice of them and no node.
fn use_up(redis: &Redis, keys: u64) {
    let old = node(&redis.url(), THREE).build().unwrap();
    admit(&old, 0..keys, 3);
    flush(&old);
    old.close().unwrap();
    redis.query::<()>(&["DEL", "tidegate:1:{14}:!news", "tidegate:1:{14}:!last-post"]);
}

fn knows_all(limiter: &Limiter) -> bool {
    (0..KEYS).all(|key| !limiter.peek(key, 1).allowed)
}

#[test]
fn nodes_that_start_together_read_in_small_pages_and_take_turns() {
    const NODES: u64 = 6;
    let redis = Redis::start();
    use_up(&redis, KEYS);
    let neighbour = node(&redis.url(), "1000000/366 days").name("logins").mode(Mode::Strict);
    let neighbour = neighbour.timeout(Duration::from_secs(5)).build().unwrap();
    redis.query::<()>(&["CONFIG", "RESETSTAT"]);
    let began = Instant::now();
    let start = |_| usize::from(knows_all(&node(&redis.url(), THREE).build().unwrap()));
    std::thread::scope(|scope| {
        let deploy = scope.spawn(|| sum_over_threads(NODES as usize, start));
        while !deploy.is_finished() {
            assert!(neighbour.allow("k"));
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(deploy.join().unwrap(), NODES as usize);
    });
    assert!(calls(&redis, "hscan") >= NODES * KEYS / 512);
    // Each 2 ms of reading is booked, with a PTTL.
    assert!(calls(&redis, "pttl") >= NODES * KEYS / 2000);
    // A record is taken to cost 2 µs, of a fifth of Redis's time. Each node's first slice is free.
    assert!(began.elapsed() >= Duration::from_micros(NODES * (KEYS - 2000) * 2 * 5));
}

#[test]
fn a_node_with_a_short_timeout_catches_up() {
    let redis = Redis::start();
    use_up(&redis, KEYS);
    let new = node(&redis.url(), THREE).timeout(Duration::from_millis(20)).build().unwrap();
    // Calls time out in the middle of the reading.
    for _ in 0..3 {
        redis.query::<()>(&["CLIENT", "PAUSE", "50"]);
    }
    wait_until("the node knows every key", || knows_all(&new));
}

#[test]
fn a_key_that_is_known_only_from_a_record_is_restored() {
    let redis = Redis::start();
    use_up(&redis, 3000);
    let _survivor = steady(&redis.url(), THREE).build().unwrap();
    redis.restart_empty();
    wait_until("the keys are restored", || stored(&redis) == 3 * 3000);
    let new = node(&redis.url(), THREE).build().unwrap();
    assert_eq!((0..3000).filter(|key| new.allow(key)).count(), 0);
}

#[test]
fn keys_that_a_node_has_no_room_to_remember_show_as_evictions() {
    let redis = Redis::start();
    use_up(&redis, 1000);
    let small = node(&redis.url(), THREE).max_keys(100).build().unwrap();
    let forgotten = (0..1000).filter(|key| small.peek(key, 1).allowed).count() as u64;
    assert!(forgotten > 800 && small.stats().evictions >= forgotten, "{:?}", small.stats());
}
