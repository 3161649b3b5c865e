//! A host's journal, while one leader takes over from another.
//!
//! A process that dies is a thread that never runs again. So what holds before a thread is joined,
//! wherever loom has left it, holds if its process is killed at that instruction.

use std::sync::Arc;

use super::{Node, explore};
use crate::Algorithm::{self, FixedWindow, SlidingWindow, TokenBucket};
use crate::base::digest::Digest;
use crate::limit::state::{Taken, Unsent, Usage};
use crate::local::journal::{CellId, CellView, ChangeKind, Journal, JournalRecord, Label};

/// A table that is led under term 1, and whose one key has this much unsent.
fn host(algorithm: Algorithm, unsent: u64) -> Node {
    let mut node = Node::synced("100/minute", algorithm, 1);
    Arc::get_mut(&mut node.table).unwrap().add_journal();
    node.table.take_over(1);
    (0..unsent).for_each(|_| assert!(node.allow("k")));
    node
}

impl Node {
    fn journal(&self) -> &Journal {
        self.table.journal().unwrap()
    }

    fn take_under(&self, term: u64) {
        self.table.take_into_journal(0, term);
    }

    fn succeed(&self, term: u64) {
        self.table.take_over(term);
        self.take_under(term);
    }

    /// The cost in the journal, and that in the slot.
    fn costs(&self) -> (u64, u64) {
        let cost = |found: &CellView| {
            let Unsent { cost, usage } = found.record.taken.unsent;
            cost + if self.table.is_bucket() { 0 } else { usage.extra }
        };
        (self.journal().all().iter().map(cost).sum(), self.table.unsent_at(0))
    }
}

/// A refund whose key and cost are both `number`, so that a torn record shows.
fn refund(number: u64) -> JournalRecord {
    let unsent = Unsent { cost: number, usage: Usage::default() };
    let taken = Taken { digest: Digest(number.into()), unsent, own: None };
    JournalRecord { kind: ChangeKind::Refund, slot: 0, taken, made_at: 0 }
}

fn number_of(found: &CellView) -> u64 {
    let Taken { digest, unsent, .. } = found.record.taken;
    assert_eq!(digest, Digest(unsent.cost.into()), "the record is torn");
    unsent.cost
}

fn label(series: u64) -> Label {
    Label { series, shard: None, sequence: 1 }
}

#[test]
fn a_take_leaves_later_checks_and_misses_no_refund() {
    for algorithm in [TokenBucket, FixedWindow] {
        explore(3, move || {
            let node = host(algorithm, 2);
            let taker = node.spawn(|node| node.take_under(1));
            let owed_back = node.table.refund(b"k", 1, None);
            assert!(node.allow("k") && node.allow("k"));
            taker.join().unwrap();
            let (taken, left) = node.costs();
            assert_eq!(taken + left - owed_back, 3);
        });
    }
}

#[test]
fn a_taker_may_die_or_stop_at_any_step() {
    for algorithm in [TokenBucket, FixedWindow] {
        explore(2, move || {
            let node = host(algorithm, 1);
            let deposed = node.spawn(|node| node.take_under(1));
            assert!(node.allow("k"));
            node.succeed(2);
            assert_eq!(node.costs(), (2, 0));
            deposed.join().unwrap();
            assert_eq!(node.costs(), (2, 0));
        });
    }
}

/// After two takes the slot's flag is as the deposed taker found it.
#[test]
fn a_deposed_taker_takes_nothing_from_a_new_leader() {
    explore(2, || {
        let node = host(FixedWindow, 1);
        let deposed = node.spawn(|node| node.take_under(1));
        node.succeed(2);
        assert!(node.allow("k"));
        node.take_under(2);
        assert!(node.allow("k"));
        deposed.join().unwrap();
        assert_eq!(node.costs(), (2, 1));
    });
}

