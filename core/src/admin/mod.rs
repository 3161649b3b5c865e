//! Looking into a shared store without knowing its limiters' rates, for support and operations.

use std::time::Duration;

use crate::algorithm::{Rule, State};
use crate::store::Kind;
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

/// A view of a Redis or `shm://` store. It is not a node, and does not count as one.
pub struct Admin(Box<dyn Inspect>);

impl Admin {
    /// `timeout` bounds each wait on the store.
    pub fn open(url: &str, timeout: Duration) -> Result<Self, Error> {
        let url = crate::settings::trim(url);
        match Kind::of(&url)? {
            Kind::Redis => Ok(Self(Box::new(crate::store::redis::Inspector::open(&url, timeout)?))),
            Kind::SharedMemory => {
                Ok(Self(Box::new(crate::store::shm::Inspector::open(&url, timeout)?)))
            }
            Kind::Memory | Kind::Gossip => Err(Error::Invalid(
                "this store keeps its counts inside its nodes; only Redis and shm:// can be inspected"
                    .into(),
            )),
        }
    }

    /// The store's limiters, by name.
    pub fn list(&self) -> Result<Vec<Listing>, Error> {
        let mut limiters = self.0.list()?;
        limiters.sort_by(|a, b| (&a.name, a.dry_run).cmp(&(&b.name, b.dry_run)));
        Ok(limiters)
    }

    /// What a key has used of each of a limiter's rates.
    pub fn status(&self, name: &str, key: impl Key) -> Result<Vec<Status>, Error> {
        let limiter = self.find(name)?;
        key.with_bytes(|key| self.0.status(&limiter, key))
    }

    /// Forgets what a key has used, on every node.
    pub fn reset(&self, name: &str, key: impl Key) -> Result<(), Error> {
        let limiter = self.find(name)?;
        key.with_bytes(|key| self.0.reset(&limiter, key))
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
