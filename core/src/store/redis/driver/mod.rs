//! The Redis store: the protocol's node, driven over real connections.

#[cfg(test)]
mod conformance;
#[cfg(test)]
mod control_conformance;
mod control_packing;
mod evictions;
#[cfg(test)]
mod fuzz;
mod identity;
mod inspector;
mod link;
mod log;
mod names;
mod packing;
pub(crate) mod permits;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub(crate) use inspector::Inspector;

use crate::base::clock::{Micros, micros, monotonic};
use crate::base::error::Error;
use crate::base::future::block_on;
use crate::base::thread::lock;
use crate::limit::control::Order;
use crate::limit::decision::Decision;
use crate::limit::state::Receipt;
use crate::local::rate_set::{RateSet, Request};
use crate::local::signals::{ALL_TAGS, Signals};
use crate::store::inspect::Status;
use crate::store::interface::{Store, Waiting};
use crate::store::lifecycle::{Closing, Lifecycle, SHORTEST_WAIT, Shared};
use crate::store::redis::client::Address;
use crate::store::redis::protocol::{Driver, Node};
use crate::store::settings::Settings;
use crate::store::stats::Stats;
use link::{Link, Membership, instant_of};

/// How long a logger gets for a closing limiter's lines.
const LAST_WORDS: Duration = Duration::from_millis(100);

struct RedisStore {
    rate_set: RateSet,
    signals: Arc<Signals>,
    settings: Settings,
    address: Address,
    lifecycle: Lifecycle<Self>,
    /// As they were when it closed.
    last_stats: OnceLock<Stats>,
}

pub(in crate::store) fn open(settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    Ok(RedisStore::open(settings)?)
}

fn time_of(instant: Instant) -> Micros {
    monotonic() + micros(instant.saturating_duration_since(Instant::now()))
}

impl RedisStore {
    fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        let address = Address::parse(settings.url.as_deref().unwrap_or_default())?;
        let signals = Arc::new(Signals::new(settings.on_outage));
        let rate_set = settings.private_tables(Some(&signals))?.tallied(settings.reveal_keys)?;
        let (settings, last_stats) = (settings.clone(), OnceLock::new());
        Lifecycle::open(|lifecycle| Self {
            rate_set,
            signals,
            settings,
            address,
            lifecycle,
            last_stats,
        })
    }

    async fn decide_by(
        &self,
        request: &mut Request<'_>,
        deadline: Instant,
        may_block: bool,
    ) -> Decision {
        match self.lifecycle.member(self) {
            Ok(member) => member.verbs(may_block).decide(request, time_of(deadline)).await,
            Err(_) => self.rate_set.decide(request, true),
        }
    }
}

impl Shared for RedisStore {
    type Member = Arc<Membership>;

    fn lifecycle(&self) -> &Lifecycle<Self> {
        &self.lifecycle
    }

    fn join(&self, is_child: bool) -> Result<Self::Member, Error> {
        self.rate_set.refusals.tally.iter().filter(|_| is_child).for_each(|tally| tally.clear());
        Link::join(&self.address, &self.settings, &self.rate_set)
    }

    fn catch_up(&self, member: &Self::Member) -> Result<(), Error> {
        block_on(member.verbs(true).catch_up(monotonic() + member.handle.config.timeout))
    }

    fn begin_leaving(&self, member: &Self::Member) {
        member.link.input(|node, _| node.begin_closing(member.handle.id));
    }

    fn leave(&self, member: &Self::Member, started: Micros) -> Result<(), Error> {
        let (verbs, Membership { link, handle, log }) = (member.verbs(true), &**member);
        // Limiters that are dropped one after another wait for a dead store once.
        let (answered_at, _) = verbs.0.inspect(|node| node.progress(handle.id));
        let still_holds = |end| started < end + SHORTEST_WAIT && answered_at <= Some(end);
        let given_up = lock(&link.given_up).clone().filter(|it| still_holds(it.end));
        let closing =
            Closing::new(given_up.map_or(started, |waited| waited.start), handle.config.timeout);
        let deadline = |node: &Node| {
            let (answered_at, keeps_failing) = node.progress(handle.id);
            closing.deadline(answered_at, keeps_failing)
        };
        let flushed = block_on(verbs.drain(deadline));
        let mut stats = Stats::default();
        let (deadline, is_whole) = verbs.0.inspect(|node| {
            node.report(handle.id, &mut stats, monotonic());
            (deadline(node), !node.is_sharded() || node.down() == ALL_TAGS)
        });
        // The rest of a Cluster may still take the next limiter's counts.
        let has_given_up = flushed.is_err() && is_whole && monotonic() >= deadline;
        let has_answered =
            stats.last_sync_age.is_some_and(|age| micros(age) < monotonic() - started);
        if has_given_up || has_answered {
            *lock(&link.given_up) = has_given_up.then(|| closing.started()..monotonic());
        }
        // Dropping and exit have no other way to tell.
        let cause = flushed.as_ref().map_or_else(Error::to_string, |()| {
            "it was far from any limit, and the store had no time for it".into()
        });
        if stats.unsent > 0
            && log.push(format!("closed with a cost of {} unsent: {cause}", stats.unsent))
        {
            log.start_writing();
        }
        if flushed.is_ok() {
            stats.dropped += std::mem::take(&mut stats.unsent);
        }
        let _ = self.last_stats.set(stats.clone());
        if link.remove(handle) {
            // The roll drops a silent node by itself, so this is worth only a short wait.
            if stats.connected {
                block_on(verbs.see_off(deadline.min(monotonic() + SHORTEST_WAIT / 2)));
            }
            link.close();
        }
        log.wait_until_written(instant_of(deadline).min(Instant::now()) + LAST_WORDS);
        flushed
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
    ) -> Waiting<'a, Decision> {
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
    ) -> Waiting<'a, Result<(), Error>> {
        Box::pin(async move {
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
    ) -> Waiting<'a, Result<(), Error>> {
        Box::pin(async move {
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
    ) -> Waiting<'a, Result<Vec<Status>, Error>> {
        Box::pin(async move {
            self.lifecycle.member(self)?.verbs(false).usage(request, time_of(deadline)).await
        })
    }

    fn rates_changed(&self) {
        if let Ok(member) = self.lifecycle.member(self) {
            member.link.input(|node, _| node.announce(member.handle.id));
        }
    }

    fn flush_async(&self, deadline: Instant) -> Waiting<'_, Result<(), Error>> {
        Box::pin(
            async move { self.lifecycle.member(self)?.verbs(false).flush(time_of(deadline)).await },
        )
    }

    fn report(&self, stats: &mut Stats) {
        let member = self.lifecycle.member(self);
        if let Some(last) = self.last_stats.get() {
            *stats = Stats { keys: stats.keys, evictions: stats.evictions, ..last.clone() };
        } else if let Some(member) = self.lifecycle.joined() {
            member.verbs(false).0.inspect(|node| node.report(member.handle.id, stats, monotonic()));
        }
        if let Err(error) = member {
            stats.connected = false;
            stats.last_error.get_or_insert(error.to_string());
        }
    }

    fn after_fork(&self) {
        self.lifecycle.after_fork(self);
    }

    fn close(&self, started: Instant) -> Result<(), Error> {
        let closed = self.lifecycle.close(self, started);
        self.signals.set_down(ALL_TAGS);
        closed
    }
}
