//! Membership: finding the other nodes, and keeping a session with each.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;

use super::pace::Backoff;
use super::roster::Rosters;
use super::swim::Swim;
use super::transport::{MAX_PEERS, Problem, Received, SESSION_TIMEOUT, Transport};
use super::wire::{Exchange, MAX_ADDRESSES, Message, NodeId, RateId, RosterEntry};
use crate::base::clock::{Micros, SECOND};

/// Lost peers are retried for this long, so that a partition heals even if the seeds are gone.
const SEARCH: Micros = 24 * 3600 * SECOND;
const MAX_LOST: usize = 64;
/// A node that starts with the rest of its fleet is alone for a moment.
const GRACE: Micros = 2 * SECOND;

/// How long after its start a node stops expecting an answer, when none has come.
pub(crate) const FIRST_ANSWER: Micros = SECOND;

pub(super) const CUT_OFF: &str =
    "no peer answers, so this node counts alone; check the peers, the secret and that UDP passes";

/// Where to look for other nodes.
#[derive(Clone, Default)]
pub(crate) struct Seeds {
    /// The configured peers. It is reported as a problem if none answers.
    pub peers: Vec<SocketAddr>,
    /// Whether there are more peers, whose names have not resolved.
    pub unresolved: bool,
    /// The other ports of this host's range, which may well be unused.
    pub neighbours: Vec<SocketAddr>,
}

pub(super) struct Membership {
    pub transport: Transport,
    /// Set when the live nodes or their limiters change.
    pub changed: bool,
    swim: Swim,
    rosters: Rosters,
    members: BTreeSet<NodeId>,
    /// Nodes that said goodbye, or whose address another node has taken.
    gone: BTreeSet<NodeId>,
    seeds: Seeds,
    own_addresses: BTreeSet<SocketAddr>,
    lost: VecDeque<(SocketAddr, Micros)>,
    /// Whether the last member to leave did so without a goodbye. `None` if none has left.
    last_vanished: Option<bool>,
    connected_at: Micros,
    maintenance: Backoff,
    rng: fastrand::Rng,
    next_call: usize,
}

impl Membership {
    pub fn new(transport: Transport, mut rng: fastrand::Rng) -> Self {
        let mut rosters = Rosters::default();
        rosters.settles_at = transport.now + FIRST_ANSWER;
        Self {
            changed: false,
            swim: Swim::new(transport.id, rng.u64(..)),
            rosters,
            members: BTreeSet::new(),
            gone: BTreeSet::new(),
            seeds: Seeds::default(),
            own_addresses: BTreeSet::new(),
            lost: VecDeque::new(),
            last_vanished: None,
            connected_at: transport.now,
            maintenance: Backoff::starting(transport.now, Backoff::SHORTEST),
            rng,
            next_call: 0,
            transport,
        }
    }

    pub fn set_seeds(&mut self, seeds: Seeds) {
        let all = |seeds: &Seeds| -> BTreeSet<_> {
            seeds.peers.iter().chain(&seeds.neighbours).copied().collect()
        };
        for address in all(&seeds).difference(&all(&self.seeds)) {
            self.transport.hello(*address);
        }
        (self.seeds, self.changed) = (seeds, true);
    }

    pub fn set_roster(&mut self, listings: Vec<RosterEntry>) {
        self.rosters.set_own(listings);
        self.members.iter().for_each(|peer| self.rosters.offer(*peer, &mut self.transport));
        self.maintenance.hurry(self.transport.now);
        self.changed = true;
    }

