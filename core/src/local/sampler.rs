//! Choosing which of one thread's checks go to the [`Tally`].

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::rate_table::RateTable;
use super::tally::{SampledKey, Tally};
use crate::base::clock::SECOND;

/// A thread tallies each of its first so many checks in a second.
const TALLIED_EACH: u64 = 2048;

/// The mean gap between samples, once a thread has seen so many checks in a second.
fn mean_gap(seen: u64, is_admitted: bool) -> u64 {
    if seen <= TALLIED_EACH {
        1
    } else if is_admitted {
        // An operator who asks for admissions needs a close count at everyday rates. In a flood
        // they thin out fast and far, as a limiter is timed by them.
        (seen / 2048).max((seen / 8192).pow(2)).min(4096)
    } else {
        // Refusals are always sampled, so they thin out soon.
        (seen / 256).min(64)
    }
}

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
        let gap = fastrand::Rng::with_seed(now ^ seen).u64(1..2 * mean_gap(seen, is_admitted));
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
