//! The options of a `Pacer`.

use std::time::Duration;

use rapidhash::v3::rapidhash_v3;

use super::config::{PacerConfig, REQUESTS};
use super::handle::Pacer;
use crate::api::builder::Builder;

use crate::base::error::Error;
use crate::base::text::{quoted, trim};
use crate::limit::options::OnOutage;
use crate::limit::rate::{DAY, MAX_RATES, MONTH, Rate};
use crate::limit::schedule::entry::{Costs, PacedRate};
use crate::store::pacer::PacerStore;

/// Python's `acquire` takes costs as keyword arguments, so no rate may have the name of another.
const RESERVED_NAMES: [&str; 4] = ["key", "priority", "tenant", "timeout"];

impl Pacer {
    /// A pacer for this process alone, from a rate of requests such as `600/minute`.
    pub fn new(rate: &str) -> Result<Self, Error> {
        Self::builder([(REQUESTS, rate)]).build()
    }

    /// Starts a pacer with named rates, such as `("tokens", "240,000/minute")`.
    pub fn builder(
        limits: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> PacerBuilder {
        let limits = limits.into_iter();
        PacerBuilder {
            limits: limits
                .map(|(name, rate)| (trim(name.as_ref()).into(), rate.as_ref().into()))
                .collect(),
            in_flight: None,
            options: Builder::for_store_options(OnOutage::Divide),
        }
    }
}

/// The options of a [`Pacer`]. Nothing is checked until [`PacerBuilder::build`].
#[derive(Clone)]
#[must_use]
pub struct PacerBuilder {
    limits: Vec<(String, String)>,
    in_flight: Option<u64>,
    options: Builder,
}

impl PacerBuilder {
    /// Pacers with one name share their limits. Required with any store but `memory://`.
    pub fn name(self, name: impl AsRef<str>) -> Self {
        Self { options: self.options.name(name), ..self }
    }

    /// A `memory://`, `shm://` or Redis URL. The default is `memory://`, this process alone.
    pub fn store(self, url: impl AsRef<str>) -> Self {
        Self { options: self.options.store(url), ..self }
    }

    /// The default is [`OnOutage::Divide`]. Under [`OnOutage::Deny`], calls wait for the store.
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { options: self.options.on_outage(on_outage), ..self }
    }

    /// The longest of any one wait on the store. The default is 250 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { options: self.options.timeout(timeout), ..self }
    }

    /// The most tickets that a key may have out at once, across the fleet.
    pub fn in_flight(self, limit: u64) -> Self {
        Self { in_flight: Some(limit), ..self }
    }

    /// Checks the options, and waits up to the timeout to join the store.
    ///
    /// A bad option or rejected credentials are an error. A store that is only down is not.
    pub fn build(self) -> Result<Pacer, Error> {
        let (mut rates, mut paced_rates) = (Vec::<(String, Rate)>::new(), Vec::new());
        for (name, text) in &self.limits {
            check_name(name, rates.iter().any(|(other, _)| other == name))?;
            for (index, rate) in Rate::parse_all(text)?.into_iter().enumerate() {
                paced_rates.push(paced_rate(name, &rate, index == 0));
                rates.push((name.clone(), rate));
            }
        }
        if !(1..=MAX_RATES).contains(&rates.len()) {
            let given = rates.len();
            return Err(Error::Invalid(format!(
                "a pacer takes 1 to {MAX_RATES} rates, not {given}"
            )));
        }
        if self.in_flight == Some(0) {
            return Err(Error::Invalid("in_flight must be 1 or more".into()));
        }
        let mut default_costs = Costs::default();
        for ((name, _), cost) in rates.iter().zip(&mut default_costs) {
            *cost = (name == REQUESTS).into();
        }
        let (kind, settings) = self.options.check()?;
        let store = PacerStore::open(kind, &settings)?;
        let (max_in_flight, has_warned) = (self.in_flight, false.into());
        Ok(Pacer::over(PacerConfig {
            rates,
            paced_rates,
            default_costs,
            max_in_flight,
            settings,
            store,
            has_warned,
        }))
    }
}

fn check_name(name: &str, is_taken: bool) -> Result<(), Error> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    let why = if name.is_empty() || !name.chars().all(is_word) {
        "must be made of letters, digits, `_` and `-`"
    } else if RESERVED_NAMES.contains(&name) {
        "is that of an argument of acquire"
    } else if is_taken {
        "is given twice; write several windows as `60/minute; 1000/day`"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("the rate's name {} {why}", quoted(name))))
}

/// Only a name's shortest window is spent evenly: spreading `1000/day` would make `60/minute`
/// beside it meaningless.
fn paced_rate(name: &str, rate: &Rate, is_shortest: bool) -> PacedRate {
    PacedRate {
        name: rapidhash_v3(name.as_bytes()),
        window: if rate.window == MONTH { 31 * DAY } else { rate.window } as f64,
        // No cost fits a limit of zero, so none reaches the schedule.
        limit: rate.limit().max(1) as f64,
        burst: rate.burst.or(is_shortest.then_some(1)).map(|burst| burst.max(1) as f64),
    }
}
