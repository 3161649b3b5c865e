//! What a limiter reports about itself.

use std::time::Duration;

use crate::limit::decision::Reason;

/// A snapshot of one limiter in this process. Totals run from when it was built.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Keys in the table, including lapsed ones whose room has not been needed yet.
    pub keys: u64,
    /// Live keys forgotten to make room at `max_keys`.
    pub evictions: u64,
    /// Whether the store is answering. With `shm://`, whether its files are still in place.
    pub connected: bool,
    /// The latest failure of the store or the sync thread. It stays after recovery.
    pub last_error: Option<String>,
    /// The time since the store last answered, if it ever has.
    pub last_sync_age: Option<Duration>,
    /// Cost admitted here that the store has not yet confirmed.
    pub unsent: u64,
    /// Whether the store is answering, and yet updates have been due for over a second.
    pub behind: bool,
    /// Cost admitted here that will never reach the store.
    pub dropped: u64,
    /// Live nodes with this limiter's name, this one included.
    pub nodes: u64,
    /// The live processes that are this node, this one included.
    pub processes: u64,
    /// On Redis, why this process is a node by itself and does not share its host's.
    pub alone_because: Option<String>,
    /// Live nodes whose rates or algorithms differ from this node's.
    pub disagreeing_nodes: u64,
    /// Cost admitted here that the store then showed to be over the limit.
    pub overshoot: u64,
    /// Requests that `dry_run` admitted and would otherwise have refused.
    pub would_refuse: u64,
    /// Requests that were refused, by any verb.
    pub refused: u64,
    pub(crate) refused_by_reason: [u64; Reason::ALL.len()],
}

impl Stats {
    /// The part of [`refused`](Self::refused) that had this reason.
    pub fn refused_for(&self, reason: Reason) -> u64 {
        self.refused_by_reason[reason as usize]
    }
}
