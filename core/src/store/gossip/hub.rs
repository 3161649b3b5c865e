//! Drives one node on a real socket, for all the limiters of a process that share a URL.
//!
//! One thread waits for packets. Another waits for timers and for checks that signal an urgent key,
//! since a check can only unpark a thread. A third looks up the peers' names, if there are any.
//! Checks never take the lock.

use std::io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::address::{self, GossipAddress, ResolvedNames};
use super::protocol::{GossipNode, LogEvent, MAX_PACKET, Seeds};
use super::socket::{GossipSocket, InheritedSocket};
use crate::base::clock::{Clock, Micros, SECOND};
use crate::base::error::Error;
use crate::base::log::warn;
use crate::base::process::random;
use crate::base::thread::{catch_panic, lock, spawn, wait_while};

const LOOK_UP_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Hub {
    pub started: Instant,
    address: GossipAddress,
    inherited: Arc<InheritedSocket>,
    clock: Clock,
    state: Mutex<HubState>,
    /// Signalled after each input to the node, and when the hub stops.
    progress: Condvar,
    stopping: Condvar,
    timer: OnceLock<Thread>,
}

pub(super) struct HubState {
    pub node: GossipNode,
    pub last_error: Option<String>,
    /// `None` once the hub has stopped.
    socket: Option<Arc<GossipSocket>>,
    seeds: Seeds,
    wakes_at: Micros,
    quiet_until: Micros,
    /// Logged once the lock is free, since a logger may be slow or ask for the stats.
    to_log: Vec<String>,
    receiving: bool,
    stopped: bool,
}

impl HubState {
    /// Logs at most once a minute.
    fn fail(&mut self, now: Micros, problem: String) {
        if self.quiet_until <= now {
            self.quiet_until = now + 60 * SECOND;
            self.to_log.push(problem.clone());
        }
        self.last_error = Some(problem);
    }
}

impl Hub {
    /// If the socket's port is outside the address's range, the hub keeps trying to bind one inside
    /// it.
    pub fn start(
        address: GossipAddress,
        socket: GossipSocket,
        inherited: Arc<InheritedSocket>,
    ) -> Result<Arc<Self>, Error> {
        let clock = Clock::new(None);
        let node = GossipNode::new(clock.unix(clock.now()), address.config.clone(), random()?);
        let (peers, unresolved) = (address.numeric_peers(), address.has_names());
        let state = HubState {
            node,
            last_error: None,
            socket: None,
            seeds: Seeds { peers, unresolved, neighbours: Vec::new() },
            wakes_at: 0,
            quiet_until: 0,
            to_log: Vec::new(),
            receiving: true,
            stopped: false,
        };
        let hub = Arc::new(Self {
            started: Instant::now(),
            address,
            inherited,
            clock,
            state: Mutex::new(state),
            progress: Condvar::new(),
            stopping: Condvar::new(),
            timer: OnceLock::new(),
        });
        hub.use_socket(socket);
        let spawn = |name, run: fn(&Self)| {
            let own = hub.clone();
            spawn(name, move || run(&own)).map_err(|cause| {
                hub.stop(Instant::now());
                Error::Store(format!("cannot start a thread for gossip://: {cause}"))
            })
        };
        spawn("tidegate-gossip", Self::run_timers)?;
        spawn("tidegate-udp", Self::receive)?;
        if unresolved {
            spawn("tidegate-dns", Self::look_up)?;
        }
        Ok(hub)
    }

    pub fn inherited(&self) -> &Arc<InheritedSocket> {
        &self.inherited
    }

    /// The thread that a check should unpark when a key is urgent.
    pub fn timer(&self) -> Thread {
        self.timer.wait().clone()
    }

    fn wake_timer(&self) {
        if let Some(timer) = self.timer.get() {
            timer.unpark();
        }
    }

    /// Gives the node an input and sends what it answers. `None` if it panicked, in which case it
    /// starts again as a new node.
    pub fn with<T>(&self, input: impl FnOnce(&mut HubState, Micros) -> T) -> Option<T> {
        let mut state = lock(&self.state);
        let now = self.clock.unix(self.clock.now());
        let output = catch_panic(|| (input(&mut state, now), state.node.poll_timeout()));
        let due = output.as_ref().map_or(now + SECOND / 10, |(_, due)| *due);
        if let Err(panic) = &output {
            state.fail(now, format!("internal fault, so this node joins afresh: {panic}"));
            let HubState { node, seeds, .. } = &mut *state;
            let _ = catch_panic(|| {
                node.restart(now);
                node.handle_seeds(now, seeds.clone());
            });
        }
        while let Some((to, packet)) = state.node.poll_transmit() {
            if let Some(socket) = &state.socket {
                socket.send(to, &packet);
            }
        }
        while let Some(event) = state.node.poll_log_event() {
            if let LogEvent::Problem(text) = &event {
                state.last_error = Some(text.clone());
            }
            let (LogEvent::Problem(text) | LogEvent::Recovered(text)) = event;
            state.to_log.push(text);
        }
        if due < state.wakes_at {
            state.wakes_at = due;
            self.wake_timer();
        }
        let to_log = std::mem::take(&mut state.to_log);
        drop(state);
        self.progress.notify_all();
        for text in to_log {
            let _ = catch_panic(|| warn(&format!("gossip: {text}")));
        }
        output.ok().map(|(output, _)| output)
    }

