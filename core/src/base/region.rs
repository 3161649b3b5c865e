//! Zeroed memory that processes share, handed out in parts.
//!
//! It holds no pointers and no list of its parts. Every process asks for the same parts in the same
//! order, and so finds them in the same places.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::atomic::AtomicU64;

/// Types that can live in memory shared with other threads and processes.
///
/// # Safety
/// The type must consist of atomics alone, for which every bit pattern is valid.
pub(crate) unsafe trait Atomics: Default + Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Atomics for AtomicU64 {}
// SAFETY: it is an atomic integer.
unsafe impl Atomics for super::atomic::AtomicU32 {}
// SAFETY: it is an atomic integer.
unsafe impl Atomics for super::atomic::AtomicU128 {}

/// An array of any length that has a default.
#[repr(C)]
pub(crate) struct AtomicArray<T, const N: usize>(pub [T; N]);

impl<T: Default, const N: usize> Default for AtomicArray<T, N> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| T::default()))
    }
}

/// Small parts lie together at the start, so that they share pages.
const SMALL_PART: usize = 16 << 10;
const SMALL_PARTS: usize = 256 << 10;
const ALIGNMENT: usize = 128;

pub(crate) struct Region {
    start: NonNull<u8>,
    len: usize,
    /// Where the next small part goes, and the next large one.
    next: [AtomicUsize; 2],
    _mapping: Arc<dyn Send + Sync>,
}

// SAFETY: it only hands out addresses.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// # Safety
    /// The bytes must be aligned to 128, stay readable and writable for as long as `mapping` lives,
    /// and be used only through atomics.
    pub(crate) unsafe fn new(
        start: NonNull<u8>,
        len: usize,
        mapping: Arc<dyn Send + Sync>,
    ) -> Arc<Self> {
        Arc::new(Self { start, len, next: [0.into(), SMALL_PARTS.into()], _mapping: mapping })
    }

    /// A region that only this process has, for a simulated host.
    #[cfg(all(test, not(tidegate_loom)))]
    pub(crate) fn private(len: usize) -> Arc<Self> {
        let pages = memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon().unwrap();
        let pages = memmap2::MmapRaw::from(pages);
        // SAFETY: they are fresh pages, which live until the mapping is dropped.
        unsafe { Self::new(NonNull::new(pages.as_mut_ptr()).unwrap(), len, Arc::new(pages)) }
    }

    /// The same memory, with its parts to be handed out again from the first.
    pub(crate) fn attach(self: &Arc<Self>) -> Arc<Self> {
        // SAFETY: they are this region's bytes, and the new one keeps it alive.
        unsafe { Self::new(self.start, self.len, self.clone()) }
    }

    /// The next part of this size, as a region with parts of its own.
    pub(crate) fn nested(self: &Arc<Self>, bytes: usize) -> Option<Arc<Self>> {
        // SAFETY: they are aligned bytes of this region, and the new one keeps it alive.
        Some(unsafe { Self::new(self.carve(bytes)?, bytes, self.clone()) })
    }

    /// The start of the next part of this size, if there is room for it.
    pub(crate) fn carve(&self, bytes: usize) -> Option<NonNull<u8>> {
        let is_large = bytes > SMALL_PART;
        let (unit, end) = if is_large { (SMALL_PARTS, self.len) } else { (ALIGNMENT, SMALL_PARTS) };
        let offset =
            self.next[usize::from(is_large)].fetch_add(bytes.next_multiple_of(unit), Relaxed);
        // SAFETY: the part is within the region.
        (offset + bytes <= end.min(self.len)).then(|| unsafe { self.start.add(offset) })
    }
}

/// One value, in a region or else on this process's heap.
pub(crate) struct Placed<T: Atomics> {
    value: NonNull<T>,
    region: Option<Arc<Region>>,
}

// SAFETY: it lends out only `&T`, and `T` is `Sync` and owns nothing.
unsafe impl<T: Atomics> Send for Placed<T> {}
// SAFETY: as above.
unsafe impl<T: Atomics> Sync for Placed<T> {}

impl<T: Atomics> Placed<T> {
    /// `None` if the region has no room.
    pub(crate) fn within(region: Option<&Arc<Region>>) -> Option<Self> {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let Some(region) = region else { return Some(Self::default()) };
        Some(Self { value: region.carve(size_of::<T>())?.cast(), region: Some(region.clone()) })
    }
}

impl<T: Atomics> Default for Placed<T> {
    fn default() -> Self {
        Self { value: NonNull::from(Box::leak(Box::<T>::default())), region: None }
    }
}

impl<T: Atomics> Deref for Placed<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: it is a box, or an aligned part of a region that this keeps alive. `T: Atomics`
        // is valid whatever that holds and whoever writes to it.
        unsafe { self.value.as_ref() }
    }
}

impl<T: Atomics> Drop for Placed<T> {
    fn drop(&mut self) {
        if self.region.is_none() {
            // SAFETY: `default` made the box, and `&mut self` rules out a borrow.
            drop(unsafe { Box::from_raw(self.value.as_ptr()) });
        }
    }
}
