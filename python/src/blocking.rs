//! Waits that release the GIL and yield to Ctrl-C.

use std::pin::Pin;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tidegate::Pending;

/// A wait of up to this long is made on the caller's thread, which saves two thread switches.
/// Ctrl-C then takes effect when it ends.
pub(crate) const BRIEF: Duration = Duration::from_millis(500);

/// How often a longer wait runs Python's signal handlers.
const SLICE: Duration = Duration::from_millis(50);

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
    /// Lowers the flag, and tells whether it was raised within a slice.
    fn take(&self) -> bool {
        let raised = self.raised.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.changed.wait_timeout_while(raised, SLICE, |raised| !*raised);
        std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

/// Waits for one of the core's futures.
pub(crate) fn finish<T: Unpin>(py: Python<'_>, mut pending: Pending<T>) -> PyResult<T> {
    let flag = Arc::new(Flag::default());
    let waker = Waker::from(flag.clone());
    loop {
        if let Poll::Ready(value) = Pin::new(&mut pending).poll(&mut Context::from_waker(&waker)) {
            return Ok(value);
        }
        loop {
            let woken = py.detach(|| flag.take());
            py.check_signals()?;
            if woken {
                break;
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
    if bound <= BRIEF {
        return Ok(py.detach(work));
    }
    let (sender, mut receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SLICE)) {
            Ok(value) => {
                // A fork that follows should not find the thread alive.
                let _ = thread.join();
                return Ok(value);
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("tidegate panicked; see standard error"));
            }
        }
    }
}
