//! A link runs one protocol [`Node`]: it has the node's lock, its connections, and the sync thread
//! that wakes for its timers and for checks.
//!
//! A thread that gives the node an input also polls it, unlocks it, and then carries out its
//! outputs. None of that blocks. Replies come in on the client's I/O thread.
//!
//! Locks are taken in this order: `LINKS`, a link's state, a table's leases.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::evictions::Evictions;
use super::log::Log;
use super::names::escape;
use super::wire::Wire;
use crate::base::clock::{Clock, Micros, monotonic};
use crate::base::error::Error;
use crate::base::process::{PerProcess, random};
use crate::base::thread::{catch_panic, lock, spawn};
use crate::local::rate_set::RateSet;
use crate::local::signals::Wakeups;
use crate::store::redis::client::{Address, Client, Fault};
use crate::store::redis::host::{Host, HostGroup};
use crate::store::redis::protocol::{
    AskAttempt, AskReply, Call, CallId, Config, Driver, Handle, LedTables, MemberId, Node, Output,
    Verbs,
};
use crate::store::settings::Settings;
use crate::store::task;

/// A URL has one link, and more only while several limiters of one name are open on it. Each has
/// its own table, so they must hear and count each other like any two nodes.
static LINKS: PerProcess<Mutex<HashMap<Address, Vec<Arc<Link>>>>> = PerProcess::new();

pub(super) struct Link {
    address: Address,
    pub client: Arc<Client>,
    pub wire: Wire,
    wakeups: Arc<Wakeups>,
    state: Mutex<LinkState>,
    /// The time for which closing limiters last waited in vain for the whole store.
    pub given_up: Mutex<Option<Range<Micros>>>,
}

struct LinkState {
    node: Node,
    members: HashMap<MemberId, Arc<LinkMember>>,
    names: HashMap<Arc<str>, MemberId>,
    periodic_tasks: HashMap<MemberId, Arc<dyn PeriodicTask>>,
    /// When the sync thread will next wake by itself. `None` tells it to end.
    alarm: Option<Micros>,
}

/// Work that the sync thread runs on a timer, for a member that makes calls of its own.
pub(super) trait PeriodicTask: Send + Sync {
    /// Does what is due, without blocking. Returns when it next has something to do.
    fn poll(self: Arc<Self>) -> Micros;
}

/// One limiter on a link.
pub(super) struct LinkMember {
    pub link: Arc<Link>,
    pub handle: Handle,
    pub log: Arc<Log>,
    /// The group that this member leads, if it syncs a host's limiter.
    pub group: Option<Arc<HostGroup>>,
}

pub(super) fn instant_of(time: Micros) -> Instant {
    Instant::now() + Duration::from_micros(time.saturating_sub(monotonic()))
}

impl Link {
    /// Puts a limiter on the link for this address, which is started if there is none.
    pub(super) fn join(
        address: &Address,
        settings: &Settings,
        rate_set: &RateSet,
        host: Option<&Host>,
    ) -> Result<Arc<LinkMember>, Error> {
        let given_name = settings.name.as_deref().unwrap_or_default();
        Self::join_as(
            escape(given_name, settings.dry_run).into(),
            address,
            settings,
            rate_set,
            host,
        )
    }

    /// [`Self::join`] under a name that is already escaped.
    pub(super) fn join_as(
        name: Arc<str>,
        address: &Address,
        settings: &Settings,
        rate_set: &RateSet,
        host: Option<&Host>,
    ) -> Result<Arc<LinkMember>, Error> {
        let given_name = settings.name.as_deref().unwrap_or_default();
        let mut links = lock(LINKS.get_or_init(Mutex::default));
        let lacks_name = |link: &&Arc<Self>| !lock(&link.state).names.contains_key(&name);
        let link = match links.get(address).and_then(|links| links.iter().find(lacks_name)) {
            Some(link) => link.clone(),
            None => {
                let link = Self::start(address)?;
                links.entry(address.clone()).or_default().push(link.clone());
                link
            }
        };
        let mut state = lock(&link.state);
        let (config, log) = (Config::of(settings), Log::new(given_name));
        let handle = match host {
            Some(host) => {
                let host_state = host.tables.host_state.clone();
                state.node.add_participant(name.clone(), rate_set, config, host_state)
            }
            None => state.node.add(name.clone(), rate_set, config, monotonic()),
        };
        let member = Arc::new(LinkMember { link: link.clone(), handle, log, group: None });
        state.names.insert(name, member.handle.id);
        state.members.insert(member.handle.id, member.clone());
        drop(state);
        link.wakeups.wake_thread();
        Ok(member)
    }

