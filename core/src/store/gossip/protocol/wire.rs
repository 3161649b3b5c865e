//! Packets: a format byte, a header and a message in postcard, and an HMAC-SHA-256 of all that.

use std::net::SocketAddr;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::spans::{VersionRange, VersionSet};

/// Fits the smallest MTU that IPv6 allows, with room for a tunnel.
pub(crate) const MAX_PACKET: usize = 1200;
/// What a message's list may take. The rest covers the header, the other fields and the tag.
pub(super) const ROOM: usize = MAX_PACKET - 140;
pub(super) const ROSTER_PAGE: usize = 48;
pub(super) const MAX_LIMITERS: usize = 1024;
pub(super) const MAX_ADDRESSES: usize = 32;

const FORMAT: u8 = 1;
const TAG: usize = 16;

/// Random, and new at each start of a process.
pub(super) type NodeId = u64;
/// Random, and new whenever a node starts to count a rate. Only that node raises its counts.
pub(super) type Origin = u64;
/// Stands for a limiter's name, an algorithm, and where the windows start and end.
pub(super) type RateId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PacketHeader {
    pub from: NodeId,
    pub to: NodeId,
    /// The sender's time, made to differ in each of its packets.
    pub stamp: u64,
    /// The latest stamp that the sender has from the receiver.
    pub echo: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Message {
    /// To whoever is at this address.
    Hello(SocketAddr),
    /// Gives the receiver a stamp to echo.
    Welcome,
    Goodbye,
    Swim(Vec<u8>),
    WhereAre(Vec<NodeId>),
    TheyAreAt(Vec<(NodeId, SocketAddr)>),
    Roster {
        version: u64,
        page: usize,
        pages: usize,
        listings: Vec<RosterEntry>,
        /// Whether the sender is past its own start, and so has caught up with the fleet.
        is_settled: bool,
    },
    /// The version that the sender holds of the receiver's roster.
    HaveRoster(u64),
    SharedRate(RateId, Exchange),
}

/// One limiter of a node, as hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RosterEntry {
    pub name: u64,
    pub rates: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Exchange {
    /// Every count that the sender holds in a span of an origin's versions. With `head`, the
    /// origin's latest version, it asks for an `Ack`.
    Counts {
        origin: Origin,
        span: VersionRange,
        counts: Vec<OriginCount>,
        head: Option<u64>,
    },
    Ack {
        origin: Origin,
        through: u64,
    },
    /// Asks for what is not `held` of the origins from `first` to `last`.
    Pull {
        asked_at: u64,
        first: Origin,
        last: Origin,
        held: Vec<(Origin, VersionSet)>,
    },
    /// Ends the answer to a `Pull`.
    Done {
        asked_at: u64,
        more: bool,
    },
}

/// All that one origin has admitted for one key in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct OriginCount {
    /// The version, counted from the start of the span.
    pub offset: u64,
    pub window: u64,
    pub digest: [u8; 16],
    /// A varint, so nodes that take only 32 bits read any count that fits them.
    pub cost: u64,
}

impl Message {
    fn is_well_formed(&self) -> bool {
        match self {
            Self::WhereAre(nodes) => nodes.len() <= MAX_ADDRESSES,
            Self::TheyAreAt(nodes) => nodes.len() <= MAX_ADDRESSES,
            Self::Roster { page, pages, listings, .. } => {
                page < pages
                    && *pages <= MAX_LIMITERS.div_ceil(ROSTER_PAGE)
                    && listings.len() <= ROSTER_PAGE
            }
            Self::SharedRate(_, Exchange::Counts { span, counts, .. }) => {
                span.after <= span.through
                    && counts.iter().all(|c| (1..=span.through - span.after).contains(&c.offset))
                    && counts.is_sorted_by(|a, b| a.offset < b.offset)
            }
            Self::SharedRate(_, Exchange::Pull { first, last, held, .. }) => {
                first <= last && held.iter().all(|(_, spans)| spans.is_well_formed())
            }
            _ => true,
        }
    }
}

pub(super) fn size_of(value: &impl Serialize) -> usize {
    let counter = postcard::ser_flavors::Size::default();
    postcard::serialize_with_flavor(value, counter).expect("counting bytes cannot fail")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejected {
    Unsigned,
    /// It is signed correctly, so it probably comes from another version of the library.
    Unreadable,
}

/// The shared secret. It has no `Debug`, so that it cannot be printed.
#[derive(Clone)]
pub(crate) struct Secret(Hmac<Sha256>);

impl Secret {
    pub(crate) fn new(secret: &[u8]) -> Self {
        let keyed = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
        // A secret that is also used elsewhere signs nothing that is valid there.
        Self(keyed.chain_update(b"tidegate gossip"))
    }

    pub(super) fn seal(&self, header: PacketHeader, message: &Message) -> Vec<u8> {
        let body = postcard::to_extend(&(FORMAT, header, message), Vec::with_capacity(128));
        self.sign(body.expect("a vector takes any message"))
    }

    pub(super) fn sign(&self, mut body: Vec<u8>) -> Vec<u8> {
        let tag = self.0.clone().chain_update(&body).finalize().into_bytes();
        body.extend_from_slice(&tag[..TAG]);
        body
    }

    /// Nothing is parsed before the tag is checked.
    pub(super) fn open(&self, packet: &[u8]) -> Result<(PacketHeader, Message), Rejected> {
        let parts = packet.split_last_chunk::<TAG>().filter(|_| packet.len() <= MAX_PACKET);
        let (body, tag) = parts.ok_or(Rejected::Unsigned)?;
        let signed = self.0.clone().chain_update(body).verify_truncated_left(tag);
        signed.map_err(|_| Rejected::Unsigned)?;
        match postcard::take_from_bytes::<(u8, PacketHeader, Message)>(body) {
            Ok(((FORMAT, header, message), [])) if message.is_well_formed() => {
                Ok((header, message))
            }
            _ => Err(Rejected::Unreadable),
        }
    }
}
