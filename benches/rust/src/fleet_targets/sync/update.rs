//! One key's update: what it costs Redis, beside a bare loop with the same writes, and the node.

use std::process;
use std::time::Duration;

use tidegate::Algorithm;
use tidegate_testkit::{PATIENCE, Redis};

use super::{HOUR, node};
use crate::fleet_targets::Figure;
use crate::space::Space;
use crate::timing::median;
use crate::usage::{cpu_time, redis_cpu_time};

const KEYS: usize = 25_600;
const ROUNDS: usize = 7;

/// The loops leave out every read but the window before, which a sliding window cannot do without.
/// With `reads_buckets`, a bucket is read too, as any script that drains it must.
fn bare_loop(algorithm: Algorithm, reads_buckets: bool) -> String {
    let body = match algorithm {
        Algorithm::TokenBucket if reads_buckets => {
            "for i = 1, #KEYS do
               call('HGETALL', KEYS[i])
               local count = call('HINCRBY', KEYS[i], 'n', '1')
               call('HSET', KEYS[i], 'd', ARGV[1])"
        }
        Algorithm::TokenBucket => {
            "for i = 1, #KEYS do
               local count = call('HINCRBY', KEYS[i], 'n', '1')
               call('HSET', KEYS[i], 'd', ARGV[1])"
        }
        Algorithm::FixedWindow => "for i = 1, #KEYS do local count = call('INCRBY', KEYS[i], '1')",
        _ => {
            "for i = 1, #KEYS, 2 do
               call('GET', KEYS[i + 1])
               local count = call('INCRBY', KEYS[i], '1')"
        }
    };
    format!(
        "local call, counts = redis.call, {{}}
         {body}
           if count == 1 then call('PEXPIRE', KEYS[i], '86400000') end
           counts[#counts + 1] = count
         end
         return counts"
    )
}

fn run_bare_loop(redis: &Redis, algorithm: Algorithm, reads_buckets: bool) {
    let script = redis::Script::new(&bare_loop(algorithm, reads_buckets));
    let mut connection = redis.connection();
    for first in (0..KEYS).step_by(256) {
        let mut call = script.arg(&[0_u8; 32]);
        for key in first..first + 256 {
            for window in 0..1 + usize::from(algorithm == Algorithm::SlidingWindow) {
                call.key(format!("tidegate:1:{{14}}:api:f:86400000:{key:032x}:2081{window}"));
            }
        }
        call.invoke::<Vec<u64>>(&mut connection).unwrap();
    }
}

/// The µs for each key that the work takes of Redis, and of this process.
fn cost_of(redis: &Redis, work: impl FnOnce()) -> [f64; 2] {
    let before = (redis_cpu_time(redis), cpu_time(process::id()));
    work();
    let own = cpu_time(process::id()) - before.1;
    [redis_cpu_time(redis) - before.0, own].map(|time| time.as_secs_f64() * 1e6 / KEYS as f64)
}

pub fn measure(algorithm: Algorithm) -> Vec<Figure> {
    let redis = Redis::start();
    let bare_costs = |reads_buckets| {
        let run = || run_bare_loop(&redis, algorithm, reads_buckets);
        let costs = [(); 2].map(|()| cost_of(&redis, run)[0]);
        redis.query::<()>(&["FLUSHALL"]);
        costs
    };
    // For a key's first update and its second: the two bare loops, Tidegate's script, and the node.
    let round = |_| {
        redis.query::<()>(&["FLUSHALL"]);
        let bare = bare_costs(false);
        let reading = if algorithm == Algorithm::TokenBucket { bare_costs(true) } else { bare };
        let builder = node(&redis.url(), "1000/day").algorithm(algorithm).sync_interval(HOUR);
        let limiter = builder.timeout(Duration::from_secs(10)).build().unwrap();
        [0, 1].map(|update| {
            (0..KEYS).for_each(|key| assert!(limiter.allow(key)));
            let [ours, own] = cost_of(&redis, || limiter.flush(PATIENCE).unwrap());
            [bare[update], reading[update], ours, own]
        })
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let figures = |(number, update): (usize, &str)| {
        let [bare, reading, ours, own] =
            [0, 1, 2, 3].map(|part| median(rounds.iter().map(|it| it[number][part]).collect()));
        [
            Figure::new(
                format!("`{algorithm}`, {update} update: Redis CPU, times the bare loop"),
                format!("{:.2} ({ours:.1} µs / {bare:.1}; reading {reading:.1})", ours / bare),
                "at most 1.5",
                ours <= 1.5 * bare,
            ),
            Figure::at_most(format!("`{algorithm}`, {update} update: node CPU, µs"), own, 0.8),
        ]
    };
    ["first", "later"].into_iter().enumerate().flat_map(figures).collect()
}

pub fn memory() -> Vec<Figure> {
    let redis = Redis::start();
    let bytes = Space::of(&redis.url(), 1_000_000).memory / 1e6;
    vec![Figure::at_most("bytes for each of a million keys", bytes, 100.0)]
}
