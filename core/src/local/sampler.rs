//! Choosing which of one thread's checks go to the [`Tally`].

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::rate_table::RateTable;
use super::tally::{SampledKey, Tally};
use crate::base::clock::SECOND;

/// A thread tallies each of its first so many checks in a second.
const TALLIED_EACH: u64 = 2048;

/// After that, the mean gap between samples grows by one for every so many checks, up to the widest.
struct Thinning {
    checks_per_step: u64,
    widest_gap: u64,
}

/// Refusals are always sampled, so they thin out soon. Admissions are sampled only when an operator
/// asks, who needs a close count, but they may thin out further, as a limiter is timed by them.
const REFUSALS: Thinning = Thinning { checks_per_step: 256, widest_gap: 64 };
const ADMITTED: Thinning = Thinning { checks_per_step: 2048, widest_gap: 1024 };

/// Threads that share a sampler can disturb each other, which only blurs the sample.
#[derive(Default)]
pub(super) struct Sampler {
    /// The checks to pass over before the next sample, and how many that will stand for.
    to_skip: AtomicU64,
    weight: AtomicU64,
    /// The present second, above the number of checks in it so far.
    pace: AtomicU64,
}

thread_local! {
    /// One for all limiters, since few are ever sampled.
    static ADMISSIONS: Sampler = const {
        Sampler { to_skip: AtomicU64::new(0), weight: AtomicU64::new(0), pace: AtomicU64::new(0) }
    };
}

impl Tally {
    #[inline(always)]
    pub(super) fn note_admission(&self, table: &RateTable, key: &[u8], fingerprint: u64) {
        ADMISSIONS.with(|sampler| {
            if !sampler.skip() {
                sampler.sample(self, true, SampledKey { table, key, fingerprint });
            }
        });
    }
}

impl Sampler {
    /// Whether this check is left out of the sample.
    #[inline(always)]
    pub(super) fn skip(&self) -> bool {
        let Some(left) = self.to_skip.load(Relaxed).checked_sub(1) else { return false };
        self.to_skip.store(left, Relaxed);
        true
    }

    pub(super) fn skip_all(&self) {
        self.to_skip.store(u64::MAX, Relaxed);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn sample(&self, tally: &Tally, is_admitted: bool, sampled: SampledKey) {
        let (now, pace) = (sampled.table.clock.coarse(), self.pace.load(Relaxed));
        let (second, weight) = (now / SECOND, self.weight.load(Relaxed).max(1));
        let is_same_second = pace >> 32 == second;
        let seen = if is_same_second { u64::from(pace as u32) + weight } else { 1 };
        // The gaps are random, or a flood with a rhythm could always be sampled at one key.
        let Thinning { checks_per_step, widest_gap } =
            if is_admitted { ADMITTED } else { REFUSALS };
        let mean_gap =
            if seen <= TALLIED_EACH { 1 } else { (seen / checks_per_step).min(widest_gap) };
        let gap = fastrand::Rng::with_seed(now ^ seen).u64(1..2 * mean_gap);
        self.pace.store(second << 32 | seen.min(u32::MAX.into()), Relaxed);
        self.weight.store(gap, Relaxed);
        self.to_skip.store(gap - 1, Relaxed);
        // Checks that were skipped in a flood that has ended must not be charged to the next key.
        let own = if is_same_second { weight } else { 1 };
        if !is_admitted || tally.wants_admissions(now) {
            // Threads' admissions are sampled for all limiters together, so the same goes for a
            // total.
            tally.add(is_admitted, sampled, own, if is_admitted { own } else { weight }, now);
        }
    }
}

/// Passes over an admission, unless this thread is due to sample one.
#[inline]
pub(crate) fn skips_admission() -> bool {
    ADMISSIONS.with(Sampler::skip)
}
