//! Nodes with real tables on a simulated network.

mod bounds;
mod calendars;
mod fuzz;
mod packets;
mod scenarios;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::{GossipConfig, GossipNode, LimiterId, LogEvent, MAX_PACKET, Secret, Seeds};
use crate::api::builder::Builder;
use crate::api::limiter::Limiter;
use crate::base::clock::{MILLISECOND, ManualClock, Micros, SECOND, micros};
use crate::local::outcome::Intent;
use crate::local::rate_set::{RateSet, Request};
use crate::local::signals::Signals;
use crate::store::stats::Stats;

/// A midnight, so that every window of up to a day starts here.
const START: Duration = Duration::from_secs(20_000 * 86_400);

fn secret() -> Secret {
    Secret::new(b"sixteen or more bytes")
}

fn limiter(rate: &str) -> Builder {
    Limiter::builder(rate).name("api").store("gossip://").max_keys(10_000)
}

fn address(node: usize) -> SocketAddr {
    ([192, 0, 2, 1], 1000 + node as u16).into()
}

struct Host {
    node: GossipNode,
    rate_set: RateSet,
    id: LimiterId,
    clock: ManualClock,
    log_events: Vec<LogEvent>,
}

#[derive(Clone, PartialEq, Debug)]
struct Packet {
    from: usize,
    to: usize,
    bytes: Vec<u8>,
}

struct Net {
    hosts: BTreeMap<usize, Host>,
    now: Micros,
    in_flight: BTreeMap<(Micros, usize), Packet>,
    sent: Vec<Packet>,
    loss_percent: u8,
    latency: Micros,
    is_cut: fn(usize, usize) -> bool,
    early_sends: bool,
    /// How far the clock of the next node to start is ahead.
    skew: Micros,
    rng: fastrand::Rng,
}

impl Net {
    fn new(seed: u64) -> Self {
        Self {
            hosts: BTreeMap::new(),
            now: 0,
            in_flight: BTreeMap::new(),
            sent: Vec::new(),
            loss_percent: 0,
            latency: MILLISECOND / 2,
            is_cut: |_, _| false,
            early_sends: true,
            skew: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Starts nodes that know only of node 0, and waits until they have all met.
    fn with(mut self, nodes: usize, builder: Builder) -> Self {
        (0..nodes).for_each(|number| self.start(number, builder.clone()));
        self.until("all have met", 30 * SECOND, |net| net.all_see(nodes as u64));
        self
    }

    /// Replaces any node at that address, with no goodbye.
    fn start(&mut self, number: usize, builder: Builder) {
        let clock = ManualClock::at(START + Duration::from_micros(self.now + self.skew));
        let (_, settings) = builder.clock(&clock).check().unwrap();
        let signals = Arc::new(Signals::new(settings.on_outage));
        let rate_set = settings.private_tables(Some(&signals)).unwrap();
        let (now, config) =
            (micros(clock.now()), GossipConfig { secret: secret(), early_sends: self.early_sends });
        let mut node = GossipNode::new(now, config, self.rng.u64(..));
        node.handle_seeds(now, Seeds { peers: vec![address(0)], ..Seeds::default() });
        let id = node.attach(now, &settings, rate_set.clone()).unwrap();
        self.hosts.insert(number, Host { node, rate_set, id, clock, log_events: Vec::new() });
        self.input(number, GossipNode::handle_timeout);
    }

    fn input<T>(&mut self, from: usize, input: impl FnOnce(&mut GossipNode, Micros) -> T) -> T {
        let host = self.hosts.get_mut(&from).unwrap();
        let output = input(&mut host.node, micros(host.clock.now()));
        host.log_events.extend(std::iter::from_fn(|| host.node.poll_log_event()));
        while let Some((to, bytes)) = host.node.poll_transmit() {
            assert!(bytes.len() <= MAX_PACKET, "a packet of {} bytes", bytes.len());
            let packet = Packet { from, to: usize::from(to.port().wrapping_sub(1000)), bytes };
            if !(self.is_cut)(from, packet.to) && self.rng.u8(..100) >= self.loss_percent {
                let arrival = self.now + self.latency + self.rng.u64(..=self.latency / 5);
                self.in_flight.insert((arrival, self.sent.len()), packet.clone());
            }
            self.sent.push(packet);
        }
        output
    }

    fn deliver(&mut self, Packet { from, to, bytes }: &Packet) {
        if self.hosts.contains_key(to) {
            self.input(*to, |node, now| node.handle_packet(now, address(*from), bytes));
        }
    }

    fn run(&mut self, time: Micros) {
        let end = self.now + time;
        loop {
            let wait =
                |host: &Host| host.node.poll_timeout().saturating_sub(micros(host.clock.now()));
            let timer = self.hosts.iter().map(|(at, host)| (self.now + wait(host), *at)).min();
            let timer = timer.unwrap_or((Micros::MAX, 0));
            let arrival = self.in_flight.keys().next().map_or(Micros::MAX, |key| key.0);
            let next = timer.0.min(arrival).min(end);
            let step = Duration::from_micros(next - std::mem::replace(&mut self.now, next));
            self.hosts.values().for_each(|host| host.clock.advance(step));
            if arrival == next {
                let (_, packet) = self.in_flight.pop_first().unwrap();
                self.deliver(&packet);
            } else if timer.0 == next {
                self.input(timer.1, GossipNode::handle_timeout);
            } else {
                return;
            }
        }
    }

    #[track_caller]
    fn until(&mut self, what: &str, most: Micros, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now + most;
        while !holds(self) {
            assert!(self.now < deadline, "{most} µs passed before {what}");
            self.run(most / 200);
        }
    }

    fn allow(&mut self, node: usize, key: &str, cost: u64) -> bool {
        let mut request = Request::new(key.as_bytes(), cost, Intent::Check);
        let allowed = self.hosts[&node].rate_set.decide(&mut request, false).allowed;
        self.input(node, GossipNode::handle_timeout);
        allowed
    }

    /// As the node's checks see it, also past the limit.
    fn used(&self, node: usize, key: &str) -> u64 {
        let table = &self.hosts[&node].rate_set.tables[0];
        let (rule, state) = table.track(key.as_bytes(), None).unwrap().view(table.clock.now());
        rule.used(state)
    }

    /// With no trace left in the node's table.
    fn remaining(&self, node: usize, key: &str) -> u64 {
        let mut request = Request::new(key.as_bytes(), 0, Intent::Peek);
        self.hosts[&node].rate_set.decide(&mut request, false).remaining
    }

    fn all_have_left(&self, key: &str, remaining: u64) -> bool {
        self.hosts.keys().all(|node| self.remaining(*node, key) == remaining)
    }

    fn stats(&mut self, node: usize) -> Stats {
        let (id, mut stats) = (self.hosts[&node].id, Stats::default());
        self.input(node, |node, now| node.report(now, id, &mut stats));
        stats
    }

    fn all_see(&mut self, nodes: u64) -> bool {
        let all: Vec<_> = self.hosts.keys().copied().collect();
        all.into_iter().all(|node| self.stats(node).nodes == nodes)
    }

    /// The counts and the origins that a node holds.
    fn size(&self, node: usize) -> (usize, usize) {
        self.hosts[&node].node.shared_rates.values().next().unwrap().sync.ledger.size()
    }

    fn complained(&self, node: usize, of: &str) -> usize {
        let is_it =
            |event: &&LogEvent| matches!(event, LogEvent::Problem(text) if text.contains(of));
        self.hosts[&node].log_events.iter().filter(is_it).count()
    }
}
