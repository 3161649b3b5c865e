//! Sending by need: what a node past its share leaves waiting, and what a client can make of that.

use fastrand::Rng;

use super::named::limiter;
use super::seeds;
use crate::api::builder::Builder;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::options::Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
use crate::limit::options::{Algorithm, Mode};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::simulation::fleet::{Fleet, key_of};
use crate::simulation::redis::RedisFleet;
use crate::simulation::timeline::EPOCH;
use crate::store::stats::Stats;

const MINUTE: Micros = 60 * SECOND;

/// Nodes that are past their share from the start, and have no room for any cost that may wait.
fn busy_fleet(limiter: Builder, nodes: usize) -> RedisFleet {
    let settings = limiter.check().unwrap().1;
    let mut fleet = RedisFleet::new(&settings, 1, MILLISECOND / 4, EPOCH - 2 * SECOND, 1);
    fleet.config.fleet_updates = 1;
    (0..nodes).for_each(|node| fleet.start(node, 0).unwrap());
    fleet.run_until(EPOCH);
    fleet
}

fn busy(rate: &str, algorithm: Algorithm, nodes: usize) -> RedisFleet {
    busy_fleet(limiter(rate, algorithm, Mode::Eventual), nodes)
}

impl RedisFleet {
    fn stored(&mut self, client: usize) -> i64 {
        let (counters, digest) = self.counters(client);
        let of_key = counters.charged.range((digest, 0)..=(digest, Micros::MAX));
        of_key.map(|(_, cost)| cost).sum()
    }

    fn stats(&mut self, node: usize) -> Stats {
        let (host, mut stats) = (self.host(node).unwrap(), Stats::default());
        host.node.borrow().report(host.limiters[0].id, &mut stats, host.uptime());
        stats
    }

    fn check_and_wait(&mut self, node: usize, client: usize, cost: u32) {
        self.check(node, client, cost);
        self.wait(SECOND / 2);
    }
}

#[test]
fn a_tenth_of_the_limit_over_the_nodes_waits_and_more_is_sent() {
    for algorithm in Algorithm::ALL {
        let mut fleet = busy("1000/hour", algorithm, 4);
        fleet.check_and_wait(0, 0, 25);
        assert_eq!((fleet.stored(0), fleet.stats(0).unsent), (0, 25), "{algorithm}");
        fleet.check_and_wait(0, 0, 1);
        assert_eq!((fleet.stored(0), fleet.stats(0).unsent), (26, 0), "{algorithm}");
    }
}

#[test]
fn news_of_a_mark_has_every_node_send_what_it_holds() {
    for algorithm in Algorithm::ALL {
        let mut fleet = busy("1000/hour", algorithm, 4);
        (0..3).for_each(|node| fleet.check_and_wait(node, 0, 20));
        fleet.check_and_wait(3, 0, 150);
        // In a bucket that outruns the node, which is news too.
        assert!(fleet.stored(0) == 150 || algorithm == TokenBucket, "{algorithm}");
        fleet.check_and_wait(3, 0, 60);
        assert_eq!(fleet.stored(0), 270, "{algorithm}");
        // Nor does any more wait.
        fleet.check_and_wait(0, 0, 1);
        assert_eq!(fleet.stored(0), 271, "{algorithm}");
    }
}

#[test]
fn waiting_cost_lapses_unsent_and_is_not_dropped() {
    for (algorithm, lasts) in [(TokenBucket, 0), (FixedWindow, MINUTE), (SlidingWindow, 2 * MINUTE)]
    {
        let mut fleet = busy("1000/minute", algorithm, 2);
        fleet.check(0, 0, 20);
        fleet.wait(lasts.max(2 * SECOND) - 3 * SECOND / 2);
        assert!(fleet.stats(0).unsent > 0, "{algorithm}");
        fleet.wait(13 * SECOND);
        let Stats { unsent, dropped, .. } = fleet.stats(0);
        assert_eq!((fleet.stored(0), unsent, dropped), (0, 0, 0), "{algorithm}");
    }
}

