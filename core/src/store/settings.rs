//! A limiter's checked options.

use std::sync::Arc;
use std::time::Duration;

use crate::base::clock::{Clock, ManualClock};
use crate::base::error::Error;
use crate::base::process::random;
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
        self.rates.iter().map(|rate| self.spec(*rate, clock.clone(), seed)).collect()
    }

    pub(crate) fn spec(
        &self,
        (rate, algorithm): (Rate, Algorithm),
        clock: Clock,
        seed: u64,
    ) -> Result<Spec, Error> {
        let period = Period::new(rate.window, algorithm, self.time_zone.as_ref());
        Ok(Spec { algorithm, period, quota: Quota::of(rate, algorithm)?, clock, seed })
    }

    /// Tables for this process alone. `signals` is for a store that a sync thread serves.
    pub(crate) fn private_tables(&self, signals: Option<&Arc<Signals>>) -> Result<RateSet, Error> {
        self.seeded_tables(signals, Clock::new(self.clock.clone()), random()?)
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
