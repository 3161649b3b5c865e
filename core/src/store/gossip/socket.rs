//! The UDP socket of a node.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use socket2::{Domain, SockRef, Type};

use super::address::GossipAddress;
use crate::base::process::epoch;

pub(super) struct GossipSocket {
    udp: UdpSocket,
    is_ipv6: bool,
    /// Where this host reaches it.
    pub local: SocketAddr,
}

impl GossipSocket {
    /// Takes the first free port of the range.
    pub fn bind(address: &GossipAddress) -> Result<Self, String> {
        Self::bind_among(address.ip, address.ports.clone())
    }

    pub fn bind_among(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<Self, String> {
        let (first, last) = ports.into_inner();
        for port in first..=last {
            match Self::bind_to(SocketAddr::new(ip, port)) {
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
                bound => {
                    return bound
                        .map_err(|why| format!("cannot bind UDP port {port} of {ip}: {why}"));
                }
            }
        }
        let taken = match last - first {
            0 => format!("UDP port {first} of {ip} is in use"),
            _ => format!("UDP ports {first}-{last} of {ip} are all in use"),
        };
        let wider = last.saturating_add(15);
        Err(format!("{taken}; each process needs its own, so give a range such as {first}-{wider}"))
    }

    fn bind_to(address: SocketAddr) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // The OS may grant less, which only means more repair after a burst.
        let _ = socket.set_recv_buffer_size(4 << 20);
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        socket.bind(&address.into())?;
        let udp = UdpSocket::from(socket);
        let mut local = udp.local_addr()?;
        // Also for `[::]`, since many containers have no `::1`.
        if local.ip().is_unspecified() {
            local.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Ok(Self { udp, is_ipv6: address.is_ipv6(), local })
    }

    /// Never waits. A failure is a lost packet, which the protocol expects.
    pub fn send(&self, mut to: SocketAddr, packet: &[u8]) {
        if self.is_ipv6
            && let IpAddr::V4(ip) = to.ip()
        {
            to.set_ip(ip.to_ipv6_mapped().into());
        }
        let _ = SockRef::from(&self.udp).send_to_with_flags(packet, &to.into(), libc::MSG_DONTWAIT);
    }

    /// Waits for a second at most.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let (length, mut from) = self.udp.recv_from(buffer)?;
        from.set_ip(from.ip().to_canonical());
        Ok((length, from))
    }

    /// Ends a wait in `receive`.
    pub fn interrupt(&self) {
        self.send(self.local, &[]);
    }
}

/// Lets a forked child close its copy of the parent's socket, which would otherwise keep the port
/// taken after the parent has gone. It has no lock, as the child could inherit one held.
#[derive(Default)]
pub(super) struct InheritedSocket {
    descriptor: AtomicI32,
    /// Zero for no socket.
    inode: AtomicU64,
    epoch: AtomicU64,
}

impl InheritedSocket {
    pub fn set(&self, socket: &GossipSocket) {
        let descriptor = socket.udp.as_raw_fd();
        self.epoch.store(epoch(), Relaxed);
        self.descriptor.store(descriptor, Relaxed);
        self.inode.store(socket_inode(descriptor).unwrap_or(0), Relaxed);
    }

    /// For one thread at a time. It does nothing in the process that made the socket.
    pub fn close(&self) {
        if self.epoch.load(Relaxed) == epoch() {
            return;
        }
        let (descriptor, inode) = (self.descriptor.load(Relaxed), self.inode.swap(0, Relaxed));
        if inode != 0 && socket_inode(descriptor) == Some(inode) {
            // SAFETY: it is still the parent's socket, whose owner a child never uses or drops.
            unsafe { libc::close(descriptor) };
        }
    }
}

fn socket_inode(descriptor: RawFd) -> Option<u64> {
    // SAFETY: the file is only asked for its metadata, which fails if it is closed, and is never
    // dropped.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    file.metadata().ok().filter(|found| found.file_type().is_socket()).map(|found| found.ino())
}
