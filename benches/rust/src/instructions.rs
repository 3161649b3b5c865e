//! The instructions that a call takes, counted by callgrind. They do not depend on the machine or on
//! its load, and leave out the kernel's work, which under callgrind includes reading the clock.

use std::hint::black_box;
use std::process::Command;
use std::time::Duration;

use tidegate::{Algorithm, Builder, Key, Limiter, check_all};
use tidegate_testkit::Redis;

use crate::keys::{self, IPV4, IPV4_TEXT, IPV6, Keys, U64, UUID};
use crate::peers::{GovernorKey, governor_with_ahash, governor_with_state, per_day, per_minute};
use crate::timing::table;

const KEYS: usize = 20_000;
const OPEN: &str = "4000000000/minute";
const TWO_RATES: &str = "4000000000/minute; 4000000000/day";

/// Its name, the most that it may take, and a function that makes the calls and returns how many.
type Row = (&'static str, Option<u64>, fn() -> usize);

const ROWS: &[Row] = &[
    ("admit", Some(140), || allow(&IPV4_TEXT, Limiter::builder(OPEN))),
    ("refuse", Some(140), || allow(&IPV4_TEXT, Limiter::builder("1/hour burst 1"))),
    ("check", Some(200), || check(Limiter::new(OPEN).unwrap())),
    ("new-key", Some(700), || {
        let limiter = Limiter::new("100/minute").unwrap();
        counted(&IPV4_TEXT.requests(3 * KEYS)[..KEYS], &|key| limiter.allow(key))
    }),
    ("admit/fixed_window", None, || allow(&IPV4_TEXT, open(Algorithm::FixedWindow))),
    ("admit/sliding_window", None, || allow(&IPV4_TEXT, open(Algorithm::SlidingWindow))),
    ("refuse/fixed_window", None, || allow(&IPV4_TEXT, Limiter::builder("1/day"))),
    ("check/fixed_window", None, || check(open(Algorithm::FixedWindow).build().unwrap())),
    ("check/sliding_window", None, || check(open(Algorithm::SlidingWindow).build().unwrap())),
    ("check/with_rate", None, || check(Limiter::new("1/minute").unwrap().with_rate(OPEN).unwrap())),
    ("admit/uuid", None, || allow(&UUID, Limiter::builder(OPEN))),
    ("admit/u64", None, || allow(&U64, Limiter::builder(OPEN))),
    ("admit/Ipv4Addr", None, || allow(&IPV4, Limiter::builder(OPEN))),
    ("admit/Ipv6Addr", None, || allow(&IPV6, Limiter::builder(OPEN))),
    ("admit/two-rates", None, || allow(&IPV4_TEXT, Limiter::builder(TWO_RATES))),
    ("check/two-rates", None, || check(Limiter::new(TWO_RATES).unwrap())),
    ("check_all", None, || {
        let [first, second] = [OPEN, "4000000000/day"].map(|rate| Limiter::new(rate).unwrap());
        known(&IPV4_TEXT, |key| {
            black_box(check_all(&[(&first, key, 1), (&second, key, 1)])).allowed
        })
    }),
    ("admit/beside-blocks", None, || {
        let limiter = Limiter::new(OPEN).unwrap();
        (0..10_000).for_each(|key| limiter.block(key, Duration::from_secs(3600)).unwrap());
        known(&IPV4_TEXT, |key| limiter.allow(key))
    }),
    ("everyday-mix", None, || {
        let limiter = Limiter::new("100/minute").unwrap();
        counted(&keys::everyday_mix(), &|key| limiter.allow(key))
    }),
    ("redis/admit", None, || {
        let redis = Redis::start();
        allow(&IPV4_TEXT, on(&redis, OPEN))
    }),
    ("redis/check", None, || {
        let redis = Redis::start();
        check(on(&redis, OPEN).build().unwrap())
    }),
    ("governor/admit", None, || known(&IPV4_TEXT, governor_with_ahash(per_minute(4_000_000_000)))),
    ("governor/refuse", None, || known(&IPV4_TEXT, governor_with_ahash(per_day(1)))),
    ("governor/check", None, || {
        known(&IPV4_TEXT, governor_with_state(per_minute(4_000_000_000), 1))
    }),
    ("governor/new-key", None, || {
        counted(&IPV4_TEXT.requests(3 * KEYS)[..KEYS], &governor_with_ahash(per_minute(100)))
    }),
];

fn open(algorithm: Algorithm) -> Builder {
    Limiter::builder(OPEN).algorithm(algorithm)
}

/// Under callgrind a node is too slow for the usual times, and would be in an outage.
fn on(redis: &Redis, rate: &str) -> Builder {
    let builder = Limiter::builder(rate).name("api").store(redis.url());
    builder.timeout(Duration::from_secs(60)).sync_interval(Duration::from_secs(60))
}

fn allow<K: GovernorKey + Key>(keys: &Keys<K>, builder: Builder) -> usize {
    let limiter = builder.build().unwrap();
    known(keys, |key| limiter.allow(key))
}

fn check(limiter: Limiter) -> usize {
    known(&IPV4_TEXT, |key| black_box(limiter.check(key, 1)).allowed)
}

/// Counts calls for keys that have each had a few already.
fn known<K: GovernorKey>(keys: &Keys<K>, call: impl Fn(&K) -> bool) -> usize {
    let requests = keys.requests(KEYS);
    requests.iter().for_each(|key| _ = black_box(call(key)));
    counted(&requests, &call)
}

/// callgrind counts only what this function does, its loop included.
#[inline(never)]
fn counted<K>(requests: &[K], call: &impl Fn(&K) -> bool) -> usize {
    black_box(requests.iter().filter(|key| call(key)).count());
    requests.len()
}

/// The part that runs under callgrind.
pub fn make_calls(row: &str) {
    let (.., calls) = ROWS.iter().find(|(name, ..)| *name == row).expect("a row's name");
    println!("{}", calls());
}

/// Runs the rows with these names, or all. Each leaves its profile in `target/callgrind`.
pub fn run(names: &[&str]) {
    std::fs::create_dir_all("target/callgrind").unwrap();
    table(&["call, on 20,000 keys", "instructions", "at most", "met"]);
    for (name, most, _) in ROWS.iter().filter(|row| names.is_empty() || names.contains(&row.0)) {
        let profile = format!("target/callgrind/{}", name.replace('/', "-"));
        let output = Command::new("valgrind")
            .args(["--tool=callgrind", "--dump-instr=yes", "--toggle-collect=*::counted"])
            .arg(format!("--callgrind-out-file={profile}"))
            .arg(std::env::current_exe().unwrap())
            .args(["--calls", name])
            .output()
            .expect("valgrind is installed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let calls: u64 = String::from_utf8_lossy(&output.stdout).trim().parse().unwrap();
        let profile = std::fs::read_to_string(profile).unwrap();
        let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap();
        let each = total.parse::<u64>().unwrap().div_ceil(calls);
        let (most, met) = most.map_or((String::new(), ""), |most| {
            (most.to_string(), if each <= most { "yes" } else { "NO" })
        });
        println!("| {name} | {each} | {most} | {met} |");
    }
}
