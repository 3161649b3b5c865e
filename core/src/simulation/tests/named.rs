//! Runs that are too particular for a seed to come upon.

use super::reference::Reference;
use crate::api::builder::Builder;
use crate::api::limiter::Limiter;
use crate::base::clock::{MILLISECOND, Micros, SECOND};

use crate::limit::options::Algorithm::{FixedWindow, TokenBucket};
use crate::limit::options::{Algorithm, Mode, OnOutage};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::simulation::fleet::{Fleet, Verdict, key_of};
use crate::simulation::redis::{Cut, CutKind, RedisFleet};
use crate::simulation::timeline::EPOCH;

pub(super) const ROUND_TRIP: Micros = 10 * MILLISECOND;

/// A fleet that has gathered by `EPOCH`, and whose clocks are exact.
pub(super) fn fleet(limiter: Builder, nodes: usize) -> RedisFleet {
    let settings = limiter.max_keys(16).check().unwrap().1;
    let mut fleet = RedisFleet::new(&settings, 1, ROUND_TRIP / 2, EPOCH - 2 * SECOND, 1);
    (0..nodes).for_each(|node| fleet.start(node, 0).unwrap());
    fleet.run_until(EPOCH);
    fleet
}

pub(super) fn limiter(rate: &str, algorithm: Algorithm, mode: Mode) -> Builder {
    Limiter::builder(rate).algorithm(algorithm).mode(mode)
}

impl RedisFleet {
    pub(super) fn wait(&mut self, time: Micros) {
        self.run_until(self.now() + time);
    }

    /// Sends client 0's requests to these nodes in turn, and returns those admitted.
    pub(super) fn send_each(
        &mut self,
        nodes: std::ops::Range<usize>,
        requests: usize,
        gap: Micros,
    ) -> Vec<Verdict> {
        for node in nodes.cycle().take(requests) {
            self.check(node, 0, 1);
            self.wait(gap);
        }
        self.take_verdicts().into_iter().filter(|verdict| verdict.decision.allowed).collect()
    }

    /// Has this node reset client 0.
    pub(super) fn reset(&mut self, node: usize) {
        self.run(node, async |host| {
            _ = host.verbs(0).reset(&key_of(0), host.uptime() + SECOND).await
        });
    }

    pub(super) fn refund(&mut self, node: usize, client: usize, cost: u64) {
        self.with_host(node, |host| host.verbs(0).refund(&key_of(client), cost, None).unwrap());
    }

    pub(super) fn charged(&mut self, window: Micros) -> i64 {
        let (counters, digest) = self.counters(0);
        counters.charged[&(digest, window)]
    }
}

#[test]
fn a_crowd_of_leased_checks_near_the_limit_is_answered_in_a_few_round_trips() {
    let mut fleet = fleet(limiter("100/hour", FixedWindow, Mode::Leased), 8);
    (0..100).for_each(|_| fleet.check(0, 0, 1));
    fleet.wait(3 * ROUND_TRIP);
    let verdicts = fleet.take_verdicts();
    assert_eq!(verdicts.len(), 100);
    assert!(verdicts.iter().filter(|verdict| verdict.decision.allowed).count() >= 97);
}

#[test]
fn a_leased_charge_is_undone_in_the_window_that_took_it() {
    let mut fleet = fleet(limiter("5/second; 1/hour", FixedWindow, Mode::Leased), 2);
    // The first rate is charged before the edge, and the second refuses one of them after it.
    fleet.wait(SECOND - 3 * ROUND_TRIP / 2);
    fleet.send_each(0..2, 2, 0);
    fleet.wait(SECOND);
    assert_eq!(fleet.charged(SECOND), 1);
}

