//! The bucket rates by which this process delays requests.
//!
//! A delay is worked out from a decision, which names a rate but no limiter. Each rate has a bit,
//! which it may share with another. That only makes a node send the other's cost sooner.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::base::clock::{Micros, micros};

const BITS: u32 = 12;

static PACED: [AtomicU64; 1 << (BITS - 6)] = [const { AtomicU64::new(0) }; _];

fn bit_of(limit: u64, window: Micros) -> (&'static AtomicU64, u64) {
    let place = (limit.rotate_left(32) ^ window).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS);
    (&PACED[place as usize / 64], 1 << (place % 64))
}

/// For bindings: says that requests are delayed by the use of a bucket with this rate, so that no
/// limiter of this process with such a bucket lets cost wait.
pub fn note_paced_rate(limit: u64, window: Duration) {
    let (word, bit) = bit_of(limit, micros(window));
    if word.load(Relaxed) & bit == 0 {
        word.fetch_or(bit, Relaxed);
    }
}

pub(crate) fn is_paced_rate(limit: u64, window: Micros) -> bool {
    let (word, bit) = bit_of(limit, window);
    word.load(Relaxed) & bit != 0
}
