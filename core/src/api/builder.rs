//! The builder, which checks a limiter's options.

use std::time::Duration;

use super::limiter::Limiter;
use crate::base::clock::ManualClock;
use crate::base::error::Error;
use crate::base::text::{quoted, trim};
use crate::base::url::StoreKind;
use crate::limit::control::check_length;
use crate::limit::options::{Algorithm, Mode, NodeScope, OnOutage};
use crate::limit::parse::parse_rates;
use crate::limit::period::Zone;
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::local::rate_table::MAX_KEYS;
use crate::store::open::open;
use crate::store::settings::{MAX_NAME, Settings};

/// Set by AWS Lambda, Google's Cloud Run functions and Vercel, which stop a process between requests,
/// and by Cloud Run, which by default gives it next to no CPU then. The nginx module lists them too.
const FREEZING_PLATFORMS: [&str; 4] =
    ["AWS_LAMBDA_FUNCTION_NAME", "FUNCTION_TARGET", "K_SERVICE", "VERCEL"];

const MAX_BANS: usize = 32;

impl Limiter {
    /// A limiter for this process alone, from a rate such as `100/minute`.
    pub fn new(rate: &str) -> Result<Self, Error> {
        Self::builder(rate).build()
    }

    /// Starts a limiter with options.
    pub fn builder(rate: &str) -> Builder {
        Builder::new(rate)
    }
}

/// The options of a [`Limiter`]. Nothing is checked until [`Builder::build`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    rate: String,
    algorithm: Option<Algorithm>,
    mode: Option<Mode>,
    on_outage: Option<OnOutage>,
    node: Option<NodeScope>,
    time_zone: Option<String>,
    settings: Settings,
}

