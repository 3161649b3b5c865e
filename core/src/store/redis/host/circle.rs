//! The limiters that share one table, and which of them is to lead.
//!
//! That is the one in the oldest running process, so that one process leads all of a host's limiters.
//! The choice need not be agreed. Whoever thinks that it should lead takes a later term, and the
//! journal keeps two leaders from sending anything twice.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::task::Wake;

use super::roster::{Presence, Process, Roster, SEATS, TOPICS};
use super::segment::Segment;
use crate::base::clock::Micros;
use crate::base::region::{Atomics, Many, Placed, Region};
use crate::local::journal::LAST_TERM;

#[derive(Default)]
#[repr(C)]
struct Places {
    term: AtomicU64,
    /// The process of the last limiter to take a term, and that limiter's place.
    leader: AtomicU64,
    leaders_place: AtomicU64,
    /// No place from this one on has been used.
    end: AtomicU64,
    /// Each is zero, or a process above whether its limiter is closing.
    places: Many<AtomicU64, SEATS>,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Places {}

pub(crate) struct Circle {
    places: Placed<Places>,
    segment: Arc<Segment>,
    pub(crate) roster: Arc<Roster>,
}

/// One limiter's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    index: usize,
    pub process: Process,
    pub is_closing: bool,
}

impl Place {
    fn word(self) -> u64 {
        self.process.0 << 1 | u64::from(self.is_closing)
    }
}

/// The circle at one moment.
pub(crate) struct Survey {
    /// The one that is to lead comes first.
    pub running: Vec<Place>,
    /// It changes when a process stops, goes on, or dies.
    pub absences: u64,
}

impl Survey {
    pub(crate) fn processes(&self) -> u64 {
        let mut all: Vec<_> = self.running.iter().map(|place| place.process).collect();
        all.sort_unstable();
        all.dedup();
        all.len().max(1) as u64
    }

    pub(crate) fn has_one_that_stays(&self) -> bool {
        self.running.iter().any(|place| !place.is_closing)
    }
}

impl Circle {
    pub(super) fn within(
        segment: &Arc<Segment>,
        region: &Arc<Region>,
        roster: &Arc<Roster>,
    ) -> Option<Self> {
        Some(Self {
            places: Placed::within(Some(region))?,
            segment: segment.clone(),
            roster: roster.clone(),
        })
    }

    /// What the roster's bells call it.
    pub(crate) fn topic(&self) -> usize {
        self.segment.id as usize % TOPICS
    }

    fn swap(&self, index: usize, from: u64, to: u64) -> bool {
        let word = &self.places.places.0[index];
        word.load(Acquire) == from
            && (from == to || word.compare_exchange(from, to, AcqRel, Acquire).is_ok())
    }

    /// Enters a limiter, at the place that it `had` unless it has lost that.
    pub(crate) fn enter(
        &self,
        had: Option<Place>,
        process: Process,
        is_closing: bool,
    ) -> Option<Place> {
        let at = |index| Place { index, process, is_closing };
        let kept = had.filter(|had| self.swap(had.index, had.word(), at(0).word()));
        let free = || (0..SEATS).find(|index| self.swap(*index, 0, at(0).word()));
        let index = kept.map(|had| had.index).or_else(free)?;
        if self.places.end.load(Acquire) <= index as u64 {
            self.places.end.fetch_max(index as u64 + 1, AcqRel);
        }
        self.segment.state().keep_live();
        Some(at(index))
    }

    /// The table ends with the last to leave.
    pub(crate) fn leave(&self, place: Place, now: Micros) {
        self.swap(place.index, place.word(), 0);
        match self.survey(now).running.first() {
            Some(next) => self.ring(next.process),
            None if self.entries().all(|it| self.presence(it.process, now) == Presence::Gone) => {
                self.segment.state().end()
            }
            None => {}
        }
    }

    fn entries(&self) -> impl Iterator<Item = Place> {
        let words = self.places.places.0.iter().take(self.places.end.load(Acquire) as usize);
        let words = words.map(|word| word.load(Acquire)).enumerate().filter(|(_, word)| *word != 0);
        words.map(|(index, word)| Place {
            index,
            process: Process(word >> 1),
            is_closing: word & 1 == 1,
        })
    }

    fn presence(&self, process: Process, now: Micros) -> Presence {
        self.roster.presence(process, now)
    }

    pub(crate) fn survey(&self, now: Micros) -> Survey {
        let (mut running, mut absences) = (Vec::new(), 0u64);
        for place in self.entries() {
            match self.presence(place.process, now) {
                Presence::Running => running.push(place),
                Presence::Stopped => absences = absences.wrapping_add(place.word()),
                Presence::Gone => absences = absences.wrapping_add(!place.word()),
            }
        }
        // When all are closing, a takeover would only hold them up.
        let leader = self.places.leaders_place.load(Acquire) as usize;
        running.sort_unstable_by_key(|it| {
            (it.is_closing, it.is_closing && it.index != leader, it.process, it.index)
        });
        Survey { running, absences }
    }

    /// For the leader, before it looks at every slot for what they may have left half done.
    pub(crate) fn forget_the_dead(&self, now: Micros) {
        for place in self.entries().filter(|it| self.presence(it.process, now) == Presence::Gone) {
            self.swap(place.index, place.word(), 0);
        }
    }

    /// Returns a term that is later than any so far, and than `seen`, and whether the last leader has
    /// stopped running.
    pub(crate) fn take_term(&self, place: Place, seen: u64, now: Micros) -> (u64, bool) {
        let sound = |term| if term < LAST_TERM - 1 { term } else { 0 };
        let next = |term| sound(term).max(sound(seen)) + 1;
        let former = self.places.term.fetch_update(AcqRel, Acquire, |term| Some(next(term)));
        let is_gone =
            self.presence(Process(self.places.leader.load(Acquire)), now) != Presence::Running;
        let ousted = Process(self.places.leader.load(Acquire));
        self.name_leader(place);
        if !is_gone {
            self.ring(ousted);
        }
        (next(former.unwrap_or_else(|term| term)), is_gone)
    }

    /// Checks ring this one from now on.
    pub(crate) fn name_leader(&self, place: Place) {
        let Places { leader, leaders_place, .. } = &*self.places;
        if (leader.load(Acquire), leaders_place.load(Acquire))
            != (place.process.0, place.index as u64)
        {
            leader.store(place.process.0, Release);
            leaders_place.store(place.index as u64, Release);
        }
    }

    pub(crate) fn ring(&self, process: Process) {
        self.roster.ring(process, self.topic());
    }

    pub(crate) fn ring_followers(&self) {
        let leader = self.places.leaders_place.load(Acquire) as usize;
        self.entries().filter(|it| it.index != leader).for_each(|it| self.ring(it.process));
    }
}

/// Wakes the leader.
impl Wake for Circle {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring(Process(self.places.leader.load(Acquire)));
    }
}
