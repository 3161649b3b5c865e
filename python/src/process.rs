//! What `tidegate._process` does to every live limiter at a fork or an exit.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::blocking;
use crate::limiter::Limiter;

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A number that changes in the child of every `os.fork`.
pub(crate) fn forks() -> u64 {
    FORKS.load(Relaxed)
}

/// Calls `after_fork` on each limiter.
#[pyfunction]
pub(crate) fn rejoin_all(py: Python<'_>, limiters: Vec<Bound<'_, Limiter>>) -> PyResult<()> {
    FORKS.fetch_add(1, Relaxed);
    wait_for_each(py, cores(&limiters), tidegate::Limiter::after_fork)
}

/// Closes each limiter, whether or not its store answers.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>, limiters: Vec<Bound<'_, Limiter>>) -> PyResult<()> {
    wait_for_each(py, cores(&limiters), close)
}

/// Keeps the limiters open for any code that still runs, and closes them together when the
/// interpreter is gone. Left alone they would be dropped one after another, and the core's own
/// handler does not run when Python ends itself with SIGINT after a `KeyboardInterrupt`.
#[pyfunction]
pub(crate) fn close_after_interpreter(limiters: Vec<Bound<'_, Limiter>>) {
    static KEPT: Mutex<Vec<tidegate::Limiter>> = Mutex::new(Vec::new());
    extern "C" fn close_kept() {
        let kept = std::mem::take(&mut *KEPT.lock().unwrap_or_else(PoisonError::into_inner));
        let _ = std::panic::catch_unwind(AssertUnwindSafe(|| side_by_side(&kept, close)));
    }
    // SAFETY: the callback uses no Python API and does not unwind.
    if !limiters.is_empty() && unsafe { ffi::Py_AtExit(Some(close_kept)) } == 0 {
        KEPT.lock().unwrap_or_else(PoisonError::into_inner).extend(cores(&limiters));
    }
}

type Verb = fn(&tidegate::Limiter);

fn close(limiter: &tidegate::Limiter) {
    let _ = limiter.close();
}

fn cores(limiters: &[Bound<'_, Limiter>]) -> Vec<tidegate::Limiter> {
    limiters.iter().map(|limiter| limiter.get().core().clone()).collect()
}

fn wait_for_each(py: Python<'_>, limiters: Vec<tidegate::Limiter>, verb: Verb) -> PyResult<()> {
    let Some(bound) = limiters.iter().map(tidegate::Limiter::timeout).max() else { return Ok(()) };
    blocking::run(py, bound, move || side_by_side(&limiters, verb))
}

/// A dead store is then waited for once, and not once per limiter.
fn side_by_side(limiters: &[tidegate::Limiter], verb: Verb) {
    let Some((first, others)) = limiters.split_first() else { return };
    thread::scope(|scope| {
        for limiter in others {
            if thread::Builder::new().spawn_scoped(scope, move || verb(limiter)).is_err() {
                verb(limiter);
            }
        }
        verb(first);
    });
}