#[test]
fn an_undo_that_arrives_late_erases_no_later_charge() {
    for mode in [Mode::Strict, Mode::Leased] {
        let mut fleet = fleet(limiter("10/second", TokenBucket, mode), 2);
        let key = key_of(0);
        let mut request = Request::new(&key, 10, Intent::Check);
        fleet.check(0, 0, 10);
        fleet.with_host(0, |host| {
            let rule = host.limiters[0].rate_set.tables[0].rule(None, host.uptime());
            request.receipts[0] = rule.receipt(rule.charge(0, 10));
        });
        fleet.wait(2 * ROUND_TRIP);
        fleet.take_verdicts();
        let during = fleet.now()..EPOCH + 2 * SECOND;
        fleet.network.cuts.push(Cut {
            nodes: 0..1,
            primaries: 0..1,
            during,
            kind: CutKind::Frozen,
        });
        fleet.with_host(0, |host| {
            host.verbs(0).refund(&key, 10, Some(&request.receipts[..1])).unwrap()
        });
        fleet.wait(SECOND);

        let admitted = fleet.send_each(1..2, 150, 2 * ROUND_TRIP);
        let reference = Reference {
            rate: "10/second".parse().unwrap(),
            algorithm: TokenBucket,
            error: 0,
            offset: 0,
        };
        assert_eq!(reference.least_used(&admitted).into_iter().max(), Some(10), "{mode}");
    }
}

#[test]
fn a_lone_node_gains_nothing_from_a_batch_that_an_outage_held_up() {
    let mut fleet = fleet(limiter("100/10s", TokenBucket, Mode::Eventual), 1);
    fleet.check(0, 0, 60);
    fleet.wait(SECOND / 2);
    fleet.partition(1, EPOCH + 3 * SECOND);
    fleet.check(0, 0, 40);
    fleet.run_until(EPOCH + 5 * SECOND);
    fleet.take_verdicts();
    assert_eq!(fleet.send_each(0..1, 100, 0).len(), 50);
}

#[test]
fn cost_that_drained_in_an_outage_stays_drained() {
    let mut fleet = fleet(limiter("100/2s", TokenBucket, Mode::Eventual), 3);
    let during = EPOCH..EPOCH + 3 * SECOND;
    fleet.network.cuts.push(Cut { nodes: 0..3, primaries: 0..1, during, kind: CutKind::Frozen });
    assert_eq!(fleet.send_each(0..3, 90, MILLISECOND).len(), 90);
    fleet.run_until(EPOCH + 3 * SECOND - 100 * MILLISECOND);
    assert_eq!(fleet.send_each(0..3, 60, 0).len(), 60);
    // Of those 60, half have drained by now.
    fleet.wait(600 * MILLISECOND);
    assert!(fleet.send_each(0..1, 100, 0).len() >= 60);
}

#[test]
fn cost_that_drained_in_an_outage_stays_drained_when_other_nodes_are_heard_first() {
    let mut fleet = fleet(limiter("100/2s", TokenBucket, Mode::Eventual), 2);
    let during = EPOCH..EPOCH + 3 * SECOND;
    fleet.network.cuts.push(Cut { nodes: 0..1, primaries: 0..1, during, kind: CutKind::Frozen });
    assert_eq!(fleet.send_each(0..1, 90, MILLISECOND).len(), 90);
    fleet.run_until(EPOCH + 2500 * MILLISECOND);
    // The other node keeps the bucket half full while the first comes back and sends its 90.
    assert_eq!(fleet.send_each(1..2, 50, 0).len(), 50);
    assert_eq!(fleet.send_each(1..2, 150, 20 * MILLISECOND).len(), 150);
    assert!(fleet.charged(2 * SECOND) > 280, "the late cost was not sent");
    assert_eq!(fleet.send_each(1..2, 45, 0).len(), 45);
}

#[test]
fn calls_that_wait_their_turn_at_a_distant_store_are_no_outage() {
    for (primaries, round_trip) in [(1, 150 * MILLISECOND), (3, 80 * MILLISECOND)] {
        let settings = Limiter::builder("1000/minute").max_keys(1000).check().unwrap().1;
        let mut fleet = RedisFleet::new(&settings, primaries, round_trip / 2, EPOCH, 1);
        fleet.start(0, 0).unwrap();
        for client in (0..500).cycle().take(3000) {
            fleet.check(0, client, 1);
            fleet.wait(MILLISECOND);
            assert_eq!(fleet.host(0).unwrap().signals(0).down(), 0, "{primaries} primaries");
        }
    }
}

