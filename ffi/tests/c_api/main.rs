//! The library as C and C++ programs meet it: installed by CMake, and built against that prefix.

mod api;
mod docs;
mod examples;
mod fork;
mod header;
mod in_flight;
mod languages;
mod pacer;
mod packaging;
mod running;
mod stores;
mod toolchain;

use tidegate_testkit::Redis;

/// The sum of a limiter's fixed-window counters.
fn stored(redis: &Redis, name: &str) -> u64 {
    let keys: Vec<String> = redis.query(&["KEYS", &format!("tidegate:1:*:{name}:f:*")]);
    keys.iter().map(|key| redis.query::<u64>(&["GET", key])).sum()
}
