//! A limiter's options, and the builder that checks them.

use std::time::Duration;

use crate::clock::ManualClock;
use crate::error::{Error, quoted};
use crate::limiter::Limiter;
use crate::options::{Algorithm, Mode, OnOutage};
use crate::rate::Rate;
use crate::store::{self, Kind};
use crate::table::MAX_KEYS;

pub(crate) const MAX_NAME: usize = 200;

/// Checked options.
#[derive(Clone)]
pub(crate) struct Settings {
    /// As built, shortest window first. The lanes have the current limits.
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
}

/// The options of a [`Limiter`]. Nothing is checked until [`Builder::build`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    rate: String,
    algorithm: Option<Algorithm>,
    on_outage: Option<OnOutage>,
    settings: Settings,
}

impl Builder {
    pub(crate) fn new(rate: &str) -> Self {
        let settings = Settings {
            rates: Vec::new(),
            name: None,
            url: None,
            mode: Mode::Eventual,
            on_outage: OnOutage::Local,
            sync_interval: Duration::from_millis(100),
            timeout: Duration::from_millis(250),
            max_keys: 1_000_000,
            dry_run: false,
            clock: None,
        };
        Self { rate: rate.to_owned(), algorithm: None, on_outage: None, settings }
    }

    /// Limiters share counts when their names match. Required with any store but `memory://`.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.settings.name = Some(trim(name.as_ref()));
        self
    }

    /// The URL of the store. The default is `memory://`, this process alone.
    pub fn store(mut self, url: impl AsRef<str>) -> Self {
        self.settings.url = Some(trim(url.as_ref()));
        self
    }

    /// The default is a bucket for a window of up to a minute or with a burst, and otherwise a
    /// fixed window.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = Some(algorithm);
        self
    }

    /// The default is [`Mode::Eventual`].
    pub fn mode(mut self, mode: Mode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// The default is [`OnOutage::Local`] in eventual mode, and [`OnOutage::Deny`] in the others.
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = Some(on_outage);
        self
    }

    /// How often changed keys are sent to the store. The default is 100 ms.
    pub fn sync_interval(mut self, interval: Duration) -> Self {
        self.settings.sync_interval = interval;
        self
    }

    /// The longest of any wait on the store. The default is 250 ms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How many live keys are kept before some are forgotten. The default is 1,000,000.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.settings.max_keys = max_keys;
        self
    }

    /// Admits everything and reports what it would have refused. It counts apart from a live
    /// limiter of the same name.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.settings.dry_run = dry_run;
        self
    }

    /// Runs on this clock and not the system's or the store's.
    pub fn clock(mut self, clock: &ManualClock) -> Self {
        self.settings.clock = Some(clock.clone());
        self
    }

    /// Checks the options, and waits up to the timeout to join the store.
    ///
    /// A bad option or rejected credentials are an error. A store that is only down is not: the
    /// limiter joins it when it comes up.
    pub fn build(self) -> Result<Limiter, Error> {
        let (kind, settings) = self.check()?;
        Ok(Limiter::over(store::open(kind, &settings)?, settings))
    }

    pub(crate) fn check(self) -> Result<(Kind, Settings), Error> {
        let mut settings = self.settings;
        let kind = settings.url.as_deref().map_or(Ok(Kind::Memory), Kind::of)?;
        for rate in Rate::parse_all(&self.rate)? {
            let algorithm = self.algorithm.unwrap_or_else(|| kind.default_algorithm(&rate));
            check_burst(&rate, algorithm)?;
            let rate = Rate::with_capacity(rate.limit, rate.window, rate.capacity());
            settings.rates.push((rate, algorithm));
        }
        let by_mode =
            if settings.mode == Mode::Eventual { OnOutage::Local } else { OnOutage::Deny };
        settings.on_outage = self.on_outage.unwrap_or(by_mode);
        check_time("sync_interval", settings.sync_interval)?;
        check_time("timeout", settings.timeout)?;
        if !(1..=MAX_KEYS).contains(&settings.max_keys) {
            let given = settings.max_keys;
            return Err(Error::Invalid(format!(
                "max_keys must be from 1 to {MAX_KEYS}, not {given}"
            )));
        }
        match &settings.name {
            Some(name) if name.is_empty() || name.len() > MAX_NAME => Err(Error::Invalid(format!(
                "name {} must be from 1 to {MAX_NAME} bytes long",
                quoted(name)
            ))),
            None if kind != Kind::Memory => Err(Error::Invalid(
                "a shared store needs a name: limiters share counts when their names match".into(),
            )),
            _ => Ok((kind, settings)),
        }
    }
}

/// Settings read from files come with line ends, byte order marks, and the quotes that
/// `docker --env-file` leaves on.
pub(crate) fn trim(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').trim();
    let within = |quote| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote))
    };
    within('"').or_else(|| within('\'')).map_or(text, str::trim).to_owned()
}

pub(crate) fn check_burst(rate: &Rate, algorithm: Algorithm) -> Result<(), Error> {
    if rate.burst.is_some() && algorithm != Algorithm::TokenBucket {
        return Err(Error::Invalid(format!(
            "`{rate}` has a burst, which needs token_bucket, not {algorithm}"
        )));
    }
    Ok(())
}

fn check_time(option: &str, time: Duration) -> Result<(), Error> {
    if (Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&time) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{option} must be from 1 millisecond to 1 hour, not {time:?}")))
}
