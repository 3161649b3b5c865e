//! The idle connections to one server, the dials that make more, and its round trip.
//!
//! Each dial runs on a short-lived thread. One that outlasts its call still serves the next.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::dial::Dialer;
use super::fault::{Fault, FaultKind, ServerFault};
use super::server::Server;
use super::socket::ShutdownHandle;
use crate::base::thread::{lock, spawn};

/// How many blocking callers may do their own I/O at once. Further callers share the pipeline.
const MAX_LENT: usize = 6;
/// One for each of those callers, one for the pipeline and one for a blocking read.
pub(super) const MAX_IDLE: usize = MAX_LENT + 2;
/// Connections left over from a busy spell are closed after this long, as Redis has only so many.
const SURPLUS_IDLE: Duration = Duration::from_secs(60);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// While calls wait, dials start this far apart, so that those lost in a partition do not hold
/// up recovery.
const DIAL_STAGGER: Duration = Duration::from_millis(400);
pub(super) const MAX_DIALS: usize = 20;
/// Paces the dials to a server that refuses them.
const REDIAL_PAUSE: Duration = Duration::from_millis(5);
/// A connection idle for longer is checked before use: a request sent on one that the server
/// has closed would count as maybe applied. A busy connection is spared the system call.
const TRUSTED_IDLE: Duration = Duration::from_millis(1);

pub(super) struct Pool {
    pub server: Server,
    dialer: Arc<Dialer>,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// The most recently used is last.
    #[allow(clippy::vec_box, reason = "a connection is large, and moves in and out on each call")]
    idle: Vec<Box<Connection>>,
    /// One for every open connection, idle or in use.
    shutdown_handles: Vec<ShutdownHandle>,
    lent: usize,
    /// Woken when a connection becomes free or a dial fails.
    waiter: Option<Waker>,
    dialing: usize,
    last_dial: Option<Instant>,
    /// The latest dial to finish: its time, and the fault if it failed.
    outcome: Option<(Instant, Option<Fault>)>,
    failed_at: Option<Instant>,
    round_trip: Duration,
    measured_at: Option<Instant>,
    closed: bool,
}

impl Pool {
    pub fn new(server: Server, dialer: Arc<Dialer>) -> Arc<Self> {
        Arc::new(Self { server, dialer, state: Mutex::default() })
    }

    /// An idle connection for a blocking caller. If there is none, one is dialled for next time.
    pub fn lend(self: &Arc<Self>, now: Instant, is_exclusive: bool) -> Option<Box<Connection>> {
        let mut state = lock(&self.state);
        if state.lent >= MAX_LENT && !is_exclusive {
            return None;
        }
        let connection = state.pop_idle(now);
        if connection.is_some() {
            state.lent += usize::from(!is_exclusive);
        } else if !state.closed && state.wants_spare(now) {
            let _ = self.start_dial(&mut state, now);
        }
        connection
    }

    pub fn end_loan(&self, is_exclusive: bool) {
        lock(&self.state).lent -= usize::from(!is_exclusive);
    }

    /// An idle connection, or else `waiter` is woken when it is worth asking again. Fails if a
    /// dial has failed since `waiting_since`.
    pub fn take(
        self: &Arc<Self>,
        now: Instant,
        waiting_since: Instant,
        waiter: &Waker,
    ) -> Result<Option<Box<Connection>>, Fault> {
        let mut state = lock(&self.state);
        if state.closed {
            return Err(Fault::closed());
        }
        if let Some(connection) = state.pop_idle(now) {
            return Ok(Some(connection));
        }
        if let Some(fault) = state.failure().filter(|_| state.failed_at > Some(waiting_since)) {
            return Err(fault.clone());
        }
        if state.dialing == 0 || state.is_dial_overdue(now) {
            self.start_dial(&mut state, now)?;
        }
        state.waiter = Some(waiter.clone());
        Ok(None)
    }

    /// Takes back a connection that owes no reply. If it is retired, the idle connections are
    /// closed too, since the same cause applies to them.
    pub fn put(&self, connection: Box<Connection>) {
        if connection.is_retired {
            return self.drop_idle(Instant::now());
        }
        let mut state = lock(&self.state);
        state.push_idle(connection);
        wake_waiter(state);
    }

    pub fn drop_idle(&self, unused_since: Instant) {
        lock(&self.state).idle.retain(|connection| connection.active_at > unused_since);
    }

    /// Updates the round-trip estimate. It falls at once, and at most doubles in each round trip,
    /// so that one slow spell does not get calls refused.
    pub fn measure(&self, sent: Instant, answered: Instant) {
        let (mut state, sample) = (lock(&self.state), answered - sent);
        if sample < state.round_trip || state.measured_at <= Some(sent) {
            state.round_trip = sample.min(2 * state.round_trip + Duration::from_millis(1));
            state.measured_at = Some(answered);
        }
    }

