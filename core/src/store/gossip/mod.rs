//! `gossip://`: grow-only counts exchanged between the nodes, with no server.

pub(super) mod address;
mod hub;
pub(crate) mod protocol;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::interface::{BoxFuture, Store};
use super::lifecycle::{Closing, Lifecycle, SharedStore};
use crate::base::clock::{Micros, micros, monotonic};
use crate::base::error::Error;
use crate::base::future::sleep;
use crate::base::process::PerProcess;
use crate::base::thread::lock;
use crate::limit::decision::Decision;
use crate::limit::options::{Algorithm, Mode, OnOutage};
use crate::limit::rate::Rate;
use crate::limit::state::Receipt;
use crate::local::rate_set::{RateSet, Request};
use crate::local::signals::Signals;
use crate::store::settings::Settings;
use crate::store::stats::Stats;
use address::GossipAddress;
use hub::Hub;
use protocol::{FIRST_ANSWER, LimiterId};
use socket::{GossipSocket, InheritedSocket};

const PORT_RELEASE: Duration = Duration::from_secs(2);
const FLUSH_POLL: Duration = Duration::from_millis(2);
const FAULT: &str = "the node had an internal fault";

/// By URL. Limiters join and leave a hub only under this lock.
static HUBS: PerProcess<Mutex<BTreeMap<String, Arc<Hub>>>> = PerProcess::new();

struct Gossip {
    rate_set: RateSet,
    signals: Arc<Signals>,
    settings: Settings,
    address: GossipAddress,
    /// Shared with the limiters that had the same hub when this one was built.
    inherited: OnceLock<Arc<InheritedSocket>>,
    lifecycle: Lifecycle<Self>,
}

/// A limiter's attachment to this process's hub.
struct HubLink {
    hub: Arc<Hub>,
    id: LimiterId,
    /// Set by `close`.
    last_stats: OnceLock<Stats>,
}

pub(super) fn open(settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    Ok(Gossip::open(settings)?)
}

pub(crate) fn check_supported(settings: &Settings) -> Result<(), Error> {
    let problem = if settings.mode != Mode::Eventual {
        format!("mode {} needs a central store such as Redis; use eventual", settings.mode)
    } else if let Some((rate, _)) = settings.rates.iter().find(|it| it.1 == Algorithm::TokenBucket)
    {
        format!(
            "token_bucket, as for `{rate}`, is not offered; use sliding_window or fixed_window, \
             and no burst"
        )
    } else if settings.on_outage != OnOutage::Local {
        let choice = settings.on_outage;
        format!(
            "on_outage {choice} is not offered, since no node can tell a partition from peers \
             that stopped; use local"
        )
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("with gossip://, {problem}")))
}

fn only_grows(verb: &str) -> Error {
    Error::Invalid(format!(
        "gossip:// has no {verb}, since its counts only grow; Redis and shm:// do"
    ))
}

impl Gossip {
    fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        check_supported(settings)?;
        let address = GossipAddress::parse(settings.store_url())?;
        let signals = Arc::new(Signals::new(settings.on_outage));
        let rate_set = settings.private_tables(Some(&signals))?;
        let (settings, inherited) = (settings.clone(), OnceLock::new());
        Lifecycle::open(|lifecycle| Self {
            rate_set,
            signals,
            settings,
            address,
            inherited,
            lifecycle,
        })
    }

    fn url(&self) -> &str {
        self.settings.store_url()
    }

    fn link(&self) -> Result<&HubLink, Error> {
        self.lifecycle.member(self)
    }
}

impl SharedStore for Gossip {
    type Member = HubLink;

    fn lifecycle(&self) -> &Lifecycle<Self> {
        &self.lifecycle
    }

    fn join(&self, is_child: bool) -> Result<HubLink, Error> {
        let mut hubs = lock(HUBS.get_or_init(Mutex::default));
        let of_hub = || hubs.get(self.url()).map(|hub| hub.inherited().clone()).unwrap_or_default();
        let inherited = self.inherited.get_or_init(of_hub);
        inherited.close();
        if !hubs.contains_key(self.url()) {
            let mut socket = GossipSocket::bind(&self.address);
            // A forked child cannot return an error, and any port lets it share the limit.
            if is_child {
                socket = socket.or_else(|_| GossipSocket::bind_among(self.address.ip, 0..=0));
            }
            let socket = socket.map_err(|why| Error::Store(format!("gossip://: {why}")))?;
            let hub = Hub::start(self.address.clone(), socket, inherited.clone())?;
            hubs.insert(self.url().into(), hub);
        }
        let hub = hubs[self.url()].clone();
        self.signals.notify.set_thread(hub.timer());
        let id =
            hub.with(|state, now| state.node.attach(now, &self.settings, self.rate_set.clone()));
        let id = id.ok_or_else(|| Error::Store(FAULT.into()))??;
        Ok(HubLink { hub, id, last_stats: OnceLock::new() })
    }

    fn catch_up(&self, HubLink { hub, id, .. }: &HubLink) -> Result<(), Error> {
        let deadline = Instant::now() + self.settings.timeout;
        let answer_due = deadline.min(hub.started + Duration::from_micros(FIRST_ANSWER));
        drop(hub.wait(answer_due, |state| state.node.is_caught_up(*id) == Some(true)));
        hub.wait(deadline, |state| state.node.is_caught_up(*id) != Some(false)).node.settle();
        Ok(())
    }

