//! `InFlight`, its `Permit`, and the coroutine that `aacquire` returns.

use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use tidegate::Reason;

use crate::arguments::{Key, count, duration, patience, url};
use crate::blocking::{self, BRIEF, may_block};
use crate::call::{Call, Work};
use crate::error::exception;
use crate::sandbox::Swappable;

/// At most `limit` holders for each key at once. Any thread may call it, and it goes on working in
/// a forked child. Times are in seconds.
#[pyclass(frozen, weakref, module = "tidegate")]
pub(crate) struct InFlight {
    core: ManuallyDrop<Swappable<tidegate::InFlight>>,
    /// For one from `with_limit`, the one that was built.
    origin: Option<Py<InFlight>>,
}

impl InFlight {
    pub(crate) fn core(&self) -> &tidegate::InFlight {
        &self.core
    }

    /// Never a stand-in.
    pub(crate) fn real(&self) -> &tidegate::InFlight {
        &self.core.own
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut core = Some(unsafe { ManuallyDrop::take(&mut self.core) });
        if self.origin.is_none() && core.as_ref().is_some_and(|core| core.own.may_wait()) {
            // Dropping the last clone waits for the store to hear of the last releases.
            Python::try_attach(|py| py.detach(|| drop(core.take())));
        }
    }
}

#[pymethods]
impl InFlight {
    #[new]
    #[pyo3(signature = (
        limit, *, name = None, store = None, on_outage = None, timeout = None, max_keys = None,
    ))]
    fn new<'py>(
        limit: &Bound<'py, PyAny>,
        name: Option<&str>,
        store: Option<&Bound<'py, PyString>>,
        on_outage: Option<&str>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
        max_keys: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, mut builder) = (limit.py(), tidegate::InFlight::builder(count("limit", limit)?));
        let timeout = timeout.map(|seconds| duration("timeout", seconds)).transpose()?;
        if let Some(name) = name {
            builder = builder.name(name);
        }
        if let Some(store) = store {
            builder = builder.store(url(store)?);
        }
        if let Some(on_outage) = on_outage {
            builder = builder.on_outage(on_outage.parse().map_err(exception)?);
        }
        if let Some(timeout) = timeout {
            builder = builder.timeout(timeout);
        }
        if let Some(most) = max_keys {
            builder = builder.max_keys(count("max_keys", most)?.try_into().unwrap_or(usize::MAX));
        }
        let bound = store.map_or(Duration::ZERO, |_| timeout.unwrap_or(BRIEF));
        let built = blocking::run(py, bound, || builder.build())?;
        let core = ManuallyDrop::new(Swappable::new(built.map_err(exception)?, None));
        let this = Bound::new(py, Self { core, origin: None })?;
        if this.get().real().may_wait() {
            py.import("tidegate._process")?.call_method1("track", (&this,))?;
        }
        Ok(this)
    }

    /// One that shares this one's holders and options, and judges by another limit. It is cheap
    /// enough to make on each request.
    fn with_limit(this: &Bound<'_, Self>, limit: &Bound<'_, PyAny>) -> PyResult<Self> {
        let core = this.get().real().with_limit(count("limit", limit)?).map_err(exception)?;
        let origin = this.get().origin.as_ref().unwrap_or(this.as_unbound()).clone_ref(this.py());
        Ok(Self { core: ManuallyDrop::new(Swappable::new(core, None)), origin: Some(origin) })
    }

    /// Takes one of the key's permits, waiting up to `timeout` for one to be free, or with `None`
    /// for ever. The permit is false if it was refused.
    #[pyo3(signature = (key, timeout = Some(0.0)), text_signature = "($self, key, timeout=0.0)")]
    fn acquire(
        this: Bound<'_, Self>,
        key: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
    ) -> PyResult<Permit> {
        let (py, core) = (this.py(), this.get().core());
        let (key, timeout) = (Key::of(key)?, patience(timeout)?);
        let permit = match core.acquire_at_once(&key, timeout) {
            Some(permit) => permit,
            None if may_block(py, timeout.saturating_add(core.timeout())) => {
                py.detach(|| core.acquire(&key, timeout))
            }
            None => blocking::finish(py, core.acquire_async(&key, timeout))?,
        };
        Ok(Permit::new(Some(permit), this.unbind()))
    }

    /// `acquire` that never blocks the event loop. Await it, or use it in `async with`.
    #[pyo3(signature = (key, timeout = Some(0.0)), text_signature = "($self, key, timeout=0.0)")]
    fn aacquire<'py>(
        this: Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
    ) -> PyResult<Bound<'py, Acquisition>> {
        let pending = this.get().core.acquire_async(Key::of(key)?, patience(timeout)?);
        let (py, permit) = (key.py(), Permit::new(None, this.unbind()));
        let permit = Py::new(py, permit)?;
        let object = permit.clone_ref(py);
        let work = Work::object(pending, move |py, answer| {
            *object.get().core() = Some(answer);
            Ok(object.clone_ref(py).into_any())
        });
        let call = Call::new("aacquire", work);
        Bound::new(py, PyClassInitializer::from(call).add_subclass(Acquisition(permit)))
    }

    /// Returns when the store knows of every permit released so far, or raises `StoreError`.
    #[pyo3(signature = (timeout = 5.0))]
    fn flush(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = crate::arguments::seconds)] timeout: f64,
    ) -> PyResult<()> {
        let (core, timeout) = (self.core().clone(), duration("timeout", timeout)?);
        let bound = if core.may_wait() { timeout } else { Duration::ZERO };
        blocking::run(py, bound, move || core.flush(timeout))?.map_err(exception)
    }

    #[getter]
    fn limit(&self) -> u64 {
        self.core.limit()
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        self.core.name()
    }

    /// The store's URL with any secret hidden.
    #[getter]
    fn store(&self) -> String {
        self.core.store().unwrap_or_else(|| "memory://".into())
    }

    #[getter]
    fn on_outage(&self) -> &'static str {
        self.core.on_outage().as_str()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.core.timeout().as_secs_f64()
    }

    /// Whether `acquire` can wait for the store even with no timeout of its own.
    #[getter]
    fn may_wait(&self) -> bool {
        self.core.may_wait()
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "an InFlight cannot be pickled or copied; to share its holders, build one with the \
             same name and store in each process",
        ))
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let form = "InFlight(%r, name=%r, store=%r)".into_pyobject(py)?;
        form.rem((self.limit(), self.name(), self.store()))
    }
}

