//! Arrays of atomics in zeroed memory, mapped when they are first needed.

use std::alloc::Layout;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::run::Run;
use crate::base::atomic::AtomicPtr;
pub(crate) use crate::base::region::Atomics;
use crate::base::region::Region;

/// The length of a column's first segment.
pub(super) const FIRST: usize = if cfg!(tidegate_loom) { 1 } else { 128 };

/// From this many bytes, taking pages in one call is quicker than a fault for each.
const POPULATED: u64 = 16 << 10;

/// Where pages come from.
#[derive(Clone)]
pub(crate) enum Memory {
    Private,
    Shared {
        file: Arc<File>,
        path: Arc<Path>,
        identity: (u64, u64),
    },
    /// It is mapped whole, and each array has room there for as much as it can come to hold.
    Region(Arc<Region>),
}

impl Memory {
    pub(crate) fn within(region: Option<&Arc<Region>>) -> Self {
        region.map_or(Self::Private, |region| Self::Region(region.clone()))
    }

    pub(crate) fn shared(file: Arc<File>, path: &Path) -> std::io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self::Shared { file, path: path.into(), identity: (found.dev(), found.ino()) })
    }

    /// A daemon may have closed the descriptor, and its number gone to some other file.
    fn file(&self) -> Result<Option<Arc<File>>, Errno> {
        let Self::Shared { file, path, identity } = self else { return Ok(None) };
        let is_ours =
            |file: &File| file.metadata().is_ok_and(|it| (it.dev(), it.ino()) == *identity);
        if is_ours(file) {
            return Ok(Some(file.clone()));
        }
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let again = File::from(rustix::fs::open(&**path, flags, Mode::empty())?);
        if is_ours(&again) { Ok(Some(Arc::new(again))) } else { Err(Errno::STALE) }
    }

    /// Whether a table may grow. Clients choose how many keys there are, so the last of a file
    /// system's space is left for new tables and other programs.
    pub(super) fn has_spare_space(&self) -> bool {
        let Ok(Some(file)) = self.file() else { return true };
        let Ok(space) = rustix::fs::fstatvfs(&file) else { return true };
        let [free, whole] =
            [space.f_bavail, space.f_blocks].map(|it| it.saturating_mul(space.f_frsize));
        // A file system with no limit reports no blocks.
        whole == 0 || free > (whole / 5).min(1 << 20)
    }

    /// Gives these bytes their space, since to touch a file's page that has none is a SIGBUS.
    pub(super) fn reserve(&self, offset: u64, bytes: u64) -> Result<(), Errno> {
        let Some(file) = self.file()? else { return Ok(()) };
        // Going over this limit is a fatal signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|most| offset + bytes > most) {
            return Err(Errno::FBIG);
        }
        let flags = FallocateFlags::empty();
        rustix::io::retry_on_intr(|| rustix::fs::fallocate(&file, flags, offset, bytes))
    }

    /// Whether a file reaches this far.
    pub(super) fn reaches(&self, end: u64) -> bool {
        let is_long = |file: &File| file.metadata().is_ok_and(|found| found.len() >= end);
        self.file().is_ok_and(|file| file.as_deref().is_none_or(is_long))
    }
}

/// Up to 32 arrays, in which that of level `n` has `2^n` items. None moves or goes while this
/// lives.
pub(super) struct Levels<T: Atomics> {
    arrays: [AtomicPtr<T>; 32],
    memory: Memory,
    /// Where a level starts in a file.
    offset_of: fn(u32) -> u64,
    /// Holds the levels that fit, each `2^n` items from its start, and so one after another.
    run: Option<Run>,
}

impl<T: Atomics> Levels<T> {
    pub(super) fn new(memory: Memory, offset_of: fn(u32) -> u64) -> Self {
        let arrays = std::array::from_fn(|_| AtomicPtr::new(null_mut()));
        Self { arrays, memory, offset_of, run: None }
    }

    /// In a region, takes room for the levels up to `last`. Other memory grows without that.
    pub(super) fn with_room(mut self, last: u32) -> Self {
        if let (Memory::Region(region), None) = (&self.memory, &self.run) {
            self.run = Run::within(region, size_of::<T>() << (last + 1));
        }
        self
    }

    /// Lays out the levels up to `last` one after another, if a run of addresses can be had.
    pub(super) fn in_run(mut self, last: u32) -> Self {
        let is_in_whole_pages = (size_of::<T>() * FIRST).is_multiple_of(rustix::param::page_size());
        if matches!(self.memory, Memory::Region(_)) {
            return self.with_room(last);
        } else if is_in_whole_pages || matches!(self.memory, Memory::Private) {
            self.run = Run::reserve(size_of::<T>() << (last + 1));
        }
        self
    }

    /// The start of the run and how many items it has room for, which may be none.
    pub(super) fn run(&self) -> (*mut T, usize) {
        let of = |run: &Run| (run.start().cast(), run.len() / size_of::<T>());
        self.run.as_ref().map_or((null_mut(), 0), of)
    }

    fn run_for(&self, level: u32) -> Option<&Run> {
        self.run.as_ref().filter(|run| size_of::<T>() << level < run.len())
    }

