//! A limiter's checked options.

use std::sync::Arc;
use std::time::Duration;

use crate::base::clock::{Clock, ManualClock};
use crate::base::error::Error;
use crate::base::process::random;
use crate::base::region::Region;
use crate::base::url::redact;
use crate::limit::options::{Algorithm, Mode, NodeScope, OnOutage};
use crate::limit::period::{Period, Zone};
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::local::rate_set::RateSet;
use crate::local::rate_table::{Remote, Spec};
use crate::local::signals::Signals;

pub(crate) const MAX_NAME: usize = 200;

#[derive(Clone)]
pub(crate) struct Settings {
    /// As built, shortest window first. The tables have the current limits.
    pub rates: Vec<(Rate, Algorithm)>,
    /// Present for every store but memory.
    pub name: Option<String>,
    /// May hold a password.
    pub url: Option<String>,
    pub mode: Mode,
    pub on_outage: OnOutage,
    pub sync_interval: Duration,
    pub timeout: Duration,
    pub max_keys: usize,
    pub dry_run: bool,
    pub clock: Option<ManualClock>,
    pub time_zone: Option<Zone>,
    pub ban: Option<Vec<Duration>>,
    pub reveal_keys: bool,
    pub node: NodeScope,
}

impl Settings {
    /// The store's URL, or an empty text if none was given.
    pub(crate) fn store_url(&self) -> &str {
        self.url.as_deref().unwrap_or_default()
    }

    /// The store's URL with any secret hidden.
    pub(crate) fn redacted_url(&self) -> Option<String> {
        self.url.as_deref().map(redact)
    }

    /// A table's spec for each rate. They share a clock and a seed, so a check reads and hashes once.
    pub(crate) fn specs(&self, clock: Clock, seed: u64) -> Result<Vec<Spec>, Error> {
        let spec = |&(rate, algorithm): &(Rate, Algorithm)| {
            let period = Period::new(rate.window, algorithm, self.time_zone.as_ref());
            let quota = Quota::of(rate, algorithm)?;
            Ok(Spec { algorithm, period, quota, clock: clock.clone(), seed })
        };
        self.rates.iter().map(spec).collect()
    }

    /// Tables for this process alone. `signals` is for a store that a sync thread serves.
    pub(crate) fn private_tables(&self, signals: Option<&Arc<Signals>>) -> Result<RateSet, Error> {
        self.seeded_tables(signals, Clock::new(self.clock.clone()), random()?)
    }

    /// The tables that a host's processes share in `region`. It sets them up if the region is new.
    pub(crate) fn tables_within(
        &self,
        region: &Arc<Region>,
        clock: Clock,
        seed: u64,
    ) -> Result<RateSet, Error> {
        let no_room = || Error::Invalid("cannot map memory for a limiter's table".into());
        let signals = Signals::within(region, self.on_outage).ok_or_else(no_room)?.into();
        let remote = Remote { signals, leases: false, region: Some(region.clone()) };
        let tables = RateSet::private(self.specs(clock, seed)?, self.max_keys, Some(remote))?;
        tables.tallied(self.reveal_keys)
    }

    /// How much address space [`Self::tables_within`] needs. Only pages that keys touch take
    /// memory.
    pub(crate) fn region_size(&self) -> usize {
        // An array of slots is a power of two, with an eighth and more to spare.
        let slots = (self.max_keys + self.max_keys / 8 + 2048).next_power_of_two().max(1 << 14);
        let (for_journal, for_controls) = (36 << 20, 160 << 20);
        self.rates.len() * (192 * slots + for_journal) + for_controls
    }

    pub(crate) fn seeded_tables(
        &self,
        signals: Option<&Arc<Signals>>,
        clock: Clock,
        seed: u64,
    ) -> Result<RateSet, Error> {
        let leases = self.mode == Mode::Leased;
        let remote =
            signals.map(|signals| Remote { signals: signals.clone(), leases, region: None });
        RateSet::private(self.specs(clock, seed)?, self.max_keys, remote)
    }
}
