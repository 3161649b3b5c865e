//! The gossip protocol, as a state machine with no socket, thread, clock or randomness of its own.
//!
//! A driver makes a [`GossipNode`], attaches limiters, and then:
//! - gives each datagram to [`GossipNode::handle_packet`];
//! - calls [`GossipNode::handle_timeout`] at [`GossipNode::poll_timeout`], and when a limiter's bell rings (a
//!   call at any other time is harmless);
//! - after each of those, empties [`GossipNode::poll_transmit`] and [`GossipNode::poll_notice`].
//!
//! `now` is a steady clock in microseconds that started at the Unix time. It runs the timers, and
//! is compared with the peers' only to warn of skew. Windows follow each table's own clock.

mod book;
mod fleet;
mod ledger;
mod limiters;
mod pace;
mod post;
mod pulls;
mod roster;
mod spans;
mod swim;
mod tally;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::BTreeMap;
use std::net::SocketAddr;

pub(crate) use fleet::{FIRST_ANSWER, Seeds};
pub(crate) use post::Notice;
pub(crate) use wire::{MAX_PACKET, Secret};

use crate::base::clock::{MILLISECOND, Micros, SECOND};
use fleet::Fleet;
use limiters::Attached;
use pace::Budget;
use post::Post;
use tally::Tally;
use wire::{Channel, Message};

/// An early send costs this for each peer, which holds them to 4,000 packets a second.
const EARLY_COST: Micros = 250;
const EARLY_BURST: Micros = 25 * MILLISECOND;

pub(crate) type LimiterId = u64;

#[derive(Clone)]
pub(crate) struct GossipConfig {
    pub secret: Secret,
    /// Whether a key that nears its limit is sent before the interval is up.
    pub early_sends: bool,
}

pub(crate) struct GossipNode {
    config: GossipConfig,
    fleet: Fleet,
    limiters: BTreeMap<LimiterId, Attached>,
    tallies: BTreeMap<Channel, Tally>,
    last_id: LimiterId,
    early: Budget,
    /// Whether urgent keys may be waiting with no bell to announce them.
    owes_early_look: bool,
    next_second: Micros,
    seconds: u64,
    dice: fastrand::Rng,
}

impl GossipNode {
    /// The seed decides the node's id, so it must differ for each node and at each start.
    pub(crate) fn new(now: Micros, config: GossipConfig, seed: u64) -> Self {
        let mut dice = fastrand::Rng::with_seed(seed);
        let post = Post::new(dice.u64(1..), config.secret.clone(), now);
        Self {
            config,
            fleet: Fleet::new(post, dice.fork()),
            limiters: BTreeMap::new(),
            tallies: BTreeMap::new(),
            last_id: 0,
            early: Budget::new(EARLY_BURST),
            owes_early_look: true,
            next_second: now + SECOND,
            seconds: 0,
            dice,
        }
    }

    /// Starts again as a new node with the same limiters and no seeds, after a fault has left the
    /// state in doubt. What the peers had confirmed comes back from them.
    pub(crate) fn restart(&mut self, now: Micros) {
        let seed = self.dice.u64(..);
        let former = std::mem::replace(self, Self::new(now, self.config.clone(), seed));
        self.last_id = former.last_id;
        for (id, limiter) in former.limiters {
            for (channel, table) in limiter.channels.iter().zip(limiter.rate_set.tables.iter()) {
                let lost = former.tallies.get(channel).map_or(0, Tally::unconfirmed_cost);
                table.add_dropped(lost);
            }
            self.seat(id, limiter);
        }
    }

    fn now(&self) -> Micros {
        self.fleet.post.now
    }

    fn set_time(&mut self, now: Micros) {
        self.fleet.post.now = self.now().max(now);
    }

    pub(crate) fn handle_seeds(&mut self, now: Micros, seeds: Seeds) {
        self.set_time(now);
        self.fleet.set_seeds(seeds);
        self.follow_fleet();
    }

