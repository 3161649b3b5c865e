//! Blocks and bans, through cuts, restarts and a store that loses its data.

use fastrand::Rng;

use super::named::{ROUND_TRIP, fleet, limiter};
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::control::{Cause, Effect};
use crate::limit::options::{Algorithm, Mode};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::simulation::fleet::{Fleet, key_of};
use crate::simulation::redis::RedisFleet;

const HOUR: Micros = 3600 * SECOND;

impl RedisFleet {
    fn ban(&mut self, node: usize, client: usize) {
        self.with_host(node, |host| {
            let (rate_set, key) = (&host.limiters[0].rate_set, key_of(client));
            rate_set.controls.ban(
                &rate_set.tables[0],
                &key,
                rate_set.tables[0].fingerprint(&key),
                HOUR,
            );
        });
    }

    /// The true time at which a node takes a client's block to end.
    fn block_ends(&self, node: usize, client: usize) -> Option<Micros> {
        let host = self.host(node).unwrap();
        let like = Effect::Block(Cause::Ban);
        let block = host.limiters[0].rate_set.controls.get(Digest::of(&key_of(client)), &like);
        Some(block.moved(host.uptime(), self.now()).ends).filter(|ends| *ends != 0)
    }
}

#[test]
fn nodes_that_ban_unaware_of_each_other_agree_on_one_end() {
    let mut fleet = fleet(limiter("5/minute", Algorithm::FixedWindow, Mode::Eventual), 4);
    let started = fleet.now();
    fleet.partition(3, started + 60 * SECOND);
    for node in (0..4).rev() {
        fleet.ban(node, 0);
        fleet.wait(10 * SECOND);
    }
    fleet.wait(25 * SECOND);
    fleet.start(4, 7_000_000).unwrap();
    fleet.wait(10 * ROUND_TRIP);
    let lengths =
        [0, 1, 2, 3, 4].map(|node| fleet.block_ends(node, 0).unwrap_or(started) - started);
    assert!(lengths.iter().all(|it| it.abs_diff(HOUR) <= ROUND_TRIP), "{lengths:?}");
}

#[test]
fn once_faults_end_every_node_has_the_same_blocks() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let mut fleet =
            fleet(limiter("5/minute", Algorithm::FixedWindow, Mode::ALL[rng.usize(..3)]), 4);
        // Node 3 is never restarted, so nothing that it imposes can be lost.
        for step in 0..60 {
            let (node, key, length) =
                (rng.usize(..4), key_of(rng.usize(..3)), rng.u64(HOUR..2 * HOUR));
            match rng.u8(..12) {
                0 => fleet.partition(rng.usize(1..=4), fleet.now() + rng.u64(..3 * SECOND)),
                1 => fleet.start(node % 3, 0).unwrap(),
                2 if seed % 2 == 0 => fleet.restart_empty(0),
                2..5 => fleet.run(node, async move |host| {
                    _ = host.verbs(0).reset(&key, host.uptime() + SECOND).await
                }),
                5..8 => fleet.run(node, async move |host| {
                    _ = host.verbs(0).block(&key, length, host.uptime()).await
                }),
                _ => fleet.ban(node, rng.usize(..3)),
            }
            fleet.ban(3, 10 + step);
            fleet.wait(rng.u64(..SECOND / 2));
        }
        fleet.wait(10 * SECOND);
        fleet.start(4, 0).unwrap();
        fleet.wait(SECOND);
        for client in (0..3).chain(10..70) {
            let ends: Vec<_> = (0..5).map(|node| fleet.block_ends(node, client)).collect();
            let is_agreed =
                ends.iter().all(|it| it.unwrap_or(0).abs_diff(ends[0].unwrap_or(0)) <= ROUND_TRIP);
            assert!(
                is_agreed && (client < 10 || ends[0].is_some()),
                "seed {seed}, client {client}: {ends:?}"
            );
        }
    }
}

#[test]
fn an_order_that_was_held_up_does_not_undo_a_later_one() {
    let mut fleet = fleet(limiter("5/minute", Algorithm::FixedWindow, Mode::Eventual), 2);
    let block = |fleet: &mut RedisFleet, node, client| {
        fleet.run(node, async move |host| {
            _ = host.verbs(0).block(&key_of(client), HOUR, host.uptime()).await
        });
    };
    block(&mut fleet, 1, 0);
    fleet.wait(SECOND);
    fleet.partition(1, fleet.now() + 60 * SECOND);
    block(&mut fleet, 0, 0);
    fleet.run(0, async |host| _ = host.verbs(0).reset(&key_of(1), host.uptime()).await);
    fleet.wait(10 * SECOND);
    fleet.reset(1);
    block(&mut fleet, 1, 1);
    fleet.wait(60 * SECOND);
    assert!(
        (0..2)
            .all(|node| fleet.block_ends(node, 0).is_none() && fleet.block_ends(node, 1).is_some())
    );
}

#[test]
fn a_ban_outlasts_an_earlier_reset_that_was_held_up_with_it() {
    let mut fleet = fleet(limiter("5/minute", Algorithm::FixedWindow, Mode::Eventual), 2);
    fleet.ban(1, 0);
    fleet.partition(1, fleet.now() + 60 * SECOND);
    fleet.run(0, async |host| _ = host.verbs(0).reset(&key_of(0), host.uptime()).await);
    fleet.wait(10 * SECOND);
    fleet.ban(0, 0);
    fleet.wait(60 * SECOND);
    assert!((0..2).all(|node| fleet.block_ends(node, 0).is_some()));
}

#[test]
fn a_strict_charge_whose_answer_crosses_an_edge_is_refunded_in_its_own_window() {
    let mut fleet = fleet(limiter("1000/minute", Algorithm::FixedWindow, Mode::Strict), 1);
    fleet.run_until(fleet.now() + 60 * SECOND - ROUND_TRIP / 2);
    fleet.run(0, async |host| {
        let (verbs, key) = (host.verbs(0), key_of(0));
        let check = async |cost| {
            let mut request = Request::new(&key, cost, Intent::Check);
            (verbs.decide(&mut request, host.uptime() + SECOND).await.allowed, request.receipts)
        };
        let (first, second) = (check(900).await, check(1000).await);
        verbs.refund(&key, 900, Some(&first.1[..1])).unwrap();
        assert_eq!([first.0, second.0, check(1).await.0], [true, true, false]);
    });
    fleet.wait(SECOND);
    assert_eq!(fleet.waiting_checks(), 0);
}
