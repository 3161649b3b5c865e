//! What a pacer's stores are given.

use std::time::Instant;

use crate::base::digest::Digest;
use crate::limit::schedule::Schedule;
use crate::limit::schedule::entry::ScheduleEntry;

/// How many entries a log on Redis gets between snapshots.
pub(super) const SNAPSHOT_EVERY: i64 = 128;

/// How far a replica has read a log.
#[derive(Clone, Copy, Default)]
pub(in crate::store) struct LogCursor {
    /// The number and the time of the last entry read. The time shows whether a failover has put
    /// another entry under that number.
    pub last: i64,
    pub time: f64,
    /// The number of the last entry that the store's snapshot covers.
    pub snapshot: i64,
}

impl LogCursor {
    pub(super) fn since_snapshot(&self) -> i64 {
        self.last - self.snapshot
    }
}

/// A process's copy of one key's schedule.
#[derive(Default)]
pub(crate) struct Replica {
    pub schedule: Schedule,
    /// Another process has used this one's id: both are copies of one process image.
    pub has_duplicate_id: bool,
    pub(in crate::store) cursor: LogCursor,
}

impl Replica {
    /// Whether the store needs another turn soon, to keep its log short.
    pub fn owes_snapshot(&self) -> bool {
        self.cursor.since_snapshot() >= 2 * SNAPSHOT_EVERY
    }
}

/// One process's turn at one key.
pub(crate) struct Turn<'a> {
    pub key: Digest,
    pub entry: &'a ScheduleEntry,
    /// How many microseconds from now the key's state can matter for.
    pub keep_for: f64,
    pub deadline: Instant,
}
