//! The store on real sockets.

mod limiter;
mod processes;
mod relay;

use std::net::{TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::api::builder::Builder;
use crate::api::limiter::Limiter;

const SECRET: &str = "correct-horse-battery-staple";
const LIMIT: u64 = 1_000_000;

fn builder(place: &str, peers: &str) -> Builder {
    let url = format!("gossip://127.0.0.1:{place}?peers={peers}&secret={SECRET}");
    Limiter::builder(&format!("{LIMIT}/366 days")).name("api").store(url).max_keys(10_000)
}

fn used(limiter: &Limiter, key: &str) -> u64 {
    LIMIT - limiter.peek(key, 0).remaining
}

/// Eight UDP ports, below those that the OS hands out. A TCP listener on the first keeps other
/// processes' tests off them. They are not probed, as a child that is spawned during a probe would
/// hold the port until it execs.
struct Ports {
    first: u16,
    _lock: TcpListener,
}

impl Ports {
    fn reserve() -> Self {
        static TAKEN: AtomicU16 = AtomicU16::new(0);
        let reserve = |_| {
            let block = (std::process::id() % 200) as u16 + TAKEN.fetch_add(1, Relaxed);
            let first = 10_300 + 8 * (block % 200);
            Some(Self { first, _lock: TcpListener::bind(("127.0.0.1", first)).ok()? })
        };
        (0..200).find_map(reserve).expect("free ports")
    }

    fn port(&self, number: usize) -> String {
        (self.first + number as u16).to_string()
    }

    fn address(&self, number: usize) -> String {
        format!("127.0.0.1:{}", self.port(number))
    }
}

fn is_free(port: u16) -> bool {
    UdpSocket::bind(("127.0.0.1", port)).is_ok()
}
