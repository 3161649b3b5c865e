//! An `InFlight` on Redis: the protocol's permits, over the process's link.
//!
//! It joins the link as a limiter that counts nothing. So it shares the node's outages, its count
//! of the fleet, its log and its lifecycle.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use redis::Value;

use super::identity::text;
use super::link::{Link, LinkMember, PeriodicTask, instant_of};
use super::names::{self, PERMITS, escape, permits_key};
use super::wire::unexpected;
use crate::base::clock::{MILLISECOND, Micros, micros, monotonic};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::future::block_on;
use crate::base::process::random;
use crate::base::thread::{lock, wait_while};
use crate::local::rate_set::RateSet;
use crate::local::signals::{ALL_TAGS, Signals};
use crate::store::interface::{BoxFuture, Store};
use crate::store::lifecycle::{Closing, Lifecycle, SHORTEST_WAIT, SharedStore};
use crate::store::permits::{Claim, PermitHolder, PermitResult, PermitStore, Token};
use crate::store::redis::client::{Address, Args, Fault, Request, Script};
use crate::store::redis::protocol::permits::{
    LIFE, PermitAsk, PermitReply, PermitStep, Permits, Statement, StoreView, UPDATE_TIMEOUT,
    digest_of,
};
use crate::store::settings::Settings;

pub(crate) const SCRIPT: &str = include_str!("lua/permits.lua");

struct RedisPermits {
    empty_tables: RateSet,
    signals: Arc<Signals>,
    settings: Settings,
    address: Address,
    lifecycle: Lifecycle<Self>,
}

/// One process's permits.
struct ProcessPermits {
    member: Arc<LinkMember>,
    wire: PermitWire,
    permits: Mutex<Permits>,
    /// Signalled when an update is confirmed.
    confirmed: Condvar,
    last_fault: Mutex<Option<Fault>>,
}

/// The last of these to be dropped leaves the store.
struct RedisHolder {
    store: Arc<RedisPermits>,
    account: Arc<ProcessPermits>,
}

pub(crate) fn open(settings: &Settings) -> Result<Arc<dyn PermitStore>, Error> {
    let address = Address::parse(settings.url.as_deref().unwrap_or_default())?;
    let signals = Arc::new(Signals::new(settings.on_outage));
    let (empty_tables, settings) = (settings.private_tables(Some(&signals))?, settings.clone());
    Ok(Lifecycle::open(|lifecycle| RedisPermits {
        empty_tables,
        signals,
        settings,
        address,
        lifecycle,
    })?)
}

/// Statements as script calls.
pub(crate) struct PermitWire {
    name: String,
    /// The name under which Redis knows this process's permits.
    id: AtomicU64,
    script: Script,
}

impl PermitWire {
    pub(crate) fn new(name: String) -> Result<Self, Error> {
        let script = Script::new(SCRIPT.into());
        Ok(Self { name, id: random()?.into(), script })
    }

    /// The request, and the hash slot that it goes to. The keys must have one tag.
    fn request(&self, statements: &[Statement]) -> (u16, Request) {
        let (keys, args) = self.arguments(statements);
        (names::slot(statements[0].digest.tag()), Request::script(&self.script, &keys, &args))
    }

    pub(crate) fn arguments(&self, statements: &[Statement]) -> (Args, Args) {
        let (mut keys, mut args) = (Args::default(), Args::default());
        args.bytes(text(self.id.load(Relaxed)).as_bytes()).int((LIFE / MILLISECOND) as i64);
        for it in statements {
            keys.bytes(permits_key(&self.name, it.digest).as_bytes());
            let numbers = [
                it.number as f64,
                it.first as f64,
                it.floor as f64,
                it.released as f64,
                it.held.into(),
                it.pending.into(),
                it.limit.into(),
                it.waited.map_or(-1.0, |waited| (waited / MILLISECOND) as f64),
                it.sets_place.into(),
            ];
            args.bytes(numbers.map(f64::to_le_bytes).as_flattened());
        }
        (keys, args)
    }

