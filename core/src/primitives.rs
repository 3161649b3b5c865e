//! Atomics and threads: the real ones, or loom's, so that the models run the shipped code.

#[cfg(tidegate_loom)]
pub(crate) use loom::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64},
    thread::{Thread, yield_now},
};
#[cfg(not(tidegate_loom))]
pub(crate) use std::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64},
    thread::{Thread, yield_now},
};

pub(crate) use wide::AtomicU128;

/// Keeps off a contended cache line for a moment, so that the winner finishes a run of checks.
/// It waits for no one: the pause is bounded.
pub(crate) fn back_off(failures: u32) {
    if !cfg!(tidegate_loom) {
        for _ in 0..8 << failures.min(3) {
            std::hint::spin_loop();
        }
    }
}

#[cfg(not(tidegate_loom))]
mod wide {
    use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

    /// A 128-bit word whose loads acquire and whose writes release.
    #[derive(Default)]
    #[repr(transparent)]
    pub(crate) struct AtomicU128(portable_atomic::AtomicU128);

    impl AtomicU128 {
        pub(crate) fn is_lock_free() -> bool {
            portable_atomic::AtomicU128::is_lock_free()
        }

        #[inline(always)]
        pub(crate) fn load(&self) -> u128 {
            self.0.load(Acquire)
        }

        pub(crate) fn store(&self, value: u128) {
            self.0.store(value, Release);
        }

        #[inline(always)]
        pub(crate) fn compare_exchange(&self, current: u128, new: u128) -> Result<u128, u128> {
            self.0.compare_exchange(current, new, AcqRel, Acquire)
        }
    }
}

#[cfg(tidegate_loom)]
mod wide {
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

        pub(crate) fn store(&self, new: u128) {
            self.0.store(number(new), Release);
        }

        pub(crate) fn compare_exchange(&self, current: u128, new: u128) -> Result<u128, u128> {
            let swapped = self.0.compare_exchange(number(current), number(new), AcqRel, Acquire);
            swapped.map(value).map_err(value)
        }
    }
}