    /// The array, if this process has mapped it.
    #[inline(always)]
    pub(super) fn get(&self, level: u32) -> Option<&[T]> {
        let first = self.arrays[level as usize % 32].load(Acquire);
        // SAFETY: `map` made it with this length, only `drop` unmaps it, and `T: Atomics` is valid
        // whatever the pages hold and whoever writes to them.
        (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, 1 << (level % 32)) })
    }

    /// # Safety
    /// This thread must have seen the level mapped, and `place` must be within it.
    #[inline(always)]
    pub(super) unsafe fn get_unchecked(&self, level: u32, place: usize) -> &T {
        // SAFETY: the caller's promise, and as for `get`.
        unsafe {
            let item = self.arrays[level as usize % 32].load(Acquire).add(place);
            std::hint::assert_unchecked(!item.is_null());
            &*item
        }
    }

    #[inline]
    pub(super) fn get_or_map(&self, level: u32) -> Result<&[T], Errno> {
        self.get(level).map_or_else(|| self.map(level % 32), Ok)
    }

    #[cold]
    fn map(&self, level: u32) -> Result<&[T], Errno> {
        let file = self.memory.file()?;
        let file = file.as_deref().map(|file| (file, (self.offset_of)(level)));
        let bytes = size_of::<T>() << level;
        let fresh = match (self.run_for(level), self.heap_layout(level)) {
            (Some(run), _) if matches!(self.memory, Memory::Region(_)) => {
                run.start().wrapping_add(bytes).cast()
            }
            (None, _) if matches!(self.memory, Memory::Region(_)) => return Err(Errno::NOMEM),
            (Some(run), _) => advise(run.open(bytes..2 * bytes, file)?, bytes).cast(),
            (None, Some(layout)) => allocate(layout)?,
            (None, None) => advise(map_pages(file, bytes)?, bytes).cast(),
        };
        let place = &self.arrays[level as usize];
        if place.compare_exchange(null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: it was made just now for this level, and never published.
            unsafe { self.free(fresh, level) };
        }
        self.get(level).ok_or(Errno::NOMEM)
    }

    /// Small arrays are on the heap. At the start of a page each, those of many limiters would
    /// waste memory and compete for a few sets of the cache. loom's atomics need the heap too.
    fn heap_layout(&self, level: u32) -> Option<Layout> {
        let layout = Layout::array::<T>(1 << level).ok()?.align_to(64).ok()?;
        let is_small = 1 << level <= FIRST && layout.size() < 4096;
        (cfg!(tidegate_loom) || is_small && matches!(self.memory, Memory::Private))
            .then_some(layout)
    }

    /// # Safety
    /// `map` must have made it for this level, and nothing may use it again.
    unsafe fn free(&self, first: *mut T, level: u32) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.heap_layout(level) {
                _ if self.run_for(level).is_some() => {}
                Some(layout) => std::alloc::dealloc(first.cast(), layout),
                None => _ = mm::munmap(first.cast(), size_of::<T>() << level),
            }
        }
    }

    /// Makes these items of a level safe to touch.
    pub(super) fn reserve(&self, level: u32, items: std::ops::Range<usize>) -> Result<(), Errno> {
        let array = self.get_or_map(level)?;
        let [start, len] = [items.start, items.len()].map(|count| (count * size_of::<T>()) as u64);
        if !matches!(self.memory, Memory::Shared { .. }) && len >= POPULATED {
            populate(&array[items]);
        }
        self.memory.reserve((self.offset_of)(level) + start, len)
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Whether a file has this many of a level's items.
    pub(super) fn is_present(&self, level: u32, items: usize) -> bool {
        self.memory.reaches((self.offset_of)(level) + (items * size_of::<T>()) as u64)
    }
}

impl<T: Atomics> Drop for Levels<T> {
    fn drop(&mut self) {
        for (level, array) in (0..).zip(&self.arrays) {
            let first = array.load(Acquire);
            if !first.is_null() {
                // SAFETY: `map` made it, and `&mut self` rules out a borrow.
                unsafe { self.free(first, level) };
            }
        }
    }
}

fn map_pages(file: Option<(&File, u64)>, bytes: usize) -> Result<*mut u8, Errno> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so no memory in use is touched.
    let first = unsafe {
        match file {
            Some((file, at)) => mm::mmap(null_mut(), bytes, access, MapFlags::SHARED, file, at),
            None => mm::mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE),
        }?
    };
    Ok(first.cast())
}

/// It is only advice: pages that it does not bring in come when they are touched.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn populate<T>(items: &[T]) {
    #[cfg(target_os = "linux")]
    {
        let first = items.as_ptr().cast_mut().cast();
        // SAFETY: this advice changes no contents.
        let _ = unsafe { mm::madvise(first, size_of_val(items), mm::Advice::LinuxPopulateWrite) };
    }
}

/// Huge pages spare a large table most of its faults and TLB misses, and would bloat a small one.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn advise(first: *mut u8, bytes: usize) -> *mut u8 {
    #[cfg(target_os = "linux")]
    {
        use mm::Advice::{LinuxHugepage, LinuxNoHugepage};
        let advice = if bytes >= 2 << 20 { LinuxHugepage } else { LinuxNoHugepage };
        // SAFETY: this advice changes no contents.
        let _ = unsafe { mm::madvise(first.cast(), bytes, advice) };
    }
    first
}

/// `layout` is that of an array of `T` with at least one item.
fn allocate<T: Default>(layout: Layout) -> Result<*mut T, Errno> {
    // SAFETY: the layout is not empty, and each item is written within it.
    unsafe {
        let first = NonNull::new(std::alloc::alloc(layout)).ok_or(Errno::NOMEM)?.cast::<T>();
        (0..layout.size() / size_of::<T>()).for_each(|place| first.add(place).write(T::default()));
        Ok(first.as_ptr())
    }
}
