//! What reservations, blocks and an operator's controls cost, and how soon they are seen.

use std::hint::black_box;
use std::time::{Duration, Instant};

use tidegate::admin::Admin;
use tidegate::{Builder, Limiter, NodeScope, Reason};
use tidegate_testkit::{Distant, PATIENCE, Redis, wait_until};

use crate::keys::IPV4_TEXT;
use crate::timing::{Contender, contender, median, race_for, table};

pub const OPEN: &str = "4000000000/minute";
pub const HOUR: Duration = Duration::from_secs(3600);
const OVERRIDES: usize = 10_000;

pub struct Store {
    pub label: &'static str,
    pub url: String,
}

impl Store {
    pub fn limiter(&self, rate: &str, name: &str) -> Builder {
        Limiter::builder(rate).name(name).store(&self.url)
    }

    pub fn admin(&self) -> Admin {
        Admin::open(&self.url, PATIENCE).unwrap()
    }

    /// Two sync intervals a round, so that each pays for its syncs.
    pub fn race<const N: usize>(&self, contenders: [Contender; N]) -> [f64; N] {
        race_for(9, Duration::from_millis(if self.label == "Redis" { 200 } else { 50 }), contenders)
    }
}

/// Nodes log every change.
struct Silence;

impl log::Log for Silence {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, _: &log::Record) {}

    fn flush(&self) {}
}

pub fn silence_the_log() {
    let _ = log::set_logger(&Silence).map(|()| log::set_max_level(log::LevelFilter::Warn));
}

pub fn run() {
    silence_the_log();
    let (redis, folder) =
        (Redis::start(), format!("/dev/shm/tidegate-bench-{}", std::process::id()));
    let stores = [
        ("memory", "memory://".into()),
        ("shm", format!("shm://{folder}")),
        ("Redis", redis.url()),
    ];
    let stores = stores.map(|(label, url)| Store { label, url });
    table(&["store", "`check`, ns", "`reserve`, times that", "and `settle` for less", "for more"]);
    stores.iter().for_each(reservations);
    table(&[
        "store",
        "keys",
        "`allow`, ns",
        "beside 10,000 overrides, times that",
        "of overridden keys",
        "under `set`",
    ]);
    stores[1..].iter().for_each(overrides);
    let distant = Distant::start(&redis, Duration::from_millis(20));
    table(&["store", "a block reaches 8 nodes: median, ms", "worst"]);
    stores[1..]
        .iter()
        .chain([&Store { label: "Redis, 20 ms away", url: distant.url() }])
        .for_each(reach);
    table(&["store", "refusals of each heavy key", "of the 10 in `top`", "worst error of a count"]);
    stores[1..].iter().for_each(top);
    std::fs::remove_dir_all(folder).unwrap();
}

fn reservations(store: &Store) {
    let (keys, limiter) =
        (IPV4_TEXT.requests(1000), store.limiter(OPEN, "reserving").build().unwrap());
    let settled = |actual| {
        let limiter = &limiter;
        contender(&keys, 1, true, move |key| limiter.reserve(key, 20).settle(actual).is_ok())
    };
    let [check, reserve, less, more] = store.race([
        contender(&keys, 1, true, |key| black_box(limiter.check(key, 20)).allowed),
        contender(&keys, 1, true, |key| black_box(limiter.reserve(key, 20)).decision.allowed),
        settled(5),
        settled(30),
    ]);
    let [reserve, less, more] = [reserve, less, more].map(|time| time / check);
    println!("| {} | {check:.1} | {reserve:.2} | {less:.2} | {more:.2} |", store.label);
}

fn overrides(store: &Store) {
    let [plain, overridden, set] =
        ["plain", "overridden", "set"].map(|name| store.limiter(OPEN, name).build().unwrap());
    let (admin, chosen) =
        (store.admin(), Vec::from_iter((0..OVERRIDES).map(|it| format!("customer-{it}"))));
    chosen.iter().for_each(|key| {
        _ = admin.override_rate("overridden", key, "3000000000/minute", HOUR).unwrap()
    });
    admin.set_rate("set", "3000000000/minute", HOUR).unwrap();
    let has_it = |limiter: &Limiter| limiter.peek(&chosen[OVERRIDES - 1], 1).limit == 3_000_000_000;
    wait_until("the nodes have the controls", || has_it(&overridden) && has_it(&set));
    for count in [1000, 20_000] {
        let (keys, chosen) = (IPV4_TEXT.requests(count), &chosen[..count.min(OVERRIDES)]);
        let [none, beside, under_set, usual, own] = store.race([
            contender(&keys, 1, true, |key| plain.allow(key)),
            contender(&keys, 1, true, |key| overridden.allow(key)),
            contender(&keys, 1, true, |key| set.allow(key)),
            contender(chosen, 1, true, |key| plain.allow(key)),
            contender(chosen, 1, true, |key| overridden.allow(key)),
        ]);
        let (beside, own, under_set) = (beside / none, own / usual, under_set / none);
        println!(
            "| {} | {count} | {none:.1} | {beside:.2} | {own:.2} | {under_set:.2} |",
            store.label
        );
    }
}

/// From before the operator's call.
fn reach(store: &Store) {
    let node = || store.limiter(OPEN, "reach").node(NodeScope::Process).timeout(PATIENCE);
    let (nodes, admin) = ([(); 8].map(|()| node().build().unwrap()), store.admin());
    let time = |round| {
        let (key, began) = (format!("{} {round}", store.label), Instant::now());
        admin.block("reach", &key, HOUR).unwrap();
        wait_until("every node has it", || {
            nodes.iter().all(|it| it.peek(&key, 1).reason == Some(Reason::Blocked))
        });
        began.elapsed().as_secs_f64() * 1e3
    };
    let times: Vec<_> = (0..20).map(time).collect();
    println!(
        "| {} | {:.1} | {:.1} |",
        store.label,
        median(times.clone()),
        times.iter().fold(0.0, |a, b| b.max(a))
    );
}

/// A million keys are refused once each, as fast as one thread can, with the heavy ones among them.
fn top(store: &Store) {
    for heavy in [1000, 10_000] {
        let name = format!("top-{heavy}");
        let limiter = store.limiter("0/minute", &name).reveal_keys(true).build().unwrap();
        let mut requests: Vec<u64> =
            (0..10).flat_map(|key| vec![key; heavy]).chain(10..1_000_010).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut requests);
        assert!(requests.into_iter().all(|key| !limiter.allow(key)));
        limiter.flush(PATIENCE).unwrap();
        let mut keys = store.admin().top(Some(&name), 10).unwrap().keys;
        keys.retain(|it| it.key.as_ref().is_some_and(|text| text.len() == 1));
        let error = keys.iter().map(|it| it.refused.abs_diff(heavy as u64)).max().unwrap_or(0);
        println!(
            "| {} | {heavy} | {} | {}% |",
            store.label,
            keys.len(),
            100 * error / heavy as u64
        );
    }
}
