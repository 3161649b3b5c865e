//! How the core's threads wake an event loop without calling into Python.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use pyo3::intern;
use pyo3::prelude::*;

/// Every waker keeps both ends open, so a late one never writes to a closed or reused descriptor.
struct Wire {
    reader: UnixStream,
    writer: UnixStream,
    rung: Mutex<Vec<u64>>,
}

impl Wire {
    fn rung(&self) -> MutexGuard<'_, Vec<u64>> {
        self.rung.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Ringer {
    wire: Arc<Wire>,
    ticket: u64,
}

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let is_first = {
            let mut rung = self.wire.rung();
            rung.push(self.ticket);
            rung.len() == 1
        };
        if is_first {
            // It fails only when the socket is full, and so readable already.
            let _ = (&self.wire.writer).write(&[0]);
        }
    }
}

/// A socket that becomes readable when a call is worth polling again.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Bell {
    wire: Arc<Wire>,
    issued: AtomicU64,
}

impl Bell {
    /// The bell of one of Python's `Wakeups`.
    pub(crate) fn of<'py>(wakeups: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        Ok(wakeups.getattr(intern!(wakeups.py(), "bell"))?.cast_into()?)
    }

    /// A waker, and the ticket that `drain` returns once it has been woken.
    pub(crate) fn waker(&self) -> (Waker, u64) {
        let ticket = self.issued.fetch_add(1, Relaxed);
        (Arc::new(Ringer { wire: self.wire.clone(), ticket }).into(), ticket)
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let wire = Arc::new(Wire { reader, writer, rung: Mutex::default() });
        Ok(Self { wire, issued: AtomicU64::new(0) })
    }

    fn fileno(&self) -> RawFd {
        self.wire.reader.as_raw_fd()
    }

    /// The tickets woken since the last call.
    fn drain(&self) -> Vec<u64> {
        // Read first: a ticket that misses this list then leaves its byte in the socket.
        let _ = (&self.wire.reader).read(&mut [0; 64]);
        std::mem::take(&mut *self.wire.rung())
    }
}
