//! The transport to Redis: one server, Sentinel or Cluster, with a deadline on every call.
//!
//! Make a [`Request`] with [`Request::command`] or [`Request::script`], and give it to the
//! [`Client`] with a slot (ignored off Cluster) and a deadline:
//!
//! | method | the [`Reply`] goes to | I/O is done by |
//! |---|---|---|
//! | [`Client::submit`] | a callback | the I/O thread |
//! | [`Client::send`] | a future, for any executor | the I/O thread |
//! | [`Client::call`] | the caller, which waits | the caller, if a connection is free |
//!
//! - `submit` and `send` never block. Each reply or fault is delivered once, by the deadline.
//!   Dropping a future does not take its call back.
//! - A callback runs on the client's one I/O thread, with no lock of the client's held. It may
//!   submit more calls, and must not block. If a call cannot start (the client is closed, say) it
//!   runs before `submit` returns, so hold no lock there that it takes.
//! - Calls are pipelined, and may run in any order. One that may have been applied is never sent
//!   again. NOSCRIPT, MOVED, ASK and failovers are followed.
//! - A call with less time left than a round trip is refused unsent. A timeout closes nothing.
//! - An `XREAD` with `BLOCK` gets a connection to itself, by any of the methods.
//! - The child of a fork gets its own connections and thread. Calls from before the fork are the
//!   parent's: their callbacks run only there, and in the child their futures give `MaybeApplied`.
//!
//! `route` picks a call's server from the `topology`, and the `reactor` runs a `pipeline` for each
//! server over connections from its `pool`. The `redis` crate encodes commands and parses replies.
//! Whatever can block without a bound (DNS, above all) runs on a short-lived thread.

mod address;
mod cluster;
mod connection;
mod dial;
mod fault;
mod login;
mod options;
mod pipeline;
mod pool;
mod reactor;
mod request;
mod route;
mod sentinel;
mod server;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "tls")]
mod tls;
mod topology;
#[cfg(feature = "tls")]
mod trust;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

pub(crate) use address::Address;
pub(crate) use cluster::hash_slot;
pub(crate) use dial::info_field;
pub(crate) use fault::{Fault, FaultKind, Reply};
pub(crate) use request::{Args, Request, Script};
use route::Router;

use crate::base::future::{Pending, promise};
use crate::base::process::PerProcess;

pub(crate) struct Client {
    address: Address,
    router: PerProcess<Arc<Router>>,
    /// Outside the router, so that it holds in the child of a fork.
    closed: AtomicBool,
}

impl Client {
    /// Does no I/O and starts no thread.
    pub fn new(address: Address) -> Self {
        Self { address, router: PerProcess::new(), closed: AtomicBool::new(false) }
    }

    /// Starts `request` on the primary that owns `slot`.
    pub fn submit(
        &self,
        slot: u16,
        request: Request,
        deadline: Instant,
        done: impl FnOnce(Reply) + Send + 'static,
    ) {
        match self.open_router() {
            Ok(router) => router.submit(slot, request, deadline, done),
            Err(fault) => done(Err(fault)),
        }
    }

    pub fn send(&self, slot: u16, request: Request, deadline: Instant) -> Pending<Reply> {
        let (promise, reply) = promise(|| Err(Fault::lost()));
        self.submit(slot, request, deadline, |reply| promise.complete(reply));
        reply
    }

    pub fn call(&self, slot: u16, request: Request, deadline: Instant) -> Reply {
        self.open_router()?.call(slot, request, deadline)
    }

    /// An id of the primary believed to own `slot`. It is 0 when that is unknown, and without
    /// Cluster.
    pub fn endpoint(&self, slot: u16) -> u64 {
        self.router.get().map_or(0, |router| router.endpoint(slot))
    }

    /// Ends every connection, and fails the calls in progress and all later ones. Does not wait.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.router().close();
    }

    fn router(&self) -> &Arc<Router> {
        self.router.get_or_init(|| Router::new(&self.address))
    }

    fn open_router(&self) -> Result<&Arc<Router>, Fault> {
        if self.closed.load(SeqCst) { Err(Fault::closed()) } else { Ok(self.router()) }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Some(router) = self.router.get() {
            router.close();
        }
    }
}
