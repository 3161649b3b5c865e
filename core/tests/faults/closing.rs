//! Closing, dropping and exit.

use std::sync::{Barrier, OnceLock};

use super::processes::{alone, program, ready, threads};
use super::*;

#[test]
fn a_program_that_checks_once_on_a_static_limiter_has_its_count_stored() {
    static LIMITER: OnceLock<Limiter> = OnceLock::new();
    let once = program(|arguments| {
        ready();
        let builder = Limiter::builder(PLENTY).name("api").store(arguments[0]).timeout(PATIENCE);
        assert!(LIMITER.get_or_init(|| builder.build().unwrap()).allow("k"));
    });
    let redis = Redis::start();
    let mut child = once.start(&[&redis.url()]);
    child.go();
    child.finish();
    assert_eq!(stored(&redis), 1);
}

#[test]
fn exit_waits_for_a_frozen_redis_once_for_all_limiters() {
    /// Long beside the time that a busy machine takes to end a process.
    const TIMEOUT: Duration = Duration::from_secs(3);
    let several = program(|arguments| {
        let [url, ending] = arguments else { panic!() };
        let build = |number: usize| {
            let builder =
                steady(&format!("{url}/{}", number % 2 * usize::from(*ending == "exit")), PLENTY);
            // So that a check whose answer is late is admitted in every mode.
            let builder = builder.timeout(TIMEOUT).on_outage(OnOutage::Local);
            joined(builder.name(format!("n{number}")).mode(Mode::ALL[number % 3]))
        };
        let limiters: Vec<_> = (0..12).map(build).collect();
        assert!(limiters.iter().all(|limiter| admitted(limiter, "k", 50) == 50));
        ready();
        limiters.iter().for_each(|limiter| limiter.charge("k", 1).unwrap());
        if *ending == "exit" {
            std::mem::forget(limiters);
        }
    });
    for ending in ["exit", "drop"] {
        let redis = Redis::start();
        let mut child = several.start(&[&redis.url(), ending]);
        redis.freeze();
        let began = Instant::now();
        child.go();
        let errors = child.finish();
        assert!(began.elapsed() < 2 * TIMEOUT, "{ending}: {:?}", began.elapsed());
        assert!(errors.contains("tidegate: limiter `n0`: closed with a cost of "), "{errors}");
    }
}

#[test]
fn a_frozen_store_does_not_cost_another_its_counts_or_its_credit_at_exit() {
    let two_stores = program(|urls| {
        let clock = tidegate::ManualClock::new();
        let frozen = joined(patient(urls[0], PLENTY).timeout(Duration::from_secs(1)));
        let eventual = joined(patient(urls[1], PLENTY));
        let leased =
            joined(patient(urls[1], PLENTY).name("leased").mode(Mode::Leased).clock(&clock));
        assert!([&frozen, &eventual, &leased].iter().all(|node| admitted(node, "k", 50) == 50));
        ready();
        std::process::exit(0);
    });
    let (frozen, healthy) = (Redis::start(), Redis::start());
    let mut child = two_stores.start(&[&frozen.url(), &healthy.url()]);
    frozen.freeze();
    child.go();
    child.finish();
    assert_eq!((stored(&healthy), stored_by(&healthy, "leased")), (50, 50));
}

#[test]
fn no_close_returns_before_the_counts_are_stored() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let (limiter, together) = (joined(patient(&proxy.url(), PLENTY)), Barrier::new(2));
    assert!(limiter.allow("k"));
    proxy.arm(Fault::DelayRequest(Duration::from_millis(100)), ":api:f:");
    let close = || {
        together.wait();
        limiter.close().unwrap();
        assert_eq!(stored(&redis), 1);
    };
    std::thread::scope(|scope| _ = [scope.spawn(close), scope.spawn(close)]);
}

#[test]
fn closing_waits_out_a_stall_that_is_within_the_timeout() {
    let redis = Redis::start();
    let (proxy, clock) = (Proxy::start(&redis), tidegate::ManualClock::new());
    for mode in [Mode::Eventual, Mode::Leased] {
        let builder = patient(&proxy.url(), PLENTY).name(mode.as_str()).clock(&clock);
        let limiter = joined(builder.mode(mode));
        assert_eq!(admitted(&limiter, "k", 50), 50);
        proxy.arm(Fault::DelayRequest(Duration::from_millis(1500)), format!(":{mode}:f:"));
        limiter.close().unwrap();
        assert_eq!(stored_by(&redis, mode.as_str()), 50, "{mode}");
    }
}

#[test]
fn closing_tries_a_store_that_has_just_come_back() {
    let redis = Redis::start();
    let limiter = joined(steady(&redis.url(), PLENTY).name("last-try"));
    redis.kill();
    assert!(limiter.allow("k"));
    logs::wait_for_outages(&limiter, 1);
    redis.restart_empty();
    limiter.close().unwrap();
    assert_eq!(stored_by(&redis, "last-try"), 1);
}

#[test]
fn a_charge_that_races_with_close_is_stored_or_fails() {
    let redis = Redis::start();
    for (round, mode) in Mode::ALL.into_iter().cycle().take(12).enumerate() {
        let name = format!("n{round}");
        let limiter = joined(patient(&redis.url(), PLENTY).name(&name).mode(mode));
        let charged = AtomicU64::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let began = Instant::now();
                while limiter.charge("k", 1).is_ok() {
                    assert!(began.elapsed() < PATIENCE, "{mode}: charges never fail");
                    charged.fetch_add(1, SeqCst);
                }
            });
            wait_until("charges are under way", || charged.load(SeqCst) > 100);
            limiter.close().unwrap();
        });
        let (charged, stored) = (charged.into_inner(), stored_by(&redis, &name));
        assert!((charged..=charged + 1).contains(&stored), "{mode}: {stored} of {charged}");
    }
}

#[test]
fn closing_ends_every_wait() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let limiter = joined(patient(&proxy.url(), PLENTY).mode(Mode::Strict).timeout(10 * PATIENCE));
    proxy.arm(Fault::BlackHole, ":api:f:");
    let reset = limiter.reset_async("gone");
    wait_until("the reset is on its way", || proxy.fired() == 1);
    redis.freeze();
    limiter.charge("k", 1).unwrap();
    let flushing = limiter.flush_async(Duration::MAX);
    let checks = ["k", "other"].map(|key| limiter.check_async(key, 1));
    assert!(limiter.close().is_err());
    assert!(finish(flushing).is_err() && finish(reset).is_err());
    assert_eq!(checks.map(|check| finish(check).reason), [Some(Reason::StoreUnreachable); 2]);
}

#[test]
fn closing_under_load_keeps_what_came_before_and_leaves_nothing_running() {
    alone(|| {
        let redis = Redis::start();
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = (threads(), descriptors());
        for (round, mode) in Mode::ALL.into_iter().cycle().take(12).enumerate() {
            let name = format!("n{round}");
            let limiter = joined(patient(&redis.url(), PLENTY).name(&name).mode(mode));
            let load = Load::on(&limiter);
            load.wait_for_more();
            let earlier = load.admitted();
            limiter.close().unwrap();
            let (admitted, refused) = load.stop();
            let stored = stored_by(&redis, &name);
            assert!(stored >= earlier, "{mode}: {stored} of {earlier}");
            assert!(mode == Mode::Leased || stored <= admitted + refused.min(1), "{mode}");
            assert!(!limiter.stats().connected && limiter.flush(PATIENCE).is_err());
        }
        wait_until("threads and sockets are gone", || (threads(), descriptors()) == before);
    });
}
