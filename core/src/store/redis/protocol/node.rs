//! The state machine that syncs one process's limiters with the store. It routes each input to the
//! part that handles it, and gathers the parts' outputs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Waker;
use std::time::Duration;

use super::ask::{Ask, Callers};
use super::backlog::{Backlog, Round};
use super::catch_up::{CatchUp, Read};
use super::channel::Channel;
use super::config::Config;
use super::control_sync::{ControlPosition, ControlSync};
use super::host_state::HostState;
use super::leases::Leases;
use super::ledger::{FlushScope, Ledger, Totals};
use super::listener::Listener;
use super::member::{LogLine, Member, Members};
use super::membership::Membership;
use super::messages::{
    BatchEntry, Call, CallId, CounterId, CounterSpec, LONGEST_READ, LedgerId, MemberId,
    MembershipReport, News, Notice, Purpose, Reply,
};
use super::outbox::Rank;
use super::store_clock::StoreClock;
use super::syncer::{BatchReply, Syncer};
use super::traffic::{Context, PAUSE, Traffic};
use super::waiters::{Topic, Waiters};
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::region::Placed;
use crate::limit::control::EVERY_KEY;
use crate::limit::options::OnOutage;
use crate::limit::rate::MAX_RATES;
use crate::limit::state::Usage;
use crate::local::rate_set::RateSet;
use crate::local::signals::{ALL_TAGS, Wakeups};
use crate::store::redis::client::{Fault, FaultKind};
use crate::store::stats::Stats;

/// What a limiter's [`Verbs`](super::Verbs) hold of their node.
pub(crate) struct Handle {
    pub id: MemberId,
    pub name: Arc<str>,
    pub rate_set: RateSet,
    pub config: Config,
    /// Only for a participant in a host's limiter.
    pub(super) host_state: Option<Arc<Placed<HostState>>>,
    /// One for each table in `leased` mode, and otherwise none.
    pub(super) leases: Vec<Arc<Leases>>,
    pub(super) callers: Arc<Callers>,
}

impl Handle {
    pub(crate) fn holds_no_credit(&self) -> bool {
        self.leases.iter().all(|leases| leases.is_settled())
    }
}

/// An ask about a lease that no check is waiting for.
pub(crate) struct Renewal {
    pub member: MemberId,
    pub(super) table: usize,
    pub(super) slot: usize,
    pub(super) ask: Ask,
}

/// What the driver must do, once it has unlocked the node.
pub(crate) enum Output {
    /// The driver must answer it once, with a reply or a fault, by the deadline.
    Call {
        call_id: CallId,
        call: Call,
        deadline: Micros,
    },
    Renew(Renewal),
    Log(LogLine),
    /// The host's other processes must read this limiter's [`HostState`] now.
    NotifyFollowers(MemberId),
    Wake(Waker),
}

/// How far a flush has come.
#[derive(Default)]
pub(super) struct Flush {
    /// For each table, the pass that collects for it.
    passes: [u64; MAX_RATES],
    /// Once those passes have ended, the round before which all their cost was queued.
    round: Option<Round>,
}

/// What the node keeps for a host's limiter while it leads it.
pub(super) struct Leadership {
    pub host_state: Arc<Placed<HostState>>,
    pub term: u64,
    /// [`HostState::tables`] when the term began.
    pub tables: u64,
    /// What this node has added to the host's totals.
    pub published: Totals,
    /// For each kind of flush, the one under way, with the request that it will meet.
    pub flushes: [Option<(u64, Flush, ControlPosition)>; 2],
}

pub(crate) struct Node {
    pub(super) members: Members,
    pub(super) syncers: BTreeMap<u32, Syncer>,
    /// The last number given to a limiter or a syncer.
    numbered: u32,
    by_counter: BTreeMap<CounterId, LedgerId>,
    wakeups: Arc<Wakeups>,
    by_flag: BTreeSet<(usize, MemberId)>,
    /// Limiters that may hold credit, whether each is closing, and when they are next looked at.
    leasing: BTreeMap<MemberId, bool>,
    review_at: Micros,
    lease_asks: Arc<AtomicU64>,
    pub(super) callers: Arc<Callers>,
    clock: StoreClock,
    pub(super) membership: Membership,
    pub(super) traffic: Traffic,
    pub(super) listener: Listener,
    pub(super) catch_up: CatchUp,
    pub(super) controls: ControlSync,
    pub(super) waiters: Waiters,
    /// The host's limiters that this node leads. The next three are those with a flush requested,
    /// those whose [`HostState`] is to be written, and those whose followers must then be notified.
    pub(super) leads: BTreeMap<MemberId, Leadership>,
    pub(super) flushing: BTreeSet<MemberId>,
    pub(super) to_publish: BTreeSet<MemberId>,
    pub(super) to_notify: Vec<MemberId>,
    is_sharded: bool,
    /// The timeout of the node's own calls, such as heartbeats.
    pub(super) timeout: Micros,
    maintenance_at: Micros,
    wake_at: Micros,
    has_stopped: bool,
    rng: fastrand::Rng,
}

