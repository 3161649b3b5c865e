//! The 128-bit atomic under loom.

use std::cell::RefCell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

thread_local! {
    // loom runs all the threads of a model on one real thread.
    static VALUES: RefCell<Vec<u128>> = RefCell::new(vec![0]);
}

fn number(value: u128) -> u64 {
    VALUES.with_borrow_mut(|values| {
        let known = values.iter().position(|known| *known == value);
        known.unwrap_or_else(|| {
            values.push(value);
            values.len() - 1
        }) as u64
    })
}

fn value(number: u64) -> u128 {
    VALUES.with_borrow(|values| values[number as usize])
}

/// loom has no 128-bit atomic, so each distinct value gets a number and the number is stored.
/// Unlike a mutex, that leaves stale loads for loom to explore.
#[derive(Default)]
pub(crate) struct AtomicU128(super::AtomicU64);

impl AtomicU128 {
    pub(crate) fn is_lock_free() -> bool {
        true
    }

    pub(crate) fn load(&self) -> u128 {
        value(self.0.load(Acquire))
    }

    pub(crate) fn load_low(&self) -> u64 {
        self.load() as u64
    }

    pub(crate) fn least_quarter(&self, mask: u32) -> u32 {
        let word = self.load_halves();
        [0, 32, 64, 96].map(|shift| (word >> shift) as u32 ^ mask).into_iter().fold(!0, u32::min)
    }

    pub(crate) fn load_halves(&self) -> u128 {
        u128::from(self.load_low()) | self.load() >> 64 << 64
    }

    pub(crate) fn store(&self, new: u128) {
        self.0.store(number(new), Release);
    }

    pub(crate) fn compare_exchange(&self, current: u128, new: u128) -> Result<u128, u128> {
        let swapped = self.0.compare_exchange(number(current), number(new), AcqRel, Acquire);
        swapped.map(value).map_err(value)
    }
}