    pub(crate) fn ruling(reply: Value) -> Result<PermitReply, Fault> {
        match reply {
            Value::Int(held @ 1..) => Ok(PermitReply::Granted { held: held as u32 }),
            Value::Int(ahead) => {
                Ok(PermitReply::Refused { nodes_ahead: ahead.unsigned_abs() as u32 })
            }
            _ => Err(unexpected("a call for a permit")),
        }
    }
}

impl ProcessPermits {
    /// Makes a change to one tag's keys, and sends the update that follows from it.
    fn change<T>(self: &Arc<Self>, tag: usize, change: impl FnOnce(&mut Permits) -> T) -> T {
        let mut permits = lock(&self.permits);
        let outcome = change(&mut permits);
        let update = permits.update(tag, monotonic());
        drop(permits);
        if let Some(statements) = update {
            self.send(tag, &statements);
        }
        outcome
    }

    /// Takes the node's name, unless Redis has permits under the last one.
    fn follow_identity(&self, permits: &Permits) {
        if permits.is_empty() {
            let LinkMember { link, handle, .. } = &*self.member;
            // The node may have had an earlier holder of this name, with statements of its own.
            self.wire.id.store(link.wire.identity.current() ^ u64::from(handle.id), Relaxed);
        }
    }

    fn send(self: &Arc<Self>, tag: usize, statements: &[Statement]) {
        let ((slot, request), this) = (self.wire.request(statements), self.clone());
        let deadline = instant_of(monotonic() + UPDATE_TIMEOUT);
        self.member.link.client.submit(slot, request, deadline, move |reply| {
            this.change(tag, |permits| permits.confirm(tag, reply.is_ok(), monotonic()));
            this.confirmed.notify_all();
            if let Err(fault) = reply {
                *lock(&this.last_fault) = Some(fault);
                this.member.link.wake();
            }
        });
    }

    fn wait_until_confirmed(&self, deadline: Instant) -> Result<(), Error> {
        let now = monotonic();
        let is_unconfirmed = |permits: &mut Permits| !permits.is_confirmed_until(now);
        if !wait_while(&self.confirmed, lock(&self.permits), deadline, is_unconfirmed).1 {
            return Ok(());
        }
        let cause = lock(&self.last_fault).as_ref().map(Fault::to_string);
        let cause = cause.unwrap_or_else(|| "it did not answer in time".into());
        Err(Error::Store(format!("the store has not heard of every release: {cause}")))
    }
}

impl PeriodicTask for ProcessPermits {
    fn poll(self: Arc<Self>) -> Micros {
        let updates = lock(&self.permits).poll(monotonic());
        updates.iter().for_each(|(tag, statements)| self.send(*tag, statements));
        lock(&self.permits).wake_at()
    }
}

impl SharedStore for RedisPermits {
    type Member = Arc<ProcessPermits>;

    fn lifecycle(&self) -> &Lifecycle<Self> {
        &self.lifecycle
    }

    fn join(&self, _is_child: bool) -> Result<Self::Member, Error> {
        let name = escape(self.settings.name.as_deref().unwrap_or_default(), false);
        let registered_name = format!("{name}{PERMITS}").into();
        let account = Arc::new(ProcessPermits {
            wire: PermitWire::new(name)?,
            member: Link::join_as(
                registered_name,
                &self.address,
                &self.settings,
                &self.empty_tables,
                None,
            )?,
            permits: Mutex::new(Permits::new(self.settings.on_outage)),
            confirmed: Condvar::new(),
            last_fault: Mutex::default(),
        });
        account.member.link.add_periodic_task(account.member.handle.id, account.clone());
        Ok(account)
    }

    fn catch_up(&self, account: &Self::Member) -> Result<(), Error> {
        let deadline = monotonic() + micros(self.settings.timeout);
        block_on(account.member.verbs(true).catch_up(deadline))
    }

    /// Permits that are still held are left to lapse, since their threads may be at work.
    fn leave(&self, account: &Self::Member, started: Micros) -> Result<(), Error> {
        let is_down = self.signals.down() == ALL_TAGS;
        let deadline = Closing::new(started, micros(self.settings.timeout)).deadline(None, is_down);
        let confirmed = account.wait_until_confirmed(instant_of(deadline));
        let LinkMember { link, handle, .. } = &*account.member;
        if link.remove(handle) {
            if confirmed.is_ok() && !is_down {
                block_on(account.member.verbs(true).deregister(monotonic() + SHORTEST_WAIT / 2));
            }
            link.close();
        }
        confirmed
    }
}

