//! The rows that time a call beside governor.

use std::hint::black_box;
use std::num::NonZeroU32;

use governor::Quota;
use tidegate::{Algorithm, Builder, Key, Limiter, Mode, check_all};
use tidegate_testkit::Redis;

use super::place::{Place, Store};
use super::report::Report;
use crate::check::{on_redis, tidegate};
use crate::keys::{self, API_KEY, IPV4, IPV4_TEXT, IPV6, Keys, MIXED_TEXT, U64, UUID};
use crate::peers::{
    GovernorKey, both, governor_with_ahash, governor_with_state, per_day, per_minute,
};
use crate::timing::{contender, from_empty};

/// Limits that admit everything.
const A_MINUTE: u32 = 4_000_000_000;
const A_DAY: u32 = 4_000_000_000;

fn one_rate() -> Builder {
    Limiter::builder(&format!("{A_MINUTE}/minute"))
}

/// A bucket and a fixed window, as `60/minute; 1000/day` is.
fn two_rates() -> Builder {
    Limiter::builder(&format!("{A_MINUTE}/minute; {A_DAY}/day"))
}

fn allow<K: Key>(limiter: Limiter) -> impl Fn(&K) -> bool + Sync {
    move |key| limiter.allow(key)
}

/// The whole decision is read, as a middleware reads it.
fn check(limiter: Limiter, cost: u32) -> impl Fn(&String) -> bool + Sync {
    move |key| black_box(limiter.check(key, cost.into())).allowed
}

fn peer_of_allow<K: GovernorKey>() -> impl Fn(&K) -> bool + Sync {
    governor_with_ahash(per_minute(A_MINUTE))
}

fn peer_of_check(cost: u32) -> impl Fn(&String) -> bool + Sync {
    governor_with_state(per_minute(A_MINUTE), cost)
}

fn peer_of_two_checks() -> impl Fn(&String) -> bool + Sync {
    both(peer_of_check(1), governor_with_state(per_day(A_DAY), 1))
}

/// Rows with one place and one target.
struct Group<'r, 'o> {
    report: &'r mut Report<'o>,
    place: Place,
    target: f64,
}

impl Group<'_, '_> {
    fn row<K: GovernorKey, F: Fn(&K) -> bool + Sync, G: Fn(&K) -> bool + Sync>(
        &mut self,
        name: &str,
        keys: &Keys<K>,
        ours: impl Fn(&Store) -> F,
        theirs: impl Fn() -> G,
    ) {
        let (place, options) = (self.place, self.report.options);
        self.report.by_size(&format!("{}/{name}", place.name()), self.target, |size| {
            place.race(options, &keys.requests(size), &ours, theirs())
        });
    }

    fn allow<K: GovernorKey + Key>(&mut self, kind: &str, keys: &Keys<K>, algorithm: Algorithm) {
        let ours = |store: &Store| allow(store.build(one_rate().algorithm(algorithm)));
        self.row(&format!("allow/{kind}/{algorithm}"), keys, ours, peer_of_allow);
    }

    fn check(&mut self, name: &str, keys: &Keys<String>, cost: u32, builder: fn() -> Builder) {
        self.row(name, keys, |store| check(store.build(builder()), cost), || peer_of_check(cost));
    }

    /// The calls that have a target in memory and another with Redis.
    fn common_calls(&mut self) {
        // A row with Redis is slow to run, so there each kind of key has one algorithm.
        let is_memory = matches!(self.place, Place::Memory);
        let kinds = [("ipv4-text", &IPV4_TEXT), ("uuid", &UUID), ("api-key", &API_KEY)];
        for ((kind, keys), paired) in kinds.into_iter().zip(Algorithm::ALL) {
            for algorithm in Algorithm::ALL.into_iter().filter(|it| is_memory || *it == paired) {
                self.allow(kind, keys, algorithm);
            }
        }
        if is_memory {
            self.allow("mixed-text", &MIXED_TEXT, Algorithm::TokenBucket);
            self.check("check/cost-1", &IPV4_TEXT, 1, one_rate);
            self.check("check/mixed-text", &MIXED_TEXT, 1, one_rate);
            let fixed = || one_rate().algorithm(Algorithm::FixedWindow);
            self.check("check/fixed_window", &IPV4_TEXT, 1, fixed);
            let sliding = || one_rate().algorithm(Algorithm::SlidingWindow);
            self.check("check/sliding_window", &IPV4_TEXT, 1, sliding);
            let ours = |store: &Store| check(store.build(two_rates()), 1);
            self.row("two-rates/check", &IPV4_TEXT, ours, peer_of_two_checks);
        }
        let theirs = || both(peer_of_allow(), governor_with_ahash(per_day(A_DAY)));
        self.row("two-rates/allow", &IPV4_TEXT, |store| allow(store.build(two_rates())), theirs);
        self.check("check/cost-20", &IPV4_TEXT, 20, one_rate);
        self.check("check/dry_run", &IPV4_TEXT, 1, || one_rate().dry_run(true));
        let ours = |store: &Store| {
            let first = store.build(Limiter::builder("60/minute"));
            check(first.with_rate(&format!("{A_MINUTE}/minute")).unwrap(), 1)
        };
        self.row("check/with_rate", &IPV4_TEXT, ours, || peer_of_check(1));
    }
}

