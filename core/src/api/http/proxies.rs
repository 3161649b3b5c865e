//! Who the client is when proxies stand in between.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::address::{ClientKey, parse_address};
use crate::base::error::Error;
use crate::base::log::warn;
use crate::base::text::{quoted, trim};

static WARNED: AtomicBool = AtomicBool::new(false);

const LOOPBACK: [IpNet; 2] =
    [v4(127, 0, 8), IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::LOCALHOST, 128))];

/// What the internet does not route: loopback, private, carrier-grade and link-local networks.
const PRIVATE: [IpNet; 9] = [
    LOOPBACK[0],
    v4(10, 0, 8),
    v4(172, 16, 12),
    v4(192, 168, 16),
    v4(100, 64, 10),
    v4(169, 254, 16),
    LOOPBACK[1],
    v6(0xfc00, 7),
    v6(0xfe80, 10),
];

const fn v4(first: u8, second: u8, prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(first, second, 0, 0), prefix))
}

const fn v6(first: u16, prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0), prefix))
}

/// The proxies whose `X-Forwarded-For` is believed. The default is none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrustedProxies {
    networks: Vec<IpNet>,
    unix: bool,
}

impl TrustedProxies {
    /// Takes addresses, networks such as `10.0.0.0/8`, `loopback`, `private` for every network that
    /// the internet does not route, and `unix` for peers on a Unix socket. An entry may hold
    /// several, parted by commas or white space.
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let mut proxies = Self::default();
        for entry in entries {
            let entry = trim(entry.as_ref());
            for word in entry.split(',').flat_map(str::split_whitespace) {
                match word.to_ascii_lowercase().trim_end_matches(':') {
                    "unix" => proxies.unix = true,
                    "loopback" => proxies.networks.extend(LOOPBACK),
                    "private" => proxies.networks.extend(PRIVATE),
                    _ => proxies.networks.push(parse_network(word)?),
                }
            }
        }
        Ok(proxies)
    }

    /// Whether this peer is one of them. `None` is a peer on a Unix socket.
    pub fn trusts(&self, peer: Option<IpAddr>) -> bool {
        let Some(peer) = peer.map(|peer| peer.to_canonical()) else { return self.unix };
        self.networks.iter().any(|network| network.contains(&peer))
    }

    /// Whether [`client_key`](Self::client_key) would look at the header, for a server in which
    /// finding it takes time.
    pub fn reads_header_from(&self, peer: Option<IpAddr>) -> bool {
        self.trusts(peer) || should_warn_about(peer)
    }

    /// The default key of a request: the first address that is not a trusted proxy, starting at
    /// the peer and reading `X-Forwarded-For` from the right.
    ///
    /// `peer` is `None` on a Unix socket. `forwarded_for` is the header's lines in the order
    /// received, and is not touched unless it can matter. An entry that is no address ends the
    /// search at the proxy that wrote it.
    ///
    /// The first request that seems to come through an untrusted proxy logs a warning.
    pub fn client_key<Lines>(&self, peer: Option<IpAddr>, forwarded_for: Lines) -> ClientKey
    where
        Lines: IntoIterator<Item: AsRef<[u8]>, IntoIter: DoubleEndedIterator>,
    {
        ClientKey::of(self.client(peer, forwarded_for))
    }

    /// The address behind [`client_key`](Self::client_key), for a key with another
    /// [`Ipv6Prefix`](super::Ipv6Prefix).
    pub fn client<Lines>(&self, peer: Option<IpAddr>, forwarded_for: Lines) -> Option<IpAddr>
    where
        Lines: IntoIterator<Item: AsRef<[u8]>, IntoIter: DoubleEndedIterator>,
    {
        let mut client = peer;
        let mut trusted = self.trusts(client);
        if !trusted && !should_warn_about(client) {
            return client;
        }
        for line in forwarded_for.into_iter().rev() {
            let entries = line.as_ref().rsplit(|byte| *byte == b',').map(<[u8]>::trim_ascii);
            for entry in entries.filter(|entry| !entry.is_empty()) {
                let next = parse_address(entry);
                if !trusted {
                    // Equal if the server has already put the forwarded address in the peer's place.
                    if next != client && should_warn_about(client) {
                        warn_of_shared_key(client);
                    }
                    return client;
                }
                // nginx writes `unix:` for a hop over a Unix socket.
                if next.is_none() && entry != b"unix:" {
                    return client;
                }
                client = next;
                trusted = self.trusts(client);
            }
        }
        if client.is_none() && !trusted && should_warn_about(client) {
            warn_of_shared_key(client);
        }
        client
    }
}

impl FromStr for TrustedProxies {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        Self::new([list])
    }
}

fn parse_network(word: &str) -> Result<IpNet, Error> {
    let invalid = |problem| Error::Invalid(format!("trusted proxy {} {problem}", quoted(word)));
    let network = word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from));
    let mut network = network.map_err(|_| {
        invalid("is not an address, a network such as 10.0.0.0/8, `loopback`, `private` or `unix`")
    })?;
    if let (IpAddr::V4(mapped), IpNet::V6(v6)) = (network.addr().to_canonical(), network)
        && let Some(prefix) = v6.prefix_len().checked_sub(96)
    {
        network = Ipv4Net::new_assert(mapped, prefix).into();
    }
    if network.prefix_len() == 0 {
        return Err(invalid("is every address, so any client could choose its own key"));
    }
    Ok(network)
}

/// Whether the peer has a private address, as a proxy would, and no warning has been logged yet.
fn should_warn_about(peer: Option<IpAddr>) -> bool {
    let is_private = |peer: IpAddr| PRIVATE.iter().any(|network| network.contains(&peer));
    !WARNED.load(Relaxed) && peer.is_none_or(|peer| is_private(peer.to_canonical()))
}

#[cold]
fn warn_of_shared_key(peer: Option<IpAddr>) {
    if WARNED.swap(true, Relaxed) {
        return;
    }
    warn(&match peer {
        Some(peer) => format!(
            "X-Forwarded-For from {peer} is ignored, so all clients behind it share one key; if \
             it is your proxy, add it to the trusted proxies"
        ),
        None => "requests with no peer address share the key `unknown`; if they come from your \
                 proxy over a Unix socket, add `unix` to the trusted proxies"
            .into(),
    });
}
