//! The answer to a check.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use tidegate::Reason;

use crate::arguments::duration;

/// The answer to a check, true if it is allowed. With several limits it describes the tightest.
#[pyclass(frozen, eq, module = "tidegate")]
pub(crate) struct Decision(pub(crate) tidegate::Decision);

/// The name is left out, so that two limiters' answers can be compared.
impl PartialEq for Decision {
    fn eq(&self, other: &Self) -> bool {
        let tidegate::Decision { name, limit, remaining, .. } = self.0;
        (self.limit(), self.remaining()) == (other.limit(), other.remaining())
            && self.0 == tidegate::Decision { name, limit, remaining, ..other.0 }
    }
}

/// One copy of each name is kept for good, as the core does with its limiters'.
fn kept(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(kept);
    kept
}

fn reason_named(name: &str) -> PyResult<Reason> {
    Reason::ALL
        .into_iter()
        .find(|reason| reason.as_str() == name)
        .ok_or_else(|| PyValueError::new_err(format!("unknown reason {name:?}")))
}

#[pymethods]
impl Decision {
    #[new]
    #[pyo3(signature = (
        allowed, limit, window, remaining, retry_after, reset_after, reason = None, name = None,
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        allowed: bool,
        limit: Option<u64>,
        #[pyo3(from_py_with = crate::arguments::seconds)] window: f64,
        remaining: Option<u64>,
        #[pyo3(from_py_with = crate::arguments::seconds)] retry_after: f64,
        #[pyo3(from_py_with = crate::arguments::seconds)] reset_after: f64,
        reason: Option<&str>,
        name: Option<&str>,
    ) -> PyResult<Self> {
        Ok(Self(tidegate::Decision {
            allowed,
            limit: limit.unwrap_or(u64::MAX),
            window: duration("window", window)?,
            remaining: remaining.unwrap_or(u64::MAX),
            retry_after: duration("retry_after", retry_after)?,
            reset_after: duration("reset_after", reset_after)?,
            reason: reason.map(reason_named).transpose()?,
            name: name.map(kept),
        }))
    }

    /// Whether to serve the request.
    #[getter]
    fn allowed(&self) -> bool {
        self.0.allowed
    }

    /// The cost admitted per window, or `None` if no limit bears on the request.
    #[getter]
    fn limit(&self) -> Option<u64> {
        (!self.0.is_unlimited()).then_some(self.0.limit)
    }

    /// The length of that window in seconds. For a calendar's, the length of the current one.
    #[getter]
    fn window(&self) -> f64 {
        self.0.window.as_secs_f64()
    }

    /// The cost that could be admitted now. With a burst it can be above `limit`.
    #[getter]
    fn remaining(&self) -> Option<u64> {
        (!self.0.is_unlimited() || !self.0.allowed).then_some(self.0.remaining)
    }

    /// Seconds until the same request would be admitted; 0 if it was.
    #[getter]
    fn retry_after(&self) -> f64 {
        self.0.retry_after.as_secs_f64()
    }

    /// Seconds until the key has its whole allowance again.
    #[getter]
    fn reset_after(&self) -> f64 {
        self.0.reset_after.as_secs_f64()
    }

    /// Why the request was refused or, under `dry_run`, would have been.
    #[getter]
    fn reason(&self) -> Option<&'static str> {
        self.0.reason.map(Reason::as_str)
    }

    /// The name of the limiter that this describes, if it has one.
    #[getter]
    fn name(&self) -> Option<&'static str> {
        self.0.name
    }

    fn __bool__(&self) -> bool {
        self.0.allowed
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyType>, Bound<'py, PyTuple>)> {
        Ok((py.get_type::<Self>(), self.fields(py)?))
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        Self(tidegate::Decision { name: None, ..self.0 }).fields(py)?.hash()
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let form = "Decision(allowed=%r, limit=%r, window=%r, remaining=%r, retry_after=%r, \
                    reset_after=%r, reason=%r, name=%r)";
        form.into_pyobject(py)?.rem(self.fields(py)?)
    }
}

impl Decision {
    /// In the constructor's order.
    fn fields<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let (retry, reset) = (self.retry_after(), self.reset_after());
        let (reason, name) = (self.reason(), self.name());
        (self.allowed(), self.limit(), self.window(), self.remaining(), retry, reset, reason, name)
            .into_pyobject(py)
    }
}
