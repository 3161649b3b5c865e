//! The ASGI middleware's path for an admitted request. It adds no Python frame and no coroutine,
//! either of which costs more than the check.

use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::gate::{Gate, Visit};
use crate::hooks::call;
use crate::http::{Verdict, bytes_of, copy_of};

/// Where in the scope a route's limits leave their verdicts, for a middleware to show.
pub(crate) const ROUTE_VERDICTS: &str = "tidegate.verdicts";

/// The base of `RateLimitMiddleware`, which has `app` and the coroutine `_finish`.
#[pyclass(frozen, subclass, module = "tidegate._tidegate")]
pub(crate) struct Entrance {
    gate: OnceLock<Py<Gate>>,
}

#[pymethods]
impl Entrance {
    #[new]
    #[pyo3(signature = (*_args, **_options))]
    fn new(_args: &Bound<'_, PyTuple>, _options: Option<&Bound<'_, PyDict>>) -> Self {
        Self { gate: OnceLock::new() }
    }

    #[pyo3(signature = (gate, /))]
    fn _set_up(&self, gate: Py<Gate>) -> PyResult<()> {
        self.gate.set(gate).map_err(|_| PyRuntimeError::new_err("the middleware is already set up"))
    }

    fn __call__<'py>(
        this: &Bound<'py, Self>,
        scope: &Bound<'py, PyDict>,
        receive: &Bound<'py, PyAny>,
        send: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let enter = |send| call(&this.getattr(intern!(py, "app"))?, [scope, receive, send]);
        let kind = scope.as_any().get_item(intern!(py, "type"))?;
        if !matches!(bytes_of(&kind), b"http" | b"websocket") {
            return enter(send);
        }
        let not_set_up = || PyRuntimeError::new_err("the middleware's __init__ was not called");
        let gate = this.get().gate.get().ok_or_else(not_set_up)?.bind(py);
        let visit = Visit { request: scope, raw: scope, ledger: scope, is_repeated: false };
        let step = Gate::start(gate, visit, true, false)?;
        let verdict = match step.cast_exact::<Verdict>() {
            Ok(verdict) if verdict.get().is_plain_admission() => Some(verdict.clone().unbind()),
            _ if step.is_none() => None,
            _ => return this.call_method1(intern!(py, "_finish"), (step, scope, receive, send)),
        };
        let sender = Sender { scope: scope.clone().unbind(), send: send.clone().unbind(), verdict };
        // CPython calls a method without first packing its arguments in a tuple.
        enter(&Bound::new(py, sender)?.getattr(intern!(py, "_send"))?)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.gate.get())
    }
}

/// A `send` that shows the tightest of a verdict and those of the route.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Sender {
    scope: Py<PyDict>,
    send: Py<PyAny>,
    verdict: Option<Py<Verdict>>,
}

#[pymethods]
impl Sender {
    #[new]
    fn new(scope: Py<PyDict>, send: Py<PyAny>, verdict: Option<Py<Verdict>>) -> Self {
        Self { scope, send, verdict }
    }

    fn __call__<'py>(&self, message: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self._send(message)
    }

    fn _send<'py>(&self, message: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = message.py();
        let kind = message.get_item(intern!(py, "type"))?;
        match bytes_of(&kind) {
            b"http.response.start" | b"websocket.http.response.start" => {
                return call(self.send.bind(py), [self.with_headers(message)?.as_any()]);
            }
            b"websocket.accept" => self.conclude(py, 101)?,
            // After an `accept`, this concludes nothing.
            b"websocket.close" => self.conclude(py, 403)?,
            _ => {}
        }
        call(self.send.bind(py), [message])
    }

    /// For a request that ends with no `http.response.start`.
    #[pyo3(signature = (status, /))]
    fn conclude(&self, py: Python<'_>, status: u16) -> PyResult<()> {
        self.each_verdict(py, |verdict| verdict.conclude(py, status))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.scope)?;
        visit.call(&self.send)
    }
}

impl Sender {
    /// A copy, because an application may send one message many times.
    fn with_headers<'py>(&self, start: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let py = start.py();
        let start = match start.cast_exact::<PyDict>() {
            Ok(start) => start.copy()?,
            Err(_) => py.get_type::<PyDict>().call1((start,))?.cast_into()?,
        };
        let status = start.as_any().get_item(intern!(py, "status"))?.extract()?;
        let headers = intern!(py, "headers");
        let lines =
            copy_of(&start.get_item(headers)?.unwrap_or_else(|| PyTuple::empty(py).into_any()))?;
        self.each_verdict(py, |verdict| verdict.add_asgi_lines(status, &lines))?;
        start.set_item(headers, lines)?;
        Ok(start)
    }

    #[inline]
    fn each_verdict(
        &self,
        py: Python<'_>,
        with: impl Fn(&Verdict) -> PyResult<()>,
    ) -> PyResult<()> {
        if let Some(of_route) = self.scope.bind(py).get_item(intern!(py, ROUTE_VERDICTS))? {
            for verdict in of_route.try_iter()? {
                with(verdict?.cast::<Verdict>()?.get())?;
            }
        }
        self.verdict.as_ref().map_or(Ok(()), |verdict| with(verdict.get()))
    }
}
