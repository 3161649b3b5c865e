//! A network that loses packets. Each node is known to the others by a port of the relay.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Ports;

#[derive(Default)]
pub(super) struct Switches {
    /// Cuts nodes 0 and 1 off from the rest.
    pub partitioned: AtomicBool,
    pub lost: AtomicU64,
    stopped: AtomicBool,
}

pub(super) struct Relay {
    pub switches: Arc<Switches>,
    fronts: Arc<[UdpSocket]>,
}

impl Relay {
    pub fn start(ports: &Ports, nodes: usize, loss_percent: u8) -> Self {
        let fronts: Arc<[_]> =
            (0..nodes).map(|_| UdpSocket::bind("127.0.0.1:0").unwrap()).collect();
        let switches = Arc::new(Switches::default());
        for to in 0..nodes {
            let (fronts, switches) = (fronts.clone(), switches.clone());
            let (first, target) = (ports.first, ports.address(to));
            fronts[to].set_read_timeout(Some(Duration::from_millis(200))).unwrap();
            std::thread::spawn(move || {
                let (mut buffer, mut rng) = ([0; 2048], fastrand::Rng::with_seed(to as u64));
                while !switches.stopped.load(Relaxed) {
                    let Ok((length, source)) = fronts[to].recv_from(&mut buffer) else { continue };
                    let from = usize::from(source.port().wrapping_sub(first));
                    let is_cut = switches.partitioned.load(Relaxed) && (from < 2) != (to < 2);
                    if is_cut || rng.u8(..100) < loss_percent {
                        switches.lost.fetch_add(1, Relaxed);
                    } else if let Some(front) = fronts.get(from) {
                        let _ = front.send_to(&buffer[..length], &target);
                    }
                }
            });
        }
        Self { switches, fronts }
    }

    pub fn address(&self, node: usize) -> String {
        self.fronts[node].local_addr().unwrap().to_string()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.switches.stopped.store(true, Relaxed);
    }
}