    pub fn round_trip(&self) -> Duration {
        lock(&self.state).round_trip
    }

    /// The earliest that a call sent now could be answered. An old estimate counts for nothing,
    /// as it could otherwise refuse the very calls that would correct it.
    pub fn earliest_reply(&self, now: Instant) -> Instant {
        let state = lock(&self.state);
        let lifetime = (8 * state.round_trip).min(Duration::from_secs(1));
        let is_fresh = state.measured_at.is_some_and(|measured| now < measured + lifetime);
        if is_fresh { now + state.round_trip } else { now }
    }

    /// For a call that ran out of time before it was sent.
    pub fn unsent(&self, cause: &str) -> ServerFault {
        let fault = lock(&self.state).failure().cloned();
        let fault = fault.unwrap_or_else(|| Fault::new(FaultKind::NotApplied, &self.server, cause));
        ServerFault::relocate(fault)
    }

    pub fn too_late(&self) -> ServerFault {
        let cause = "timed out: too little time was left for a round trip";
        Fault::new(FaultKind::NotApplied, &self.server, cause).into()
    }

    /// Whether the latest attempt to connect failed.
    pub fn is_unreachable(&self) -> bool {
        lock(&self.state).failure().is_some()
    }

    /// Ends every connection, also those in use, and fails all later calls.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        for handle in state.shutdown_handles.drain(..) {
            handle.shut_down();
        }
        state.idle.clear();
        wake_waiter(state);
    }

    #[cold]
    fn start_dial(self: &Arc<Self>, state: &mut PoolState, now: Instant) -> Result<(), Fault> {
        let pool = Arc::clone(self);
        let pause = if state.failure().is_some() { REDIAL_PAUSE } else { Duration::ZERO };
        spawn("tidegate-dial", move || {
            std::thread::sleep(pause);
            pool.finish_dial(now, pool.dialer.dial(&pool.server, Instant::now() + DIAL_TIMEOUT));
        })
        .map_err(Fault::no_thread)?;
        state.dialing += 1;
        state.last_dial = Some(now);
        Ok(())
    }

    fn finish_dial(&self, began: Instant, result: Result<Connection, Fault>) {
        let (mut state, now) = (lock(&self.state), Instant::now());
        state.dialing -= 1;
        match result {
            Ok(connection) => {
                state.outcome = Some((now, None));
                state.shutdown_handles.retain(ShutdownHandle::is_live);
                state.shutdown_handles.push(connection.stream.socket.shutdown_handle());
                state.push_idle(Box::new(connection));
            }
            // A later dial's result overrides this failure.
            Err(_) if state.outcome.as_ref().is_some_and(|(latest, _)| *latest > began) => {}
            Err(fault) => {
                state.outcome = Some((began, Some(fault)));
                // A dial that hung says nothing about the younger ones that calls wait for.
                if now - began < DIAL_TIMEOUT {
                    state.failed_at = Some(now);
                }
            }
        }
        wake_waiter(state);
    }
}

fn wake_waiter(mut state: MutexGuard<'_, PoolState>) {
    let waiter = state.waiter.take();
    drop(state);
    if let Some(waiter) = waiter {
        waiter.wake();
    }
}

impl PoolState {
    fn failure(&self) -> Option<&Fault> {
        self.outcome.as_ref()?.1.as_ref()
    }

    fn pop_idle(&mut self, now: Instant) -> Option<Box<Connection>> {
        std::iter::from_fn(|| self.idle.pop())
            .find(|idle| now - idle.active_at < TRUSTED_IDLE || idle.stream.socket.is_quiet())
    }

    fn push_idle(&mut self, connection: Box<Connection>) {
        let is_surplus = |oldest: &Connection| {
            self.idle.len() == MAX_IDLE || oldest.active_at + SURPLUS_IDLE < connection.active_at
        };
        if self.idle.first().is_some_and(|oldest| is_surplus(oldest)) {
            self.idle.remove(0);
        }
        if !self.closed {
            self.idle.push(connection);
        }
    }

    fn is_dial_overdue(&self, now: Instant) -> bool {
        self.dialing < MAX_DIALS && self.last_dial.is_none_or(|last| now - last >= DIAL_STAGGER)
    }

    fn wants_spare(&self, now: Instant) -> bool {
        let open = self.shutdown_handles.iter().filter(|handle| handle.is_live()).count();
        open + self.dialing <= MAX_LENT && (self.failure().is_none() || self.is_dial_overdue(now))
    }
}
