//! The threads and connections that all of a process's limiters on one URL share.
//!
//! A coordinator wakes for timers and bells and never blocks on the network. Calls go to one
//! worker for each primary, so a frozen one holds up no other. A worker hands its reply straight
//! to the member and sends what follows from it. A listener reads notices.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::listener::Listener;
use super::member::Member;
use super::wire::{Server, Wire};
use crate::Error;
use crate::background::Pool;
use crate::client::{Address, Client, Fault, FaultKind};
use crate::clock::{Micros, SECOND, monotonic};
use crate::process::{PerProcess, contain, lock, spawn};
use crate::sync::{Call, Ticket};

static LINKS: PerProcess<Mutex<HashMap<Address, Arc<Link>>>> = PerProcess::new();

/// A worker ends after this long with no call, as its server may have left the Cluster.
const WORKER_IDLE: Duration = Duration::from_secs(60);

type Job = (Arc<Member>, Ticket, Call);

pub(super) struct Link {
    pub address: Address,
    pub server: Arc<Server>,
    pub listener: Listener,
    /// For lease renewals.
    pub pool: Pool,
    members: Mutex<Vec<Arc<Member>>>,
    workers: Mutex<HashMap<u64, Sender<Job>>>,
    coordinator: OnceLock<Thread>,
    /// When the coordinator will next wake by itself.
    wakes_at: AtomicU64,
    /// When a member last gave up on closing, unless the store has answered since.
    pub given_up_at: Mutex<Option<Instant>>,
    closed: AtomicBool,
}

pub(super) fn no_thread(cause: std::io::Error) -> Error {
    Error::Store(format!("cannot start a sync thread: {cause}"))
}

impl Link {
    /// Puts a new member on the link for this address, which is started if there is none.
    pub(super) fn join(
        address: &Address,
        make: impl FnOnce(Arc<Self>) -> Result<Member, Error>,
    ) -> Result<Arc<Member>, Error> {
        let mut links = lock(LINKS.get_or_init(Mutex::default));
        let link = links.get(address).cloned().map_or_else(|| Self::start(address), Ok)?;
        let member = make(link.clone()).map(Arc::new);
        let mut members = lock(&link.members);
        members.extend(member.as_ref().ok().cloned());
        if members.is_empty() {
            link.close();
        } else {
            links.insert(address.clone(), link.clone());
            link.wake();
        }
        member
    }

    fn start(address: &Address) -> Result<Arc<Self>, Error> {
        let link = Arc::new(Self {
            address: address.clone(),
            server: Arc::new(Server::new(Client::new(address.clone()))),
            listener: Listener::new()?,
            pool: Pool::new(),
            members: Mutex::default(),
            workers: Mutex::default(),
            coordinator: OnceLock::new(),
            wakes_at: AtomicU64::new(Micros::MAX),
            given_up_at: Mutex::default(),
            closed: AtomicBool::new(false),
        });
        let coordinating = link.clone();
        spawn("tidegate-sync", move || coordinating.coordinate()).map_err(no_thread)?;
        Listener::start(link.clone()).inspect_err(|_| link.close())?;
        Ok(link)
    }

    /// The link closes with its last member.
    pub(super) fn leave(&self, member: &Member) {
        let mut links = lock(LINKS.get_or_init(Mutex::default));
        let mut members = lock(&self.members);
        members.retain(|other| !std::ptr::eq(&**other, member));
        if members.is_empty() && !self.is_closed() {
            links.remove(&self.address);
            self.close();
        }
    }

    fn close(&self) {
        self.closed.store(true, SeqCst);
        lock(&self.workers).clear();
        self.server.client.close();
        self.listener.wake();
        self.wake();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub(super) fn members(&self) -> Vec<Arc<Member>> {
        lock(&self.members).clone()
    }

    fn coordinate(&self) {
        self.coordinator.get_or_init(std::thread::current);
        while !self.is_closed() {
            // Until it is set again, any other thread's new timer unparks this one.
            self.wakes_at.store(Micros::MAX, SeqCst);
            let wakes =
                self.members().into_iter().filter_map(|member| contain(|| member.tend()).ok());
            let wakes_at = wakes.fold(monotonic() + SECOND, Micros::min);
            self.wakes_at.store(wakes_at, SeqCst);
            std::thread::park_timeout(Duration::from_micros(wakes_at.saturating_sub(monotonic())));
        }
    }

    /// Makes sure that the coordinator tends the members by this time.
    pub(super) fn wake_by(&self, time: Micros) {
        if time < self.wakes_at.load(SeqCst) {
            self.wake();
        }
    }

    /// A coordinator that has yet to start needs no waking.
    fn wake(&self) {
        self.coordinator.get().inspect(|thread| thread.unpark());
    }

    /// Queues a call for its primary's worker. Without a worker it returns the fault to answer with.
    pub(super) fn send(
        &self,
        member: &Arc<Member>,
        ticket: Ticket,
        call: Call,
    ) -> Result<(), Fault> {
        let endpoint = self.server.client.endpoint(Wire::slot_of(&call));
        let not_sent = |message: String| Fault { kind: FaultKind::NotApplied, message };
        let mut workers = lock(&self.workers);
        if self.is_closed() {
            return Ok(());
        }
        let worker = match workers.remove(&endpoint) {
            Some(worker) => worker,
            None => {
                let (worker, jobs) = channel();
                let link = member.link.clone();
                spawn("tidegate-redis", move || link.work(endpoint, &jobs))
                    .map_err(|cause| not_sent(no_thread(cause).to_string()))?;
                worker
            }
        };
        worker
            .send((member.clone(), ticket, call))
            .map_err(|_| not_sent("a sync thread has ended".into()))?;
        workers.insert(endpoint, worker);
        Ok(())
    }

    fn work(&self, endpoint: u64, jobs: &Receiver<Job>) {
        while let Some((member, ticket, call)) = self.next_job(endpoint, jobs) {
            let reply = contain(|| member.wire.call(&call, Instant::now() + member.timeout));
            let reply = reply.unwrap_or_else(|cause| {
                Err(Fault {
                    kind: FaultKind::MaybeApplied,
                    message: format!("a call to the store failed: {cause}"),
                })
            });
            if reply.is_ok() {
                *lock(&self.given_up_at) = None;
            }
            let _ = contain(|| member.drive(|node, now| node.handle_reply(now, ticket, reply)));
        }
    }

    fn next_job(&self, endpoint: u64, jobs: &Receiver<Job>) -> Option<Job> {
        match jobs.recv_timeout(WORKER_IDLE) {
            Err(RecvTimeoutError::Timeout) => {
                // Jobs are queued under this lock, so none can be left behind.
                let mut workers = lock(&self.workers);
                jobs.try_recv().inspect_err(|_| drop(workers.remove(&endpoint))).ok()
            }
            job => job.ok(),
        }
    }
}
