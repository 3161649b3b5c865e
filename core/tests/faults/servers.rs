//! A Redis that refuses, forgets, or is not there yet.

use super::*;

#[test]
fn counts_land_once_after_the_scripts_are_flushed() {
    let redis = Redis::start();
    for mode in Mode::ALL {
        let limiter = joined(patient(&redis.url(), TEN).name(mode.as_str()).mode(mode));
        for _ in 0..3 {
            redis.query::<()>(&["SCRIPT", "FLUSH"]);
            assert!(limiter.allow("k"));
            flush(&limiter);
        }
        assert_eq!(limiter.stats().last_error, None);
        wait_until("the count is exact", || stored_by(&redis, mode.as_str()) == 3);
    }
}

/// While Redis refuses writes, checks go on and the cause shows. Afterwards counts land once.
fn survives_refusal(name: &str, redis: &Redis, cause: &str, set_refusing: impl Fn(bool)) {
    let eventual = joined(hasty(&redis.url(), PLENTY).name(name));
    let strict = format!("{name}-strict");
    let strict = joined(steady(&redis.url(), PLENTY).name(strict).mode(Mode::Strict));
    assert!(eventual.check("k", 3).allowed && strict.allow("k"));
    flush(&eventual);

    set_refusing(true);
    assert_eq!(admitted(&eventual, "k", 4), 4);
    assert_eq!(strict.check("k", 1).reason, Some(Reason::StoreUnreachable));
    for limiter in [&eventual, &strict] {
        wait_for_error(limiter, cause);
        wait_until("it is not connected", || !limiter.stats().connected);
    }
    logs::wait_for(&eventual, "outage");
    logs::wait_for(&strict, cause);
    assert_eq!(admitted(&eventual, "k", 5), 5);
    assert!(eventual.flush(Duration::from_millis(10)).is_err());
    assert_eq!(eventual.stats().unsent, 9);

    set_refusing(false);
    flush(&eventual);
    wait_until("strict checks pass again", || strict.allow("k"));
    assert_eq!([name, strict.name().unwrap()].map(|name| stored_by(redis, name)), [12, 2]);
    wait_until("both are connected", || eventual.stats().connected && strict.stats().connected);
}

#[test]
fn counts_land_once_after_the_primary_was_demoted() {
    let (redis, frozen) = (Redis::start(), Redis::start());
    // It never sends a copy of its data, so the replica keeps its own.
    frozen.freeze();
    let port = frozen.port().to_string();
    survives_refusal("demoted", &redis, "READONLY", |refusing| {
        let [host, port] = if refusing { ["127.0.0.1", &port] } else { ["NO", "ONE"] };
        redis.query(&["REPLICAOF", host, port])
    });
}

#[test]
fn counts_land_once_after_redis_was_out_of_memory() {
    let redis = Redis::start();
    survives_refusal("full", &redis, "OOM", |refusing| {
        redis.query(&["CONFIG", "SET", "maxmemory", if refusing { "1" } else { "0" }])
    });
}

#[test]
fn a_key_of_the_wrong_type_costs_only_its_own_counts() {
    let redis = Redis::start();
    let limiter = joined(patient(&redis.url(), TEN).name("mistyped"));
    let strict = joined(patient(&redis.url(), TEN).name("mistyped").mode(Mode::Strict));
    assert!(limiter.allow("spoiled"));
    flush(&limiter);
    let [spoiled] = counters(&redis, "mistyped").try_into().unwrap();
    redis.query::<()>(&["DEL", &spoiled]);
    redis.query::<()>(&["LPUSH", &spoiled, "x"]);

    assert_eq!(admitted(&limiter, "spoiled", 20), 9, "it is still limited on the node");
    assert!(limiter.check("sound", 4).allowed);
    wait_until("the counts are sent", || {
        let _ = limiter.flush(PATIENCE);
        limiter.stats().unsent == 0
    });
    let stats = limiter.stats();
    assert!(stats.connected && stats.dropped == 9, "{stats:?}");
    wait_for_error(&limiter, "WRONGTYPE");
    logs::wait_for(&limiter, "the store refused a counter");

    assert_eq!(strict.check("spoiled", 1).reason, Some(Reason::StoreUnreachable));
    wait_for_error(&strict, "WRONGTYPE");
    assert_eq!(admitted(&strict, "sound", 20), 6);
}

#[test]
fn a_used_up_key_gets_no_fresh_allowance_from_a_redis_that_restarts_empty() {
    let redis = Redis::start();
    let each = Mode::ALL.into_iter().flat_map(|mode| Algorithm::ALL.map(|kind| (mode, kind)));
    let builders = each.map(|(mode, algorithm)| {
        patient(&redis.url(), TEN)
            .name(format!("{mode}-{algorithm}"))
            .mode(mode)
            .algorithm(algorithm)
    });
    let use_up = |builder: Builder| {
        let limiter = joined(builder.clone());
        wait_until("the key is used up", || !limiter.allow("k"));
        flush(&limiter);
        (builder, limiter)
    };
    let limiters: Vec<_> = builders.map(use_up).collect();
    redis.restart_empty();
    for (builder, limiter) in limiters {
        let witness = joined(builder.clone().mode(Mode::Strict));
        wait_until("the count is restored", || witness.peek("k", 1).remaining == 0);
        let newcomer = joined(builder);
        wait_until("a new node knows", || newcomer.peek("k", 1).remaining == 0);
        assert!(!newcomer.allow("k") && !limiter.allow("k") && newcomer.allow("other"));
    }
}

#[test]
fn a_limiter_built_while_redis_is_down_joins_when_it_comes_up() {
    let redis = Redis::start();
    redis.kill();
    let build = |mode: Mode| steady(&redis.url(), TEN).mode(mode).build().unwrap();
    let [eventual, leased, strict] = Mode::ALL.map(build);
    for limiter in [&eventual, &leased, &strict] {
        let stats = limiter.stats();
        assert!(!stats.connected && stats.last_sync_age.is_none(), "{stats:?}");
        assert!(stats.last_error.unwrap().contains("cannot connect"));
    }
    assert_eq!(admitted(&eventual, "k", 20), 10);
    for limiter in [&leased, &strict] {
        assert_eq!(limiter.check("k", 1).reason, Some(Reason::StoreUnreachable));
    }

    redis.restart_empty();
    wait_until("the counts land", || stored(&redis) == 10);
    for limiter in [&leased, &strict] {
        wait_until("it joins", || limiter.stats().connected && limiter.stats().nodes == 3);
        assert_eq!(limiter.check("k", 1).reason, Some(Reason::OverLimit));
        assert!(limiter.allow("other"));
    }
}

#[test]
fn building_on_a_frozen_redis_ends_at_the_timeout() {
    let redis = Redis::start();
    redis.freeze();
    let limiter = hasty(&redis.url(), TEN).build().unwrap();
    assert!(!limiter.stats().connected && limiter.allow("k"));
    redis.thaw();
    wait_until("the count lands", || stored(&redis) == 1);
}
