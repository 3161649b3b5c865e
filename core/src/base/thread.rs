//! Threads and locks that are safe in someone else's server.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// Starts a detached thread that takes no signals, since a server expects them on its own.
///
/// It does not use `std::thread`. In a Rust program those threads take a global lock as they start
/// and end, so a child forked at that moment could never start one.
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
        let _ = catch_panic(run);
        std::ptr::null_mut()
    }
    let boxed = Box::into_raw(Box::<Start>::new((CString::new(name)?, Box::new(run))));
    // SAFETY: zeros are valid for these C types, each is initialised before it is read, and the
    // box is taken back only if no thread got it.
    unsafe {
        let (mut thread, mut attributes) = std::mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, 2 << 20);
        libc::pthread_attr_setdetachstate(&mut attributes, libc::PTHREAD_CREATE_DETACHED);
        let status =
            without_signals(|| libc::pthread_create(&mut thread, &attributes, start, boxed.cast()));
        libc::pthread_attr_destroy(&mut attributes);
        if status != 0 {
            drop(Box::from_raw(boxed));
            return Err(std::io::Error::from_raw_os_error(status));
        }
    }
    Ok(())
}

/// Blocks every signal while `spawn` runs, so that a thread which it starts inherits that mask.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid `sigset_t`, and every pointer is valid for its call.
    unsafe {
        let [mut all, mut before] = std::mem::zeroed::<[libc::sigset_t; 2]>();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}

/// Runs `work`, and returns the message of its panic if it has one.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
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
