//! Nodes with many keys, on a Redis that is far away or too slow.
//!
//! These assert on counts, so that they hold on a busy machine. `benches/rust/run fleet sync` has
//! the same work at full size, with its times.
#![cfg(all(target_os = "linux", not(tidegate_loom)))]

mod catching_up;
mod many_keys;
mod sending;

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use tidegate::{Algorithm, Builder, Limiter, ManualClock, Mode, NodeScope};
use tidegate_testkit::{PATIENCE, Redis, wait_until};

/// No test sees the end of this window.
const THREE: &str = "3/366 days";

static LINES: Mutex<String> = Mutex::new(String::new());

struct Recorder;

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        LINES.lock().unwrap().push_str(&record.args().to_string());
    }

    fn flush(&self) {}
}

/// How many lines have had this text.
fn logged(text: &str) -> usize {
    LINES.lock().unwrap().matches(text).count()
}

/// Every node starts here. No delay puts it in an outage, and it syncs only what is urgent or flushed.
fn node(url: &str, rate: &str) -> Builder {
    let _ = log::set_logger(&Recorder);
    log::set_max_level(log::LevelFilter::Warn);
    let builder = Limiter::builder(rate).name("api").store(url).node(NodeScope::Process);
    builder.timeout(PATIENCE).sync_interval(Duration::from_secs(3600))
}

/// A node that syncs each second, and takes two of silence for an outage.
fn steady(url: &str, rate: &str) -> Builder {
    node(url, rate).sync_interval(Duration::from_secs(1))
}

/// A node that takes four seconds of silence for an outage, for a test that an outage would spoil.
fn unhurried(url: &str, rate: &str) -> Builder {
    node(url, rate).sync_interval(Duration::from_secs(2))
}

fn fleet<const N: usize>(builder: &Builder) -> [Limiter; N] {
    let nodes = [(); N].map(|()| builder.clone().build().unwrap());
    wait_until("the nodes see each other", || nodes.iter().all(|it| it.stats().nodes == N as u64));
    nodes
}

fn admit(limiter: &Limiter, keys: Range<u64>, cost: u64) {
    assert!(keys.into_iter().all(|key| limiter.check(key, cost).allowed));
}

fn flush(limiter: &Limiter) {
    limiter.flush(PATIENCE).unwrap();
}

/// How often Redis has run a command, in scripts too.
fn calls(redis: &Redis, command: &str) -> u64 {
    let line = redis.info(&format!("cmdstat_{command}"));
    line.split([',', '=']).nth(1).map_or(0, |calls| calls.parse().unwrap())
}

/// The sum of the fixed-window counters.
fn stored(redis: &Redis) -> u64 {
    let sum = "local sum = 0
        for _, key in ipairs(redis.call('KEYS', '*:api:f:*')) do sum = sum + redis.call('GET', key) end
        return sum";
    redis.query(&["EVAL", sum, "0"])
}
