//! Sending and receiving: who a packet is from, and whether it is new.
//!
//! A packet is accepted if it is signed, names this node's id, echoes a stamp that this node made
//! within [`SESSION_TIMEOUT`], and has a stamp of its own that was not seen before. Ids change at
//! every start, and a sender's stamps are remembered for at least that timeout. So no packet is
//! accepted twice, and no two clocks need agree. Any other signed packet only gets a `Welcome`,
//! from which a real sender learns what to echo.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use super::pace::TimeBudget;
use super::wire::{Message, NodeId, PacketHeader, Rejected, Secret};
use crate::base::clock::{MILLISECOND, Micros, SECOND};

pub(super) const SESSION_TIMEOUT: Micros = 60 * SECOND;
pub(super) const MAX_PEERS: usize = 1024;

/// How many packets may overtake one before it is taken for a replay.
const REORDERING: usize = 128;
/// These limit packets of counts to 10,000 a second, and welcomes to unknown senders to 1,000.
const COUNTS_COST: Micros = 100;
const WELCOME_COST: Micros = MILLISECOND;
const TOLERATED_SKEW: Micros = 500 * MILLISECOND;

/// A message for the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum LogEvent {
    Problem(String),
    Recovered(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Problem {
    Unsigned,
    Unreadable,
    Skew,
    TooManyPeers,
    CutOff,
}

pub(super) struct PeerSession {
    pub address: SocketAddr,
    pub heard_at: Micros,
    pub sent_at: Micros,
    /// The latest stamps accepted, in order.
    stamps: VecDeque<u64>,
}

impl PeerSession {
    fn is_first_sight(&mut self, stamp: u64) -> bool {
        let full = self.stamps.len() == REORDERING;
        match self.stamps.binary_search(&stamp) {
            Err(place) if place > 0 || !full => self.stamps.insert(place, stamp),
            _ => return false,
        }
        if full {
            self.stamps.pop_front();
        }
        true
    }
}

pub(super) enum Received {
    Nothing,
    /// This node's own `Hello`, which it sent to this address.
    Myself(SocketAddr),
    From {
        peer: NodeId,
        message: Message,
        is_new: bool,
    },
}

pub(super) struct Transport {
    pub id: NodeId,
    /// The time of the input being handled.
    pub now: Micros,
    pub sessions: BTreeMap<NodeId, PeerSession>,
    pub outgoing: VecDeque<(SocketAddr, Vec<u8>)>,
    pub log_events: VecDeque<LogEvent>,
    pub heard_at: Option<Micros>,
    secret: Secret,
    stamp: u64,
    counts: TimeBudget,
    welcomes: TimeBudget,
    quiet_until: BTreeMap<Problem, Micros>,
}

impl Transport {
    pub fn new(id: NodeId, secret: Secret, now: Micros) -> Self {
        Self {
            id,
            now,
            sessions: BTreeMap::new(),
            outgoing: VecDeque::new(),
            log_events: VecDeque::new(),
            heard_at: None,
            secret,
            stamp: 0,
            counts: TimeBudget::new(50 * MILLISECOND),
            welcomes: TimeBudget::new(SECOND),
            quiet_until: BTreeMap::new(),
        }
    }

    pub fn receive(&mut self, address: SocketAddr, packet: &[u8]) -> Received {
        let (header, message) = match self.secret.open(packet) {
            Ok(opened) => opened,
            Err(rejected) => {
                let (problem, why) = match rejected {
                    Rejected::Unsigned => (Problem::Unsigned, "is not signed with this secret"),
                    Rejected::Unreadable => (Problem::Unreadable, "is in an unknown format"),
                };
                self.report_problem(problem, || {
                    format!("ignored a packet from {address} that {why}")
                });
                return Received::Nothing;
            }
        };
        let PacketHeader { from: peer, to, stamp, echo } = header;
        if peer == self.id {
            let Message::Hello(target) = message else { return Received::Nothing };
            return Received::Myself(target);
        }
        if to != self.id || !(self.now.saturating_sub(SESSION_TIMEOUT)..=self.stamp).contains(&echo)
        {
            if message != Message::Welcome && self.welcomes.try_spend(self.now, WELCOME_COST) {
                self.seal(address, peer, stamp, &Message::Welcome);
            }
            return Received::Nothing;
        }
        let is_new = !self.sessions.contains_key(&peer);
        if is_new && self.sessions.len() >= MAX_PEERS {
            self.report_problem(Problem::TooManyPeers, || {
                format!(
                    "ignored the node at {address}: {MAX_PEERS} others spoke in the last minute"
                )
            });
            return Received::Nothing;
        }
        let fresh = || PeerSession { address, heard_at: 0, sent_at: 0, stamps: VecDeque::new() };
        let session = self.sessions.entry(peer).or_insert_with(fresh);
        if !session.is_first_sight(stamp) {
            return Received::Nothing;
        }
        session.heard_at = self.now.max(self.stamp);
        // Anyone can obtain a `Welcome` with a replay and pass it on, so its source proves nothing.
        if message != Message::Welcome {
            session.address = address;
        }
        self.heard_at = Some(self.now);
        // The packet was made between `echo` and now, however long it was on its way.
        let skew = echo.saturating_sub(stamp).max(stamp.saturating_sub(self.now));
        if skew > TOLERATED_SKEW {
            self.report_problem(Problem::Skew, || {
                let skew = skew / MILLISECOND;
                format!(
                    "the clock at {address} is {skew} ms or more from this one, so windows differ"
                )
            });
        }
        Received::From { peer, message, is_new }
    }

    /// Does nothing if the peer's address is unknown.
    pub fn send(&mut self, peer: NodeId, message: &Message) {
        if let Some(session) = self.sessions.get_mut(&peer) {
            session.sent_at = self.now;
            let (address, echo) = (session.address, session.stamps.back().copied());
            self.seal(address, peer, echo.unwrap_or(0), message);
        }
    }

    pub fn hello(&mut self, address: SocketAddr) {
        self.seal(address, 0, 0, &Message::Hello(address));
    }

    /// Pushes leave half of the budget to repairs, which would otherwise never catch up.
    pub fn may_push(&self) -> bool {
        self.counts.is_half_full(self.now)
    }

    pub fn may_repair(&self) -> bool {
        self.counts.ready_at() <= self.now
    }

    pub fn send_counts(&mut self, peer: NodeId, message: &Message) {
        self.counts.spend(self.now, COUNTS_COST);
        self.send(peer, message);
    }

    fn seal(&mut self, address: SocketAddr, to: NodeId, echo: u64, message: &Message) {
        self.stamp = self.now.max(self.stamp + 1);
        let header = PacketHeader { from: self.id, to, stamp: self.stamp, echo };
        let packet = self.secret.seal(header, message);
        self.outgoing.push_back((address, packet));
    }

    /// Logs a problem, at most once a minute for each kind.
    pub fn report_problem(&mut self, problem: Problem, text: impl FnOnce() -> String) {
        let quiet_until = self.quiet_until.entry(problem).or_default();
        if *quiet_until <= self.now {
            *quiet_until = self.now + 60 * SECOND;
            self.log_events.push_back(LogEvent::Problem(text()));
        }
    }

    /// Logs a recovery, if the problem was logged.
    pub fn recover(&mut self, problem: Problem, text: &str) {
        if self.quiet_until.remove(&problem).is_some() {
            self.log_events.push_back(LogEvent::Recovered(text.into()));
        }
    }
}
