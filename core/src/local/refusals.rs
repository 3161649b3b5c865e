//! Counting a limiter's refusals. Each thread has a line of its own to count on, and passes a sample
//! to the [`Tally`].

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::rate_table::RateTable;
use super::sampler::Sampler;
use super::tally::Tally;
use crate::limit::decision::Reason;

/// The first so many threads that refuse are alone on their lines. The rest share as many again.
const SOLE_THREADS: usize = 16;

/// Follows the reasons' counts.
const WOULD_REFUSE: usize = Reason::ALL.len();

#[derive(Default)]
#[repr(align(64))]
struct Line {
    counts: [AtomicU64; WOULD_REFUSE + 1],
    sampler: Sampler,
}

pub(crate) struct Refusals {
    lines: [Line; 2 * SOLE_THREADS],
    /// Where an operator can read it.
    pub(crate) tally: Option<Tally>,
}

thread_local!(static LINE: Cell<usize> = const { Cell::new(usize::MAX) });

fn line_of_this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    if LINE.get() == usize::MAX {
        let number = THREADS.fetch_add(1, Relaxed);
        LINE.set(number.min(SOLE_THREADS + number % SOLE_THREADS));
    }
    LINE.get()
}

/// For a count on the line with this number.
#[inline(always)]
fn add_one(count: &AtomicU64, line: usize) {
    if line < SOLE_THREADS {
        count.store(count.load(Relaxed) + 1, Relaxed);
    } else {
        count.fetch_add(1, Relaxed);
    }
}

impl Refusals {
    pub(crate) fn new(tally: Option<Tally>) -> Self {
        Self { lines: Default::default(), tally }
    }

    /// [`Self::count`] for most refusals. False if it has counted nothing.
    #[inline(always)]
    pub(crate) fn count_quickly(&self, reason: Reason) -> bool {
        let number = LINE.get();
        let Some(line) = self.lines.get(number) else { return false };
        let is_skipped = line.sampler.skip();
        if is_skipped {
            add_one(&line.counts[reason as usize], number);
        }
        is_skipped
    }

    /// `reason` is `None` for what a dry run admitted.
    pub(crate) fn count(
        &self,
        reason: Option<Reason>,
        table: &RateTable,
        key: &[u8],
        fingerprint: u64,
    ) {
        let number = line_of_this_thread();
        let line = &self.lines[number];
        let count = &line.counts[reason.map_or(WOULD_REFUSE, |reason| reason as usize)];
        add_one(count, number);
        match &self.tally {
            _ if line.sampler.skip() => {}
            Some(tally) => line.sampler.sample(tally, false, (table, key, fingerprint)),
            None => line.sampler.skip_all(),
        }
    }

    /// Follows an admission, while an operator has them sampled.
    #[inline(always)]
    pub(crate) fn sample_admission(&self, table: &RateTable, key: &[u8], fingerprint: u64) {
        if let Some(tally) = &self.tally {
            tally.note_admission(table, key, fingerprint);
        }
    }

    pub(crate) fn clear(&self) {
        self.lines.iter().flat_map(|line| &line.counts).for_each(|count| count.store(0, Relaxed));
    }

    /// So far, for each of [`Reason::ALL`] and then for a dry run.
    pub(crate) fn totals(&self) -> [u64; WOULD_REFUSE + 1] {
        std::array::from_fn(|at| self.lines.iter().map(|line| line.counts[at].load(Relaxed)).sum())
    }
}