#[test]
fn a_take_that_a_refund_has_spoilt_is_ended_one_way() {
    explore(3, || {
        let node = host(FixedWindow, 1);
        let (found, flag) = node.table.begin_take(0).unwrap().1.unwrap();
        assert_eq!(node.table.refund(b"k", 1, None), 0);
        let deposed = node.spawn(move |node| node.table.finish_take(&found, flag, 1, false));
        assert!(node.allow("k"));
        node.succeed(2);
        deposed.join().unwrap();
        assert_eq!(node.costs(), (1, 0));
    });
}

#[test]
fn a_takeover_in_a_later_window_keeps_cost_in_its_own() {
    for windows in [1, 2] {
        explore(2, move || {
            let node = host(SlidingWindow, 1);
            let deposed = node.spawn(|node| node.take_under(1));
            assert!(node.allow("k"));
            node.advance(60 * windows);
            assert!(node.allow("k"));
            node.succeed(2);
            deposed.join().unwrap();
            let now = node.table.clock.unix(node.table.clock.now());
            let unsent = node.journal().all().into_iter().map(|found| found.record.taken.unsent);
            assert_eq!(unsent.filter(|it| it.usage.at >= now).map(|it| it.cost).sum::<u64>(), 1);
            // After two windows, what was not taken in time has lapsed.
            assert!(windows == 2 || node.costs() == (3, 0));
        });
    }
}

#[test]
fn the_latest_of_three_leaders_has_all_the_cost() {
    explore(1, || {
        let node = host(FixedWindow, 1);
        let first = node.spawn(|node| node.take_under(1));
        let second = node.spawn(|node| node.succeed(2));
        node.succeed(3);
        first.join().unwrap();
        second.join().unwrap();
        assert!(node.journal().is_led_under(3));
        assert_eq!(node.costs(), (1, 0));
    });
}

#[test]
fn one_of_two_leaders_claims_a_cell() {
    explore(3, || {
        let node = host(FixedWindow, 0);
        let cell = node.journal().post(&refund(1)).unwrap();
        let other = node.spawn(move |node| node.journal().claim(cell, label(1)));
        let is_own = node.journal().claim(cell, label(2));
        assert_ne!(is_own, other.join().unwrap());
        assert_eq!(node.journal().all()[0].label, Some(label(if is_own { 2 } else { 1 })));
    });
}

/// Runs `late` against a leader that frees a cell and uses it again.
fn race_with_reuse(preemptions: usize, late: fn(&Journal, CellId)) {
    explore(preemptions, move || {
        let node = host(FixedWindow, 0);
        let (journal, cell) = (node.journal(), node.journal().post(&refund(1)).unwrap());
        assert!(journal.claim(cell, label(2)));
        let deposed = node.spawn(move |node| late(node.journal(), cell));
        journal.free(cell, label(2));
        assert_eq!(journal.post(&refund(2)).unwrap().index, cell.index);
        deposed.join().unwrap();
    });
}

#[test]
fn a_late_claim_misses_the_next_use_of_its_cell() {
    race_with_reuse(3, |journal, cell| assert!(!journal.claim(cell, label(1))));
}

/// Stale loads alone give every mix of the two records.
#[test]
fn a_cell_that_changes_hands_is_not_read_torn() {
    race_with_reuse(0, |journal, _| journal.all().iter().for_each(|found| _ = number_of(found)));
}

#[test]
fn each_post_is_taken_once() {
    explore(2, || {
        let node = host(FixedWindow, 0);
        let posters = [1, 2].map(|it| node.spawn(move |node| node.journal().post(&refund(it))));
        let (mut seen, mut numbers) = (0, Vec::new());
        // As a ledger does.
        let mut adopt = || {
            let posts = node.journal().posts();
            if std::mem::replace(&mut seen, posts) != posts {
                numbers.extend(node.journal().take_posts().iter().map(number_of));
            }
        };
        let [first, second] = posters;
        first.join().unwrap();
        adopt();
        second.join().unwrap();
        adopt();
        numbers.sort_unstable();
        assert_eq!(numbers, [1, 2]);
    });
}
