//! Which of a user's processes are running, and how to wake each. One registry serves all their
//! limiters, so a process needs one thread for any number of limiters.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use super::segment::{Segment, SegmentSpec};
use super::system;
use crate::base::bits::ones;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::region::{AtomicArray, Atomics, Placed};

/// A process sends a heartbeat each `TICK`, and counts as stopped after `SILENCE` without one.
/// Their sum is under the second within which another process must take over.
pub(crate) const TICK: Micros = 150 * MILLISECOND;
const SILENCE: Micros = 600 * MILLISECOND;

/// After this long, a silent process's pid may be another program's, so its entry is freed. If the
/// process does resume, it takes a new entry.
const FORGOTTEN_AFTER: Micros = 600 * SECOND;

pub(super) const MAX_PROCESSES: usize = 4096;
const TOPIC_WORDS: usize = 16;
pub(crate) const TOPICS: usize = 64 * TOPIC_WORDS;

/// A process's arrival number, above the index of its entry. Older processes sort first. It is
/// never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ProcessId(pub(super) u64);

/// A process is `Stopped` when its heartbeat is late, and `Gone` once its entry is freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Running,
    Stopped,
    Gone,
}

#[derive(Default)]
#[repr(C, align(64))]
struct ProcessEntry {
    /// A [`ProcessId`], or zero if the entry is free.
    owner: AtomicU64,
    seen_at: AtomicU64,
    pid: AtomicU32,
    futex: AtomicU32,
    /// A bit for each topic that the process has been notified of. A few limiters may share a
    /// topic.
    topics: [AtomicU64; TOPIC_WORDS],
}

#[derive(Default)]
#[repr(C)]
struct ProcessTable {
    arrivals: AtomicU64,
    /// No entry from this index on has been used.
    end: AtomicU64,
    entries: AtomicArray<ProcessEntry, MAX_PROCESSES>,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for ProcessTable {}

pub(crate) struct ProcessRegistry {
    table: Placed<ProcessTable>,
    pub(super) segment: Arc<Segment>,
}

impl ProcessRegistry {
    pub(super) fn open(environment: &str) -> Result<Self, String> {
        let (public, bytes) = (format!("registry {environment}"), 2 * size_of::<ProcessTable>());
        Segment::open(&SegmentSpec { public, secret: String::new(), bytes }, |segment, region| {
            let table = Placed::within(Some(region)).ok_or("the process registry has no room")?;
            Ok(Self { table, segment: segment.clone() })
        })
    }

    pub(crate) fn id(&self) -> u64 {
        self.segment.id
    }

    fn entry(&self, process: ProcessId) -> &ProcessEntry {
        &self.table.entries.0[process.0 as usize % MAX_PROCESSES]
    }

    /// Records that this process is running. It keeps the id that it `had`, unless its entry was
    /// freed. `None` if the registry is full.
    pub(crate) fn heartbeat(&self, had: Option<ProcessId>, now: Micros) -> Option<ProcessId> {
        let kept = had.filter(|it| self.entry(*it).owner.load(Acquire) == it.0);
        let process = kept.or_else(|| {
            let arrival = self.table.arrivals.fetch_add(1, Relaxed) % (1 << 48) + 1;
            let mut candidates = (0..MAX_PROCESSES as u64)
                .map(|entry| ProcessId(arrival * MAX_PROCESSES as u64 + entry));
            candidates.find(|it| {
                let ProcessEntry { owner, seen_at, .. } = self.entry(*it);
                // Store the time first, or a sweep might judge the new owner by the last owner's
                // time.
                owner.load(Acquire) == 0 && {
                    seen_at.store(now, Release);
                    owner.compare_exchange(0, it.0, AcqRel, Acquire).is_ok()
                }
            })
        })?;
        self.entry(process).pid.store(std::process::id(), Release);
        self.entry(process).seen_at.store(now, Release);
        self.table.end.fetch_max(process.0 % MAX_PROCESSES as u64 + 1, AcqRel);
        self.segment.state().keep_live();
        Some(process)
    }

    pub(crate) fn leave(&self, process: ProcessId) {
        let _ = self.entry(process).owner.compare_exchange(process.0, 0, AcqRel, Acquire);
    }

    /// Frees the entries of processes that have died.
    pub(crate) fn sweep(&self, now: Micros) {
        for entry in self.table.entries.0.iter().take(self.table.end.load(Acquire) as usize) {
            let owner = entry.owner.load(Acquire);
            let silence = now.abs_diff(entry.seen_at.load(Acquire));
            if owner != 0
                && silence > TICK
                && (silence > FORGOTTEN_AFTER || system::has_ended(entry.pid.load(Acquire)))
            {
                let _ = entry.owner.compare_exchange(owner, 0, AcqRel, Acquire);
            }
        }
    }

    pub(super) fn presence(&self, process: ProcessId, now: Micros) -> Presence {
        let entry = self.entry(process);
        match (entry.owner.load(Acquire) == process.0, now.abs_diff(entry.seen_at.load(Acquire))) {
            (false, _) => Presence::Gone,
            (true, ..SILENCE) => Presence::Running,
            (true, _) => Presence::Stopped,
        }
    }

    /// Wakes a process about a topic. It never blocks, so a check may call it.
    pub(crate) fn notify(&self, process: ProcessId, topic: usize) {
        let entry = self.entry(process);
        entry.topics[topic / 64].fetch_or(1 << (topic % 64), AcqRel);
        entry.futex.fetch_add(1, AcqRel);
        system::futex_wake(&entry.futex);
    }

    /// Waits up to `time` for a notification, and returns the topics that the process was notified
    /// of.
    pub(crate) fn wait_for_topics(&self, process: ProcessId, time: Micros) -> Vec<usize> {
        let ProcessEntry { futex, topics, .. } = self.entry(process);
        let seen = futex.load(Acquire);
        if topics.iter().all(|word| word.load(Acquire) == 0) {
            system::futex_wait(futex, seen, Duration::from_micros(time));
        }
        let notified = topics.iter().enumerate().filter(|(_, word)| word.load(Acquire) != 0);
        notified
            .flat_map(|(at, word)| ones(word.swap(0, AcqRel)).map(move |bit| 64 * at + bit))
            .collect()
    }
}
