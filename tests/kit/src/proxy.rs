//! A TCP proxy that breaks the link to a server in chosen ways.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use crate::Redis;
use crate::listener::Listener;

const BUFFER_SIZE: usize = 256 * 1024;

/// What happens to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is applied, and the connection stays open and silent for good.
    LoseReply,
    /// It is applied, and the connection is cut in place of the reply.
    CutBeforeReply,
    /// It is applied, half of the reply arrives, and the connection is cut.
    HalfReply,
    /// It is applied, and the reply comes this much later.
    DelayReply(Duration),
    /// It is applied, and the reply comes one byte at a time with this pause before each.
    DripReply(Duration),
    /// It is applied this much later, even if the client has gone by then.
    DelayRequest(Duration),
    /// Half of it reaches the server, and the connection is cut.
    CutMidRequest,
    /// Nothing passes in either direction. A connection that lost bytes stays silent for good.
    BlackHole,
}

pub struct Proxy {
    listener: Listener,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    standing: Option<Fault>,
    armed: Vec<(Fault, Vec<u8>)>,
    fired: usize,
    links: Vec<Weak<Link>>,
}

impl Proxy {
    pub fn start(server: &Redis) -> Self {
        Self::to_port(server.port())
    }

    /// A proxy to a loopback port, such as a server's TLS port.
    pub fn to_port(upstream: u16) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        let link = move |client, server| Link::open(client, server, &shared);
        Self { listener: Listener::start(upstream, link), state }
    }

    pub fn url(&self) -> String {
        self.listener.url()
    }

    pub fn port(&self) -> u16 {
        self.listener.port
    }

    /// Applies `fault` to every request until [`heal`](Self::heal).
    pub fn set(&self, fault: Fault) {
        self.state.lock().unwrap().standing = Some(fault);
    }

    /// Applies `fault` once, to the next request that contains `bytes`.
    pub fn arm(&self, fault: Fault, bytes: impl AsRef<[u8]>) {
        self.state.lock().unwrap().armed.push((fault, bytes.as_ref().to_vec()));
    }

    pub fn black_hole(&self) {
        self.set(Fault::BlackHole);
    }

    /// Cuts every open connection. New ones work.
    pub fn cut_all(&self) {
        let links = std::mem::take(&mut self.state.lock().unwrap().links);
        links.iter().filter_map(Weak::upgrade).for_each(|link| link.cut());
    }

    /// Clears the standing fault and the armed ones.
    pub fn heal(&self) {
        let mut state = self.state.lock().unwrap();
        state.standing = None;
        state.armed.clear();
    }

    /// How many requests a fault has hit.
    pub fn fired(&self) -> usize {
        self.state.lock().unwrap().fired
    }

    /// How many connections have been made through the proxy.
    pub fn accepted(&self) -> usize {
        self.listener.accepted()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut_all();
    }
}

impl State {
    /// The fault for the bytes of `seen` from `fresh` on. An armed pattern may begin before them.
    fn fault_for(&mut self, seen: &[u8], fresh: usize) -> Option<Fault> {
        let armed = self.armed.iter().position(|(_, bytes)| {
            let recent = &seen[(fresh + 1).saturating_sub(bytes.len())..];
            bytes.is_empty() || recent.windows(bytes.len()).any(|window| window == bytes)
        });
        let fault = armed.map(|index| self.armed.remove(index).0).or(self.standing);
        self.fired += usize::from(fault.is_some());
        fault
    }
}

/// One client's connection and its twin to the server.
struct Link {
    client: TcpStream,
    server: TcpStream,
    next_reply: Mutex<Option<Fault>>,
    silent: AtomicBool,
}

impl Link {
    fn open(client: TcpStream, server: TcpStream, state: &Arc<Mutex<State>>) {
        let link = Arc::new(Self {
            client,
            server,
            next_reply: Mutex::new(None),
            silent: AtomicBool::new(false),
        });
        state.lock().unwrap().links.push(Arc::downgrade(&link));
        for pump in [Self::pump_requests, Self::pump_replies] {
            let (link, state) = (Arc::clone(&link), Arc::clone(state));
            thread::spawn(move || {
                let _ = pump(&link, &state);
                link.cut();
            });
        }
    }

    fn pump_requests(&self, state: &Mutex<State>) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_SIZE];
        let mut seen = Vec::new();
        while let length @ 1.. = (&self.client).read(&mut buffer)? {
            if self.silent.load(SeqCst) {
                continue;
            }
            let request = &buffer[..length];
            seen.drain(..seen.len().saturating_sub(1024));
            seen.extend_from_slice(request);
            let fault = state.lock().unwrap().fault_for(&seen, seen.len() - length);
            match fault {
                Some(Fault::CutMidRequest) => {
                    return (&self.server).write_all(&request[..length / 2]);
                }
                Some(Fault::BlackHole) => {
                    self.silent.store(true, SeqCst);
                    continue;
                }
                Some(Fault::LoseReply) => self.silent.store(true, SeqCst),
                Some(Fault::DelayRequest(delay)) => thread::sleep(delay),
                Some(_) => *self.next_reply.lock().unwrap() = fault,
                None => {}
            }
            (&self.server).write_all(request)?;
        }
        Ok(())
    }

    fn pump_replies(&self, state: &Mutex<State>) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_SIZE];
        while let length @ 1.. = (&self.server).read(&mut buffer)? {
            let reply = &buffer[..length];
            let fault = self.next_reply.lock().unwrap().take();
            if state.lock().unwrap().standing == Some(Fault::BlackHole) {
                self.silent.store(true, SeqCst);
            }
            if self.silent.load(SeqCst) {
                continue;
            }
            match fault {
                Some(Fault::CutBeforeReply) => break,
                Some(Fault::HalfReply) => return (&self.client).write_all(&reply[..length / 2]),
                Some(Fault::DelayReply(delay)) => {
                    thread::sleep(delay);
                    (&self.client).write_all(reply)?;
                }
                Some(Fault::DripReply(pause)) => {
                    for byte in reply.chunks(1) {
                        thread::sleep(pause);
                        (&self.client).write_all(byte)?;
                    }
                }
                _ => (&self.client).write_all(reply)?,
            }
        }
        Ok(())
    }

    fn cut(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}
