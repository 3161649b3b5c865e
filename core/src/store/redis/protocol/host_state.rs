//! Shared memory in which the leader of a host's limiter publishes its view of the store, and the
//! other processes make requests of it.
//!
//! A leader that has been deposed can still write once. So the leader keeps rewriting every figure,
//! and readers trust none to be in range.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use super::messages::PostId;
use crate::base::atomic::AtomicU128;
use crate::base::clock::Micros;
use crate::base::digest::TAGS;
use crate::base::region::{AtomicArray, Atomics};
use crate::local::paced_rates::is_paced_rate;
use crate::local::rate_set::RateSet;
use crate::store::stats::Stats;

pub(super) const KNOWS_THE_TIME: u64 = 1;
pub(super) const IS_CONNECTED: u64 = 1 << 1;
pub(super) const IS_BEHIND: u64 = 1 << 2;
/// The tables have all the store's records, and all its notices up to [`HostState::position`].
pub(super) const HAS_RECORDS: u64 = 1 << 3;
/// A limiter that is being built need wait no longer.
pub(super) const IS_READY: u64 = 1 << 4;
/// The last error is a rejection, such as a wrong password, that waiting will not mend.
pub(super) const IS_REJECTED: u64 = 1 << 5;

/// Above the flags is how many tables their leader syncs.
pub(super) const TABLES_SHIFT: u32 = 8;

const ERROR_WORDS: usize = 80;

/// Numbered requests, of which the leader has met all up to some.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Requests {
    made: AtomicU64,
    met: AtomicU64,
}

impl Requests {
    pub(crate) fn make(&self) -> u64 {
        self.made.fetch_add(1, AcqRel).wrapping_add(1)
    }

    pub(crate) fn is_met(&self, number: u64) -> bool {
        self.met.load(Acquire).wrapping_sub(number) < 1 << 32
    }

    /// The last request, unless it has been met.
    pub(crate) fn open(&self) -> Option<u64> {
        Some(self.made.load(Acquire)).filter(|made| *made != self.met.load(Acquire))
    }