#[test]
fn cost_in_a_window_of_over_an_hour_is_stored_within_a_minute() {
    for algorithm in Algorithm::ALL {
        let mut fleet = busy("1000000/day", algorithm, 2);
        (0..2000).for_each(|client| fleet.check(0, client, 3));
        fleet.wait(10 * SECOND);
        assert_eq!(fleet.stats(0).unsent, 6000, "{algorithm}");
        fleet.wait(49 * SECOND);
        assert!((0..2000).all(|client| fleet.stored(client) == 3), "{algorithm}");
    }
}

#[test]
fn waiting_cost_goes_as_room_allows() {
    let mut fleet = busy("1000/hour", FixedWindow, 1);
    fleet.config.fleet_updates = 1000;
    fleet.start(0, 0).unwrap();
    fleet.wait(10 * SECOND);
    (0..5000).for_each(|client| fleet.check(0, client, 1));
    fleet.wait(2 * SECOND);
    let sent = fleet.load().counters;
    assert!((2500..=3000).contains(&sent), "{sent} in 2 s, after a second's worth at once");
    fleet.wait(4 * SECOND);
    assert_eq!((fleet.load().counters, fleet.stats(0).unsent), (5000, 0));
}

#[test]
fn the_excess_is_sent_when_the_fleet_grows() {
    let mut fleet = busy("1000/hour", FixedWindow, 2);
    fleet.check_and_wait(0, 0, 40);
    fleet.check_and_wait(0, 1, 30);
    fleet.start(2, 0).unwrap();
    fleet.wait(SECOND / 2);
    assert_eq!((fleet.stored(0), fleet.stored(1)), (40, 0));
}

#[test]
fn a_reset_discards_what_other_nodes_hold() {
    for algorithm in Algorithm::ALL {
        let mut fleet = busy("1000/hour", algorithm, 3);
        (0..2).for_each(|node| fleet.check_and_wait(node, 0, 20));
        fleet.reset(2);
        // This comes after the reset, and before its node has heard of that.
        fleet.wait(MILLISECOND / 2);
        fleet.check(0, 0, 7);
        fleet.wait(SECOND);
        assert_eq!((fleet.stored(0), fleet.stats(1).unsent), (7, 0), "{algorithm}");
    }
}

#[test]
fn a_refund_applies_once_to_what_other_nodes_hold() {
    for algorithm in Algorithm::ALL {
        let mut fleet = busy("1000/hour", algorithm, 3);
        (0..2).for_each(|node| fleet.check_and_wait(node, 0, 20));
        fleet.refund(2, 0, 25);
        fleet.wait(SECOND);
        assert_eq!(fleet.stored(0), 15, "{algorithm}");
    }
}

#[test]
fn a_flush_sends_all_and_usage_and_wait_send_their_own_key() {
    let mut fleet = busy("1000/hour", FixedWindow, 2);
    (0..3).for_each(|client| fleet.check_and_wait(0, client, 20));
    fleet.run(0, async |host| {
        let (key, deadline) = (key_of(0), host.uptime() + SECOND);
        let usage = host.verbs(0).usage(&Request::new(&key, 0, Intent::Peek), deadline).await;
        assert_eq!(usage.unwrap()[0].used, 20);
    });
    fleet.wait(SECOND);
    assert_eq!([0, 1, 2].map(|client| fleet.stored(client)), [20, 0, 0]);
    fleet.run(0, async |host| host.verbs(0).flush(host.uptime() + SECOND).await.unwrap());
    fleet.wait(SECOND);
    assert_eq!([0, 1, 2].map(|client| fleet.stored(client)), [20; 3]);

    // Once a limiter has had a waiter, none of its cost waits.
    fleet.check_and_wait(0, 3, 20);
    fleet.run(0, async |host| {
        let key = key_of(4);
        let request = &mut Request { is_waiting: true, ..Request::new(&key, 1, Intent::Check) };
        assert!(host.verbs(0).decide(request, host.uptime() + SECOND).await.allowed);
    });
    fleet.wait(SECOND);
    assert_eq!((fleet.stored(3), fleet.waiting_checks()), (20, 0));
}

