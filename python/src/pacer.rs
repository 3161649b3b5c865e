//! `Pacer`, its `Ticket`, and the coroutine that `aacquire` returns.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyTimeoutError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyString};
use tidegate::Pending;
use tidegate::pacer::{self, AcquireError, Priority};

use crate::arguments::{Key, count, duration, url, wrong_type};
use crate::blocking::{self, BRIEF};
use crate::call::{Call, MakesObject, Work};
use crate::error::exception;

type Object<'py> = Bound<'py, PyAny>;

pub(crate) fn refusal(error: AcquireError) -> PyErr {
    match error {
        AcquireError::TimedOut => PyTimeoutError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// Spends a partner's allowance evenly across a fleet, by priority and tenant. Any thread may call
/// it, and it goes on working in a forked child. Times are in seconds.
#[pyclass(frozen, weakref, module = "tidegate")]
pub(crate) struct Pacer {
    core: ManuallyDrop<tidegate::Pacer>,
    /// Returns the priority and tenant that `tidegate.pacing` has set, or `None`.
    defaults: Py<PyAny>,
}

impl Drop for Pacer {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut core = Some(unsafe { ManuallyDrop::take(&mut self.core) });
        if core.as_ref().is_some_and(tidegate::Pacer::is_shared) {
            // Dropping it waits for the store to hear of the last calls.
            Python::try_attach(|py| py.detach(|| drop(core.take())));
        }
    }
}

/// The arguments of `acquire`.
struct Asked<'a, 'py> {
    key: Option<&'a Object<'py>>,
    priority: Option<Object<'py>>,
    tenant: Option<Object<'py>>,
    timeout: Option<f64>,
    costs: Option<&'a Bound<'py, PyDict>>,
}

impl Pacer {
    pub(crate) fn core(&self) -> &tidegate::Pacer {
        &self.core
    }

    #[inline]
    fn call<'py>(&self, py: Python<'py>, asked: Asked<'_, 'py>) -> PyResult<pacer::Call> {
        let Asked { key, mut priority, mut tenant, timeout, costs } = asked;
        let defaults = crate::hooks::call(self.defaults.bind(py), [])?;
        if !defaults.is_none() {
            let defaults: (Option<Object>, Option<Object>) = defaults.extract()?;
            (priority, tenant) = (priority.or(defaults.0), tenant.or(defaults.1));
        }
        let mut call = pacer::Call::new();
        if let Some(key) = key {
            call = call.key(Key::of(key)?);
        }
        if let Some(priority) = priority {
            let name = priority.cast::<PyString>();
            let name = name.map_err(|_| wrong_type("priority must be a str", &priority))?;
            call = call.priority(name.to_str()?.parse::<Priority>().map_err(exception)?);
        }
        if let Some(tenant) = tenant {
            call = call.tenant(Key::of(&tenant)?);
        }
        if let Some(timeout) = timeout {
            call = call.timeout(duration("timeout", timeout)?);
        }
        for (name, amount) in costs.into_iter().flatten() {
            let name = name.cast::<PyString>()?.to_str()?;
            call = call.cost(name, count(name, &amount)?);
        }
        Ok(call)
    }
}

