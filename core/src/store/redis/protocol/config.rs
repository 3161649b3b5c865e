//! The options by which a limiter is synced. Limiters that agree on them share their batches.

use crate::base::clock::{MILLISECOND, Micros, micros};
use crate::limit::options::Mode;
use crate::store::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Config {
    pub interval: Micros,
    pub timeout: Micros,
    /// Whether windows follow the store's clock. They do not under a user's manual clock.
    pub follows_store: bool,
    /// Whether checks ask the store. They wait for refunds and charges, so those are sent at once.
    pub checks_wait: bool,
    /// Off only to show what early sends and notices are worth.
    pub sends_early: bool,
    /// The updates that the whole fleet may make in a second before cost starts to wait.
    pub fleet_updates: u32,
}

impl Config {
    pub(crate) fn of(settings: &Settings) -> Self {
        Self {
            interval: micros(settings.sync_interval),
            timeout: micros(settings.timeout),
            follows_store: settings.clock.is_none(),
            checks_wait: settings.mode != Mode::Eventual,
            sends_early: true,
            fleet_updates: 10_000,
        }
    }

    /// The silence that starts an outage: two missed syncs, but not so little that a busy host
    /// looks like one.
    pub(super) fn patience(&self) -> Micros {
        (2 * self.interval).max(100 * MILLISECOND)
    }
}
