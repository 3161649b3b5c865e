//! Waits that release the GIL, yield to Ctrl-C, and let gevent's other greenlets run.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::bell::Bell;
use crate::forks::forks;

/// A wait of up to this long is made on the caller's thread, which saves two thread switches.
/// Ctrl-C then takes effect when it ends.
pub(crate) const BRIEF: Duration = Duration::from_millis(500);

/// How often a longer wait runs Python's signal handlers.
const SLICE: Duration = Duration::from_millis(50);

/// The same off the main thread, which runs none. A greenlet only seems to be off it.
const SLICE_OFF_MAIN: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Flag {
    raised: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        *self.raised.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_one();
    }
}

impl Flag {
    /// Lowers the flag, and tells whether it was raised within the slice.
    fn take(&self, slice: Duration) -> bool {
        let raised = self.raised.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.changed.wait_timeout_while(raised, slice, |raised| !*raised);
        std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

fn slice_for_this_thread(py: Python<'_>) -> PyResult<Duration> {
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?.getattr("ident")?;
    Ok(if main.eq(threading.call_method0("get_ident")?)? { SLICE } else { SLICE_OFF_MAIN })
}

fn has_imported_gevent(py: Python<'_>) -> bool {
    // SAFETY: the thread is attached, and the call returns a borrowed `sys.modules`.
    let modules = unsafe { Bound::from_borrowed_ptr(py, ffi::PyImport_GetModuleDict()) };
    modules.contains(intern!(py, "gevent._hub_local")).unwrap_or(false)
}

/// The `Wakeups` of this thread's gevent hub, if the caller is a greenlet that can yield to one.
fn gevent_wakeups(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    if !has_imported_gevent(py) {
        return Ok(None);
    }
    let found = py.import(intern!(py, "tidegate._gevent"))?.call_method0(intern!(py, "running"))?;
    Ok((!found.is_none()).then_some(found))
}

/// Whether a wait of up to `bound` may hold the caller's thread. Any other goes to [`finish`].
pub(crate) fn may_block(py: Python<'_>, bound: Duration) -> bool {
    bound.is_zero() || bound <= BRIEF && !has_imported_gevent(py)
}

/// Waits for one of the core's futures. A signal handler that returns does not disturb it.
pub(crate) fn finish<T>(py: Python<'_>, future: impl Future<Output = T>) -> PyResult<T> {
    let (mut future, mut slice) = (pin!(future), None);
    let mut poll = |waker: &Waker| future.as_mut().poll(&mut Context::from_waker(waker));
    loop {
        if let Some(wakeups) = gevent_wakeups(py)? {
            let (waker, ticket) = Bell::of(&wakeups)?.get().waker();
            if let Poll::Ready(value) = poll(&waker) {
                return Ok(value);
            }
            wakeups.call_method1(intern!(py, "wait"), (ticket,))?;
            continue;
        }
        let (flag, forks_before) = (Arc::new(Flag::default()), forks());
        if let Poll::Ready(value) = poll(&Waker::from(flag.clone())) {
            return Ok(value);
        }
        loop {
            let woken = py.detach(|| flag.take(slice.unwrap_or(SLICE)));
            py.check_signals()?;
            // If a handler has forked, no thread of the child knows to raise the flag.
            if woken || forks() != forks_before {
                break;
            }
            if slice.is_none() {
                slice = Some(slice_for_this_thread(py)?);
            }
        }
    }
}

/// Runs work that has no async form and takes up to `bound`. Interrupted, it goes on by itself.
pub(crate) fn run<T: Send + 'static>(
    py: Python<'_>,
    bound: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    if may_block(py, bound) {
        return Ok(py.detach(work));
    }
    /// Marks the work as ended, also if it panics.
    struct Ending(Arc<Mutex<(bool, Waker)>>);
    impl Drop for Ending {
        fn drop(&mut self) {
            let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            state.0 = true;
            state.1.wake_by_ref();
        }
    }
    let (state, forks_before) = (Arc::new(Mutex::new((false, Waker::noop().clone()))), forks());
    let ending = Ending(state.clone());
    let thread = std::thread::Builder::new().spawn(move || {
        let _ending = ending;
        work()
    })?;
    let has_ended = poll_fn(|context| {
        if forks() != forks_before {
            return Poll::Ready(false);
        }
        let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
        state.1.clone_from(context.waker());
        if state.0 { Poll::Ready(true) } else { Poll::Pending }
    });
    if !finish(py, has_ended)? {
        std::mem::forget(thread);
        return Err(PyRuntimeError::new_err("the call was started before a fork; make it again"));
    }
    thread.join().map_err(|_| PyRuntimeError::new_err("tidegate panicked; see standard error"))
}
