//! One connection, and the calls on it that await their replies in order.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::time::Instant;

use redis::Value;

use super::fault::{Fault, FaultKind, Remedy, ServerFault};
use super::request::Request;
use super::server::Server;
use super::stream::{Stream, describe_io};
use crate::base::thread::catch_panic;

/// Calls are gathered into writes of about this size, and no larger buffer is kept.
const WRITE_SIZE: usize = 64 * 1024;

pub(super) type CallResult = Result<Value, ServerFault>;

/// A request for one server. `done` gets the request back, to send it elsewhere.
pub(super) struct ServerCall {
    pub request: Request,
    pub deadline: Instant,
    pub done: Box<dyn FnOnce(Request, CallResult) + Send>,
}

impl ServerCall {
    pub fn finish(self, outcome: CallResult) {
        // One caller's panic must not cost the others their replies.
        let _ = catch_panic(|| (self.done)(self.request, outcome));
    }
}

pub(super) struct Connection {
    pub stream: Stream,
    outgoing: Vec<u8>,
    /// The bytes queued and written since the connection opened. The unwritten ones are at the end
    /// of `outgoing`.
    queued: usize,
    written: usize,
    is_flushed: bool,
    awaited: VecDeque<Awaited>,
    /// The reply to the first call's `ASKING`.
    asking_reply: Option<Value>,
    /// When a reply last arrived, or a call was sent on the idle connection.
    pub active_at: Instant,
    /// A retired connection takes no more calls, and is closed after its last reply.
    pub is_retired: bool,
    /// Whether the latest call is a blocking read, which no other call may follow.
    pub is_exclusive: bool,
}

pub(super) struct Awaited {
    /// `None` if it has timed out, or if its caller reads the reply itself.
    pub call: Option<ServerCall>,
    pub queued_at: Instant,
    /// The value of `written` once the call's last byte is out. Redis cannot run it before that.
    end: usize,
    asking: bool,
    may_half_apply: bool,
}

impl Connection {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            outgoing: Vec::new(),
            queued: 0,
            written: 0,
            is_flushed: true,
            awaited: VecDeque::new(),
            asking_reply: None,
            active_at: Instant::now(),
            is_retired: false,
            is_exclusive: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.awaited.is_empty()
    }

    /// Whether every call that awaits a reply has timed out.
    pub fn is_abandoned(&self) -> bool {
        self.awaited.iter().all(|awaited| awaited.call.is_none())
    }

    /// Whether the oldest call that awaits a reply has timed out.
    pub fn is_overdue(&self) -> bool {
        self.awaited.front().is_some_and(|awaited| awaited.call.is_none())
    }

    pub fn has_room(&self) -> bool {
        self.outgoing.len() < WRITE_SIZE
    }

    pub fn wants_write(&self) -> bool {
        !self.is_flushed
    }

    pub fn push(&mut self, call: ServerCall, now: Instant) {
        let awaited = self.encode(&call.request, now);
        self.awaited.push_back(Awaited { call: Some(call), ..awaited });
    }

    fn encode(&mut self, request: &Request, now: Instant) -> Awaited {
        if self.is_idle() {
            self.active_at = now;
        }
        let before = self.outgoing.len();
        request.encode(&mut self.outgoing);
        self.queued += self.outgoing.len() - before;
        (self.is_flushed, self.is_exclusive) = (false, request.blocks);
        let (asking, may_half_apply) = (request.asking, request.may_half_apply());
        Awaited { call: None, queued_at: now, end: self.queued, asking, may_half_apply }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while self.written < self.queued {
            let start = self.outgoing.len() - (self.queued - self.written);
            self.written += self.stream.write(&self.outgoing[start..])?;
        }
        self.outgoing.clear();
        self.outgoing.shrink_to(2 * WRITE_SIZE);
        self.stream.flush()?;
        self.is_flushed = true;
        Ok(())
    }

    /// Reads the reply to the oldest call.
    pub fn receive(&mut self, server: &Server) -> io::Result<(Awaited, CallResult)> {
        if self.asking_reply.is_none() && self.awaited.front().is_some_and(|first| first.asking) {
            self.asking_reply = Some(self.stream.receive()?);
        }
        let reply = self.stream.receive()?;
        let awaited = self.awaited.pop_front().ok_or(ErrorKind::InvalidData)?;
        let error = match (self.asking_reply.take(), reply) {
            // A refused ASKING says more than the redirection that follows from it.
            (Some(Value::ServerError(refusal)), Value::ServerError(error))
                if error.code() == "MOVED" =>
            {
                refusal
            }
            (_, Value::ServerError(error)) => error,
            (_, value) => return Ok((awaited, Ok(value))),
        };
        let failure = ServerFault::from_reply(server, &error, awaited.may_half_apply);
        // A new connection logs in afresh, and its host name may lead to a new primary.
        self.is_retired |= matches!(failure.remedy, Remedy::Relocate) || error.code() == "NOAUTH";
        Ok((awaited, Err(failure)))
    }

    /// Makes one call on an idle connection, and waits for the reply on this thread. After a
    /// timeout the reply is still owed; after any other error the connection is retired.
    pub fn exchange(
        &mut self,
        server: &Server,
        request: &Request,
        now: Instant,
        deadline: Instant,
    ) -> CallResult {
        let awaited = self.encode(request, now);
        self.awaited.push_back(awaited);
        self.stream.socket.deadline = Some(deadline);
        let reply = self.flush().and_then(|()| self.receive(server));
        self.stream.socket.deadline = None;
        reply.map(|(_, outcome)| outcome).unwrap_or_else(|error| {
            let is_sent = self.written == self.queued;
            if !is_sent || self.is_exclusive || error.kind() != ErrorKind::TimedOut {
                self.abort(server, &error);
            }
            Err(unanswered(server, is_sent, &error))
        })
    }

    /// Fails the calls whose time is up, and returns the next deadline. A reply that comes later
    /// is read and dropped.
    pub fn expire(
        &mut self,
        server: &Server,
        now: Instant,
        unsent: &mut VecDeque<ServerCall>,
    ) -> Option<Instant> {
        let is_due = |call: &ServerCall| call.deadline <= now;
        let unwritten = self.awaited.partition_point(|awaited| awaited.end <= self.written);
        // Part of such a call may be on the wire, so nothing more can follow it.
        if self.awaited.range(unwritten..).filter_map(|awaited| awaited.call.as_ref()).any(is_due) {
            (self.queued, self.is_retired) = (self.written, true);
            unsent.extend(self.awaited.drain(unwritten..).filter_map(|awaited| awaited.call));
        }
        for awaited in &mut self.awaited {
            if let Some(call) = awaited.call.take_if(|call| is_due(call)) {
                call.finish(Err(unanswered(server, true, &ErrorKind::TimedOut.into())));
            }
        }
        self.awaited.iter().filter_map(|awaited| Some(awaited.call.as_ref()?.deadline)).min()
    }

    /// Fails every call, and retires the connection.
    pub fn abort(&mut self, server: &Server, error: &io::Error) {
        (self.queued, self.is_retired) = (self.written, true);
        for Awaited { call, end, .. } in self.awaited.drain(..) {
            if let Some(call) = call {
                call.finish(Err(unanswered(server, end <= self.written, error)));
            }
        }
    }
}

fn unanswered(server: &Server, is_sent: bool, error: &io::Error) -> ServerFault {
    let (kind, step) = if is_sent {
        (FaultKind::MaybeApplied, "no reply")
    } else {
        (FaultKind::NotApplied, "cannot send")
    };
    ServerFault::relocate(Fault::new(kind, server, format!("{step}: {}", describe_io(error))))
}