#[test]
fn a_refund_reaches_a_node_that_is_refusing() {
    for (mode, algorithm) in
        Mode::ALL.into_iter().flat_map(|mode| Algorithm::ALL.map(|by| (mode, by)))
    {
        let mut fleet = fleet(limiter("20/hour", algorithm, mode), 3);
        assert_eq!(fleet.send_each(0..3, 60, 5 * ROUND_TRIP).len(), 20, "{mode} {algorithm}");
        fleet.refund(0, 0, 5);
        fleet.wait(10 * ROUND_TRIP);
        assert_eq!(fleet.send_each(1..3, 20, 5 * ROUND_TRIP).len(), 5, "{mode} {algorithm}");
    }
}

#[test]
fn a_node_that_missed_a_reset_learns_of_it_by_itself() {
    for mode in Mode::ALL {
        let mut fleet = fleet(limiter("20/hour", FixedWindow, mode), 2);
        assert_eq!(fleet.send_each(0..2, 40, 5 * ROUND_TRIP).len(), 20);
        fleet.reset(0);
        // The reset gets through, and its notice is lost.
        let during = fleet.now() + ROUND_TRIP * 9 / 10..fleet.now() + 3 * ROUND_TRIP / 2;
        fleet.network.cuts.push(Cut {
            nodes: 0..1,
            primaries: 0..1,
            during,
            kind: CutKind::Silent,
        });
        assert_eq!(fleet.send_each(1..2, 60, 5 * ROUND_TRIP).len(), 20, "{mode}");
    }
}

#[test]
fn a_used_up_key_gets_no_fresh_allowance_after_an_empty_restart() {
    for (mode, algorithm) in
        Mode::ALL.into_iter().flat_map(|mode| Algorithm::ALL.map(|by| (mode, by)))
    {
        let mut fleet = fleet(limiter("20/hour", algorithm, mode), 2);
        assert_eq!(fleet.send_each(0..2, 40, 5 * ROUND_TRIP).len(), 20);
        fleet.restart_empty(0);
        fleet.wait(2 * SECOND);
        fleet.start(2, 0).unwrap();
        fleet.wait(SECOND);
        assert_eq!(fleet.send_each(2..3, 20, 5 * ROUND_TRIP).len(), 0, "{mode} {algorithm}");
    }
}

#[test]
fn a_refused_key_stays_near_its_limit_through_an_outage() {
    for (policy, algorithm) in [OnOutage::Local, OnOutage::Divide]
        .into_iter()
        .flat_map(|it| Algorithm::ALL.map(|by| (it, by)))
    {
        let mut fleet = fleet(limiter("200/2s", algorithm, Mode::Eventual).on_outage(policy), 8);
        fleet.send_each(0..8, 2000, 2 * MILLISECOND);
        fleet.partition(8, fleet.now() + 10 * SECOND);
        let admitted = fleet.send_each(0..8, 5000, 2 * MILLISECOND).len();
        assert!((750..=1250).contains(&admitted), "{policy} {algorithm}: {admitted} for 1000");
    }
}

#[test]
fn a_batch_that_outlives_the_stores_memory_of_it_is_dropped_and_counted() {
    let mut fleet = fleet(limiter("20/day", FixedWindow, Mode::Eventual), 1);
    fleet.wait(SECOND / 2);
    fleet.check(0, 0, 7);
    // The batch is applied, and its reply is the first thing lost.
    let during = fleet.now() + ROUND_TRIP / 4..EPOCH + 700 * SECOND;
    fleet.network.cuts.push(Cut { nodes: 0..1, primaries: 0..1, during, kind: CutKind::Silent });
    fleet.wait(710 * SECOND);
    let mut stats = crate::store::stats::Stats::default();
    fleet.with_host(0, |host| {
        host.input(|node, now| node.report(host.limiters[0].id, &mut stats, now))
    });
    assert_eq!((fleet.charged(86_400 * SECOND), stats.dropped, stats.connected), (7, 7, true));
}

