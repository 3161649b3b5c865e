//! A check whose cost can be corrected once.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::arguments::count;
use crate::decision::Decision;
use crate::error::exception;
use crate::recycling;

/// A check for an estimate, true if it was admitted. Left unsettled, the estimate stands.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct Reservation {
    decision: tidegate::Decision,
    unsettled: Mutex<Option<tidegate::Reservation>>,
    /// Dropped after the core's clone of it, so that the last drop releases the GIL.
    _limiter: Py<PyAny>,
}

impl Reservation {
    #[inline]
    pub(crate) fn new(core: tidegate::Reservation, limiter: Py<PyAny>) -> Self {
        Self { decision: core.decision, unsettled: Mutex::new(Some(core)), _limiter: limiter }
    }
}

#[pymethods]
impl Reservation {
    /// The answer to the check.
    #[getter]
    fn decision<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Decision>> {
        recycling::object_for(py, self.decision)
    }

    /// Makes `actual` the cost, in the windows that were charged. It never waits. After a refusal,
    /// or a second time, it does nothing.
    fn settle(&self, actual: &Bound<'_, PyAny>) -> PyResult<()> {
        let actual = count("actual", actual)?;
        let unsettled = self.unsettled.lock().unwrap_or_else(PoisonError::into_inner).take();
        unsettled.map_or(Ok(()), |reservation| reservation.settle(actual).map_err(exception))
    }

    fn __bool__(&self) -> bool {
        self.decision.allowed
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("<Reservation {}>", self.decision(py)?.repr()?))
    }
}
