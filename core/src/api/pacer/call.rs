//! What a caller asks a pacer for.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use rapidhash::v3::rapidhash_v3;
use smallvec::SmallVec;

use crate::base::error::Error;
use crate::base::key::Key;
use crate::base::text::{quoted, trim};
use crate::limit::schedule::entry::Flow;

/// A higher priority goes first, in whichever process it waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// For calls that someone is waiting for.
    High,
    /// The default.
    #[default]
    Normal,
    /// For work that can have what the others leave.
    Low,
}

impl FromStr for Priority {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let names = [("high", Self::High), ("normal", Self::Normal), ("low", Self::Low)];
        let found = names.iter().find(|(name, _)| name.eq_ignore_ascii_case(trim(text)));
        found.map(|(_, priority)| *priority).ok_or_else(|| {
            Error::Invalid(format!("unknown priority {}; use high, normal or low", quoted(text)))
        })
    }
}

/// One call's key, costs, priority, tenant and timeout. By default it costs one of `requests`, and
/// waits for as long as that takes.
#[derive(Clone, Default)]
#[must_use]
pub struct Call {
    pub(super) key: SmallVec<[u8; 16]>,
    pub(super) costs: SmallVec<[(SmallVec<[u8; 16]>, u64); 2]>,
    priority: Priority,
    tenant: u64,
    pub(super) timeout: Option<Duration>,
}

impl Call {
    /// A call with every default.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Each key, such as a model or an account, has the whole of every limit. A store sees only
    /// its digest.
    #[inline]
    pub fn key(mut self, key: impl Key) -> Self {
        self.key = key.with_bytes(SmallVec::from_slice);
        self
    }

    /// Its cost in the rate of this name. A later cost of the same name replaces it.
    #[inline]
    pub fn cost(mut self, name: &str, amount: u64) -> Self {
        self.costs.push((SmallVec::from_slice(name.as_bytes()), amount));
        self
    }

    /// The default is [`Priority::Normal`].
    #[inline]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Within a priority, tenants that wait get equal shares of the scarcest rate.
    #[inline]
    pub fn tenant(mut self, tenant: impl Key) -> Self {
        self.tenant =
            tenant.with_bytes(|name| if name.is_empty() { 0 } else { rapidhash_v3(name) });
        self
    }

    /// How long it may wait for its turn.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    #[inline]
    pub(super) fn flow(&self) -> Flow {
        Flow { priority: self.priority as u8, tenant: self.tenant }
    }
}

/// Why a call got no ticket. Nothing was charged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AcquireError {
    /// Its turn did not come within its timeout.
    TimedOut,
    /// It names a rate that the pacer lacks, or has a cost that can never fit.
    Invalid(String),
}

impl fmt::Display for AcquireError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => f.write_str("the pacer had no room for the call within its timeout"),
            Self::Invalid(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for AcquireError {}
