//! The verbs that are waiting for the node to make progress.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use super::messages::MemberId;
use crate::base::clock::Micros;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// A reply, or the start of an outage.
    Progress,
    /// The end of a limiter's lease ask with this number.
    Lease(MemberId, u64),
}

#[derive(Default)]
pub(super) struct Waiters {
    by_topic: BTreeMap<(Topic, u64), (Micros, Waker)>,
    deadlines: BTreeSet<(Micros, Topic, u64)>,
    added: u64,
    woken: Vec<Waker>,
}

impl Waiters {
    pub(super) fn add(&mut self, topic: Topic, deadline: Micros, waker: Waker) {
        self.added += 1;
        self.by_topic.insert((topic, self.added), (deadline, waker));
        self.deadlines.insert((deadline, topic, self.added));
    }

    pub(super) fn wake(&mut self, topic: Topic) {
        while let Some((&(_, number), &(deadline, _))) =
            self.by_topic.range((topic, 0)..=(topic, u64::MAX)).next()
        {
            self.release((deadline, topic, number));
        }
    }

    fn release(&mut self, waiter @ (_, topic, number): (Micros, Topic, u64)) {
        self.deadlines.remove(&waiter);
        self.woken.extend(self.by_topic.remove(&(topic, number)).map(|(_, waker)| waker));
    }

    /// The wakers whose topic has had news or whose deadline has passed. Waking runs the caller's
    /// code, so the driver does it after unlocking the node.
    pub(super) fn take_due(&mut self, now: Micros) -> Vec<Waker> {
        while let Some(&waiter) = self.deadlines.first().filter(|it| it.0 <= now) {
            self.release(waiter);
        }
        std::mem::take(&mut self.woken)
    }

    pub(super) fn wake_at(&self) -> Option<Micros> {
        self.deadlines.first().map(|(deadline, ..)| *deadline)
    }
}
