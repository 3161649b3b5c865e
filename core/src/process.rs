//! What belongs to the process: its threads, its forks and its exit.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Instant;

use crate::Error;
use crate::store::Store;

static EPOCH: AtomicU64 = AtomicU64::new(1);

/// A number that changes in the child of every fork.
#[inline(always)]
pub(crate) fn epoch() -> u64 {
    EPOCH.load(Relaxed)
}

/// No `Once`: a child forked in the middle of one would wait for ever. Threads that race here
/// both install the handlers, which is harmless.
fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    // The child may be about to `exec`, so it is only marked.
    extern "C" fn mark_child() {
        EPOCH.fetch_add(1, Relaxed);
    }
    extern "C" fn at_exit() {
        let _ = catch_unwind(close_stores);
    }
    if !INSTALLED.load(Acquire) {
        // SAFETY: both are plain functions that do not unwind, and `mark_child` is signal-safe.
        unsafe {
            libc::pthread_atfork(None, None, Some(mark_child));
            libc::atexit(at_exit);
        }
        INSTALLED.swap(true, AcqRel);
    }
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
            install_handlers();
            let fresh = Box::into_raw(Box::new((epoch(), OnceLock::new())));
            if self.current.compare_exchange(inherited, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            } else {
                abandon(inherited.cast());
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
            abandon(self.current.get_mut().cast());
        }
    }
}

/// Keeps an inherited value reachable, so that a host's leak checker does not report it.
fn abandon(inherited: *mut ()) {
    static LATEST: AtomicPtr<[*mut (); 2]> = AtomicPtr::new(std::ptr::null_mut());
    if !inherited.is_null() {
        let link = Box::leak(Box::new([inherited, std::ptr::null_mut()]));
        link[1] = std::hint::black_box(&LATEST).swap(link, Relaxed).cast();
    }
}

static OPEN_STORES: PerProcess<Mutex<Vec<Weak<dyn Store>>>> = PerProcess::new();

/// Has the store flushed at normal exit, which drops neither statics nor leaked handles.
pub(crate) fn close_at_exit(store: Weak<dyn Store>) {
    let mut stores = lock(OPEN_STORES.get_or_init(Mutex::default));
    stores.retain(|store| store.strong_count() > 0);
    stores.push(store);
}

fn close_stores() {
    let Some(stores) = OPEN_STORES.get() else { return };
    let stores: Vec<_> = lock(stores).iter().filter_map(Weak::upgrade).collect();
    // One start for all, so that a dead store is waited for once and not once per limiter.
    let started = Instant::now();
    stores.iter().for_each(|store| store.begin_flush());
    for store in &stores {
        let _ = store.close(started);
    }
}

/// Starts a detached thread that takes no signals, since a server expects them on its own.
///
/// Not `std::thread`: in a Rust program its threads take a global lock as they start and end, so
/// a child forked at that moment could never start one.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    type Start = (CString, Box<dyn FnOnce() + Send>);
    extern "C" fn start(boxed: *mut libc::c_void) -> *mut libc::c_void {
        // SAFETY: `spawn` gave this box to this thread alone.
        let (_name, run) = *unsafe { Box::from_raw(boxed.cast::<Start>()) };
        // SAFETY: the name is a C string that outlives the call.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::pthread_setname_np(libc::pthread_self(), _name.as_ptr())
        };
        let _ = contain(run);
        std::ptr::null_mut()
    }
    let boxed = Box::into_raw(Box::<Start>::new((CString::new(name)?, Box::new(run))));
    // SAFETY: zeros are valid for these C types, each is initialised before it is read, and the
    // box is taken back only if no thread got it.
    unsafe {
        let [mut all, mut before] = std::mem::zeroed::<[libc::sigset_t; 2]>();
        let (mut thread, mut attributes) = std::mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, 2 << 20);
        libc::pthread_attr_setdetachstate(&mut attributes, libc::PTHREAD_CREATE_DETACHED);
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let status = libc::pthread_create(&mut thread, &attributes, start, boxed.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        libc::pthread_attr_destroy(&mut attributes);
        if status != 0 {
            drop(Box::from_raw(boxed));
            return Err(std::io::Error::from_raw_os_error(status));
        }
    }
    Ok(())
}

/// Runs `work`, and returns the message of its panic if it has one.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
    })
}

/// A panic in one thread must not become a panic in every check, so poison is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits while `waiting` holds. The flag is true if the deadline came first.
pub(crate) fn wait_while<'m, T>(
    signal: &Condvar,
    guard: MutexGuard<'m, T>,
    deadline: Instant,
    waiting: impl FnMut(&mut T) -> bool,
) -> (MutexGuard<'m, T>, bool) {
    let timeout = deadline.saturating_duration_since(Instant::now());
    let waited = signal.wait_timeout_while(guard, timeout, waiting);
    let (guard, result) = waited.unwrap_or_else(PoisonError::into_inner);
    (guard, result.timed_out())
}

/// Tells the operator, through the `log` crate if a logger takes it and on stderr otherwise.
pub(crate) fn warn(message: &str) {
    if log::log_enabled!(target: "tidegate", log::Level::Warn) {
        log::warn!(target: "tidegate", "{message}");
    } else {
        write_to_stderr(&format!("tidegate: {message}\n"));
    }
}

/// Not `eprintln!`, whose lock a child would inherit if it forked now. SIGPIPE is held back and
/// taken, since a C host dies of it when the reader of its stderr has gone.
fn write_to_stderr(line: &str) {
    // SAFETY: zeros are a valid `sigset_t`, and every pointer is valid for its call.
    unsafe {
        let [mut pipe, mut before, mut pending] = std::mem::zeroed::<[libc::sigset_t; 3]>();
        libc::sigemptyset(&mut pipe);
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        if rustix::io::write(std::io::stderr(), line.as_bytes()) == Err(rustix::io::Errno::PIPE)
            && libc::sigpending(&mut pending) == 0
            && libc::sigismember(&pending, libc::SIGPIPE) == 1
        {
            libc::sigwait(&pipe, &mut 0);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}

pub(crate) fn random() -> Result<u64, Error> {
    getrandom::u64().map_err(|cause| Error::Store(format!("no randomness from the OS: {cause}")))
}
