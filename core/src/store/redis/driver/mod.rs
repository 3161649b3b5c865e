//! The Redis store: the protocol's node, driven over real connections.

mod control_packing;
mod evictions;
mod host_thread;
mod identity;
mod inspector;
mod leaving;
mod link;
mod log;
mod moving;
mod names;
mod packing;
mod participant;
pub(crate) mod permits;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub(crate) use inspector::Inspector;

use crate::base::clock::{Micros, micros, monotonic};
use crate::base::error::Error;
use crate::base::future::block_on;
use crate::limit::control::Order;
use crate::limit::decision::Decision;
use crate::limit::state::Receipt;
use crate::local::rate_set::{RateSet, Request};
use crate::local::signals::{ALL_TAGS, Signals};
use crate::store::inspect::Status;
use crate::store::interface::{BoxFuture, Replace, Store};
use crate::store::lifecycle::{Lifecycle, SharedStore};
use crate::store::redis::client::Address;
use crate::store::redis::host::{self, Host};
use crate::store::redis::protocol::Driver;
use crate::store::settings::Settings;
use crate::store::stats::Stats;
use link::{Link, LinkMember};
use moving::Moving;
use participant::Participant;

struct RedisStore {
    rate_set: RateSet,
    /// An error says why this process is a node by itself.
    host: Result<Host, String>,
    settings: Settings,
    address: Address,
    lifecycle: Lifecycle<Self>,
    /// The statistics at the moment that the limiter closed.
    last_stats: OnceLock<Stats>,
    moving: Moving,
}

/// What one process holds of a limiter.
struct Joined {
    member: Arc<LinkMember>,
    participant: Option<Arc<Participant>>,
}

impl Joined {
    /// The member that syncs the limiter's tables, if that is in this process.
    fn syncing(&self) -> Option<Arc<LinkMember>> {
        self.participant
            .as_ref()
            .map_or_else(|| Some(self.member.clone()), |participant| participant.led())
    }
}

impl std::ops::Deref for Joined {
    type Target = LinkMember;

    fn deref(&self) -> &LinkMember {
        &self.member
    }
}

pub(in crate::store) fn open(settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    Ok(RedisStore::open(settings)?)
}

fn time_of(instant: Instant) -> Micros {
    monotonic() + micros(instant.saturating_duration_since(Instant::now()))
}

impl RedisStore {
    fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        Self::open_at(Address::parse(settings.store_url())?, settings)
    }

    fn open_at(address: Address, settings: &Settings) -> Result<Arc<Self>, Error> {
        let (rate_set, host) = match host::share(settings) {
            Ok(host) => (host.tables.own.clone(), Ok(host)),
            Err(reason) => {
                let tables =
                    settings.private_tables(Some(&Signals::new(settings.on_outage).into()))?;
                (tables.tallied(settings.reveal_keys, None)?, Err(reason))
            }
        };
        let (settings, (last_stats, moving)) = (settings.clone(), Default::default());
        Lifecycle::open(|lifecycle| Self {
            rate_set,
            host,
            settings,
            address,
            lifecycle,
            last_stats,
            moving,
        })
    }

    async fn decide_by(
        &self,
        request: &mut Request<'_>,
        deadline: Instant,
        may_block: bool,
    ) -> Decision {
        let _call = self.moving.begin_call();
        match self.lifecycle.member(self) {
            Ok(member) => member.verbs(may_block).decide(request, time_of(deadline)).await,
            Err(_) => self.rate_set.decide(request, true),
        }
    }
}

impl SharedStore for RedisStore {
    type Member = Joined;

    fn lifecycle(&self) -> &Lifecycle<Self> {
        &self.lifecycle
    }

    fn join(&self, is_child: bool) -> Result<Self::Member, Error> {
        let (host, tally) = (self.host.as_ref().ok(), &self.rate_set.refusals.tally);
        if is_child
            && host.is_none()
            && let Some(tally) = tally
        {
            tally.clear();
        }
        let member = Link::join(&self.address, &self.settings, &self.rate_set, host)?;
        let store = self.lifecycle.store();
        let move_out = Box::new(move || moving::begin(&store));
        let participant =
            host.map(|host| Participant::join(host, member.clone(), move_out)).transpose();
        if participant.is_err() && member.link.remove(&member.handle) {
            member.link.close();
        }
        Ok(Joined { member, participant: participant? })
    }

    fn catch_up(&self, member: &Self::Member) -> Result<(), Error> {
        let outcome =
            block_on(member.verbs(true).catch_up(monotonic() + member.handle.config.timeout));
        if let Some(participant) = &member.participant
            && participant.led().is_none()
        {
            participant.follow();
        }
        outcome
    }

