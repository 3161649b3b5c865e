//! The answer to a check.

use std::fmt;
use std::time::Duration;

use super::rate::UNLIMITED;

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The key has used too much for now.
    OverLimit,
    /// The cost is more than the limit ever admits at once. Waiting will not help.
    NeverFits,
    /// The store is unreachable and `on_outage` is `deny`.
    StoreUnreachable,
    /// The key is blocked or banned.
    Blocked,
}

impl Reason {
    /// Every reason.
    pub const ALL: [Self; 4] =
        [Self::OverLimit, Self::NeverFits, Self::StoreUnreachable, Self::Blocked];

    /// `over_limit`, `never_fits`, `store_unreachable` or `blocked`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::OverLimit => "over_limit",
            Self::NeverFits => "never_fits",
            Self::StoreUnreachable => "store_unreachable",
            Self::Blocked => "blocked",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The answer to a check. With several limits, it describes the tightest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a check limits nothing unless its `allowed` is read"]
pub struct Decision {
    /// Whether to serve the request.
    pub allowed: bool,
    /// The cost admitted per window.
    pub limit: u64,
    /// The length of that window. For a calendar's, the length of the current one.
    pub window: Duration,
    /// The cost that could be admitted now. With a burst it can be above `limit`.
    pub remaining: u64,
    /// How long until the same request would be admitted; zero if it was. For a cost that never
    /// fits it is the window, so that a caller who retries anyway does not spin.
    pub retry_after: Duration,
    /// How long until the key has its whole allowance again.
    pub reset_after: Duration,
    /// Why the request was refused or, under `dry_run`, would have been.
    pub reason: Option<Reason>,
    /// The name of the limiter that this describes, if it has one.
    pub name: Option<&'static str>,
}

impl Decision {
    /// Whether no limit applies, because the key is exempt or its rates are `unlimited`. `limit`
    /// and `remaining` then mean nothing, and should not be shown.
    #[inline]
    pub fn is_unlimited(&self) -> bool {
        self.limit >= UNLIMITED
    }

    /// The answer where no limit applies.
    pub(crate) const UNLIMITED: Self = Self {
        allowed: true,
        limit: u64::MAX,
        window: Duration::ZERO,
        remaining: u64::MAX,
        retry_after: Duration::ZERO,
        reset_after: Duration::ZERO,
        reason: None,
        name: None,
    };
}