    fn begin_leaving(&self, link: &HubLink) {
        link.hub.with(|state, now| state.node.begin_flush(now, link.id));
    }

    fn leave(&self, link: &HubLink, started: Micros) -> Result<(), Error> {
        let deadline = Closing::new(started, micros(self.settings.timeout)).deadline(None, false);
        let flushed = link
            .flush(Instant::now() + Duration::from_micros(deadline.saturating_sub(monotonic())));
        let mut last = Stats::default();
        link.report(&mut last);
        let _ = link.last_stats.set(last);
        let mut hubs = lock(HUBS.get_or_init(Mutex::default));
        let was_last = link.hub.with(|state, now| {
            state.node.detach(now, link.id);
            state.node.is_empty()
        });
        if was_last == Some(true) {
            hubs.remove(self.url());
            link.hub.stop(Instant::now() + PORT_RELEASE);
        }
        flushed
    }
}

fn not_flushed(why: &str) -> Error {
    Error::Store(format!("gossip:// could not flush: {why}"))
}

impl HubLink {
    fn flush(&self, deadline: Instant) -> Result<(), Error> {
        let flush = self.hub.with(|state, now| state.node.begin_flush(now, self.id));
        let flush = flush.ok_or_else(|| not_flushed(FAULT))?;
        let state = self.hub.wait(deadline, |state| state.node.poll_flush(&flush).is_ok());
        state.node.poll_flush(&flush).map_err(|why| not_flushed(&why))
    }

    fn report(&self, stats: &mut Stats) {
        self.hub.with(|state, now| {
            state.node.report(now, self.id, stats);
            stats.last_error = state.last_error.clone();
        });
    }
}

impl Store for Gossip {
    fn rate_set(&self) -> &RateSet {
        &self.rate_set
    }

    fn try_decide(&self, request: &mut Request) -> Option<Decision> {
        if !self.signals.is_this_process() {
            let _ = self.link();
        }
        Some(self.rate_set.decide(request, false))
    }

    fn require_open(&self) -> Result<(), Error> {
        self.link().map(drop)
    }

    /// An undo cancels what is still unsent. The rest stays charged, which only admits less.
    fn refund(&self, key: &[u8], cost: u64, receipts: Option<&[Receipt]>) -> Result<(), Error> {
        let receipts = receipts.ok_or_else(|| only_grows("refund"))?;
        for (table, receipt) in self.rate_set.tables.iter().zip(receipts) {
            table.refund(key, cost, Some(*receipt));
        }
        Ok(())
    }

    fn reset_async(&self, _key: &[u8], _deadline: Instant) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Err(only_grows("reset")) })
    }

    fn require_lowering(&self, verb: &str) -> Result<(), Error> {
        Err(only_grows(verb))
    }

    /// A count belongs to one month for good, so it cannot follow a key to another billing day.
    fn require_rate(&self, built: Rate, wanted: Rate) -> Result<(), Error> {
        match built.billing_day() {
            Some(day) if wanted.billing_day() != Some(day) => Err(Error::Invalid(format!(
                "gossip:// cannot change the billing day, since its counts only grow: the \
                 limiter's month is `from day {day}`, unlike `{wanted}`; Redis and shm:// can"
            ))),
            _ => Ok(()),
        }
    }

    fn rates_changed(&self) {
        if let Ok(link) = self.link() {
            link.hub.with(|state, now| state.node.handle_new_rates(now));
        }
    }

    fn flush(&self, timeout: Duration) -> Result<(), Error> {
        self.link()?.flush(Instant::now() + timeout)
    }

    fn flush_async(&self, deadline: Instant) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            let HubLink { hub, id, .. } = self.link()?;
            let flush = hub
                .with(|state, now| state.node.begin_flush(now, *id))
                .ok_or_else(|| not_flushed(FAULT))?;
            loop {
                match hub
                    .with(|state, _| state.node.poll_flush(&flush))
                    .ok_or_else(|| not_flushed(FAULT))?
                {
                    Err(_) if Instant::now() < deadline => sleep(FLUSH_POLL).await,
                    flushed => return flushed.map_err(|why| not_flushed(&why)),
                }
            }
        })
    }

    fn report(&self, stats: &mut Stats) {
        let link = self.link().or_else(|why| self.lifecycle.joined().ok_or(why));
        match link.map(|link| (link, link.last_stats.get())) {
            Ok((link, None)) => link.report(stats),
            Ok((_, Some(last))) => {
                stats.connected = false;
                stats.last_error.clone_from(&last.last_error);
                stats.evictions += last.evictions;
                (stats.dropped, stats.overshoot) = (last.dropped + last.unsent, last.overshoot);
            }
            Err(why) => (stats.connected, stats.last_error) = (false, Some(why.to_string())),
        }
    }

    fn after_fork(&self) {
        self.lifecycle.after_fork(self);
    }

    fn close(&self, started: Instant) -> Result<(), Error> {
        self.lifecycle.close(self, started)
    }
}
