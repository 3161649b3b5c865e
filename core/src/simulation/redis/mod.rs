//! A fleet on a model of Redis. This file runs its hosts, and `traffic.rs` carries their calls.

mod bucket;
mod clock;
mod controls;
mod counters;
#[cfg(test)]
mod handover;
mod host;
mod marks;
mod membership;
mod model;
mod month;
mod network;
mod traffic;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake};

#[cfg(test)]
pub(super) use membership::MEMBERSHIP_HORIZON;
pub(crate) use model::Model;
#[cfg(test)]
pub(super) use network::Weather;
pub(super) use network::{Cut, CutKind, Network};

use super::fleet::{Fleet, Load, Verdict, WAKE_DELAY, key_of};
use super::timeline::Timeline;
use crate::base::clock::Micros;
#[cfg(test)]
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::store::redis::client::Fault;
#[cfg(test)]
use crate::store::redis::client::FaultKind;
use crate::store::redis::protocol::{Config, Output};
use crate::store::settings::Settings;
use host::Host;
use traffic::{Message, Response, Trip};

/// A host's place in the fleet, and its id, which a restart changes.
#[derive(Clone, Copy)]
struct Address {
    node: usize,
    id: u64,
}

enum Event {
    /// The sync thread wakes, unless an earlier wake has replaced this one.
    Wake(Address),
    Arrive(Trip),
    Return(Trip, Result<Response, Fault>),
    /// A read has waited for a post for as long as it may.
    Unblock(u64),
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A verb or a renewal that is waiting.
struct Task(Pin<Box<dyn Future<Output = ()>>>, Arc<Woken>);

struct Process {
    host: Rc<Host>,
    tasks: Vec<Task>,
    wakes_at: Micros,
}

impl Process {
    fn start(&mut self, task: impl Future<Output = ()> + 'static) {
        self.tasks.push(Task(Box::pin(task), Arc::new(Woken(true.into()))));
    }

