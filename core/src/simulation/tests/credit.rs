//! Leased credit against resets, refunds and its own return.

use super::named::{ROUND_TRIP, fleet, limiter};
use crate::base::clock::{MILLISECOND, SECOND};
use crate::limit::options::{Algorithm, Mode};
use crate::simulation::fleet::Fleet;
use crate::simulation::redis::{Cut, CutKind, RedisFleet};
use crate::simulation::timeline::EPOCH;

const LIMIT: usize = 1000;

/// Nothing refills in any of these runs.
fn leased(algorithm: Algorithm, nodes: usize) -> RedisFleet {
    fleet(limiter("1000/366 days", algorithm, Mode::Leased), nodes)
}

impl RedisFleet {
    /// Admits 20 requests, and leaves the node holding credit.
    fn take_credit(&mut self, node: usize) {
        assert_eq!(self.send_each(node..node + 1, 20, 2 * ROUND_TRIP).len(), 20);
        assert!(!self.host(node).unwrap().limiters[0].holds_no_credit());
    }

    /// How many requests are admitted, counting those under way.
    fn use_up(&mut self, node: usize) -> usize {
        self.send_each(node..node + 1, 2 * LIMIT, 2 * ROUND_TRIP).len()
    }
}

#[test]
fn credit_granted_while_news_of_a_reset_is_on_its_way_is_not_lost() {
    for (algorithm, delay) in Algorithm::ALL.into_iter().flat_map(|by| [1, 8].map(|ms| (by, ms))) {
        let mut fleet = leased(algorithm, 2);
        assert_eq!(fleet.send_each(1..2, 1, 2 * ROUND_TRIP).len(), 1);
        fleet.reset(0);
        fleet.wait(delay * MILLISECOND);
        assert_eq!(fleet.use_up(1), LIMIT, "{algorithm}, {delay} ms later");
    }
}

#[test]
fn credit_from_before_a_reset_is_not_spent_after_it() {
    for (algorithm, by) in Algorithm::ALL.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let mut fleet = leased(algorithm, 2);
        fleet.take_credit(1);
        fleet.reset(by);
        fleet.wait(3 * ROUND_TRIP);
        assert_eq!(fleet.use_up(1), LIMIT, "{algorithm}, reset by node {by}");
    }
}

#[test]
fn a_node_that_missed_a_reset_gives_back_nothing_that_was_used_since() {
    for algorithm in Algorithm::ALL {
        let mut fleet = leased(algorithm, 2);
        fleet.take_credit(1);
        fleet.reset(0);
        // The reset gets through, and its notice is lost.
        let during = fleet.now() + ROUND_TRIP * 9 / 10..fleet.now() + 3 * ROUND_TRIP / 2;
        let (nodes, primaries) = (0..1, 0..1);
        fleet.network.cuts.push(Cut { nodes, primaries, during, kind: CutKind::Silent });
        fleet.wait(2 * ROUND_TRIP);
        assert_eq!(fleet.use_up(0), LIMIT, "{algorithm}");
    }
}

#[test]
fn a_refund_of_more_than_was_used_leaves_no_credit_over_the_limit() {
    for (algorithm, cost) in Algorithm::ALL.into_iter().flat_map(|it| [(it, 23), (it, 5000)]) {
        let mut fleet = leased(algorithm, 1);
        fleet.take_credit(0);
        fleet.refund(0, 0, cost);
        assert_eq!(fleet.use_up(0), LIMIT, "{algorithm}, a refund of {cost}");
    }
}

#[test]
fn a_lone_node_refuses_nothing_for_credit_that_it_is_giving_back() {
    for algorithm in Algorithm::ALL {
        for idle in (400 * MILLISECOND..SECOND).step_by(ROUND_TRIP as usize / 2) {
            let mut fleet = leased(algorithm, 1);
            fleet.take_credit(0);
            fleet.wait(idle);
            fleet.check(0, 0, LIMIT as u32 - 20);
            fleet.wait(3 * ROUND_TRIP);
            assert!(fleet.take_verdicts()[0].decision.allowed, "{algorithm}, after {idle} µs");
        }
    }
}

#[test]
fn credit_that_a_refund_recalls_at_the_edge_of_its_window_still_goes_back() {
    let mut fleet = fleet(limiter("1000/second", Algorithm::SlidingWindow, Mode::Leased), 1);
    fleet.wait(SECOND / 2);
    fleet.take_credit(0);
    fleet.run_until(EPOCH + SECOND - MILLISECOND);
    fleet.refund(0, 0, 21);
    fleet.wait(SECOND / 2);
    assert_eq!(fleet.charged(SECOND), 0);
}

#[test]
fn a_refund_holds_when_a_refusal_crosses_it() {
    let moments = (0..=2 * ROUND_TRIP).step_by(ROUND_TRIP as usize / 8);
    for (algorithm, moment) in moments.flat_map(|at| Algorithm::ALL.map(|by| (by, at))) {
        for (by, lead) in [(0, 0), (1, ROUND_TRIP)] {
            let mut fleet = leased(algorithm, 2);
            fleet.check(1, 0, LIMIT as u32);
            fleet.wait(3 * ROUND_TRIP);
            // Node 0 knows nothing of the key, so it asks, and the refund comes at some point.
            let ask_at = fleet.now() + lead;
            let refund_at = fleet.now() + moment;
            let mut events = [(ask_at, false), (refund_at, true)];
            events.sort();
            for (at, is_refund) in events {
                fleet.run_until(at);
                if is_refund { fleet.refund(by, 0, 500) } else { fleet.check(0, 0, 600) }
            }
            // A node's own refund holds at once, and another's when the notice has come.
            fleet.wait(4 * lead);
            fleet.check(0, 0, 400);
            fleet.wait(5 * ROUND_TRIP);
            let verdicts = fleet.take_verdicts();
            let last = verdicts.iter().find(|verdict| verdict.cost == 400).unwrap();
            assert!(last.decision.allowed, "{algorithm}, by node {by}, at {moment} µs");
            fleet.check(0, 0, 100);
            fleet.wait(3 * ROUND_TRIP);
            assert!(fleet.take_verdicts()[0].decision.allowed, "{algorithm}, {by}, {moment} µs");
        }
    }
}
