//! Inserts against each other, evictions, growth and checks. With `max_keys` 1, the first key has
//! the one protected slot and the rest compete for the second.

use super::{Node, explore};
use crate::Algorithm::FixedWindow;
use crate::local::outcome::Intent;

/// Two threads bring a key that has room for one request.
fn race_to_insert(node: &Node, key: &'static str) {
    let other = node.spawn(move |node| node.allow(key));
    let (mine, theirs) = (node.allow(key), other.join().unwrap());
    assert!(mine != theirs, "exactly one is admitted");
    assert_eq!(node.remaining(key), 0);
}

#[test]
fn two_inserts_of_a_key_make_one_entry() {
    explore(1, || race_to_insert(&Node::alone("1/minute", FixedWindow, 4), "new"));
}

#[test]
fn two_inserts_of_a_key_make_one_entry_across_an_eviction() {
    explore(1, || {
        let node = Node::alone("1/minute", FixedWindow, 1);
        assert!(node.allow("first") && node.allow("old"));
        race_to_insert(&node, "new");
        assert_eq!(node.table.evictions(), 1);
    });
}

#[test]
fn two_inserts_of_a_key_make_one_entry_across_growth() {
    // Under loom the third slot starts a larger index.
    for earlier in [&["a"][..], &["a", "b"]] {
        explore(1, move || {
            let node = Node::alone("1/minute", FixedWindow, 8);
            assert!(earlier.iter().all(|key| node.allow(key)));
            race_to_insert(&node, "new");
            assert!(earlier.iter().all(|key| node.remaining(key) == 0));
        });
    }
}

#[test]
fn two_inserts_of_the_last_key_that_fits_evict_nothing() {
    explore(1, || {
        let node = Node::alone("1/minute", FixedWindow, 2);
        assert!(node.allow("old"));
        race_to_insert(&node, "new");
        assert_eq!((node.remaining("old"), node.table.evictions()), (0, 0));
    });
}

#[test]
fn a_check_never_charges_the_key_that_took_its_slot() {
    explore(3, || {
        // Both keys reach the same state, so only the generation tells them apart.
        let node = Node::alone("5/minute", FixedWindow, 1);
        assert!(node.allow("first") && node.allow("old"));
        let checker = node.spawn(|node| node.attempt("old"));
        assert!(node.allow("new") && checker.join().unwrap() != Some(false));
        assert_eq!(node.remaining("new"), 4, "it was charged for the other key");
    });
}

#[test]
fn a_check_whose_key_is_evicted_brings_it_back() {
    explore(1, || {
        let node = Node::alone("5/minute", FixedWindow, 1);
        assert!(node.allow("first") && node.allow("old"));
        let checker = node.spawn(|node| node.allow("old"));
        assert!(node.allow("new") && checker.join().unwrap());
        let left = [node.remaining("old"), node.remaining("new")];
        assert!(left[0] >= 3 && left[1] >= 4 && left != [5, 5], "{left:?}");
    });
}

#[test]
fn a_check_of_a_key_that_is_being_established_counts() {
    explore(1, || {
        // Two slots compete, and the last is reviewed first.
        let node = Node::alone("5/minute", FixedWindow, 16);
        let check_protected = || assert!((0..16).all(|key| node.allow(&key.to_string())));
        check_protected();
        assert!(node.allow("gone") && node.allow("old"));
        node.advance(60);
        check_protected();
        assert!(node.allow("old"));
        let checker = node.spawn(|node| node.allow("old"));
        assert!(node.decide("new", 3, Intent::Check).allowed && checker.join().unwrap());
        assert!(node.allow("newer"));
        assert_eq!(node.remaining("old"), 3);
    });
}