    fn begin_leaving(&self, member: &Self::Member) {
        if let Some(participant) = &member.participant {
            participant.begin_closing();
        }
        let is_last = member.participant.as_ref().is_none_or(|it| !it.view().has_open_limiter());
        if let Some(syncing) = member.syncing().filter(|_| is_last) {
            syncing.link.input(|node, _| node.begin_closing(syncing.handle.id));
        }
    }

    fn leave(&self, joined: &Joined, started: Micros) -> Result<(), Error> {
        let drained = match &joined.participant {
            Some(participant) => leaving::hand_over(participant, joined, started),
            None => leaving::drain(joined, started).expect("only a leader is deposed"),
        };
        let _ = self.last_stats.set(Stats { processes: 1, ..drained.stats.clone() });
        if let Some(participant) = &joined.participant {
            participant.leave();
        }
        leaving::depart(joined, &drained);
        drained.outcome
    }
}

impl Store for RedisStore {
    fn rate_set(&self) -> &RateSet {
        &self.rate_set
    }

    fn try_decide(&self, request: &mut Request) -> Option<Decision> {
        match self.lifecycle.member(self) {
            Ok(member) => member.verbs(false).try_decide(request),
            Err(_) => Some(self.rate_set.decide(request, true)),
        }
    }

    fn decide(&self, request: &mut Request, deadline: Instant) -> Decision {
        block_on(self.decide_by(request, deadline, true))
    }

    fn decide_async<'a>(
        &'a self,
        request: &'a mut Request,
        deadline: Instant,
    ) -> BoxFuture<'a, Decision> {
        Box::pin(self.decide_by(request, deadline, false))
    }

    fn require_open(&self) -> Result<(), Error> {
        self.lifecycle.member(self).map(drop)
    }

    fn refund(&self, key: &[u8], cost: u64, receipts: Option<&[Receipt]>) -> Result<(), Error> {
        self.lifecycle.member(self)?.verbs(false).refund(key, cost, receipts)
    }

    fn reset_async<'a>(
        &'a self,
        key: &'a [u8],
        deadline: Instant,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let _call = self.moving.begin_call();
            self.lifecycle.member(self)?.verbs(false).reset(key, time_of(deadline)).await
        })
    }

    fn charge_previous(
        &self,
        table: usize,
        key: &[u8],
        cost: u64,
        receipt: Receipt,
    ) -> Result<(), Error> {
        self.lifecycle.member(self)?.verbs(false).charge_previous(table, key, cost, receipt)
    }

    fn block<'a>(
        &'a self,
        key: &'a [u8],
        length: Micros,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let _call = self.moving.begin_call();
            self.lifecycle.member(self)?.verbs(false).block(key, length, time_of(deadline)).await
        })
    }

    fn share_control(&self, order: Order) {
        if let Ok(member) = self.lifecycle.member(self) {
            member.verbs(false).share_control(order);
        }
    }

    fn usage<'a>(
        &'a self,
        request: &'a Request,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Vec<Status>, Error>> {
        Box::pin(async move {
            let _call = self.moving.begin_call();
            self.lifecycle.member(self)?.verbs(false).usage(request, time_of(deadline)).await
        })
    }

    fn rates_changed(&self) {
        if let Ok(host) = &self.host {
            host.tables.note_rates();
        }
        if let Some(member) = self.lifecycle.member(self).ok().and_then(Joined::syncing) {
            member.link.input(|node, _| node.announce(member.handle.id));
        }
    }

    fn flush_async(&self, deadline: Instant) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            let _call = self.moving.begin_call();
            self.lifecycle.member(self)?.verbs(false).flush(time_of(deadline)).await
        })
    }

    fn report(&self, stats: &mut Stats) {
        let member = self.lifecycle.member(self);
        if let Some(last) = self.last_stats.get() {
            *stats = Stats { keys: stats.keys, evictions: stats.evictions, ..last.clone() };
        } else if let Some(participant) =
            self.lifecycle.joined().and_then(|it| it.participant.as_ref())
        {
            participant.report(stats);
        } else if let Some(member) = self.lifecycle.joined() {
            member.verbs(false).0.inspect(|node| node.report(member.handle.id, stats, monotonic()));
        }
        stats.alone_because = self.host.as_ref().err().cloned();
        if let Err(error) = member {
            stats.connected = false;
            stats.last_error.get_or_insert(error.to_string());
        }
    }

    fn when_replaced(&self, replace: Replace) {
        self.moving.when_replaced(replace);
    }

    fn after_fork(&self) {
        self.lifecycle.after_fork(self);
    }

    fn close(&self, started: Instant) -> Result<(), Error> {
        let closed = self.lifecycle.close(self, started);
        self.rate_set.tables[0].signals().set_down(ALL_TAGS);
        closed
    }
}
