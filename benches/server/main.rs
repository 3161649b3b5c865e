//! `tidegate-server` against its targets, with 1,000 rules, 100,000 keys and Redis.
//!
//! Each request has one descriptor, picked at random, and is admitted. The two servers of a
//! comparison take turns, so that a change in the machine's speed meets both.

mod client;
mod many_rules;
mod server;

use std::thread;
use std::time::{Duration, Instant};

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use prost_reflect::prost::Message;
use tidegate_testkit::{Distant, Redis, sum_over_threads, wait_until};

use crate::client::Client;
use crate::server::{Server, cpus, run_on};

const RULES: usize = 1000;
const KEYS: usize = 100_000;
const ROUND: Duration = Duration::from_secs(1);
/// Lets a server send its last counts before the other's turn.
const PAUSE: Duration = Duration::from_millis(300);

/// A domain with no rules: the same program, which answers OK and calls no limiter.
const NO_RULES: &str = "domain: bench";

fn rules(mode: &str) -> String {
    let limit = format!("{{unit: hour, requests_per_unit: 1000000, mode: {mode}}}");
    let rule = |number| {
        format!(
            "- {{key: route, value: r{number}, descriptors: [{{key: user, rate_limit: {limit}}}]}}\n"
        )
    };
    format!("{NO_RULES}\ndescriptors:\n{}", (0..RULES).map(rule).collect::<String>())
}

fn request(key: usize) -> Vec<u8> {
    encode(&[("route", format!("r{}", key % RULES)), ("user", format!("user-{key}"))])
}

fn encode(entries: &[(&str, String)]) -> Vec<u8> {
    let entry = |(key, value): &(&str, String)| Entry { key: (*key).into(), value: value.clone() };
    let entries = entries.iter().map(entry).collect();
    let descriptors = vec![RateLimitDescriptor { entries, ..Default::default() }];
    RateLimitRequest { domain: "bench".into(), descriptors, hits_addend: 0 }.encode_to_vec()
}

/// Asks once for every key, and makes sure that a limit answers if one should.
fn warm(server: &Server, requests: &[Vec<u8>], is_limited: bool) {
    let mut client = Client::connect(&server.address);
    for batch in requests.chunks(64) {
        batch.iter().for_each(|request| client.send(request));
        for _ in batch {
            client.receive();
            let answer = RateLimitResponse::decode(&*client.answer).unwrap();
            assert_eq!(answer.statuses[0].current_limit.is_some(), is_limited);
        }
    }
}

/// Answers a second, with 32 calls open on each of 4 connections.
fn throughput(server: &Server, requests: &[Vec<u8>]) -> f64 {
    let start = Instant::now();
    let answers = sum_over_threads(4, |_| {
        let (mut client, mut answers) = (Client::connect(&server.address), 0);
        (0..32).for_each(|_| client.send(&requests[fastrand::usize(..KEYS)]));
        while start.elapsed() < ROUND {
            client.receive();
            client.send(&requests[fastrand::usize(..KEYS)]);
            answers += 1;
        }
        (0..32).for_each(|_| client.receive());
        answers + 32
    });
    answers as f64 / start.elapsed().as_secs_f64()
}

/// Microseconds for each call, at 2,000 a second over 8 connections.
fn latencies(server: &Server, requests: &[Vec<u8>]) -> Vec<f64> {
    let (start, gap) = (Instant::now() + PAUSE, Duration::from_micros(500));
    let calls = |first: u32| {
        let mut client = Client::connect(&server.address);
        let due = (first..).step_by(8).map(|number| gap * number).take_while(|due| *due < ROUND);
        let time = |due| {
            thread::sleep((start + due).saturating_duration_since(Instant::now()));
            let sent = Instant::now();
            client.send(&requests[fastrand::usize(..KEYS)]);
            client.receive();
            sent.elapsed().as_secs_f64() * 1e6
        };
        due.map(time).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let callers: Vec<_> = (0..8).map(|first| scope.spawn(move || calls(first))).collect();
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    })
}

fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// Starts the servers on some CPUs, and leaves this thread on the others.
fn start(configs: [&str; 2], store: &str, [theirs, ours]: [&[usize]; 2]) -> [Server; 2] {
    run_on(theirs);
    let servers = configs.map(|config| Server::start(config, store));
    run_on(ours);
    servers
}

fn compare_throughput(what: &str, requests: &[Vec<u8>], cpus: [&[usize]; 2], rounds: usize) -> f64 {
    run_on(cpus[1]);
    let redis = Redis::start();
    let servers = start([&rules("eventual"), NO_RULES], &redis.url(), cpus);
    warm(&servers[0], requests, true);
    warm(&servers[1], requests, false);
    wait_until("Redis has every key", || redis.query::<usize>(&["DBSIZE"]) >= KEYS);
    let turn = |server| {
        thread::sleep(PAUSE);
        throughput(server, requests)
    };
    let before = servers.each_ref().map(Server::cpu_microseconds);
    let rounds: Vec<_> = (0..rounds).map(|_| servers.each_ref().map(turn)).collect();
    let [limited, bare] = [0, 1].map(|side| quantile(rounds.iter().map(|it| it[side]), 0.5));
    let ratio = |share| quantile(rounds.iter().map(|[limited, bare]| limited / bare), share);
    println!(
        "throughput, {what}: {limited:.0} a second, and {bare:.0} with no limiter: {:.3} (rounds from {:.3} to {:.3})",
        ratio(0.5),
        ratio(0.0),
        ratio(1.0),
    );
    let [limited, bare] = [0, 1].map(|side| {
        let answers = rounds.iter().map(|it| it[side]).sum::<f64>() * ROUND.as_secs_f64();
        (servers[side].cpu_microseconds() - before[side]) / answers
    });
    println!(
        "  the server's CPU time for a request: {limited:.1} µs, and {bare:.1} with no limiter"
    );
    ratio(0.5)
}

fn compare_latency(requests: &[Vec<u8>], cpus: [&[usize]; 2]) -> f64 {
    run_on(cpus[1]);
    let redis = Redis::start();
    let distant = Distant::start(&redis, Duration::from_millis(1));
    let servers = start([&rules("eventual"), &rules("strict")], &distant.url(), cpus);
    servers.iter().for_each(|server| warm(server, requests, true));
    let rounds: Vec<_> =
        (0..8).map(|_| servers.each_ref().map(|it| latencies(it, requests))).collect();
    let at =
        |share| [0, 1].map(|side| quantile(rounds.iter().flat_map(|it| it[side].clone()), share));
    let ([median, strict_median], [p99, strict_p99]) = (at(0.5), at(0.99));
    println!(
        "latency, Redis 1 ms away: median {median:.0} µs and p99 {p99:.0}; strict {strict_median:.0} and {strict_p99:.0}: {:.3}",
        p99 / strict_p99
    );
    p99 / strict_p99
}

fn verdict(target: &str, is_met: bool) {
    println!("{target}: {}", if is_met { "yes" } else { "NO" });
}

fn main() {
    let named: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let is_wanted = |part| named.is_empty() || named.iter().any(|it| it == part);
    let (requests, cpus) = ((0..KEYS).map(request).collect::<Vec<_>>(), cpus());
    assert!(cpus.len() >= 2, "it needs two CPUs");
    if is_wanted("rules") {
        many_rules::measure();
    }
    // In production neither the callers nor Redis share the server's CPU.
    let apart = [&cpus[..1], &cpus[1..]];
    if is_wanted("throughput") {
        let ratio = compare_throughput("server on a CPU of its own", &requests, apart, 11);
        compare_throughput("all on the same two CPUs", &requests, [&cpus[..2]; 2], 5);
        verdict("throughput at least 0.9 of no limiter's", ratio >= 0.9);
    }
    if is_wanted("latency") {
        verdict("p99 at most 0.5 of strict's", compare_latency(&requests, apart) <= 0.5);
    }
}
