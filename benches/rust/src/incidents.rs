//! What the tools for an incident cost a check, and how soon they work.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use tidegate::admin::{KeyOrDigest, Scope, TopOptions};
use tidegate::{Limiter, Reason};
use tidegate_testkit::{Distant, PATIENCE, Redis, wait_until};

use crate::controls::{HOUR, OPEN, Store, silence_the_log};
use crate::keys::{IPV4_TEXT, addresses};
use crate::timing::{contender, table};

const NETWORKS: usize = 10_000;

pub fn run() {
    silence_the_log();
    let (redis, folder) =
        (Redis::start(), format!("/dev/shm/tidegate-bench-{}", std::process::id()));
    let distant = Distant::start(&redis, Duration::from_millis(20));
    let stores = [
        ("shm", format!("shm://{folder}")),
        ("Redis", redis.url()),
        ("Redis, 20 ms away", distant.url()),
    ];
    let stores = stores.map(|(label, url)| Store { label, url });
    table(&["store", "keys", "`allow`, ns", "beside 10,000 networks, times that", "while sampled"]);
    stores[..2].iter().for_each(cost_to_a_check);
    table(&[
        "store",
        "requests a second",
        "`top` has the network first after, s",
        "error of its count",
    ]);
    for store in &stores {
        [20_000, 1_000_000].into_iter().for_each(|pace| finding_a_network(store, pace));
    }
    table(&["store", "after 100,000 bans: `block`, ms", "`reset`"]);
    stores[1..].iter().for_each(in_a_storm_of_bans);
    std::fs::remove_dir_all(folder).unwrap();
}

fn by_network(name: &str) -> TopOptions {
    let mut options = TopOptions::default();
    (options.name, options.admitted, options.group) = (Some(name.into()), true, Some(24));
    options
}

/// Returns when the node has every control so far, which it reads in order.
fn catch_up(store: &Store, limiter: &Limiter) {
    store.admin().block(limiter.name().unwrap(), "2001:db8::/32", HOUR).unwrap();
    wait_until("the node has it", || {
        limiter.peek("2001:db8::1", 1).reason == Some(Reason::Blocked)
    });
}

/// The networks have 13 lengths, and none of the keys is in one.
fn cost_to_a_check(store: &Store) {
    let [plain, guarded, sampled] =
        ["plain", "guarded", "sampled"].map(|name| store.limiter(OPEN, name).build().unwrap());
    let requests = [1000, 20_000].map(|count| (count, IPV4_TEXT.requests(count)));
    let keys = requests.iter().flat_map(|(_, keys)| keys.iter());
    let used = std::collections::HashSet::<_>::from_iter(
        keys.map(|key| key.parse::<Ipv4Addr>().unwrap().to_bits() >> 16),
    );
    let unused = (0..1 << 16).filter(|high| !used.contains(high)).take(NETWORKS);
    let networks = Vec::from_iter(
        unused.map(|high| format!("{}/{}", Ipv4Addr::from_bits(high << 16), 16 + high % 13)),
    );
    let networks =
        Vec::from_iter(networks.iter().map(|network| KeyOrDigest::Key(network.as_bytes())));
    assert_eq!(
        store.admin().block_many(Scope::Named("guarded"), &networks, HOUR).unwrap().len(),
        NETWORKS
    );
    catch_up(store, &guarded);
    store.admin().top_with(&by_network("sampled")).unwrap();
    for (count, keys) in &requests {
        let [none, beside, while_sampled] = store.race(
            [&plain, &guarded, &sampled]
                .map(|limiter| contender(keys, 1, true, move |key| limiter.allow(key))),
        );
        println!(
            "| {} | {count} | {none:.1} | {:.2} | {:.2} |",
            store.label,
            beside / none,
            while_sampled / none
        );
    }
    sampled.flush(PATIENCE).unwrap();
    assert!(!store.admin().top_with(&by_network("sampled")).unwrap().networks.is_empty());
}

/// A million clients all over IPv4 send in turn, and every hundredth request is from one /24. The time
/// runs from the operator's first `top`.
fn finding_a_network(store: &Store, pace: u32) {
    let name = format!("finding-{pace}-{}", store.label);
    let (limiter, admin) = (store.limiter("100000/minute", &name).build().unwrap(), store.admin());
    let light = addresses(1_000_000);
    let heavy = Vec::from_iter((0..256).map(|host| format!("198.51.100.{host}")));
    let (mut light, mut heavy, began) =
        (light.iter().cycle(), heavy.iter().cycle(), Instant::now());
    admin.top_with(&by_network(&name)).unwrap();
    let mut found_after = None;
    for second in 1..=10 {
        for hundredth in 0..100 {
            for _ in 0..pace / 10_000 {
                assert!(light.by_ref().take(99).chain(heavy.next()).all(|key| limiter.allow(key)));
            }
            let due = Duration::from_millis(1000 * (second - 1) + 10 * (hundredth + 1));
            std::thread::sleep(due.saturating_sub(began.elapsed()));
        }
        let top = admin.top_with(&by_network(&name)).unwrap();
        if let Some(first) = top.networks.first().filter(|it| it.network == "198.51.100.0/24") {
            let share = first.admitted as f64 / top.limiters[0].admitted as f64;
            found_after = Some(format!(
                "{:.1} | {:.0}%",
                began.elapsed().as_secs_f64(),
                (share / 0.01 - 1.0).abs() * 100.0
            ));
            break;
        }
    }
    println!("| {} | {pace} | {} |", store.label, found_after.unwrap_or("not found | ".into()));
}

/// With the default timeout of 250 ms.
fn in_a_storm_of_bans(store: &Store) {
    let limiter =
        store.limiter("1/day", &format!("storm-{}", store.label)).ban(HOUR).build().unwrap();
    assert!((0..100_000_u64).all(|key| limiter.allow(key) && !limiter.allow(key)));
    let timed = |verb: &dyn Fn() -> Result<(), tidegate::Error>| {
        let began = Instant::now();
        verb().map_or("failed".into(), |()| format!("{:.0}", began.elapsed().as_secs_f64() * 1e3))
    };
    let (block, reset) = (timed(&|| limiter.block("new", HOUR)), timed(&|| limiter.reset(99_999)));
    println!("| {} | {block} | {reset} |", store.label);
    limiter.flush(PATIENCE).unwrap();
}
