//! Seeded random histories, in which every answer must be that of the reference.

use std::time::Duration;

use fastrand::Rng;
use tidegate::{Algorithm, Limiter, ManualClock, Reason};

use crate::reference::Reference;

const LARGEST: u128 = u32::MAX as u128;
const DAY: u128 = 86_400;
/// A history ends before the largest limit has drained for longer than a bucket can count.
const LONGEST_HISTORY: u128 = 50 * 365 * DAY * 1_000_000;

/// Often at either end, and otherwise of any order of magnitude.
fn up_to(dice: &mut Rng, most: u128) -> u128 {
    match dice.u8(..8) {
        0 => most,
        1 => most - dice.u128(..=most.min(3)),
        2 | 3 => dice.u128(..=most.min(10)),
        4 => dice.u128(..=most),
        _ => dice.u128(..=most) >> dice.u32(..=(most | 1).ilog2()),
    }
}

struct History {
    dice: Rng,
    limiter: Limiter,
    clock: ManualClock,
    keys: [Reference; 2],
    elapsed: u128,
}

/// Gives the keys a new limit and burst, and returns the rate as text.
fn choose_rate(dice: &mut Rng, keys: &mut [Reference]) -> String {
    let limit = if dice.u8(..30) == 0 { 0 } else { up_to(dice, LARGEST).max(1) };
    let mut rate = match keys[0].window / 1000 {
        milliseconds @ ..=LARGEST => format!("{limit}/{milliseconds} ms"),
        milliseconds => format!("{limit}/{} s", milliseconds / 1000),
    };
    let mut burst = limit;
    if keys[0].algorithm == Algorithm::TokenBucket && limit > 0 && dice.bool() {
        burst = up_to(dice, LARGEST).max(1);
        rate += &format!(" burst {burst}");
    }
    keys.iter_mut().for_each(|key| (key.limit, key.burst) = (limit, burst));
    rate
}

impl History {
    fn new(algorithm: Algorithm, seed: u64) -> Self {
        let mut dice = Rng::with_seed(seed);
        let window = match dice.bool() {
            true => up_to(&mut dice, LARGEST).max(1) * 1000,
            false => up_to(&mut dice, 366 * DAY).max(1) * 1_000_000,
        };
        let now = up_to(&mut dice, 1 << 52);
        let key = Reference { algorithm, limit: 0, burst: 0, window, now, current: 0, previous: 0 };
        let mut keys = [key; 2];
        let clock = ManualClock::at(Duration::from_micros(now as u64));
        let builder = Limiter::builder(&choose_rate(&mut dice, &mut keys));
        let limiter = builder.algorithm(algorithm).max_keys(2).clock(&clock).build().unwrap();
        Self { dice, limiter, clock, keys, elapsed: 0 }
    }

    fn advance(&mut self, time: u128) -> bool {
        let possible = self.elapsed + time <= LONGEST_HISTORY;
        if possible {
            self.elapsed += time;
            self.clock.advance(Duration::from_micros(time as u64));
            self.keys = self.keys.map(|key| key.after(time));
        }
        possible
    }

    /// Returns `retry_after` if the cost is over the limit.
    fn compare(&mut self, key: usize, cost: u128, charges: bool) -> Option<u128> {
        let (limiter, before) = (&self.limiter, self.keys[key]);
        let got =
            if charges { limiter.check(key, cost as u64) } else { limiter.peek(key, cost as u64) };
        let wanted = self.keys[key].decide(cost, charges, got.reset_after);
        assert_eq!(got, wanted, "cost {cost} against {before:?}");
        (got.reason == Some(Reason::OverLimit)).then_some(got.retry_after.as_micros())
    }

    fn step(&mut self) {
        let key = self.dice.usize(..2);
        let state @ Reference { window, now, burst, limit, .. } = self.keys[key];
        let cost = match self.dice.u8(..8) {
            0 => state.remaining(),
            1 => state.remaining() + 1,
            2 => up_to(&mut self.dice, u64::MAX.into()),
            _ => up_to(&mut self.dice, burst),
        };
        let legal = cost.min(LARGEST);
        match self.dice.u8(..32) {
            0..8 => {
                if let Some(wait) = self.compare(key, cost, true)
                    && self.dice.bool()
                    && self.advance(wait - 1)
                {
                    assert_eq!(self.compare(key, cost, true), Some(1), "a microsecond sooner");
                    if self.advance(1) {
                        assert_eq!(self.compare(key, cost, true), None, "after retry_after");
                    }
                }
            }
            8..15 => {
                for _ in 0..3 {
                    let wanted = self.keys[key].decide(1, true, Duration::ZERO).allowed;
                    assert_eq!(self.limiter.allow(key), wanted, "from {state:?}");
                }
            }
            15..18 => {
                self.limiter.charge(key, legal as u64).unwrap();
                self.keys[key].charge(legal);
            }
            18..21 => {
                self.limiter.refund(key, legal as u64).unwrap();
                self.keys[key].refund(legal);
            }
            21 => {
                self.limiter.reset(key).unwrap();
                self.keys[key].reset();
            }
            22 => self.limiter.set_rate(&choose_rate(&mut self.dice, &mut self.keys)).unwrap(),
            _ => {
                let gap = match self.dice.u8(..12) {
                    0 => window - now % window - 1,
                    1 => window - now % window,
                    2 => up_to(&mut self.dice, LONGEST_HISTORY / 20),
                    // A window number kept in too few bits would come round again.
                    3 => window << self.dice.u32(..41),
                    4..8 => up_to(&mut self.dice, 2 * window / limit.max(1)),
                    _ => up_to(&mut self.dice, 2 * window),
                };
                self.advance(gap);
            }
        }
        self.compare(key, cost, false);
    }
}

fn matches_the_reference(algorithm: Algorithm) {
    for seed in 0..600 {
        println!("seed {seed}");
        let mut history = History::new(algorithm, seed);
        (0..200).for_each(|_| history.step());
    }
}

#[test]
fn the_token_bucket_matches_the_reference() {
    matches_the_reference(Algorithm::TokenBucket);
}

#[test]
fn the_fixed_window_matches_the_reference() {
    matches_the_reference(Algorithm::FixedWindow);
}

#[test]
fn the_sliding_window_matches_the_reference() {
    matches_the_reference(Algorithm::SlidingWindow);
}
