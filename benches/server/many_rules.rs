//! 100,000 rules on Redis, 100 of them in use: starting, memory, and a reload that changes one.

use std::thread;
use std::time::{Duration, Instant};

use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use prost_reflect::prost::Message;
use tidegate_testkit::{PATIENCE, Redis, wait_until};

use crate::client::Client;
use crate::server::Server;
use crate::{encode, quantile, verdict};

const RULES: usize = 100_000;
const IN_USE: usize = 100;
const RELOADS: u32 = 3;
const LIMIT: u32 = 1_000_000;

/// About 9 MB. The first rule's limit is higher by `version`.
fn rules(version: u32) -> String {
    let rule = |number| {
        let limit = LIMIT + if number == 0 { version } else { 0 };
        let limit = format!("{{unit: hour, requests_per_unit: {limit}}}");
        format!("- {{key: tenant, value: tenant-{number}, rate_limit: {limit}}}\n")
    };
    format!("domain: bench\ndescriptors:\n{}", (0..RULES).map(rule).collect::<String>())
}

/// The milliseconds that a call takes, and the limit in its answer.
fn call(client: &mut Client, rule: usize) -> (f64, u32) {
    let request = encode(&[("tenant", format!("tenant-{rule}"))]);
    let sent = Instant::now();
    client.send(&request);
    client.receive();
    let milliseconds = sent.elapsed().as_secs_f64() * 1e3;
    let answer = RateLimitResponse::decode(&*client.answer).unwrap();
    (milliseconds, answer.statuses[0].current_limit.as_ref().unwrap().requests_per_unit)
}

/// Calls about once a millisecond, until half a second after the first rule has this limit.
fn calls_until(client: &mut Client, limit: u32) -> Vec<f64> {
    let (started, mut times, mut seen_at) = (Instant::now(), Vec::new(), None::<Instant>);
    while seen_at.is_none_or(|at| at.elapsed() < Duration::from_millis(500)) {
        assert!(started.elapsed() < PATIENCE, "the rules were not reloaded");
        let (time, answered) = call(client, times.len() % IN_USE);
        times.push(time);
        if answered == limit {
            seen_at.get_or_insert_with(Instant::now);
        }
        thread::sleep(Duration::from_millis(1));
    }
    times
}

fn describe(what: &str, times: &[f64]) -> f64 {
    let [median, slowest] = [0.5, 1.0].map(|share| quantile(times.iter().copied(), share));
    println!("  {} {what}: median {median:.2} ms, slowest {slowest:.1} ms", times.len());
    slowest
}

pub fn measure() {
    let (redis, text) = (Redis::start(), rules(0));
    let started = Instant::now();
    let server = Server::start(&text, &redis.url());
    wait_until("the server is ready", || server.is_ready());
    let (ready, cpu) = (started.elapsed().as_secs_f64(), server.cpu_microseconds() / 1e6);
    let size = text.len() as f64 / 1e6;
    println!("{RULES} rules in {size:.1} MB: ready in {ready:.2} s, with {cpu:.2} s of CPU time");

    let mut client = Client::connect(&server.address);
    let first_calls: Vec<_> = (0..IN_USE).map(|rule| call(&mut client, rule).0).collect();
    describe("first calls to a rule", &first_calls);
    let quiet: Vec<_> = (0..RELOADS).flat_map(|_| calls_until(&mut client, LIMIT)).collect();
    describe("calls with no reload", &quiet);
    println!("  memory: {:.0} MB", server.megabytes("VmRSS"));

    let mut reloading = Vec::new();
    for version in 1..=RELOADS {
        server.replace_rules(&rules(version));
        reloading.extend(calls_until(&mut client, LIMIT + version));
    }
    let slowest = describe(&format!("calls during {RELOADS} reloads"), &reloading);
    let peak = server.megabytes("VmHWM");
    println!("  memory after them: {:.0} MB, and at most {peak:.0}", server.megabytes("VmRSS"));
    verdict("ready in 3 s", ready <= 3.0);
    verdict("at most 200 MB", peak <= 200.0);
    verdict("no call in a reload takes 20 ms", slowest < 20.0);
}
