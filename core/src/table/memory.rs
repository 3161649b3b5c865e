//! Arrays of atomics in zeroed pages, which cost nothing until they are touched.

use crate::primitives::{AtomicU32, AtomicU64, AtomicU128};

pub(crate) use backing::{Memory, Zeroed};

/// Types that can live in memory shared with other threads and processes.
///
/// # Safety
/// The type must consist of atomics alone, for which every bit pattern is valid.
pub(crate) unsafe trait Atomics: Default + Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU32 {}
// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU64 {}
// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU128 {}

impl<T: Atomics> Zeroed<T> {
    pub(crate) fn new(len: usize) -> Result<Self, crate::Error> {
        Ok(Memory::private(len * size_of::<T>())?.array(0, len))
    }
}

#[cfg(not(tidegate_loom))]
mod backing {
    use std::ptr::NonNull;
    use std::sync::Arc;

    use memmap2::{MmapOptions, MmapRaw};

    use super::Atomics;
    use crate::Error;

    #[derive(Clone)]
    pub(crate) struct Memory(Arc<MmapRaw>);

    impl From<MmapRaw> for Memory {
        fn from(mapping: MmapRaw) -> Self {
            Self(Arc::new(mapping))
        }
    }

    impl Memory {
        pub(crate) fn private(bytes: usize) -> Result<Self, Error> {
            match MmapOptions::new().len(bytes).no_reserve_swap().map_anon() {
                Ok(mapping) => Ok(MmapRaw::from(mapping).into()),
                Err(cause) => Err(Error::Invalid(format!(
                    "cannot reserve {bytes} bytes for the table; lower max_keys ({cause})"
                ))),
            }
        }

        pub(crate) fn array<T: Atomics>(&self, offset: usize, len: usize) -> Zeroed<T> {
            assert!(len > 0 && offset + len * size_of::<T>() <= self.0.len());
            let first = self.0.as_mut_ptr().wrapping_add(offset).cast::<T>();
            assert!(first.is_aligned());
            let first = NonNull::new(first).expect("a mapping is never at address zero");
            Zeroed { items: NonNull::slice_from_raw_parts(first, len), _memory: self.clone() }
        }

        /// Huge pages spare a large table most of its TLB misses. It is only advice.
        pub(crate) fn prefer_huge_pages(&self, _bytes: std::ops::Range<usize>, _huge: bool) {
            #[cfg(target_os = "linux")]
            if !_bytes.is_empty() {
                use memmap2::Advice::{HugePage, NoHugePage};
                let advice = if _huge { HugePage } else { NoHugePage };
                let _ = self.0.advise_range(advice, _bytes.start, _bytes.len());
            }
        }
    }

    pub(crate) struct Zeroed<T> {
        items: NonNull<[T]>,
        _memory: Memory,
    }

    impl<T> Zeroed<T> {
        #[inline(always)]
        pub(crate) fn first(&self) -> &T {
            // SAFETY: `array` makes no empty array.
            unsafe { self.get_unchecked(0) }
        }
    }

    // SAFETY: it hands out only shared references to atomics, and keeps their mapping alive.
    unsafe impl<T: Atomics> Send for Zeroed<T> {}
    // SAFETY: as for `Send`.
    unsafe impl<T: Atomics> Sync for Zeroed<T> {}

    impl<T> std::ops::Deref for Zeroed<T> {
        type Target = [T];

        #[inline(always)]
        fn deref(&self) -> &[T] {
            // SAFETY: `array` checked the bounds and alignment, `_memory` keeps the pages mapped,
            // and `T: Atomics` is valid whatever they hold and whoever writes to them.
            unsafe { self.items.as_ref() }
        }
    }
}

#[cfg(tidegate_loom)]
mod backing {
    use super::Atomics;

    /// loom's atomics are not plain memory, so each array is built apart.
    #[derive(Clone)]
    pub(crate) struct Memory;

    impl Memory {
        pub(crate) fn private(_bytes: usize) -> Result<Self, crate::Error> {
            Ok(Self)
        }

        pub(crate) fn array<T: Atomics>(&self, _offset: usize, len: usize) -> Zeroed<T> {
            Zeroed((0..len).map(|_| T::default()).collect())
        }

        pub(crate) fn prefer_huge_pages(&self, _bytes: std::ops::Range<usize>, _huge: bool) {}
    }

    pub(crate) struct Zeroed<T>(Vec<T>);

    impl<T> Zeroed<T> {
        pub(crate) fn first(&self) -> &T {
            &self.0[0]
        }
    }

    impl<T> std::ops::Deref for Zeroed<T> {
        type Target = [T];

        fn deref(&self) -> &[T] {
            &self.0
        }
    }
}
