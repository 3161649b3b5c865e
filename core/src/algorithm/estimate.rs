//! A shortcut for the bucket's commonest check.

use super::bucket::{Drain, LEVEL, LEVEL_SHIFT, parts};
use super::{State, UNSENT_SHIFT, unsent_field};
use crate::clock::{COARSE_LAG, Micros};

/// What three dropped low halves can add up to.
const ROUNDING: u64 = 2;

/// Settles most checks of cost 1 from the high halves of levels alone, in 64-bit arithmetic.
/// It is sure only with room to spare for the low halves, and [`Bucket`] decides the rest.
///
/// It holds the high half of the most that can be in use with room for one more.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate(pub(crate) u64);

/// [`parts`] in one multiplication, for a time before the horizon.
#[inline(always)]
fn drained_in(time: Micros, drain: Drain) -> u128 {
    u128::from(time << (LEVEL_SHIFT - 32)) * u128::from(u64::from(drain.limit()) << 32)
}

impl Estimate {
    /// Readings from here on (35 years) are too large for it.
    pub(crate) const HORIZON: Micros = 1 << 50;

    pub(crate) const NEVER_ADMITS: Self = Self(0);

    pub(crate) fn new(burst: u32, window: Micros) -> Self {
        Self((parts(burst.saturating_sub(1).into(), window) >> 64) as u64)
    }

    /// What a cost of 1 adds to a state.
    pub(crate) fn unit(window: Micros, tracks_unsent: bool) -> State {
        parts(1, window) | u128::from(tracks_unsent) << UNSENT_SHIFT
    }

    /// If a unit surely fits, the state with it added, and the least that then remains, in high
    /// halves. The unsent cost must be below its maximum.
    #[inline(always)]
    pub(crate) fn admit(
        self,
        state: State,
        unit: State,
        drain: Drain,
        now: Micros,
    ) -> Option<(State, u64)> {
        let empty = (drain.0 & LEVEL | state & !LEVEL).wrapping_add(drained_in(now, drain));
        let state = state.max(empty);
        let in_use = ((state >> 64) as u64).wrapping_sub((empty >> 64) as u64);
        (in_use < self.0).then(|| (state.wrapping_add(unit), self.0 - in_use - 1))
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
        let drained = (drained_in(now + COARSE_LAG, drain) >> 64) as u64;
        let full = ((drain.0 >> 64) as u64).wrapping_add(drained).wrapping_add(self.0);
        (state >> 64) as u64 > full.wrapping_add(ROUNDING)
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
            let unsent = u128::from(any_size(31)) << UNSENT_SHIFT;
            let (edge, steps) = (at(now).take(edge, 0).0 | unsent, any_size(5) as u32);
            let offset = parts(any_size(40), 1);
            for state in [edge - offset, edge, edge + offset] {
                let estimate = Estimate::new(burst, window);
                let unit = Estimate::unit(window, true);
                assert_eq!(Estimate::NEVER_ADMITS.admit(state, unit, drain, now), None);
                if let Some((charged, room)) = estimate.admit(state, unit, drain, now) {
                    assert!(at(now).fits(state, 1));
                    assert_eq!(charged, at(now).charge(state, 1));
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