#[test]
fn a_stall_within_the_timeout_refuses_no_check() {
    for mode in [Mode::Strict, Mode::Leased] {
        let limiter = limiter("1000/hour", FixedWindow, mode);
        let mut fleet = fleet(limiter.timeout(std::time::Duration::from_secs(3)), 1);
        // A sync fails at once, and its retry meets the stall.
        for (length, kind) in [(1, CutKind::Refusing), (2900 * MILLISECOND, CutKind::Frozen)] {
            let during = EPOCH..EPOCH + length;
            fleet.network.cuts.push(Cut { nodes: 0..1, primaries: 0..1, during, kind });
        }
        fleet.refund(0, 1, 1);
        assert_eq!(fleet.send_each(0..1, 80, 5 * ROUND_TRIP).len(), 80, "{mode}");
    }
}

#[test]
fn a_stream_of_refunds_holds_up_no_check() {
    for mode in [Mode::Strict, Mode::Leased] {
        let mut fleet = fleet(limiter("100000/hour", FixedWindow, mode), 1);
        fleet.check(0, 0, 50_000);
        fleet.wait(2 * ROUND_TRIP);
        fleet.check(0, 0, 1);
        for step in 0..500 {
            fleet.refund(0, 0, 50);
            if step % 50 == 0 {
                fleet.check(0, 0, 5000);
            }
            fleet.wait(ROUND_TRIP / 5);
        }
        let verdicts = fleet.take_verdicts();
        let is_prompt = |it: &&Verdict| it.decision.allowed && it.ended - it.began < 5 * ROUND_TRIP;
        assert_eq!(verdicts.iter().filter(is_prompt).count(), 12, "{mode}");
    }
}

#[test]
fn a_stream_of_refunds_does_not_keep_a_node_from_hearing_the_others() {
    for algorithm in Algorithm::ALL {
        let mut fleet = fleet(limiter("100000/366 days", algorithm, Mode::Eventual), 4);
        let mut used = 0;
        // Each takes an estimate of 100, and gives back 10 a moment later.
        for _ in 0..1500 {
            (0..4).for_each(|node| fleet.check(node, 0, 100));
            fleet.wait(ROUND_TRIP / 5);
            for verdict in fleet.take_verdicts().iter().filter(|it| it.decision.allowed) {
                fleet.refund(verdict.node, 0, 10);
                used += 90;
            }
        }
        assert!((99_000..=110_000).contains(&used), "{algorithm}: {used}");
    }
}

#[test]
fn a_flood_that_starts_in_an_outage_falls_to_its_share() {
    for (algorithm, phase) in
        Algorithm::ALL.into_iter().flat_map(|by| [0, 7, 13].map(|it| (by, it)))
    {
        let mut fleet = fleet(limiter("200/2s", algorithm, Mode::Eventual), 8);
        fleet.partition(8, EPOCH + 60 * SECOND);
        fleet.wait(2 * SECOND + phase * SECOND / 10);
        // Twenty times the limit, for two windows and then for five.
        fleet.send_each(0..8, 8000, MILLISECOND / 2);
        let admitted = fleet.send_each(0..8, 20_000, MILLISECOND / 2).len();
        assert!((750..=1250).contains(&admitted), "{algorithm}, {phase}: {admitted} for 1000");
    }
}

#[test]
fn a_client_at_under_twice_its_limit_on_one_node_keeps_the_limit_in_an_outage() {
    for algorithm in Algorithm::ALL {
        let mut fleet = fleet(limiter("200/2s", algorithm, Mode::Eventual), 8);
        fleet.partition(8, EPOCH + 60 * SECOND);
        fleet.wait(2 * SECOND);
        let admitted = fleet.send_each(0..1, 1800, 2 * SECOND / 360).len();
        assert!((990..=1200).contains(&admitted), "{algorithm}: {admitted} for 1000");
    }
}