    /// Runs its tasks for as long as any can go on. Returns the calls to make, with their
    /// deadlines.
    fn settle(&mut self) -> Vec<(Message, Micros)> {
        let (host, mut messages) = (self.host.clone(), Vec::new());
        loop {
            for output in host.outputs.take() {
                match output {
                    Output::Call { call_id, call, deadline } => {
                        messages.push((Message::Call(call_id, call), deadline))
                    }
                    Output::Renew(renewal) => {
                        let limiter = host.limiters.iter().position(|it| it.id == renewal.member);
                        let verbs = host.verbs(limiter.expect("no limiter closes"));
                        self.start(async move { verbs.renew(renewal).await });
                    }
                    Output::Wake(waker) => waker.wake(),
                    Output::Log(_) | Output::NotifyFollowers(_) => {}
                }
            }
            let mut has_run = false;
            self.tasks.retain_mut(|Task(future, woken)| {
                let is_woken = woken.0.swap(false, Relaxed);
                has_run |= is_woken;
                !is_woken
                    || future
                        .as_mut()
                        .poll(&mut Context::from_waker(&woken.clone().into()))
                        .is_pending()
            });
            if !has_run {
                messages
                    .extend(host.asks.take().into_iter().map(|(ask, by)| (Message::Ask(ask), by)));
                return messages;
            }
        }
    }
}

pub(super) struct RedisFleet {
    pub network: Network,
    /// More than one makes it a Cluster.
    pub primaries: Vec<Model>,
    /// How far each primary's clock is ahead of the true time.
    pub clock_offsets: Vec<i64>,
    /// Whether nodes must find out that there are several, as behind one address.
    pub hides_shards: bool,
    /// How many limiters each node has. Clients take turns among them.
    pub limiters: usize,
    pub config: Config,
    /// How often a sync thread has woken.
    pub wakes: u64,
    settings: Settings,
    processes: Vec<Option<Process>>,
    timeline: Timeline<Event>,
    /// The reads that wait for a post, and how many ever have.
    blocked_reads: BTreeMap<u64, Trip>,
    blocked: u64,
    verdicts: Rc<RefCell<Vec<Verdict>>>,
    load: Load,
    rng: fastrand::Rng,
}

impl RedisFleet {
    /// No node runs until it is started.
    pub(super) fn new(
        settings: &Settings,
        primaries: usize,
        latency: Micros,
        now: Micros,
        seed: u64,
    ) -> Self {
        Self {
            network: Network { latency, ..Network::default() },
            primaries: (0..primaries).map(|_| Model::default()).collect(),
            clock_offsets: vec![0; primaries],
            hides_shards: false,
            limiters: 1,
            config: Config { follows_store: true, ..Config::of(settings) },
            wakes: 0,
            settings: settings.clone(),
            processes: Vec::new(),
            timeline: Timeline::new(now),
            blocked_reads: BTreeMap::new(),
            blocked: 0,
            verdicts: Rc::default(),
            load: Load::default(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub(super) fn now(&self) -> Micros {
        self.timeline.now()
    }

    pub(super) fn time_on(&self, primary: usize) -> Micros {
        self.now().wrapping_add_signed(self.clock_offsets[primary])
    }

    /// Starts a node, in place of any that was there, with its wall clock `skew` ahead.
    pub(super) fn start(&mut self, node: usize, skew: i64) -> Result<(), Error> {
        let is_sharded = self.primaries.len() > 1 && !self.hides_shards;
        let (id, wakes_at) = (self.rng.u64(..), self.now());
        let host =
            Host::new(id, &self.settings, self.config, self.limiters, is_sharded, wakes_at, skew)?;
        let host = Rc::new(host);
        self.processes.resize_with(self.processes.len().max(node + 1), || None);
        self.timeline.add(wakes_at, Event::Wake(Address { node, id: host.id }));
        self.processes[node] = Some(Process { host, tasks: Vec::new(), wakes_at });
        Ok(())
    }

    /// The node's host, with its clock brought up to now.
    pub(super) fn host(&self, node: usize) -> Option<&Rc<Host>> {
        let host = &self.processes.get(node)?.as_ref()?.host;
        host.move_to(self.now());
        Some(host)
    }

    /// A client's limiter, and its key there. Every limiter has the same keys.
    pub(super) fn place(&self, client: usize) -> (usize, [u8; 8]) {
        (client % self.limiters, key_of(client / self.limiters))
    }

    fn process(&mut self, at: Address) -> Option<&mut Process> {
        self.processes[at.node].as_mut().filter(|process| process.host.id == at.id)
    }

    /// Does something in a process, unless it has died, and then all that follows at once.
    fn enter(&mut self, at: Address, work: impl FnOnce(&mut Process)) {
        let now = self.now();
        let Some(process) = self.process(at) else { return };
        let host = process.host.clone();
        host.move_to(now);
        work(process);
        let messages = process.settle();
        let node = host.node.borrow();
        let woken_at = if node.wakeups().has_any() { now + WAKE_DELAY } else { Micros::MAX };
        let wakes_at = host.true_time(node.wake_at()).min(woken_at).max(now);
        if wakes_at < process.wakes_at {
            process.wakes_at = wakes_at;
            self.timeline.add(wakes_at, Event::Wake(at));
        }
        for (message, deadline) in messages {
            self.send(at, message, host.true_time(deadline));
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Wake(at) => self.wake(at),
            Event::Arrive(trip) => self.arrive(trip),
            Event::Return(trip, response) => self.end_trip(&trip, response),
            Event::Unblock(number) => self.unblock(number),
        }
    }

    /// The sync thread's turn.
    fn wake(&mut self, at: Address) {
        let now = self.now();
        if self.process(at).is_some_and(|process| process.wakes_at == now) {
            self.wakes += 1;
            self.enter(at, |process| {
                process.wakes_at = Micros::MAX;
                process.host.input(|_, _| ());
            });
        }
    }

    /// Starts one of a limiter's verbs on a node.
    pub(super) fn run<F: Future<Output = ()> + 'static>(
        &mut self,
        node: usize,
        verb: impl FnOnce(Rc<Host>) -> F,
    ) {
        if let Some(host) = self.host(node).cloned() {
            self.enter(Address { node, id: host.id }, |process| process.start(verb(host)));
        }
    }
}

#[cfg(test)]
impl RedisFleet {
    /// Kills a node. Its calls that are on their way still arrive.
    pub(super) fn crash(&mut self, node: usize) {
        self.processes[node] = None;
    }

    pub(super) fn restart_empty(&mut self, primary: usize) {
        self.primaries[primary].lose_data();
        // The first primary holds the stream, so every listener has lost its connection.
        let cut = (primary == 0).then(|| std::mem::take(&mut self.blocked_reads));
        for read in cut.into_iter().flat_map(BTreeMap::into_values) {
            self.end_trip(&read, Err(host::fault(FaultKind::MaybeApplied)));
        }
    }

    pub(super) fn with_host(&mut self, node: usize, work: impl FnOnce(&Rc<Host>)) {
        if let Some(id) = self.host(node).map(|host| host.id) {
            self.enter(Address { node, id }, |process| work(&process.host));
        }
    }

    /// The counters that hold a client's key, and its digest.
    pub(super) fn counters(&mut self, client: usize) -> (&mut counters::Counters, Digest) {
        let (limiter, key) = self.place(client);
        let digest = Digest::of(&key);
        let primary = self.primary_of(digest.tag());
        self.primaries[primary].now = self.time_on(primary);
        (self.primaries[primary].counters(&limiter.to_string().into()), digest)
    }

    pub(super) fn waiting_checks(&self) -> usize {
        self.processes.iter().flatten().map(|process| process.tasks.len()).sum()
    }
}

impl Fleet for RedisFleet {
    fn run_until(&mut self, time: Micros) {
        while let Some(event) = self.timeline.next_until(time) {
            self.handle(event);
        }
    }

    fn check(&mut self, node: usize, client: usize, cost: u32) {
        let ((limiter, key), began) = (self.place(client), self.now());
        let (verdicts, timeout) = (self.verdicts.clone(), self.config.timeout);
        self.run(node, async move |host| {
            let (verbs, request) =
                (host.verbs(limiter), &mut Request::new(&key, cost.into(), Intent::Check));
            let decision = match verbs.try_decide(request) {
                Some(decision) => decision,
                None => verbs.decide(request, host.uptime() + timeout).await,
            };
            verdicts.borrow_mut().push(Verdict {
                node,
                client,
                cost,
                began,
                ended: host.now(),
                decision,
            });
        });
    }

    fn take_verdicts(&mut self) -> Vec<Verdict> {
        self.verdicts.take()
    }

    fn partition(&mut self, nodes: usize, until: Micros) {
        let (primaries, during) = (0..self.primaries.len(), self.now()..until);
        self.network.cuts.push(Cut { nodes: 0..nodes, primaries, during, kind: CutKind::Silent });
    }

    fn has_converged(&self) -> bool {
        let live = || self.processes.iter().flatten();
        let count = live().count() as u32;
        live().all(|process| process.host.signals(0).nodes() == count)
    }

    fn load(&self) -> Load {
        self.load
    }
}
