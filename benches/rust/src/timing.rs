//! Interleaved rounds, medians and tables.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

const ROUNDS: usize = 21;
/// Several sync intervals, so that a round with Redis attached is of the steady state.
const ROUND: Duration = Duration::from_millis(400);

pub fn quantile(mut values: Vec<f64>, part: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * part).round() as usize]
}

pub fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

/// Starts a Markdown table.
pub fn table(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// IPv4 addresses as text, laid out in memory in the order in which they are asked.
pub fn addresses(count: usize) -> Vec<String> {
    let address =
        |number| std::net::Ipv4Addr::from_bits((number as u32 + 1).wrapping_mul(2_654_435_761));
    // One key is repeated, so that it runs through the same inner loop as many do.
    (0..count.max(100)).map(|number| address(number % count).to_string()).collect()
}

/// Something to time: each call is one round, and returns nanoseconds per check.
pub type Contender<'a> = Box<dyn FnMut() -> f64 + 'a>;

/// Times `allow` over the keys, on each thread, and checks that it answers `expected`.
pub fn contender<'a>(
    keys: &'a [String],
    threads: usize,
    expected: bool,
    allow: impl Fn(&String) -> bool + Sync + 'a,
) -> Contender<'a> {
    // Keys enter in another order than they are asked in, so no table is walked in sequence.
    let mut first_seen: Vec<_> = keys.iter().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut first_seen);
    first_seen.into_iter().for_each(|key| _ = allow(key));
    let mut checks = 1000;
    let mut next = 0;
    Box::new(move || {
        // Uses up what the key has earned since its last round.
        while !expected && allow(&keys[0]) {}
        let start = Barrier::new(threads);
        let run = |thread: usize| {
            start.wait();
            run_checks(
                keys,
                (next + thread * keys.len() / threads) % keys.len(),
                checks,
                expected,
                &allow,
            )
        };
        let spans: Vec<_> = std::thread::scope(|scope| {
            let running: Vec<_> =
                (0..threads).map(|thread| scope.spawn(move || run(thread))).collect();
            running.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let (began, ended) =
            (spans.iter().map(|span| span.0).min(), spans.iter().map(|span| span.1).max());
        let each = (ended.unwrap() - began.unwrap()).as_nanos() as f64 / checks as f64;
        next = (next + checks) % keys.len();
        checks = (ROUND.as_nanos() as f64 / each) as usize + 1;
        each
    })
}

#[inline(never)]
fn run_checks(
    keys: &[String],
    first: usize,
    checks: usize,
    expected: bool,
    allow: &impl Fn(&String) -> bool,
) -> (Instant, Instant) {
    let (began, mut next, mut left, mut admitted) = (Instant::now(), first, checks, 0);
    while left > 0 {
        let run = black_box(&keys[next..keys.len().min(next + left)]);
        for key in run {
            admitted += usize::from(allow(key));
        }
        (next, left) = (0, left - run.len());
    }
    let (ended, as_expected) =
        (Instant::now(), if expected { admitted } else { checks - admitted });
    // A refused key earns a request now and then.
    let earned = if expected { 0 } else { 2 };
    assert!(as_expected + earned >= checks, "{as_expected} of {checks} answers were {expected}");
    (began, ended)
}

/// The median of each contender's rounds, taken in turn after two to warm up.
pub fn race<const N: usize>(mut contenders: [Contender; N]) -> [f64; N] {
    let mut times = [const { Vec::new() }; N];
    for round in 0..ROUNDS + 2 {
        for (contender, times) in contenders.iter_mut().zip(&mut times) {
            times.extend(Some(contender()).filter(|_| round >= 2));
        }
    }
    times.map(median)
}
