//! A Redis whose own clock steps.

use super::*;

const HOUR: i64 = 3600;

fn store_time(redis: &Redis) -> f64 {
    let (seconds, micros): (f64, f64) = redis.query(&["TIME"]);
    seconds + micros / 1e6
}

/// Waits until every node has announced itself by the store's present clock.
fn wait_until_aligned(redis: &Redis, nodes: usize) {
    wait_until("the nodes have read the clock", || {
        let [from, to] = [6.5, 8.5].map(|ahead| (store_time(redis) + ahead) * 1e3);
        let roll: Vec<String> = redis.query(&["HVALS", "tidegate:1:{14}:!nodes"]);
        let expiries = roll.iter().filter_map(|node| node.split(' ').next()?.parse().ok());
        expiries.filter(|expiry| (from..=to).contains(expiry)).count() == nodes
    });
}

#[test]
fn a_client_at_half_its_rate_is_never_refused_when_the_clock_steps() {
    let through = |step: i64| {
        let redis = Redis::start_with_own_clock();
        let fleets = Mode::ALL.map(|mode| {
            let builder = patient(&redis.url(), "10/second").name(mode.as_str()).mode(mode);
            // Each request is flushed, so the interval only sets how long a stall is an outage.
            let builder = builder.sync_interval(Duration::from_secs(3));
            [(); 2].map(|()| joined(builder.clone().on_outage(OnOutage::Local)))
        });
        // The pauses are the client's pace. Without refill it would be refused from the 11th on.
        for request in 0..30 {
            if request == 4 {
                redis.shift_clock(step);
            }
            for nodes in &fleets {
                let node = &nodes[request % 2];
                assert!(node.allow("k"), "{node:?}, step {step}, request {request}");
                flush(node);
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        assert!(fleets.iter().flatten().all(|node| node.stats().last_error.is_none()));
    };
    std::thread::scope(|scope| {
        for step in [-10, -HOUR, -10_000 * HOUR, 10, HOUR] {
            scope.spawn(move || through(step));
        }
    });
}

#[test]
fn a_full_bucket_refills_after_a_step_back_for_a_node_that_never_saw_it() {
    let redis = Redis::start_with_own_clock();
    for (round, mode) in (1..).zip(Mode::ALL) {
        let builder = patient(&redis.url(), "10/second").name(mode.as_str()).mode(mode);
        assert!(joined(builder.clone()).check("k", 10).allowed);
        redis.shift_clock(-round * HOUR);
        let (node, witness) = (joined(builder.clone()), joined(builder.mode(Mode::Strict)));
        wait_until("the bucket is empty", || witness.peek("k", 10).allowed);
        assert!(node.check("k", 9).allowed, "{mode}");
    }
}

#[test]
fn a_step_back_refills_nothing_while_nodes_learn_of_it() {
    let redis = Redis::start_with_own_clock();
    let builder =
        patient(&redis.url(), "10/hour").algorithm(Algorithm::TokenBucket).mode(Mode::Strict);
    let early = joined(builder.clone());
    assert_eq!(admitted(&early, "k", 5), 5);
    redis.shift_clock(-24 * HOUR);
    let late = joined(builder);
    let take_turns =
        || (0..20).map(|_| admitted(&late, "k", 1) + admitted(&early, "k", 1)).sum::<u64>();
    assert_eq!(take_turns(), 5);
    wait_until_aligned(&redis, 2);
    assert_eq!(take_turns(), 0);
}

#[test]
fn notices_are_heard_after_post_ids_have_gone_back() {
    for restarts in [true, false] {
        let redis = Redis::start_with_own_clock();
        // Redis times a blocked read by its wall clock, so a step back leaves it to the timeout.
        let builder = patient(&redis.url(), TEN).timeout(Duration::from_secs(2));
        let [node, other] = [(); 2].map(|()| joined(builder.clone()));
        let hears =
            |key, left| wait_until("the other node hears", || other.peek(key, 1).remaining == left);
        assert!(node.check("k", 10).allowed);
        hears("k", 0);
        // Further than the test's patience, so that waiting the step out cannot pass.
        if restarts {
            redis.kill();
            redis.shift_clock(-HOUR);
            redis.restart_empty();
        } else {
            redis.shift_clock(-HOUR);
            redis.query::<()>(&["FLUSHALL"]);
        }
        wait_until_aligned(&redis, 2);
        wait_until("the reset succeeds", || node.reset("k").is_ok());
        hears("k", 10);
        assert!(node.check("new", 10).allowed);
        hears("new", 0);
    }
}

#[test]
fn a_node_that_died_before_a_step_back_leaves_the_roll() {
    let redis = Redis::start_with_own_clock();
    let proxy = Proxy::start(&redis);
    let (_dead, node) = (joined(hasty(&proxy.url(), TEN)), joined(patient(&redis.url(), TEN)));
    assert_eq!(node.stats().nodes, 2);
    proxy.black_hole();
    redis.shift_clock(-HOUR);
    wait_until("the node is alone", || node.stats().nodes == 1);
}