impl Node {
    /// `now`, here and in every input, is from the clock that the limiters' tables read, unless
    /// they have a user's manual one. `unix` is this machine's idea of that moment.
    pub(crate) fn new(is_sharded: bool, now: Micros, unix: Micros, seed: u64) -> Self {
        Self {
            members: Members::default(),
            syncers: BTreeMap::new(),
            numbered: 0,
            by_counter: BTreeMap::new(),
            wakeups: Arc::default(),
            by_flag: BTreeSet::new(),
            leasing: BTreeMap::new(),
            review_at: 0,
            lease_asks: Arc::default(),
            callers: Arc::default(),
            clock: StoreClock::new(now, unix),
            membership: Membership::default(),
            traffic: Traffic { name: seed, ..Traffic::default() },
            listener: Listener::default(),
            catch_up: CatchUp::default(),
            controls: ControlSync::default(),
            waiters: Waiters::default(),
            leads: BTreeMap::new(),
            flushing: BTreeSet::new(),
            to_publish: BTreeSet::new(),
            to_notify: Vec::new(),
            is_sharded,
            timeout: 0,
            maintenance_at: now + SECOND,
            wake_at: now,
            has_stopped: false,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// The flags by which checks ask for a poll.
    pub(crate) fn wakeups(&self) -> &Arc<Wakeups> {
        &self.wakeups
    }

    /// Later batches go under this name. It is the seed until this is called.
    pub(crate) fn set_name(&mut self, name: u64) {
        self.traffic.name = name;
    }

    pub(super) fn next_number(&mut self) -> MemberId {
        self.numbered += 1;
        self.numbered
    }

    /// No other limiter of the node may have this name, or the two would not hear each other.
    pub(crate) fn add(
        &mut self,
        name: Arc<str>,
        rate_set: &RateSet,
        config: Config,
        now: Micros,
    ) -> Handle {
        let handle = self.start_syncing(name, rate_set, rate_set.tables.len(), config, now);
        let (waker, signals) = (self.wakeups.waker(handle.id), rate_set.tables[0].signals());
        self.by_flag.insert((Wakeups::flag_of(handle.id), handle.id));
        let for_leases = handle.leases.iter().map(|leases| &leases.table.credits().notify);
        for notify in
            for_leases.chain([&*signals.notify, &*signals.activity, &rate_set.controls.notify])
        {
            notify.set_waker(waker.clone());
        }
        self.begin_catching_up(handle.id);
        handle
    }

    /// Starts syncing a limiter, and tells the fleet the rates of its first `listed` tables.
    pub(super) fn start_syncing(
        &mut self,
        name: Arc<str>,
        rate_set: &RateSet,
        listed: usize,
        config: Config,
        now: Micros,
    ) -> Handle {
        let (id, signals) = (self.next_number(), rate_set.tables[0].signals());
        let leased = rate_set.tables.iter().filter(|table| table.has_credits());
        let leases: Vec<_> = leased
            .map(|table| Arc::new(Leases::new(table.clone(), self.lease_asks.clone())))
            .collect();
        let ledger = |(table, number): (&Arc<_>, u8)| {
            let (id, leases) =
                (LedgerId { member: id, table: number }, leases.get(usize::from(number)).cloned());
            Ledger::new(id, &name, Arc::clone(table), leases, config, now)
        };
        let ledgers: Vec<_> = rate_set.tables.iter().zip(0..).map(ledger).collect();
        self.by_counter.extend(ledgers.iter().map(|ledger| (ledger.counter(), ledger.id())));
        let known = self.syncers.iter().find(|(_, syncer)| syncer.config() == config);
        let number = known.map_or(id, |(number, _)| *number);
        let member = Member::new(name.clone(), rate_set, number, ledgers, listed, leases.clone());
        self.membership.register(id, member.listing());
        self.members.insert(id, member);
        let is_failing = self.clock.channel().failures() > 0;
        let fresh =
            || Syncer::new(number, config, self.is_sharded, signals.down(), self.rng.fork());
        self.syncers.entry(number).or_insert_with(fresh).add(id, &mut self.members, is_failing);
        self.choose_timeout();
        self.align(id);
        self.controls.add(id, &name, rate_set, false);
        // So that `build` hears how the store is now.
        self.retry_now();
        Handle {
            id,
            name,
            rate_set: rate_set.clone(),
            config,
            host_state: None,
            leases,
            callers: self.callers.clone(),
        }
    }

    /// What the limiter has not sent is dropped, or on a host left to the next leader. With no
    /// limiter left to sync, the node's next heartbeat is its last.
    pub(crate) fn remove(&mut self, id: MemberId) {
        let Some(member) = self.members.remove(id) else { return };
        if self.leads.remove(&id).is_none() {
            member.signals().set_down(ALL_TAGS);
        }
        for ledger in member.ledgers() {
            self.by_counter.remove(&ledger.counter());
        }
        self.by_flag.remove(&(Wakeups::flag_of(id), id));
        self.leasing.remove(&id);
        self.membership.unregister(id);
        self.catch_up.forget(id);
        self.controls.remove(id);
        self.syncers.retain(|_, syncer| syncer.remove(id));
        if self.syncers.is_empty() {
            self.membership.leave();
        }
        self.choose_timeout();
        self.waiters.wake(Topic::Progress);
    }

    /// The longest of its limiters' timeouts, unless waiting that long for a lost call would leave
    /// the others without heartbeats and notices.
    fn choose_timeout(&mut self) {
        let timeouts = self.syncers.values().map(|syncer| syncer.config().timeout);
        if let Some((shortest, longest)) = timeouts.clone().min().zip(timeouts.max()) {
            self.timeout = longest.min(shortest.max(2 * SECOND));
        }
    }

    /// Whether the node syncs no limiter and is not registered in the store.
    pub(crate) fn is_dormant(&self) -> bool {
        self.syncers.is_empty() && self.membership.is_absent()
    }

    /// Whether the node has deregistered and posted every notice, or calls keep failing.
    pub(super) fn has_left(&self) -> bool {
        self.is_dormant() && self.traffic.outbox.is_empty()
            || self.membership.keeps_failing()
            || self.clock.first_contact().is_some()
    }

    /// Ends all output, and every wait.
    pub(crate) fn stop(&mut self) {
        self.has_stopped = true;
    }

    /// Returns what to do. Call it after every input, when [`Self::wakeups`] has a flag up, and at
    /// [`Self::wake_at`].
    pub(crate) fn poll(&mut self, now: Micros) -> Vec<Output> {
        let mut outputs = Vec::new();
        // Until the node has a limiter, it has no timeout for its calls.
        if self.has_stopped || self.timeout == 0 {
            self.wake_at = Micros::MAX;
            return self.waiters.take_due(Micros::MAX).into_iter().map(Output::Wake).collect();
        }
        self.handle_wakeups();
        if now >= self.maintenance_at {
            self.syncers
                .values_mut()
                .for_each(|syncer| syncer.run_maintenance(&mut self.members, now));
            if self.traffic.outbox.take_overflow() {
                let line =
                    "too many notices are waiting, so other nodes will not hear of some keys";
                self.record_error(line, now);
            }
            for id in self.members.ids() {
                self.members.ledgers(id).iter_mut().for_each(|ledger| ledger.run_maintenance(now));
            }
            self.controls.report_refusals();
            self.maintenance_at = now + self.membership.period();
        }
        self.review_leases(now, &mut outputs);
        let is_dormant = self.is_dormant();
        if is_dormant {
            self.listener.stop();
        }
        let asks_the_time = if is_dormant { None } else { self.clock.poll(now) };
        self.begin_asked_flushes();
        let syncs_at = self.poll_syncers(now, &mut outputs);
        let flushes_at = self.end_asked_flushes(now).then_some(now + 1);
        std::mem::take(&mut self.to_publish).into_iter().for_each(|id| self.publish(id, now));
        outputs.extend(self.to_notify.drain(..).map(Output::NotifyFollowers));
        let mut send = |purpose, attempt: Option<(u64, Call)>| {
            let wait = self.timeout + if purpose == Purpose::Read { LONGEST_READ } else { 0 };
            if let Some((attempt, call)) = attempt {
                let call_id = CallId { purpose, attempt };
                outputs.push(Output::Call { call_id, call, deadline: now + wait });
            }
        };
        send(Purpose::Time, asks_the_time);
        if let Some(store_now) = self.clock.time(now) {
            let beat = self.membership.poll(now, store_now);
            if beat.is_some() {
                self.listener.note_beat_sent();
            }
            send(Purpose::Beat, beat);
            send(Purpose::Post, self.traffic.outbox.poll(now, store_now, self.membership.nodes()));
            send(Purpose::Read, self.listener.poll(now));
        }
        // Whatever is recorded after a read is also posted, so the listener must come first.
        while (self.listener.has_started() || self.syncers.is_empty())
            && let Some(attempt) = self.controls.poll(now)
        {
            send(Purpose::Controls, Some(attempt));
        }
        while self.listener.has_started()
            && let Some((attempt, Read { ledger, pages })) =
                self.catch_up.poll(&self.traffic.turns, self.is_sharded, now)
            && let Some(member) = self.members.get(ledger.member)
        {
            let spec = CounterSpec::of(member.ledgers()[usize::from(ledger.table)].table());
            let call = Call::Records { name: member.name().clone(), spec, pages };
            send(Purpose::Records, Some((attempt, call)));
        }
        send(Purpose::Turn, self.traffic.turns.poll(now));
        outputs.extend(self.members.take_lines().into_iter().map(Output::Log));
        outputs.extend(self.waiters.take_due(now).into_iter().map(Output::Wake));
        let channels = [self.clock.channel(), self.membership.channel(), self.listener.channel()];
        let wakes = channels.map(|channel| channel.next_ready()).into_iter().chain([
            syncs_at,
            flushes_at,
            self.traffic.outbox.wake_at(now),
            self.traffic.turns.channel().next_ready(),
            self.catch_up.wake_at(),
            self.controls.wake_at(),
            self.waiters.wake_at(),
            (!self.leasing.is_empty()).then_some(self.review_at),
        ]);
        let maintenance_at = if is_dormant { Micros::MAX } else { self.maintenance_at };
        self.wake_at = wakes.flatten().filter(|at| *at > now).fold(maintenance_at, Micros::min);
        outputs
    }

    pub(crate) fn wake_at(&self) -> Micros {
        self.wake_at
    }

    fn handle_wakeups(&mut self) {
        let mut woken = Vec::new();
        self.wakeups.drain(|flag| {
            woken.extend(self.by_flag.range((flag, 0)..=(flag, MemberId::MAX)).map(|(_, id)| *id));
        });
        woken.into_iter().for_each(|id| self.handle_wakeup(id));
    }

    /// A check of this limiter may have woken the node.
    pub(super) fn handle_wakeup(&mut self, id: MemberId) {
        let Some(member) = self.members.get(id) else { return };
        let Some(syncer) = self.syncers.get_mut(&member.syncer()) else { return };
        self.controls.handle_wakeup(id);
        if member.signals().activity.has_woken() {
            syncer.activate(id);
        }
        if member.signals().notify.has_woken() {
            syncer.note_urgent(id);
        }
        if member.leases().iter().any(|leases| leases.table.credits().notify.has_woken()) {
            self.leasing.entry(id).or_default();
            self.review_at = 0;
        }
    }

    fn review_leases(&mut self, now: Micros, outputs: &mut Vec<Output>) {
        if now < self.review_at {
            return;
        }
        self.review_at = now + Leases::REVIEW_EVERY;
        self.leasing.retain(|&member, is_closing| {
            let all = self.members.get(member).map_or(&[][..], Member::leases);
            for (table, leases) in all.iter().enumerate() {
                let renew = |(slot, ask)| Output::Renew(Renewal { member, table, slot, ask });
                outputs.extend(leases.poll(*is_closing).into_iter().map(renew));
                if leases.is_reviewing() {
                    self.review_at = now + PAUSE;
                }
            }
            *is_closing || all.iter().any(|leases| !leases.is_empty())
        });
    }

    fn poll_syncers(&mut self, now: Micros, outputs: &mut Vec<Output>) -> Option<Micros> {
        let (nodes, first_contact) = (self.membership.nodes(), self.clock.first_contact());
        let poll = |(&number, syncer): (&u32, &mut Syncer)| {
            let (deadline, before) =
                (now + syncer.config().timeout, (syncer.down(), syncer.round()));
            syncer.notice_pause(self.wake_at, now);
            let send = |shard, lane, attempt, call| {
                let purpose = Purpose::Batch { syncer: number, shard, lane };
                outputs.push(Output::Call { call_id: CallId { purpose, attempt }, call, deadline });
            };
            let wake_at =
                syncer.poll(&mut self.members, &mut self.traffic, nodes, first_contact, now, send);
            if syncer.down() != before.0 {
                self.to_publish.extend(self.leads.keys());
            }
            if (syncer.down(), syncer.round()) != before {
                self.waiters.wake(Topic::Progress);
            }
            wake_at
        };
        self.syncers.iter_mut().filter_map(poll).min()
    }

    fn channel(&mut self, purpose: Purpose) -> Option<&mut Channel> {
        Some(match purpose {
            Purpose::Time => self.clock.channel(),
            Purpose::Beat => self.membership.channel(),
            Purpose::Post => self.traffic.outbox.channel(),
            Purpose::Read => self.listener.channel(),
            Purpose::Records => self.catch_up.backoff(),
            Purpose::Controls => self.controls.backoff(),
            Purpose::Turn => self.traffic.turns.channel(),
            Purpose::Batch { syncer, shard, lane } => {
                self.syncers.get_mut(&syncer)?.shard(shard).channel(lane)?
            }
        })
    }

    fn channels(&mut self) -> impl Iterator<Item = &mut Channel> {
        let own = [
            self.clock.channel(),
            self.membership.channel(),
            self.traffic.outbox.channel(),
            self.listener.channel(),
            self.catch_up.backoff(),
            self.controls.backoff(),
        ];
        own.into_iter().chain(self.syncers.values_mut().flat_map(Syncer::channels))
    }

    /// Cuts short every backoff.
    fn retry_now(&mut self) {
        self.channels().for_each(Channel::retry_now);
    }

    pub(crate) fn handle_reply(
        &mut self,
        call_id: CallId,
        reply: Result<Reply, Fault>,
        now: Micros,
    ) {
        let CallId { purpose, attempt } = call_id;
        if !matches!(purpose, Purpose::Read) {
            self.waiters.wake(Topic::Progress);
        }
        let is_first_batch = matches!(purpose, Purpose::Batch { syncer, .. }
            if self.syncers.get(&syncer).is_some_and(|it| !it.has_joined()));
        if reply.is_err() || is_first_batch || matches!(purpose, Purpose::Time | Purpose::Beat) {
            self.to_publish.extend(self.leads.keys());
        }
        if reply.as_ref().is_err_and(|fault| fault.kind == FaultKind::CrossSlot)
            && self.split(call_id)
        {
            return;
        }
        match purpose {
            Purpose::Records => return self.handle_records(attempt, reply, now),
            Purpose::Controls => return self.handle_controls(attempt, reply, now),
            _ => {}
        }
        let (is_first, mut rng) = (self.clock.first_contact().is_some(), self.rng.fork());
        let Some(channel) = self.channel(purpose) else { return };
        let was_failing = channel.failures() > 0;
        let Some(sent_at) = channel.settle(attempt, reply.is_ok(), now, &mut rng) else { return };
        // A read-only server still answers reads of notices, so such an answer shows no recovery.
        let has_recovered = was_failing && reply.is_ok() && purpose != Purpose::Read;
        if has_recovered && !self.is_sharded {
            self.retry_now();
        }
        match (purpose, reply) {
            (Purpose::Turn, reply) => {
                let wait = if let Ok(Reply::Turn(wait)) = reply { Some(wait) } else { None };
                self.traffic.turns.receive(wait, sent_at);
            }
            (Purpose::Batch { syncer, shard, lane }, reply) => {
                let Some(syncer) = self.syncers.get_mut(&syncer) else { return };
                match reply {
                    Ok(Reply::Batch { epoch, reports }) => {
                        let reply = BatchReply { shard, lane, epoch, reports, sent_at };
                        if syncer.confirm(reply, &mut self.members, &mut self.traffic, now) {
                            // It may be another server, with another clock.
                            self.clock.channel().ready_at(now);
                            self.controls.read_afresh();
                        }
                    }
                    Ok(Reply::Fenced(last)) => {
                        syncer.note_fence(shard, lane, last, &mut self.members)
                    }
                    Ok(_) => {}
                    Err(fault) => {
                        if !matches!(fault.kind, FaultKind::NotApplied | FaultKind::CrossSlot) {
                            syncer.shard(shard).note_doubt(lane, sent_at);
                        }
                        self.members.note_fault(syncer.members(), &fault);
                    }
                }
            }
            (_, Err(fault)) => self.members.note_fault(self.members.ids(), &fault),
            (_, Ok(Reply::Time(store_now))) => {
                if self.clock.receive(store_now, sent_at, now, is_first) {
                    self.members.ids().into_iter().for_each(|id| self.align(id));
                }
                self.clock.channel().ready_at(now + self.membership.period());
            }
            (_, Ok(Reply::Beat(report))) => self.count_fleet(report, sent_at, now),
            (_, Ok(Reply::Posted)) => self.traffic.outbox.confirm(),
            (_, Ok(Reply::Posts(posts))) => {
                let has_posts = !posts.is_empty();
                let (notices, has_missed) =
                    self.listener.receive(posts, self.membership.nodes(), now);
                self.receive(&notices, now);
                notices.iter().for_each(|notice| self.drop_duplicate_notice(notice, now));
                if has_missed {
                    self.controls.read_afresh();
                    self.members.ids().into_iter().for_each(|id| self.begin_catching_up(id));
                } else if was_failing {
                    // The stream may have expired meanwhile, and then no post would show a gap.
                    self.controls.read_on();
                }
                if has_missed {
                    self.to_publish.extend(self.leads.keys());
                } else if has_posts {
                    self.publish_position();
                }
            }
            (_, Ok(_)) => {}
        }
    }

    /// Handles a call that was refused for naming several Cluster slots, by splitting its work by
    /// tag. False if the call should have named only one slot.
    fn split(&mut self, CallId { purpose, attempt }: CallId) -> bool {
        self.is_sharded = true;
        match purpose {
            // Each syncer finds out by itself, since a batch of its own may still be out.
            Purpose::Batch { syncer, lane, .. } => {
                self.syncers.get_mut(&syncer).is_none_or(|it| it.split(lane, &mut self.members))
            }
            Purpose::Records => self.catch_up.split(attempt),
            _ => false,
        }
    }

    fn handle_records(&mut self, attempt: u64, reply: Result<Reply, Fault>, now: Micros) {
        self.catch_up.backoff().count(reply.is_ok(), now, now, &mut self.rng);
        let (progress, fault) = match reply {
            Ok(Reply::Records { notices, rest }) => {
                self.receive(&notices, now);
                (Some((notices.len(), rest)), None)
            }
            other => (None, other.err()),
        };
        let Some(id) = self.catch_up.settle(attempt, progress, &mut self.traffic.turns) else {
            return;
        };
        match fault {
            // The limiter works without the records, so this is no reason for `build` to fail.
            Some(fault) if fault.kind == FaultKind::Credentials => {
                let line = format!("cannot read which keys are near their limit: {fault}");
                self.members.record_error([id], &line, now);
                self.catch_up.forget(id);
            }
            Some(fault) => self.members.note_fault([id], &fault),
            None => {}
        }
        if let Some(member) = self.members.get(id).filter(|_| self.catch_up.is_done(id)) {
            member.signals().set_catching_up(false);
            self.to_publish.insert(id);
        }
    }

    fn handle_controls(&mut self, attempt: u64, reply: Result<Reply, Fault>, now: Micros) {
        self.controls.backoff().count(reply.is_ok(), now, now, &mut self.rng);
        let (report, fault) = match reply {
            Ok(Reply::Controls(report)) => (Some(report), None),
            other => (None, other.err()),
        };
        let member = self.controls.settle(attempt, report, &mut self.members, now);
        if let Some(fault) = fault {
            self.members.note_fault(member, &fault);
        }
        self.to_publish.extend(member.filter(|id| self.leads.contains_key(id)));
    }

    fn align(&self, id: MemberId) {
        if let Some((member, syncer)) = self.member(id)
            && syncer.config().follows_store
        {
            self.clock.align(&member.ledgers()[0].table().clock);
        }
    }

    pub(super) fn begin_catching_up(&mut self, id: MemberId) {
        let Some((member, syncer)) = self.member(id) else { return };
        // A limiter that always asks, and refuses when it cannot, has no use for what others did.
        if !syncer.config().checks_wait || member.signals().on_outage != OnOutage::Deny {
            let Config { checks_wait, sends_early, .. } = syncer.config();
            member.signals().set_catching_up(sends_early && !checks_wait);
            let ledgers: Vec<_> = member.ledgers().iter().map(Ledger::id).collect();
            self.catch_up.begin(&ledgers);
        }
    }

    fn count_fleet(&mut self, report: MembershipReport, sent_at: Micros, now: Micros) {
        self.listener.note_end(report.last_post);
        for (id, node_count) in self.membership.receive(report, sent_at, now) {
            let Some(member) = self.members.get_mut(id) else { continue };
            if member.count(node_count) && node_count.nodes > 1 {
                let usage = Usage {
                    at: self.clock.time(now).unwrap_or(0),
                    count: node_count.nodes.into(),
                    extra: 0,
                };
                let (counter, digest) = (member.ledgers()[0].counter(), Digest(0));
                self.traffic.outbox.push(
                    Notice { news: News::Joined, counter, digest, usage, own: None },
                    Rank::Decisive,
                );
            }
        }
    }

    fn receive(&mut self, notices: &[Notice], now: Micros) {
        let (store_now, period) = (self.clock.time(now).unwrap_or(0), self.membership.period());
        let mut prepared = BTreeSet::new();
        for notice in notices {
            if notice.news == News::Controls {
                self.controls.note_change(notice.counter);
                continue;
            }
            let Some(&id) = self.by_counter.get(&notice.counter) else { continue };
            let Some(member) = self.members.get_mut(id.member) else { continue };
            let Some(syncer) = self.syncers.get_mut(&member.syncer()) else { continue };
            let ledger = &mut member.ledgers_mut()[usize::from(id.table)];
            if notice.news != News::Joined {
                let cx = &mut Context::new(syncer.backlog(), &mut self.traffic, now);
                let wants_pass = prepared.insert(id) && !ledger.prepare_for_notices(cx);
                ledger.receive(notice, cx);
                if wants_pass {
                    syncer.collect_from(id.member);
                }
            } else if store_now.abs_diff(notice.usage.at) < period {
                let signals = ledger.table().signals();
                signals.set_nodes(signals.nodes().max(notice.usage.count as u32));
            }
        }
    }

    /// Drops this node's waiting notice if another node has posted the same news. A node that is
    /// leaving has no limiter left, so its wait for the outbox never ends here.
    fn drop_duplicate_notice(&mut self, heard: &Notice, now: Micros) {
        let id = self.by_counter.get(&heard.counter);
        if let Some(ledger) = id.and_then(|id| self.members.ledger(*id)) {
            self.traffic.outbox.receive(heard, now, |own| ledger.is_covered_by(own, heard));
        }
    }

    pub(super) fn member(&self, id: MemberId) -> Option<(&Member, &Syncer)> {
        let member = self.members.get(id)?;
        Some((member, self.syncers.get(&member.syncer())?))
    }

    fn member_mut(&mut self, id: MemberId) -> Option<(&mut Member, &mut Syncer)> {
        let member = self.members.get_mut(id)?;
        let syncer = self.syncers.get_mut(&member.syncer())?;
        Some((member, syncer))
    }

    /// `None` once its limiter has closed.
    pub(super) fn ledger(&mut self, id: LedgerId) -> Option<(&mut Ledger, &mut Backlog)> {
        let (member, syncer) = self.member_mut(id.member)?;
        Some((member.ledgers_mut().get_mut(usize::from(id.table))?, syncer.backlog()))
    }

    pub(super) fn ledgers(&self, id: MemberId) -> &[Ledger] {
        self.members.get(id).map_or(&[], Member::ledgers)
    }

    pub(super) fn limiter(&mut self, id: MemberId) -> Option<&mut Member> {
        self.members.get_mut(id)
    }

    /// False if there will be nothing to wait for.
    pub(super) fn wake_on(&mut self, topic: Topic, deadline: Micros, waker: &Waker) -> bool {
        if !self.has_stopped {
            self.waiters.add(topic, deadline, waker.clone());
            self.wake_at = self.wake_at.min(deadline);
        }
        !self.has_stopped
    }

    pub(crate) fn knows_the_time(&self) -> bool {
        self.clock.first_contact().is_none()
    }

    /// All the nodes on the store, whatever their limiters.
    pub(crate) fn fleet_size(&self) -> u32 {
        self.membership.nodes()
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.is_sharded
    }

    /// The tags that are out for any of its limiters.
    pub(crate) fn down(&self) -> u64 {
        self.syncers.values().fold(0, |down, syncer| down | syncer.down())
    }

    /// Whether the limiter knows the time, the fleet's size and the store's epoch.
    pub(super) fn has_joined(&self, id: MemberId) -> bool {
        self.member(id).is_some_and(|(member, syncer)| member.is_counted() && syncer.has_joined())
    }

    pub(super) fn has_caught_up(&self, id: MemberId) -> bool {
        self.has_joined(id) && self.catch_up.is_done(id) && self.controls.has_read(id)
    }

    /// Tells the fleet of a limiter's new rates now, not at the next heartbeat.
    pub(crate) fn announce(&mut self, id: MemberId) {
        if let Some((member, _)) = self.member(id) {
            self.membership.register(id, member.listing());
        }
    }

    /// Starts collecting and sending what a limiter has admitted so far.
    pub(super) fn begin_flush(&mut self, id: MemberId, scope: FlushScope) -> Flush {
        let mut flush = Flush::default();
        if let Some((member, syncer)) = self.member_mut(id) {
            for (pass, ledger) in flush.passes.iter_mut().zip(member.ledgers_mut()) {
                *pass = ledger.want_pass(scope);
            }
            syncer.collect_from(id);
        }
        flush
    }

    pub(super) fn has_flushed(&self, id: MemberId, flush: &mut Flush) -> bool {
        let Some((member, syncer)) = self.member(id) else { return false };
        let mut ledgers = member.ledgers().iter().zip(flush.passes);
        if !ledgers.all(|(ledger, pass)| ledger.has_finished(pass)) {
            return false;
        }
        let round = *flush.round.get_or_insert(syncer.round());
        member.ledgers().iter().all(Ledger::is_settled) || syncer.has_flushed(round)
    }

    /// Bans and refusals are no counts, so a flush does not fail for them.
    pub(super) fn has_sent_controls(&mut self, id: MemberId, position: ControlPosition) -> bool {
        self.controls.has_reached(id, position).is_some()
            || self.controls.backoff().failures() > 1
            || self.members.get(id).is_some_and(|member| member.signals().is_down(EVERY_KEY))
    }

    /// Starts sending a closing limiter's waiting cost, in the node's turns for bulk work.
    pub(super) fn release_waiting_cost(&mut self, id: MemberId) {
        if let Some((_, syncer)) = self.member_mut(id) {
            syncer.begin_closing(id);
        }
    }

    /// Looks now for credit that is to go back, and tells those who wait for that.
    pub(super) fn review_credit(&mut self, id: MemberId) {
        self.leasing.entry(id).or_default();
        self.review_at = 0;
        self.waiters.wake(Topic::Progress);
    }

    /// Starts handing back a limiter's credit and sending what it has not, with no backoff.
    pub(crate) fn begin_closing(&mut self, id: MemberId) {
        if self.members.get(id).is_some() && self.leasing.insert(id, true) != Some(true) {
            self.review_at = 0;
            self.retry_now();
            self.begin_flush(id, FlushScope::ForClosing);
            self.controls.begin_flush(id);
        }
    }

    /// Returns when the store last took a batch of this limiter's syncer, or `None` in an outage.
    /// Also returns whether a call and its retry have both failed, so that the store is not just
    /// slow.
    pub(crate) fn progress(&self, id: MemberId) -> (Option<Micros>, bool) {
        let Some((_, syncer)) = self.member(id) else { return (None, true) };
        let failures = self.clock.first_contact().map_or(syncer.failures(), Channel::failures);
        (syncer.last_synced().filter(|_| syncer.down() == 0), failures > 1)
    }

    /// An ask about a lease has ended. `returned` is credit that it gave back, and the usage then.
    pub(super) fn end_lease_ask(
        &mut self,
        id: LedgerId,
        number: u64,
        returned: Option<(BatchEntry, Usage)>,
        now: Micros,
    ) {
        self.waiters.wake(Topic::Lease(id.member, number));
        let Some(ledger) = self.members.ledger(id) else { return };
        if let Some((entry, usage)) = returned {
            ledger.spread(&mut self.traffic.outbox, &entry, usage, false, now);
        }
        if *self.leasing.entry(id.member).or_default() {
            // It is closing, and waits for its credit to go back.
            self.waiters.wake(Topic::Progress);
        }
    }

    /// A store that refuses checks can still answer the probes, so no outage would tell of it.
    pub(crate) fn handle_failed_ask(
        &mut self,
        id: MemberId,
        digest: Digest,
        fault: &Fault,
        now: Micros,
    ) {
        if let Some((_, syncer)) = self.member_mut(id) {
            syncer.probe(digest);
        }
        if self.members.get(id).is_some_and(|member| member.signals().down() == 0) {
            self.members.record_error([id], &format!("a check failed: {fault}"), now);
        }
        self.members.note_fault([id], fault);
    }

    /// Logs a fault that no outage accounts for, at most once a minute.
    pub(crate) fn record_error(&mut self, message: &str, now: Micros) {
        self.members.record_error(self.members.ids(), message, now);
    }

    /// After a panic: gives up on the calls that are out, and looks at every slot again.
    pub(crate) fn recover(&mut self, cause: &str, now: Micros) {
        self.record_error(&format!("the sync thread failed and was restarted: {cause}"), now);
        self.channels().for_each(Channel::abandon);
        self.traffic.turns.channel().abandon();
        self.catch_up.abandon();
        self.controls.abandon();
        for id in self.members.ids() {
            let Some((member, syncer)) = self.member_mut(id) else { continue };
            member.ledgers_mut().iter_mut().for_each(Ledger::want_scan);
            syncer.collect_from(id);
            syncer.note_urgent(id);
        }
        self.wake_at = now + SECOND / 10;
    }

    pub(crate) fn report(&self, id: MemberId, stats: &mut Stats, now: Micros) {
        let is_connected = self.has_joined(id) && !self.membership.keeps_failing();
        let Some((member, syncer)) = self.member(id) else { return };
        stats.behind = syncer.is_behind();
        member.report(stats);
        stats.connected = is_connected && syncer.down() == 0;
        stats.last_sync_age =
            syncer.last_synced().map(|at| Duration::from_micros(now.saturating_sub(at)));
    }

    /// How many updates are in the node's backlogs.
    #[cfg(all(test, not(tidegate_loom)))]
    pub(crate) fn queued(&mut self) -> usize {
        self.syncers.values_mut().map(|syncer| syncer.backlog().len(ALL_TAGS)).sum()
    }
}