    /// Handles a membership message. A message about a rate's counts is returned to the caller.
    pub fn handle_packet(
        &mut self,
        address: SocketAddr,
        packet: &[u8],
    ) -> Option<(NodeId, RateId, Exchange)> {
        let (peer, message, is_new) = match self.transport.receive(address, packet) {
            Received::From { peer, message, is_new } => (peer, message, is_new),
            Received::Myself(target) if self.seeds.peers.contains(&target) => {
                self.changed |= self.own_addresses.insert(target);
                return None;
            }
            _ => return None,
        };
        let mut rate_message = None;
        match message {
            Message::Welcome if is_new => self.swim.announce(peer, &mut self.transport),
            Message::Hello(_) | Message::Welcome => {}
            Message::Goodbye => self.mark_gone(peer),
            Message::Swim(data) => self.swim.handle_data(&data, &mut self.transport),
            Message::WhereAre(nodes) => {
                let at = |node| Some((node, self.transport.sessions.get(&node)?.address));
                let known = nodes.into_iter().filter_map(at).collect();
                self.transport.send(peer, &Message::TheyAreAt(known));
            }
            Message::TheyAreAt(nodes) => self.contact(nodes, address),
            Message::Roster { .. } | Message::HaveRoster(_) => {
                self.changed |= self.rosters.handle(peer, message, &mut self.transport);
            }
            Message::SharedRate(rate_id, exchange) => {
                rate_message = Some((peer, rate_id, exchange))
            }
        }
        if is_new {
            self.welcome_peer(peer, address);
        }
        if self.follow_members() {
            self.ask_for_addresses(peer);
        }
        rate_message
    }

    fn welcome_peer(&mut self, peer: NodeId, address: SocketAddr) {
        let here = self.transport.sessions.iter().filter(|(_, session)| session.address == address);
        let former: Vec<_> = here.map(|(node, _)| *node).filter(|node| *node != peer).collect();
        for node in former {
            self.mark_gone(node);
        }
        self.lost.retain(|(lost, _)| *lost != address);
        self.rosters.offer(peer, &mut self.transport);
        self.maintenance.hurry(self.transport.now);
        self.changed = true;
    }

    fn mark_gone(&mut self, peer: NodeId) {
        if self.gone.insert(peer) {
            self.swim.declare_down(peer, &mut self.transport);
        }
    }

    fn contact(&mut self, nodes: Vec<(NodeId, SocketAddr)>, told_by: SocketAddr) {
        for (node, mut address) in nodes {
            // A loopback address means the sender's host.
            if address.ip().is_loopback() && !told_by.ip().is_loopback() {
                address.set_ip(told_by.ip());
            }
            if self.members.contains(&node) && !self.transport.sessions.contains_key(&node) {
                self.transport.hello(address);
            }
        }
    }

    fn ask_for_addresses(&mut self, peer: NodeId) {
        let unmet = self.members.iter().filter(|node| !self.transport.sessions.contains_key(node));
        let unmet: Vec<_> = unmet.copied().take(MAX_PEERS).collect();
        for some in unmet.chunks(MAX_ADDRESSES) {
            self.transport.send(peer, &Message::WhereAre(some.to_vec()));
        }
    }

    /// Returns whether there are new members.
    fn follow_members(&mut self) -> bool {
        let Some(members) = self.swim.poll_members() else { return false };
        for left in self.members.difference(&members) {
            self.last_vanished = Some(!self.gone.contains(left));
        }
        let grew = !members.is_subset(&self.members);
        // A node that speaks up after another took its address was not gone after all.
        for returned in members.difference(&self.members) {
            self.gone.remove(returned);
        }
        (self.members, self.changed) = (members, true);
        grew
    }

    pub fn handle_timeout(&mut self) {
        self.swim.handle_timeout(&mut self.transport);
        self.follow_members();
        if self.maintenance.fires(self.transport.now) {
            self.maintain_sessions();
            self.search();
            if self.is_connected() {
                self.connected_at = self.transport.now;
                self.transport.recover(Problem::CutOff, "in touch with the other nodes again");
            } else if self.transport.now >= self.connected_at + GRACE {
                self.transport.report_problem(Problem::CutOff, || CUT_OFF.into());
            }
        }
    }

