//! Atomics and threads: the real ones, or loom's, so that the models run the shipped code.

#[cfg_attr(tidegate_loom, path = "wide_loom.rs")]
mod wide;
#[cfg(all(target_arch = "x86_64", not(tidegate_loom)))]
mod x86;

#[cfg(tidegate_loom)]
pub(crate) use loom::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    thread::{Thread, yield_now},
};
#[cfg(not(tidegate_loom))]
pub(crate) use std::{
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, fence},
    thread::{Thread, yield_now},
};

pub(crate) use wide::AtomicU128;

/// Spins briefly after a failed compare-and-swap, so that the thread which won can finish a run of
/// checks on the cache line. The pause is bounded, and depends on no other thread.
#[cold]
pub(crate) fn back_off(failures: u32) {
    if !cfg!(tidegate_loom) {
        for _ in 0..8 << failures.min(3) {
            std::hint::spin_loop();
        }
    }
}

/// Marks the branch that calls it as rare.
#[cold]
#[inline(always)]
pub(crate) fn rarely() {}

/// A sequentially consistent fence, for use directly after a compare-and-swap. On x86 the swap is
/// already a full fence, so only the compiler needs one.
#[inline(always)]
pub(crate) fn fence_after_swap() {
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
    if cfg!(all(target_arch = "x86_64", not(tidegate_loom))) {
        compiler_fence(SeqCst);
    } else {
        fence(SeqCst);
    }
}