    /// Waits until `done` holds or the deadline comes.
    pub fn wait(
        &self,
        deadline: Instant,
        mut done: impl FnMut(&HubState) -> bool,
    ) -> MutexGuard<'_, HubState> {
        wait_while(&self.progress, lock(&self.state), deadline, |state| !done(state)).0
    }

    /// Returns whether the hub is still running.
    fn pause(&self, time: Duration) -> bool {
        let (state, deadline) = (lock(&self.state), Instant::now() + time);
        wait_while(&self.stopping, state, deadline, |state| !state.stopped).1
    }

    fn use_socket(&self, socket: GossipSocket) {
        self.with(|state, now| {
            if state.stopped {
                return;
            }
            self.inherited.set(&socket);
            let (ip, own) = (socket.local.ip(), socket.local.port());
            let others = self.address.ports.clone().filter(|port| ![0, own].contains(port));
            state.seeds.neighbours = others.map(|port| SocketAddr::new(ip, port)).collect();
            if !self.address.has_port(own) {
                let problem = format!(
                    "the store's ports are all in use, so until one is free this process has UDP \
                     port {own}, which a firewall may block; give a wider range"
                );
                state.fail(now, problem);
            }
            let has_moved = state.socket.replace(Arc::new(socket)).is_some();
            state.node.handle_seeds(now, state.seeds.clone());
            if has_moved {
                // That sends every peer a packet, from which it learns the new address.
                state.node.handle_new_rates(now);
            }
        });
    }

    fn run_timers(&self) {
        self.timer.get_or_init(std::thread::current);
        loop {
            let wait = self.with(|state, now| {
                if state.stopped {
                    return None;
                }
                state.node.handle_timeout(now);
                state.wakes_at = state.node.poll_timeout();
                Some(Duration::from_micros(state.wakes_at.saturating_sub(now)))
            });
            match wait {
                // The lock is not fair, so a long job leaves gaps for the other threads.
                Some(Some(Duration::ZERO)) => std::thread::sleep(Duration::from_micros(50)),
                Some(Some(wait)) => std::thread::park_timeout(wait),
                Some(None) => return,
                None => _ = self.pause(RETRY_AFTER / 10),
            }
        }
    }

    fn receive(&self) {
        // One byte more, so that a longer packet is not cut to a length that passes.
        let mut buffer = [0; MAX_PACKET + 1];
        let (current, mut tried) = (|| lock(&self.state).socket.clone(), Instant::now());
        while let Some(socket) = current() {
            match socket.receive(&mut buffer) {
                Ok((0, _)) => {}
                Ok((length, from)) => {
                    self.with(|state, now| state.node.handle_packet(now, from, &buffer[..length]));
                }
                Err(cause) if matches!(cause.kind(), WouldBlock | TimedOut | Interrupted) => {}
                Err(cause) => {
                    self.with(|state, now| state.fail(now, format!("cannot receive: {cause}")));
                    self.pause(RETRY_AFTER / 10);
                }
            }
            if !self.address.has_port(socket.local.port()) && tried.elapsed() >= RETRY_AFTER {
                tried = Instant::now();
                if let Ok(freed) = GossipSocket::bind(&self.address) {
                    self.use_socket(freed);
                }
            }
        }
        self.with(|state, _| state.receiving = false);
    }

    fn look_up(&self) {
        let mut known = ResolvedNames::new();
        loop {
            let (peers, failure) = self.address.resolve_peers(&mut known, address::look_up);
            let pause = if failure.is_some() { RETRY_AFTER } else { LOOK_UP_EVERY };
            self.with(|state, now| {
                state.seeds.unresolved = failure.is_some() || peers.is_empty();
                state.seeds.peers = peers;
                if let Some(failure) = failure {
                    state.fail(now, failure);
                }
                state.node.handle_seeds(now, state.seeds.clone());
            });
            if !self.pause(pause) {
                return;
            }
        }
    }

    /// Says goodbye, and waits until the deadline for the port to be free.
    pub fn stop(&self, deadline: Instant) {
        self.with(|state, now| state.node.leave(now));
        let mut state = lock(&self.state);
        state.stopped = true;
        if let Some(socket) = state.socket.take() {
            socket.interrupt();
        }
        drop(state);
        self.stopping.notify_all();
        self.wake_timer();
        drop(self.wait(deadline, |state| !state.receiving));
    }
}
