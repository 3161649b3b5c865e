//! What all of a node's limiters share on the way to the store, so that the fleet's load there
//! stays bounded.

use std::collections::BTreeSet;

use super::backlog::Backlog;
use super::budget::Budget;
use super::channel::Channel;
use super::messages::{BULK_PARTS, Call, LedgerId};
use super::outbox::Outbox;
use crate::base::clock::{MILLISECOND, Micros};

/// The most slots that one poll looks at. Callers wait for the node while it polls.
pub(super) const SLOTS_PER_POLL: usize = 2048;

/// When a poll leaves work undone, callers get the node for this long before the next.
pub(super) const PAUSE: Micros = 100;

/// What a call costs the store, in updates.
pub(super) const UPDATES_PER_CALL: f64 = 8.0;

#[derive(Default)]
pub(super) struct Traffic {
    /// The name by which the store knows the node now.
    pub name: u64,
    pub outbox: Outbox,
    /// The node's share of the fleet's updates. Cost that may wait is sent only while some is left.
    pub share: Budget,
    pub turns: Turns,
}

/// What a ledger works with during one input.
pub(super) struct Context<'a> {
    pub backlog: &'a mut Backlog,
    pub traffic: &'a mut Traffic,
    /// How many more slots it may look at.
    pub slots_left: usize,
    pub now: Micros,
    /// The ledgers that have found a cell of theirs in a deposed leader's batch.
    pub must_inherit: BTreeSet<LedgerId>,
}

impl<'a> Context<'a> {
    pub(super) fn new(backlog: &'a mut Backlog, traffic: &'a mut Traffic, now: Micros) -> Self {
        Self { backlog, traffic, slots_left: SLOTS_PER_POLL, now, must_inherit: BTreeSet::new() }
    }
}

/// Bulk work: catching up, restoring what the fleet knew, and sending waiting cost at a close.
/// After each slice of it the node books that time with the store, which says when its next turn
/// is. So however many nodes are at it, together they take one part in [`BULK_PARTS`] of the store.
#[derive(Default)]
pub(super) struct Turns {
    channel: Channel,
    /// The store's time that has been used and not booked, by estimate.
    used: Micros,
}

impl Turns {
    const SLICE: Micros = 2 * MILLISECOND;

    pub(super) fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    pub(super) fn may_work(&self, now: Micros) -> bool {
        self.used < Self::SLICE && self.channel.is_ready(now)
    }

    pub(super) fn spend(&mut self, store_time: Micros) {
        self.used += store_time;
    }

    pub(super) fn poll(&mut self, now: Micros) -> Option<(u64, Call)> {
        if self.used < Self::SLICE || !self.channel.is_ready(now) {
            return None;
        }
        Some((self.channel.send(now), Call::Turn { used: std::mem::take(&mut self.used) }))
    }

    /// `wait` counts from when the call was sent, and is `None` if that failed.
    pub(super) fn receive(&mut self, wait: Option<Micros>, sent_at: Micros) {
        let ready_at = self.channel.next_ready().unwrap_or(0);
        self.channel.ready_at(ready_at.max(sent_at + wait.unwrap_or(BULK_PARTS * Self::SLICE)));
    }
}