#[pymethods]
impl Pacer {
    #[new]
    #[pyo3(signature = (
        limits, *, name = None, store = None, on_outage = None, timeout = None, in_flight = None,
    ))]
    fn new<'py>(
        limits: &Object<'py>,
        name: Option<&str>,
        store: Option<&Bound<'py, PyString>>,
        on_outage: Option<&str>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
        in_flight: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, Self>> {
        let py = limits.py();
        let limits: Vec<(String, String)> = if let Ok(rate) = limits.extract() {
            vec![("requests".into(), rate)]
        } else {
            let items = limits.call_method0("items").and_then(|it| it.try_iter());
            let pairs = items.and_then(|items| items.map(|item| item?.extract()).collect());
            pairs.map_err(|_| {
                PyTypeError::new_err(
                    r#"limits must be a rate, or a dict such as {"tokens": "9000/minute"}"#,
                )
            })?
        };
        let mut builder = tidegate::Pacer::builder(limits);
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
        if let Some(most) = in_flight {
            builder = builder.in_flight(count("in_flight", most)?);
        }
        let defaults = py.import("tidegate._pacing")?.getattr("current")?.getattr("get")?.unbind();
        let bound = store.map_or(Duration::ZERO, |_| timeout.unwrap_or(BRIEF));
        let core = blocking::run(py, bound, || builder.build())?.map_err(exception)?;
        let this = Bound::new(py, Self { core: ManuallyDrop::new(core), defaults })?;
        if this.get().core.is_shared() {
            py.import("tidegate._process")?.call_method1("track", (&this,))?;
        }
        Ok(this)
    }

    /// Waits until every cost fits, and charges them together. `requests` costs 1 unless it is
    /// given. It raises `TimeoutError`, and `ValueError` for a cost that can never fit.
    #[pyo3(
        signature = (key = None, *, priority = None, tenant = None, timeout = None, **costs),
        text_signature = "($self, key='', *, priority=None, tenant=None, timeout=None, **costs)",
    )]
    fn acquire<'py>(
        this: Bound<'py, Self>,
        key: Option<&Object<'py>>,
        priority: Option<Object<'py>>,
        tenant: Option<Object<'py>>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
        costs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Ticket> {
        let (py, core) = (this.py(), this.get().core());
        let call = this.get().call(py, Asked { key, priority, tenant, timeout, costs })?;
        let ticket = match core.try_acquire(&call).map_err(refusal)? {
            Some(ticket) => ticket,
            None => blocking::finish(py, core.acquire_async(&call))?.map_err(refusal)?,
        };
        Ok(Ticket { core: Mutex::new(Some(ticket)), pacer: this.unbind() })
    }

    /// `acquire` that never blocks the event loop. Await it, or use it in `async with`.
    #[pyo3(
        signature = (key = None, *, priority = None, tenant = None, timeout = None, **costs),
        text_signature = "($self, key='', *, priority=None, tenant=None, timeout=None, **costs)",
    )]
    fn aacquire<'py>(
        this: Bound<'py, Self>,
        key: Option<&Object<'py>>,
        priority: Option<Object<'py>>,
        tenant: Option<Object<'py>>,
        #[pyo3(from_py_with = crate::arguments::seconds_or_none)] timeout: Option<f64>,
        costs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PendingTicket>> {
        let py = this.py();
        let call = this.get().call(py, Asked { key, priority, tenant, timeout, costs })?;
        let ticket = Py::new(py, Ticket { core: Mutex::new(None), pacer: this.unbind() })?;
        let work = Acquiring { waiting: None, call, ticket: ticket.clone_ref(py) };
        let call = Call::new("aacquire", Work::Object(Box::new(work)));
        Bound::new(py, PyClassInitializer::from(call).add_subclass(PendingTicket(ticket)))
    }

    /// If the pacer counts tokens and this is a call to OpenAI or Anthropic, the estimate of them.
    fn estimate<'py>(
        &self,
        py: Python<'py>,
        path: &str,
        body: &[u8],
    ) -> PyResult<Bound<'py, PyDict>> {
        self.core.estimate(path, body).into_py_dict(py)
    }

    /// Returns when the store has all that tickets have reported, or raises `StoreError`.
    #[pyo3(signature = (timeout = 5.0))]
    fn flush(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = crate::arguments::seconds)] timeout: f64,
    ) -> PyResult<()> {
        let (core, timeout) = (self.core().clone(), duration("timeout", timeout)?);
        let bound = if core.is_shared() { timeout } else { Duration::ZERO };
        blocking::run(py, bound, move || core.flush(timeout))?.map_err(exception)
    }

    fn _after_fork(&self) {
        self.core.after_fork();
    }

    /// Each name's rates.
    #[getter]
    fn limits<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let limits = PyDict::new(py);
        for (name, rate) in self.core.limits() {
            let shorter = limits.get_item(name)?.map_or(String::new(), |it| format!("{it}; "));
            limits.set_item(name, format!("{shorter}{rate}"))?;
        }
        Ok(limits)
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

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "a Pacer cannot be pickled or copied; to share its limits, build one with the same \
             name and store in each process",
        ))
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let form = "Pacer(%r, name=%r, store=%r)".into_pyobject(py)?;
        form.rem((self.limits(py)?, self.name(), self.store()))
    }
}

/// Permission to make one call. It holds a place in flight until `release`, the end of its `with` block,
/// or the loss of the last reference to it. Left unsettled, its estimate stands.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct Ticket {
    /// `None` until `aacquire` has its answer, and until then no user has this object.
    core: Mutex<Option<pacer::Ticket>>,
    /// So that the pacer is flushed after its last ticket.
    pacer: Py<Pacer>,
}

impl Ticket {
    pub(crate) fn core(&self) -> MutexGuard<'_, Option<pacer::Ticket>> {
        self.core.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `verb` must not call into Python.
    fn with<T>(&self, verb: impl FnOnce(&mut pacer::Ticket) -> T) -> PyResult<T> {
        let outcome = self.core().as_mut().map(verb);
        outcome.ok_or_else(|| PyRuntimeError::new_err("this ticket has not been awaited"))
    }
}

