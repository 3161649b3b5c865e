//! Faults that only code inside the crate can cause, and the scripts beside their model.

mod conformance;
mod control_conformance;
mod fuzz;

use std::time::Duration;

use tidegate_testkit::{PATIENCE, Redis, wait_until};

use super::*;
use crate::api::limiter::Limiter;
use crate::base::clock::{ManualClock, SECOND};
use crate::store::redis::client::Client;
use crate::store::redis::protocol::{Call, Config, Label, Node, Output};

#[test]
fn a_panic_in_the_sync_machine_is_reported_and_syncing_goes_on() {
    let redis = Redis::start();
    let builder =
        Limiter::builder("1000/day").name("api").store(redis.url()).clock(&ManualClock::new());
    let (_, settings) =
        builder.timeout(PATIENCE).sync_interval(Duration::from_secs(2)).check().unwrap();
    let store = RedisStore::open(&settings).unwrap();
    let (limiter, member) =
        (Limiter::over(store.clone(), settings), store.lifecycle.joined().unwrap());
    let stored = || {
        let keys: Vec<String> = redis.query(&["KEYS", "tidegate:1:*:api:f:*"]);
        keys.iter().map(|key| redis.query::<u64>(&["GET", key])).sum::<u64>()
    };

    // A batch is out when the machine fails, and more is admitted behind it.
    redis.freeze();
    assert!(limiter.check("k", 7).allowed);
    assert!(limiter.flush(Duration::ZERO).is_err());
    assert!(limiter.check("other", 5).allowed);
    assert_eq!(member.link.input(|_, _| panic!("a bug")), None::<()>);
    let error = limiter.stats().last_error.unwrap();
    assert_eq!(error, "the sync thread failed and was restarted: a bug");
    redis.thaw();

    assert!(limiter.allow("k"));
    wait_until("the counts land with no flush", || limiter.stats().unsent == 0);
    assert_eq!(stored(), 13);
}

#[test]
fn a_fence_outlasts_a_long_stop_of_its_sender() {
    let (redis, wire) = (Redis::start(), wire::Wire::new().unwrap());
    let client = Client::new(Address::parse(&redis.url()).unwrap());
    let (slot, fence) = wire.request(&Call::Fence(Label { series: 7, shard: None, sequence: 1 }));
    client.call(slot, fence, Instant::now() + PATIENCE).unwrap();
    let [key]: [String; 1] = redis.query(&["KEYS", "*!sequence*"]);
    assert!(redis.query::<u64>(&["TTL", &key]) > 29 * 86_400);
}

#[test]
fn a_long_outage_is_logged_once_a_minute() {
    let (_, settings) = Limiter::builder("10/day").check().unwrap();
    let signals = Arc::new(Signals::new(settings.on_outage));
    let rate_set = settings.private_tables(Some(&signals)).unwrap();
    let mut node = Node::new(false, 0, 0, 1);
    node.add("api".into(), &rate_set, Config::of(&settings), 0);
    let outputs = (0..1500).flat_map(|tenth| node.poll(tenth * SECOND / 10));
    let text = |output| if let Output::Log(line) = output { Some(line.text) } else { None };
    let lines: Vec<_> = outputs.filter_map(text).collect();
    let starts = ["outage, limiting", "outage for 60 s now", "outage for 120 s now"];
    assert_eq!(lines.len(), starts.len(), "{lines:?}");
    assert!(lines.iter().zip(starts).all(|(line, start)| line.starts_with(start)), "{lines:?}");
}

#[test]
fn a_pass_that_outlasts_the_interval_goes_on_at_once() {
    let (_, settings) = Limiter::builder("1000/day").check().unwrap();
    let signals = Arc::new(Signals::new(settings.on_outage));
    let rate_set = settings.private_tables(Some(&signals)).unwrap();
    let mut node = Node::new(false, 0, 0, 1);
    node.add("api".into(), &rate_set, Config::of(&settings), 0);
    node.poll(0);
    for key in 0..30_000_u32 {
        let intent = crate::local::outcome::Intent::Check;
        assert!(rate_set.decide(&mut Request::new(&key.to_le_bytes(), 1, intent), false).allowed);
    }
    for now in (1..5).map(|step| step * SECOND / 4) {
        node.poll(now);
        assert!(node.wake_at() < now + SECOND / 1000, "at {now}: {}", node.wake_at());
    }
}
