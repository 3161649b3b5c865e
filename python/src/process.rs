//! What `tidegate._process` does to every live limiter at a fork or an exit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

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
    side_by_side(py, &limiters, tidegate::Limiter::after_fork)
}

/// Closes each limiter, whether or not its store answers.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>, limiters: Vec<Bound<'_, Limiter>>) -> PyResult<()> {
    side_by_side(py, &limiters, |limiter| drop(limiter.close()))
}

/// A dead store is then waited for once, and not once per limiter.
fn side_by_side(
    py: Python<'_>,
    limiters: &[Bound<'_, Limiter>],
    verb: fn(&tidegate::Limiter),
) -> PyResult<()> {
    let limiters: Vec<_> = limiters.iter().map(|limiter| limiter.get().core().clone()).collect();
    let Some(bound) = limiters.iter().map(tidegate::Limiter::timeout).max() else { return Ok(()) };
    blocking::run(py, bound, move || {
        thread::scope(|scope| {
            for limiter in &limiters[1..] {
                if thread::Builder::new().spawn_scoped(scope, move || verb(limiter)).is_err() {
                    verb(limiter);
                }
            }
            verb(&limiters[0]);
        });
    })
}
