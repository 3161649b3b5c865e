//! Four busy nodes at `100/minute`: what they cost Redis, and how well they hold a flooder.

use std::time::{Duration, Instant};

use tidegate::Algorithm;
use tidegate_testkit::{Distant, Redis};

use super::{ROUND_TRIP, calls, four_nodes, node, offer};
use crate::fleet_targets::Figure;
use crate::timing::median;
use crate::usage::redis_cpu_time;

const RATE: &str = "100/minute";
const PER_SECOND: u64 = 100_000;
const KEYS: u64 = 500_000;

#[derive(Clone, Copy)]
pub enum Spread {
    Even,
    /// The nth busiest client sends 1/n as much as the busiest.
    Zipf,
}

impl Spread {
    fn key(self, dice: &mut fastrand::Rng) -> u64 {
        match self {
            Self::Even => dice.u64(..KEYS),
            Self::Zipf => (KEYS as f64).powf(dice.f64()) as u64,
        }
    }
}

/// The seconds of Redis's CPU for one request, with 100 in each pipeline.
fn pipelined_script(spread: Spread) -> f64 {
    const REQUESTS: u64 = 1_000_000;
    let (redis, mut dice) = (Redis::start(), fastrand::Rng::with_seed(1));
    let script = "local count = redis.call('INCR', KEYS[1])
        if count == 1 then redis.call('EXPIRE', KEYS[1], 60) end
        return count";
    let sha: String = redis.query(&["SCRIPT", "LOAD", script]);
    let (before, mut connection) = (redis_cpu_time(&redis), redis.connection());
    for _ in 0..REQUESTS / 100 {
        let mut calls = redis::pipe();
        for _ in 0..100 {
            calls.cmd("EVALSHA").arg(&sha).arg(1).arg(spread.key(&mut dice));
        }
        calls.exec(&mut connection).unwrap();
    }
    (redis_cpu_time(&redis) - before).as_secs_f64() / REQUESTS as f64
}

pub fn load(algorithm: Algorithm, spread: Spread) -> Vec<Figure> {
    let (redis, mut dice) = (Redis::start(), fastrand::Rng::with_seed(2));
    let nodes = four_nodes(&node(&redis.url(), RATE).algorithm(algorithm));
    let mut request = |_| _ = nodes[dice.usize(..4)].allow(spread.key(&mut dice));
    // A window's cost builds up for all of its minute, and a bucket's drains in a few seconds.
    let (warming, seconds) = if algorithm == Algorithm::TokenBucket { (5, 10) } else { (0, 60) };
    offer(PER_SECOND, warming, &mut request);
    let updates = || calls(&redis, "incrby") + calls(&redis, "hincrby");
    let (before, updates_before) = (redis_cpu_time(&redis), updates());
    offer(PER_SECOND, seconds, &mut request);
    let share = (redis_cpu_time(&redis) - before).as_secs_f64() / seconds as f64;
    let updates = (updates() - updates_before) / seconds;
    redis.kill();
    drop(nodes);
    let theirs = pipelined_script(spread) * PER_SECOND as f64;
    let is_judged = algorithm == Algorithm::TokenBucket && matches!(spread, Spread::Even);
    vec![
        Figure::new(
            format!("`{algorithm}`: Redis CPU, times a pipelined script for each request"),
            format!(
                "{:.2} ({:.1}% / {:.1}% of a core)",
                share / theirs,
                share * 100.0,
                theirs * 100.0
            ),
            if is_judged { "at most 0.15" } else { "" },
            is_judged.then_some(share <= 0.15 * theirs),
        ),
        Figure::new(format!("`{algorithm}`: updates a second"), updates, "", None),
    ]
}

/// Each half second another client floods, with 1,000 requests a second to each node in turn. Returns
/// the median and the worst of what one got over its burst and its refill.
fn excess(url: &str, is_busy: bool) -> [f64; 2] {
    const FLOODS: u64 = 16;
    let (nodes, mut dice) = (four_nodes(&node(url, RATE)), fastrand::Rng::with_seed(3));
    let mut others = |_| {
        if is_busy {
            _ = nodes[dice.usize(..4)].allow(Spread::Even.key(&mut dice));
        }
    };
    offer(PER_SECOND, if is_busy { 3 } else { 0 }, &mut others);
    let mut admissions = vec![Vec::new(); FLOODS as usize];
    offer(PER_SECOND, FLOODS / 2, |number| {
        others(number);
        let (flood, request) = (number * 2 / PER_SECOND, number / 100);
        if number % 100 == 0 && nodes[request as usize % 4].allow(format!("flooder {flood}")) {
            admissions[flood as usize].push(Instant::now());
        }
    });
    let excess = |times: &Vec<Instant>| {
        let refill = (times[times.len() - 1] - times[0]).as_secs_f64() * 100.0 / 60.0;
        times.len() as f64 - 100.0 - refill.floor()
    };
    let excesses: Vec<_> = admissions.iter().map(excess).collect();
    [median(excesses.clone()), excesses.into_iter().fold(0.0, f64::max)]
}

pub fn flooder() -> Vec<Figure> {
    let figure = |round_trip: Duration| {
        let [[alone, worst_alone], [busy, worst]] = [false, true].map(|is_busy| {
            let redis = Redis::start();
            let link = Distant::start(&redis, round_trip);
            excess(&if round_trip.is_zero() { redis.url() } else { link.url() }, is_busy)
        });
        // N × step + r × d + L/10. News takes a sync, a post and a read, and a millisecond more.
        let bound = 4.0 + 1000.0 * (2.0 * round_trip.as_secs_f64() + 0.001) + 10.0;
        Figure::new(
            format!("Redis {round_trip:?} away: requests over the limit, median and worst"),
            format!("{busy:.0}, {worst:.0}"),
            format!("median within {bound:.0}, and as alone: {alone:.0}, {worst_alone:.0}"),
            busy <= bound && busy <= alone + 1.0,
        )
    };
    [Duration::ZERO, ROUND_TRIP].map(figure).into()
}
