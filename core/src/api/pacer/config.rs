//! A pacer's checked options, which its keys and tickets share.

use std::sync::atomic::AtomicBool;

use crate::base::text::quoted;
use crate::limit::rate::{MAX_QUOTA, Rate};
use crate::limit::schedule::entry::{Costs, PacedRate};
use crate::store::pacer::PacerStore;
use crate::store::settings::Settings;

pub(super) const REQUESTS: &str = "requests";

pub(super) struct PacerConfig {
    /// Each rate with its name. Rates of one name are together, shortest window first.
    pub rates: Vec<(String, Rate)>,
    /// The same rates, in the form that a schedule takes.
    pub paced_rates: Vec<PacedRate>,
    /// What a call costs unless it says otherwise.
    pub default_costs: Costs,
    pub max_in_flight: Option<u64>,
    pub settings: Settings,
    /// `None` for `memory://`.
    pub store: Option<PacerStore>,
    /// Whether the log has been told of the present outage.
    pub has_warned: AtomicBool,
}

impl PacerConfig {
    /// Sets the cost in each rate of this name.
    #[inline]
    pub fn set(&self, costs: &mut Costs, name: &[u8], amount: u64) -> Result<(), String> {
        let mut is_known = name == REQUESTS.as_bytes();
        for ((own, _), cost) in self.rates.iter().zip(costs) {
            if own.as_bytes() == name {
                (*cost, is_known) = (amount, true);
            }
        }
        if is_known { Ok(()) } else { Err(self.unknown(name)) }
    }

    #[cold]
    fn unknown(&self, name: &[u8]) -> String {
        let mut names: Vec<_> = self.rates.iter().map(|(name, _)| name.as_str()).collect();
        names.dedup();
        let name = quoted(&String::from_utf8_lossy(name));
        format!("the pacer has no rate named {name}; it has {}", names.join(", "))
    }

    /// The largest cost of this name that can fit, if there is such a rate.
    pub fn largest(&self, name: &str) -> Option<u64> {
        let named = self.rates.iter().filter(|(own, _)| own == name);
        named.map(|(_, rate)| largest_of(rate)).min()
    }
}

#[inline]
pub(super) fn largest_of(rate: &Rate) -> u64 {
    rate.limit().max(rate.burst()).min(MAX_QUOTA)
}