/// A header's name or value.
fn text_of(given: Object<'_>) -> PyResult<PyBackedBytes> {
    Ok(match given.cast_into::<PyBytes>() {
        Ok(bytes) => bytes.into(),
        Err(other) => {
            let text = other.into_inner().str()?;
            PyBytes::new(text.py(), text.to_string_lossy().as_bytes()).into()
        }
    })
}

#[pymethods]
impl Ticket {
    /// Brings the fleet in line with what the partner's response says is left, and pauses it for a
    /// `Retry-After`. `headers` is a mapping or a list of pairs. It never waits.
    fn observe(&self, status: u16, headers: &Object<'_>) -> PyResult<()> {
        let items = intern!(headers.py(), "items");
        let has_items = !headers.is_exact_instance_of::<PyList>() && headers.hasattr(items)?;
        let pairs = if has_items { headers.call_method0(items)? } else { headers.clone() };
        let lines = pairs.try_iter()?.map(|pair| {
            let (name, value) = pair?.extract()?;
            Ok((text_of(name)?, text_of(value)?))
        });
        let lines = lines.collect::<PyResult<Vec<_>>>()?;
        self.with(|ticket| ticket.observe(status, lines.iter().map(|(name, value)| (name, value))))
    }

    /// Makes these the call's costs. It never waits, and a second time it does nothing.
    #[pyo3(signature = (**costs))]
    fn settle(&self, costs: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        let costs = costs.into_iter().flatten().map(|(name, amount)| {
            let name: String = name.extract()?;
            count(&name, &amount).map(|amount| (name, amount))
        });
        let costs = costs.collect::<PyResult<Vec<_>>>()?;
        self.with(|ticket| ticket.settle(costs))?.map_err(exception)
    }

    /// Takes the next part of a response's body, after any decompression, and settles tokens from
    /// OpenAI's or Anthropic's `usage` in it.
    fn read_body(&self, part: &[u8]) -> PyResult<()> {
        self.with(|ticket| ticket.read_body(part))
    }

    /// For a call that was not sent: gives back its whole cost, unless it is settled, and its place.
    fn cancel(&self) -> PyResult<()> {
        self.with(pacer::Ticket::cancel)
    }

    /// Frees its place in flight. It can still be settled.
    fn release(&self) {
        self.core().iter_mut().for_each(pacer::Ticket::release);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(&self, _kind: &Object<'_>, _error: &Object<'_>, _traceback: &Object<'_>) {
        self.release();
    }

    fn __aenter__(this: Py<Self>) -> Call {
        Call::new("__aenter__", Work::Value(this.into_any()))
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __aexit__(&self, _kind: &Object<'_>, _error: &Object<'_>, _traceback: &Object<'_>) -> Call {
        self.release();
        Call::new("__aexit__", Work::Done)
    }

    fn __repr__(&self) -> PyResult<String> {
        self.with(|ticket| format!("<{ticket:?}>"))
    }
}

/// The work of `aacquire`. A call that has room at once needs no future.
struct Acquiring {
    waiting: Option<Pending<Result<pacer::Ticket, AcquireError>>>,
    call: pacer::Call,
    ticket: Py<Ticket>,
}

impl MakesObject for Acquiring {
    fn poll(&mut self, py: Python<'_>, context: &mut Context<'_>) -> Poll<PyResult<Py<PyAny>>> {
        let ticket = self.ticket.get();
        let core = ticket.pacer.get().core();
        let mut admitted = match self.waiting {
            None => core.try_acquire(&self.call).map_err(refusal)?,
            Some(_) => None,
        };
        if admitted.is_none() {
            let waiting = self.waiting.get_or_insert_with(|| core.acquire_async(&self.call));
            admitted = Some(ready!(Pin::new(waiting).poll(context)).map_err(refusal)?);
        }
        *ticket.core() = admitted;
        Poll::Ready(Ok(self.ticket.clone_ref(py).into_any()))
    }
}

/// A coroutine that gives a `Ticket`, and can also stand in `async with`.
#[pyclass(frozen, extends = Call, module = "tidegate._tidegate")]
pub(crate) struct PendingTicket(Py<Ticket>);

#[pymethods]
impl PendingTicket {
    fn __aenter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (kind, error, traceback, /))]
    fn __aexit__(&self, kind: &Object<'_>, error: &Object<'_>, traceback: &Object<'_>) -> Call {
        self.0.get().__aexit__(kind, error, traceback)
    }
}
