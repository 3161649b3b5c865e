//! The 128-bit atomic.

use std::sync::atomic::Ordering::{Acquire, Release};

/// A 128-bit word whose loads acquire and whose writes release.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct AtomicU128(portable_atomic::AtomicU128);

impl AtomicU128 {
    pub(crate) const fn zero() -> Self {
        Self(portable_atomic::AtomicU128::new(0))
    }

    /// No other method may be used unless this is true. The fallback would be a lock, which a
    /// stopped thread could hold and another process would not see.
    pub(crate) fn is_lock_free() -> bool {
        portable_atomic::AtomicU128::is_lock_free()
    }

    #[inline]
    pub(crate) fn store(&self, value: u128) {
        self.0.store(value, Release);
    }

    #[inline(always)]
    pub(crate) fn load(&self) -> u128 {
        self.0.load(Acquire)
    }

    /// Loads the low 64 bits. On x86 that is cheaper than a whole load.
    #[inline(always)]
    pub(crate) fn load_low(&self) -> u64 {
        #[cfg(target_arch = "x86_64")]
        return super::x86::load_half::<0>(&self.0);
        #[cfg(not(target_arch = "x86_64"))]
        return self.load() as u64;
    }

    /// XORs each 32-bit quarter of the word with `mask`, and returns the smallest result. The
    /// quarters are not read in one atomic step.
    #[inline(always)]
    pub(crate) fn least_quarter(&self, mask: u32) -> u32 {
        #[cfg(target_arch = "x86_64")]
        let [a, b, c, d] = super::x86::xor_quarters(&self.0, mask);
        #[cfg(not(target_arch = "x86_64"))]
        let [a, b, c, d] = {
            let word = self.load();
            [0, 32, 64, 96].map(|shift| (word >> shift) as u32 ^ mask)
        };
        a.min(b).min(c.min(d))
    }

    /// Loads the low half and then the high half. A write can come between the two.
    #[inline(always)]
    pub(crate) fn load_halves(&self) -> u128 {
        #[cfg(target_arch = "x86_64")]
        return u128::from(self.load_low()) | u128::from(super::x86::load_half::<8>(&self.0)) << 64;
        #[cfg(not(target_arch = "x86_64"))]
        return self.load();
    }

    #[inline(always)]
    pub(crate) fn compare_exchange(&self, current: u128, new: u128) -> Result<u128, u128> {
        #[cfg(target_arch = "x86_64")]
        return super::x86::compare_exchange(&self.0, current, new);
        #[cfg(not(target_arch = "x86_64"))]
        {
            use std::sync::atomic::Ordering::AcqRel;
            self.0.compare_exchange(current, new, AcqRel, Acquire)
        }
    }
}