#[test]
fn nothing_waits_at_a_rate_by_which_requests_are_delayed() {
    // No other test has these rates, which matters because the note is for the whole process.
    let [mut delayed, mut other] = ["1013/hour", "1019/hour"].map(|it| busy(it, TokenBucket, 2));
    delayed.check_and_wait(0, 0, 20);
    crate::note_paced_rate(1013, std::time::Duration::from_secs(3600));
    delayed.check_and_wait(0, 1, 20);
    other.check_and_wait(0, 0, 20);
    assert_eq!([delayed.stored(0), delayed.stored(1), other.stored(0)], [20, 20, 0]);
}

#[test]
fn nodes_that_close_together_keep_to_a_fifth_of_the_store() {
    const KEYS: usize = 4000;
    let mut fleet = busy("1000/hour", FixedWindow, 4);
    (0..4 * KEYS).for_each(|client| fleet.check(client % 4, client, 1));
    fleet.wait(SECOND);
    for node in 0..4 {
        fleet.run(node, async |host| {
            let deadline = host.uptime() + 10 * SECOND;
            host.verbs(0).drain(|_| deadline).await.unwrap()
        });
    }
    // At 7 µs an update, and a slice of 2 ms for each node at once.
    fleet.wait(SECOND / 4);
    let sent = fleet.load().counters;
    assert!((5000..=SECOND / 4 / 5 / 7 + 4 * 350).contains(&sent), "{sent}");
    fleet.wait(SECOND);
    assert_eq!((fleet.load().counters, fleet.waiting_checks()), (4 * KEYS as u64, 0));
}

#[test]
fn a_new_node_reads_used_up_keys_first_and_a_few_at_a_time() {
    const KEYS: usize = 6000;
    let mut fleet = busy("10/day", FixedWindow, 1);
    let cost = |client| if client % 3 == 0 { 10 } else { 5 };
    (0..KEYS).for_each(|client| fleet.check(0, client, cost(client)));
    fleet.wait(SECOND);
    fleet.start(1, 0).unwrap();
    let known = |fleet: &RedisFleet, of_cost| {
        let table = &fleet.host(1).unwrap().limiters[0].rate_set.tables[0];
        let clients = (0..KEYS).filter(|client| cost(*client) == of_cost);
        clients.filter(|client| table.remote_use(Digest::of(&key_of(*client))) > 0).count()
    };
    fleet.wait(25 * MILLISECOND);
    let (used_up, others) = (known(&fleet, 10), known(&fleet, 5));
    assert!(used_up == KEYS / 3 && others < KEYS / 3, "{used_up} and {others}");
    fleet.wait(100 * MILLISECOND);
    assert_eq!(known(&fleet, 5), KEYS / 3 * 2);
}

#[test]
fn what_a_node_only_heard_of_is_restored_when_the_store_loses_it() {
    for algorithm in Algorithm::ALL {
        let mut fleet = busy("10/day", algorithm, 1);
        fleet.check_and_wait(0, 0, 10);
        fleet.start(0, 0).unwrap();
        fleet.wait(SECOND);
        fleet.restart_empty(0);
        fleet.wait(3 * SECOND);
        fleet.start(1, 0).unwrap();
        fleet.wait(SECOND);
        fleet.take_verdicts();
        fleet.check(1, 0, 1);
        assert!(!fleet.take_verdicts()[0].decision.allowed, "{algorithm}");
    }
}

/// One step of a client's cycle.
#[derive(Debug)]
struct Phase {
    /// Sent to one node at the start, as fast as the nodes can hear of it.
    burst: (usize, u64),
    length: Micros,
    /// What each node is then offered, in hundredths of its part of the rate.
    paces: Vec<u64>,
}

const LIMIT: u64 = 400;
const WINDOW: Micros = 4 * SECOND;

