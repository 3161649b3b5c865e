//! Blocks against checks, against each other, and against the summary that is worked out afresh.

use std::sync::Arc;

use super::{Node, explore, start};
use crate::base::clock::SECOND;
use crate::base::digest::Digest;
use crate::base::network::Network;
use crate::limit::control::{Action, Cause, EVERY_KEY, Effect, Sample};
use crate::limit::options::Algorithm::FixedWindow;
use crate::local::rate_set::RateSet;

#[derive(Clone)]
struct Limiter(RateSet);

impl Limiter {
    fn over(node: &Node) -> Self {
        Self(RateSet::over(Arc::new([node.table.clone()]), None).unwrap())
    }

    fn order(&self, action: Action, key: &str, seconds: u64) {
        let (controls, block) = (&self.0.controls, Effect::Block(Cause::Application));
        let subject = controls.side().subject(key.as_bytes());
        controls.apply(&action.of(subject, block, seconds * SECOND)).unwrap();
    }

    fn order_network(&self, action: Action, text: &str, seconds: u64) {
        let Network { address, bits } = Network::of_key(text.as_bytes()).unwrap();
        let block = Effect::Network { bits, is_exempt: false };
        self.0.controls.apply(&action.of(Digest(address), block, seconds * SECOND)).unwrap();
    }

    fn ban(&self, key: &str) {
        let table = &self.0.tables[0];
        self.0.controls.ban(table, key.as_bytes(), table.fingerprint(key.as_bytes()), 60 * SECOND);
    }

    /// In seconds, as a check finds it.
    fn blocked_for(&self, key: &str) -> u64 {
        let (controls, table, key) = (&self.0.controls, &self.0.tables[0], key.as_bytes());
        let ruling =
            controls.may_apply().then(|| controls.ruling(table, key, table.fingerprint(key)));
        ruling.flatten().map_or(0, |ruling| ruling.blocked_for() / SECOND)
    }

    fn beside(&self, theirs: impl FnOnce(&Self) + Send + 'static, own: impl FnOnce(&Self)) {
        let other = self.clone();
        let thread = start(move || theirs(&other));
        own(self);
        thread.join().unwrap();
    }
}

#[test]
fn lifting_one_block_never_hides_another_that_is_being_made() {
    explore(2, || {
        let limiter = Limiter::over(&Node::alone("5/minute", FixedWindow, 4));
        limiter.order(Action::Extend, "a", 60);
        limiter.beside(|it| it.order(Action::Extend, "b", 30), |it| it.order(Action::Lift, "a", 0));
        assert_eq!([limiter.blocked_for("a"), limiter.blocked_for("b")], [0, 30]);
    });
}

#[test]
fn a_check_that_finds_all_blocks_over_never_hides_a_new_one() {
    explore(2, || {
        let node = Node::alone("5/minute", FixedWindow, 4);
        let limiter = Limiter::over(&node);
        limiter.order(Action::Extend, "a", 1);
        node.advance(10);
        limiter.beside(
            |it| it.order(Action::Extend, "b", 40),
            |it| assert_eq!(it.blocked_for("a"), 0),
        );
        assert_eq!(limiter.blocked_for("b"), 30);
    });
}

#[test]
fn of_two_blocks_of_a_new_key_the_later_end_stands() {
    explore(1, || {
        let limiter = Limiter::over(&Node::alone("5/minute", FixedWindow, 4));
        limiter
            .beside(|it| it.order(Action::Extend, "a", 30), |it| it.order(Action::Extend, "a", 60));
        assert_eq!(limiter.blocked_for("a"), 60);
    });
}

#[test]
fn a_ban_is_collected_or_else_wakes_the_collector() {
    explore(2, || {
        let limiter = Limiter::over(&Node::synced("5/minute", FixedWindow, 4));
        let mut collected = 0;
        let mut collect = |it: &Limiter| {
            it.0.controls.notify.arm();
            it.0.controls.drain_bans(|_| collected += 1);
        };
        limiter.beside(|it| it.ban("a"), &mut collect);
        if limiter.0.controls.notify.has_woken() {
            collect(&limiter);
        }
        assert_eq!(collected, 1);
    });
}

#[test]
fn lifting_a_block_never_hides_a_network_that_is_being_blocked() {
    explore(1, || {
        let limiter = Limiter::over(&Node::alone("5/minute", FixedWindow, 4));
        limiter.order(Action::Extend, "a", 60);
        limiter.beside(
            |it| it.order_network(Action::Extend, "192.0.2.0/24", 30),
            |it| it.order(Action::Lift, "a", 0),
        );
        assert_eq!(limiter.blocked_for("192.0.2.1"), 30);
    });
}

#[test]
fn a_check_that_finds_sampling_over_never_hides_that_it_has_begun_again() {
    explore(2, || {
        let node = Node::alone("5/minute", FixedWindow, 4);
        let limiter = Limiter::over(&node);
        let sample = |it: &Limiter, seconds: u64| {
            let order =
                Action::Replace.of(EVERY_KEY, Effect::Sample(Sample::Admissions), seconds * SECOND);
            it.0.controls.apply(&order).unwrap();
        };
        sample(&limiter, 1);
        node.advance(10);
        limiter
            .beside(move |it| sample(it, 60), |it| _ = it.0.controls.goes_on_sampling(10 * SECOND));
        assert!(limiter.0.controls.samples_admissions());
    });
}

#[test]
fn two_refusals_at_once_take_one_step_of_a_growing_ban() {
    explore(2, || {
        let node = Node::alone("5/minute", FixedWindow, 4);
        let limiter = Limiter::over(&node);
        let ban = |it: &Limiter| {
            let (table, steps) = (&it.0.tables[0], [1, 60, 600].map(|seconds| seconds * SECOND));
            it.0.controls.ban_in_steps(table, b"a", table.fingerprint(b"a"), &steps) / SECOND
        };
        assert_eq!(ban(&limiter), 1);
        node.advance(10);
        let second = move |it: &Limiter| assert_eq!(ban(it), 60);
        limiter.beside(second, second);
        let controls = &limiter.0.controls;
        let history = controls.get(controls.side().subject(b"a"), &Effect::NO_BANS);
        assert_eq!(history.effect, Effect::Bans { count: 2, length: 60 * SECOND });
    });
}