pub fn known_keys(report: &mut Report) {
    let place = Place::Memory;
    Group { report, place, target: 2.0 }.common_calls();

    let ours = |store: &Store| {
        let first = store.build(one_rate());
        let second = store.build(Limiter::builder(&format!("{A_DAY}/day")));
        move |key: &String| black_box(check_all(&[(&first, key, 1), (&second, key, 1)])).allowed
    };
    Group { report, place, target: 1.5 }.row("check_all", &IPV4_TEXT, ours, peer_of_two_checks);

    let [limit, burst] = [1_000_000_000, 100_000_000].map(|it| NonZeroU32::new(it).unwrap());
    let ours = |store: &Store| {
        allow(store.build(Limiter::builder(&format!("{limit}/second burst {burst}"))))
    };
    let theirs = || governor_with_ahash(Quota::per_second(limit).allow_burst(burst));
    Group { report, place, target: 1.2 }.row("short-burst", &IPV4_TEXT, ours, theirs);

    Group { report, place, target: 0.9 }.allow("u64", &U64, Algorithm::TokenBucket);
    Group { report, place, target: 1.0 }.allow("Ipv4Addr", &IPV4, Algorithm::TokenBucket);
    Group { report, place, target: 0.6 }.allow("Ipv6Addr", &IPV6, Algorithm::TokenBucket);

    for threads in [1, 2] {
        Group { report, place: Place::Redis { threads }, target: 1.7 }.common_calls();
    }
}

pub fn one_key(report: &mut Report) {
    let (options, key) = (report.options, keys::addresses(1));
    report.once("one-key/leased", 1.5, || {
        let ours = |store: &Store| allow(store.build(one_rate().mode(Mode::Leased)));
        Place::Redis { threads: 1 }.race(options, &key, ours, peer_of_allow())
    });
    report.once("one-key/refusing", 2.5, || {
        options.race([
            contender(&key, 1, false, tidegate(Limiter::builder("100/minute"))),
            contender(&key, 1, false, governor_with_ahash(per_minute(100))),
        ])
    });
}

pub fn empty_table(report: &mut Report) {
    let options = report.options;
    let mut rows = |name: &str, requests: Vec<String>, [alone, synced]: [f64; 2]| {
        let race = |builder: &dyn Fn() -> Builder| {
            options.race([
                from_empty(&requests, || tidegate(builder())),
                from_empty(&requests, || governor_with_ahash(per_minute(100))),
            ])
        };
        report.once(&format!("memory/{name}"), alone, || race(&|| Limiter::builder("100/minute")));
        report.once(&format!("redis-1/{name}"), synced, || {
            let redis = Redis::start();
            race(&|| {
                redis.query::<()>(&["FLUSHALL"]);
                on_redis("100/minute", &redis)
            })
        });
    };
    rows("new-keys", keys::new_keys(), [1.0, 0.7]);
    rows("everyday-mix", keys::everyday_mix(), [1.7, 1.3]);
}

/// Making and dropping a handle, as an application does with each customer's own rate.
pub fn with_rate(report: &mut Report) {
    let options = report.options;
    report.at_most("with_rate/from-text", 300.0, "ns", || {
        let limiter = Limiter::new("60/minute; 100,000/month").unwrap();
        let rate = |n| format!("{n}00/minute; {n},000,000/month from day {}", 1 + n % 31);
        let rates: Vec<_> = (1..=100).map(rate).collect();
        let make = |rate: &String| black_box(limiter.with_rate(rate)).is_ok();
        options.race([contender(&rates, 1, true, make)])[0]
    });
}
