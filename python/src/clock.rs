//! The clock for tests.

use pyo3::prelude::*;

use crate::arguments::duration;

/// A clock that moves only when told to. It starts at a Unix time, by default where every window
/// starts.
#[pyclass(frozen, module = "tidegate")]
pub(crate) struct ManualClock(pub(crate) tidegate::ManualClock);

#[pymethods]
impl ManualClock {
    #[new]
    #[pyo3(signature = (start = 0.0))]
    fn new(#[pyo3(from_py_with = crate::arguments::seconds)] start: f64) -> PyResult<Self> {
        Ok(Self(tidegate::ManualClock::at(duration("start", start)?)))
    }

    /// Moves the clock forward.
    fn advance(
        &self,
        #[pyo3(from_py_with = crate::arguments::seconds)] seconds: f64,
    ) -> PyResult<()> {
        self.0.advance(duration("the step", seconds)?);
        Ok(())
    }

    /// The Unix time in seconds.
    fn now(&self) -> f64 {
        self.0.now().as_secs_f64()
    }

    fn __repr__(&self) -> String {
        format!("ManualClock({:?})", self.now())
    }
}
