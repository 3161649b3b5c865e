//! A shortcut for the bucket's commonest check.

use super::bucket::{Drain, LEVEL_SHIFT, parts};
use super::{State, unsent_field};
use crate::clock::{COARSE_LAG, Micros};

/// What three dropped low halves can add up to.
const ROUNDING: u64 = 2;

/// Settles most checks of cost 1 from the high halves of levels alone, in 64-bit arithmetic.
/// It is sure only with room to spare for the low halves, and [`Bucket`] decides the rest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate(pub(crate) u64);

impl Estimate {
    /// Readings from here on (35 years) are too large for it.
    pub(crate) const HORIZON: Micros = 1 << 50;

    /// Holds the most that can be in use with room for one more.
    pub(crate) fn new(burst: u32, window: Micros) -> Self {
        Self((parts(burst.saturating_sub(1).into(), window) >> 64) as u64 + ROUNDING)
    }

    /// Up to [`ROUNDING`] above the high half of the highest level that admits at this time.
    #[inline(always)]
    fn threshold(self, drain: Drain, now: Micros) -> u64 {
        let drained =
            u128::from(now << (LEVEL_SHIFT - 32)) * u128::from(u64::from(drain.limit()) << 32);
        ((drain.0 >> 64) as u64).wrapping_add((drained >> 64) as u64).wrapping_add(self.0)
    }

    /// If the cost surely fits, the least that would then remain, in high halves.
    #[inline(always)]
    pub(crate) fn room_after(self, state: State, drain: Drain, now: Micros) -> Option<u64> {
        let (level, threshold) =
            ((state >> 64) as u64, self.threshold(drain, now).wrapping_sub(ROUNDING));
        (level < threshold).then(|| (threshold - level - 1).min(self.0 - ROUNDING))
    }

    /// Whether a state with this much room surely has less unsent than a step.
    #[inline(always)]
    pub(crate) fn is_short_of_step(state: State, room: u64, steps: u32, window: Micros) -> bool {
        let reach =
            u128::from(u64::from(unsent_field(state)) * u64::from(steps)) * u128::from(window);
        reach >> (64 - LEVEL_SHIFT) < room.into()
    }

    /// Even if `now` is from the coarse clock.
    #[inline(always)]
    pub(crate) fn surely_refuses(self, state: State, drain: Drain, now: Micros) -> bool {
        (state >> 64) as u64 > self.threshold(drain, now + COARSE_LAG)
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
            let at = |now| Bucket::new(drain, burst, window, now, true);
            // Levels on both sides of the two edges: where one more fits now, and after the lag.
            let edge = at(now + COARSE_LAG * (any_size(2) % 2)).charge(0, burst - 1);
            let (edge, steps) = (at(now).take(edge, 0).0, any_size(5) as u32);
            let offset = parts(any_size(40), 1);
            for state in [edge - offset, edge, edge + offset] {
                let estimate = Estimate::new(burst, window);
                if let Some(room) = estimate.room_after(state, drain, now) {
                    assert!(at(now).fits(state, 1));
                    let charged = at(now).charge(state, 1);
                    let is_short = Estimate::is_short_of_step(charged, room, steps, window);
                    assert!(!(is_short && at(now).unsent_reaches_step(charged, steps)));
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
