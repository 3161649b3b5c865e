//! Which of a user's processes are running, and how to wake each. One roster serves all their limiters,
//! so that a process needs one thread for any number of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use super::segment::{Purpose, Segment};
use super::system;
use crate::base::bits::ones;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::region::{Atomics, Many, Placed};

/// A process shows this often that it runs, and counts as stopped when it has been silent so long.
/// Together they are under the second in which another is to take over.
pub(crate) const TICK: Micros = 150 * MILLISECOND;
const SILENCE: Micros = 600 * MILLISECOND;

/// By then its id may be another program's. If it does wake, it takes another seat.
const FORGOTTEN_AFTER: Micros = 600 * SECOND;

pub(super) const SEATS: usize = 4096;
const TOPIC_WORDS: usize = 16;
pub(crate) const TOPICS: usize = 64 * TOPIC_WORDS;

/// A process, by the order in which it came, and below that its seat. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Process(pub(super) u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Running,
    Stopped,
    Gone,
}

#[derive(Default)]
#[repr(C, align(64))]
struct Seat {
    /// Zero if it is free.
    owner: AtomicU64,
    seen_at: AtomicU64,
    pid: AtomicU32,
    bell: AtomicU32,
    /// What it has been rung about. A limiter may share its bit with a few others.
    topics: [AtomicU64; TOPIC_WORDS],
}

#[derive(Default)]
#[repr(C)]
struct Seats {
    arrivals: AtomicU64,
    /// No seat from this one on has been used.
    end: AtomicU64,
    seats: Many<Seat, SEATS>,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Seats {}

pub(crate) struct Roster {
    seats: Placed<Seats>,
    pub(super) segment: Arc<Segment>,
}

impl Roster {
    pub(super) fn open(surroundings: &str) -> Result<Self, String> {
        let (public, bytes) = (format!("roster {surroundings}"), 2 * size_of::<Seats>());
        Segment::open(&Purpose { public, secret: String::new(), bytes }, |segment, region| {
            let seats = Placed::within(Some(region)).ok_or("the roster has no room")?;
            Ok(Self { seats, segment: segment.clone() })
        })
    }

    pub(crate) fn id(&self) -> u64 {
        self.segment.id
    }

    fn seat(&self, process: Process) -> &Seat {
        &self.seats.seats.0[process.0 as usize % SEATS]
    }

    /// Shows that this process runs, in the seat that it `had` unless it has lost that.
    pub(crate) fn show_up(&self, had: Option<Process>, now: Micros) -> Option<Process> {
        let kept = had.filter(|it| self.seat(*it).owner.load(Acquire) == it.0);
        let process = kept.or_else(|| {
            let arrival = self.seats.arrivals.fetch_add(1, Relaxed) % (1 << 48) + 1;
            let mut candidates =
                (0..SEATS as u64).map(|seat| Process(arrival * SEATS as u64 + seat));
            candidates.find(|it| {
                let Seat { owner, seen_at, .. } = self.seat(*it);
                // The time comes first, or a sweep might judge it by the last owner's.
                owner.load(Acquire) == 0 && {
                    seen_at.store(now, Release);
                    owner.compare_exchange(0, it.0, AcqRel, Acquire).is_ok()
                }
            })
        })?;
        self.seat(process).pid.store(std::process::id(), Release);
        self.seat(process).seen_at.store(now, Release);
        self.seats.end.fetch_max(process.0 % SEATS as u64 + 1, AcqRel);
        self.segment.state().keep_live();
        Some(process)
    }

    pub(crate) fn leave(&self, process: Process) {
        let _ = self.seat(process).owner.compare_exchange(process.0, 0, AcqRel, Acquire);
    }

    /// Frees the seats of processes that have died.
    pub(crate) fn sweep(&self, now: Micros) {
        for seat in self.seats.seats.0.iter().take(self.seats.end.load(Acquire) as usize) {
            let owner = seat.owner.load(Acquire);
            let silence = now.abs_diff(seat.seen_at.load(Acquire));
            if owner != 0
                && silence > TICK
                && (silence > FORGOTTEN_AFTER || system::has_ended(seat.pid.load(Acquire)))
            {
                let _ = seat.owner.compare_exchange(owner, 0, AcqRel, Acquire);
            }
        }
    }

    pub(super) fn presence(&self, process: Process, now: Micros) -> Presence {
        let seat = self.seat(process);
        match (seat.owner.load(Acquire) == process.0, now.abs_diff(seat.seen_at.load(Acquire))) {
            (false, _) => Presence::Gone,
            (true, ..SILENCE) => Presence::Running,
            (true, _) => Presence::Stopped,
        }
    }

    /// Never waits, so a check may do it.
    pub(crate) fn ring(&self, process: Process, topic: usize) {
        let seat = self.seat(process);
        seat.topics[topic / 64].fetch_or(1 << (topic % 64), AcqRel);
        seat.bell.fetch_add(1, AcqRel);
        system::ring(&seat.bell);
    }

    /// Returns the topics that the process is rung about, or none after the time.
    pub(crate) fn listen(&self, process: Process, time: Micros) -> Vec<usize> {
        let Seat { bell, topics, .. } = self.seat(process);
        let seen = bell.load(Acquire);
        if topics.iter().all(|word| word.load(Acquire) == 0) {
            system::sleep_on(bell, seen, Duration::from_micros(time));
        }
        let rung = topics.iter().enumerate().filter(|(_, word)| word.load(Acquire) != 0);
        rung.flat_map(|(at, word)| ones(word.swap(0, AcqRel)).map(move |bit| 64 * at + bit))
            .collect()
    }
}
