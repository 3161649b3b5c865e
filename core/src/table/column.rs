//! An array that grows without moving, by adding segments that double in size. In a *flat* one they
//! lie end to end, so that an item is found as in any array.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rustix::io::Errno;

use super::memory::{Atomics, FIRST, Levels, Memory};
use crate::base::atomic::AtomicU64;
use crate::base::region::Region;

const MAX_LEN: usize = u32::MAX as usize - FIRST;

/// Beyond this many items a flat column has separate segments, as a miss of the cache then costs
/// far more than finding the segment does.
const MOST_FLAT: usize = 1 << 24;

pub(crate) struct Column<T: Atomics> {
    /// Where item 0 is, and how many from there on are mapped in this process.
    flat: *const T,
    flat_len: std::sync::atomic::AtomicUsize,
    /// Items below this are mapped in this process.
    mapped: AtomicU64,
    segments: Levels<T>,
}

// SAFETY: the pointer leads into `segments`, whose items are `Sync`.
unsafe impl<T: Atomics> Send for Column<T> {}
// SAFETY: as above.
unsafe impl<T: Atomics> Sync for Column<T> {}

/// The segment of an index, and its place there.
#[inline(always)]
pub(super) fn locate(index: usize) -> (u32, usize) {
    let position = (index + FIRST) as u32;
    let level = position.ilog2();
    (level, (position ^ 1 << level) as usize)
}

impl<T: Atomics> Default for Column<T> {
    fn default() -> Self {
        Self::over(Levels::new(Memory::Private, |_| 0))
    }
}

impl<T: Atomics> Column<T> {
    pub(super) fn over(segments: Levels<T>) -> Self {
        let flat = segments.run().0.wrapping_add(FIRST);
        Self { flat, flat_len: 0.into(), mapped: AtomicU64::new(0), segments }
    }

    /// For a column that checks read, and that will have about this many items at most.
    pub(super) fn flat_over(segments: Levels<T>, most: usize) -> Self {
        Self::over(segments.with_room(locate(most).0).in_run(locate(most.min(MOST_FLAT)).0))
    }

    /// In a region, it has room for this many items, and they are all mapped: a process must reach
    /// any that another has written. `None` if the region has no such room.
    pub(crate) fn within(region: Option<&Arc<Region>>, most: usize) -> Option<Self> {
        let column =
            Self::over(Levels::new(Memory::within(region), |_| 0).with_room(locate(most).0));
        (region.is_none() || column.map(most).is_ok()).then_some(column)
    }

    /// [`Self::flat_over`] in private memory.
    pub(crate) fn flat(most: usize) -> Self {
        Self::flat_over(Levels::new(Memory::Private, |_| 0), most)
    }

    pub(super) fn segments(&self) -> &Levels<T> {
        &self.segments
    }

    /// `None` if the item is beyond what [`Self::map`] was asked for.
    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        self.get_flat(index).or_else(|| self.get_in_segment(index))
    }

    #[inline(always)]
    fn get_flat(&self, index: usize) -> Option<&T> {
        if index >= self.flat_len.load(Acquire) {
            return None;
        }
        // SAFETY: `map` raises `flat_len` only over segments that it has mapped in the run.
        unsafe {
            let item = self.flat.add(index);
            std::hint::assert_unchecked(!item.is_null());
            Some(&*item)
        }
    }

    #[cold]
    fn get_in_segment(&self, index: usize) -> Option<&T> {
        if index as u64 >= self.mapped.load(Acquire) {
            return None;
        }
        // SAFETY: `map` raises `mapped` to at most `MAX_LEN`, so the position is a `u32` and not
        // zero, and it does so only after mapping every segment below that.
        unsafe {
            std::hint::assert_unchecked((index + FIRST) as u32 != 0);
            let (level, place) = locate(index);
            Some(self.segments.get_unchecked(level, place))
        }
    }

    /// Maps the first `len` items. In a file, they must have their space.
    pub(crate) fn map(&self, len: usize) -> Result<(), Errno> {
        let last = len.checked_sub(1).filter(|last| *last < MAX_LEN).ok_or(Errno::INVAL)?;
        for level in locate(0).0..=locate(last).0 {
            self.segments.get_or_map(level)?;
        }
        self.mapped.fetch_max(len as u64, AcqRel);
        self.flat_len.fetch_max(len.min(self.segments.run().1.saturating_sub(FIRST)), AcqRel);
        Ok(())
    }

    /// The first `len` items of a private column, as far as they are mapped.
    pub(crate) fn iter(&self, len: usize) -> impl Iterator<Item = &T> {
        (locate(0).0..32).map_while(|level| self.segments.get(level)).flatten().take(len)
    }
}
