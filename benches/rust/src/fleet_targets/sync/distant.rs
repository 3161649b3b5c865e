//! Many keys that must all be sent, to a Redis that is 20 ms away.

use std::time::Instant;

use tidegate::Algorithm;
use tidegate_testkit::{Distant, PATIENCE, Redis};

use super::{ROUND_TRIP, calls, four_nodes, node, offer};
use crate::fleet_targets::Figure;
use crate::usage::redis_cpu_time;

fn start() -> (Redis, Distant) {
    let redis = Redis::start();
    let link = Distant::start(&redis, ROUND_TRIP);
    (redis, link)
}

pub fn throughput(algorithm: Algorithm) -> Figure {
    const KEYS: u64 = 400_000;
    let (redis, link) = start();
    let limiter = node(&link.url(), "5/day").algorithm(algorithm).build().unwrap();
    let (began, before) = (Instant::now(), redis_cpu_time(&redis));
    (0..KEYS).for_each(|key| assert!(limiter.allow(key)));
    limiter.flush(PATIENCE).unwrap();
    let [pace, most] = [began.elapsed(), redis_cpu_time(&redis) - before]
        .map(|time| KEYS as f64 / time.as_secs_f64());
    Figure::new(
        format!("`{algorithm}`: keys stored a second"),
        format!("{pace:.0} (a whole core of Redis would take {most:.0})"),
        "at least 80000",
        pace >= 80_000.0,
    )
}

/// Four nodes get 14,000 new keys a second each, and 200 clients ask twice a second.
pub fn small_limits() -> Vec<Figure> {
    const CLIENTS: u64 = 200;
    let (_redis, link) = start();
    let nodes = four_nodes(&node(&link.url(), "5/day"));
    let mut admitted = 0;
    offer(56_000, 8, |number| {
        _ = nodes[number as usize % 4].allow(number);
        let (client, round) = (number / 140 % CLIENTS, number / 140 / CLIENTS);
        if number % 140 == 0 {
            let node = &nodes[(client + round) as usize % 4];
            admitted += u64::from(node.allow(format!("client {client}")));
        }
    });
    vec![Figure::at_most("admitted for each client", admitted as f64 / CLIENTS as f64, 5.0)]
}

/// 30,000 new keys a second in windows of a second, with a cost that may not wait.
pub fn short_windows() -> Vec<Figure> {
    const KEYS: u64 = 150_000;
    let (redis, link) = start();
    let limiter = node(&link.url(), "10/second").algorithm(Algorithm::FixedWindow).build().unwrap();
    offer(KEYS / 5, 5, |key| assert!(limiter.check(key, 2).allowed));
    limiter.flush(PATIENCE).unwrap();
    let dropped = limiter.stats().dropped / 2;
    let unaccounted = KEYS.saturating_sub(calls(&redis, "incrby") + dropped);
    vec![
        Figure::none("keys dropped", dropped as usize),
        Figure::none("keys neither stored nor dropped", unaccounted as usize),
    ]
}

pub fn usage_and_close() -> Vec<Figure> {
    const KEYS: u64 = 200_000;
    let (redis, link) = start();
    let limiter = node(&link.url(), "1000/day").build().unwrap();
    (0..5000).for_each(|key| assert!(limiter.allow(key)));
    let began = Instant::now();
    let used = limiter.usage(4999).map(|statuses| statuses[0].used);
    let answer = format!("{used:?} in {:.0?}", began.elapsed());
    (5000..KEYS).for_each(|key| assert!(limiter.allow(key)));
    _ = limiter.close();
    vec![
        Figure::new("`usage` after 5,000 keys", answer, "Ok(1)", used.is_ok_and(|used| used == 1)),
        Figure::none("of 200,000 keys, lost by `close`", (KEYS - calls(&redis, "incrby")) as usize),
    ]
}