    fn maintain_sessions(&mut self) {
        let now = self.transport.now;
        for peer in self.transport.sessions.keys().copied().collect::<Vec<_>>() {
            let session = &self.transport.sessions[&peer];
            let (address, idle) = (session.address, now > session.sent_at + SESSION_TIMEOUT / 4);
            if now > session.heard_at + SESSION_TIMEOUT {
                self.transport.sessions.remove(&peer);
                self.rosters.forget(peer);
                self.changed = true;
                if !self.gone.remove(&peer) {
                    self.lost.truncate(MAX_LOST - 1);
                    self.lost.push_front((address, now));
                }
            } else if self.members.contains(&peer) {
                self.rosters.offer(peer, &mut self.transport);
                if self.rosters.of(peer).is_none() {
                    self.transport.send(peer, &Message::HaveRoster(0));
                } else if idle {
                    self.transport.send(peer, &Message::Welcome);
                }
            } else if !self.gone.contains(&peer) {
                self.swim.announce(peer, &mut self.transport);
            }
        }
        let reachable: Vec<_> = self.reachable().collect();
        if let Some(peer) = self.rng.choice(reachable) {
            self.ask_for_addresses(peer);
        }
    }

    /// Sends `Hello` to a few of the addresses where no live node is known, in rotation.
    fn search(&mut self) {
        self.lost.retain(|(_, since)| self.transport.now < since + SEARCH);
        let taken: BTreeSet<_> = self.reachable().filter_map(|peer| self.address(peer)).collect();
        let Seeds { peers, neighbours, .. } = &self.seeds;
        self.own_addresses.retain(|address| peers.contains(address));
        let vacant: Vec<_> = (peers.iter().chain(neighbours))
            .chain(self.lost.iter().map(|(address, _)| address))
            .filter(|address| !taken.contains(address) && !self.own_addresses.contains(address))
            .collect();
        for _ in 0..vacant.len().min(4 + vacant.len() / 16) {
            self.next_call = (self.next_call + 1) % vacant.len();
            self.transport.hello(*vacant[self.next_call]);
        }
    }

    pub fn leave(&mut self) {
        for peer in self.transport.sessions.keys().copied().collect::<Vec<_>>() {
            // Nothing confirms it, so it goes twice.
            self.transport.send(peer, &Message::Goodbye);
            self.transport.send(peer, &Message::Goodbye);
        }
    }

    pub fn poll_timeout(&self) -> Micros {
        self.maintenance.due.min(self.swim.poll_timeout())
    }

    fn reachable(&self) -> impl Iterator<Item = NodeId> {
        self.members.iter().copied().filter(|node| self.transport.sessions.contains_key(node))
    }

    pub fn address(&self, peer: NodeId) -> Option<SocketAddr> {
        Some(self.transport.sessions.get(&peer)?.address)
    }

    /// The live peers that have a limiter of this name, each with the hash of its rates.
    pub fn sharing(&self, name: u64) -> impl Iterator<Item = (NodeId, u64)> {
        self.reachable().filter_map(move |peer| {
            Some((peer, self.rosters.of(peer)?.iter().find(|listing| listing.name == name)?.rates))
        })
    }

    /// A live peer that has not yet said which limiters it has.
    pub fn peer_without_roster(&self) -> Option<NodeId> {
        self.reachable().find(|peer| self.rosters.of(*peer).is_none())
    }

    /// Whether there are other nodes, and each has said which limiters it has.
    pub fn is_introduced(&self) -> bool {
        !self.members.is_empty() && self.members.iter().all(|node| self.rosters.of(*node).is_some())
    }

    pub fn settle(&mut self) {
        self.rosters.settles_at = 0;
    }

    /// False while it has met only nodes as new as itself, such as the other workers of its host.
    pub fn has_met_the_fleet(&self) -> bool {
        self.rosters.settles_at <= self.transport.now
            || self.reachable().any(|peer| self.rosters.is_settled(peer))
    }

    pub fn has_live_session(&self) -> bool {
        !self.transport.sessions.keys().all(|peer| self.gone.contains(peer))
    }

    pub fn has_seeds(&self) -> bool {
        self.expects_peers() || !self.seeds.neighbours.is_empty()
    }

    fn expects_peers(&self) -> bool {
        self.seeds.unresolved || self.seeds.peers.iter().any(|at| !self.own_addresses.contains(at))
    }

    /// False if the node is alone and has reason to think that there are others.
    pub fn is_connected(&self) -> bool {
        self.reachable().next().is_some()
            || !self.last_vanished.unwrap_or_else(|| self.expects_peers())
    }
}
