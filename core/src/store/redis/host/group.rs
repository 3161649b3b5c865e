//! The limiters of a host that share one table, and the choice of their leader.
//!
//! The leader is the limiter in the oldest running process, so one process leads all of a host's
//! limiters. The processes need not agree on the choice. Any that thinks it should lead takes a
//! later term, and the journal keeps two leaders from sending anything twice.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::task::Wake;

use super::registry::{MAX_PROCESSES, Presence, ProcessId, ProcessRegistry, TOPICS};
use super::segment::Segment;
use crate::base::clock::Micros;
use crate::base::region::{AtomicArray, Atomics, Placed, Region};
use crate::local::journal::LAST_TERM;

#[derive(Default)]
#[repr(C)]
struct GroupState {
    term: AtomicU64,
    /// The process of the last limiter to take a term, and the index of that limiter's entry.
    leader: AtomicU64,
    leader_index: AtomicU64,
    /// No entry from this index on has been used.
    end: AtomicU64,
    /// Zero for a free entry. Otherwise a [`ProcessId`], above a bit for whether the limiter is
    /// closing.
    entries: AtomicArray<AtomicU64, MAX_PROCESSES>,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for GroupState {}

/// This process's handle on the limiters that share one table.
pub(crate) struct HostGroup {
    shared: Placed<GroupState>,
    segment: Arc<Segment>,
    pub(crate) registry: Arc<ProcessRegistry>,
}

/// One limiter's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GroupEntry {
    index: usize,
    pub process: ProcessId,
    pub is_closing: bool,
}

impl GroupEntry {
    fn word(self) -> u64 {
        self.process.0 << 1 | u64::from(self.is_closing)
    }
}

/// The group at one moment.
pub(crate) struct GroupView {
    /// The limiters whose processes are running. The one that should lead comes first.
    pub running: Vec<GroupEntry>,
    /// A checksum that changes when a process stops, resumes or dies.
    pub absences: u64,
}

impl GroupView {
    pub(crate) fn processes(&self) -> u64 {
        let mut all: Vec<_> = self.running.iter().map(|entry| entry.process).collect();
        all.sort_unstable();
        all.dedup();
        all.len().max(1) as u64
    }

    pub(crate) fn has_open_limiter(&self) -> bool {
        self.running.iter().any(|entry| !entry.is_closing)
    }
}

impl HostGroup {
    pub(super) fn within(
        segment: &Arc<Segment>,
        region: &Arc<Region>,
        registry: &Arc<ProcessRegistry>,
    ) -> Option<Self> {
        Some(Self {
            shared: Placed::within(Some(region))?,
            segment: segment.clone(),
            registry: registry.clone(),
        })
    }

    /// The number by which a notification names this group. Groups can share a number.
    pub(crate) fn topic(&self) -> usize {
        self.segment.id as usize % TOPICS
    }

    fn swap(&self, index: usize, from: u64, to: u64) -> bool {
        let word = &self.shared.entries.0[index];
        word.load(Acquire) == from
            && (from == to || word.compare_exchange(from, to, AcqRel, Acquire).is_ok())
    }

    /// Adds a limiter or updates its entry. It keeps the entry that it `had`, unless that was
    /// removed.
    pub(crate) fn enter(
        &self,
        had: Option<GroupEntry>,
        process: ProcessId,
        is_closing: bool,
    ) -> Option<GroupEntry> {
        let at = |index| GroupEntry { index, process, is_closing };
        let kept = had.filter(|had| self.swap(had.index, had.word(), at(0).word()));
        let free = || (0..MAX_PROCESSES).find(|index| self.swap(*index, 0, at(0).word()));
        let index = kept.map(|had| had.index).or_else(free)?;
        if self.shared.end.load(Acquire) <= index as u64 {
            self.shared.end.fetch_max(index as u64 + 1, AcqRel);
        }
        self.segment.state().keep_live();
        Some(at(index))
    }