impl Store for RedisPermits {
    fn rate_set(&self) -> &RateSet {
        &self.empty_tables
    }

    fn close(&self, started: Instant) -> Result<(), Error> {
        self.lifecycle.close(self, started)
    }
}

impl PermitStore for RedisPermits {
    fn join(self: Arc<Self>) -> Result<Arc<dyn PermitHolder>, Error> {
        let account = self.lifecycle.member(&self)?.clone();
        Ok(Arc::new(RedisHolder { store: self, account }))
    }
}

impl RedisHolder {
    fn store_view(&self, digest: Digest) -> StoreView {
        let signals = &self.store.signals;
        StoreView { is_down: signals.is_down(digest), nodes: signals.nodes(), now: monotonic() }
    }

    async fn ask(&self, ask: PermitAsk, by: Instant, may_block: bool) -> Option<PermitReply> {
        let ProcessPermits { member, wire, .. } = &*self.account;
        let (slot, request) = wire.request(&[ask.statement]);
        let mut unanswered = AbandonOnDrop(Some((&self.account, ask)));
        let reply = match may_block {
            true => member.link.client.call(slot, request, by),
            false => member.link.client.send(slot, request, by).await,
        };
        unanswered.0 = None;
        let report = |fault: &Fault| {
            let (id, digest) = (member.handle.id, ask.statement.digest);
            member.link.input(|node, now| node.handle_failed_ask(id, digest, fault, now));
        };
        reply.and_then(PermitWire::ruling).inspect_err(report).ok()
    }
}

/// Abandons an ask whose caller is cancelled.
struct AbandonOnDrop<'a>(Option<(&'a Arc<ProcessPermits>, PermitAsk)>);

impl Drop for AbandonOnDrop<'_> {
    fn drop(&mut self) {
        if let Some((account, ask)) = self.0 {
            account.change(ask.statement.digest.tag(), |permits| permits.abandon(ask, monotonic()));
        }
    }
}

impl PermitHolder for RedisHolder {
    fn try_take(&self, claim: Claim) -> Option<PermitResult> {
        let digest = Digest::of(claim.key);
        let store_view = self.store_view(digest);
        self.account.change(digest.tag(), |permits| permits.try_take(digest, claim, store_view))
    }

    fn take<'a>(
        &'a self,
        claim: Claim<'a>,
        by: Instant,
        may_block: bool,
    ) -> BoxFuture<'a, PermitResult> {
        Box::pin(async move {
            let (digest, account) = (Digest::of(claim.key), &self.account);
            let deadline = monotonic() + micros(by.saturating_duration_since(Instant::now()));
            let mut step = account.change(digest.tag(), |permits| {
                account.follow_identity(permits);
                permits.begin(digest, claim, self.store_view(digest))
            });
            loop {
                let ask = match step {
                    PermitStep::Decided(verdict) => return verdict,
                    PermitStep::Send(ask) => ask,
                };
                let ruling = self.ask(ask, by, may_block).await;
                let store_view = self.store_view(digest);
                step = account
                    .change(digest.tag(), |it| it.settle(ask, claim, ruling, store_view, deadline));
            }
        })
    }

    fn give_back(&self, token: Token) {
        let digest = digest_of(token);
        self.account.change(digest.tag(), |permits| permits.release(digest, monotonic()));
    }

    fn withdraw(&self, key: &[u8], _fingerprint: u64) {
        let digest = Digest::of(key);
        self.account.change(digest.tag(), |permits| permits.withdraw(digest, monotonic()));
    }

    fn pauses(&self) -> [Duration; 2] {
        [2, 100].map(Duration::from_millis)
    }

    fn flush(&self, deadline: Instant) -> Result<(), Error> {
        self.account.wait_until_confirmed(deadline)
    }
}

impl Drop for RedisHolder {
    fn drop(&mut self) {
        let _ = self.store.close(Instant::now());
    }
}
