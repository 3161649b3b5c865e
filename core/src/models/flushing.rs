//! Checks against the sync thread.

use super::{Node, explore};
use crate::Algorithm::{FixedWindow, TokenBucket};
use crate::base::digest::Digest;
use crate::limit::state::Taken;
use crate::local::exchange::Dirty;

/// The cost taken from the dirty slots of one kind, by digest.
fn collect(node: &Node, kind: Dirty) -> Vec<(Digest, u64)> {
    let mut taken = Vec::new();
    node.table.drain(kind, |slot| {
        let Some(Taken { digest, unsent, .. }) = node.table.take(slot) else { return };
        let earlier_window = if node.table.is_bucket() { 0 } else { unsent.usage.extra };
        taken.push((digest, unsent.cost + earlier_window));
    });
    taken
}

fn flush(node: &Node) -> Vec<(Digest, u64)> {
    collect(node, Dirty::Changed)
}

fn total(taken: &[(Digest, u64)], key: &str) -> u64 {
    let digest = Digest::of(key.as_bytes());
    taken.iter().filter(|(of, _)| *of == digest).map(|(_, cost)| cost).sum()
}

#[test]
fn each_admission_is_flushed_once() {
    for algorithm in [TokenBucket, FixedWindow] {
        explore(3, move || {
            let node = Node::synced("100/minute", algorithm, 1);
            assert!(node.allow("k"));
            let checker = node.spawn(|node| node.allow("k") && node.allow("k"));
            let mut taken = node.spawn(flush).join().unwrap();
            assert!(checker.join().unwrap());
            taken.extend(flush(&node));
            assert_eq!(total(&taken, "k"), 3);
        });
    }
}

#[test]
fn a_dirty_bit_left_on_a_flushed_key_hides_no_admission() {
    explore(3, || {
        let node = Node::synced("100/minute", FixedWindow, 1);
        assert!(node.allow("k"));
        let early = node.table.take(0).unwrap().unsent;
        let checker = node.spawn(|node| node.allow("k"));
        let mut taken = flush(&node);
        assert!(checker.join().unwrap());
        taken.extend(flush(&node));
        assert_eq!((early.cost, total(&taken, "k")), (1, 1));
    });
}

#[test]
fn each_admission_is_flushed_once_across_a_turn_of_the_window() {
    explore(3, || {
        let node = Node::synced("100/minute", FixedWindow, 1);
        assert!(node.allow("k"));
        let checker = node.spawn(|node| {
            node.advance(60);
            node.allow("k")
        });
        let mut taken = flush(&node);
        assert!(checker.join().unwrap());
        taken.extend(flush(&node));
        assert_eq!(total(&taken, "k"), 2);
    });
}

#[test]
fn a_flush_across_slot_reuse_gives_each_key_its_own_count() {
    explore(3, || {
        let node = Node::synced("100/minute", FixedWindow, 1);
        assert!(node.allow("first") && node.allow("old") && node.allow("old"));
        let checker = node.spawn(|node| node.allow("new"));
        let mut taken = flush(&node);
        assert!(checker.join().unwrap());
        taken.extend(flush(&node));
        let dropped = node.table.dropped();
        assert_eq!((total(&taken, "old") + dropped, total(&taken, "new")), (2, 1));
    });
}

/// loom reports a deadlock if the sync thread stays parked with an urgent count unsent.
#[test]
fn no_wake_up_is_lost() {
    explore(3, || {
        // A limit this small makes every admission urgent.
        let node = Node::synced("3/minute", FixedWindow, 1);
        let notify = &node.table.signals().notify;
        notify.set_thread(loom::thread::current());
        assert!(node.allow("k"));
        // Never joined: loom would let the join use up the thread's wake-up.
        node.spawn(|node| assert!(node.allow("k") && node.allow("k")));
        let mut sent = 0;
        loop {
            notify.arm();
            sent += total(&collect(&node, Dirty::Urgent), "k");
            if sent == 3 {
                break;
            }
            loom::thread::park();
        }
    });
}
