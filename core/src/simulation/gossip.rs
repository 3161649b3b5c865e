//! A fleet of real gossip nodes on a simulated network.

use std::net::{Ipv4Addr, SocketAddr};

use super::fleet::{Fleet, Load, Verdict, WAKE_DELAY, check_here, rate_set};
use super::timeline::{NodeClock, Timeline};
use crate::base::clock::{Micros, micros};
use crate::base::error::Error;
use crate::local::rate_set::RateSet;
use crate::local::signals::Signals;
use crate::store::gossip::protocol::{GossipConfig, GossipNode, Secret, Seeds};
use crate::store::settings::Settings;

/// Each node is given the first few as its seeds.
const SEEDS: usize = 3;

enum Event {
    Wake(usize),
    Packet { from: usize, to: usize, bytes: Vec<u8> },
}

struct Peer {
    node: GossipNode,
    rate_set: RateSet,
    wakes_at: Micros,
}

impl Peer {
    fn signals(&self) -> &Signals {
        self.rate_set.tables[0].signals()
    }
}

pub(super) struct GossipFleet {
    peers: Vec<Peer>,
    clock: NodeClock,
    timeline: Timeline<Event>,
    latency: Micros,
    /// How many nodes are on the first side of a partition, and until when.
    partition: (usize, Micros),
    verdicts: Vec<Verdict>,
    load: Load,
    rng: fastrand::Rng,
}

/// Only a name: nothing is sent to it.
fn address(node: usize) -> SocketAddr {
    (Ipv4Addr::new(192, 0, 2, 1), node as u16 + 1).into()
}

impl GossipFleet {
    pub(super) fn new(
        settings: &Settings,
        nodes: usize,
        latency: Micros,
        early_sends: bool,
        now: Micros,
        seed: u64,
    ) -> Result<Self, Error> {
        let (clock, mut rng) = (NodeClock::new(now, 0), fastrand::Rng::with_seed(seed));
        let config = GossipConfig { secret: Secret::new(b"a simulated secret"), early_sends };
        let mut timeline = Timeline::new(now);
        let peers = (0..nodes).map(|number| {
            let rate_set = rate_set(settings, &clock, true, rng.u64(..))?;
            let mut node = GossipNode::new(now, config.clone(), rng.u64(..));
            let peers = (0..nodes.min(SEEDS)).filter(|seed| *seed != number).map(address).collect();
            node.handle_seeds(now, Seeds { peers, ..Seeds::default() });
            // As if it had begun earlier, so that its rounds keep no step with the others' or with
            // the windows.
            let attached = now - rng.u64(..micros(settings.sync_interval));
            node.attach(attached, settings, rate_set.clone())?;
            timeline.add(now, Event::Wake(number));
            Ok(Peer { node, rate_set, wakes_at: now })
        });
        let peers = peers.collect::<Result<_, Error>>()?;
        let (verdicts, load) = Default::default();
        Ok(Self { peers, clock, timeline, latency, partition: (0, 0), verdicts, load, rng })
    }

    fn wake_by(&mut self, node: usize, time: Micros) {
        let time = time.max(self.timeline.now() + WAKE_DELAY);
        if time < self.peers[node].wakes_at {
            self.peers[node].wakes_at = time;
            self.timeline.add(time, Event::Wake(node));
        }
    }

    fn transmit(&mut self, from: usize) {
        let (now, (side, until)) = (self.timeline.now(), self.partition);
        let node = &mut self.peers[from].node;
        while node.poll_log_event().is_some() {}
        // One time for all, so that a node's packets stay in order, as on a quiet network.
        let arrives = now + self.latency + self.rng.u64(..=self.latency / 5);
        while let Some((to, bytes)) = node.poll_transmit() {
            self.load.messages += 1;
            let to = usize::from(to.port()) - 1;
            if now >= until || (from < side) == (to < side) {
                self.timeline.add(arrives, Event::Packet { from, to, bytes });
            }
        }
        let timeout = node.poll_timeout();
        self.wake_by(from, timeout);
    }
}

impl Fleet for GossipFleet {
    fn run_until(&mut self, time: Micros) {
        while let Some(event) = self.timeline.next_until(time) {
            let now = self.timeline.now();
            self.clock.move_to(now);
            match event {
                Event::Wake(node) if self.peers[node].wakes_at == now => {
                    self.peers[node].wakes_at = Micros::MAX;
                    self.peers[node].node.handle_timeout(now);
                    self.transmit(node);
                }
                Event::Wake(_) => {}
                Event::Packet { from, to, bytes } => {
                    self.peers[to].node.handle_packet(now, address(from), &bytes);
                    self.transmit(to);
                }
            }
        }
        self.clock.move_to(self.timeline.now());
    }

    fn check(&mut self, node: usize, client: usize, cost: u32) {
        let (peer, now) = (&self.peers[node], self.timeline.now());
        self.verdicts.push(check_here(&peer.rate_set, node, client, cost, now));
        if peer.signals().notify.has_woken() {
            self.wake_by(node, now);
        }
    }

    fn take_verdicts(&mut self) -> Vec<Verdict> {
        std::mem::take(&mut self.verdicts)
    }

    fn partition(&mut self, nodes: usize, until: Micros) {
        self.partition = (nodes, until);
    }

    fn has_converged(&self) -> bool {
        self.peers.iter().all(|peer| peer.signals().nodes() as usize == self.peers.len())
    }

    fn load(&self) -> Load {
        self.load
    }
}
