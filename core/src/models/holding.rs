//! Permits: taking and giving back, waiting, and freeing those of the dead.

use std::sync::Arc;
use std::task::{Context, Waker};

use super::{explore, start};
use crate::api::wait_queue::WaitQueues;
use crate::base::atomic::fence_after_swap;
use crate::base::clock::{Clock, ManualClock};
use crate::local::holders::Holders;
use crate::local::shares::{LiveProcesses, PermitRequest, Shares};

const KEY: u64 = 0x1234_5678_9abc_def0;
const OTHER: u64 = 0x0fed_cba9_8765_4321;
const DEAD: u64 = 9;

fn clock() -> Clock {
    Clock::new(Some(ManualClock::new()))
}

fn holders(max_keys: usize) -> Arc<Holders> {
    Arc::new(Holders::private(max_keys, clock()).unwrap())
}

#[test]
fn two_takers_of_a_new_keys_one_permit_get_one() {
    explore(1, || {
        let table = holders(4);
        let theirs = table.clone();
        let other = start(move || theirs.take(KEY, 1).is_some());
        assert!(table.take(KEY, 1).is_some() != other.join().unwrap());
    });
}

#[test]
fn a_permit_is_not_lost_to_a_key_that_wants_its_slot() {
    explore(2, || {
        let table = holders(1);
        table.give_back(table.take(KEY, 1).unwrap().slot);
        let theirs = table.clone();
        let other = start(move || theirs.take(OTHER, 1).unwrap());
        let (mine, theirs) = (table.take(KEY, 1).unwrap(), other.join().unwrap());
        assert_ne!(mine.slot, theirs.slot);
        assert!(table.take(KEY, 1).is_none() && table.take(OTHER, 1).is_none());
    });
}

#[test]
fn a_waiter_sees_the_permit_or_is_called() {
    explore(3, || {
        let (table, lines) = (holders(4), Arc::new(WaitQueues::<()>::new()));
        let held = table.take(KEY, 1).unwrap();
        let (their_table, their_lines) = (table.clone(), lines.clone());
        let holder = start(move || {
            their_table.give_back(held.slot);
            fence_after_swap();
            their_lines.notify_next(KEY);
        });
        let place = lines.join(KEY);
        let is_served = table.take(KEY, 1 - place.begin_attempt(1)).is_some();
        holder.join().unwrap();
        assert!(is_served || place.poll_notified(&Context::from_waker(Waker::noop())).is_ready());
    });
}

#[test]
fn a_call_that_reaches_a_leaving_waiter_goes_on_to_the_next() {
    explore(3, || {
        let lines = Arc::new(WaitQueues::<()>::new());
        let [stalled, mut leaving, next] = [(); 3].map(|()| lines.join(KEY));
        lines.notify_next(KEY);
        let theirs = lines.clone();
        let holder = start(move || theirs.notify_next(KEY));
        leaving.leave(false);
        holder.join().unwrap();
        let context = Context::from_waker(Waker::noop());
        assert!([stalled, next].iter().all(|place| place.poll_notified(&context).is_ready()));
    });
}

fn want(owner: u64, limit: u32) -> PermitRequest {
    PermitRequest { fingerprint: KEY, owner, limit, arrived: None }
}

/// A table in which a dead process has one permit, and owners 1 and 2 have had one.
fn after_a_death() -> (Arc<Shares>, LiveProcesses) {
    let shares = Arc::new(Shares::private(8, clock()));
    shares.note_join();
    shares.take_quickly(want(DEAD, 9)).unwrap();
    (1..=2).for_each(|owner| shares.give_back(shares.take_quickly(want(owner, 9)).unwrap().0));
    (shares, LiveProcesses { joins: 1, owners: vec![1, 2] })
}

/// The key's total, which a list that is out of date leaves as it is.
fn total(shares: &Shares) -> u32 {
    let (slots, held) = shares.take(want(1, 9), &LiveProcesses::default()).unwrap();
    shares.give_back(slots);
    held - 1
}

#[test]
fn a_recount_keeps_a_permit_that_is_taken_meanwhile() {
    explore(2, || {
        let (shares, living) = after_a_death();
        let theirs = shares.clone();
        let taker = start(move || theirs.take_quickly(want(2, 9)).unwrap());
        shares.take(want(1, 9), &living).unwrap();
        taker.join().unwrap();
        assert!(total(&shares) >= 2);
        shares.sweep(&living);
        assert_eq!(total(&shares), 2);
    });
}

#[test]
fn a_recount_does_not_free_again_a_permit_that_is_given_back_meanwhile() {
    explore(2, || {
        let (shares, living) = after_a_death();
        let [(slots, _), _kept] = [(); 2].map(|()| shares.take_quickly(want(2, 9)).unwrap());
        let theirs = shares.clone();
        let holder = start(move || theirs.give_back(slots));
        shares.sweep(&living);
        holder.join().unwrap();
        assert!(total(&shares) >= 1);
        shares.sweep(&living);
        assert_eq!(total(&shares), 1);
    });
}

#[test]
fn a_process_that_joins_during_a_sweep_keeps_its_permit() {
    explore(1, || {
        let (shares, living) = after_a_death();
        let theirs = shares.clone();
        let joiner = start(move || {
            theirs.note_join();
            theirs.take_quickly(want(3, 9)).unwrap()
        });
        shares.sweep(&living);
        joiner.join().unwrap();
        shares.sweep(&LiveProcesses { joins: 2, owners: vec![1, 2, 3] });
        assert_eq!(total(&shares), 1);
    });
}
