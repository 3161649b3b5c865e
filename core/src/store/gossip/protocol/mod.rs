//! The gossip protocol, as a state machine with no socket, thread, clock or randomness of its own.
//!
//! A driver makes a [`GossipNode`], attaches limiters, and then:
//! - gives each datagram to [`GossipNode::handle_packet`];
//! - calls [`GossipNode::handle_timeout`] at [`GossipNode::poll_timeout`], and when a check
//!   signals an urgent key (a call at any other time is harmless);
//! - after each of those, empties [`GossipNode::poll_transmit`] and [`GossipNode::poll_log_event`].
//!
//! `now` is a steady clock in microseconds that started at the Unix time. It runs the timers, and
//! is compared with the peers' only to warn of skew. Windows follow each table's own clock.

mod ledger;
mod limiters;
mod membership;
mod pace;
mod pulls;
mod roster;
mod shared_rate;
mod spans;
mod swim;
mod sync;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

use std::collections::BTreeMap;
use std::net::SocketAddr;

pub(crate) use membership::{FIRST_ANSWER, Seeds};
pub(crate) use transport::LogEvent;
pub(crate) use wire::{MAX_PACKET, Secret};

use crate::base::clock::{MILLISECOND, Micros, SECOND};
use limiters::AttachedLimiter;
use membership::Membership;
use pace::TimeBudget;
use shared_rate::SharedRate;
use transport::Transport;
use wire::{Message, RateId};

/// An early send takes this much of the budget for each peer, so at most 4,000 packets go each
/// second.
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
    membership: Membership,
    limiters: BTreeMap<LimiterId, AttachedLimiter>,
    shared_rates: BTreeMap<RateId, SharedRate>,
    last_id: LimiterId,
    early: TimeBudget,
    /// Whether urgent keys may be waiting that no check will signal.
    may_have_urgent: bool,
    next_second: Micros,
    seconds: u64,
    rng: fastrand::Rng,
}

impl GossipNode {
    /// The seed decides the node's id, so it must differ for each node and at each start.
    pub(crate) fn new(now: Micros, config: GossipConfig, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let transport = Transport::new(rng.u64(1..), config.secret.clone(), now);
        Self {
            config,
            membership: Membership::new(transport, rng.fork()),
            limiters: BTreeMap::new(),
            shared_rates: BTreeMap::new(),
            last_id: 0,
            early: TimeBudget::new(EARLY_BURST),
            may_have_urgent: true,
            next_second: now + SECOND,
            seconds: 0,
            rng,
        }
    }

    /// Starts again as a new node with the same limiters and no seeds, after a fault has left the
    /// state in doubt. What the peers had confirmed comes back from them.
    pub(crate) fn restart(&mut self, now: Micros) {
        let seed = self.rng.u64(..);
        let former = std::mem::replace(self, Self::new(now, self.config.clone(), seed));
        self.last_id = former.last_id;
        for (id, limiter) in former.limiters {
            for (rate_id, table) in limiter.rate_ids.iter().zip(limiter.rate_set.tables.iter()) {
                let lost = former.shared_rates.get(rate_id).map_or(0, SharedRate::unconfirmed_cost);
                table.add_dropped(lost);
            }
            self.add_limiter(id, limiter);
        }
    }

    fn now(&self) -> Micros {
        self.membership.transport.now
    }

    fn set_time(&mut self, now: Micros) {
        self.membership.transport.now = self.now().max(now);
    }

    pub(crate) fn handle_seeds(&mut self, now: Micros, seeds: Seeds) {
        self.set_time(now);
        self.membership.set_seeds(seeds);
        self.apply_membership();
    }

    pub(crate) fn handle_packet(&mut self, now: Micros, from: SocketAddr, packet: &[u8]) {
        self.set_time(now);
        let rate_message = self.membership.handle_packet(from, packet);
        self.apply_membership();
        let Some((peer, rate_id, exchange)) = rate_message else { return };
        if let Some(shared_rate) = self.shared_rates.get_mut(&rate_id) {
            shared_rate.handle(peer, exchange, &mut self.membership.transport);
            self.may_have_urgent |= shared_rate.sync.has_urgent;
        } else if let Some(answer) = SharedRate::decline(&exchange) {
            self.membership.transport.send(peer, &Message::SharedRate(rate_id, answer));
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Micros) {
        self.set_time(now);
        let now = self.now();
        self.membership.handle_timeout();
        self.apply_membership();
        if self.next_second <= now {
            (self.next_second, self.seconds) = (now + SECOND, self.seconds + 1);
            for shared_rate in self.shared_rates.values_mut() {
                shared_rate.sync.sweep_step(self.seconds);
            }
        }
        self.start_rounds(now);
        let may_send_early = self.config.early_sends && self.early.ready_at() <= now;
        self.may_have_urgent = !may_send_early;
        for shared_rate in self.shared_rates.values_mut() {
            if may_send_early && shared_rate.sync.gather_urgent() {
                self.early.spend(now, EARLY_COST * shared_rate.peers().max(1) as u64);
            }
            shared_rate.sync.step();
            shared_rate.push(&mut self.membership.transport, &mut self.rng);
            shared_rate.handle_timeout(&mut self.membership.transport);
            self.may_have_urgent |= shared_rate.sync.has_urgent;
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
            for rate_id in &limiter.rate_ids {
                let Some(shared_rate) = self.shared_rates.get_mut(rate_id) else { continue };
                shared_rate.sync.gather(id);
                if audits {
                    shared_rate.audit(&mut self.rng);
                }
            }
        }
    }

    fn apply_membership(&mut self) {
        if !std::mem::take(&mut self.membership.changed) {
            return;
        }
        let knows_everyone =
            self.membership.is_connected() && self.membership.peer_without_roster().is_none();
        for shared_rate in self.shared_rates.values_mut() {
            let peers = self.membership.sharing(shared_rate.name).map(|(peer, _)| peer).collect();
            shared_rate.set_peers(&peers, knows_everyone, &mut self.membership.transport);
        }
        for limiter in self.limiters.values() {
            let nodes = 1 + self.membership.sharing(limiter.name).count() as u32;
            limiter.rate_set.tables[0].signals().set_nodes(nodes);
        }
        // A new limiter's signal has not been armed yet.
        self.may_have_urgent = true;
    }

    /// Says goodbye, so that the peers need not wait to find the node dead.
    pub(crate) fn leave(&mut self, now: Micros) {
        self.set_time(now);
        self.membership.leave();
    }

    /// When `handle_timeout` is next due. It may be in the past.
    pub(crate) fn poll_timeout(&self) -> Micros {
        let early =
            (self.config.early_sends && self.may_have_urgent).then(|| self.early.ready_at());
        (self.shared_rates.values().map(|shared_rate| shared_rate.poll_timeout(self.now())))
            .chain(self.limiters.values().map(|limiter| limiter.next_round))
            .chain(early)
            .fold(self.membership.poll_timeout().min(self.next_second), Micros::min)
    }

    pub(crate) fn poll_transmit(&mut self) -> Option<(SocketAddr, Vec<u8>)> {
        self.membership.transport.outgoing.pop_front()
    }

    pub(crate) fn poll_log_event(&mut self) -> Option<LogEvent> {
        self.membership.transport.log_events.pop_front()
    }
}
