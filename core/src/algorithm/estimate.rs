//! A shortcut for the bucket's commonest check.

use super::State;
use super::bucket::{Drain, LEVEL_SHIFT, parts};
use crate::clock::{COARSE_LAG, Micros};

/// Settles most checks of cost 1 from the high halves of levels alone, in 64-bit arithmetic.
/// It is sure only with room to spare for the low halves, and [`Bucket`] decides the rest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate(pub(crate) u64);

impl Estimate {
    /// Readings from here on (35 years) are too large for it.
    pub(crate) const HORIZON: Micros = 1 << 50;

    /// Holds the most that can be in use with room for one more.
    pub(crate) fn new(burst: u32, window: Micros) -> Self {
        Self((parts(burst.saturating_sub(1).into(), window) >> 64) as u64)
    }

    /// Up to 2 below the high half of the highest level that admits at this time.
    #[inline(always)]
    fn threshold(self, drain: Drain, now: Micros) -> u64 {
        let drained =
            u128::from(now << (LEVEL_SHIFT - 32)) * u128::from(u64::from(drain.limit()) << 32);
        ((drain.0 >> 64) as u64).wrapping_add((drained >> 64) as u64).wrapping_add(self.0)
    }

    #[inline(always)]
    pub(crate) fn surely_fits(self, state: State, drain: Drain, now: Micros) -> bool {
        ((state >> 64) as u64) < self.threshold(drain, now)
    }

    /// Even if `now` is from the coarse clock.
    #[inline(always)]
    pub(crate) fn surely_refuses(self, state: State, drain: Drain, now: Micros) -> bool {
        (state >> 64) as u64 > self.threshold(drain, now + COARSE_LAG).wrapping_add(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::Bucket;

    #[test]
    fn it_is_sure_only_of_what_the_bucket_would_answer() {
        let mut dice = fastrand::Rng::with_seed(1);
        let mut any_size = |bits: u32| (dice.u64(..) >> (64 - bits) >> dice.u32(..bits)).max(1);
        let mut sure = [0, 0];
        for _ in 0..200_000 {
            let (limit, burst, window) = (any_size(32) as u32, any_size(32) as u32, any_size(44));
            let (bent_at, now) = (any_size(48), (1 << 48) + any_size(48));
            let drain = Drain(0).bend(bent_at, limit);
            let at = |now| Bucket::new(drain, burst, window, now, false);
            // Levels on both sides of the two edges: where one more fits now, and after the lag.
            let edge = at(now + COARSE_LAG * (any_size(2) % 2)).charge(0, burst - 1);
            let offset = parts(any_size(22), 1);
            for state in [edge - offset, edge, edge + offset] {
                let estimate = Estimate::new(burst, window);
                if estimate.surely_fits(state, drain, now) {
                    assert!(at(now).fits(state, 1));
                    sure[0] += 1;
                }
                if estimate.surely_refuses(state, drain, now) {
                    assert!(!at(now + COARSE_LAG).fits(state, 1));
                    sure[1] += 1;
                }
            }
        }
        assert!(sure.iter().all(|count| *count > 1000), "{sure:?}");
    }
}