    /// Starts syncing a participant's host, under a term that it has taken.
    pub(super) fn lead(
        self: &Arc<Self>,
        participant: &LinkMember,
        group: &Arc<HostGroup>,
        tables: &LedTables,
        term: u64,
        is_gone: bool,
    ) -> Option<Arc<LinkMember>> {
        let mut state = lock(&self.state);
        state.node.set_name(self.wire.identity.current());
        let handle = catch_panic(|| {
            state.node.lead(&participant.handle, tables, term, is_gone, monotonic())
        })
        .ok()?;
        let (log, group) = (participant.log.clone(), Some(group.clone()));
        let member = Arc::new(LinkMember { link: self.clone(), handle, log, group });
        state.members.insert(member.handle.id, member.clone());
        Some(member)
    }

    /// Undoes [`Self::lead`].
    pub(super) fn resign(&self, led: &Handle) {
        let mut state = lock(&self.state);
        state.node.publish(led.id, monotonic());
        state.node.remove(led.id);
        state.members.remove(&led.id);
        self.wakeups.wake_thread();
    }

    fn start(address: &Address) -> Result<Arc<Self>, Error> {
        let now = monotonic();
        let node = Node::new(address.is_cluster(), now, Clock::new(None).unix(now), random()?);
        let link = Arc::new(Self {
            address: address.clone(),
            client: Arc::new(Client::new(address.clone())),
            wire: Wire::new()?,
            wakeups: node.wakeups().clone(),
            state: Mutex::new(LinkState {
                node,
                members: HashMap::new(),
                names: HashMap::new(),
                periodic_tasks: HashMap::new(),
                alarm: Some(0),
            }),
            given_up: Mutex::default(),
        });
        let running = link.clone();
        spawn("tidegate-sync", move || running.run())
            .map_err(|cause| Error::Store(format!("cannot start a sync thread: {cause}")))?;
        Ok(link)
    }

    /// Has the sync thread poll a task until the member with this id is removed.
    pub(super) fn add_periodic_task(&self, id: MemberId, periodic: Arc<dyn PeriodicTask>) {
        lock(&self.state).periodic_tasks.insert(id, periodic);
        self.wake();
    }

    /// Has the sync thread poll the periodic tasks now.
    pub(super) fn wake(&self) {
        self.wakeups.wake_thread();
    }

    /// Removes a limiter. Returns whether it was the last, in which case no other can join this
    /// link.
    pub(super) fn remove(&self, handle: &Handle) -> bool {
        let mut links = lock(LINKS.get_or_init(Mutex::default));
        let mut state = lock(&self.state);
        state.node.remove(handle.id);
        state.names.remove(&handle.name);
        state.members.remove(&handle.id);
        state.periodic_tasks.remove(&handle.id);
        if state.members.is_empty() {
            links
                .entry(self.address.clone())
                .and_modify(|all| all.retain(|it| !std::ptr::eq(&**it, self)));
            links.retain(|_, all| !all.is_empty());
        }
        self.wakeups.wake_thread();
        state.members.is_empty()
    }

    /// Ends the threads, the connections, and every wait.
    pub(super) fn close(self: &Arc<Self>) {
        self.input(|node, _| node.stop());
        lock(&self.state).alarm = None;
        self.wakeups.wake_thread();
        self.client.close();
    }

    fn run(self: &Arc<Self>) {
        self.wakeups.set_thread(std::thread::current());
        let evictions = Arc::new(Evictions::default());
        loop {
            self.input(|_, _| ());
            let mut state = lock(&self.state);
            let (wake_at, node) = (state.node.wake_at(), &state.node);
            let fleet = (node.knows_the_time() && !node.is_dormant())
                .then(|| (node.fleet_size(), node.down()));
            let Some(alarm) = &mut state.alarm else { return };
            *alarm = wake_at;
            let periodic_tasks: Vec<_> = state.periodic_tasks.values().cloned().collect();
            drop(state);
            let due_times = periodic_tasks
                .into_iter()
                .filter_map(|periodic| catch_panic(|| periodic.poll()).ok());
            let wake_at = due_times.fold(wake_at, Micros::min);
            if let Some((nodes, down)) = fleet {
                let link = self.clone();
                let warn = move |warning: &str| {
                    _ = link.input(|node, now| node.record_error(warning, now))
                };
                let _ = catch_panic(|| evictions.poll(&self.client, nodes, down, warn));
            }
            let sleep = wake_at.saturating_sub(monotonic());
            self.wire.identity.expect_wake_in(sleep);
            std::thread::park_timeout(Duration::from_micros(sleep));
        }
    }