impl Builder {
    fn new(rate: &str) -> Self {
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
            time_zone: None,
            ban: None,
            reveal_keys: false,
            node: NodeScope::Host,
        };
        Self {
            rate: rate.to_owned(),
            algorithm: None,
            mode: None,
            node: None,
            on_outage: None,
            time_zone: None,
            settings,
        }
    }

    /// For the builders of `InFlight` and `Pacer`, which keep and check their store's options in a
    /// `Builder`. Nothing is counted under its rate.
    pub(super) fn for_store_options(on_outage: OnOutage) -> Self {
        Self::new("0/second").on_outage(on_outage)
    }

    /// Limiters share counts when their names match. Required with any store but `memory://`.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.settings.name = Some(trim(name.as_ref()).to_owned());
        self
    }

    /// The URL of the store. The default is `memory://`, this process alone.
    pub fn store(mut self, url: impl AsRef<str>) -> Self {
        self.settings.url = Some(trim(url.as_ref()).to_owned());
        self
    }

    /// The default is a bucket for a window of up to a minute or with a burst, and otherwise a
    /// fixed window.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = Some(algorithm);
        self
    }

    /// The default is [`Mode::Eventual`]. On Redis it is [`Mode::Strict`] where the platform freezes
    /// a process between requests, as AWS Lambda and Cloud Run do. The other modes need a
    /// [`store`](Self::store).
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = Some(mode);
        self
    }

    /// The default is [`OnOutage::Deny`] if leased or strict mode was chosen, and otherwise
    /// [`OnOutage::Local`].
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = Some(on_outage);
        self
    }

    /// Whether a host's processes share one table on Redis. The default is what `TIDEGATE_NODE` in
    /// the environment names, and otherwise [`NodeScope::Host`].
    pub fn node(mut self, node: NodeScope) -> Self {
        self.node = Some(node);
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

    /// An IANA name such as `Europe/Berlin`. A window of days, weeks or a month then starts at
    /// midnight there, and a week on Monday. Without it a month is in UTC.
    pub fn time_zone(mut self, name: impl AsRef<str>) -> Self {
        self.time_zone = Some(trim(name.as_ref()).to_owned());
        self
    }

    /// A key that is refused for being over its limit is blocked for this long, up to 366 days.
    /// Refusals during a ban do not extend it.
    pub fn ban(self, length: Duration) -> Self {
        self.bans([length])
    }

    /// [`ban`](Self::ban) with growing lengths. Each further ban of a key, on any node, takes the next
    /// of them or again the last. A day after a ban ends, or after a `reset`, they start again.
    pub fn bans(mut self, lengths: impl IntoIterator<Item = Duration>) -> Self {
        self.settings.ban = Some(lengths.into_iter().take(MAX_BANS + 1).collect());
        self
    }

    /// Lets `tidegate top` show the text of this limiter's most refused keys, which the store then
    /// holds for some minutes. By default it has only digests.
    pub fn reveal_keys(mut self, reveal_keys: bool) -> Self {
        self.settings.reveal_keys = reveal_keys;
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
        // The URL may have come from a variable that is not set.
        if settings.url.is_none() && settings.mode != Mode::Eventual {
            return Err(Error::Invalid(format!(
                "mode {} needs a store, and none was given; for this process alone, give memory://",
                settings.mode
            )));
        }
        Ok(Limiter::over(open(kind, &settings)?, settings))
    }

    /// Validates the options and fills in the defaults. It opens no store.
    pub(crate) fn check(self) -> Result<(StoreKind, Settings), Error> {
        let mut settings = self.settings;
        let kind = settings.url.as_deref().map_or(Ok(StoreKind::Memory), StoreKind::of)?;
        for rate in parse_rates(&self.rate)? {
            let algorithm = self.algorithm.unwrap_or_else(|| default_algorithm(kind, &rate));
            Quota::of(rate, algorithm)?;
            settings.rates.push((rate.normalized(), algorithm));
        }
        settings.time_zone = self.time_zone.as_deref().map(Zone::named).transpose()?;
        settings.mode = match self.mode {
            Some(mode) => mode,
            None if kind == StoreKind::Redis && is_frozen_between_requests() => Mode::Strict,
            None => Mode::Eventual,
        };
        let is_exact = self.mode.is_some_and(|mode| mode != Mode::Eventual);
        let by_mode = if is_exact { OnOutage::Deny } else { OnOutage::Local };
        settings.on_outage = self.on_outage.unwrap_or(by_mode);
        settings.node = match self.node {
            None if kind == StoreKind::Redis => node_from_environment()?,
            node => node.unwrap_or(NodeScope::Host),
        };
        check_time("sync_interval", settings.sync_interval)?;
        check_time("timeout", settings.timeout)?;
        if let Some(lengths) = &settings.ban {
            if !(1..=MAX_BANS).contains(&lengths.len()) {
                return Err(Error::Invalid(format!("ban takes from 1 to {MAX_BANS} lengths")));
            }
            for length in lengths {
                check_length("ban", *length)?;
            }
            if kind == StoreKind::Gossip {
                return Err(Error::Invalid(
                    "gossip:// cannot ban, since its counts only grow; Redis and shm:// can".into(),
                ));
            }
        }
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
            None if kind != StoreKind::Memory => Err(Error::Invalid(
                "a shared store needs a name: limiters share counts when their names match".into(),
            )),
            _ => Ok((kind, settings)),
        }
    }
}

/// On such a platform no background thread can send or receive counts. Knative sets `K_SERVICE`
/// too, but runs on Kubernetes, which does not freeze processes.
fn is_frozen_between_requests() -> bool {
    let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    FREEZING_PLATFORMS.into_iter().any(is_set) && !is_set("KUBERNETES_SERVICE_HOST")
}

fn node_from_environment() -> Result<NodeScope, Error> {
    let value = std::env::var_os("TIDEGATE_NODE").unwrap_or_default();
    match trim(&value.to_string_lossy()) {
        "" => Ok(NodeScope::Host),
        name => name.parse().map_err(|cause| Error::Invalid(format!("TIDEGATE_NODE: {cause}"))),
    }
}

/// `gossip://` has no buckets.
fn default_algorithm(kind: StoreKind, rate: &Rate) -> Algorithm {
    match Algorithm::default_for(rate) {
        Algorithm::TokenBucket if kind == StoreKind::Gossip && rate.burst.is_none() => {
            Algorithm::SlidingWindow
        }
        algorithm => algorithm,
    }
}

fn check_time(option: &str, time: Duration) -> Result<(), Error> {
    if (Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&time) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{option} must be from 1 millisecond to 1 hour, not {time:?}")))
}