    pub(crate) fn meet(&self, number: u64) {
        self.met.store(number, Release);
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct HostState {
    /// The id of the last post whose notices the tables have had.
    position: AtomicU128,
    flags: AtomicU64,
    /// How many tables the host's limiters have between them.
    tables: AtomicU64,
    /// The store's time less the host's, and how far that has stepped back.
    clock_offset: AtomicU64,
    stepped_back: AtomicU64,
    down: AtomicU64,
    nodes: AtomicU64,
    disagreeing_nodes: AtomicU64,
    unsent: AtomicU64,
    /// Each leader adds its own counts to these two totals.
    pub(super) dropped: AtomicU64,
    pub(super) overshoot: AtomicU64,
    /// Zero for never.
    pub(super) synced_at: AtomicU64,
    /// The name under which the leader's node is registered in Redis.
    pub(super) node_name: AtomicU64,
    /// Whether any of the processes has callers that wait for their turn.
    is_paced: AtomicU64,
    /// Requests to flush: the first for the cost that may not wait, and the second for all cost.
    pub(crate) flushes: [Requests; 2],
    /// Each limiter that closes makes one. Whichever limiter then drains the table meets them all.
    pub(crate) drains: Requests,
    /// Requests to scan every slot, when dirty bits may have been lost.
    pub(crate) scans: Requests,
    /// The store's epoch for each shard, or zero if it is not known.
    pub(super) epochs: AtomicArray<AtomicU64, TAGS>,
    /// The last error. The first word has its hash, which shows a torn text, above its length. Its
    /// bytes follow.
    error: AtomicArray<AtomicU64, ERROR_WORDS>,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for HostState {}

fn heading_of(text: &[u8]) -> u64 {
    rapidhash::v3::rapidhash_v3(text) << 16 | text.len() as u64
}

impl HostState {
    pub(super) fn has(&self, flag: u64) -> bool {
        let flags = self.flags.load(Acquire);
        let is_of_all_tables = flags >> TABLES_SHIFT == self.tables();
        flags & flag != 0 && (is_of_all_tables || flag & (HAS_RECORDS | IS_READY) == 0)
    }

    pub(crate) fn tables(&self) -> u64 {
        self.tables.load(Acquire) % (1 << TABLES_SHIFT)
    }

    pub(crate) fn note_tables(&self, at_least: usize) {
        self.tables.fetch_max(at_least as u64, AcqRel);
    }

    pub(super) fn position(&self) -> PostId {
        let position = self.position.load();
        PostId { millisecond: (position >> 64) as u64, number: position as u64 }
    }

    pub(super) fn set_position(&self, position: PostId) {
        self.position.store(u128::from(position.millisecond) << 64 | u128::from(position.number));
    }

    /// Publishes the leader's clock offset, outages, flags and statistics. Returns whether the
    /// other processes must be notified now.
    pub(super) fn publish(&self, rate_set: &RateSet, flags: u64, stats: &Stats) -> bool {
        let (clock, signals) = (rate_set.clock(), rate_set.tables[0].signals());
        let urgent = [
            (&self.clock_offset, clock.unix(0)),
            (&self.stepped_back, clock.stepped_back()),
            (&self.down, signals.down()),
            (&self.nodes, signals.nodes().into()),
            (&self.flags, flags),
        ];
        self.disagreeing_nodes.store(stats.disagreeing_nodes, Relaxed);
        self.unsent.store(stats.unsent, Relaxed);
        if let Some(error) = &stats.last_error {
            self.set_error(error.as_bytes());
        }
        urgent
            .iter()
            .fold(false, |is_news, (word, new)| is_news | (word.swap(*new, AcqRel) != *new))
    }

    fn set_error(&self, text: &[u8]) {
        let ([heading, words @ ..], text) =
            (&self.error.0, &text[..text.len().min(8 * (ERROR_WORDS - 1))]);
        if heading.load(Relaxed) != heading_of(text) {
            for (word, bytes) in words.iter().zip(text.chunks(8)) {
                word.store(bytes.iter().rfold(0, |sum, byte| sum << 8 | u64::from(*byte)), Relaxed);
            }
            heading.store(heading_of(text), Release);
        }
    }

    pub(super) fn error(&self) -> Option<String> {
        let [heading, words @ ..] = &self.error.0;
        let heading = Some(heading.load(Acquire)).filter(|heading| *heading != 0)?;
        let bytes = words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes());
        let text: Vec<_> = bytes.take(usize::from(heading as u16)).collect();
        (heading_of(&text) == heading).then(|| String::from_utf8_lossy(&text).into())
    }

    /// Copies what the leader has published into this process's clock and signals.
    pub(crate) fn mirror(&self, rate_set: &RateSet) {
        let (clock, signals) = (rate_set.clock(), rate_set.tables[0].signals());
        if self.has(KNOWS_THE_TIME) {
            clock.align(0, self.clock_offset.load(Relaxed));
            clock.set_stepped_back(self.stepped_back.load(Relaxed));
        }
        signals.set_nodes(self.nodes.load(Relaxed) as u32);
        signals.set_catching_up(!self.has(HAS_RECORDS));
        signals.set_down(self.down.load(Acquire));
    }

    /// Once one process has callers that wait for their turn, every process treats the limiter as
    /// paced.
    pub(crate) fn share_pacing(&self, rate_set: &RateSet) {
        let signals = rate_set.tables[0].signals();
        let mut buckets = rate_set.tables.iter().filter(|table| table.is_bucket());
        if buckets.any(|table| is_paced_rate(table.rate().limit(), table.window())) {
            signals.note_pacing();
        }
        match self.is_paced.load(Relaxed) {
            0 if signals.is_paced() => self.is_paced.store(1, Relaxed),
            0 => {}
            _ => signals.note_pacing(),
        }
    }

    pub(crate) fn report(&self, rate_set: &RateSet, stats: &mut Stats, now: Micros) {
        let evicted = rate_set.tables.iter().map(|table| table.dropped()).max().unwrap_or(0);
        (stats.connected, stats.behind) = (self.has(IS_CONNECTED), self.has(IS_BEHIND));
        stats.nodes = self.nodes.load(Relaxed).max(1);
        stats.disagreeing_nodes = self.disagreeing_nodes.load(Relaxed);
        stats.unsent = self.unsent.load(Relaxed);
        stats.dropped = self.dropped.load(Relaxed).saturating_add(evicted);
        stats.overshoot = self.overshoot.load(Relaxed);
        stats.last_error = self.error();
        let synced_at = Some(self.synced_at.load(Relaxed)).filter(|at| *at != 0);
        stats.last_sync_age = synced_at.map(|at| Duration::from_micros(now.saturating_sub(at)));
    }
}
