//! What `tidegate._process` does to every live limiter at a fork or an exit.

use std::panic::AssertUnwindSafe;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::blocking;
use crate::forks::count_fork;
use crate::in_flight::InFlight;
use crate::limiter::Limiter;
use crate::logging::flush_logging;
use crate::pacer::Pacer;

/// As long as closing a limiter can take.
const LONGEST_EXIT: Duration = Duration::from_secs(10);

/// Calls `after_fork` on each limiter.
#[pyfunction]
pub(crate) fn rejoin_all(py: Python<'_>, limiters: Vec<Bound<'_, Limiter>>) -> PyResult<()> {
    count_fork();
    let limiters = cores(&limiters);
    let Some(bound) = limiters.iter().map(tidegate::Limiter::timeout).max() else { return Ok(()) };
    blocking::run(py, bound, move || side_by_side(&limiters, tidegate::Limiter::after_fork))
}

/// Closes each limiter and flushes each `InFlight` and `Pacer`, whether or not their stores answer.
#[pyfunction]
pub(crate) fn close_all(objects: Vec<Bound<'_, PyAny>>) {
    let mut verbs: Vec<Box<dyn Fn() + Sync>> = Vec::new();
    for object in &objects {
        if let Ok(core) = object.cast::<Limiter>().map(|it| it.get().real()) {
            verbs.push(Box::new(move || close(core)));
        } else if let Ok(core) = object.cast::<InFlight>().map(|it| it.get().real()) {
            verbs.push(Box::new(move || drop(core.flush(core.timeout().min(LONGEST_EXIT)))));
        } else if let Ok(core) = object.cast::<Pacer>().map(|it| it.get().core()) {
            verbs.push(Box::new(move || drop(core.flush(core.timeout().min(LONGEST_EXIT)))));
        }
    }
    side_by_side(&verbs, |verb| verb());
}

/// [`close_all`], and then `exit(status)`. It keeps the GIL from the one to the other, so that no
/// other thread finds a limiter closed. Only a warning from the close, which the application's
/// handlers must get, makes it let go.
#[pyfunction]
pub(crate) fn close_and_exit(
    objects: Vec<Bound<'_, PyAny>>,
    exit: &Bound<'_, PyAny>,
    status: &Bound<'_, PyAny>,
) -> PyResult<()> {
    flush_logging(exit.py());
    close_all(objects.clone());
    flush_logging(exit.py());
    exit.call1((status,)).map(drop)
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

fn close(limiter: &tidegate::Limiter) {
    let _ = limiter.close();
}

fn cores(limiters: &[Bound<'_, Limiter>]) -> Vec<tidegate::Limiter> {
    limiters.iter().map(|limiter| limiter.get().real().clone()).collect()
}

/// A dead store is then waited for once, and not once per item.
fn side_by_side<T: Sync>(items: &[T], verb: impl Fn(&T) + Copy + Send) {
    let Some((first, others)) = items.split_first() else { return };
    thread::scope(|scope| {
        for item in others {
            if thread::Builder::new().spawn_scoped(scope, move || verb(item)).is_err() {
                verb(item);
            }
        }
        verb(first);
    });
}
