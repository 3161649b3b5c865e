//! Networks of addresses, and the keys that lie in them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::error::Error;
use super::key_prefix::split_prefix;
use super::text::quoted;

/// The bits before an IPv4 address that is carried in IPv6.
const IPV4_START: u8 = 96;
const LONGEST_TEXT: usize = "ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255/128".len();

/// No more of an IPv6 client's address is ever shown, since more could single out one subscriber.
const SHOWN_IPV6_BITS: u8 = 48;

/// A network, or one address. IPv4 is stored as IPv4-mapped IPv6, in `::ffff:0:0/96`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Network {
    pub address: u128,
    pub bits: u8,
}

impl Network {
    /// The network of this many bits around an address.
    pub(crate) fn new(address: u128, bits: u8) -> Self {
        let bits = bits.min(128);
        Self { address: address & !u128::MAX.checked_shr(bits.into()).unwrap_or(0), bits }
    }

    /// Parses a key as an address or a network, after any prefix of a route or a preflight.
    pub(crate) fn of_key(key: &[u8]) -> Option<Self> {
        let key = split_prefix(key).map_or(key, |(_, client)| client);
        if key.len() > LONGEST_TEXT
            || !matches!(key.first()?, b'0'..=b':' | b'a'..=b'f' | b'A'..=b'F')
        {
            return None;
        }
        let (address, bits) = parse_address_and_bits(str::from_utf8(key).ok()?)?;
        Some(Self::new(address, bits))
    }

    /// Parses a network that an operator has typed. `None` if the text is an ordinary key, such as
    /// a single address. A malformed network is an error, since as a key it would match no client.
    pub(crate) fn parse(text: &[u8]) -> Result<Option<Self>, Error> {
        let Some(text) =
            str::from_utf8(text).ok().map(str::trim).filter(|it| looks_like_network(it))
        else {
            return Ok(None);
        };
        let malformed =
            |why: &str| Error::Invalid(format!("{} is not a network: {why}", quoted(text)));
        let (address, bits) = parse_address_and_bits(text)
            .ok_or_else(|| malformed("write one like 198.51.100.0/24 or 2001:db8::/48"))?;
        let network = Self::new(address, bits);
        // Any address can name its /64, which is one IPv6 client.
        if network.address != address && bits != 64 {
            let why =
                format!("write {network} for the network, or the address alone for one client");
            return Err(malformed(&why));
        }
        Ok(Some(network))
    }

    pub(crate) fn is_ipv4(self) -> bool {
        self.bits >= IPV4_START && self.address >> 32 == 0xffff
    }

    /// The lengths of the networks that can contain this one. No IPv6 network contains IPv4.
    pub(crate) fn outer_lengths(self) -> std::ops::RangeInclusive<u8> {
        (if self.is_ipv4() { IPV4_START } else { 0 })..=self.bits
    }

    /// The network under which `top` groups this client. IPv4 is grouped by `ipv4_bits`, and IPv6
    /// by twice as many, since an IPv6 /48 compares to an IPv4 /24.
    pub(crate) fn group(self, ipv4_bits: u8) -> Self {
        Self::of_group(self.address, ipv4_bits)
    }

    /// [`Self::group`] from any address in the group.
    pub(crate) fn of_group(address: u128, ipv4_bits: u8) -> Self {
        if Self::new(address, 128).is_ipv4() {
            Self::new(address, IPV4_START + ipv4_bits.min(32))
        } else {
            Self::new(address, ipv4_bits.saturating_mul(2).min(SHOWN_IPV6_BITS))
        }
    }

    /// The network as text. A single address has no `/32` or `/128`.
    pub(crate) fn brief(self) -> String {
        let text = self.to_string();
        match text.split_once('/') {
            Some((address, _)) if self.bits == 128 => address.to_owned(),
            _ => text,
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_ipv4() {
            write!(f, "{}/{}", Ipv4Addr::from(self.address as u32), self.bits - IPV4_START)
        } else {
            write!(f, "{}/{}", Ipv6Addr::from(self.address), self.bits)
        }
    }
}

/// Parses `address` or `address/length`. Both results are in IPv6 terms.
fn parse_address_and_bits(text: &str) -> Option<(u128, u8)> {
    let (address, length) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
    let (address, start) = match address.parse().ok()? {
        IpAddr::V4(address) => (address.to_ipv6_mapped(), IPV4_START),
        IpAddr::V6(address) => (address, 0),
    };
    let bits = length.map_or(Some(128), |it| it.parse::<u8>().ok()?.checked_add(start))?;
    (bits <= 128).then_some((address.into(), bits))
}

/// Whether text looks like several addresses: `10.0/16`, `10.0.0.*` or `10.0.0.1-10.0.0.9`. A key
/// such as `192.0.2.1/login` does not.
fn looks_like_network(text: &str) -> bool {
    let is_dotted =
        |text: &str| text.contains('.') && text.chars().all(|c| ".*0123456789 ".contains(c));
    let has_colons = |text: &str| {
        text.matches(':').count() >= 2
            && text.chars().all(|c| c.is_ascii_hexdigit() || ":.[] ".contains(c))
    };
    match (text.split_once('/'), text.split_once('-')) {
        (Some((address, length)), _) => {
            let is_length =
                length.trim_start().chars().next().is_none_or(|c| "-0123456789".contains(c));
            is_length && (is_dotted(address) || has_colons(address))
        }
        (None, Some((first, last))) => {
            [first, last].iter().all(|it| it.trim().parse::<IpAddr>().is_ok())
        }
        (None, None) => is_dotted(text) && text.contains('*'),
    }
}