/// Cycles of the moves that could hide cost: keeping just under each node's part, leaning on a few
/// nodes, bursting, and resting until the fleet forgets.
fn any_cycle(nodes: usize, rng: &mut Rng) -> Vec<Phase> {
    let mut phase = |_| {
        let (thin, leans_on) = ([0, 90, 99, 99, 100, 105][rng.usize(..6)], rng.usize(..=nodes / 2));
        let heavy = [0, 110, 200, 100 * nodes as u64][rng.usize(..4)];
        let first = if rng.bool() { 0 } else { rng.usize(..nodes) };
        Phase {
            burst: (first, [0, 0, LIMIT / 10, LIMIT / 5, LIMIT][rng.usize(..5)]),
            length: WINDOW * [1, 3, 10, 12, 25, 60][rng.usize(..6)] / 10,
            paces: (0..nodes)
                .map(|node| if (node + nodes - first) % nodes < leans_on { heavy } else { thin })
                .collect(),
        }
    };
    (0..4).map(&mut phase).collect()
}

/// The most by which a client got ahead of its rate, over any span of time.
fn greatest_lead(algorithm: Algorithm, cycle: &[Phase], windows: u64) -> u64 {
    let nodes = cycle[0].paces.len();
    let mut fleet = busy(&format!("{LIMIT}/{}ms", WINDOW / MILLISECOND), algorithm, nodes);
    for Phase { burst, length, paces } in cycle.iter().cycle() {
        for _ in 0..burst.1 {
            fleet.check(burst.0, 0, 1);
            fleet.wait(MILLISECOND / 2);
        }
        let (start, mut requests) = (fleet.now(), Vec::new());
        for (node, pace) in paces.iter().enumerate().filter(|(_, pace)| **pace > 0) {
            let gap = 100 * WINDOW * nodes as u64 / (LIMIT * pace);
            let times = (gap * node as u64 / nodes as u64..*length).step_by(gap as usize);
            requests.extend(times.map(|time| (start + time, node)));
        }
        requests.sort_unstable();
        for (time, node) in requests {
            fleet.run_until(time);
            fleet.check(node, 0, 1);
        }
        fleet.run_until(start + length);
        if fleet.now() > EPOCH + windows * WINDOW {
            break;
        }
    }
    // A bucket that never refuses and drains 1% faster than the rate, in parts of a request.
    let (mut level, mut last, mut greatest) = (0, EPOCH, 0);
    for verdict in fleet.take_verdicts().iter().filter(|it| it.decision.allowed) {
        let drained = (verdict.began - last) * LIMIT * 101 / 100;
        level = u64::saturating_sub(level, drained) + WINDOW;
        (last, greatest) = (verdict.began, greatest.max(level));
    }
    greatest.div_ceil(WINDOW)
}

fn assert_keeps_to_its_rate(algorithm: Algorithm, cycle: &[Phase], windows: u64, name: &str) {
    // What an exact limiter allows at once. A window's can come just before an edge and just after.
    let at_once = if algorithm == TokenBucket { LIMIT + LIMIT / 10 } else { 2 * LIMIT };
    let (lead, nodes) = (greatest_lead(algorithm, cycle, windows), cycle[0].paces.len() as u64);
    assert!(lead <= at_once + 2 * nodes, "{name}: {algorithm} let it lead by {lead}: {cycle:?}");
}

#[test]
fn a_client_cannot_take_its_rate_on_one_node_and_more_on_the_others() {
    let cycle = [Phase { burst: (0, 0), length: 6 * WINDOW, paces: vec![400, 95, 95, 95] }];
    assert_keeps_to_its_rate(TokenBucket, &cycle, 5, "leaning on one node");
}

#[test]
fn no_spread_over_busy_nodes_sustains_more_than_the_rate() {
    // A search over many seeds also gives each more time.
    let windows = if seeds(4).count() > 4 { 100 } else { 20 };
    for seed in seeds(4) {
        let rng = &mut Rng::with_seed(seed);
        // Only a bucket's cost lapses while it could still matter.
        let algorithm = [TokenBucket, FixedWindow, TokenBucket, SlidingWindow][seed as usize % 4];
        let cycle = any_cycle([2, 3, 4, 8][rng.usize(..4)], rng);
        assert_keeps_to_its_rate(algorithm, &cycle, windows, &format!("seed {seed}"));
    }
}