    pub(crate) fn handle_packet(&mut self, now: Micros, from: SocketAddr, packet: &[u8]) {
        self.set_time(now);
        let for_tally = self.fleet.handle_packet(from, packet);
        self.follow_fleet();
        let Some((peer, channel, exchange)) = for_tally else { return };
        if let Some(tally) = self.tallies.get_mut(&channel) {
            tally.handle(peer, exchange, &mut self.fleet.post);
            self.owes_early_look |= tally.book.hurried;
        } else if let Some(answer) = Tally::decline(&exchange) {
            self.fleet.post.send(peer, &Message::Tally(channel, answer));
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Micros) {
        self.set_time(now);
        let now = self.now();
        self.fleet.handle_timeout();
        self.follow_fleet();
        if self.next_second <= now {
            (self.next_second, self.seconds) = (now + SECOND, self.seconds + 1);
            self.tallies.values_mut().for_each(|tally| tally.book.tidy(self.seconds));
        }
        self.start_rounds(now);
        let looks_early = self.config.early_sends && self.early.ready_at() <= now;
        self.owes_early_look = !looks_early;
        for tally in self.tallies.values_mut() {
            if looks_early && tally.book.gather_urgent() {
                self.early.spend(now, EARLY_COST * tally.peers().max(1) as u64);
            }
            tally.book.step();
            tally.push(&mut self.fleet.post, &mut self.dice);
            tally.handle_timeout(&mut self.fleet.post);
            self.owes_early_look |= tally.book.hurried;
        }
    }

    fn start_rounds(&mut self, now: Micros) {
        for (&id, limiter) in self.limiters.iter_mut().filter(|(_, it)| it.next_round <= now) {
            limiter.next_round += limiter.interval;
            if limiter.next_round <= now {
                limiter.next_round = now + limiter.interval;
            }
            let audits = limiter.next_audit <= now;
            if audits {
                limiter.next_audit = now + SECOND;
            }
            for channel in &limiter.channels {
                let Some(tally) = self.tallies.get_mut(channel) else { continue };
                tally.book.gather(id);
                if audits {
                    tally.audit(&mut self.dice);
                }
            }
        }
    }

    fn follow_fleet(&mut self) {
        if !std::mem::take(&mut self.fleet.changed) {
            return;
        }
        let knows_everyone = self.fleet.is_connected() && self.fleet.stranger().is_none();
        for tally in self.tallies.values_mut() {
            let peers = self.fleet.sharing(tally.name).map(|(peer, _)| peer).collect();
            tally.set_peers(&peers, knows_everyone, &mut self.fleet.post);
        }
        for limiter in self.limiters.values() {
            let nodes = 1 + self.fleet.sharing(limiter.name).count() as u32;
            limiter.rate_set.tables[0].signals().set_nodes(nodes);
        }
        // A new limiter's bell has yet to be armed.
        self.owes_early_look = true;
    }

    /// Says goodbye, so that the peers need not wait to find the node dead.
    pub(crate) fn leave(&mut self, now: Micros) {
        self.set_time(now);
        self.fleet.leave();
    }

    /// When `handle_timeout` is next due. It may be in the past.
    pub(crate) fn poll_timeout(&self) -> Micros {
        let early =
            (self.config.early_sends && self.owes_early_look).then(|| self.early.ready_at());
        (self.tallies.values().map(|tally| tally.poll_timeout(self.now())))
            .chain(self.limiters.values().map(|limiter| limiter.next_round))
            .chain(early)
            .fold(self.fleet.poll_timeout().min(self.next_second), Micros::min)
    }

    pub(crate) fn poll_transmit(&mut self) -> Option<(SocketAddr, Vec<u8>)> {
        self.fleet.post.outgoing.pop_front()
    }

    pub(crate) fn poll_notice(&mut self) -> Option<Notice> {
        self.fleet.post.notices.pop_front()
    }
}
