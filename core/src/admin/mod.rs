//! Looking into a shared store without knowing its limiters' rates, for support and operations.

use std::time::Duration;

use crate::algorithm::{Rule, State};
use crate::process::PerProcess;
use crate::store::{Kind, redis, shm};
use crate::{Algorithm, Error, Key, Rate};

/// A limiter that a store knows of.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The limiter's name.
    pub name: String,
    /// Whether these are the separate counts of a dry run.
    pub dry_run: bool,
    /// Each rate in use, with the limit that a node announced last.
    pub rates: Vec<(Rate, Algorithm)>,
    /// The nodes that are alive, where the store keeps track of them.
    pub nodes: Vec<Node>,
}

/// One live node of a limiter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The host's name.
    pub host: String,
    /// The process on that host.
    pub pid: u32,
    /// The rates that this node applies.
    pub rates: Vec<(Rate, Algorithm)>,
}

/// What one key has used of one rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rate.
    pub rate: Rate,
    /// Its algorithm.
    pub algorithm: Algorithm,
    /// The cost in use, which can be over the limit.
    pub used: u64,
    /// The cost that could be admitted now.
    pub remaining: u64,
    /// How long until a cost of 1 is admitted.
    pub retry_after: Duration,
    /// How long until nothing is in use.
    pub reset_after: Duration,
}

impl Status {
    pub(crate) fn of(rate: Rate, algorithm: Algorithm, rule: &Rule, state: State) -> Self {
        let wait = if rate.limit == 0 { rate.window } else { rule.wait(state, 1) };
        Self {
            rate,
            algorithm,
            used: rule.used(state),
            remaining: rule.remaining(state),
            retry_after: Duration::from_micros(wait),
            reset_after: Duration::from_micros(rule.reset_after(state)),
        }
    }
}

/// What a store does for an [`Admin`]. Names are those of live limiters that it listed.
pub(crate) trait Inspect: Send + Sync {
    fn list(&self) -> Result<Vec<Listing>, Error>;
    fn status(&self, limiter: &Listing, key: &[u8]) -> Result<Vec<Status>, Error>;
    fn reset(&self, limiter: &Listing, key: &[u8]) -> Result<(), Error>;
}

/// A view of a Redis or `shm://` store. It is not a node, and does not count as one. One made
/// before a fork works in the child.
pub struct Admin {
    url: String,
    timeout: Duration,
    /// A child that shared its parent's connection could be given the parent's replies.
    inspector: PerProcess<Box<dyn Inspect>>,
}

impl Admin {
    /// `timeout` bounds each wait on the store, up to an hour.
    pub fn open(url: &str, timeout: Duration) -> Result<Self, Error> {
        if timeout < Duration::from_millis(1) {
            let problem = format!("timeout must be at least 1 millisecond, not {timeout:?}");
            return Err(Error::Invalid(problem));
        }
        let (url, timeout) = (crate::settings::trim(url), timeout.min(Duration::from_secs(3600)));
        let admin = Self { url, timeout, inspector: PerProcess::new() };
        admin.inspector()?;
        Ok(admin)
    }

    fn inspector(&self) -> Result<&dyn Inspect, Error> {
        if let Some(inspector) = self.inspector.get() {
            return Ok(&**inspector);
        }
        let inspector: Box<dyn Inspect> = match Kind::of(&self.url)? {
            Kind::Redis => Box::new(redis::Inspector::open(&self.url, self.timeout)?),
            Kind::SharedMemory => Box::new(shm::Inspector::open(&self.url, self.timeout)?),
            Kind::Memory | Kind::Gossip => return Err(Error::Invalid(
                "this store keeps its counts inside its nodes; only Redis and shm:// can be inspected"
                    .into(),
            )),
        };
        Ok(&**self.inspector.get_or_init(|| inspector))
    }

    /// The store's limiters, by name.
    pub fn list(&self) -> Result<Vec<Listing>, Error> {
        let mut limiters = self.inspector()?.list()?;
        limiters.sort_by(|a, b| (&a.name, a.dry_run).cmp(&(&b.name, b.dry_run)));
        Ok(limiters)
    }

    /// What a key has used of each of a limiter's rates.
    pub fn status(&self, name: &str, key: impl Key) -> Result<Vec<Status>, Error> {
        let limiter = self.find(name)?;
        key.with_bytes(|key| self.inspector()?.status(&limiter, key))
    }

    /// Forgets what a key has used, on every node.
    pub fn reset(&self, name: &str, key: impl Key) -> Result<(), Error> {
        let limiter = self.find(name)?;
        key.with_bytes(|key| self.inspector()?.reset(&limiter, key))
    }

    /// The live limiter of that name or, if there is none, its dry run.
    fn find(&self, name: &str) -> Result<Listing, Error> {
        let (name, limiters) = (crate::settings::trim(name), self.list()?);
        limiters.iter().find(|limiter| limiter.name == name).cloned().ok_or_else(|| {
            let mut known: Vec<_> =
                limiters.iter().map(|limiter| crate::error::quoted(&limiter.name)).collect();
            known.dedup();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            let name = crate::error::quoted(&name);
            Error::Invalid(format!("the store has no limiter named {name}; it has {known}"))
        })
    }
}