    /// Unlocks the node, and wakes the sync thread if the node now needs an earlier poll.
    fn release(&self, mut state: MutexGuard<'_, LinkState>) {
        let wake_at = state.node.wake_at();
        if let Some(alarm) = state.alarm.as_mut().filter(|alarm| wake_at < **alarm) {
            *alarm = wake_at;
            drop(state);
            self.wakeups.wake_thread();
        }
    }

    pub(super) fn input<T>(
        self: &Arc<Self>,
        input: impl FnOnce(&mut Node, Micros) -> T,
    ) -> Option<T> {
        let mut state = lock(&self.state);
        let LinkState { node, members, .. } = &mut *state;
        let stepped = catch_panic(|| {
            let now = monotonic();
            node.set_name(self.wire.identity.current());
            (input(node, now), node.poll(now))
        });
        if let Err(cause) = &stepped {
            node.recover(cause, monotonic());
        }
        let (value, outputs) = stepped.ok().unzip();
        let (mut rest, mut writers) = (Vec::new(), Vec::new());
        for output in outputs.into_iter().flatten() {
            match output {
                // Under the lock, so that lines keep their order.
                Output::Log(line) => writers
                    .extend(members.get(&line.member).filter(|it| it.log.push(line.text)).cloned()),
                Output::Renew(ref renewal) => {
                    rest.push((members.get(&renewal.member).cloned(), output))
                }
                Output::NotifyFollowers(id) => rest.push((members.get(&id).cloned(), output)),
                _ => rest.push((None, output)),
            }
        }
        self.release(state);
        writers.iter().for_each(|member| member.log.start_writing());
        for output in rest {
            match output {
                (_, Output::Call { call_id, call, deadline }) => {
                    self.submit(call_id, call, deadline)
                }
                (_, Output::Wake(waker)) => waker.wake(),
                (Some(member), Output::NotifyFollowers(_)) => {
                    if let Some(group) = &member.group {
                        group.notify_followers();
                    }
                }
                (Some(member), Output::Renew(renewal)) => {
                    drop(task::start(
                        async move { member.verbs(false).renew(renewal).await },
                        || (),
                    ));
                }
                _ => {}
            }
        }
        value
    }

    fn submit(self: &Arc<Self>, call_id: CallId, call: Call, deadline: Micros) {
        let ((slot, request), link) = (self.wire.request(&call), self.clone());
        self.client.submit(slot, request, instant_of(deadline), move |reply| {
            let reply = reply.and_then(|reply| link.wire.reply(&call, reply));
            link.input(|node, now| node.handle_reply(call_id, reply, now));
        });
    }
}

/// Runs a limiter's verbs for a caller that blocks, or for a task, which must not.
pub(super) struct Runner<'m> {
    member: &'m LinkMember,
    may_block: bool,
}

impl LinkMember {
    pub(super) fn verbs(&self, may_block: bool) -> Verbs<Runner<'_>> {
        Verbs(Runner { member: self, may_block })
    }
}

impl Driver for Runner<'_> {
    fn handle(&self) -> &Handle {
        &self.member.handle
    }

    fn now(&self) -> Micros {
        monotonic()
    }

    fn input<T>(&self, input: impl FnOnce(&mut Node, Micros) -> T) -> Option<T> {
        self.member.link.input(input)
    }

    fn inspect<T>(&self, look: impl FnOnce(&mut Node) -> T) -> T {
        let mut state = lock(&self.member.link.state);
        let seen = look(&mut state.node);
        self.member.link.release(state);
        seen
    }

    async fn send(&self, attempt: AskAttempt<'_>, deadline: Micros) -> Result<AskReply, Fault> {
        let LinkMember { link, handle, .. } = self.member;
        let (slot, request) =
            link.wire.ask_request(&handle.name, handle.config.follows_store, attempt);
        let reply = match self.may_block {
            true => link.client.call(slot, request, instant_of(deadline)),
            false => link.client.send(slot, request, instant_of(deadline)).await,
        };
        Wire::answer(attempt.ask, reply?)
    }
}
