//! Spending leased credit against its return and its renewal.

use std::sync::Arc;

use super::{Node, explore, start};
use crate::Algorithm::TokenBucket;
use crate::base::digest::Digest;
use crate::limit::state::Usage;
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::store::redis::protocol::{Ask, AskReply, LeaseStep, Leases};

fn grant(credit: u32) -> AskReply {
    AskReply {
        fits: true,
        fits_but_for_credit: false,
        kept: true,
        granted: credit,
        usages: vec![Usage::default()],
    }
}

fn lease(leases: &Leases, key: &str, credit: u32) {
    let request = Request::new(key.as_bytes(), 1, Intent::Check);
    let LeaseStep::Ask(index, ask) = leases.begin(&request, None, Digest::of(key.as_bytes()))
    else {
        panic!("no other ask is out");
    };
    leases.finish(index, &ask, Some(&grant(credit)), false);
}

/// A node with one slot left to compete for, and this much credit for the key `k`.
fn holding(credit: u32) -> Arc<Leases> {
    let node = Node::new("100/minute", TokenBucket, 1, Some(true));
    assert!(node.allow("first"));
    let leases = Leases::new(node.table, Default::default());
    lease(&leases, "k", credit);
    Arc::new(leases)
}

/// Returns how many of the tries were admitted.
fn spend(leases: &Leases, key: &str, tries: usize) -> u32 {
    let check = Request::new(key.as_bytes(), 1, Intent::Check).check(0, &leases.table);
    let decide = |_| check.decide_from_credit(key.as_bytes(), Intent::Check);
    (0..tries).filter_map(decide).filter(|(decision, _)| decision.allowed).count() as u32
}

fn spender(leases: &Arc<Leases>, tries: usize) -> loom::thread::JoinHandle<u32> {
    let leases = leases.clone();
    start(move || spend(&leases, "k", tries))
}

/// Returns what went back.
fn close(leases: &Leases) -> u32 {
    leases.poll(true).iter().map(|(_, ask)| ask.lease.unwrap().give_back).sum()
}

/// Spends until the node wants more, and returns its ask, with one unit left of four.
fn renewing() -> (Arc<Leases>, usize, Ask) {
    let leases = holding(4);
    assert_eq!(spend(&leases, "k", 3), 3);
    let (index, ask) = leases.poll(false).pop().unwrap();
    assert_eq!(ask.lease.unwrap().keep, 1);
    (leases, index, ask)
}

#[test]
fn each_unit_is_spent_or_given_back_and_never_both() {
    explore(2, || {
        let leases = holding(2);
        let spenders = [spender(&leases, 2), spender(&leases, 1)];
        let given_back = close(&leases);
        let spent: u32 = spenders.map(|spender| spender.join().unwrap()).iter().sum();
        assert_eq!(spent + given_back, 2);
    });
}

#[test]
fn a_renewal_neither_revives_spent_credit_nor_loses_any() {
    explore(3, || {
        let (leases, index, ask) = renewing();
        let (spender, renewed) = (spender(&leases, 2), leases.clone());
        start(move || renewed.finish(index, &ask, Some(&grant(5)), false)).join().unwrap();
        assert_eq!(spender.join().unwrap() + close(&leases), 1 + 5);
    });
}

#[test]
fn a_refund_into_credit_is_not_lost_to_a_spender() {
    explore(3, || {
        let leases = holding(8);
        assert_eq!(spend(&leases, "k", 2), 2);
        let spender = spender(&leases, 2);
        assert_eq!(leases.refund(b"k", 1, 0), 0);
        assert_eq!(spender.join().unwrap() + close(&leases), 8 - 2 + 1);
    });
}

#[test]
fn an_evicted_key_cannot_spend_the_credit_of_the_next_in_its_slot() {
    explore(2, || {
        let leases = holding(1);
        let spender = spender(&leases, 1);
        lease(&leases, "next", 3);
        assert!(spender.join().unwrap() <= 1);
        // Its check may have evicted the next key in turn, whose credit then goes back.
        assert!(spend(&leases, "next", 4) + close(&leases) >= 3);
    });
}
