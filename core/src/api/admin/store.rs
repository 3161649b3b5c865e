//! An operator's connection to a store, and its limiters.

use std::sync::Arc;
use std::time::Duration;

use super::naming::Scope;
use crate::base::error::Error;
use crate::base::process::PerProcess;
use crate::base::text::{quoted, trim};
use crate::base::url::StoreKind;
use crate::store::inspect::{Inspect, Listing};
use crate::store::open::missing_feature;
#[cfg(feature = "redis")]
use crate::store::redis;
#[cfg(feature = "shm")]
use crate::store::shm;

/// A view of a Redis or `shm://` store. It is not a node, and does not count as one. One made
/// before a fork works in the child.
pub struct Admin {
    url: String,
    timeout: Duration,
    /// A child that shared its parent's connection could be given the parent's replies.
    inspector: Arc<PerProcess<Box<dyn Inspect>>>,
    pub(super) reason: String,
}

const LONGEST_REASON: usize = 1000;

impl Admin {
    /// `timeout` bounds each wait on the store, up to an hour.
    pub fn open(url: &str, timeout: Duration) -> Result<Self, Error> {
        if timeout < Duration::from_millis(1) {
            let problem = format!("timeout must be at least 1 millisecond, not {timeout:?}");
            return Err(Error::Invalid(problem));
        }
        let (url, timeout) = (trim(url).to_owned(), timeout.min(Duration::from_secs(3600)));
        let admin =
            Self { url, timeout, inspector: PerProcess::new().into(), reason: String::new() };
        admin.inspector()?;
        Ok(admin)
    }

    /// A view over the same connection, whose changes have this reason in the [log](Self::log). It
    /// is stored as it is written, so leave secrets out.
    pub fn because(&self, reason: &str) -> Result<Self, Error> {
        if reason.len() > LONGEST_REASON {
            return Err(Error::Invalid(format!(
                "a reason has at most {LONGEST_REASON} bytes, not {}",
                reason.len()
            )));
        }
        let (url, inspector) = (self.url.clone(), self.inspector.clone());
        Ok(Self { url, timeout: self.timeout, inspector, reason: reason.trim().into() })
    }

    /// The limiters in a scope. It is an error if there are none.
    pub(super) fn limiters_in(&self, scope: Scope) -> Result<Vec<Listing>, Error> {
        match scope {
            Scope::Named(name) => Ok(vec![self.find(name)?]),
            Scope::All => match self.list()? {
                limiters if limiters.is_empty() => {
                    Err(Error::Invalid("the store has no limiters".into()))
                }
                limiters => Ok(limiters),
            },
        }
    }

    pub(super) fn inspector(&self) -> Result<&dyn Inspect, Error> {
        if let Some(inspector) = self.inspector.get() {
            return Ok(&**inspector);
        }
        let inspector: Box<dyn Inspect> = match StoreKind::of(&self.url)? {
            #[cfg(feature = "redis")]
            StoreKind::Redis => Box::new(redis::driver::Inspector::open(&self.url, self.timeout)?),
            #[cfg(feature = "shm")]
            StoreKind::SharedMemory => Box::new(shm::ShmInspector::open(&self.url, self.timeout)?),
            StoreKind::Memory | StoreKind::Gossip => return Err(Error::Invalid(
                "this store keeps its counts inside its nodes; only Redis and shm:// can be inspected"
                    .into(),
            )),
            #[allow(unreachable_patterns, reason = "with every feature")]
            kind => return Err(missing_feature(kind)),
        };
        Ok(&**self.inspector.get_or_init(|| inspector))
    }

    /// The store's limiters, by name.
    pub fn list(&self) -> Result<Vec<Listing>, Error> {
        let mut limiters = self.inspector()?.list()?;
        limiters.sort_by(|a, b| (&a.name, a.dry_run).cmp(&(&b.name, b.dry_run)));
        Ok(limiters)
    }

    /// The live limiter of that name or, if there is none, its dry run.
    pub fn find(&self, name: &str) -> Result<Listing, Error> {
        let (name, limiters) = (trim(name), self.list()?);
        limiters.iter().find(|limiter| limiter.name == name).cloned().ok_or_else(|| {
            let mut known: Vec<_> = limiters.iter().map(|limiter| quoted(&limiter.name)).collect();
            known.dedup();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            let name = quoted(name);
            Error::Invalid(format!("the store has no limiter named {name}; it has {known}"))
        })
    }
}
