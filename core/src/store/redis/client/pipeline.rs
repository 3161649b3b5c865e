//! The I/O thread's calls to one server.
//!
//! The calls share one connection, so that many go in each write. A stalled connection gets new
//! calls only if no other is available. It is closed only after a long silence, once all its calls
//! have timed out.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::connection::{CallResult, Connection, ServerCall};
use super::fault::{Fault, ServerFault};
use super::pool::{MAX_IDLE, Pool};

/// A connection has stalled when it owes a reply for this long, plus two round trips.
const STALL: Duration = Duration::from_millis(100);
const SILENCE: Duration = Duration::from_secs(3);

pub(super) struct Pipeline {
    pub pool: Arc<Pool>,
    /// The connections that owe replies.
    #[allow(clippy::vec_box, reason = "they come boxed from the pool, and go back to it")]
    pub busy: Vec<Box<Connection>>,
    unsent: VecDeque<ServerCall>,
    /// The last call of each connection that has just become idle.
    answered: Vec<(ServerCall, CallResult)>,
    /// Since when calls have had no connection to go on.
    waiting_since: Option<Instant>,
}

impl Pipeline {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self {
            pool,
            busy: Vec::new(),
            unsent: VecDeque::new(),
            answered: Vec::new(),
            waiting_since: None,
        }
    }

    pub fn push(&mut self, call: ServerCall) {
        self.unsent.push_back(call);
    }

    /// How soon the I/O thread must run this pipeline again if nothing happens. `None` if it has no
    /// work.
    pub fn poll_interval(&self) -> Option<Duration> {
        match (self.unsent.is_empty(), self.busy.is_empty()) {
            (false, _) => Some(STALL / 4),
            (true, false) => Some(SILENCE / 4),
            (true, true) => None,
        }
    }

    /// Finishes the calls whose replies have come on one of the busy connections. [`Self::deliver`]
    /// must follow.
    pub fn receive(&mut self, index: usize) {
        let (connection, server) = (&mut self.busy[index], &self.pool.server);
        let (now, mut youngest) = (Instant::now(), None);
        while !connection.is_idle() {
            match connection.receive(server) {
                Ok((awaited, outcome)) => {
                    // One sample for each write.
                    if youngest.replace(awaited.queued_at) != Some(awaited.queued_at) {
                        connection.active_at = now;
                        if !connection.is_exclusive {
                            self.pool.measure(awaited.queued_at, now);
                        }
                    }
                    match awaited.call {
                        Some(call) if connection.is_idle() => self.answered.push((call, outcome)),
                        Some(call) => call.finish(outcome),
                        None => {}
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => connection.abort(server, &error),
            }
        }
    }

    /// Gives idle connections back before their last calls finish, or a blocking caller that calls
    /// again at once would find none and dial another.
    pub fn deliver(&mut self) {
        if !self.answered.is_empty() {
            self.release(Instant::now());
            self.answered.drain(..).for_each(|(call, outcome)| call.finish(outcome));
        }
    }

    /// Writes what can be written, and gives idle connections back to the pool.
    pub fn send(&mut self, now: Instant, waker: &Waker) {
        self.release(now);
        loop {
            let has_filled = self.assign(now, waker);
            for connection in self.busy.iter_mut().filter(|connection| connection.wants_write()) {
                if let Err(error) = connection.flush()
                    && error.kind() != ErrorKind::WouldBlock
                {
                    connection.abort(&self.pool.server, &error);
                }
            }
            if !has_filled || self.unsent.is_empty() {
                return self.release(now);
            }
        }
    }

    fn release(&mut self, now: Instant) {
        let is_finished = |connection: &mut Box<Connection>| {
            let is_dead = connection.is_exclusive || now - connection.active_at >= SILENCE;
            connection.is_retired |= is_dead && !connection.is_idle() && connection.is_abandoned();
            connection.is_idle() || (connection.is_retired && connection.is_abandoned())
        };
        self.busy.extract_if(.., is_finished).for_each(|connection| self.pool.put(connection));
    }

    /// Moves unsent calls to connections. Returns whether any moved.
    fn assign(&mut self, now: Instant, waker: &Waker) -> bool {
        if self.unsent.is_empty() {
            self.waiting_since = None;
            return false;
        }
        let earliest_reply = self.pool.earliest_reply(now);
        let stall = STALL + 2 * self.pool.round_trip();
        let is_shared = |it: &Connection| !it.is_retired && !it.is_exclusive;
        let has_stalled = |it: &Connection| is_shared(it) && now - it.active_at >= stall;
        let stalled = self.busy.iter().filter(|it| has_stalled(it)).map(|it| it.active_at);
        // Two stalled connections suggest a broken network path. The idle ones would stall too, and
        // each would cost more calls.
        if let Some(second) = stalled.skip(1).max() {
            self.pool.drop_idle(second);
        }
        let mut shared = self.busy.iter().position(|it| is_shared(it) && !has_stalled(it));
        let (mut has_moved, mut blocking_reads) = (false, Vec::new());
        while let Some(call) = self.unsent.pop_front() {
            if call.deadline <= earliest_reply {
                call.finish(Err(self.pool.too_late()));
                continue;
            }
            let blocks = call.request.blocks;
            let found = match shared.filter(|_| !blocks) {
                Some(index) => Ok(self.busy[index].has_room().then_some(index)),
                None => self.take_connection(now, waker).or_else(|fault| {
                    // No new connection could be made. Either end may be out of descriptors while
                    // the server is only slow, so try a stalled one.
                    let is_left = |it: &Connection| {
                        !blocks && is_shared(it) && !it.is_overdue() && it.has_room()
                    };
                    self.busy.iter().rposition(|it| is_left(it)).map(Some).ok_or(fault)
                }),
            };
            match found {
                Ok(Some(index)) => {
                    self.busy[index].push(call, now);
                    if !blocks {
                        shared = Some(index);
                    }
                    has_moved = true;
                }
                Ok(None) if blocks => blocking_reads.push(call),
                Ok(None) => {
                    self.unsent.push_front(call);
                    break;
                }
                Err(fault) => call.finish(Err(ServerFault::relocate(fault))),
            }
        }
        for call in blocking_reads {
            self.unsent.push_front(call);
        }
        if self.unsent.is_empty() {
            self.waiting_since = None;
        }
        has_moved
    }

    fn take_connection(&mut self, now: Instant, waker: &Waker) -> Result<Option<usize>, Fault> {
        // A proxy may accept any number of connections for a shard that answers on none.
        let is_recent = |active_at| now - active_at < SILENCE;
        let shared = self.busy.iter().filter(|it| !it.is_exclusive);
        if shared.clone().count() >= MAX_IDLE && shared.map(|it| it.active_at).any(is_recent) {
            return Ok(None);
        }
        let taken = self.pool.take(now, *self.waiting_since.get_or_insert(now), waker)?;
        let Some(connection) = taken else { return Ok(None) };
        self.busy.push(connection);
        Ok(Some(self.busy.len() - 1))
    }

    /// Fails the calls whose time is up, and returns the next deadline.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        let cause = if self.busy.iter().any(|connection| connection.wants_write()) {
            "cannot send: timed out"
        } else {
            "timed out waiting for a connection"
        };
        let (server, unsent) = (&self.pool.server, &mut self.unsent);
        let next = self.busy.iter_mut().filter_map(|it| it.expire(server, now, unsent)).min();
        for call in std::mem::take(unsent) {
            if call.deadline <= now {
                call.finish(Err(self.pool.unsent(cause)));
            } else {
                unsent.push_back(call);
            }
        }
        unsent.iter().map(|call| call.deadline).chain(next).min()
    }
}

/// However the I/O thread ends its work, every call is answered.
impl Drop for Pipeline {
    fn drop(&mut self) {
        for connection in &mut self.busy {
            connection.abort(&self.pool.server, &ErrorKind::UnexpectedEof.into());
        }
        self.unsent.drain(..).for_each(|call| call.finish(Err(Fault::closed().into())));
    }
}
