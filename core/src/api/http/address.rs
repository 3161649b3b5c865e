//! Addresses as servers write them, and the keys that they become.

use std::fmt::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use arrayvec::ArrayString;

use crate::base::error::Error;
use crate::base::key::Key;

/// Reads an address with or without a port, brackets or a zone: `192.0.2.1`, `192.0.2.1:80`,
/// `2001:db8::1`, `[2001:db8::1]:80`, `fe80::1%eth0`. Anything else, such as the path of a Unix
/// socket, is `None`.
pub fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    if let Ok(address) = text.parse() {
        return Some(address);
    }
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return Some(socket.ip());
    }
    let host = text.strip_prefix('[').unwrap_or(text).split([']', '%']).next()?;
    host.parse().map(IpAddr::V6).ok()
}

/// How many leading bits of an IPv6 address name one client. The default is 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ipv6Prefix(u8);

impl Ipv6Prefix {
    /// Fails unless `bits` is from 1 to 128.
    pub fn new(bits: u64) -> Result<Self, Error> {
        match bits {
            1..=128 => Ok(Self(bits as u8)),
            _ => Err(Error::Invalid(format!("ipv6_prefix must be from 1 to 128, not {bits}"))),
        }
    }
}

impl Default for Ipv6Prefix {
    fn default() -> Self {
        Self(64)
    }
}

/// The text that a client is counted under: `192.0.2.1`, `2001:db8::/64`, or `unknown` for a peer
/// with no address.
///
/// One subscriber holds a whole IPv6 /64, so it is one key. An IPv4 address carried in IPv6
/// (`::ffff:192.0.2.1`, or `64:ff9b::192.0.2.1` behind a translator) is that IPv4 address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ClientKey(ArrayString<{ ClientKey::MAX_LEN }>);

impl ClientKey {
    /// No key is longer than this many bytes.
    pub const MAX_LEN: usize = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe/127".len();

    /// The key of a client at this address.
    pub fn of(address: Option<IpAddr>) -> Self {
        Self::with_prefix(address, Ipv6Prefix::default())
    }

    /// The key of a client that holds an IPv6 network of this size. At 128 it is the bare address.
    pub fn with_prefix(address: Option<IpAddr>, Ipv6Prefix(bits): Ipv6Prefix) -> Self {
        let mut text = ArrayString::new();
        match address.map(unwrap_ipv4) {
            None => text.push_str("unknown"),
            // By hand, because `Display` costs more than the check does.
            Some(IpAddr::V4(address)) => {
                for octet in address.octets() {
                    text.push_str(itoa::Buffer::new().format(octet));
                    text.push('.');
                }
                text.pop();
            }
            Some(IpAddr::V6(address)) => {
                let network = Ipv6Addr::from_bits(address.to_bits() & u128::MAX << (128 - bits));
                // `MAX_LEN` holds the longest, so no write fails.
                let _ = match bits {
                    128 => write!(text, "{network}"),
                    _ => write!(text, "{network}/{bits}"),
                };
            }
        }
        Self(text)
    }

    /// The key's text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, _, _]) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

impl Key for ClientKey {
    #[inline(always)]
    fn with_bytes<R>(&self, with: impl FnOnce(&[u8]) -> R) -> R {
        with(self.0.as_bytes())
    }
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
