//! A socket whose reads and writes share one deadline, or do not wait at all.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::{SockAddr, TcpKeepalive, Type};

use super::server::Server;
use crate::base::platform::is_linux;

/// The socket's own read timeout, set once. A prompt reply then costs one system call, and
/// only a slow one goes on to `poll`, which keeps the deadline exactly.
const QUICK_WAIT: Duration = Duration::from_millis(20);
/// Short enough to keep an idle connection alive in a NAT or a load balancer.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Within the milliseconds that every system's `poll` can count.
const LONGEST_POLL: Duration = Duration::from_secs(3600);

pub(super) struct Socket {
    inner: Arc<socket2::Socket>,
    /// Without one, a read or a write that would wait fails with `WouldBlock`.
    pub deadline: Option<Instant>,
}

/// Lets another thread end a socket's blocked call.
pub(super) struct ShutdownHandle(Weak<socket2::Socket>);

impl Socket {
    /// The name lookup can outlast `deadline`.
    pub fn connect(server: &Server, deadline: Instant) -> io::Result<Self> {
        let inner = match server {
            Server::Tcp { host, port } => connect_tcp(host, *port, deadline)?,
            Server::Unix(path) => connect(&SockAddr::unix(path)?, time_left(deadline)?)?,
        };
        inner.set_read_timeout(Some(QUICK_WAIT))?;
        // macOS ignores `MSG_DONTWAIT` on a write.
        inner.set_nonblocking(!is_linux())?;
        Ok(Self { inner: Arc::new(inner), deadline: Some(deadline) })
    }

    pub fn shutdown_handle(&self) -> ShutdownHandle {
        ShutdownHandle(Arc::downgrade(&self.inner))
    }

    /// Whether the server has neither closed the connection nor sent anything unasked.
    pub fn is_quiet(&self) -> bool {
        matches!(poll(&mut [PollFd::new(self, PollFlags::IN)], Duration::ZERO), Ok(false))
    }

    fn wait_for(&self, events: PollFlags) -> io::Result<()> {
        let deadline = self.deadline.ok_or(ErrorKind::WouldBlock)?;
        while !poll(&mut [PollFd::new(self, events)], time_left(deadline)?)? {}
        Ok(())
    }
}

/// Whether any is ready. It may return early.
pub(super) fn poll(watched: &mut [PollFd<'_>], timeout: Duration) -> io::Result<bool> {
    let timeout = Timespec::try_from(timeout.min(LONGEST_POLL)).unwrap_or_default();
    match rustix::event::poll(watched, Some(&timeout)) {
        Err(Errno::INTR | Errno::AGAIN) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut flags = match self.deadline.map(time_left).transpose()? {
            Some(left) if left >= 2 * QUICK_WAIT => RecvFlags::empty(),
            _ => RecvFlags::DONTWAIT,
        };
        loop {
            match rustix::net::recv(&*self, &mut *buffer, flags) {
                Err(Errno::INTR | Errno::AGAIN) => self.wait_for(PollFlags::IN)?,
                result => return Ok(result?.0),
            }
            flags = RecvFlags::DONTWAIT;
        }
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            // A C host does not ignore SIGPIPE.
            match self.inner.send_with_flags(bytes, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) {
                Err(error) if is_transient(&error) => self.wait_for(PollFlags::OUT)?,
                result => return result,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ShutdownHandle {
    pub fn is_live(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn shut_down(&self) {
        if let Some(socket) = self.0.upgrade() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn connect_tcp(host: &str, port: u16, deadline: Instant) -> io::Result<socket2::Socket> {
    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    let mut outcome = Err(io::Error::other("the name has no address"));
    for (tried, &address) in addresses.iter().enumerate() {
        // An address that drops packets must leave time for the others.
        let share = time_left(deadline)? / (addresses.len() - tried) as u32;
        outcome = connect(&address.into(), share);
        if outcome.is_ok() {
            break;
        }
    }
    let socket = outcome?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(socket)
}

fn connect(address: &SockAddr, timeout: Duration) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect_timeout(address, timeout)?;
    Ok(socket)
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or_else(|| ErrorKind::TimedOut.into())
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
