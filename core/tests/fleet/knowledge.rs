//! What nodes know of keys that they have never been asked about.

use super::*;

#[test]
fn a_new_node_knows_every_key_that_is_used_up() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    for algorithm in Algorithm::ALL {
        let builder = node(&redis, "100/day", &clock).algorithm(algorithm);
        let first = builder.clone().build().unwrap();
        // More than one read of the records holds.
        assert!((0..10_000).all(|key| first.check(key, 100).allowed));
        first.close().unwrap();
        let new = builder.build().unwrap();
        assert_eq!((0..10_000).filter(|key| new.allow(key)).count(), 0, "{algorithm}");
        assert!(new.allow("other"));
    }
}

#[test]
fn a_deploy_that_replaces_every_node_gives_no_new_allowance() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let fleet = || [(); 8].map(|()| fixed(&redis, "20/day", &clock));
    let old = fleet();
    for node in old.iter().cycle().take(40) {
        let _ = node.allow("k");
        flush(node);
    }
    drop(old);
    // Notices are long gone by the time of a deploy.
    redis.query::<()>(&["DEL", "tidegate:1:{14}:!news", "tidegate:1:{14}:!last-post"]);
    assert_eq!(fleet().iter().map(|node| admitted(node, "k", 20)).sum::<usize>(), 0);
}

#[test]
fn one_large_cost_is_news() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let [first, second] = [(); 2].map(|()| fixed(&redis, "10000/day", &clock));
    assert!(first.check("k", 7000).allowed);
    wait_for_remaining(&second, "k", 3000);
    assert!(!second.check("k", 7000).allowed);
}

#[test]
fn a_live_node_and_a_new_one_know_use_to_a_quarter_of_what_remains() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    for algorithm in Algorithm::ALL {
        let build = || node(&redis, "1000/day", &clock).algorithm(algorithm).build().unwrap();
        let (busy, live) = (build(), build());
        let (mut left, mut dice) = (1000_u64, fastrand::Rng::with_seed(1));
        while left > 0 {
            let cost = dice.u64(1..=left.div_ceil(12));
            assert!(busy.check("k", cost).allowed);
            flush(&busy);
            left -= cost;
            let knows = |node: &Limiter| node.peek("k", 1).remaining - left <= left / 4;
            wait_until("the live node knows", || knows(&live));
            assert!(knows(&build()), "{algorithm}, {left} left");
        }
    }
}

#[test]
fn a_new_node_knows_of_refunds_resets_and_own_rates() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    for rate in ["100/minute", "100/day", "100/month"] {
        let build = || node(&redis, rate, &clock).build().unwrap();
        let (first, small) = (build(), rate.replace("100", "5"));
        assert!(["refunded", "reset"].iter().all(|key| first.check(key, 100).allowed));
        assert!(first.with_rate(&small).unwrap().check("own", 5).allowed);
        flush(&first);
        first.refund("refunded", 90).unwrap();
        first.reset("reset").unwrap();
        first.close().unwrap();
        let new = build();
        assert_eq!(["refunded", "reset"].map(|key| new.peek(key, 1).remaining), [90, 100]);
        assert!(!new.with_rate(&small).unwrap().allow("own"), "{rate}");
    }
}

#[test]
fn a_record_that_outlived_its_counter_goes_with_the_first_refusal() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let build = || fixed(&redis, "5/day", &clock);
    assert!(build().check("k", 5).allowed);
    let counters: Vec<String> = redis.query(&["KEYS", "*:api:f:*"]);
    redis.query::<()>(&["DEL", &counters[0]]);
    let misled = build();
    assert!(!misled.allow("k"));
    flush(&misled);
    assert_eq!([misled, build()].map(|node| node.peek("k", 1).remaining), [5, 5]);
}

#[test]
fn records_that_have_lapsed_are_swept() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let limiter = fixed(&redis, "1/minute", &clock);
    let records = || {
        let pages: Vec<String> = redis.query(&["KEYS", "*:api:full-*"]);
        pages.iter().map(|page| redis.query::<usize>(&["HLEN", page]) - 1).sum::<usize>()
    };
    for minute in 0..3 {
        for key in 0..600 {
            assert!(limiter.allow(format!("{minute} {key}")));
            flush(&limiter);
        }
        assert_eq!(records(), 600, "minute {minute}");
        clock.advance(Duration::from_secs(60));
    }
}

#[test]
fn a_key_that_only_a_probe_has_brought_hears_the_news() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let build = || node(&redis, "10/hour", &clock).max_keys(200).build().unwrap();
    let (first, second) = (build(), build());
    assert!((0..200).all(|key| first.allow(key)) && second.check("early", 10).allowed);
    flush(&first);
    wait_for_remaining(&first, "early", 0);
    clock.advance(Duration::from_secs(3 * 3600));
    // It takes a lapsed key's slot, and the other limiter refuses before it is charged.
    let closed = Limiter::new("0/hour").unwrap();
    assert!(!tidegate::check_all(&[(&first, "k", 1), (&closed, "k", 1)]).allowed);
    assert!(second.check("k", 10).allowed);
    wait_for_remaining(&first, "k", 0);
}
