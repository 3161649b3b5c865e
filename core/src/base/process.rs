//! What belongs to one process, and must not be inherited by a child of `fork`.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Mutex, OnceLock};

use super::clock::{MILLISECOND, Micros, monotonic};
use super::error::Error;
use super::thread::lock;

/// Points to the epoch. A forked child finds zero there until its first call of [`epoch`].
static EPOCH: AtomicPtr<AtomicU64> = AtomicPtr::new((&raw const NO_EPOCH).cast_mut());
/// Stays zero. [`EPOCH`] points here until the first epoch begins.
static NO_EPOCH: AtomicU64 = AtomicU64::new(0);

#[inline(always)]
fn epoch_cell() -> &'static AtomicU64 {
    // SAFETY: it points to a static, or to memory that is never freed.
    unsafe { &*EPOCH.load(Acquire) }
}

/// A number that changes in the child of every fork. It is never zero.
#[inline]
pub(crate) fn epoch() -> u64 {
    match epoch_or_zero() {
        0 => begin_epoch(),
        epoch => epoch,
    }
}

/// The epoch, or zero if this process has none yet. That is enough to compare with an earlier
/// [`epoch`], and is cheaper.
#[inline(always)]
pub(crate) fn epoch_or_zero() -> u64 {
    epoch_cell().load(Acquire)
}

#[cold]
fn begin_epoch() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    watch_for_forks();
    let next = LAST.fetch_add(1, Relaxed) + 1;
    epoch_cell().compare_exchange(0, next, AcqRel, Acquire).err().unwrap_or(next)
}

/// Installs the fork handler. It uses no `Once`, since a child forked in the middle of one would
/// wait for ever. Threads that race here each install the handler, which is harmless, and agree on
/// one cell for the epoch.
fn watch_for_forks() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    // The child may be about to `exec`, so the handler does no more than this.
    extern "C" fn clear_epoch() {
        epoch_cell().store(0, Release);
    }
    if !INSTALLED.load(Acquire) {
        // SAFETY: it is a plain function that does not unwind, and it is signal-safe.
        unsafe { libc::pthread_atfork(None, None, Some(clear_epoch)) };
        let cell = wiped_on_fork().unwrap_or_else(|| Box::into_raw(Box::default()));
        let _ = EPOCH.compare_exchange((&raw const NO_EPOCH).cast_mut(), cell, AcqRel, Acquire);
        INSTALLED.store(true, Release);
    }
}

/// A word that the kernel zeroes in every child, also in one from a raw `clone` or `_Fork`, which
/// run no handlers.
fn wiped_on_fork() -> Option<*mut AtomicU64> {
    #[cfg(target_os = "linux")]
    if super::platform::is_linux() {
        use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
        let (size, access) = (size_of::<AtomicU64>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, so nothing else uses it.
        unsafe {
            let page =
                mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::PRIVATE).ok()?;
            // A kernel that refuses leaves the work to the handler.
            let _ = madvise(page, size, Advice::LinuxWipeOnFork);
            return Some(page.cast());
        }
    }
    None
}

/// A value that each process makes for itself. A child never drops the one it inherits, whose
/// locks may be held by threads that no longer exist.
pub(crate) struct PerProcess<T> {
    current: AtomicPtr<(u64, OnceLock<T>)>,
    _owns: std::marker::PhantomData<OnceLock<T>>,
}

impl<T> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), _owns: std::marker::PhantomData }
    }

    fn cell(&self) -> Result<&OnceLock<T>, *mut (u64, OnceLock<T>)> {
        let current = self.current.load(Acquire);
        // SAFETY: it is null or a box that `get_or_init` published, and only `drop` frees those.
        match unsafe { current.as_ref() } {
            Some((made_in, cell)) if *made_in == epoch() => Ok(cell),
            _ => Err(current),
        }
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.cell().ok()?.get()
    }

    pub(crate) fn get_or_init(&self, init: impl FnOnce() -> T) -> &T {
        loop {
            let inherited = match self.cell() {
                Ok(cell) => return cell.get_or_init(init),
                Err(inherited) => inherited,
            };
            let fresh = Box::into_raw(Box::new((epoch(), OnceLock::new())));
            if self.current.compare_exchange(inherited, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            } else {
                leak_inherited(inherited.cast());
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.cell().is_ok() {
            // SAFETY: `cell` found a published box, and `&mut self` rules out a borrow of it.
            drop(unsafe { Box::from_raw(*self.current.get_mut()) });
        } else {
            leak_inherited(self.current.get_mut().cast());
        }
    }
}

/// A [`PerProcess`] value whose set-up can fail for a while: a forked child may find no thread or
/// descriptor to spare. After a failure, the first call that comes after a short pause tries again.
pub(crate) struct Retried<T>(PerProcess<(OnceLock<T>, Mutex<Option<FailedAttempt>>)>);

struct FailedAttempt {
    cause: Error,
    retry_at: Micros,
}

impl<T> Retried<T> {
    const PAUSE: Micros = 10 * MILLISECOND;

    pub(crate) const fn new() -> Self {
        Self(PerProcess::new())
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        self.0.get()?.0.get()
    }

    /// Returns the value, and runs `set_up` if there is none yet. Its argument is true on the
    /// process's first try. Other threads wait while it runs.
    pub(crate) fn get_or_try(
        &self,
        set_up: impl FnOnce(bool) -> Result<T, Error>,
    ) -> Result<&T, Error> {
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let (value, failure) = self.0.get_or_init(Default::default);
        let mut failure = lock(failure);
        if let Some(value) = value.get() {
            return Ok(value);
        }
        if let Some(failure) = failure.as_ref().filter(|it| monotonic() < it.retry_at) {
            return Err(failure.cause.clone());
        }
        match set_up(failure.is_none()) {
            Ok(made) => Ok(value.get_or_init(|| made)),
            Err(cause) => {
                let retry_at = monotonic() + Self::PAUSE;
                *failure = Some(FailedAttempt { cause: cause.clone(), retry_at });
                Err(cause)
            }
        }
    }

    /// Lets the next call try again without the pause.
    pub(crate) fn skip_pause(&self) {
        if let Some((_, failure)) = self.0.get()
            && let Some(failure) = &mut *lock(failure)
        {
            failure.retry_at = 0;
        }
    }
}

/// Leaks an inherited value but keeps it reachable, so that a leak checker does not report it.
fn leak_inherited(inherited: *mut ()) {
    static LATEST: AtomicPtr<[*mut (); 2]> = AtomicPtr::new(std::ptr::null_mut());
    if !inherited.is_null() {
        let link = Box::leak(Box::new([inherited, std::ptr::null_mut()]));
        link[1] = std::hint::black_box(&LATEST).swap(link, Relaxed).cast();
    }
}

pub(crate) fn random() -> Result<u64, Error> {
    getrandom::u64().map_err(|cause| Error::Store(format!("no randomness from the OS: {cause}")))
}