    /// Removes a limiter and notifies the next leader. The last limiter to leave ends the segment.
    pub(crate) fn leave(&self, entry: GroupEntry, now: Micros) {
        self.swap(entry.index, entry.word(), 0);
        match self.view(now).running.first() {
            Some(next) => self.notify(next.process),
            None if self.entries().all(|it| self.presence(it.process, now) == Presence::Gone) => {
                self.segment.state().end()
            }
            None => {}
        }
    }

    fn entries(&self) -> impl Iterator<Item = GroupEntry> {
        let words = self.shared.entries.0.iter().take(self.shared.end.load(Acquire) as usize);
        let words = words.map(|word| word.load(Acquire)).enumerate().filter(|(_, word)| *word != 0);
        words.map(|(index, word)| GroupEntry {
            index,
            process: ProcessId(word >> 1),
            is_closing: word & 1 == 1,
        })
    }

    fn presence(&self, process: ProcessId, now: Micros) -> Presence {
        self.registry.presence(process, now)
    }

    pub(crate) fn view(&self, now: Micros) -> GroupView {
        let (mut running, mut absences) = (Vec::new(), 0u64);
        for entry in self.entries() {
            match self.presence(entry.process, now) {
                Presence::Running => running.push(entry),
                Presence::Stopped => absences = absences.wrapping_add(entry.word()),
                Presence::Gone => absences = absences.wrapping_add(!entry.word()),
            }
        }
        // When all limiters are closing the present leader stays, since a takeover would only delay
        // them.
        let leader = self.shared.leader_index.load(Acquire) as usize;
        running.sort_unstable_by_key(|it| {
            (it.is_closing, it.is_closing && it.index != leader, it.process, it.index)
        });
        GroupView { running, absences }
    }

    /// The leader calls this before it scans every slot for work that dead processes left half
    /// done.
    pub(crate) fn remove_dead_entries(&self, now: Micros) {
        for entry in self.entries().filter(|it| self.presence(it.process, now) == Presence::Gone) {
            self.swap(entry.index, entry.word(), 0);
        }
    }

    /// Returns a term that is later than any so far, and than `seen`, and whether the last leader
    /// has stopped running.
    pub(crate) fn take_term(&self, entry: GroupEntry, seen: u64, now: Micros) -> (u64, bool) {
        let sound = |term| if term < LAST_TERM - 1 { term } else { 0 };
        let next = |term| sound(term).max(sound(seen)) + 1;
        let former = self.shared.term.fetch_update(AcqRel, Acquire, |term| Some(next(term)));
        let is_gone =
            self.presence(ProcessId(self.shared.leader.load(Acquire)), now) != Presence::Running;
        let deposed = ProcessId(self.shared.leader.load(Acquire));
        self.set_leader(entry);
        if !is_gone {
            self.notify(deposed);
        }
        (next(former.unwrap_or_else(|term| term)), is_gone)
    }

    /// From now on, checks notify this entry's process.
    pub(crate) fn set_leader(&self, entry: GroupEntry) {
        let GroupState { leader, leader_index, .. } = &*self.shared;
        if (leader.load(Acquire), leader_index.load(Acquire))
            != (entry.process.0, entry.index as u64)
        {
            leader.store(entry.process.0, Release);
            leader_index.store(entry.index as u64, Release);
        }
    }

    /// Ends this process's access to the segment.
    pub(crate) fn give_up_access(&self) {
        self.segment.give_up_access();
    }

    pub(crate) fn notify(&self, process: ProcessId) {
        self.registry.notify(process, self.topic());
    }

    pub(crate) fn notify_followers(&self) {
        let leader = self.shared.leader_index.load(Acquire) as usize;
        self.entries().filter(|it| it.index != leader).for_each(|it| self.notify(it.process));
    }
}

/// Wakes the leader.
impl Wake for HostGroup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify(ProcessId(self.shared.leader.load(Acquire)));
    }
}
