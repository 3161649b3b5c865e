//! Which limiters each node has, so that counts go only where they are wanted.

use std::collections::BTreeMap;

use super::transport::Transport;
use super::wire::{Message, NodeId, ROSTER_PAGE, RosterEntry};
use crate::base::clock::Micros;

#[derive(Default)]
struct PeerRoster {
    /// Zero until a whole roster has come.
    version: u64,
    listings: Vec<RosterEntry>,
    arriving: (u64, BTreeMap<usize, Vec<RosterEntry>>),
    /// The version of this node's roster that the peer has confirmed.
    holds: u64,
    is_settled: bool,
}

#[derive(Default)]
pub(super) struct Rosters {
    /// When this node's start is over.
    pub settles_at: Micros,
    version: u64,
    own: Vec<RosterEntry>,
    peers: BTreeMap<NodeId, PeerRoster>,
}

impl Rosters {
    pub fn set_own(&mut self, listings: Vec<RosterEntry>) {
        self.version += 1;
        self.own = listings;
    }

    pub fn of(&self, peer: NodeId) -> Option<&[RosterEntry]> {
        self.peers.get(&peer).filter(|peer| peer.version > 0).map(|peer| &peer.listings[..])
    }

    /// As of the peer's latest roster.
    pub fn is_settled(&self, peer: NodeId) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.is_settled)
    }

    pub fn forget(&mut self, peer: NodeId) {
        self.peers.remove(&peer);
    }

    /// Sends this node's roster if the peer lacks it.
    pub fn offer(&self, peer: NodeId, transport: &mut Transport) {
        if self.peers.get(&peer).map_or(0, |peer| peer.holds) == self.version {
            return;
        }
        let (version, pages) = (self.version, self.own.len().div_ceil(ROSTER_PAGE).max(1));
        let is_settled = self.settles_at <= transport.now;
        for page in 0..pages {
            let listings = self.own.chunks(ROSTER_PAGE).nth(page).unwrap_or_default().to_vec();
            transport.send(peer, &Message::Roster { version, page, pages, listings, is_settled });
        }
    }

    /// Returns whether the peer's roster changed.
    pub fn handle(&mut self, from: NodeId, message: Message, transport: &mut Transport) -> bool {
        let peer = self.peers.entry(from).or_default();
        let before = peer.version;
        match message {
            Message::HaveRoster(version) => peer.holds = version,
            Message::Roster { version, page, pages, listings, is_settled } => {
                peer.is_settled |= is_settled;
                if version > peer.arriving.0 {
                    peer.arriving = (version, BTreeMap::new());
                }
                if version == peer.arriving.0 && version > peer.version {
                    peer.arriving.1.insert(page, listings);
                    if peer.arriving.1.len() < pages {
                        return false;
                    }
                    let whole = std::mem::take(&mut peer.arriving.1);
                    peer.listings = whole.into_values().flatten().collect();
                    peer.version = version;
                }
                transport.send(from, &Message::HaveRoster(peer.version));
            }
            _ => {}
        }
        peer.version != before
    }
}
