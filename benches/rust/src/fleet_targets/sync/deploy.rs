//! Nodes that start on a million used-up keys.

use std::time::{Duration, Instant};

use tidegate::{Limiter, Mode};
use tidegate_testkit::{PATIENCE, Redis};

use super::{HOUR, calls, node, offer};
use crate::fleet_targets::Figure;
use crate::usage::redis_cpu_time;

const RATE: &str = "3/366 days";
const KEYS: u64 = 1_000_000;

fn with_used_up_keys() -> Redis {
    let redis = Redis::start_with(&["--slowlog-log-slower-than", "5000"]);
    let old = node(&redis.url(), RATE).timeout(PATIENCE).sync_interval(HOUR).build().unwrap();
    (0..KEYS).for_each(|key| assert!(old.check(key, 3).allowed));
    old.flush(5 * PATIENCE).unwrap();
    old.close().unwrap();
    redis
}

fn known(limiter: &Limiter) -> usize {
    (0..KEYS).filter(|key| !limiter.peek(key, 1).allowed).count()
}

pub fn measure() -> Vec<Figure> {
    let redis = with_used_up_keys();
    let mut figures = together(&redis);
    figures.push(with_a_short_timeout(&redis));
    figures
}

/// The first 20 s of 32 nodes' catching up, beside a `strict` limiter.
fn together(redis: &Redis) -> Vec<Figure> {
    const SECONDS: u64 = 20;
    let neighbour = node(&redis.url(), "1000000/minute").name("logins").mode(Mode::Strict);
    let neighbour = neighbour.build().unwrap();
    redis.query::<()>(&["SLOWLOG", "RESET"]);
    redis.query::<()>(&["CONFIG", "RESETSTAT"]);
    let (began, before, mut refused) = (Instant::now(), redis_cpu_time(redis), 0);
    let nodes = std::thread::scope(|scope| {
        let starting = [(); 32].map(|()| scope.spawn(|| node(&redis.url(), RATE).build().unwrap()));
        offer(100, SECONDS, |_| refused += usize::from(!neighbour.allow("k")));
        starting.map(|thread| thread.join().unwrap())
    });
    let share = (redis_cpu_time(redis) - before).div_duration_f64(began.elapsed());
    let (slow, scripts) = (redis.query(&["SLOWLOG", "LEN"]), calls(redis, "evalsha"));
    let known = known(&nodes[0]);
    vec![
        Figure::none(format!("of {scripts} scripts, commands over 5 ms"), slow),
        Figure::none("another limiter's `strict` checks refused", refused),
        Figure::new("Redis CPU, % of a core", format!("{:.0}", share * 100.0), "", None),
        Figure::new(format!("keys that one node knows after {SECONDS} s"), known, "", None),
    ]
}

fn with_a_short_timeout(redis: &Redis) -> Figure {
    let began = Instant::now();
    let limiter = node(&redis.url(), RATE).timeout(Duration::from_millis(20)).build().unwrap();
    while known(&limiter) < KEYS as usize && began.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_secs(1));
    }
    let known = known(&limiter);
    let measured = format!("{known} after {:.0?}", began.elapsed());
    Figure::new("keys known to a node with a 20 ms timeout", measured, KEYS, known == KEYS as usize)
}
