//! Counting a limiter's refusals. Each thread counts in a stripe, a cache line of its own, and
//! passes a sample to the [`Tally`].

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::rate_table::RateTable;
use super::sampler::Sampler;
use super::tally::{SampledKey, Tally};
use crate::limit::decision::Reason;

/// The first so many threads that refuse have a stripe each. Later threads share as many stripes
/// again.
const SOLE_THREADS: usize = 16;

/// The index of the dry run's count, after those of the reasons.
const WOULD_REFUSE: usize = Reason::ALL.len();

#[derive(Default)]
#[repr(align(64))]
struct Stripe {
    counts: [AtomicU64; WOULD_REFUSE + 1],
    sampler: Sampler,
}

pub(crate) struct Refusals {
    stripes: [Stripe; 2 * SOLE_THREADS],
    /// Only with a store from which an operator can read it.
    pub(crate) tally: Option<Tally>,
}

thread_local!(static STRIPE: Cell<usize> = const { Cell::new(usize::MAX) });

fn stripe_of_this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    if STRIPE.get() == usize::MAX {
        let number = THREADS.fetch_add(1, Relaxed);
        STRIPE.set(number.min(SOLE_THREADS + number % SOLE_THREADS));
    }
    STRIPE.get()
}

/// `count` must be in the stripe with this number.
#[inline(always)]
fn add_one(count: &AtomicU64, stripe: usize) {
    if stripe < SOLE_THREADS {
        count.store(count.load(Relaxed) + 1, Relaxed);
    } else {
        count.fetch_add(1, Relaxed);
    }
}

impl Refusals {
    pub(crate) fn new(tally: Option<Tally>) -> Self {
        Self { stripes: Default::default(), tally }
    }

    /// [`Self::count`] for most refusals. False if it has counted nothing.
    #[inline(always)]
    pub(crate) fn count_quickly(&self, reason: Reason) -> bool {
        let number = STRIPE.get();
        let Some(stripe) = self.stripes.get(number) else { return false };
        let is_skipped = stripe.sampler.skip();
        if is_skipped {
            add_one(&stripe.counts[reason as usize], number);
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
        let number = stripe_of_this_thread();
        let stripe = &self.stripes[number];
        let count = &stripe.counts[reason.map_or(WOULD_REFUSE, |reason| reason as usize)];
        add_one(count, number);
        match &self.tally {
            _ if stripe.sampler.skip() => {}
            Some(tally) => {
                stripe.sampler.sample(tally, false, SampledKey { table, key, fingerprint })
            }
            None => stripe.sampler.skip_all(),
        }
    }

    /// Call this after an admission, while an operator has admissions sampled.
    #[inline(always)]
    pub(crate) fn sample_admission(&self, table: &RateTable, key: &[u8], fingerprint: u64) {
        if let Some(tally) = &self.tally {
            tally.note_admission(table, key, fingerprint);
        }
    }

    pub(crate) fn clear(&self) {
        self.stripes
            .iter()
            .flat_map(|stripe| &stripe.counts)
            .for_each(|count| count.store(0, Relaxed));
    }

    /// So far, for each of [`Reason::ALL`] and then for a dry run.
    pub(crate) fn totals(&self) -> [u64; WOULD_REFUSE + 1] {
        std::array::from_fn(|at| {
            self.stripes.iter().map(|stripe| stripe.counts[at].load(Relaxed)).sum()
        })
    }
}
