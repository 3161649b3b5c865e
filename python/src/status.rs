//! `Rate` and `Status` as Python objects.
//!
//! They are frozen dataclasses, whose `__init__` costs several times what `known_usage` does. So
//! their fields are set from here, and the last few rates are kept.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, ffi};
use tidegate::{Algorithm, Rate, Status};

const STATUS_FIELDS: [&str; 7] =
    ["rate", "used", "remaining", "retry_after", "reset_after", "blocked_for", "route"];
const KEPT_RATES: usize = 64;

type KeptRate = ((Rate, Algorithm), Py<PyAny>);

/// Belongs to one interpreter.
pub(crate) struct StatusMaker {
    status: Py<PyType>,
    fields: [Py<PyString>; STATUS_FIELDS.len()],
    rates: Mutex<Vec<KeptRate>>,
}

/// An unlimited rate has no limit, burst or remainder.
fn if_limited(rate: Rate, figure: u64) -> Option<u64> {
    (!rate.is_unlimited()).then_some(figure)
}

fn new_rate(py: Python<'_>, (rate, algorithm): (Rate, Algorithm)) -> PyResult<Bound<'_, PyAny>> {
    let [limit, burst] = [rate.limit(), rate.burst()].map(|figure| if_limited(rate, figure));
    let fields =
        (limit, rate.window().as_secs_f64(), burst, algorithm.as_str(), rate.billing_day());
    py.import("tidegate._stats")?.call_method1("Rate", fields)
}

pub(crate) fn rates<'py>(
    py: Python<'py>,
    rates: &[(Rate, Algorithm)],
) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, rates.iter().map(|rate| new_rate(py, *rate)).collect::<PyResult<Vec<_>>>()?)
}

pub(crate) fn statuses<'py>(py: Python<'py>, all: &[Status]) -> PyResult<Bound<'py, PyList>> {
    StatusMaker::new(py)?.list(py, all)
}

/// The text of the rate with these fields, which may have been set by hand.
#[pyfunction]
pub(crate) fn rate_text(
    limit: Option<u64>,
    window: f64,
    burst: Option<u64>,
    billing_day: Option<u8>,
) -> String {
    let number = limit.map_or("unlimited".into(), |limit| limit.to_string());
    let text = match (billing_day, burst.filter(|burst| Some(*burst) != limit)) {
        (Some(day), _) => format!("{number}/month from day {day}"),
        (None, None) => format!("{number}/{:.0} ms", window * 1e3),
        (None, Some(burst)) => format!("{number}/{:.0} ms burst {burst}", window * 1e3),
    };
    text.parse::<Rate>().map_or(text, |rate| rate.to_string())
}

impl StatusMaker {
    pub(crate) fn new(py: Python<'_>) -> PyResult<Self> {
        let status =
            py.import("tidegate._stats")?.getattr("Status")?.cast_into::<PyType>()?.unbind();
        let fields = STATUS_FIELDS.map(|name| PyString::intern(py, name).unbind());
        Ok(Self { status, fields, rates: Mutex::default() })
    }

    pub(crate) fn list<'py>(
        &self,
        py: Python<'py>,
        all: &[Status],
    ) -> PyResult<Bound<'py, PyList>> {
        let list = PyList::empty(py);
        all.iter().try_for_each(|status| list.append(self.status(py, status)?))?;
        Ok(list)
    }

    /// No Python code runs under the lock, so it cannot wait for the GIL there.
    fn rate<'py>(&self, py: Python<'py>, rate: (Rate, Algorithm)) -> PyResult<Bound<'py, PyAny>> {
        let kept = || self.rates.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, object)) = kept().iter().find(|(known, _)| *known == rate) {
            return Ok(object.bind(py).clone());
        }
        let (object, mut kept) = (new_rate(py, rate)?, kept());
        let oldest = (kept.len() == KEPT_RATES).then(|| kept.remove(0));
        kept.push((rate, object.clone().unbind()));
        drop((kept, oldest));
        Ok(object)
    }

    fn status<'py>(&self, py: Python<'py>, status: &Status) -> PyResult<Bound<'py, PyAny>> {
        let values = [
            self.rate(py, (status.rate, status.algorithm))?,
            status.used.into_bound_py_any(py)?,
            if_limited(status.rate, status.remaining).into_bound_py_any(py)?,
            status.retry_after.as_secs_f64().into_bound_py_any(py)?,
            status.reset_after.as_secs_f64().into_bound_py_any(py)?,
            status.blocked_for.as_secs_f64().into_bound_py_any(py)?,
            status.route.into_bound_py_any(py)?,
        ];
        // SAFETY: these are `object.__new__` and `object.__setattr__`, as `__init__` calls it, on a
        // plain Python class and live objects. Each returns a new reference or zero, or sets an error.
        unsafe {
            let made = ffi::PyType_GenericAlloc(self.status.bind(py).as_type_ptr(), 0);
            let made = Bound::from_owned_ptr_or_err(py, made)?;
            for (field, value) in self.fields.iter().zip(values) {
                if ffi::PyObject_GenericSetAttr(made.as_ptr(), field.as_ptr(), value.as_ptr()) != 0
                {
                    return Err(PyErr::fetch(py));
                }
            }
            Ok(made)
        }
    }
}
