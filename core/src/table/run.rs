//! A run of addresses that is reserved ahead, so that an array can grow in place.
//!
//! Reserving takes no memory, but addresses and the kernel's mappings are the host's to spare. So a
//! process has a budget of them, and reserves none under `RLIMIT_AS`. An array with no run still
//! grows, and is a little slower to read.

use std::fs::File;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::base::region::Region;

/// An eighth of the smallest address space of a 64-bit Linux.
const BUDGET: usize = 64 << 30;
/// A run counts as at least this much, so that there are at most 4,096.
const LEAST_CHARGE: usize = 16 << 20;

static CHARGED: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Run {
    start: NonNull<u8>,
    bytes: usize,
    /// The region that it is a part of, unless it is a mapping of its own.
    region: Option<Arc<Region>>,
}

// SAFETY: it only hands out addresses, and the kernel orders changes to the mapping.
unsafe impl Send for Run {}
// SAFETY: as above.
unsafe impl Sync for Run {}

impl Run {
    pub(super) fn reserve(bytes: usize) -> Option<Self> {
        if cfg!(tidegate_loom) || getrlimit(Resource::As).current.is_some() {
            return None;
        }
        let charge = bytes.max(LEAST_CHARGE);
        let add = |charged: usize| Some(charged + charge).filter(|sum| *sum <= BUDGET);
        CHARGED.fetch_update(Relaxed, Relaxed, add).ok()?;
        // SAFETY: the kernel chooses the address, so no memory in use is touched.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE) };
        let Some(start) = start.ok().and_then(|start| NonNull::new(start.cast())) else {
            CHARGED.fetch_sub(charge, Relaxed);
            return None;
        };
        Some(Self { start, bytes, region: None })
    }

    /// All of it is usable from the start.
    pub(super) fn within(region: &Arc<Region>, bytes: usize) -> Option<Self> {
        Some(Self { start: region.carve(bytes)?, bytes, region: Some(region.clone()) })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(super) fn len(&self) -> usize {
        self.bytes
    }

    /// Makes these bytes usable: as zeroed memory, or as a file from an offset, for which they must
    /// be whole pages. Doing the same again changes nothing, so threads may race here.
    pub(super) fn open(
        &self,
        bytes: Range<usize>,
        file: Option<(&File, u64)>,
    ) -> Result<*mut u8, Errno> {
        assert!(bytes.end <= self.bytes);
        let at = |offset: usize| self.start().wrapping_add(offset);
        // SAFETY: the range is within the run, and what is in use there keeps its contents.
        unsafe {
            if let Some((file, offset)) = file {
                let access = ProtFlags::READ | ProtFlags::WRITE;
                let flags = MapFlags::SHARED | MapFlags::FIXED;
                mm::mmap(at(bytes.start).cast(), bytes.len(), access, flags, file, offset)?;
            } else {
                let first = bytes.start - bytes.start % page_size();
                let access = MprotectFlags::READ | MprotectFlags::WRITE;
                mm::mprotect(at(first).cast(), bytes.end - first, access)?;
            }
        }
        Ok(at(bytes.start))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.region.is_some() {
            return;
        }
        // SAFETY: `reserve` mapped it, and whatever borrowed from it has gone with its owner.
        let _ = unsafe { mm::munmap(self.start().cast(), self.bytes) };
        CHARGED.fetch_sub(self.bytes.max(LEAST_CHARGE), Relaxed);
    }
}
