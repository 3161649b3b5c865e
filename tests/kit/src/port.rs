//! Loopback ports that stay ours even while nothing listens on them.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the kernel's ephemeral ports, so no outgoing connection takes the port of a stopped server.
const PORTS: Range<u16> = 12_000..22_000;
/// A Cluster node also listens this far above its port.
const BUS_OFFSET: u16 = 10_000;

/// A reserved TCP port with no listener. Alone, it stands for a server that is down.
pub struct Port {
    number: u16,
    /// The UDP port of the same number: a lock that every test process honours.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let random = RandomState::new();
        let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
        (0..1000)
            .find_map(|attempt| {
                let number = PORTS.start + (random.hash_one(attempt) % PORTS.len() as u64) as u16;
                let _lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                (is_free(number) && is_free(number + BUS_OFFSET)).then_some(Self { number, _lock })
            })
            .expect("no free loopback port")
    }

    pub fn number(&self) -> u16 {
        self.number
    }
}