/// One of a key's places, true if it was granted. It is held until `release`, the end of its `with`
/// block, or the loss of the last reference to it.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct Permit {
    /// `None` until `aacquire` has its answer, and until then no user has this object.
    core: Mutex<Option<tidegate::Permit>>,
    /// So that the last drop of the core, which can block, happens where the GIL is released.
    _owner: Py<InFlight>,
}

impl Permit {
    pub(crate) fn new(core: Option<tidegate::Permit>, owner: Py<InFlight>) -> Self {
        Self { core: Mutex::new(core), _owner: owner }
    }

    pub(crate) fn core(&self) -> MutexGuard<'_, Option<tidegate::Permit>> {
        self.core.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read<T>(&self, read: impl FnOnce(&tidegate::Permit) -> T) -> PyResult<T> {
        let read = self.core().as_ref().map(read);
        read.ok_or_else(|| PyRuntimeError::new_err("this permit has not been awaited"))
    }
}

type Exit<'py> = Bound<'py, PyAny>;

#[pymethods]
impl Permit {
    /// Gives it back. It never waits, and a second call does nothing.
    fn release(&self) {
        self.core().iter_mut().for_each(tidegate::Permit::release);
    }

    /// Whether to go ahead. Releasing does not change it.
    #[getter]
    fn granted(&self) -> PyResult<bool> {
        self.read(tidegate::Permit::is_granted)
    }

    /// Why it was refused.
    #[getter]
    fn reason(&self) -> PyResult<Option<&'static str>> {
        self.read(|permit| permit.reason().map(Reason::as_str))
    }

    /// The limit that it was judged by.
    #[getter]
    fn limit(&self) -> PyResult<u64> {
        self.read(tidegate::Permit::limit)
    }

    /// How many more the key could have had when this was granted; 0 for a refusal.
    #[getter]
    fn remaining(&self) -> PyResult<u64> {
        self.read(tidegate::Permit::remaining)
    }

    fn __bool__(&self) -> PyResult<bool> {
        self.granted()
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(&self, _kind: &Exit<'_>, _error: &Exit<'_>, _traceback: &Exit<'_>) {
        self.release();
    }

    fn __aenter__(this: Py<Self>) -> Call {
        Call::new("__aenter__", Work::Value(this.into_any()))
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __aexit__(&self, _kind: &Exit<'_>, _error: &Exit<'_>, _traceback: &Exit<'_>) -> Call {
        self.release();
        Call::new("__aexit__", Work::Done)
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let form = "Permit(granted=%r, limit=%r, remaining=%r, reason=%r)".into_pyobject(py)?;
        form.rem((self.granted()?, self.limit()?, self.remaining()?, self.reason()?))
    }
}

/// A coroutine that gives a `Permit`, and can also stand in `async with`.
#[pyclass(frozen, extends = Call, module = "tidegate._tidegate")]
pub(crate) struct Acquisition(Py<Permit>);

#[pymethods]
impl Acquisition {
    fn __aenter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (kind, error, traceback, /))]
    fn __aexit__(&self, kind: &Exit<'_>, error: &Exit<'_>, traceback: &Exit<'_>) -> Call {
        self.0.get().__aexit__(kind, error, traceback)
    }
}
